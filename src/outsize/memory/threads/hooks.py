"""Having other threads call a function before they run any more Python, as a debugger does."""

import ctypes
import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from outsize.runtime.frames import of_other_threads


@contextmanager
def before_next_instruction(idents: set[int], hook: Callable[[], None]) -> Iterator[None]:
    """While the block lasts, each of those threads calls `hook` before its next instruction, and perhaps again."""
    with ExitStack() as undo:
        install = _monitor if sys.version_info >= (3, 12) else _trace
        watch = install(idents, functools.partial(_call_hook, idents, hook), undo)
        watched: set[FrameType] = set()
        while frames := _frames_of(idents) - watched:  # A thread may have made a call since the last look.
            watched |= frames
            for frame in frames:
                watch(frame)
        watched.clear()
        yield


def is_in_a_hook(frame: FrameType) -> bool:
    """Whether it is on the way to a hook or back, perhaps an earlier block's. No other is called meanwhile."""
    return frame.f_code in (_call_hook.__code__, _call_hooks.__code__)


def _call_hook(idents: set[int], hook: Callable[[], None], *_: Any) -> None:
    if threading.get_ident() in idents:
        hook()


def _frames_of(idents: set[int]) -> set[FrameType]:
    tops = [frame for ident, frame in of_other_threads().items() if ident in idents]
    return {frame for top in tops for frame, _ in traceback.walk_stack(top)}


def _monitor(idents: set[int], hook: Callable[..., None], undo: ExitStack) -> Callable[[FrameType], None]:
    """With `sys.monitoring`, which leaves a debugger's hooks alone."""
    monitoring: Any = vars(sys)["monitoring"]
    if not _hooks:
        _tool[:] = [next(tool for tool in reversed(range(6)) if monitoring.get_tool(tool) is None)]
        monitoring.use_tool_id(_tool[0], "outsize")
        undo.callback(monitoring.free_tool_id, _tool[0])
        for event in (monitoring.events.PY_START, monitoring.events.PY_RESUME, monitoring.events.INSTRUCTION):
            monitoring.register_callback(_tool[0], event, _call_hooks)
        monitoring.set_events(_tool[0], monitoring.events.PY_START | monitoring.events.PY_RESUME)
        undo.callback(monitoring.set_events, _tool[0], 0)
    _hooks.append(hook)
    undo.callback(_hooks.remove, hook)

    def watch(frame: FrameType) -> None:
        if not monitoring.get_local_events(_tool[0], frame.f_code):
            monitoring.set_local_events(_tool[0], frame.f_code, monitoring.events.INSTRUCTION)
            undo.callback(monitoring.set_local_events, _tool[0], frame.f_code, 0)

    return watch


# There are few tool ids, so nested blocks share one.
_tool: list[int] = []
_hooks: list[Callable[..., None]] = []


def _call_hooks(*_: Any) -> None:
    for hook in list(_hooks):
        hook()


# Python 3.11 traces another thread only through its C API.


class _ThreadState(ctypes.Structure):
    """The start of its `PyThreadState`."""

    _fields_ = (
        ("links", ctypes.c_void_p * 3),
        ("counters", ctypes.c_int * 7),
        ("cframe", ctypes.c_void_p),
        ("c_profilefunc", ctypes.c_void_p),
        ("c_tracefunc", ctypes.c_void_p),
        ("c_profileobj", ctypes.c_void_p),
        ("c_traceobj", ctypes.c_void_p),
        ("exceptions_and_dict", ctypes.c_void_p * 5),
        ("gilstate_counter", ctypes.c_int),
        ("async_exc", ctypes.c_void_p),
        ("thread_id", ctypes.c_ulong),
    )


def _trace(idents: set[int], hook: Callable[..., None], undo: ExitStack) -> Callable[[FrameType], None]:
    """With `sys.settrace`'s machinery. What a debugger had set is put back."""
    addresses, alive = itertools.tee(_thread_states())
    copies = map(_ThreadState.from_buffer_copy, map(_ThreadState.from_address, alive))
    for address, state in list(zip(addresses, copies, strict=True)):  # At once, since a state ends with its thread.
        if state.thread_id in idents:
            tracer = ctypes.cast(state.c_traceobj, ctypes.py_object).value if state.c_traceobj else None
            undo.callback(_set_trace, address, state.c_tracefunc, tracer)
            _set_trace(address, _trampoline(), hook)

    def watch(frame: FrameType) -> None:
        for name, value in (("f_trace", hook), ("f_trace_opcodes", True)):
            undo.callback(setattr, frame, name, getattr(frame, name))
            setattr(frame, name, value)

    return watch


def _set_trace(address: int, function: int | None, tracer: object) -> None:
    # No bytecode runs between finding the thread alive and writing to its state, so it cannot end in between.
    alive = filter(address.__eq__, _thread_states())
    list(map(_api("_PyEval_SetTrace", 3), alive, [function], [None if tracer is None else id(tracer)]))


def _thread_states() -> Iterator[int]:
    """Their addresses, from an iterator that runs no bytecode."""
    head = map(_api("PyInterpreterState_ThreadHead", 1), [_api("PyInterpreterState_Get", 0)()])
    walk = itertools.accumulate(itertools.chain(head, itertools.repeat(None)), _api("PyThreadState_Next", 2))
    return itertools.takewhile(bool, walk)


@functools.cache
def _trampoline() -> int:
    """The C function through which `sys.settrace` calls a Python one."""
    own = _ThreadState.from_address(address := _api("PyThreadState_Get", 0)())
    function, tracer = own.c_tracefunc, sys.gettrace()
    sys.settrace(lambda *_: None)
    found = own.c_tracefunc
    _set_trace(address, function, tracer)
    return found


@functools.cache
def _api(name: str, arguments: int) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)((name, ctypes.pythonapi))
