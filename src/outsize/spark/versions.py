"""What Spark 3.5 lacks."""

from typing import Any

import pyarrow as pa


def to_arrow(frame: Any) -> Any:
    """`toArrow`, which came with Spark 4."""
    return frame.toArrow() if hasattr(type(frame), "toArrow") else pa.Table.from_batches(frame._collect_as_arrow())
