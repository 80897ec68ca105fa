"""NIfTI scans, through nibabel."""

import gzip
import io
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outsize.data.arrays import as_tensor
from outsize.data.errors import import_extra
from outsize.data.formats.reader import check_size, make_room_for, parsing
from outsize.data.formats.volume import MILLIMETRES, Volume
from outsize.data.storage.store import Store

SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
_NIFTI_2_HEADER_BYTES = 540


def read_nifti(store: Store, name: str) -> Volume:
    """A `.nii`, or either half of a `.hdr` with its `.img`."""
    if not (pair := re.fullmatch(r"(.*)\.(hdr|img)(\.gz)?", name, re.IGNORECASE | re.DOTALL)):
        return decode_nifti(name, store.read(name))
    suffixes = ("HDR", "IMG") if pair[2].isupper() else ("hdr", "img")
    return decode_nifti(name, *(store.read(f"{pair[1]}.{suffix}{pair[3] or ''}") for suffix in suffixes))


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


def decode_nifti(name: str, *parts: bytes) -> Volume:
    nibabel = import_extra("nibabel", "scans")
    with parsing(name, "NIfTI"):
        files: list[Any] = [
            gzip.GzipFile(fileobj=io.BytesIO(p)) if name.lower().endswith(".gz") else io.BytesIO(p) for p in parts
        ]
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
        make_room_for(name, math.prod(image.shape) * (2 * stored.dtype.itemsize + 12 * is_scaled))
        voxels = np.asarray(stored, np.float32 if is_scaled else None)
        files[-1].read(2**20)  # gzip checks its sum at the end.
        if voxels.dtype.names:  # Colours.
            voxels = np.stack([voxels[channel] for channel in voxels.dtype.names], -1)
        shape = (*voxels.shape, 1, 1)[:3]
        voxels = voxels.reshape(shape if voxels.size == math.prod(shape) else (*shape, -1), order="F")
        affine = affine_of(image.header)
        if not np.isfinite(affine).all() or not np.linalg.det(affine):
            raise ValueError("its affine is degenerate")
        return Volume(as_tensor(voxels), affine, abs(float(stored.slope)) * (is_scaled and stored.dtype.kind in "iu"))
