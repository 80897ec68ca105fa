"""A batch as safetensors. One of the tensors is the JSON of the tree that holds the others. Nothing is pickled."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.arrays import is_numeric
from outsize.data.errors import DataError, import_extra
from outsize.data.loading.recipe import Made

_TREE, _DEEPEST = "tree", 32


def library() -> Any:
    return import_extra("safetensors.torch", "feed")


def encode(made: Made) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = {"samples": made.samples, "skipped": made.skipped, "is_stand_in": made.is_stand_in}
    text = json.dumps(tree | {"content": _node(made.content, tensors, 0)}).encode()
    return library().save(tensors | {_TREE: torch.frombuffer(bytearray(text), dtype=torch.uint8)})


def decode(body: bytes) -> Made:
    """Raises `ValueError` for anything that `encode` has not made."""
    try:
        tensors = library().load(body)
        tree = json.loads(tensors[_TREE].numpy().tobytes())
        content, skipped = _value(tree["content"], tensors), list(map(str, tree["skipped"]))
        return Made(int(tree["samples"]), content[:1], skipped=skipped, is_stand_in=bool(tree["is_stand_in"]))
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
