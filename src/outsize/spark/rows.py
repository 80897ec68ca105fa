"""Each worker keeps its rows on its own disk, and takes from each batch those that it has."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import functions

from outsize import data
from outsize.data.classes import Renumbering
from outsize.data.errors import DataError
from outsize.data.formats.files import is_sample
from outsize.data.formats.picking import Picks
from outsize.data.formats.reader import Reader
from outsize.data.loading.sharding import DataShard
from outsize.data.order import Indices
from outsize.data.records import Records
from outsize.parallel.comm.communicator import Communicator
from outsize.spark import columns
from outsize.spark.versions import to_arrow

_ID, _SET = "outsize_id", "outsize_set"
# An id of Spark's has its partition above these bits, and its place in that below.
_PLACE_BITS = 33


def sharded(
    frames: Sequence[Any], picks: Picks, order_by: Sequence[str] | None, workers: int, *, shuffles: bool
) -> Any:
    """With one partition for each worker. A hash orders the rows alike however often Spark works them out."""
    numbered = []
    for number, frame in enumerate(frames):
        picked = columns.numbered(frame, picks)
        if order_by or shuffles:
            frame = frame.orderBy(
                *order_by or [functions.xxhash64(*(columns.column(frame, name) for name in picks.fields))]
            )
        numbered.append(
            frame.select(*picked, functions.monotonically_increasing_id().alias(_ID), functions.lit(number).alias(_SET))
        )
    joined = numbered[0] if len(numbered) == 1 else numbered[0].unionByName(numbered[1])
    return joined.repartition(workers, _ID).sortWithinPartitions(_SET, _ID)


class Spool:
    """One worker's rows of one DataFrame, in a Parquet file."""

    def __init__(self, path: Path, number: int, picks: Picks) -> None:
        self._picks = picks
        self._path, self._number, self._ids = path, number, [np.empty(0, np.int64)]
        self._writer: Any = None
        self._first = b""

    def add(self, batch: Any) -> None:
        if own := batch.filter(pc.equal(batch[_SET], self._number)):
            self._ids.append(own[_ID].to_numpy().copy())
            own = own.drop_columns([_ID, _SET]).rename_columns(self._picks.fields)
            if self._writer is None:
                self._writer = pq.ParquetWriter(self._path, own.schema)
                pq.write_table(pa.table(own[:1]), first := io.BytesIO())
                self._first = first.getvalue()
            self._writer.write_batch(own)

    def open(self, group: Communicator, options: dict[str, Any]) -> tuple[Records, DataShard]:
        """As if the worker had all rows, and which of them it does have."""
        ids = np.concatenate(self._ids)
        partitions, own_counts = np.unique(ids >> _PLACE_BITS, return_counts=True)
        counts = group.gather(np.column_stack([partitions, own_counts]).tolist(), "counting rows")
        if not any(counts):
            raise DataError(
                f"The DataFrame {'to validate' if self._number else 'to train'} on has no rows. Check its filters."
            )
        if self._writer:
            self._writer.close()
        if not all(counts):  # A worker with no rows still needs one to keep in step with.
            first = group.share(
                np.frombuffer(self._first, np.uint8).copy(), next(rank for rank, own in enumerate(counts) if own)
            )
            if not self._writer:
                self._path.write_bytes(first.tobytes())
        sizes = np.zeros(max(partition for own in counts for partition, _ in own) + 1, np.int64)
        for partition, count in (pair for own in counts for pair in own):
            sizes[partition] += count
        numbers = (sizes.cumsum() - sizes)[ids >> _PLACE_BITS] + ids % 2**_PLACE_BITS
        records = self._records(group, options)
        renumbered = _RenumberedColumns if hasattr(records.reader, "take") else _RenumberedRows
        records.reader = renumbered(records.reader, numbers, int(sizes.sum()))
        return records, SpooledShard(group.rank, group.size, numbers=numbers)

    def _records(self, group: Communicator, options: dict[str, Any]) -> Records:
        roles: Any = self._picks.roles
        if self._number and "classes" in options:
            self._require_known(group, list(map(str, options["classes"])))
        records = data.open(self._path, **roles, **options)
        if "classes" not in options and (
            found := sorted({name for own in group.gather(records.classes, "listing classes") for name in own or ()})
        ):
            return data.open(self._path, **roles, **options, classes=found)
        return records

    def _require_known(self, group: Communicator, classes: list[str]) -> None:
        """Now and in every worker, and not at the first validation in the one that has the row."""
        if isinstance(target := self._picks.target, str):
            batches = pq.ParquetFile(self._path).iter_batches(columns=[target])
            is_text = pq.read_schema(self._path).field(target).type in (pa.string(), pa.large_string())
            own = {name for batch in batches if is_text for name in batch[target].unique().to_pylist()}
            own = {name for name in own if name and not is_sample(name)}
            found = group.gather(sorted(own), "listing classes")
            Renumbering({}, classes).require_known(name for each in found for name in each)


@dataclass(frozen=True, eq=False)
class SpooledShard(DataShard):
    """A worker's part of each batch: the rows that are on its disk.

    Attributes:
        numbers: Of the worker's rows among all, in order.
    """

    numbers: Indices = field(kw_only=True)

    def offsets(self, number: int, indices: Indices) -> Indices:
        return np.flatnonzero(self.numbers.searchsorted(indices, "right") > self.numbers.searchsorted(indices))

    def stand_in(self, indices: Indices) -> Indices:
        return self.numbers[:1] if len(self.numbers) else indices[:1]


class _RenumberedRows(Reader):
    """A worker's samples, by their places among those of all workers."""

    is_portable = False

    def __init__(self, own: Any, numbers: Indices, total: int) -> None:
        self._own, self._numbers, self._total = own, numbers, total
        own.is_a_copy = True

    def __len__(self) -> int:
        return self._total

    def read(self, index: int) -> Any:
        return self._own.read(int(self._places(index)))

    def locate(self, index: int) -> str:
        return f"the DataFrame's row {index:,}"

    def files(self) -> Iterable[str]:
        return self._own.files()

    def _places(self, indices: Any) -> Any:
        """For a row that another worker has, a near one. Only a stand-in asks for that."""
        return np.minimum(self._numbers.searchsorted(indices), len(self._own) - 1)


class _RenumberedColumns(_RenumberedRows):
    """The same, for a table whose batches are taken in one go."""

    def take(self, indices: Indices) -> Any:
        return self._own.take(self._places(indices))


def first_row_to(frame: Any, picks: Picks, path: Path) -> None:
    first = frame.select(*(columns.column(frame, name).alias(name) for name in picks.fields)).limit(1)
    pq.write_table(to_arrow(first), path)
