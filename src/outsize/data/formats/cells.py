"""What a CSV column holds. It is one of numbers only if every cell in the whole file is one, or is missing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from outsize.data.formats.numerals import GAPS, KINDS

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "None", "?", r"\N"])
_LOOKS_NUMERIC = r"^[-+\x{2212}($€£ ]*[0-9][0-9.,' \x{a0}\x{202f}eE+-]*[%)$€£ ]*$"


@dataclass
class Cells:
    """What has been seen of one column so far.

    Attributes:
        misfits: For each kind that is ruled out, the first line and cell to do so.
        first_mark: The first line and cell with a point or a comma.
    """

    misfits: dict[str, tuple[int, str]] = field(default_factory=dict)
    first_mark: tuple[int, str] | None = None
    present: int = 0
    numeric_looking: int = 0

    def note(self, column: Any, lines: Sequence[int]) -> None:
        cells = _trimmed(column)
        self.present += len(cells) - cells.null_count
        for kind, pattern in KINDS.items():
            if kind not in self.misfits and (at := _first(pc.invert(pc.match_substring_regex(cells, pattern)))) >= 0:
                self.misfits[kind] = lines[at], cells[at].as_py()
            if kind == "whole" and kind not in self.misfits:
                if cells.null_count < len(cells):
                    self.misfits.setdefault("truth", (0, ""))
                self.numeric_looking += len(cells) - cells.null_count
                return
        self.numeric_looking += pc.sum(pc.match_substring_regex(cells, _LOOKS_NUMERIC)).as_py() or 0
        if not self.first_mark and (at := _first(pc.match_substring_regex(cells, "[.,]"))) >= 0:
            self.first_mark = lines[at], cells[at].as_py()

    def kinds(self, decimal: str | None) -> list[str]:
        """A key of `KINDS`, or `"text"`. Both marks, if one may stand for decimals as well as for thousands."""
        fitting = [
            kind for kind in KINDS if kind not in self.misfits and not (decimal and kind in ".," and kind != decimal)
        ]
        if fitting == [".", ","] and self.first_mark:
            return fitting
        return fitting[:1] if fitting and fitting[0] != "long" else ["text"]

    def why_not_numbers(self) -> str:
        line, cell = max((self.misfits[kind] for kind in ".," if kind in self.misfits), default=(0, ""))
        return f"line {line} has {cell!r:.60}" if line else "its numbers are too long, or do not suit `decimal`"


def typed(column: Any, kind: str) -> Any:
    if kind == "text":
        return column
    cells = _trimmed(column)
    if kind == "truth":
        return pc.equal(pc.utf8_lower(cells), "true")
    cells = pc.replace_substring_regex(cells, rf"^\+|[{GAPS}{'.' if kind == ',' else ','}]", "")
    return cells.cast(pa.int64()) if kind == "whole" else pc.replace_substring(cells, ",", ".").cast(pa.float64())


def _trimmed(column: Any) -> Any:
    cells = pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-")
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)


def _first(flags: Any) -> int:
    return pc.index(flags, True).as_py()
