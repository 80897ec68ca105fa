"""The errors that a budget raises."""

import os
import traceback
from pathlib import Path

from outsize.memory.sizes import MIB, format_size

_OUTSIZE, _STANDARD_LIBRARY = Path(__file__).parents[1], Path(os.__file__).parent
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "<frozen ", f"{_OUTSIZE}{os.sep}", f"{_STANDARD_LIBRARY}{os.sep}")


class BudgetError(MemoryError):
    """The limit is too low. Raised before the memory is taken, with every tensor whole.

    Attributes:
        needed_bytes: A limit at which the operation that failed runs.
    """

    def __init__(self, message: str, needed_bytes: int) -> None:
        super().__init__(message, needed_bytes)
        self.needed_bytes = needed_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class SpillError(OSError):
    """The spill folder cannot be used, or its disk is full."""


class NoRoom(Exception):
    """Internal: a tier cannot free enough. The engine adds which operation asked."""

    def __init__(self, wanted_bytes: int, limit_bytes: int, needed_bytes: int, option: str) -> None:
        self.wanted_bytes, self.limit_bytes, self.option = wanted_bytes, limit_bytes, option
        self.needed_bytes = -(-needed_bytes // MIB) * MIB

    def explain(self, operation: str, advice: str) -> BudgetError:
        return BudgetError(
            f"{operation} needs {format_size(self.wanted_bytes)} at once, and a {self.option} of "
            f"{format_size(self.limit_bytes)} does not leave that much, even with all else moved out.\n"
            f"{_user_line()}"
            f'Raise the {self.option} to "{self.needed_bytes // MIB}MiB"{advice}.',
            self.needed_bytes,
        )


def _user_line() -> str:
    """The innermost line of the stack that belongs to no installed library."""
    for frame in reversed(traceback.extract_stack()):
        if not any(folder in frame.filename for folder in _LIBRARY_FOLDERS):
            return f"It was called from {frame.filename}:{frame.lineno}: {frame.line}\n"
    return ""
