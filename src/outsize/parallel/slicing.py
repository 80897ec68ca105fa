"""Cutting a batch that is made already."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard, LocalBatch
from outsize.data.samples import has_rows, rows_of


@dataclass(frozen=True)
class RowRange(DataShard):
    """A run of each batch's rows."""

    start: int = 0
    count: int = 1

    def span(self, samples: int) -> slice:
        return slice(min(self.start, samples), min(self.start + self.count, samples))


def first_rows(samples: int) -> int:
    """How many of those a trial's second pass takes. It is odd, so that a loss over pairs of rows shows."""
    return samples // 2 | 1 if samples > 2 else 1


def can_be_sharded(settings: Settings) -> bool:
    """Otherwise each process has to make the whole batch, and cut it."""
    return not settings.are_batches and settings.echo == 1 and settings.on_error == "raise"


def local_batch_of(batch: Any, data_shard: DataShard) -> LocalBatch:
    rows = rows_of(batch)
    span = data_shard.span(rows)
    samples = span.stop - span.start

    def cut(value: Any) -> Any:
        is_texts = isinstance(value, list | tuple) and all(map(_is_single, value))
        if (has_rows(value) or is_texts) and len(value) == rows:
            return value[span if samples else slice(1)]
        if isinstance(value, Mapping):
            (own := copy.copy(value)).update({key: cut(each) for key, each in value.items()})  # type: ignore[attr-defined]
            return own
        if isinstance(value, list | tuple) and not (is_texts and value):
            return type(value)(*map(cut, value)) if hasattr(value, "_fields") else type(value)(map(cut, value))
        if value is None or _is_single(value):
            return value
        found = (
            f"an array of {len(value)}" if has_rows(value) or is_texts else f"an object of type {type(value).__name__}"
        )
        raise ValueError(
            f"A batch of {rows} samples cannot be cut into parts, since it has {found}. "
            "Each of its tensors needs one row for each sample. An outsize.Loader shards samples of any form."
        )

    return LocalBatch(cut(batch), samples)


def _is_single(value: Any) -> bool:
    return isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0
