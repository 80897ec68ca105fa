"""The one pickler for what goes to another process, and messages over a pipe, whose arrays cross without a copy."""

import io
import marshal
import mmap
import pickle
import struct
import sys
import types
from collections.abc import Callable
from typing import IO, Any

import cloudpickle
import numpy as np

from outsize.runtime.rng import global_generator, global_generators

# Smaller buffers travel inside the pickle.
_APART = 2**16


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that takes lambdas and what a notebook defines, and opens mapped arrays and HDF5 files anew.

    Args:
        reduce: Is asked first. It gives what `__reduce__` would, or `None`.
    """

    def __init__(
        self,
        file: Any,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None,
        reduce: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(file, 5, buffer_callback)
        self._reduce = reduce
        if getattr(main := sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__":
            cloudpickle.register_pickle_by_value(main)  # The script, in a process that `multiprocessing` has started.
        self._globals = {id(generator): name for name, generator in global_generators().items()}

    def reducer_override(self, value: Any) -> Any:
        if self._reduce and (reduced := self._reduce(value)):
            return reduced
        kind, torch = type(value), sys.modules.get("torch")
        if kind is np.ndarray:
            return NotImplemented
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if torch and kind is torch.Tensor and _is_simple(value):
            # The order of the strides is kept, since a kernel may round differently for another.
            order = sorted(range(value.dim()), key=lambda dim: -value.stride(dim))
            dense = value.permute(order).contiguous()
            flat = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            return _tensor, (flat, str(value.dtype).removeprefix("torch."), tuple(dense.shape), order)
        if id(value) in self._globals:
            return global_generator, (self._globals[id(value)],)
        if kind is np.memmap and isinstance(value.base, mmap.mmap) and value.filename and value.mode != "c":
            layout = "C" if value.flags.c_contiguous else "F"
            return np.memmap, (value.filename, value.dtype, "c", value.offset, value.shape, layout)
        if kind.__module__.startswith("h5py") and kind.__name__ in ("File", "Group", "Dataset") and value:
            return _hdf5, (value.file.filename, None if kind.__name__ == "File" else value.name)
        return super().reducer_override(value)


def _is_simple(tensor: Any) -> bool:
    is_marked = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and str(tensor.layout) == "torch.strided" and not is_marked and tensor.numel() > 0


def _tensor(flat: Any, dtype: str, shape: tuple[int, ...], order: list[int]) -> Any:
    import torch

    dense = torch.from_numpy(flat).view(getattr(torch, dtype)).view(shape)
    return dense.permute([order.index(dim) for dim in range(len(order))])


def _hdf5(path: str, name: str | None) -> Any:
    import h5py

    return h5py.File(path, "r") if name is None else h5py.File(path, "r")[name]


def encode(message: Any) -> list[memoryview]:
    body, buffers = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _APART:
            return True
        buffers.append(buffer.raw())
        return False

    Pickler(body, stays_inside).dump(message)
    return [memoryview(body.getvalue()), *buffers]  # Newer Pythons warn if a file dies before its view.


def send(pipe: IO[bytes], parts: list[memoryview]) -> None:
    pipe.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    for part in parts:
        pipe.write(part)
    pipe.flush()


def receive(pipe: IO[bytes]) -> list[Any]:
    """Raises `EOFError` once the other side has gone."""
    (count,) = _read(pipe, 8).view("<u8").tolist()
    return [_read(pipe, size) for size in _read(pipe, 8 * count).view("<u8").tolist()]


def decode(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _read(pipe: Any, nbytes: int) -> Any:
    buffer = np.empty(nbytes, np.uint8)
    if pipe.readinto(buffer) != nbytes:
        raise EOFError
    return buffer
