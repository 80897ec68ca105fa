"""The columns of a DataFrame that make a sample."""

from collections.abc import Sequence
from typing import Any

from pyspark.sql import functions

from outsize.data.errors import DataError, some
from outsize.data.formats.picking import Fields, Picks


def picks_of(frame: Any, input: Any, target: Any = None, weight: Any = None) -> Picks:
    def fields(names: str | Sequence[str] | None) -> Fields:
        return names if names is None or isinstance(names, str) else list(names)

    if not hasattr(frame, "mapInArrow"):
        raise TypeError(f"The data has to be a Spark DataFrame, not an object of type {type(frame).__name__}.")
    if not (picks := Picks(fields(input), fields(target), fields(weight))).input:
        raise TypeError(f"Name the `input` column, or several. The DataFrame has {some(frame.columns, 30)}.")
    if missing := [name for name in picks.fields if name not in frame.columns]:
        raise DataError(f"The DataFrame has no column {some(missing)}. It has {some(frame.columns, 30)}.")
    return picks


def numbered(frame: Any, picks: Picks) -> list[Any]:
    """The picked columns under plain names, since `mapInArrow` fails on one with a dot."""
    return [column(frame, name).alias(f"outsize_{at}") for at, name in enumerate(picks.fields)]


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def column(frame: Any, name: str) -> Any:
    """Vectors of Spark ML become arrays, and decimals floats."""
    found, kind = functions.col(quoted(name)), type(frame.schema[name].dataType).__name__
    if kind == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        return vector_to_array(found, "float32")
    return found.cast("double") if kind == "DecimalType" else found
