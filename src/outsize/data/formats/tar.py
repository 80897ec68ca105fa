"""WebDataset: a tar file in which the members that share a name, up to its first dot, are one sample."""

import gzip
import io
import json
import posixpath
import tarfile
from array import array
from collections.abc import Collection
from typing import Any

from outsize.data.errors import DataError
from outsize.data.formats import images, itk, nifti, npy
from outsize.data.formats.reader import Reader, check_size, parsing, read_bounded
from outsize.data.storage.scratch import Blob, Scratch
from outsize.data.storage.store import Store, StoredFile, is_hidden
from outsize.runtime.urls import shown


class Tar(Reader):
    """The reader of a WebDataset shard. One that is compressed as a whole is unpacked to the disk."""

    def __init__(self, store: Store, name: str, wanted: Collection[str]) -> None:
        self._name, self._wanted = name, wanted
        self._starts, self._ends = array("q"), array("q")
        self._blob: Blob = StoredFile(store, name)
        with parsing(name, "a tar file"):
            is_compressed = not name.lower().endswith(".tar")
            with (
                store.open(name) as file,
                tarfile.open(fileobj=file, mode="r:gz" if is_compressed else "r:") as archive,
            ):
                self._index(archive)
                assert archive.fileobj
                if is_compressed:
                    archive.fileobj.seek(0)
                    self._blob, self.is_portable = Scratch().fill_from(archive.fileobj), False
            # tarfile takes a damaged header for the end, and says nothing.
            if self._blob.read(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError(f"it is damaged or cut short at byte {archive.offset:,}, after {len(self):,} samples")

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> dict[str, Any]:
        data = self._blob.read(self._starts[index], self._ends[index] - self._starts[index])
        record: dict[str, Any] = {}
        with parsing(self.locate(index), "a sample"), tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                key, field = _key_and_field(member)
                if key and (not self._wanted or field in self._wanted):
                    content = data[member.offset_data : member.offset_data + member.size]
                    record |= {"__key__": key, field: _decoded(f"{self._name}:{member.name}", content)}
        return record

    def locate(self, index: int) -> str:
        return f"{shown(self._name)}, sample {index}"

    def files(self) -> list[str]:
        return [self._name]

    def _index(self, archive: Any) -> None:
        last_key, fields = None, set[str]()
        while member := archive.next():
            archive.members.clear()  # It would keep them all.
            key, field = _key_and_field(member)
            if not key:
                continue
            if key != last_key:
                last_key, fields = key, set()
                self._starts.append(member.offset)
                self._ends.append(0)
            if field in fields:
                raise DataError(f"{shown(self._name)} has {shown(member.name)} twice. Make the archive anew.")
            fields.add(field)
            self._ends[-1] = archive.offset
            check_size(self._name, self._ends[-1] - self._starts[-1])


def _key_and_field(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, name = posixpath.split(member.name)
    stem, _, field = name.partition(".")
    is_data = member.isfile() and field and not is_hidden(name) and "__MACOSX" not in folder
    return (posixpath.join(folder, stem), field.lower()) if is_data else ("", "")


def _decoded(name: str, data: bytes) -> Any:
    """By its suffix. Pickles, and all else that is unknown, stay bytes."""
    lower = name.lower()
    if lower.endswith((".nii", ".nii.gz")):
        return nifti.decode_nifti(name, io.BytesIO(data))
    if lower.endswith(".gz"):
        return _decoded(name[:-3], bytes(read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name)))
    if lower.endswith(images.SUFFIXES):
        return images.Encoded(name, data).or_stack()
    if lower.endswith((".nrrd", ".mha")):
        return itk.decode_scan(name, data)
    if lower.endswith((".npy", ".npz")):
        return (npy.decode_npy if lower.endswith(".npy") else npy.decode_npz)(name, data)
    if lower.endswith((".cls", ".cls2", ".class", ".index", ".inx")):
        return int(data)
    if lower.endswith(".json"):
        return json.loads(data)
    return data.decode() if lower.endswith((".txt", ".text")) else data
