"""The live line. It has the terminal's last row, and all else scrolls above it, so no progress bar meets it."""

import os
import sys
import time
from contextlib import suppress

from outsize.memory.sizes import format_size

_SAVE, _RESTORE = "\x1b7", "\x1b8"
_SECONDS_BETWEEN_DRAWINGS = 0.5


class StatusLine:
    """On standard error, while that is a terminal and the job is in its foreground."""

    def __init__(self) -> None:
        self._is_possible = sys.platform != "win32" and os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb"
        self._rows, self._drawn_at, self._totals = 0, time.monotonic(), (0, 0)

    @property
    def reset(self) -> str:
        """Gives the row back."""
        return f"{_SAVE}\x1b[r\x1b[999;1H\x1b[2K{_RESTORE}" * self._is_possible

    def draw(self, held_bytes: int, limit_bytes: int, processes: int, totals: tuple[int, int]) -> None:
        """`totals` are the bytes written and read so far."""
        if not self._is_possible or (seconds := time.monotonic() - self._drawn_at) < _SECONDS_BETWEEN_DRAWINGS:
            return
        rates = [format_size(int((now - then) / seconds)) for now, then in zip(totals, self._totals, strict=True)]
        self._drawn_at, self._totals = time.monotonic(), totals
        parts = [f"outsize  {format_size(held_bytes)} of {format_size(limit_bytes)}"]
        parts.append(f"disk {rates[0]}/s out, {rates[1]}/s in" if totals[0] else "nothing spilled")
        parts += [f"{format_size(totals[0])} written"] * bool(totals[0]) + [f"{processes} processes"] * (processes > 1)
        with suppress(OSError):
            columns, rows = os.get_terminal_size(2)
            if rows > 2 and os.tcgetpgrp(2) == os.getpgrp():
                # Down and up again scrolls if the cursor is in the last row. One write, so that no other comes between.
                claim = f"{_SAVE}\x1b[r{_RESTORE}\x1bD\x1bM{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}" * (rows != self._rows)
                text = "  |  ".join(parts)[: columns - 1]
                os.write(2, f"{claim}{_SAVE}\x1b[{rows};1H\x1b[0;2m{text}\x1b[K{_RESTORE}".encode())
                self._rows = rows

    def clear(self) -> None:
        if self._rows:
            self._rows = 0
            with suppress(OSError):
                os.write(2, self.reset.encode())
