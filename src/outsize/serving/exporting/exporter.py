"""Exporting and checking, in a process of its own, since the exporters leave torch's global state changed."""

import importlib
import json
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.memory.budget import Budget, BudgetOptions
from outsize.memory.errors import BudgetError
from outsize.runtime.frameworks import hidden_layers
from outsize.runtime.notebooks import ShownAsPrinted
from outsize.serving import batch_trees
from outsize.serving.calling import call
from outsize.serving.closeness import relative_gap, usual_tolerance
from outsize.serving.errors import ExportError
from outsize.serving.exported import CARD_KEY, ExportedProgram, OnnxModel
from outsize.serving.exporting import fitting, shapes

ONNX_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
_LARGEST_PROTOBUF = 1900 * 2**20


@dataclass(frozen=True)
class Export(ShownAsPrinted):
    """The result of `export`.

    Attributes:
        path: The file that was written.
        dynamic: The dimensions of the input that may have any size.
        checked: The shapes of the input at which it was compared with its source.
        difference: The largest found, as a share of the largest output.
        left_out: Why the job's transform is not part of it, if it is not.
    """

    path: Path
    dynamic: list[int]
    checked: list[list[int]]
    difference: float
    left_out: str | None = None

    def __str__(self) -> str:
        rows = {
            "exported": self.path,
            "dynamic": f"the dimensions {self.dynamic}" if self.dynamic else "nothing",
            "checked at": ", ".join(map(str, self.checked)),
            "difference": f"{self.difference:.1e} of the largest output, at most",
        }
        rows |= {"left out": f"the job's transform: {self.left_out}"} if self.left_out else {}
        return "\n".join(f"{name:<12} {value}" for name, value in rows.items())


class _Flat(nn.Module):
    """Tensors in and tensors out, whatever the model takes and gives."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model, self._outline = model, batch_trees.map_tensors(lambda _: 0, example)

    def forward(self, *tensors: Tensor) -> Any:
        found = batch_trees.tensors_of(call(self.model, batch_trees.rebuilt(self._outline, tensors)))
        return found[0] if len(found) == 1 else tuple(found)


@dataclass
class Exporter:
    """The task of the exporter's process.

    Calling it writes into `path`'s folder, which is a temporary one.
    """

    model: nn.Module
    example: Any
    path: Path
    dynamic: list[int] | None
    tolerance: float | None
    card: dict[str, Any]
    budget_options: BudgetOptions

    @cached_property
    def _scope(self) -> Budget:
        """Around all that runs the model. The exporters themselves trace it, which a budget would get into."""
        for library in ONNX_LIBRARIES if self._is_onnx else ():
            importlib.import_module(library)  # So that the room that is left is known.
        return self.budget_options.budget()

    @property
    def _is_onnx(self) -> bool:
        return self.path.suffix == ".onnx"

    def __call__(self) -> Export:
        logging.disable(logging.CRITICAL)
        self.model.eval()
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            with self._scope:
                dims = self._settle_the_example()
                truths, failures = list(self._truths(dims)), []
            for write in self._ways():
                try:
                    self._quietly(write, dims)
                    return self._checked(dims, truths)
                except ExportError as failure:
                    failures.append(failure)
        raise failures[-1]

    def _settle_the_example(self) -> list[int]:
        """Gives the dimensions that may vary."""
        call(self.model, self.example)  # A mistake in the example is the model's own error.
        dims = self.dynamic
        if batch_trees.row_count(self.example) == 1 and (dims is None or 0 in dims):
            self.example = shapes.resized(self.example, {0: 2})  # The exporters take a size of 1 as fixed.
        if dims is None:
            dims = [0, *shapes.free_dims(lambda inputs: call(self.model, inputs), self.example, self.model)]
        self.example = fitting.shrunk(self.model, self.example, dims, self._scope)
        if self._is_onnx:
            fitting.require_room_for_the_runtime(self.model, self.example, self._scope)
        return dims

    def _ways(self) -> list[Callable[[list[int]], None]]:
        if not self._is_onnx:
            return [self._write_program]
        # The older exporter keeps the length of a recurrent layer free, and takes what the newer cannot trace.
        is_older_first = hidden_layers(self.model) or any(isinstance(each, nn.RNNBase) for each in self.model.modules())
        ways: list[Callable[[list[int]], None]] = [self._write_onnx, self._write_traced_onnx]
        return ways[::-1] if is_older_first else ways

    def _truths(self, dims: list[int]) -> Iterator[tuple[Any, list[Tensor]]]:
        """At each of the other shapes that the source takes, and that there is room for."""
        shape, inner = batch_trees.tensors_of(self.example)[0].shape, [dim for dim in dims if dim]
        changes = [{0: 1}, {0: shape[0] + 1}] * (0 in dims) + [{dim: 2 * shape[dim] for dim in inner}]
        changes += [{dim: max(2, shape[dim] // 2) for dim in inner}, *({dim: shape[dim] + 1} for dim in inner)]
        yield self.example, batch_trees.tensors_of(call(self.model, self.example))
        for sizes in {str(each): each for each in [{}, *changes]}.values():
            inputs = shapes.varied(shapes.resized(self.example, sizes))
            try:
                outputs = batch_trees.tensors_of(call(self.model, inputs))
                if self._is_onnx:
                    fitting.require_room_for_the_runtime(self.model, inputs, self._scope)
            except Exception:
                continue
            yield inputs, outputs

    def _checked(self, dims: list[int], truths: list[tuple[Any, list[Tensor]]]) -> Export:
        worst, checked = 0.0, list[list[int]]()
        try:
            copy: Any = OnnxModel(self.path) if self._is_onnx else ExportedProgram(self.path)
        except ValueError as error:
            raise ExportError(f"The export does not load: {error}") from None
        for inputs, truth in truths:
            shape = list(batch_trees.tensors_of(inputs)[0].shape)
            is_example = shape == list(batch_trees.tensors_of(self.example)[0].shape)
            try:
                with self._scope:
                    found = batch_trees.tensors_of(copy(*batch_trees.tensors_of(inputs)))
            except BudgetError:
                raise
            except Exception as error:
                raise _mismatch(f"fails ({_gist(error)})", shape, is_example=is_example) from None
            if [each.shape for each in found] != [each.shape for each in truth]:
                raise _mismatch("gives an output of another shape", shape, is_example=is_example)
            worst = max([worst, *map(relative_gap, truth, found)])
            if worst > (usual_tolerance(truth) if self.tolerance is None else self.tolerance):
                raise _mismatch(f"is off by {worst:.2g} of the largest output", shape, is_example=is_example)
            checked += [shape] * (shape not in checked)
        return Export(self.path, dims, checked, worst)

    def _quietly(self, write: Callable[[list[int]], None], dims: list[int]) -> None:
        shutil.rmtree(self.path.parent)
        self.path.parent.mkdir()
        try:
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                write(dims)
        except Exception as error:
            raise ExportError(f"torch cannot export this model: {_gist(error)}") from error

    def _arguments(self, dims: list[int]) -> tuple[nn.Module, tuple[Tensor, ...], list[list[int]]]:
        tensors = tuple(batch_trees.tensors_of(self.example))
        free = [shapes.dims_shared_with(tensors[0], each, dims) for each in tensors]
        return _Flat(self.model, self.example).eval(), tensors, free

    def _program(self, dims: list[int]) -> torch.export.ExportedProgram:
        flat, tensors, free = self._arguments(dims)
        sizes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in free)
        return torch.export.export(flat, tensors, dynamic_shapes=(sizes,))

    def _names(self) -> dict[str, Any]:
        with self._scope:
            inputs, outputs = (
                batch_trees.named(self.example, "input"),
                batch_trees.named(call(self.model, self.example), "output"),
            )
        return {"input_names": list(inputs), "output_names": [name + "_out" * (name in inputs) for name in outputs]}

    def _write_program(self, dims: list[int]) -> None:
        torch.export.save(self._program(dims), self.path, extra_files={CARD_KEY: json.dumps(self.card)})

    def _write_onnx(self, dims: list[int]) -> None:
        program = torch.onnx.export(self._program(dims), verbose=False, **self._names())
        assert program
        program.model.metadata_props[CARD_KEY] = json.dumps(self.card)
        program.save(self.path, external_data=sum(each.nbytes for each in self.model.parameters()) > _LARGEST_PROTOBUF)

    def _write_traced_onnx(self, dims: list[int]) -> None:
        import onnx

        (flat, tensors, free), names = self._arguments(dims), self._names()
        axes = {name: {dim: f"size_{dim}" for dim in own} for name, own in zip(names["input_names"], free, strict=True)}
        axes |= {name: {0: "size_0"} for name in names["output_names"] if 0 in dims}
        torch.onnx.export(flat, tensors, self.path, dynamo=False, dynamic_axes=axes, **names)
        onnx.helper.set_model_props(
            model := onnx.load(self.path, load_external_data=False), {CARD_KEY: json.dumps(self.card)}
        )
        onnx.save(model, self.path)


def _mismatch(what: str, shape: list[int], *, is_example: bool) -> ExportError:
    advice = (
        "The model may draw random numbers, keep a state or branch on a value. For rounding, raise `tolerance`."
        if is_example
        else "A size, or a branch on one, was baked in. Fix that, or name the sizes that may vary, as in dynamic=[0]."
    )
    return ExportError(f"For an input of {shape}, the export {what}.", f"No file was written. {advice}")


def _gist(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{' '.join(str(error).split()):.300}"
