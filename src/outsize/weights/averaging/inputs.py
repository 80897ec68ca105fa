"""Finding where each tensor lies in a file of safetensors, torch or Keras, so that any piece can be read by itself."""

import math
import re
import shutil
import struct
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.runtime import private
from outsize.weights import safetensors_file, sources
from outsize.weights.errors import WeightsError
from outsize.weights.loading import WRAPPERS
from outsize.weights.run_folder import IN_A_KERAS_ARCHIVE
from outsize.weights.safetensors_file import StoredTensor

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Strided(StoredTensor):
    """A tensor that torch saved in another layout, such as channels last."""

    strides: tuple[int, ...]

    def read_span(self, start: int, stop: int) -> Tensor:
        length = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        mapped = np.memmap(self.path, np.uint8, "c", self.start, (length * self.dtype.itemsize,))
        whole, row = torch.from_numpy(mapped).view(self.dtype).as_strided(self.shape, self.strides), self.shape[1:]
        first, size = start // math.prod(row), math.prod(row)
        return whole[first : -(-stop // size)].reshape(-1)[start - first * size : stop - first * size].clone()


@dataclass
class Input:
    """One of the files that are averaged.

    Attributes:
        tensors: By names that are the same whatever wrapped the model, or whichever process built it.
        own_names: What the file itself calls them.
        left_out: What it holds that is no dense tensor.
    """

    path: Path
    tensors: dict[str, StoredTensor]
    own_names: dict[str, str] = field(default_factory=dict)
    keras_names: dict[str, str] | None = None
    left_out: list[str] = field(default_factory=list)


def is_of_keras(path: Path) -> bool:
    return path.name.lower().endswith(_KERAS_SUFFIXES)


def open_input(path: Path, scratch: Path) -> Input:
    """A file whose tensors cannot be read in place is first rewritten in `scratch`."""
    if is_of_keras(path):
        return Input(path, _of_keras(path, scratch))
    if path.suffix == ".json":
        found = {k: v for shard in sources.shards_of(path) for k, v in _tensors(shard, scratch).tensors.items()}
        keras_names = None
    else:
        found, keras_names = _tensors(path, scratch)
    stored = {name: each for name, each in found.items() if isinstance(each, StoredTensor)}
    if keras_names:
        own_names = {lasting: name for lasting, name in keras_names.items() if name in stored}
    else:
        own_names = {WRAPPERS.sub("", name): name for name in stored}
        is_own_name = len({name.startswith("module.") for name in stored}) > 1  # A wrapper's is in all names.
        own_names = own_names if len(own_names) == len(stored) and not is_own_name else {name: name for name in stored}
    tensors = {name: stored[own] for name, own in own_names.items()}
    return Input(path, tensors, own_names, keras_names, [name for name in found if name not in stored])


def _tensors(path: Path, scratch: Path) -> sources.Saved:
    if zipfile.is_zipfile(path) and path.suffix != ".safetensors" and (in_place := _in_place(path)):
        return sources.Saved(in_place)
    saved = sources.open_saved(path)
    if loaded := {name: each for name, each in saved.tensors.items() if safetensors_file.is_storable(each)}:
        safetensors_file.save(loaded, copy := _new_path(scratch))
        return sources.Saved(saved.tensors | safetensors_file.File(copy).tensors)
    return saved


def _in_place(path: Path) -> dict[str, Any] | None:
    """Mapping the file instead would keep in memory all that has been read of it."""
    found = sources.from_torch(path, device="meta")
    with zipfile.ZipFile(path) as archive:  # Torch can be told to leave the checksums as 0.
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise WeightsError(f"{path} is damaged: it fails its checksum.", "Copy it again.")
    members, tensors = set(_members(path).values()), dict(found)
    for name, tensor in found.items():
        if safetensors_file.is_storable(tensor):
            storage = tensor.untyped_storage()
            if (offset := private.offset_in_checkpoint(storage), storage.nbytes()) not in members:
                return None  # Another program has packed it anew.
            place = path, offset + tensor.storage_offset() * tensor.itemsize, tuple(tensor.shape), tensor.dtype
            tensors[name] = StoredTensor(*place) if tensor.is_contiguous() else Strided(*place, tensor.stride())
    return tensors


def _members(path: Path) -> dict[str, tuple[int, int]]:
    """The start and the size of those in an archive that are not compressed."""
    found = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
                found[member.filename] = start, member.file_size
    return found


def _of_keras(path: Path, scratch: Path) -> dict[str, StoredTensor]:
    try:
        if path.suffix.lower() != ".keras":
            return datasets_of(path, path, 0)
        with zipfile.ZipFile(path) as archive, archive.open(IN_A_KERAS_ARCHIVE) as inner:
            while inner.read(2**21):  # Reading to the end checks its checksum.
                pass
            inner.seek(0)
            if member := _members(path).get(IN_A_KERAS_ARCHIVE):
                return datasets_of(inner, path, member[0])
            with (copy := _new_path(scratch)).open("wb") as file:
                shutil.copyfileobj(inner, file)
        return datasets_of(copy, copy, 0)
    except (OSError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise WeightsError(f"{path} is damaged, or is not as Keras saves it ({error!s:.100}). Save it again.") from None


def datasets_of(hdf5: Any, path: Path, start: int) -> dict[str, StoredTensor]:
    """Of an HDF5 file that lies at `start` in `path`. Keras writes each array in one piece."""
    try:
        import h5py
    except ImportError:
        raise ImportError('Averaging files of Keras needs h5py: pip install "outsize[hdf5]"') from None
    found = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.size and item.dtype.kind not in "OSU":
            if (offset := item.id.get_offset()) is None or not item.dtype.isnative:
                raise OSError(f"{name!r} is compressed, in chunks or big-endian")
            dtype = getattr(torch, item.attrs["dtype"] if item.dtype.kind == "V" else item.dtype.name)
            found[name] = StoredTensor(path, start + offset, item.shape, dtype)

    with h5py.File(hdf5, "r") as file:
        file.visititems(note)
        lasting = _lasting_names(file.get("model_weights", file))
    return {lasting.get(name, name): each for name, each in found.items()}


def _lasting_names(root: Any) -> dict[str, str]:
    """The layout from before Keras 3 has names such as `dense_7`, which depend on what the process had built."""
    layers = [root[name] for name in root.attrs.get("layer_names", ())]
    layers += [root[name] for name in ["top_level_model_weights"] if name in root]
    paths = [layer[name].name[1:] for layer in layers for name in layer.attrs.get("weight_names", ())]
    return {
        path: re.sub(r"_\d+(?=/)|:0$", "", "/".join(path.split("/")[-2:])) + f" #{at}"
        for at, path in enumerate(paths, 1)
    }


def _new_path(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch), "copy")
