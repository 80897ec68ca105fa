"""The logger `outsize`, which carries every message that is not a result.

It writes bare lines to standard error, and does not propagate, so that they show once however the root is set up.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _StandardError(logging.Handler):
    """A handler that follows `sys.stderr`, which a progress bar or a notebook may replace."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A closed pipe must not end the training.
            self.handleError(record)


logger = logging.getLogger("outsize")
if not logger.handlers:  # Or the program has set it up already.
    logger.addHandler(_StandardError())
    logger.propagate = False
if not logger.level:
    logger.setLevel(logging.INFO)


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """`catch_warnings` puts back the filters that it found. In two threads at once, one's "ignore" would stay."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ignore)
