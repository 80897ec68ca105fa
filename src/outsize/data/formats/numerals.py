"""The ways in which people and spreadsheets write numbers."""

import re

_WHOLE = "(0|[1-9][0-9]*)"  # 007 is a name.
GAPS = " '\u2019\u00a0\u202f"


def _number(point: str, groups: str) -> str:
    point, whole = re.escape(point), f"({_WHOLE}|[1-9][0-9]{{0,2}}([{groups}{GAPS}][0-9]{{3}})+)"
    return f"^[+-]?(({whole}({point}[0-9]*)?|{point}[0-9]+)([eE][+-]?[0-9]+)?|(?i:inf|infinity))$"


# In the order of preference. With 19 digits, a whole number may not fit in 64 bits.
KINDS = {
    "whole": "^[+-]?(0|[1-9][0-9]{0,17})$",
    "truth": "^(?i:true|false)$",
    "long": f"^[+-]?{_WHOLE}$",
    ".": _number(".", ","),
    ",": _number(",", "."),
}


def is_number(cell: str) -> bool:
    return any(re.match(KINDS[kind], cell.strip()) for kind in ".,")
