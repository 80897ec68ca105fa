"""Safetensors, a piece at a time. The format's own library holds a whole file to write it, and a tensor to read it."""

import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.durable import whole_file
from outsize.weights.errors import WeightsError

FORMAT_VERSION = 1

# The CRC-32 of the whole file, with these eight digits as zeros.
_CHECKSUM, _NO_CHECKSUM = "outsize.crc32", "0" * 8
_PIECE_BYTES, _LARGEST_HEADER = 2**21, 10**8
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# Torch counts its pairs, and safetensors its numbers.
_PAIRS = torch.float4_e2m1fn_x2
_BY_NAME = {name: dtype for dtype, name in _DTYPES.items()}


def is_storable(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in _DTYPES


def check_storable(state: Mapping[str, object]) -> None:
    for name, value in state.items():
        if not is_storable(value):
            kind = f"{value.layout} tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"The model's state has {name!r}, a {kind}, which safetensors cannot hold. "
                "Save the model in your own way, with no `run_dir` or exchange."
            )


def save(
    state: Mapping[str, "Tensor | StoredTensor | StreamedTensor"], path: Path, metadata: Mapping[str, str] | None = None
) -> str:
    """Write the file whole or not at all, and give its checksum. Tied weights are written under each of their names."""
    check_storable({name: each for name, each in state.items() if not isinstance(each, StoredTensor | StreamedTensor)})
    tensors = dict(sorted(state.items(), key=lambda item: -item[1].dtype.itemsize))  # Keeps each one aligned.
    header = _header(tensors, metadata or {})
    with whole_file(path) as file:
        file.write(header)
        checksum = zlib.crc32(header)
        for data in (data for tensor in tensors.values() for data in _contents(tensor)):
            file.write(data)
            checksum = zlib.crc32(data, checksum)
        file.seek(header.index(_NO_CHECKSUM.encode()))
        file.write(f"{checksum:08x}".encode())
    return f"{checksum:08x}"


def _contents(tensor: "Tensor | StoredTensor | StreamedTensor") -> Iterator[Any]:
    if isinstance(tensor, StreamedTensor):
        yield from map(bytes_of, tensor.pieces)
        return
    if isinstance(tensor, Tensor):
        for piece in _pieces(tensor):
            piece = _copyable(piece)
            yield bytes_of(torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece))
        return
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for done in range(0, tensor.nbytes, _PIECE_BYTES):
            yield file.read(min(_PIECE_BYTES, tensor.nbytes - done))


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views, if it is contiguous. Strided pieces would each pass over all of a spilled tensor."""
    return tensor.detach().reshape(-1).split(_PIECE_BYTES // tensor.itemsize) if tensor.numel() else ()


def _copyable(tensor: Tensor) -> Tensor:
    """Torch has hardly a kernel for pairs of 4 bits."""
    return tensor.view(torch.uint8) if tensor.dtype == _PAIRS else tensor


def bytes_of(dense: Tensor) -> Any:
    return dense.view(-1).view(torch.uint8).numpy().data


def _header(tensors: Mapping[str, "Tensor | StoredTensor | StreamedTensor"], metadata: Mapping[str, str]) -> bytes:
    own = {_CHECKSUM: _NO_CHECKSUM, "format": "pt", "outsize.weights": str(FORMAT_VERSION)}
    entries: dict[str, object] = {"__metadata__": own | dict(metadata)}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        shape = [*tensor.shape[:-1], 2 * math.prod(tensor.shape[-1:])] if tensor.dtype == _PAIRS else list(tensor.shape)
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


@dataclass(frozen=True)
class StreamedTensor:
    """A tensor that is worked out as it is written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Iterable[Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def read_span(self, start: int, stop: int) -> Tensor:
        """Of its elements, laid flat."""
        return StoredTensor(self.path, self.start + start * self.dtype.itemsize, (stop - start,), self.dtype).read()

    def read_into(self, tensor: Tensor) -> Tensor:
        """One of this shape, of any type and on any device."""
        if not tensor.is_contiguous():
            tensor.detach().copy_(self.read())
            return tensor
        with self.path.open("rb") as file:
            file.seek(self.start)
            for piece in _pieces(tensor):
                read = torch.empty(piece.shape, dtype=self.dtype, device="cpu")
                if file.readinto(bytes_of(read)) != read.nbytes:
                    raise WeightsError(f"{self.path} was cut short while it was read.", "Copy it again.")
                if _PAIRS in (piece.dtype, read.dtype) and piece.dtype != read.dtype:
                    raise WeightsError(f"{self.path} has {read.dtype}, which torch cannot convert to {piece.dtype}.")
                _copyable(piece).copy_(_copyable(read))
        return tensor


class File:
    """A safetensors file whose header has been read and found sound."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._read_header()
        except WeightsError:
            raise
        except OSError as error:
            raise WeightsError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = str(error) if type(error) is ValueError else "its header is not that of safetensors"
            raise WeightsError(f"{path} is damaged: {cause}.", "Copy it again.") from None

    @property
    def checksum(self) -> str | None:
        return self.metadata.get(_CHECKSUM)

    def verify(self) -> None:
        """Only our own files have a checksum, and another writer that carries it over does not put it first."""
        mark = f'{{"__metadata__":{{"{_CHECKSUM}":"{self.checksum}","format":"pt",'.encode()
        if self._header[8:].startswith(mark):
            self.require_checksum(self.checksum or "")

    def require_checksum(self, expected: str) -> None:
        found = zlib.crc32(self._header.replace(expected.encode(), _NO_CHECKSUM.encode(), 1))
        with self.path.open("rb") as file:
            file.seek(len(self._header))
            while data := file.read(_PIECE_BYTES):
                found = zlib.crc32(data, found)
        if f"{found:08x}" != expected:
            raise WeightsError(f"{self.path} is damaged: it fails its checksum.", "Copy it again.")

    def _read_header(self) -> None:
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            length = int.from_bytes(start := file.read(8), "little")
            if length > min(size - 8, _LARGEST_HEADER):
                raise ValueError("it is cut short, or is not safetensors")
            self._header = start + file.read(length)
        entries = json.loads(self._header[8:])
        self.metadata: dict[str, str] = dict(entries.pop("__metadata__", None) or {})
        self.tensors: dict[str, StoredTensor] = {}
        for name, entry in entries.items():
            shape, (begin, end) = tuple(map(int, entry["shape"])), map(int, entry["data_offsets"])
            if (dtype := _BY_NAME.get(entry["dtype"])) is None:
                raise WeightsError(
                    f"{self.path} has {name!r:.80} in the type {entry['dtype']!r:.20}, which torch or this release "
                    "of outsize does not have. Upgrade them, or convert the file."
                )
            if dtype == _PAIRS and shape[-1:] and shape[-1] % 2 == 0:
                shape = (*shape[:-1], shape[-1] // 2)
            elif dtype == _PAIRS:
                raise WeightsError(
                    f"{self.path} has {name!r:.80} in rows of 4 bits that torch cannot pair. Convert it."
                )
            if min(begin, *shape, 0) < 0 or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the shape of {name!r:.80} does not match its bytes")
            if len(self._header) + end > size:
                raise ValueError("it is cut short")
            self.tensors[name] = StoredTensor(self.path, len(self._header) + begin, shape, dtype)
