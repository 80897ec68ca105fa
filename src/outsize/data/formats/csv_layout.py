"""Telling from a CSV file's first lines how its cells are separated and quoted, and where its header is."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outsize.data.errors import DataError, some
from outsize.data.formats.files import is_sample
from outsize.data.formats.numerals import is_number
from outsize.runtime.urls import shown

LINES_TO_SNIFF = 50
_DELIMITERS = ",;\t|"
_CODE_OR_DATE = re.compile(r"[0-9][-0-9/.:T ]*")
_WELL_QUOTED = re.compile(r' *"([^"]|"")*+"')


class Style(NamedTuple):
    """How a file was found to be written. `None` where it did not tell."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None


@dataclass(frozen=True)
class Dialect:
    """What the caller says of a file.

    Attributes:
        like: The style of another file with these columns. It settles only what this one leaves in doubt.
    """

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    like: Style = Style()  # noqa: RUF009


def reader(lines: Iterable[str], delimiter: str, *, has_quoting: bool = True, strict: bool = False) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


def is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def delimiter_of(name: str, lines: list[str], dialect: Dialect, wanted: Sequence[str]) -> str:
    """The one that splits every line alike, or every line after a title."""
    widths, usual = {}, dialect.like.delimiter
    for delimiter in _DELIMITERS:
        rows = [row for row in reader(lines, delimiter, has_quoting=_is_quoted(lines, delimiter)) if not is_blank(row)]
        widths[delimiter] = list(map(len, rows[: -1 if len(lines) >= LINES_TO_SNIFF and len(rows) > 1 else None]))
    splitting = [each for each, own in widths.items() if own and own[0] > 1]
    fitting = [each for each in splitting if len(set(widths[each])) == 1]
    if not fitting:
        runs = {each: _last_run(own) for each, own in widths.items() if own and own[-1] > 1}
        titled = [
            each
            for each, run in runs.items()
            if run == max(runs.values()) > 1 and _ends_in_a_table(lines, each, run, wanted)
        ]
        fitting = titled or splitting[:1] or [each for each in ";\t" if each in "".join(lines[1:2])][:1]
    if usual in fitting or not fitting:
        return usual or ("\t" if re.search(r"\.tsv(\.gz)?$", name, re.IGNORECASE) else ",")
    if len(fitting) > 1 and dialect.decimal in fitting:
        fitting.remove(dialect.decimal)
    if len(fitting) > 1:
        raise DataError(f"The cells of {shown(name)} may be separated by any of {some(fitting)}. Give `delimiter`.")
    return fitting[0]


def _is_quoted(lines: list[str], delimiter: str) -> bool:
    return delimiter != "\t" or not are_quotes_text(lines)


def _last_run(widths: list[int]) -> int:
    return len(list(next(itertools.groupby(reversed(widths)))[1]))


def _ends_in_a_table(lines: list[str], delimiter: str, run: int, wanted: Sequence[str]) -> bool:
    rows = [row for row in reader(lines, delimiter) if not is_blank(row)]
    rows = rows[max(0, len(rows) - run - (len(lines) >= LINES_TO_SNIFF)) :]
    return _names(rows[0], wanted) or _is_header_over_values(rows)


def _names(row: list[str], wanted: Sequence[str]) -> bool:
    return bool(wanted) and {cell.strip() for cell in row} >= set(wanted)


def _is_header_over_values(rows: list[list[str]]) -> bool:
    return not any(map(_is_value, rows[0])) and any(_is_value(cell) for row in rows[1:] for cell in row)


def are_quotes_text(lines: Iterable[str]) -> bool:
    """Whether tab-separated lines are one row each, though a cell begins with a quote that does not end it."""
    width, has_stray = 0, False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\r\n").split("\t")
        if (len(cells) != width and width > 1) or (not width and all(map(_WELL_QUOTED.fullmatch, cells))):
            return False
        width = len(cells)  # A title may have come first.
        has_stray = has_stray or ('"' in line and any(map(_has_stray_quote, cells)))
    return has_stray and width > 1


def _has_stray_quote(cell: str) -> bool:
    return cell.lstrip(" ").startswith('"') and not _WELL_QUOTED.fullmatch(cell)


def title_rows(name: str, rows: list[list[str]], wanted: Sequence[str], *, is_told: bool) -> int:
    """How many of these rows, none of them blank, come before the header. A title leaves half of the cells empty.

    Args:
        is_told: The caller has said that there is a header, or where.
    """
    filled = [sum(map(bool, map(str.strip, row))) for row in rows]
    width = max(statistics.multimode(filled[len(filled) // 2 :]))
    count = next((at for at, own in enumerate(filled) if 2 * own > width), 0)
    if not count and rows[1:] and filled[0] < filled[1] == width and _is_header_over_values(rows[1:]):
        count = 1
    is_of_pandas = filled[0] == len(rows[0]) - 1 and not rows[0][0].strip()  # Its index has no name.
    if not count or is_of_pandas or _names(rows[0], wanted) or any(map(_is_value, rows[0][:1])):
        return 0
    if _names(rows[count], wanted) or (not is_told and _is_header_over_values(rows[count:])):
        return count
    if is_told:
        return 0
    raise DataError(
        f"The first line of {shown(name)}, {some([cell for cell in rows[0] if cell.strip()], 3)}, may be a title or a "
        "header. Give `skip_rows` for the lines before the header, or header=True if it is that."
    )


def has_header(name: str, rows: list[list[str]], wanted: Sequence[str], usual: bool | None) -> bool:
    """Whether the first of these rows is one."""
    first, *others = [[cell.strip() for cell in row] for row in rows]
    if usual is not False and _names(first, wanted) and (usual or not any(map(is_number, first))):
        return True
    if any(map(is_sample, first)):
        return False
    numbers = [cell for cell in first if is_number(cell) or _CODE_OR_DATE.fullmatch(cell)]
    repeated = [cell for at, cell in enumerate(first) if cell and any(row[at : at + 1] == [cell] for row in others)]
    if usual is False and (numbers or repeated or not any(is_number(cell) for row in others for cell in row)):
        return False
    if numbers or (repeated and first not in others):
        found = f"numbers ({some(numbers, 3)})" if numbers else f"cells that come again below ({some(repeated, 3)})"
        raise DataError(
            f"The first line of {shown(name)} has {found}, so it may be a header or data. "
            'Give header=True, or header=False to name the columns "0", "1" and so on.'
        )
    return True


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_sample(cell.strip())
