"""Handing a job to processes that this one starts, in a private folder. They map its large arrays, and share them."""

import mmap
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.nn.keras_models import is_keras
from outsize.runtime import module_settings, pickling

_APART, _ALIGNMENT = 2**16, mmap.ALLOCATIONGRANULARITY
_BACKEND_FLAGS = ("benchmark", "deterministic", "enabled")


class Pickler(pickling.Pickler):
    """Each process has a GPU of its own, so tensors travel on the host."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is nn.Parameter:
            return nn.Parameter, (value.detach().cpu(), value.requires_grad), vars(value) or None
        if type(value) is Tensor and not value.is_cpu and not value.is_meta:
            return super().reducer_override(value.detach().cpu())
        if type(value) is Loader:
            return loader_with, (settings_of(value),)
        if isinstance(value, nn.Module) and is_keras(value, "Model"):
            return _keras_model, (_own_keras_objects(value), *value.__reduce__())
        return super().reducer_override(value)


def _own_keras_objects(model: Any) -> dict[str, Any]:
    """Keras saves classes and functions by name, and the other process has not run the code that defines them."""
    found = [*model._flatten_layers(), getattr(model, "optimizer", None), getattr(model, "loss", None)]
    found += [getattr(layer, name, None) for layer in found for name in ("activation", "function")]
    found += [getattr(getattr(model, "_compile_metrics", None), "_user_metrics", None)]
    flat = [each for each in sys.modules["keras"].tree.flatten(found) if each is not None]
    code = [each if hasattr(each, "__name__") else type(each) for each in flat]
    return {each.__name__: each for each in code if not each.__module__.startswith(("keras.", "builtins"))}


def _keras_model(own_objects: dict[str, Any], load: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with sys.modules["keras"].saving.custom_object_scope(own_objects):
        return load(*arguments)


def write(value: Any, path: Path) -> None:
    spans: list[slice] = []
    with path.open("wb") as body, path.with_suffix(".arrays").open("wb") as arrays:

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _APART:
                return True
            start = arrays.seek(arrays.tell() + -arrays.tell() % _ALIGNMENT)
            spans.append(slice(start, start + arrays.write(buffer.raw())))
            return False

        Pickler(body, stays_inside).dump(value)
    path.with_suffix(".spans").write_bytes(pickle.dumps(spans))


def read(path: Path) -> Any:
    buffers = []
    if spans := pickle.loads(path.with_suffix(".spans").read_bytes()):
        with path.with_suffix(".arrays").open("rb") as arrays:
            whole = memoryview(mmap.mmap(arrays.fileno(), 0, access=mmap.ACCESS_COPY))
        buffers = [whole[span] for span in spans]
    with path.open("rb") as body:
        return pickle.load(body, buffers=buffers)


def read_task(folder: Path) -> Any:
    """What `launching.send_off` has left there. This process takes on the sender's habits."""
    (global_settings := read(folder / "habits")).adopt_in_libraries()
    task = read(folder / "task")
    global_settings.adopt_in_modules()
    return task


class GlobalSettings:
    """What the program has set in torch, Keras and its own modules."""

    def __init__(self) -> None:
        self._dtype, self._modules = torch.get_default_dtype(), module_settings.collect()
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        self._cudnn = {name: getattr(torch.backends.cudnn, name) for name in _BACKEND_FLAGS}
        self._precisions = [each.fp32_precision for each in _precision_holders()]
        config = getattr(sys.modules.get("keras"), "config", None)
        self._keras = config and (config.floatx(), config.dtype_policy().name, config.image_data_format())

    def adopt_in_libraries(self) -> None:
        torch.set_default_dtype(self._dtype)
        if self._is_deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._only_warns)
        for name, value in self._cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        for holder, precision in zip(_precision_holders(), self._precisions, strict=True):
            if holder.fp32_precision != precision:
                holder.fp32_precision = precision
        if self._keras:
            os.environ["KERAS_BACKEND"] = "torch"
            import keras

            keras.config.set_floatx(self._keras[0])
            keras.config.set_dtype_policy(self._keras[1])
            keras.config.set_image_data_format(self._keras[2])

    def adopt_in_modules(self) -> None:
        """Once they are imported."""
        module_settings.apply(self._modules)


def _precision_holders() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
