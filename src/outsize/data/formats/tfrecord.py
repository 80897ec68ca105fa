"""TFRecord files of `Example` or `SequenceExample`, without TensorFlow."""

import functools
import struct
import zlib
from array import array
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
import numpy as np

from outsize.data.errors import DataError, import_extra
from outsize.data.formats.reader import Reader, check_size, parsing
from outsize.data.storage.scratch import Blob, Scratch
from outsize.data.storage.store import Store, StoredFile
from outsize.memory.sizes import MIB
from outsize.runtime.urls import shown

# A record is its length, the length's checksum, its data, and the data's checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class TFRecord(Reader):
    """The reader of a TFRecord file.

    One that is compressed is unpacked to the disk. What follows the last whole record counts as one bad sample.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._name, self._starts = name, array("q", [0])
        self._blob: Blob = StoredFile(store, name)
        with parsing(name, "a TFRecord file"), store.open(name) as file:
            start, size = file.read(_HEADER.size), store.size(name)
            # A plain file may begin like gzip, so its checksum decides.
            if start and _length_in(start) is None:
                file.seek(0)
                self._blob = scratch = Scratch()
                for chunk in _inflated(file):
                    scratch.append(chunk)
                size, self.is_portable = scratch.size, False
            while (at := self._starts[-1]) < size:
                if self.is_portable:  # The open file has a buffer, which the blob lacks.
                    file.seek(at)
                    header = file.read(_HEADER.size)
                else:
                    header = self._blob.read(at, _HEADER.size)
                length = _length_in(header)
                if length is None and len(header) == _HEADER.size:
                    raise ValueError(f"the length of record {len(self)}, at offset {at}, fails its checksum")
                check_size(name, length or 0)
                self._starts.append(min(size, at + _HEADER.size + (length or 0) + _FOOTER.size))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def read(self, index: int) -> dict[str, Any]:
        data = self._blob.read(self._starts[index], self._starts[index + 1] - self._starts[index])
        if _length_in(data) != len(data) - _HEADER.size - _FOOTER.size:
            raise DataError(f"{self.locate(index)} is truncated. Copy the file again.")
        content = data[_HEADER.size : -_FOOTER.size]
        if _masked_checksum(content) != _FOOTER.unpack(data[-_FOOTER.size :])[0]:
            raise DataError(f"{self.locate(index)} fails its data checksum. Copy the file again.")
        with parsing(self.locate(index), "an Example"):
            example = _example_class().FromString(content)
        record = {entry.key: _values(entry.value) for entry in example.context.feature}
        record |= {entry.key: list(map(_values, entry.value.feature)) for entry in example.lists.feature_list}
        return dict(sorted(record.items()))

    def locate(self, index: int) -> str:
        return f"{shown(self._name)}, record {index} at offset {self._starts[index]}"

    def files(self) -> list[str]:
        return [self._name]


def _masked_checksum(data: bytes) -> int:
    checksum = google_crc32c.value(data)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32


def _length_in(data: bytes) -> int | None:
    if len(data) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(data)
    return length if _masked_checksum(data[:8]) == checksum else None


def _inflated(file: IO[bytes]) -> Iterator[bytes]:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    while data := (stream.unused_data if stream.eof else stream.unconsumed_tail) or file.read(MIB):
        if stream.eof:  # gzip files may be joined end to end.
            stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        yield stream.decompress(data, 16 * MIB)
    yield stream.flush()
    if not stream.eof:
        raise ValueError("it is truncated")


def _values(feature: Any) -> Any:
    if feature.HasField("floats"):
        return np.array(feature.floats.value, np.float32)
    return np.array(feature.ints.value, np.int64) if feature.HasField("ints") else list(feature.bytes.value)


@functools.cache
def _example_class() -> Any:
    """A `SequenceExample`. An `Example` is one without lists."""
    descriptors, pools, factory = (
        import_extra(f"google.protobuf.{name}", "tfrecord")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    messages = {
        "Bytes": ["repeated bytes value"],
        "Floats": ["repeated float value"],
        "Ints": ["repeated int64 value"],
        "Feature": ["optional Bytes bytes", "optional Floats floats", "optional Ints ints"],
        "NamedFeature": ["optional string key", "optional Feature value"],
        "Features": ["repeated NamedFeature feature"],
        "List": ["repeated Feature feature"],
        "NamedList": ["optional string key", "optional List value"],
        "Lists": ["repeated NamedList feature_list"],
        "Example": ["optional Features context", "optional Lists lists"],
    }
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in messages.items():
        declared = file.message_type.add(name=message)
        for number, (label, kind, name) in enumerate(map(str.split, fields), 1):
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
                if kind in messages
                else {"type": f"TYPE_{kind.upper()}"}
            )
            declared.field.add(name=name, number=number, label=f"LABEL_{label.upper()}", **typed)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
