"""CSV. The file is read through once, into Arrow batches of text on the disk, so that its types hold for all of it."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from outsize.data.errors import DataError, some
from outsize.data.formats.cells import Cells, is_number, typed
from outsize.data.formats.reader import parsing
from outsize.data.formats.tables import Part
from outsize.data.formats.text import LONGEST_LINE, lines_of, open_text
from outsize.data.storage.scratch import Scratch
from outsize.data.storage.store import Store
from outsize.files.urls import shown

_DELIMITERS = ",;\t|"
_LINES_TO_SNIFF, _CHARACTERS_AT_ONCE, _MOST_COLUMNS = 50, 2**20, 10**5


@dataclass(frozen=True)
class Dialect:
    encoding: str | None
    delimiter: str | None
    decimal: str | None
    header: bool | None
    skip_rows: int


class CsvFiles:
    """Files with the same columns.

    Attributes:
        notes: For each column of text that has mostly numbers, what keeps it from being one of numbers.
    """

    def __init__(self, store: Store, names: list[str], dialect: Dialect) -> None:
        self._dialect, self._scratch, self._delimiter = dialect, Scratch(), ","
        self._columns: list[str] = []
        self._cells: list[Cells] = []
        self.parts: list[Part] = []
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        for name in names:
            with parsing(name, "CSV"), open_text(store, name, dialect.encoding) as file:
                self._read(name, lines_of(file, name))
        self._kinds, self.notes = dict[str, str](), dict[str, str]()
        for column, cells in zip(self._columns, self._cells, strict=True):
            if not (kind := cells.kind(self._delimiter, dialect.decimal)):
                assert cells.first_mark
                raise DataError(
                    f"{shown(names[0])}, line {cells.first_mark[0]}, has {cells.first_mark[1]!r:.60} in the column "
                    f'{column!r:.60}. Its mark may be for decimals or for thousands. Give decimal="." or decimal=",".'
                )
            if cells.present or not column.startswith("Unnamed: "):
                self._kinds[column] = kind
            if kind == "text" and 2 * cells.numeric_looking >= cells.present > 0:
                self.notes[column] = cells.why_not_numbers()
        self.schema = pa.schema({c: typed(pa.array([], pa.string()), kind).type for c, kind in self._kinds.items()})

    def _read(self, name: str, lines: Iterator[str]) -> None:
        first_row, characters, rows, numbers = 0, 0, [], []
        for number, row in itertools.chain(self._rows(name, lines), [(0, [])]):
            if row:
                rows.append(row)
                numbers.append(number)
                characters += sum(map(len, row)) + 4 * len(row)
            if rows and (not row or characters > _CHARACTERS_AT_ONCE):
                self._keep(name, first_row, rows, numbers)
                first_row, characters, rows, numbers = first_row + len(rows), 0, [], []

    def _rows(self, name: str, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        skipped = self._dialect.skip_rows
        start = list(itertools.islice(lines, skipped, skipped + _LINES_TO_SNIFF))
        hint = re.fullmatch(r'"?sep=(.)"?[\r\n]*', start[0]) if start else None  # Excel's.
        start, skipped = start[bool(hint) :], skipped + bool(hint)
        self._delimiter = self._dialect.delimiter or (hint[1] if hint else _delimiter_of(name, start))
        reader = csv.reader(
            itertools.chain(start, lines), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        columns: list[str] = []
        try:
            for row in reader:
                if not any(map(str.strip, row)):
                    continue
                if not columns:
                    columns = self._columns_of(name, row)
                    if self._dialect.header is not False:
                        continue
                if len(row) < len(columns) or any(row[len(columns) :]):
                    raise DataError(
                        f"{shown(name)}, line {skipped + reader.line_num}, has {len(row)} "
                        f"cell{'s' * (len(row) != 1)}, and the first has {len(columns)}: "
                        f"{self._delimiter.join(row)!r:.100}. Correct it, or give `delimiter`, or "
                        "`skip_rows` if lines come before the header."
                    )
                yield skipped + reader.line_num, row[: len(columns)]
        except csv.Error as error:
            raise DataError(f"{shown(name)}, line {skipped + reader.line_num}: {error}. Check its quotes.") from None

    def _columns_of(self, name: str, row: list[str]) -> list[str]:
        if len(row) > _MOST_COLUMNS:
            raise DataError(f"{shown(name)} has {len(row):,} columns, and the most is {_MOST_COLUMNS:,}. Use an .npy.")
        if self._dialect.header is None and (numbers := list(filter(is_number, row))):
            raise DataError(
                f"The first line of {shown(name)} has numbers ({some(numbers, 3)}), so it may be a header or data. "
                'Give header=True, or header=False to name the columns "0", "1" and so on.'
            )
        has_header = self._dialect.header is not False
        columns = [cell.strip() or f"Unnamed: {at}" if has_header else str(at) for at, cell in enumerate(row)]
        if len(set(columns)) < len(columns):
            repeated = next(one for one, other in itertools.pairwise(sorted(columns)) if one == other)
            raise DataError(f"{shown(name)} has two columns named {repeated!r:.60}. Rename one.")
        if not self._columns:
            self._columns, self._cells = columns, [Cells() for _ in columns]
        if columns != self._columns:
            raise DataError(
                f"{shown(name)} has the columns {some(columns)}, and the files before it {some(self._columns)}."
            )
        return columns

    def _keep(self, name: str, first_row: int, rows: list[list[str]], numbers: list[int]) -> None:
        batch = pa.record_batch([pa.array(column, pa.string()) for column in zip(*rows, strict=True)], self._columns)
        for cells, column in zip(self._cells, batch.columns, strict=True):
            cells.note(column, numbers)
        data, schema = batch.serialize(), batch.schema
        start, size = self._scratch.append(data), data.size

        def load(columns: list[str]) -> list[Any]:
            text = pa.ipc.read_record_batch(pa.py_buffer(self._scratch.read(start, size)), schema)
            return [pa.record_batch({column: typed(text[column], self._kinds[column]) for column in columns})]

        self.parts.append(Part(name, first_row, len(rows), load))


def _delimiter_of(name: str, lines: list[str]) -> str:
    """The one that splits the header. If several do, the one that splits every line alike."""
    counts = {}
    for delimiter in _DELIMITERS:
        rows = [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if "".join(row).strip()]
        if rows and len(rows[0]) > 1:
            counts[delimiter] = {len(row) for row in rows[: -1 if len(lines) >= _LINES_TO_SNIFF else None]}
    fitting = [delimiter for delimiter, found in counts.items() if len(found) == 1] or list(counts)[:1]
    if len(fitting) > 1:
        raise DataError(f"The cells of {shown(name)} may be separated by any of {some(fitting)}. Give `delimiter`.")
    if not fitting and any(delimiter in line for delimiter in ";\t" for line in lines[1:2]):
        return ";" if ";" in lines[1] else "\t"  # Something comes before the header, and the next line will say so.
    return fitting[0] if fitting else ","
