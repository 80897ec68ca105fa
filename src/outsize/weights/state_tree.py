"""The state of an optimizer, a scheduler or a generator as JSON, with its tensors set apart. Nothing is pickled."""

import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.weights.safetensors_file import StoredTensor, is_storable

_COLLECTIONS = {"tuple": tuple, "set": set, "deque": deque}


class EncodedTree(NamedTuple):
    """What an `Encoder` passes on as it is."""

    tree: Any
    tensors: Mapping[str, Tensor | StoredTensor]


def merged(trees: list[Any]) -> Any:
    """Encoded trees of one shape, each with gaps. Where several have a value, the first one's holds."""
    first, *others = [tree for tree in trees if tree is not None] or [None]
    if isinstance(first, list):
        return [merged(list(items)) for items in zip(first, *others, strict=True)]
    if not isinstance(first, dict) or first["kind"] != "dict":
        return first
    by_key = defaultdict(list)
    for key, value in (item for tree in (first, *others) for item in tree["items"]):
        by_key[json.dumps(key)].append(value)
    return {"kind": "dict", "items": [[json.loads(key), merged(values)] for key, values in by_key.items()]}


class Encoder:
    """Turns values into plain trees, and collects their tensors.

    Attributes:
        tensors: By their paths in the tree.
        left_out: The paths of objects that have no plain form. Functions are code, and are not listed.
    """

    def __init__(self, order_of: Callable[[Tensor], Iterable[int]] = Tensor.dim_order) -> None:
        self._order_of = order_of
        self.tensors: dict[str, Any] = {}
        self.left_out: list[str] = []

    def encode(self, value: Any, path: str = "") -> Any:
        if isinstance(value, EncodedTree):
            self.tensors |= value.tensors
            return value.tree
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"kind": "scalar", "dtype": value.dtype.name, "value": self.encode(value.item())}
        if isinstance(value, float) and not math.isfinite(value):
            return {"kind": "float", "value": repr(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"kind": "array", "name": self._keep(torch.from_numpy(np.require(value, None, ["C", "W"])), path)}
        if isinstance(value, Tensor) and value.is_sparse:  # SGD's momentum for a sparse embedding.
            parts = [value.coalesce().indices(), value.coalesce().values(), list(value.shape)]
            return {"kind": "sparse", "items": self.encode(parts, path)}
        if is_storable(value):
            # A kernel may round differently for other strides.
            return {"kind": "tensor", "name": self._keep(value, path), "order": list(self._order_of(value))}
        if isinstance(value, Mapping):
            items = [[self.encode(key), self.encode(each, f"{path}/{key}")] for key, each in value.items()]
            return {"kind": "counter" if isinstance(value, Counter) else "dict", "items": items}
        if isinstance(value, list | tuple | set | deque):
            items = [self.encode(each, f"{path}/{at}") for at, each in enumerate(value)]
            kind = next((name for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)
            return {"kind": kind, "items": items, "most": getattr(value, "maxlen", None)} if kind else items
        if not callable(value) and not isinstance(value, torch.dtype | torch.device):
            self.left_out.append(path[1:])
        return {"kind": "left out"}

    def _keep(self, tensor: Tensor, path: str) -> str:
        name = path[1:] + f"#{len(self.tensors)}" * (path[1:] in self.tensors)
        self.tensors[name] = tensor
        return name


def decode(node: Any, tensors: Mapping[str, StoredTensor | Tensor], fresh: Any = None) -> Any:
    """With its tensors on the CPU. What was left out, or is not in `tensors`, is taken from its place in `fresh`."""

    def inner(node: Any, key: Any) -> Any:
        is_there = (
            key in fresh if isinstance(fresh, Mapping) else isinstance(fresh, list | tuple) and key in range(len(fresh))
        )
        return decode(node, tensors, fresh[key] if is_there else None)

    if isinstance(node, list):
        return [inner(each, at) for at, each in enumerate(node)]
    if not isinstance(node, dict):
        return node
    match node["kind"]:
        case "float":
            return float(node["value"])
        case "scalar":
            return np.dtype(node["dtype"]).type(decode(node["value"], tensors))
        case "array" if node["name"] in tensors:
            return _read(tensors[node["name"]]).numpy()
        case "tensor" if node["name"] in tensors:
            dense = _read(tensors[node["name"]]).permute(node["order"]).contiguous()
            return dense.permute(np.argsort(node["order"]).tolist())
        case "sparse" if node["items"][0]["name"] in tensors:
            return torch.sparse_coo_tensor(*decode(node["items"], tensors), check_invariants=True)
        case "dict" | "counter":
            items = {(key := decode(name, tensors)): inner(each, key) for name, each in node["items"]}
            if isinstance(fresh, defaultdict):
                return defaultdict(fresh.default_factory, items)
            return Counter(items) if node["kind"] == "counter" else items
        case "deque":
            return deque(decode(node["items"], tensors), node["most"])
        case "tuple" | "set":
            return _COLLECTIONS[node["kind"]](decode(node["items"], tensors, fresh))
    return fresh


def _read(tensor: StoredTensor | Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, StoredTensor) else tensor
