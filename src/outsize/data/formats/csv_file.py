"""CSV. The file is read through once, into Arrow batches of text on the disk, so that its types hold for all of it."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from outsize.data.errors import DataError, some
from outsize.data.formats import csv_layout
from outsize.data.formats.cells import Cells, typed
from outsize.data.formats.csv_layout import LINES_TO_SNIFF, Dialect, Style, is_blank
from outsize.data.formats.numerals import is_number
from outsize.data.formats.picking import Picks
from outsize.data.formats.reader import parsing
from outsize.data.formats.tables import RowGroup
from outsize.data.formats.text import LONGEST_LINE, lines_of, open_text
from outsize.data.storage.scratch import Scratch
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

_CHARACTERS_AT_ONCE, _MOST_COLUMNS = 2**20, 10**5
# A row's line, its place among the rows below the header, and its cells.
_Row = tuple[int, int, list[str]]


class CsvFiles:
    """Files with the same columns.

    Attributes:
        notes: For each column of text that has mostly numbers, what keeps it from being one of numbers.
    """

    def __init__(self, store: Store, names: list[str], dialect: Dialect, picks: Picks) -> None:
        self._store, self._dialect, self._wanted, self._scratch = store, dialect, picks.fields, Scratch()
        self.style = Style()
        self._columns: list[str] = []
        self._cells: list[Cells] = []
        self.parts: list[RowGroup] = []
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        for name in names:
            with parsing(name, "CSV"):
                self._read(name)
        found = {column: cells.kinds(dialect.decimal) for column, cells in zip(self._columns, self._cells, strict=True)}
        # Between commas, a quoted "3,7" may as well be a list.
        telling = [column for column in found if self.style.delimiter != "," or column in (picks.fields or found)]
        marks = {mark for mark, *doubt in map(found.__getitem__, telling) if mark in ".," and not doubt}
        self._kinds, self.notes = dict[str, str](), dict[str, str]()
        for (column, kinds), cells in zip(found.items(), self._cells, strict=True):
            kind = kinds[0] if len(kinds) == 1 else self._decimal_mark(names[0], column, cells, marks)
            if column == picks.target and _are_names(picks.classes, kind):
                kind = "text"
            if cells.present or not column.startswith("Unnamed: "):
                self._kinds[column] = kind
            if kind == "text" and 2 * cells.numeric_looking >= cells.present > 0:
                self.notes[column] = cells.why_not_numbers()
        used = set(self._kinds.values()) & {".", ","}
        self.style = self.style._replace(decimal=dialect.decimal or (used.pop() if len(used) == 1 else None))
        self.schema = pa.schema({c: typed(pa.array([], pa.string()), kind).type for c, kind in self._kinds.items()})

    def _decimal_mark(self, name: str, column: str, cells: Cells, marks: set[str]) -> str:
        """For a column that does not tell: that of the other columns, or of a file like this one."""
        assert cells.first_mark
        (line, cell), like = cells.first_mark, self._dialect.like
        if len(marks) == 1 and self.style.delimiter not in marks:
            return next(iter(marks))
        if not marks and like.decimal and like.delimiter == self.style.delimiter:
            return like.decimal
        if not marks and self.style.delimiter != ";" and "," not in cell:
            return "."
        raise DataError(
            f"{shown(name)}, line {line}, has {cell!r:.60} in the column {column!r:.60}. "
            'Its mark may be for decimals or for thousands. Give decimal="." or decimal=",".'
        )

    def _lines(self, name: str) -> Iterator[str]:
        with open_text(self._store, name, self._dialect.encoding) as file:
            yield from itertools.islice(lines_of(file, name), self._dialect.skip_rows, None)

    def _read(self, name: str) -> None:
        characters, rows = 0, list[_Row]()
        for row in self._rows(name):
            rows.append(row)
            if (characters := characters + sum(map(len, row[2])) + 4 * len(row[2])) > _CHARACTERS_AT_ONCE:
                self._keep(name, rows)
                characters, rows = 0, []
        if rows:
            self._keep(name, rows)

    def _rows(self, name: str) -> Iterator[_Row]:
        rows, dialect = self._all_rows(name), self._dialect
        if not (start := list(itertools.islice(rows, LINES_TO_SNIFF))):
            return
        cells, header = [row for _, _, row in start], dialect.header
        is_told = bool(header or dialect.skip_rows)
        titles = 0 if header is False else csv_layout.title_rows(name, cells, self._wanted, is_told=is_told)
        if header is None:
            header = csv_layout.has_header(name, cells[titles:], self._wanted, dialect.like.header)
        self.style = self.style._replace(header=header)
        width, first = self._take_columns(name, cells[titles], header), start[titles][1] + 1 if header else 0
        for line, place, row in itertools.chain(start[titles + header :], rows):
            if len(row) < width or any(row[width:]):
                raise DataError(
                    f"{shown(name)}, line {line}, has {len(row)} cell{'s' * (len(row) != 1)}, and the first has "
                    f"{width}: {str(self.style.delimiter).join(row)!r:.100}. Correct it, or give `delimiter`, or "
                    "`skip_rows` if lines come before the header."
                )
            yield line, place - first, row[:width]

    def _all_rows(self, name: str) -> Iterator[_Row]:
        """Those that are not blank."""
        lines, dialect = self._lines(name), self._dialect
        start = list(itertools.islice(lines, LINES_TO_SNIFF))
        hint = re.fullmatch(r'"?sep=(.)"?[\r\n]*', start[0]) if start else None  # Excel's.
        start, skipped = start[bool(hint) :], dialect.skip_rows + bool(hint)
        delimiter = dialect.delimiter or (
            hint[1] if hint else csv_layout.delimiter_of(name, start, dialect, self._wanted)
        )
        self.style = self.style._replace(delimiter=delimiter)
        has_quoting = delimiter != "\t" or not csv_layout.are_quotes_text(self._lines(name))
        reader = csv_layout.reader(itertools.chain(start, lines), delimiter, has_quoting=has_quoting, strict=True)
        try:
            yield from (
                (skipped + reader.line_num, place, row) for place, row in enumerate(reader) if not is_blank(row)
            )
        except csv.Error as error:
            raise DataError(f"{shown(name)}, line {skipped + reader.line_num}: {error}. Check its quotes.") from None

    def _take_columns(self, name: str, row: list[str], is_header: bool) -> int:
        if len(row) > _MOST_COLUMNS:
            raise DataError(f"{shown(name)} has {len(row):,} columns, and the most is {_MOST_COLUMNS:,}. Use an .npy.")
        columns = [cell.strip() or f"Unnamed: {at}" if is_header else str(at) for at, cell in enumerate(row)]
        if len(set(columns)) < len(columns):
            repeated = next(one for one, other in itertools.pairwise(sorted(columns)) if one == other)
            raise DataError(f"{shown(name)} has two columns named {repeated!r:.60}. Rename one.")
        if not self._columns:
            self._columns, self._cells = columns, [Cells() for _ in columns]
        if columns != self._columns:
            raise DataError(
                f"{shown(name)} has the columns {some(columns)}, and the files before it {some(self._columns)}."
            )
        return len(columns)

    def _keep(self, name: str, rows: list[_Row]) -> None:
        lines, places, cells = zip(*rows, strict=True)
        batch = pa.record_batch([pa.array(column, pa.string()) for column in zip(*cells, strict=True)], self._columns)
        for seen, column in zip(self._cells, batch.columns, strict=True):
            seen.note(column, lines)
        data, schema = batch.serialize(), batch.schema
        start, size = self._scratch.append(data), data.size

        def load(columns: list[str]) -> list[Any]:
            text = pa.ipc.read_record_batch(pa.py_buffer(self._scratch.read(start, size)), schema)
            return [pa.record_batch({column: typed(text[column], self._kinds[column]) for column in columns})]

        has_gaps = places[-1] - places[0] >= len(places)
        row_of = functools.partial(self._place, self._scratch.append(np.array(places, "<i8"))) if has_gaps else None
        self.parts.append(RowGroup(name, places[0], len(rows), load, row_of))

    def _place(self, start: int, at: int) -> int:
        return int.from_bytes(self._scratch.read(start + 8 * at, 8), "little")


def _are_names(classes: list[str] | None, kind: str) -> bool:
    """Whether a target's cells are those classes' names, as 0.5 or True may be."""
    if not classes or kind not in ("truth", ".", ","):
        return False
    return all(name.lower() in ("true", "false") if kind == "truth" else is_number(name) for name in classes)
