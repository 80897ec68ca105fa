"""Sizes of memory as people write and read them."""

import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

KIB, MIB, GIB = 2**10, 2**20, 2**30
# Smaller storages are not spilled one by one, since each would cost two of a process's 65,000 mappings.
SMALLEST_BLOCK = 128 * KIB
# Below this size, most of a tensor's memory is that of its objects.
SMALLEST_PACKED = 512

_AUTO_SHARE = Fraction(4, 5)
_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}
_LIMIT = re.compile(r"(\+?)\s*(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*([a-z]{0,3}|%)", re.ASCII)
_FORMS = 'Write it like "8GiB", "8 GB", "80%" (of what is available), "+256MiB" (above what is held now) or "auto".'


@dataclass(frozen=True)
class Limit:
    """A limit as it was stated, before the machine is asked what it has."""

    kind: Literal["total", "extra", "share"]
    amount: Fraction

    def resolve(self, held_bytes: int, available_bytes: int) -> int:
        if self.kind == "total":
            return int(self.amount)
        return held_bytes + int(self.amount if self.kind == "extra" else self.amount * available_bytes)


def parse_limit(limit: int | str) -> Limit:
    """Read a limit, or raise an error that shows the forms which work."""
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral | str):
        raise TypeError(f"A memory limit is a string or a whole number of bytes, not {limit!r:.60}. {_FORMS}")
    text = " ".join(str(limit).split()).lower()
    if text == "auto":
        return Limit("share", _AUTO_SHARE)

    def refuse(reason: str) -> ValueError:
        return ValueError(f"Cannot use {limit!r:.60} as a memory limit: {reason}. {_FORMS}")

    match = _LIMIT.fullmatch(text)
    if not match:
        raise refuse("it is not a positive number followed by a unit")
    plus, number, unit = match.groups()
    amount = Fraction(number)
    if unit == "%":
        if plus or not 0 < amount <= 100:
            raise refuse("a share lies above 0% and up to 100%, and has no sign")
        return Limit("share", amount / 100)
    if unit in set("kmgt"):
        raise refuse(f"{unit.upper()} may mean {unit.upper()}B (powers of 1000) or {unit.upper()}iB (of 1024)")
    if unit not in _UNITS:
        raise refuse("the units are B, kB, MB, GB, TB, KiB, MiB, GiB and TiB")
    if amount * _UNITS[unit] < MIB:
        raise refuse("it is less than 1 MiB" + ("" if unit else ", since a number without a unit counts bytes"))
    return Limit("extra" if plus else "total", amount * _UNITS[unit])


def format_size(nbytes: int) -> str:
    if nbytes >= GIB:
        return f"{nbytes / GIB:.2f} GiB"
    if nbytes >= MIB:
        return f"{nbytes / MIB:.0f} MiB"
    return f"{nbytes / KIB:.0f} KiB" if nbytes >= KIB else f"{nbytes} B"
