"""Writing one sample's output as NIfTI or PNG, a slab at a time. The usual libraries would hold it whole, twice."""

import gzip
import struct
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.errors import DataError, import_extra

_SLAB_BYTES = 2**22
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}


def as_array(tensor: Tensor) -> Any:
    """A copy, so that no spilled tensor is read through its mapping."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor).numpy()


def slabs(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.split(max(1, _SLAB_BYTES * len(tensor) // max(1, tensor.nbytes)))


def write_nifti(file: IO[bytes], grid: Tensor, affine: Any, original: Path | None, *, is_compressed: bool) -> None:
    """The grid has its channels first. It gets the order of axes that the `original` file has."""
    nibabel = import_extra("nibabel", "scans")
    if grid.dim() != 4:
        raise DataError(f"NIfTI is for an output with three spatial dimensions, not {list(grid.shape)}. Use .npy.")
    affine, flipped = np.eye(4) if affine is None else np.asarray(affine), [False] * 3
    if original:
        turns = nibabel.orientations
        turn = turns.ornt_transform(turns.io_orientation(affine), turns.io_orientation(nibabel.load(original).affine))
        affine, order = affine @ turns.inv_ornt_aff(turn, grid.shape[1:]), np.argsort(turn[:, 0])
        grid, flipped = grid.permute(0, *(order + 1)), (turn[order, 1] < 0).tolist()
    dtype = {torch.bool: torch.uint8, torch.float16: torch.float32, torch.bfloat16: torch.float32}.get(grid.dtype)
    header = nibabel.Nifti1Header()
    header.set_data_shape([*grid.shape[1:], *[len(grid)] * (len(grid) > 1)])
    header.set_data_dtype(torch.empty(0, dtype=dtype or grid.dtype).numpy().dtype)
    header.set_qform(affine, "aligned")
    header.set_sform(affine, "aligned")
    header.set_xyzt_units("mm")
    header.set_slope_inter(1, 0)
    with gzip.GzipFile("", "wb", 1, file) if is_compressed else nullcontext(file) as target:
        header.write_to(target)
        axes = tuple(axis for axis, is_flipped in enumerate(reversed(flipped)) if is_flipped)
        for channel in grid:  # The first axis runs fastest.
            for slab in slabs(channel.permute(2, 1, 0))[:: -1 if flipped[2] else 1]:
                target.write(np.flip(as_array(slab.to(dtype or grid.dtype)), axes).tobytes())


def write_png(file: IO[bytes], grid: Tensor) -> None:
    """Floats go from 0 to 1, and whole numbers are kept."""

    def chunk(kind: bytes, data: bytes) -> None:
        file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)))

    if grid.dim() != 3 or len(grid) not in _PNG_COLOUR_TYPES:
        raise DataError(
            f"PNG is for 1, 3 or 4 channels in two dimensions, not {list(grid.shape)}. Ask for `labels`, or use .npy."
        )
    low, high = (0, 255) if grid.is_floating_point() else (int(grid.min()), int(grid.max()))
    if low < 0 or high >= 2**16:
        raise DataError(f"PNG holds whole numbers from 0 to 65,535, and not {low} to {high}. Use .npy.")
    file.write(b"\x89PNG\r\n\x1a\n")
    nbytes, compressor = 1 + (high > 255), zlib.compressobj(3)
    chunk(b"IHDR", struct.pack(">IIBB3x", grid.shape[2], grid.shape[1], 8 * nbytes, _PNG_COLOUR_TYPES[len(grid)]))
    for slab in slabs(grid.movedim(0, -1)):
        levels = slab.float().nan_to_num().clamp(0, 1).mul(255).round() if slab.is_floating_point() else slab
        lines = as_array(levels).astype(f">u{nbytes}").reshape(len(slab), -1).view(np.uint8)
        chunk(b"IDAT", compressor.compress(np.pad(lines, [(0, 0), (1, 0)]).tobytes()))  # Each line names no filter.
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")
