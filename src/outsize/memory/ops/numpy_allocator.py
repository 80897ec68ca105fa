"""Hearing of NumPy's large allocations, through the handler that it lets each thread set (NEP 49)."""

import atexit
import ctypes
import functools
import importlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Protocol

import cffi

from outsize.runtime import signals

_SET_HANDLER, _GET_HANDLER, _DEFAULT_HANDLER = 304, 305, 306  # In NumPy's table of C functions.
_CAPSULE_NAME = b"mem_handler"
_HANDLER = """
typedef struct {
    char name[127];
    uint8_t version;
    uintptr_t context;
    uintptr_t (*malloc)(uintptr_t, size_t);
    uintptr_t (*calloc)(uintptr_t, size_t, size_t);
    uintptr_t (*realloc)(uintptr_t, uintptr_t, size_t);
    void (*free)(uintptr_t, uintptr_t, size_t);
} Handler;
"""


class LargeArrays(Protocol):
    """Where large arrays get their memory. `free` has to take what it gives."""

    smallest_bytes: int

    def allocate(self, nbytes: int, *, zeroed: bool) -> int:
        """0 leaves it to NumPy."""

    def size_of(self, address: int) -> int: ...


def frees_through_libc() -> bool:
    """Newer NumPy goes through Python's raw allocator, which these settings change."""
    return not (sys.flags.dev_mode or os.environ.get("PYTHONMALLOC") or sysconfig.get_config_var("Py_GIL_DISABLED"))


class NumpyAllocator:
    """A handler that passes large arrays to `large`, and all else to NumPy's own.

    It frees with NumPy's own function, since arrays die while exceptions are on their way, when no Python may run.
    It is made with cffi, because a callback of ctypes that is interrupted returns garbage.
    """

    def __init__(self, large: LargeArrays) -> None:
        ffi = cffi.FFI()
        ffi.cdef(_HANDLER)
        self._default = ctypes.cast(_numpy_api()[_DEFAULT_HANDLER], ctypes.POINTER(ctypes.py_object))[0]
        usual = ffi.cast("Handler *", _pointer_in(self._default, _CAPSULE_NAME))

        def holding_the_gil(function: Any, arguments: int) -> Any:
            """It guards NumPy's cache of small blocks, and cffi would let it go."""
            kind = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * arguments)
            return kind(int(ffi.cast("uintptr_t", function)))

        usual_malloc = holding_the_gil(usual.malloc, 2)
        usual_calloc, usual_realloc, free = (holding_the_gil(f, 3) for f in (usual.calloc, usual.realloc, usual.free))

        def malloc(context: int, nbytes: int) -> int:
            is_large = nbytes >= large.smallest_bytes
            return (is_large and large.allocate(nbytes, zeroed=False)) or usual_malloc(context, nbytes)

        def calloc(context: int, count: int, size: int) -> int:
            is_large = count * size >= large.smallest_bytes
            return (is_large and large.allocate(count * size, zeroed=True)) or usual_calloc(context, count, size)

        def realloc(context: int, address: int, nbytes: int) -> int:
            if not (had := large.size_of(address)):
                return usual_realloc(context, address, nbytes)
            if had // 2 <= nbytes <= had:
                return address
            if moved := malloc(context, nbytes + nbytes // 8 * (nbytes > had)):
                ctypes.memmove(moved, address, min(had, nbytes))
                free(context, address, had)
            return moved

        def on_error(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> int:
            """Ctrl-C, mostly. It cannot pass through NumPy, so the array is made after all."""
            signals.raise_soon(error, not_inside=__file__)
            if not entry or entry.tb_frame.f_code is realloc.__code__:
                return 0
            given = entry.tb_frame.f_locals
            return usual_calloc(given["context"], 1, given.get("nbytes") or given["count"] * given["size"])

        handler = ffi.new("Handler *", usual[0])
        handler.name, callbacks = b"outsize\0", []
        for function in (malloc, calloc, realloc):
            kind = ffi.typeof(getattr(usual, function.__name__))
            callbacks.append(ffi.callback(kind, function, onerror=on_error))
            setattr(handler, function.__name__, callbacks[-1])
        new = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_void_p)
        self._capsule = new(int(ffi.cast("uintptr_t", handler)), _CAPSULE_NAME, None)
        # Arrays that die as Python shuts down still use these.
        _python_api("Py_IncRef", None, ctypes.py_object)((ffi, handler, callbacks, _CAPSULE_NAME))
        atexit.register(setattr, handler, "malloc", usual.malloc)
        atexit.register(setattr, handler, "calloc", usual.calloc)

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """A handler that the program has set stays."""
        get = ctypes.PYFUNCTYPE(ctypes.py_object)(_numpy_api()[_GET_HANDLER])
        put = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(_numpy_api()[_SET_HANDLER])
        if is_ours := get() is self._default:
            put(self._capsule)
        try:
            yield
        finally:
            if is_ours and get() is self._capsule:
                put(self._default)


@functools.cache
def _numpy_api() -> Any:
    table = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return ctypes.cast(_pointer_in(table, None), ctypes.POINTER(ctypes.c_void_p))


def _pointer_in(capsule: object, name: bytes | None) -> int:
    return _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, name)


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))
