"""What a loader and its feeders agree on, and a batch as safetensors with its tree as JSON. Nothing is pickled."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.arrays import is_numeric
from outsize.data.errors import DataError, import_extra
from outsize.data.fingerprint import fingerprint
from outsize.data.loading.batch_builder import BuiltBatch
from outsize.data.loading.settings import Settings
from outsize.data.samples import leaves

PROTOCOL_VERSION, JOB_HEADER, TOKEN_VARIABLE = 1, "Outsize-Job", "OUTSIZE_TOKEN"
# Another processor's vector instructions may round a transform differently, in the last digits.
_ROUNDING = 1e-5
_TREE, _DEEPEST = "tree", 32


def token() -> str:
    if not (found := os.environ.get(TOKEN_VARIABLE, "").strip()).isascii() or not found.isprintable():
        raise ValueError(f"{TOKEN_VARIABLE} has characters that HTTP cannot carry. Use letters and digits.")
    return found


def facts_of(settings: Settings) -> dict[str, Any]:
    """All that the batches follow from, besides the epoch and the position."""
    share, code = settings.share, settings.code_digests or digests_of(settings)
    return {
        "protocol": PROTOCOL_VERSION,
        "the number of samples": len(settings.samples),
        "the part that is trained on": share and [share.start, share.stop],
        "batch_size": settings.batch_size and int(settings.batch_size),
        "shuffle": bool(settings.shuffle),
        "seed": int(settings.seed),
        "drop_last": bool(settings.drop_last),
        "echo": int(settings.echo),
        "on_error": settings.on_error,
        **code,
    }


def digests_of(settings: Settings) -> dict[str, str]:
    """To be taken before the data is used, which may change what its objects hold."""
    parts = {"the data": settings.samples.source, "transform": settings.transform, "collate_fn": settings.collate_fn}
    return {
        name: fingerprint(each, is_portable=True)[:12] for name, each in (parts | {"lengths": settings.lengths}).items()
    }


def name_of(facts: dict[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(facts).encode(), digest_size=12).hexdigest()


def differences(own: dict[str, Any], other: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} differs"
        if name != "on_error" and isinstance(value, str)
        else f"{name} is {other.get(name)!a:.40} there and {value!r} here"
        for name, value in own.items()
        if other.get(name) != value
    )


def are_alike(own: BuiltBatch, other: BuiltBatch) -> bool:
    mine, theirs = list(leaves(own.content)), list(leaves(other.content))
    return own.samples == other.samples and len(mine) == len(theirs) and all(map(_are_alike, mine, theirs))


def _are_alike(own: Any, other: Any) -> bool:
    if type(own) is not type(other):
        return False
    if not isinstance(own, torch.Tensor | np.ndarray | np.generic | float):
        return bool(own == other)
    own, other = torch.as_tensor(own), torch.as_tensor(other)
    if (own.shape, own.dtype) != (other.shape, other.dtype):
        return False
    if torch.equal(own, other) or not own.is_floating_point():
        return torch.equal(own, other)
    scale = float(own.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(own, other, rtol=0, atol=_ROUNDING * scale, equal_nan=True)


def library() -> Any:
    return import_extra("safetensors.torch", "feed")


def encode(made: BuiltBatch) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = {"samples": made.samples, "skipped": made.skipped, "is_stand_in": made.is_stand_in}
    text = json.dumps(tree | {"content": _node(made.content, tensors, 0)}).encode()
    return library().save(tensors | {_TREE: torch.frombuffer(bytearray(text), dtype=torch.uint8)})


def decode(body: bytes) -> BuiltBatch:
    """Raises `ValueError` for anything that `encode` has not made."""
    try:
        tensors = library().load(body)
        tree = json.loads(tensors[_TREE].numpy().tobytes())
        content, skipped = _value(tree["content"], tensors), list(map(str, tree["skipped"]))
        return BuiltBatch(int(tree["samples"]), content[:1], skipped=skipped, is_stand_in=bool(tree["is_stand_in"]))
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError("its answer is not a batch") from error


def _node(value: Any, tensors: dict[str, Tensor], depth: int) -> Any:
    kind = type(value)
    if depth > _DEEPEST:
        raise DataError(f"The batch is nested over {_DEEPEST} deep, which a feeder cannot send. Flatten it.")
    if value is None or kind in (bool, int, float) or isinstance(value, str):
        return value
    if kind is np.ndarray and value.dtype.kind == "U":
        return {"texts": value.tolist()}
    if kind in (list, tuple):
        return {kind.__name__: [_node(each, tensors, depth + 1) for each in value]}
    if kind is dict:
        return {"dict": [[_node(part, tensors, depth + 1) for part in item] for item in value.items()]}
    if kind is bytes:
        return {"bytes": value.decode("latin-1")}
    if (kind is np.ndarray or isinstance(value, np.generic)) and is_numeric(np.asarray(value)):
        tensor = _node(torch.from_numpy(np.array(value, order="K")), tensors, depth)
        return {"array" if kind is np.ndarray else "scalar": tensor}
    if kind is Tensor and value.layout == torch.strided and not value.is_nested:
        order = list(value.dim_order())  # A kernel may round differently for other strides.
        dense = value.detach().cpu().permute(order).contiguous()
        shares = any(
            each.untyped_storage().data_ptr() == dense.untyped_storage().data_ptr() for each in tensors.values()
        )
        tensors[name := str(len(tensors))] = dense.clone() if shares else dense
        return {"tensor": [name, np.argsort(order).tolist()]}
    advice = "Turn it into a plain dict" if isinstance(value, Mapping) else "Make that in `batch_transform`"
    if isinstance(value, Tensor) and kind is not Tensor:
        advice = "End the transform with plain tensors, such as MONAI's `.as_tensor()` gives"
    raise DataError(
        f"The batch holds a {kind.__name__}, and a feeder sends only plain tensors, arrays, numbers and text, in "
        f"dicts, lists and tuples. {advice}."
    )


def _value(node: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, inside),) = node.items()
    match kind:
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(_value(each, tensors) for each in inside)
        case "dict":
            return {_value(key, tensors): _value(each, tensors) for key, each in inside}
        case "texts":
            return np.array(inside, str)
        case "bytes":
            return inside.encode("latin-1")
        case "array":
            return _value(inside, tensors).numpy()
        case "scalar":
            return _value(inside, tensors).numpy()[()]
        case "tensor":
            return tensors[inside[0]].permute(inside[1])
    raise ValueError(kind)
