"""Tables are stored by column and trained on by row. Each part is turned round on its first use, onto the disk."""

import bisect
import functools
import itertools
import pickle
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from outsize.data.errors import DataError, some
from outsize.data.formats.files import below, is_sample, read_file
from outsize.data.formats.picking import Picks, are_numbers
from outsize.data.formats.reader import Reader
from outsize.data.formats.rows import chosen
from outsize.data.formats.text import MOST_CLASSES, classes_of
from outsize.data.order import Indices
from outsize.data.storage.scratch import Scratch
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

_PLACE = np.dtype([("start", "i8"), ("size", "i8")])


class RowGroup(NamedTuple):
    """A run of rows in one file.

    Attributes:
        load: Takes the names of columns, and gives Arrow batches.
        row_of: Takes a row's place in the part to its place in the file, if that has empty rows between.
    """

    name: str
    first_row: int
    rows: int
    load: Callable[[list[str]], Iterable[Any]]
    row_of: Callable[[int], int] | None = None

    def row(self, at: int) -> int:
        return self.row_of(at) if self.row_of else self.first_row + at


class Table(Reader):
    """The reader of a table whose columns are of any types.

    Attributes:
        picks: With the input filled in, if only the target was named.
    """

    is_portable = False
    is_a_copy = False  # Of data from elsewhere, so that its file and row numbers would only mislead.

    def __init__(
        self, store: Store, schema: Any, parts: list[RowGroup], picks: Picks, notes: Mapping[str, str]
    ) -> None:
        self._store, self._parts, self._schema = store, parts, schema
        self._starts = [0, *itertools.accumulate(part.rows for part in parts)]
        self._unturned, self._lock = set(range(len(parts))), threading.Lock()
        self._rows, self._objects, self._layout = Scratch(), Scratch(), _PLACE
        name = parts[0].name
        chosen(name, schema.names, picks.fields)
        picks = picks.with_input_among(schema.names)
        self.picks, self._columns = picks, chosen(name, schema.names, picks.fields)
        for column in picks.fields:
            is_label = column == picks.target and (picks.classes or self._has_codes(column))
            if not is_label and (column in notes or (column in picks.joined and _is_text(schema.field(column).type))):
                raise DataError(
                    f"The column {column!r:.60} of {shown(name)} is text and not numbers: "
                    f"{notes.get(column, 'it has words')}. Correct that, or leave it out of `input`. "
                    "For a target with names, give `classes`."
                )
        self.classes, self._target = picks.classes, picks.target
        if isinstance(picks.target, str) and _is_text(schema.field(picks.target).type) and not self.classes:
            self.classes = self._distinct(picks.target)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> dict[str, Any]:
        start, size = self._stored([index])[0].item()
        record = pickle.loads(self._objects.read(start, size))  # Our own, from a file that has no name.
        for column in self._columns_of_paths:
            if isinstance(value := record[column], str) and is_sample(value):
                root = posixpath.dirname(self._parts[self._part_of(index)].name)
                record[column] = read_file(self._store, root, value.replace("\\", "/"))
        return record

    def locate(self, index: int) -> str:
        part = self._parts[at := self._part_of(index)]
        return "a row" if self.is_a_copy else f"{shown(part.name)}, row {part.row(index - self._starts[at])}"

    def row_of(self, index: int) -> int:
        part = self._parts[at := self._part_of(index)]
        return self._first_rows[part.name] + part.row(index - self._starts[at])

    @functools.cached_property
    def _first_rows(self) -> dict[str, int]:
        """Of each file, among those of all."""
        counts = {part.name: part.row(part.rows - 1) + 1 for part in self._parts}
        return dict(zip(counts, [0, *itertools.accumulate(counts.values())], strict=False))

    @property
    def _columns_of_paths(self) -> list[str]:
        columns = (self.picks.input, self.picks.target)
        return [each for each in columns if isinstance(each, str) and _is_text(self._schema.field(each).type)]

    def named_files(self) -> Iterator[str]:
        for part, column in itertools.product(self._parts, self._columns_of_paths):
            names = (name for batch in part.load([column]) for name in batch[column].to_pylist() if name)
            yield from (below(posixpath.dirname(part.name), n.replace("\\", "/")) for n in filter(is_sample, names))

    def files(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self._parts))

    def stored_numbers(self) -> list[int] | None:
        if self.classes or not isinstance(self._target, str):
            return None
        return list(self._values(self._target)) if pa.types.is_integer(self._schema.field(self._target).type) else None

    def _has_codes(self, column: str) -> bool:
        """Whether it is text only because of leading zeros, as in 007, or of its length."""
        batches = (batch for part in self._parts for batch in part.load([column]))
        is_text = _is_text(self._schema.field(column).type)
        return is_text and all(cell.isdecimal() for each in batches for cell in each[column].to_pylist() if cell)

    def _values(self, column: str) -> set[Any]:
        batches = (batch for part in self._parts for batch in part.load([column]))
        return {value for batch in batches for value in batch[column].unique().to_pylist()} - {None, ""}

    def _part_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    def _stored(self, indices: list[int]) -> NDArray[Any]:
        size = self._layout.itemsize
        for at in sorted(self._unturned.intersection(map(self._part_of, indices))) if self._unturned else ():
            with self._lock:
                if at in self._unturned:
                    row = self._starts[at]
                    for batch in self._parts[at].load(self._columns):
                        self._rows.write(row * size, self._turned(batch).tobytes())
                        row += len(batch)
                    self._unturned.remove(at)
                    pa.default_memory_pool().release_unused()
        return np.frombuffer(self._rows.gather([index * size for index in indices], size), self._layout)

    def _turned(self, batch: Any) -> NDArray[Any]:
        columns = [
            c.cast(pa.timestamp("us", c.type.tz), safe=False) if pa.types.is_timestamp(c.type) else c for c in batch
        ]
        rows = [pickle.dumps(row) for row in pa.record_batch(columns, batch.schema.names).to_pylist()]
        places = np.empty(len(rows), _PLACE)
        places["size"] = list(map(len, rows))
        places["start"] = self._objects.append(b"".join(rows)) + places["size"].cumsum() - places["size"]
        return places

    def _distinct(self, column: str) -> list[str] | None:
        found: set[str] = set()
        for batch in (batch for part in self._parts for batch in part.load([column])):
            found.update(filter(None, batch[column].unique().to_pylist()))
            if any(map(is_sample, itertools.islice(found, 1))):
                return None
            if len(found) > MOST_CLASSES:
                break
        return classes_of(found, f"The column {column!r:.60} of {shown(self._parts[0].name)}")


class Numbers(Table):
    """A table whose picked columns hold one number or class each. A batch of it is one gather."""

    def __init__(self, table: Table) -> None:
        vars(self).update(vars(table))
        self.roles, self.picks = table.picks.roles, Picks()
        layout = []
        for role, columns in self.roles.items():
            is_scalar = isinstance(columns, str) and role != "input"
            is_whole = is_scalar and role == "target" and not pa.types.is_floating(self._schema.field(columns).type)
            layout.append((role, "i8" if is_whole else "f4", () if is_scalar else (len(_listed(columns)),)))
        self._layout = np.dtype([*layout, ("gap", "i4")])

    @staticmethod
    def suits(table: Table) -> bool:
        def is_plain(column: str) -> bool:
            kind = table._schema.field(column).type
            if column == table.picks.target and table.classes:
                return _is_text(kind) or (pa.types.is_integer(kind) and are_numbers(table.classes))
            return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

        return bool(table.picks.fields) and all(map(is_plain, table.picks.fields))

    def read(self, index: int) -> dict[str, Any]:
        return {
            role: rows[0].item() if rows.dtype == "i8" else rows[0]
            for role, rows in self.take(np.array([index])).items()
        }

    def take(self, indices: Indices) -> dict[str, NDArray[Any]]:
        rows = self._stored(indices.tolist())
        if rows["gap"].any():
            at = rows["gap"].nonzero()[0][0]
            column = self._columns[rows["gap"][at] - 1]
            unknown = self._unknown_classes if column == self._target and self.classes else []
            or_class = f", or one that is not among `classes`: {some(unknown)}" * bool(unknown)
            raise DataError(
                f"{self.locate(int(indices[at]))} has no value in the column {column!r:.60}{or_class}. Fill it in."
            )
        return {role: rows[role].copy() for role in self.roles}

    @functools.cached_property
    def _unknown_classes(self) -> list[str]:
        return sorted(set(map(str, self._values(str(self._target)))).difference(self.classes or ()))

    def _turned(self, batch: Any) -> NDArray[Any]:
        rows, numbers = np.zeros(len(batch), self._layout), {column: at for at, column in enumerate(self._columns, 1)}
        for role, columns in self.roles.items():
            for at, name in enumerate(_listed(columns)):
                column = batch[name]
                if name == self._target and self.classes:
                    column = pc.index_in(column.cast(pa.string()), pa.array(self.classes, pa.string()))
                rows["gap"][column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)] = numbers[name]
                values = column.fill_null(pa.scalar(0).cast(column.type)) if column.null_count else column
                rows[role][(slice(None), at)[: rows[role].ndim]] = values.to_numpy(zero_copy_only=False)
        return rows


def _listed(columns: str | list[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else columns


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)
