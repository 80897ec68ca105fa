"""NRRD and MetaImage scans, through SimpleITK."""

import math
import posixpath
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from outsize.data.arrays import as_tensor
from outsize.data.errors import DataError, import_extra
from outsize.data.formats.reader import check_size, make_room_for, parsing
from outsize.data.formats.volume import LPS_TO_RAS, MILLIMETRES, Volume
from outsize.data.storage.store import Store
from outsize.memory.tiers import disk
from outsize.runtime.urls import shown

SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)
_COMPRESSED = re.compile(rb"^(CompressedData\s*=\s*True|encoding:\s*gz)", re.MULTILINE | re.IGNORECASE)
_HEADER_BYTES = 2**20


def read_scan(store: Store, name: str) -> Volume:
    files = [name, *data_files(store, name)]
    if not store.is_remote:
        for each in files:
            store.size(each)  # ITK would not say which is missing.
        return _read(name, name)
    with _scratch_folder() as folder:
        for each in files:
            with store.open(each) as source, (folder / posixpath.basename(each)).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        return _read(name, str(folder / posixpath.basename(name)))


def decode_scan(name: str, data: bytes) -> Volume:
    if _data_file_in(name, data[:_HEADER_BYTES]):
        raise DataError(f"{shown(name)} has its voxels in another file. Save it as one .nrrd or .mha.")
    with _scratch_folder() as folder:
        (path := folder / f"scan{Path(name).suffix}").write_bytes(data)
        return _read(name, str(path))


def data_files(store: Store, name: str) -> list[str]:
    """The file with the voxels, if the header names another."""
    own = _data_file_in(name, store.read(name, 0, _HEADER_BYTES, once=True))
    if own and store.is_remote and own != posixpath.basename(own):  # ITK would look for it on this machine.
        raise DataError(f"{shown(name)} has its voxels in another folder. Save it as one .nrrd or .mha.")
    return [posixpath.join(posixpath.dirname(name), own)] if own else []


def _header(start: bytes) -> bytes:
    """With the line that ends it."""
    end = re.search(rb"\n\r?\n" if start.startswith(b"NRRD") else rb"(?i)ElementDataFile[^\n]*\n", start)
    return start[: end.end()] if end else start


def _verify(path: str) -> None:
    """ITK does not look at the checksum of compressed voxels, and would go on with garbage."""
    with Path(path).open("rb") as file:
        header = _header(file.read(_HEADER_BYTES))
    if not _COMPRESSED.search(header) or re.search(rb"(?im)^(line ?skip|HeaderSize)", header):
        return
    own, stream = _data_file_in(path, header), zlib.decompressobj(wbits=47)
    with (Path(path).parent / own if own else Path(path)).open("rb") as file:
        file.seek(0 if own else len(header))
        while not stream.eof and (data := file.read(2**12)):
            stream.decompress(data)
    if not stream.eof:
        raise ValueError("it is damaged or cut short")


def _data_file_in(name: str, start: bytes) -> str | None:
    if not (found := _DATA_FILE.search(_header(start))) or found[1].upper() == b"LOCAL":
        return None
    if re.match(rb"LIST\b|.*%\d*d", found[1]):
        raise DataError(f"{shown(name)} has its voxels in a list of files. Save it as one .nrrd or .mha.")
    return found[1].decode(errors="surrogateescape")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """ITK reads only from files that have a name."""
    with tempfile.TemporaryDirectory(prefix="outsize-scan-", dir=disk.choose_folder(None)) as folder:
        yield Path(folder)


def _read(name: str, path: str) -> Volume:
    itk, is_nrrd = import_extra("SimpleITK", "scans"), name.lower().endswith((".nrrd", ".nhdr"))
    with parsing(name, "NRRD" if is_nrrd else "MetaImage"):
        reader = itk.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
        reader.SetFileName(path)
        try:
            reader.ReadImageInformation()
            one = itk.GetArrayFromImage(itk.Image([1, 1], reader.GetPixelID(), reader.GetNumberOfComponents()))
            check_size(name, nbytes := math.prod(reader.GetSize()) * one.nbytes)
            make_room_for(name, 2 * nbytes)
            _verify(path)
            image = reader.Execute()
        except RuntimeError as error:  # It begins with the place in ITK's source.
            cause = str(error).strip().splitlines()[-1].rpartition("): ")[2]
            raise ValueError("it is damaged or cut short" if cause.startswith("Reason") else cause) from None
        count, spatial = image.GetDimension(), min(3, image.GetDimension())
        array = itk.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1)
        voxels = array.transpose(*reversed(range(count)), count).reshape(*(*image.GetSize(), 1)[:3], -1)
        affine = np.eye(4)
        steps = np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing()
        affine[:spatial, :spatial], affine[:spatial, 3] = steps[:spatial, :spatial], image.GetOrigin()[:spatial]
        if is_nrrd:
            affine[:3] *= _millimetres(path)
        if not np.isfinite(affine).all() or not np.linalg.det(affine):
            raise ValueError("its directions are degenerate")
        return Volume(as_tensor(voxels[..., 0] if voxels.shape[3] == 1 else voxels), LPS_TO_RAS @ affine)


def _millimetres(path: str) -> float:
    """In the header's unit, which ITK passes over."""
    with Path(path).open("rb") as file:
        found = re.search(rb'^(?:space ?)?units: *"([^"]*)"', file.read(_HEADER_BYTES), re.MULTILINE)
    return MILLIMETRES.get(found[1].decode(errors="replace"), 1) if found else 1
