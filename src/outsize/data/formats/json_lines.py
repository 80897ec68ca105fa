"""JSON Lines. The files are read through once, onto the disk, so that any line can be had."""

import bisect
import json
import math
import posixpath
from array import array
from collections.abc import Iterator
from typing import Any

from outsize.data.errors import DataError
from outsize.data.formats.files import below, is_sample, read_file
from outsize.data.formats.picking import Picks
from outsize.data.formats.reader import Reader, parsing
from outsize.data.formats.rows import chosen
from outsize.data.formats.text import MOST_CLASSES, classes_of, lines_of, open_text
from outsize.data.storage.scratch import Scratch
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

_MOST_FIELDS = 10**5


class JsonLines(Reader):
    """The reader of JSON Lines. Each line that is not blank is an object, and a sample.

    Attributes:
        picks: With the input filled in, if only the target was named.
    """

    is_portable = False

    def __init__(self, store: Store, names: list[str], picks: Picks, encoding: str | None) -> None:
        self._store, self._names, self._scratch = store, names, Scratch()
        self._starts, self._rows, self._firsts, self._first_rows = array("q"), array("q"), list[int](), [0]
        labels: set[str] | None = set() if isinstance(picks.target, str) and not picks.classes else None
        fields: dict[str, bool] = {}  # Whether each has a fraction anywhere.
        for name in names:
            self._firsts.append(len(self))
            for record in self._keep(name, encoding):
                if picks.fields and len(fields) < _MOST_FIELDS:
                    fields |= {field: fields.get(field) or _has_fraction(value) for field, value in record.items()}
                if labels is not None:
                    label = record.get(str(picks.target))
                    if label is not None and (not isinstance(label, str) or is_sample(label)):
                        labels = None
                    elif label and len(labels) <= MOST_CLASSES:
                        labels.add(label)
        self._starts.append(self._scratch.size)
        if len(self):
            chosen(names[0], fields, picks.fields)
        self.picks, self.classes = picks.with_input_among(list(fields)), picks.classes
        self._floats = [field for field in self.picks.fields if fields.get(field)]
        if labels:
            self.classes = classes_of(labels, f"The field {picks.target!r:.60} of {shown(names[0])}")

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> dict[str, Any]:
        record = self._record(index)
        record |= {field: _as_floats(record[field]) for field in self._floats if field in record}
        for field, name in self._named_files(record):
            record[field] = read_file(self._store, posixpath.dirname(self._names[self._file_of(index)]), name)
        return record

    def row_of(self, index: int) -> int:
        return self._first_rows[self._file_of(index)] + self._rows[index]

    def locate(self, index: int) -> str:
        return f"{shown(self._names[self._file_of(index)])}, line {self._rows[index] + 1}"

    def files(self) -> list[str]:
        return self._names

    def named_files(self) -> Iterator[str]:
        for index in range(len(self)):
            folder = posixpath.dirname(self._names[self._file_of(index)])
            yield from (below(folder, name) for _, name in self._named_files(self._record(index)))

    def _named_files(self, record: dict[str, Any]) -> list[tuple[str, str]]:
        texts = [(f, record.get(f)) for f in (self.picks.input, self.picks.target) if isinstance(f, str)]
        return [(field, text.replace("\\", "/")) for field, text in texts if isinstance(text, str) and is_sample(text)]

    def _record(self, index: int) -> dict[str, Any]:
        return json.loads(self._scratch.read(start := self._starts[index], self._starts[index + 1] - start))

    def _file_of(self, index: int) -> int:
        return bisect.bisect_right(self._firsts, index) - 1

    def _keep(self, name: str, encoding: str | None) -> Iterator[dict[str, Any]]:
        row = -1
        with parsing(name, "JSON Lines"), open_text(self._store, name, encoding) as file:
            for row, line in enumerate(lines_of(file, name)):
                if line.strip():
                    yield _parsed(line, f"{shown(name)}, line {row + 1},")
                    self._starts.append(self._scratch.append(line.encode()))
                    self._rows.append(row)
        self._first_rows.append(self._first_rows[-1] + row + 1)


def _has_fraction(value: Any) -> bool:
    if isinstance(value, list):
        kinds = set(map(type, value))
        return float in kinds or (list in kinds and any(map(_has_fraction, value)))
    return isinstance(value, float)


def _as_floats(value: Any) -> Any:
    """JavaScript writes 2.0 as 2, and a field has one type on all lines. NaN is a value that is missing."""
    if isinstance(value, list):
        return list(map(_as_floats, value))
    return (None if math.isnan(value) else float(value)) if isinstance(value, int | float) else value


def _parsed(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "it is too deep"
        raise DataError(f"{where} is not JSON: {cause}. Each line has to be one whole object.") from None
    if not isinstance(record, dict):
        raise DataError(f'{where} is {line.strip()!r:.60}. Each line has to be an object, such as {{"text": "..."}}.')
    return record
