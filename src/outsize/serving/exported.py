"""Exported models, as functions on tensors."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.serving import batch_trees
from outsize.serving.onnx_session import OnnxSession
from outsize.weights.errors import WeightsError

CARD_KEY, CARD_VERSION = "outsize.card", 2
_ONNX_TYPES = {"float": "float32", "double": "float64"}


class OnnxModel:
    """A model in ONNX Runtime.

    Attributes:
        shapes: Of each input, with `None` for a size that may vary.
    """

    def __init__(self, source: Path | bytes, device: torch.device | None = None, *, as_written: bool = False) -> None:
        self._session = OnnxSession(source, device, as_written=as_written)
        self.source, inputs = source, self._session.opened.get_inputs()
        self.shapes = {each.name: [size if isinstance(size, int) else None for size in each.shape] for each in inputs}
        self.dtypes = {each.name: _ONNX_TYPES.get(each.type[7:-1], each.type[7:-1]) for each in inputs}
        self.outputs = [each.name for each in self._session.opened.get_outputs()]

    @property
    def card(self) -> dict[str, Any]:
        return json.loads(self._session.opened.get_modelmeta().custom_metadata_map.get(CARD_KEY, "{}"))

    def example(self) -> Any:
        """`None` if a size other than the batch's may vary, and the file does not tell a usual one."""
        shapes = dict(zip(self.shapes, self.card.get("shapes") or self.shapes.values(), strict=True))
        if any(None in shape[1:] for shape in shapes.values()):
            return None
        found = {name: _zeros([1, *shape[1:]], self.dtypes[name]) for name, shape in shapes.items()}
        return found if len(found) > 1 else next(iter(found.values()))

    def __call__(self, *inputs: Any, **by_name: Tensor) -> Any:
        tensors = batch_trees.tensors_of([inputs, by_name])
        if len(tensors) != len(self.shapes):
            raise ValueError(f"The ONNX model takes {list(self.shapes)}, and got {len(tensors)} tensors.")
        given = by_name if by_name.keys() == self.shapes.keys() else dict(zip(self.shapes, tensors, strict=True))
        arrays = {name: _as_array(each) for name, each in given.items()}
        found = batch_trees.as_tensors(list(map(_from_runtime, self._session.run(arrays))))
        return found[0] if len(found) == 1 else dict(zip(self.outputs, found, strict=True))


def _zeros(shape: list[int], dtype: str) -> Any:
    return (
        batch_trees.Texts.of(np.full(shape, "text")) if dtype == "string" else torch.from_numpy(np.zeros(shape, dtype))
    )


def _as_array(input: Any) -> Any:
    return (
        np.asarray(input)
        if isinstance(input, batch_trees.Texts)
        else np.ascontiguousarray(input.detach().cpu().numpy())
    )


def _from_runtime(output: Any) -> Any:
    return output.view(batch_trees.Texts) if getattr(output, "dtype", None) == np.dtype(object) else output


class ExportedProgram(nn.Module):
    """A file of `torch.export`. It is fixed in the mode that it was exported in."""

    def __init__(self, path: Path, device: torch.device | None = None) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__()
        extra = {CARD_KEY: "{}"}
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.export.load(path, extra_files=extra)
        except Exception as error:
            raise WeightsError(f"{path} is not a sound file of torch.export: {error!s:.200}") from None
        inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        self._dtypes = [getattr(node.meta.get("val"), "dtype", None) for node in inputs]
        self.graph, self.card = move_to_device_pass(program, device or "cpu").module(), json.loads(extra[CARD_KEY])

    def example(self) -> Any:
        """`None` if the file does not tell a usual one."""
        names, shapes = self.card.get("inputs"), self.card.get("shapes")
        if not names or not shapes:
            return None
        parts = zip(names, shapes, self._dtypes, strict=True)
        found = {name: torch.zeros(1, *shape[1:], dtype=dtype) for name, shape, dtype in parts}
        return found if len(found) > 1 else found[names[0]]

    def train(self, mode: bool = True) -> "ExportedProgram":
        return self

    def forward(self, *inputs: Any, **by_name: Any) -> Any:
        if not (names := self.card.get("inputs")):
            return self.graph(*inputs, **by_name)
        given = batch_trees.named(by_name or inputs, "input")  # Our own exports take the tensors in a row.
        if by_name and given.keys() != set(names):
            raise ValueError(f"The exported model takes {names}, and got {list(given)}.")
        return self.graph(*(map(given.get, names) if by_name else given.values()))
