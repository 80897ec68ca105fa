"""Writing safetensors a piece at a time. The format's own writer holds the whole file in memory."""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

FORMAT_VERSION = 1

_PIECE_BYTES = 4 * 2**20
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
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


def check_storable(state: Mapping[str, object]) -> None:
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.dtype not in _DTYPES:
            kind = f"{value.layout} tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"The model's state has {name!r}, a {kind}, which safetensors cannot hold. "
                "Leave out `run_dir`, and save `run.model` in your own way."
            )


def save(state: Mapping[str, Tensor], path: Path) -> None:
    """Write the file whole or not at all. Tied weights are written under each of their names."""
    check_storable(state)
    tensors = dict(sorted(state.items(), key=lambda item: -item[1].itemsize))  # Keeps each one aligned.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(_header(tensors))
            for tensor in tensors.values():
                _write(file, tensor)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", "outsize.weights": str(FORMAT_VERSION)}}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _write(file: BinaryIO, tensor: Tensor) -> None:
    for piece in tensor.detach().reshape(-1).split(_PIECE_BYTES // tensor.itemsize):
        if piece.numel():
            copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
            file.write(copy.view(torch.uint8).numpy().data)
