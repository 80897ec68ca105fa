"""Whether the engine sees every reader of a tensor. Where it does not, no storage goes without its bytes."""

import functools
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from outsize.memory.threads import callbacks, membership
from outsize.runtime.frames import of_other_threads

# Their threads show progress, pass messages or upload logs, and are never handed a tensor.
_TAKE_NO_TENSORS = frozenset(
    "IPython debugpy execnet ipykernel mlflow py4j pydevd rich sentry_sdk tensorboard tqdm wandb zmq".split()
)
# A library that takes tensors from Python has one of these among its symbols, which lie near its start.
_TENSOR_BINDINGS, _HEAD_BYTES = (b"THPVariable", b"type_casterIN2at6Tensor", b"type_caster@VTensor"), 2**21
_SECONDS_BETWEEN_LOOKS = 2.0
_TORCH = Path(torch.__file__).parent


class Readers:
    """Looks for code that reads tensors past the dispatcher and past `addresses`."""

    def __init__(self) -> None:
        self._extension: str | None = None
        self._modules, self._next_look = 0, 0.0

    def unseen(self) -> str | None:
        """The first such reader, in words."""
        if callbacks.are_pending():
            return "a callback waits for its future"
        return self._older_thread() or self._native_extension()

    def _older_thread(self) -> str | None:
        joined, frames = membership.joined(), of_other_threads()  # One may end or start between the looks.
        for ident in frames.keys() - joined - membership.joined() - _fsspecs_threads():
            packages, frame = [], frames[ident]
            while True:
                packages.append(str(frame.f_globals.get("__name__")).partition(".")[0])
                if not frame.f_back:
                    break
                frame = frame.f_back
            entry = next((each for each in reversed(packages) if each != "threading"), "")
            thread = membership.by_ident().get(ident)
            if entry not in _TAKE_NO_TENSORS and (thread or entry):  # With neither, it is just ending.
                return f"the thread {thread.name if thread else ident!r} began before the budget"
        return None

    def _native_extension(self) -> str | None:
        if not self._extension and (len(sys.modules) != self._modules or time.monotonic() > self._next_look):
            self._modules = len(sys.modules)
            self._extension = next(filter(_binds_tensors, _libraries()), None)
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self._extension and f"{Path(self._extension).name} takes tensors past torch's dispatcher"


def _fsspecs_threads() -> set[int]:
    """Those that fetch remote files: its event loop's, and that loop's pool."""
    if not (module := sys.modules.get("fsspec.asyn")):
        return set()
    pool = getattr(module.loop[0], "_default_executor", None)
    return {each.ident for each in [module.iothread[0], *list(getattr(pool, "_threads", ()))] if each}


def _libraries() -> set[str]:
    """`cpp_extension.load` does not put its modules in `sys.modules`, so on Linux the mappings tell."""
    if sys.platform == "linux":
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        return {line.split(maxsplit=5)[-1] for line in lines if " r-xp " in line and ".so" in line}
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {file for file in files if isinstance(file, str) and file.endswith((".so", ".pyd"))}


@functools.cache
def _binds_tensors(library: str) -> bool:
    if not Path(library).is_relative_to(_TORCH):
        with suppress(OSError), Path(library).open("rb") as file:
            head = file.read(_HEAD_BYTES)
            return any(symbol in head for symbol in _TENSOR_BINDINGS)
    return False
