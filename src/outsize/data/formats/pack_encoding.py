"""A sample as members of a tar file: its arrays as `.npy`, and all the rest as one `.json`."""

import gzip
import io
import json
import re
import tarfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.arrays import as_tensor
from outsize.data.formats.npy import decode_npy
from outsize.data.formats.reader import read_bounded

Members = list[tuple[str, bytes]]
_BLOCK = tarfile.BLOCKSIZE
_SIZE_IN_HEADER = slice(124, 135)
_NARROWED_FROM = 1024


def encode(sample: Any, compression: str | None) -> Members:
    """Each member's suffix and content."""
    members: Members = []

    def stored(name: str, suffix: str, data: bytes) -> int:
        name = re.sub(r"[^a-z0-9_]", "_", name.lower())[:40]
        name += f"_{len(members)}" * any(taken.startswith(f"{name}.") for taken, _ in members)
        members.append(
            (f"{name}.{suffix}.gz", gzip.compress(data, 1, mtime=0)) if compression else (f"{name}.{suffix}", data)
        )
        return len(members)

    def node(value: Any, name: str) -> Any:
        if isinstance(value, Tensor | np.ndarray | np.generic) and not isinstance(value, str | bytes):
            array, description = _as_stored(value)
            np.save(file := io.BytesIO(), array, allow_pickle=False)
            return description | {"member": stored(name or "input", "npy", file.getvalue())}
        if isinstance(value, bytes):
            return {"kind": "bytes", "member": stored(name or "input", "bin", value)}
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {"kind": "dict", "items": [[key, node(each, str(key))] for key, each in value.items()]}
        if isinstance(value, list | tuple):
            items = [node(each, f"{name}_{at}".lstrip("_")) for at, each in enumerate(value)]
            return items if isinstance(value, list) else {"kind": "tuple", "items": items}
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(
            f"A pack holds arrays, numbers and text, in dicts, lists and tuples, and no {type(value).__name__}. "
            "Give a `transform` that makes arrays of it."
        )

    tree = json.dumps(node(sample, "")).encode()
    return [("json", tree), *members]


def in_tar(key: int, members: Members) -> bytes:
    blocks = []
    for suffix, data in members:
        header = tarfile.TarInfo(f"{key:010}.{suffix}")
        header.size = len(data)
        blocks += [header.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % _BLOCK)]
    return b"".join(blocks)


def decode(where: str, data: bytes, compression: str | None) -> Any:
    """What `in_tar` made, once its checksum has held. `tarfile` would take longer than all the rest."""
    members, at = [], 0
    while at < len(data):
        size = int(data[at : at + _BLOCK][_SIZE_IN_HEADER], 8)
        members.append(memoryview(data)[at + _BLOCK : at + _BLOCK + size])
        at += _BLOCK + size + -size % _BLOCK

    def value(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(value, node)) if isinstance(node, list) else node
        if node["kind"] in ("dict", "tuple"):
            return {k: value(v) for k, v in node["items"]} if node["kind"] == "dict" else tuple(value(node["items"]))
        content: Any = members[node["member"]]
        content = read_bounded(gzip.GzipFile(fileobj=io.BytesIO(content)), where) if compression else content
        return bytes(content) if node["kind"] == "bytes" else _as_given(decode_npy(where, content), node)

    return value(json.loads(bytes(members[0])))


def _as_stored(value: Any) -> tuple[Any, dict[str, Any]]:
    """In 8 bits where that loses nothing: an image's floats, a mask's integers."""
    if isinstance(value, Tensor):
        description = {"kind": "tensor", "dtype": str(value.dtype).removeprefix("torch.")}
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    else:
        description = {"kind": "array" if isinstance(value, np.ndarray) else "scalar", "dtype": value.dtype.str}
        array = value
    if array.size >= _NARROWED_FROM and array.dtype.kind in "iuf" and array.itemsize > 1 and array.min() >= 0:
        divisor = 255 if array.dtype == np.float32 and array.max() <= 1 else 1
        if array.max() <= 255:
            narrow = np.rint(array * divisor).astype(np.uint8)
            widened = (narrow.astype(array.dtype) / array.dtype.type(divisor)).astype(array.dtype)
            if widened.tobytes() == array.tobytes():
                return narrow, description | {"divisor": divisor}
    return array, description


def _as_given(array: Any, node: dict[str, Any]) -> Any:
    if node.get("divisor", 1) != 1:
        array = np.divide(array, np.float32(node["divisor"]), dtype=np.float32)
    if node["kind"] == "tensor":
        return as_tensor(array).to(getattr(torch, node["dtype"]))
    array = array.astype(node["dtype"] if "divisor" in node else array.dtype, copy=not array.flags.writeable)
    return array if node["kind"] == "array" else array[()]
