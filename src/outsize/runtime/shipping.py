"""Shipping a job to other processes, with the settings that the program has made.

On one machine it goes through a private folder, and the processes map its large arrays and share them.
"""

import io
import mmap
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.runtime import frameworks, module_settings, pickling
from outsize.runtime.frameworks import framework_of

_APART, _ALIGNMENT = 2**16, mmap.ALLOCATIONGRANULARITY
_BACKEND_FLAGS = ("benchmark", "deterministic", "enabled")


def _reduce(value: Any) -> Any:
    """Each process has a GPU of its own, so tensors travel on the host."""
    if type(value) is nn.Parameter:
        return nn.Parameter, (value.detach().cpu(), value.requires_grad), vars(value) or None
    if type(value) is Tensor and not value.is_cpu and not value.is_meta:
        return torch.as_tensor, (value.detach().cpu(),)
    if isinstance(value, nn.Module):
        return framework_of(value).reduce(value)
    return value.reduce_for_shipping() if hasattr(type(value), "reduce_for_shipping") else None


def write(value: Any, path: Path) -> None:
    spans: list[slice] = []
    with path.open("wb") as body, path.with_suffix(".arrays").open("wb") as arrays:

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _APART:
                return True
            start = arrays.seek(arrays.tell() + -arrays.tell() % _ALIGNMENT)
            spans.append(slice(start, start + arrays.write(buffer.raw())))
            return False

        pickling.Pickler(body, stays_inside, _reduce).dump(value)
    path.with_suffix(".spans").write_bytes(pickle.dumps(spans))


def read(path: Path) -> Any:
    buffers = []
    if spans := pickle.loads(path.with_suffix(".spans").read_bytes()):
        with path.with_suffix(".arrays").open("rb") as arrays:
            whole = memoryview(mmap.mmap(arrays.fileno(), 0, access=mmap.ACCESS_COPY))
        buffers = [whole[span] for span in spans]
    with path.open("rb") as body:
        return pickle.load(body, buffers=buffers)


def write_task(task: object, folder: Path) -> None:
    """For `read_task` in another process."""
    write(GlobalSettings(), folder / "settings")
    try:
        write(task, folder / "task")
    except OSError:
        raise
    except Exception as error:
        raise TypeError(
            f"The job cannot be sent to other processes: {error}. Give a function that builds the model, open files "
            "and connections where they are used, or start the script with `torchrun`."
        ) from error


def read_task(folder: Path) -> Any:
    """What `write_task` has left there. This process takes on the sender's settings."""
    (global_settings := read(folder / "settings")).adopt_in_libraries()
    task = read(folder / "task")
    global_settings.adopt_in_modules()
    return task


def packed(task: Any) -> list[bytes]:
    """For another machine. Spark's own pickling would leave out a Keras model's layers, and keep tensors on a GPU."""

    def pack(value: Any) -> bytes:
        pickling.Pickler(file := io.BytesIO(), None, _reduce).dump(value)
        return file.getvalue()

    return [pack(GlobalSettings()), pack(task)]


def unpacked(parts: list[bytes]) -> Any:
    (global_settings := pickle.loads(parts[0])).adopt_in_libraries()
    task = pickle.loads(parts[1])
    global_settings.adopt_in_modules()
    return task


class GlobalSettings:
    """What the program has set in torch, in other frameworks and in its own modules."""

    def __init__(self) -> None:
        self._dtype, self._modules = torch.get_default_dtype(), module_settings.collect()
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        self._cudnn = {name: getattr(torch.backends.cudnn, name) for name in _BACKEND_FLAGS}
        self._precisions = [each.fp32_precision for each in _precision_holders()]
        self._frameworks = [each.global_settings() for each in frameworks.installed()]

    def adopt_in_libraries(self) -> None:
        torch.set_default_dtype(self._dtype)
        if self._is_deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._only_warns)
        for name, value in self._cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        for holder, precision in zip(_precision_holders(), self._precisions, strict=True):
            if holder.fp32_precision != precision:
                holder.fp32_precision = precision
        for adopt in filter(None, self._frameworks):
            adopt()

    def adopt_in_modules(self) -> None:
        """Once they are imported."""
        module_settings.apply(self._modules)


def _precision_holders() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
