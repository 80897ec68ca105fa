"""Writing one sample's output as a scan or an image, a slab at a time. Most libraries would hold it whole, twice."""

import gzip
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.errors import DataError, import_extra
from outsize.data.formats import images, nifti, tiff
from outsize.data.formats.volume import LPS_TO_RAS
from outsize.data.storage.store import Store
from outsize.serving.batch_trees import Texts

SCAN_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha")
SUFFIXES = (*SCAN_SUFFIXES, ".tif", ".tiff", ".png")
_SLAB_BYTES, _TILE = 2**22, 256
_STORED_AS = {torch.bool: torch.uint8, torch.float16: torch.float32, torch.bfloat16: torch.float32}
_ITK_TYPES = {
    "int8": "CHAR",
    "int16": "SHORT",
    "int32": "INT",
    "int64": "LONG_LONG",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}


def as_array(tensor: Tensor) -> Any:
    """A copy, so that no spilled tensor is read through its mapping."""
    if isinstance(tensor, Texts):
        return np.asarray(tensor)
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor).numpy()


def slabs(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.split(max(1, _SLAB_BYTES * len(tensor) // max(1, tensor.nbytes)))


def write(file: IO[bytes], name: str, grid: Tensor, affine: Any, source: tuple[Store, str] | None) -> None:
    """In the format that the name tells. The grid has its channels first, and `source` is its input's file."""
    if name.endswith(".png"):
        return _write_png(file, grid)
    is_scan, affine = name.endswith(SCAN_SUFFIXES), np.eye(4) if affine is None else np.asarray(affine, float)
    if grid.dim() != 4 and (is_scan or grid.dim() != 3):
        raise DataError(
            f"{name} is for an output with {'' if is_scan else 'two or '}three spatial dimensions, not "
            f"{list(grid.shape)}. Use .npy."
        )
    grid = grid.to(_STORED_AS.get(grid.dtype, grid.dtype))
    if not is_scan:
        return _write_stack(file, grid, affine) if grid.dim() == 4 else _write_tiff(file, grid, source)
    if name.endswith((".nrrd", ".mha")):
        return (_write_nrrd if name.endswith(".nrrd") else _write_metaimage)(file, grid, LPS_TO_RAS @ affine)
    with gzip.GzipFile("", "wb", 1, file) if name.endswith(".gz") else nullcontext(file) as target:
        _nifti_header(grid, affine, source).write_to(target)
        for channel in grid:
            target.writelines(_voxels(channel[None]))


def _voxels(grid: Tensor) -> Iterator[bytes]:
    """The channel runs fastest, and then the first axis."""
    return (as_array(slab).tobytes() for slab in slabs(grid.permute(3, 2, 1, 0)))


def _dtype(grid: Tensor) -> np.dtype[Any]:
    return as_array(grid[:0]).dtype


def _nifti_header(grid: Tensor, affine: Any, source: tuple[Store, str] | None) -> Any:
    """That of a NIfTI source has its units, and both of its ways to state where it lies."""
    nibabel = import_extra("nibabel", "scans")
    own = nifti.read_header(*source) if source and source[1].lower().endswith((".nii", ".nii.gz")) else None
    header = nibabel.Nifti2Header() if max(grid.shape) >= 2**15 else nibabel.Nifti1Header()
    header.set_data_shape([*grid.shape[1:], *[len(grid)] * (len(grid) > 1)])
    header.set_data_dtype(_dtype(grid))
    header.set_slope_inter(1, 0)
    if own and (*own.get_data_shape(), 1, 1)[:3] == grid.shape[1:] and np.allclose(nifti.affine_of(own), affine):
        header["pixdim"][:4] = own["pixdim"][:4]
        for field in (name for name in own if name.startswith(("qform", "sform", "quatern", "qoffset", "srow"))):
            header[field] = own[field]
        header.set_xyzt_units(own.get_xyzt_units()[0])
    else:
        header.set_qform(affine, "aligned")
        header.set_sform(affine, "aligned")
        header.set_xyzt_units("mm")
    return header


def _write_nrrd(file: IO[bytes], grid: Tensor, affine: Any) -> None:
    def vector(numbers: Any) -> str:
        return f"({','.join(map(repr, numbers.tolist()))})"

    channels, dtype = len(grid) > 1, _dtype(grid)
    fields = {
        "type": {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name),
        "dimension": 3 + channels,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, grid.shape[not channels :])),
        "space directions": "none " * channels + " ".join(map(vector, affine[:3, :3].T)),
        "kinds": "vector " * channels + "domain domain domain",
        "endian": sys.byteorder,
        "encoding": "gzip",
        "space origin": vector(affine[:3, 3]),
    }
    file.write("".join(["NRRD0004\n", *(f"{key}: {value}\n" for key, value in fields.items()), "\n"]).encode())
    with gzip.GzipFile("", "wb", 1, file) as target:
        target.writelines(_voxels(grid))


def _write_metaimage(file: IO[bytes], grid: Tensor, affine: Any) -> None:
    spacing, dtype = np.linalg.norm(affine[:3, :3], axis=0), _dtype(grid)
    fields = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": sys.byteorder == "big",
        "TransformMatrix": (affine[:3, :3] / spacing).T.ravel(),
        "Offset": affine[:3, 3],
        "ElementSpacing": spacing,
        "DimSize": grid.shape[1:],
        "ElementNumberOfChannels": len(grid),
        "ElementType": f"MET_{'U' * (dtype.kind == 'u')}{_ITK_TYPES[dtype.name.removeprefix('u')]}",
        "ElementDataFile": "LOCAL",
    }
    lines = (f"{key} = {' '.join(map(str, np.ravel(value).tolist()))}\n" for key, value in fields.items())
    file.write("".join(lines).encode())
    file.writelines(_voxels(grid))


def _write_stack(file: IO[bytes], grid: Tensor, affine: Any) -> None:
    """As ImageJ has it, or as OME-TIFF for a type that ImageJ lacks."""
    import tifffile

    x, y, z = (1e3 * np.linalg.norm(affine[:3, :3], axis=0)).tolist()
    is_imagej = grid.dtype in (torch.uint8, torch.uint16, torch.float32) and grid.nbytes < 2**32 - 2**25
    about = {"spacing": z, "unit": "um"} if is_imagej else {"PhysicalSizeX": x, "PhysicalSizeY": y, "PhysicalSizeZ": z}
    stack = grid.permute(3, 0, 2, 1)
    with tifffile.TiffWriter(file, imagej=is_imagej, ome=not is_imagej, bigtiff=not is_imagej) as writer:
        pages = (page for slab in slabs(stack) for page in as_array(slab).reshape(-1, *stack.shape[2:]))
        options: dict[str, Any] = {"shape": tuple(stack.shape), "dtype": _dtype(grid), "photometric": "minisblack"}
        writer.write(pages, resolution=(1 / x, 1 / y), metadata={"axes": "ZCYX", **about}, **options)


def _write_tiff(file: IO[bytes], grid: Tensor, source: tuple[Store, str] | None) -> None:
    """In tiles. A TIFF source gives the size of the pixels, and the levels if it is a pyramid."""
    import tifffile

    is_tiff = source and source[1].lower().endswith(tiff.SUFFIXES)
    own = images.read_encoded(*source).picture() if source and is_tiff else None
    sizes, options = [tuple(grid.shape[1:])], dict[str, Any]()
    if isinstance(own, tiff.TiffPicture) and own.size == sizes[0]:
        sizes, options = list(own.levels), dict(own.resolution)
    options |= {"subifds": len(sizes) - 1} if sizes[1:] else {}

    def tiles(size: tuple[int, ...]) -> Iterator[Any]:
        rows, columns = ((2 * torch.arange(n) + 1) * own // (2 * n) for n, own in zip(size, sizes[0], strict=True))
        for channel, some in ((channel, some) for channel in grid for some in rows.split(_TILE)):
            band = as_array(channel[some[0] : some[-1] + 1] if size == sizes[0] else channel[some][:, columns])
            yield from np.split(band, range(_TILE, size[1], _TILE), 1)

    common = {"dtype": _dtype(grid), "tile": (_TILE, _TILE), "compression": "zlib", "photometric": "minisblack"}
    common |= {"planarconfig": "separate"} if len(grid) > 1 else {}
    with tifffile.TiffWriter(file, bigtiff=grid.nbytes > 2**31) as writer:
        for size in sizes:
            shape = (len(grid), *size)[len(grid) == 1 :]
            writer.write(tiles(size), shape=shape, metadata=None, maxworkers=1, **common, **options)
            options = {"subfiletype": 1}


def _write_png(file: IO[bytes], grid: Tensor) -> None:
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
