"""The errors that a budget raises."""

import os
import traceback
from pathlib import Path

from outsize.memory.sizes import MIB, format_size

_OUTSIZE, _STANDARD_LIBRARY = Path(__file__).parents[1], Path(os.__file__).parent
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "<frozen ", f"{_OUTSIZE}{os.sep}", f"{_STANDARD_LIBRARY}{os.sep}")
# As multiples of the operation that failed, and at the least.
_LATER_OPERATIONS, _ROOM_TO_WORK = 4, 128 * MIB


class BudgetError(MemoryError):
    """The limit is too low. Raised before the memory is taken, with every tensor whole.

    Attributes:
        needed_bytes: The limit that it advises. The operation that failed runs there, with room for its backward pass.
        option: Which limit that is: `"limit"` or `"host_limit"`.
    """

    def __init__(self, cause: str, needed_bytes: int, option: str = "limit", alternatives: str = "") -> None:
        super().__init__(cause, needed_bytes, option, alternatives)
        self.cause, self.option, self.alternatives = cause, option, alternatives
        self.needed_bytes = _whole_mib(needed_bytes)

    def __str__(self) -> str:
        gap = " " * (not self.cause.endswith("\n"))
        return f'{self.cause}{gap}Raise the {self.option} to "{self.needed_bytes // MIB}MiB"{self.alternatives}.'

    def amended(self, needed_bytes: int, context: str = "", alternative: str = "") -> "BudgetError":
        """The same error, advising another limit."""
        error = BudgetError(context + self.cause, needed_bytes, self.option, alternative + self.alternatives)
        return error.with_traceback(self.__traceback__)


class SpillError(OSError):
    """The spill folder cannot be used, or its disk is full."""


class NoRoom(Exception):
    """Internal: a tier cannot free enough. The engine adds which operation asked.

    Attributes:
        others_bytes: Of the limit, what other processes hold.
    """

    others_bytes = 0

    def __init__(self, wanted_bytes: int, limit_bytes: int, least_bytes: int, option: str) -> None:
        self.wanted_bytes, self.limit_bytes, self.option = wanted_bytes, limit_bytes, option
        self.least_bytes = _whole_mib(least_bytes)

    def advised_bytes(self, operation_bytes: int = 0) -> int:
        """The least limit would fail again a few operations on, since backward holds the gradients as well."""
        later = max(_LATER_OPERATIONS * max(operation_bytes, self.wanted_bytes), _ROOM_TO_WORK)
        return _whole_mib(self.least_bytes - self.wanted_bytes + later)

    def explain(self, operation: str, advice: str, operation_bytes: int = 0) -> BudgetError:
        """`operation_bytes` are all that it would take in one piece."""
        advised = self.advised_bytes(operation_bytes)
        others = f"Other processes hold {format_size(self.others_bytes)} of it. " * (self.others_bytes >= 64 * MIB)
        return BudgetError(
            f"{operation} needs {format_size(self.wanted_bytes)} at once, and a {self.option} of "
            f"{format_size(self.limit_bytes)} does not leave that much, even with all else moved out. {others}"
            f"It alone would run in {format_size(self.least_bytes)}, but what follows tends to need more.\n"
            f"{_user_line()}",
            advised,
            self.option,
            advice,
        )


def _whole_mib(nbytes: int) -> int:
    return -(-nbytes // MIB) * MIB


def _user_line() -> str:
    """The innermost line of the stack that belongs to no installed library."""
    for frame in reversed(traceback.extract_stack()):
        if not any(folder in frame.filename for folder in _LIBRARY_FOLDERS):
            return f"It was called from {frame.filename}:{frame.lineno}: {frame.line}\n"
    return ""
