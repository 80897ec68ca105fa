"""NIfTI scans, through nibabel."""

import gzip
import io
import math
import re
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.data.arrays import as_tensor
from outsize.data.errors import import_extra
from outsize.data.formats.reader import check_size, make_room_for, parsing
from outsize.data.formats.volume import MILLIMETRES, Volume
from outsize.data.storage.store import Store
from outsize.memory import room
from outsize.memory.sizes import MIB

SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
_NIFTI_2_HEADER_BYTES = 540
_VOXELS_AT_ONCE = MIB


def read_nifti(store: Store, name: str) -> Volume:
    """A `.nii`, or either half of a `.hdr` with its `.img`."""
    names = [name]
    if pair := re.fullmatch(r"(.*)\.(hdr|img)(\.gz)?", name, re.IGNORECASE | re.DOTALL):
        suffixes = ("HDR", "IMG") if pair[2].isupper() else ("hdr", "img")
        names = [f"{pair[1]}.{suffix}{pair[3] or ''}" for suffix in suffixes]
    with ExitStack() as stack:  # A remote file comes in one request, and may be cached.
        files = [
            stack.enter_context(store.open(each)) if store.is_direct else io.BytesIO(store.read(each)) for each in names
        ]
        return decode_nifti(name, *files)


def read_header(store: Store, name: str) -> Any:
    """Of a `.nii`, as nibabel has it."""
    nibabel = import_extra("nibabel", "scans")
    with parsing(name, "NIfTI"), store.open(name) as stored:
        start = (gzip.GzipFile(fileobj=stored) if name.lower().endswith(".gz") else stored).read(_NIFTI_2_HEADER_BYTES)
        kind = getattr(nibabel, f"Nifti{_version(start)}Header")
        return kind(start[: kind.sizeof_hdr])


def affine_of(header: Any) -> NDArray[np.float64]:
    """In millimetres."""
    affine = np.array(header.get_best_affine(), np.float64)
    if hasattr(header, "get_xyzt_units"):
        affine[:3] *= MILLIMETRES.get(header.get_xyzt_units()[0], 1)
    return affine


def _version(start: bytes) -> int:
    return 2 if _NIFTI_2_HEADER_BYTES in (int.from_bytes(start[:4]), int.from_bytes(start[:4], "little")) else 1


def decode_nifti(name: str, *parts: IO[bytes]) -> Volume:
    nibabel = import_extra("nibabel", "scans")
    with parsing(name, "NIfTI"):
        files: list[Any] = [gzip.GzipFile(fileobj=p) if name.lower().endswith(".gz") else p for p in parts]
        start = files[0].read(348)
        version = _version(start)
        kind = getattr(nibabel, f"Nifti{version}{'Pair' if len(files) == 2 else 'Image'}")
        if len(files) == 2 and version == 1 and start[344:347] != b"ni1":
            kind = nibabel.Spm2AnalyzeImage
        files[0].seek(0)
        holders = {"header": nibabel.FileHolder(fileobj=files[0]), "image": nibabel.FileHolder(fileobj=files[-1])}
        image = kind.from_file_map(holders, mmap=False)
        stored = image.dataobj
        is_scaled = (stored.slope, stored.inter) != (1, 0)
        check_size(name, math.prod(image.shape) * stored.dtype.itemsize)
        voxels = _voxels(nibabel, name, files[-1], stored, is_scaled=is_scaled)
        files[-1].read(2**20)  # gzip checks its sum at the end.
        affine = affine_of(image.header)
        if not np.isfinite(affine).all() or not np.linalg.det(affine):
            raise ValueError("its affine is degenerate")
        return Volume(voxels, affine, abs(float(stored.slope)) * (is_scaled and stored.dtype.kind in "iu"))


def _voxels(nibabel: Any, name: str, file: IO[bytes], stored: Any, *, is_scaled: bool) -> Tensor:
    """Read a piece at a time, into a tensor that a budget can spill meanwhile. A fourth axis has all the others."""
    count, channels, flat = math.prod(stored.shape), stored.dtype.names, None
    for start in range(0, count, _VOXELS_AT_ONCE):
        offset, length = stored.offset + start * stored.dtype.itemsize, min(_VOXELS_AT_ONCE, count - start)
        part = nibabel.arrayproxy.ArrayProxy(
            file, ((length,), stored.dtype, offset, stored.slope, stored.inter), mmap=False
        )
        values = np.asarray(part, np.float32 if is_scaled else None)
        piece = as_tensor(np.stack([values[each] for each in channels]) if channels else values[None])
        if flat is None:
            if not room.spills_here():
                make_room_for(name, piece.nbytes // length * count)
            flat = piece if length == count else torch.empty(len(piece), count, dtype=piece.dtype, device="cpu")
        if flat is not piece:
            flat[:, start : start + length] = piece
    if flat is None:
        raise ValueError("it has no voxels")
    shape = (*stored.shape, 1, 1)[:3]
    voxels = flat.view(-1, *reversed(shape)).permute(3, 2, 1, 0)  # The first axis varies fastest.
    return voxels[..., 0] if voxels.shape[-1] == 1 else voxels
