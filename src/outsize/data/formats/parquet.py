"""Parquet, a row group at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq

from outsize.data.errors import DataError, some
from outsize.data.formats.reader import parsing
from outsize.data.formats.tables import RowGroup
from outsize.data.storage.store import Store
from outsize.memory.sizes import MIB
from outsize.runtime.urls import shown

_BYTES_AT_ONCE, _CELLS_AT_ONCE = 4 * MIB, 2**17


def parquet_parts(store: Store, names: list[str]) -> tuple[Any, list[RowGroup]]:
    """The files' common schema, and a part for each row group."""
    schema, parts = None, []
    for name in names:
        with parsing(name, "Parquet"), store.open(name) as file:
            parquet, first_row = pq.ParquetFile(file), 0
            schema = schema or parquet.schema_arrow
            if differing := set(schema).symmetric_difference(parquet.schema_arrow):
                columns = some(sorted({column.name for column in differing}))
                raise DataError(
                    f"{shown(name)} differs from {shown(names[0])} in the columns {columns}. Open them apart."
                )
            for number in range(parquet.num_row_groups):
                if rows := (group := parquet.metadata.row_group(number)).num_rows:
                    step = min(
                        rows * _BYTES_AT_ONCE // max(1, group.total_byte_size), _CELLS_AT_ONCE // group.num_columns
                    )
                    parts.append(
                        RowGroup(name, first_row, rows, functools.partial(_load, store, name, number, max(1, step)))
                    )
                    first_row += rows
    return schema, parts


def _load(store: Store, name: str, group: int, rows_at_once: int, columns: list[str]) -> Iterator[Any]:
    with parsing(name, "Parquet"), store.open(name) as file:
        parquet = pq.ParquetFile(file, buffer_size=MIB // 16, pre_buffer=False, page_checksum_verification=True)
        yield from parquet.iter_batches(rows_at_once, [group], columns, use_threads=False)
