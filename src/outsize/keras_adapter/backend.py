"""Keras on any backend but torch takes its memory where a budget cannot see it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from outsize.runtime.imports import when_imported

_VARIABLE = "KERAS_BACKEND"


@contextmanager
def keras_on_torch() -> Iterator[None]:
    """Refuse a Keras that is on another backend, and steer one that is first imported inside the block."""
    steers = "keras" not in sys.modules
    before = os.environ.get(_VARIABLE)
    if steers:
        os.environ[_VARIABLE] = "torch"
    # The code in the block may choose one itself.
    hook = when_imported("keras", lambda _: _refuse_other_backends())
    try:
        yield
    finally:
        hook.remove()
        if steers and before is not None:
            os.environ[_VARIABLE] = before
        elif steers:
            os.environ.pop(_VARIABLE, None)


def _refuse_other_backends() -> None:
    backend = getattr(getattr(sys.modules.get("keras"), "backend", None), "backend", None)
    if backend and backend() != "torch":
        raise RuntimeError(
            f"Keras is on the {backend()} backend, whose memory a budget cannot bound. With Keras 3, write "
            'os.environ["KERAS_BACKEND"] = "torch" before it is imported, and take out any line that sets another.'
        )
