"""Keras on any backend but torch takes its memory where a budget cannot see it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "KERAS_BACKEND"


@contextmanager
def keras_on_torch() -> Iterator[None]:
    """Refuse a Keras that is on another backend, and steer one that is first imported inside the block."""
    _refuse_other_backends()
    steers = "keras" not in sys.modules
    before = os.environ.get(_VARIABLE)
    if steers:
        os.environ[_VARIABLE] = "torch"
    try:
        yield
    finally:
        if steers and before is not None:
            os.environ[_VARIABLE] = before
        elif steers:
            os.environ.pop(_VARIABLE, None)
    _refuse_other_backends()  # The code in the block may have chosen one itself.


def _refuse_other_backends() -> None:
    backend = getattr(getattr(sys.modules.get("keras"), "backend", None), "backend", None)
    if backend and backend() != "torch":
        raise RuntimeError(
            f"Keras is on the {backend()} backend, whose memory a budget cannot bound. Before Keras is imported, "
            'write os.environ["KERAS_BACKEND"] = "torch". Or start the script with `outsize run`.'
        )
