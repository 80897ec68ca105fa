"""One of two things that are compared, and the trace of its layers."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.data.arrays import as_tensor
from outsize.data.errors import DataError, import_extra
from outsize.runtime.frameworks import framework_of
from outsize.runtime.trees import moved
from outsize.serving import batch_trees
from outsize.serving.calling import call
from outsize.serving.exported import ExportedProgram, OnnxModel
from outsize.serving.loaded_model import LoadedModel
from outsize.training.layers import Layers
from outsize.training.seeding import seeded

_LARGEST_DUMP = 2**33


@dataclass(eq=False)
class Activation:
    """What one layer gave.

    Attributes:
        source: The place in the trace of the layer whose output it took, -1 for the input, or `None` if not known.
        channels: What may be the number of channels in the last grid before it.
    """

    name: str
    kind: str
    value: Tensor
    source: int | None = None
    layer: nn.Module | None = None
    channels: tuple[int, ...] = ()


@dataclass
class Trace:
    """One side's outputs, and the activations of its layers."""

    outputs: list[Tensor]
    layers: list[Activation] = field(default_factory=list)


class Function:
    """A side that has outputs, and no layers."""

    can_run = True

    def __init__(self, predictor: LoadedModel) -> None:
        self._predictor, self._turn = predictor, (1, 1)

    def outputs(self, inputs: Any) -> list[Tensor]:
        return batch_trees.tensors_of(moved(self._call(self._turned(inputs)), torch.device("cpu")))

    def trace(self, inputs: Any) -> Trace:
        return Trace(self.outputs(inputs))

    def find_layout(self, inputs: Any) -> bool:
        """Whether it takes the inputs only with their channels at the other end."""
        failures: list[Exception] = []
        for self._turn in [(1, 1), (1, -1), (-1, 1)] if isinstance(inputs, Tensor) and inputs.dim() > 2 else [(1, 1)]:
            try:
                self.outputs(inputs)
                return bool(failures)
            except (RuntimeError, ValueError) as error:
                failures.append(error)
        raise failures[0]

    def _turned(self, inputs: Any) -> Any:
        turned = inputs if self._turn == (1, 1) else inputs.movedim(*self._turn).contiguous()
        return self._predictor.prepared(batch_trees.map_tensors(torch.clone, turned))

    def _call(self, inputs: Any) -> Any:
        with seeded(0):
            return batch_trees.map_tensors(torch.detach, call(self._predictor.model, inputs))


class Module(Function):
    """A side that is a torch or Keras model. It runs in the mode that it is in, and is left as it was."""

    module: nn.Module

    def __init__(self, predictor: LoadedModel) -> None:
        super().__init__(predictor)
        self.module, self.is_told_to_train = predictor.model, False  # type: ignore[assignment]

    def trace(self, inputs: Any) -> Trace:
        watcher, names = Layers(self.module), {id(layer): name for name, layer in self.module.named_modules()}
        inputs, found, outer = self._turned(inputs), list[Activation](), set[int]()
        places, alive = {id(each): -1 for each in batch_trees.tensors_of(inputs)}, []

        def note(layer: Any, arguments: Any, output: Any) -> None:
            if any(type(each).__name__ == "ParametrizationList" for each in watcher.running):
                return
            outer.update(map(id, watcher.running[:-1]))
            if id(layer) not in outer and (tensors := batch_trees.tensors_of(output)) and tensors[0].dim():
                name = framework_of(layer).layer_name(layer) or names.get(id(layer)) or type(layer).__name__
                source = next((places.get(id(each)) for each in batch_trees.tensors_of(arguments)), None)
                places[id(tensors[0])] = len(found)
                alive.append(tensors[0])  # Or its id could come again.
                grids = [each for each in [*batch_trees.tensors_of(inputs), *alive] if each.dim() > 2]
                channels = (grids[-1].shape[1], grids[-1].shape[-1]) if grids else ()
                value = tensors[0].to("cpu", copy=True)
                found.append(Activation(name, type(layer).__name__, value, source, layer, channels))

        with watcher.watched(note):
            outputs = self._call(inputs)
        return Trace([each.cpu() for each in batch_trees.tensors_of(outputs)], found)

    def _call(self, inputs: Any) -> Any:
        with self._unchanged(), seeded(0):
            return batch_trees.as_tensors(call(self.module, inputs, training=self.is_told_to_train))

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        state = [*self.module.buffers()] if any(each.training for each in self.module.modules()) else []
        if not (framework := framework_of(self.module)).is_plain_torch:
            own = [*framework.state(self.module), *framework.seeds(self.module)]
            state = [each for each in own if not each.requires_grad and self.is_told_to_train]
        before = [each.clone() for each in state]
        try:
            yield
        finally:
            for tensor, values in zip(state, before, strict=True):
                tensor.copy_(values)


class Onnx(Function):
    """A side that is an ONNX model. Each node is a layer."""

    def __init__(self, predictor: LoadedModel, source: Any) -> None:
        super().__init__(predictor)
        onnx = import_extra("onnx", "onnx")
        model = onnx.load(source)
        graph, varying, self._nodes = model.graph, {each.name for each in model.graph.input}, []
        for node in graph.node:
            if varying & set(node.input) and node.op_type not in ("Shape", "Size"):
                varying.update(node.output)
                self._nodes.append(node)
        self._outputs = [each.name for each in graph.output]
        more = [node.output[0] for node in self._nodes if node.output[0] not in self._outputs]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in more)
        self._opened = OnnxModel(model.SerializeToString(), as_written=True)

    def trace(self, inputs: Any) -> Trace:
        found = self._opened(*batch_trees.tensors_of(self._turned(inputs)))
        values = found if isinstance(found, dict) else {self._outputs[0]: found}
        places, layers = dict.fromkeys(self._opened.shapes, -1), list[Activation]()
        for node in self._nodes:
            if isinstance(value := values[node.output[0]], Tensor) and value.dim():
                layers.append(Activation(node.name or node.output[0], node.op_type, value, places.get(node.input[0])))
                places[node.output[0]] = len(layers) - 1
        return Trace([values[name] for name in self._outputs], layers)


class Dump:
    """Activations in an `.npz` file, in the order of their layers. The output is `output`, or else the last."""

    can_run = False

    def __init__(self, path: Path) -> None:
        arrays = read_arrays(path)
        self.inputs = arrays.pop("input", None)
        if not arrays:
            raise DataError(f"{path} has no activations. Save each layer's with np.savez, in order.")
        output = arrays.pop("output") if "output" in arrays else arrays[next(reversed(arrays))]
        self._trace = Trace([output], [Activation(name, "", each) for name, each in arrays.items() if each.dim()])

    def outputs(self, inputs: Any) -> list[Tensor]:
        return self._trace.outputs

    def trace(self, inputs: Any) -> Trace:
        return self._trace

    def find_layout(self, inputs: Any) -> bool:
        if (rows := len(self._trace.outputs[0])) != batch_trees.row_count(inputs):
            raise ValueError(
                f"The dump is of {rows} samples, and there are {batch_trees.row_count(inputs)} inputs. Give the same."
            )
        return False


Side = Function | Dump


def side_of(predictor: LoadedModel) -> Function:
    if isinstance(model := predictor.model, OnnxModel):
        return Onnx(predictor, model.source)
    return (
        Module(predictor)
        if isinstance(model, nn.Module) and not isinstance(model, ExportedProgram)
        else Function(predictor)
    )


def read_arrays(path: Path) -> dict[str, Tensor]:
    """Of an `.npz` file, or the `input` of an `.npy` file."""
    try:
        if path.suffix == ".npy":
            found = {"input": np.load(path, allow_pickle=False)}
        else:
            with zipfile.ZipFile(path) as archive:
                if sum(each.file_size for each in archive.infolist()) > _LARGEST_DUMP:
                    raise ValueError(f"it unpacks to over {_LARGEST_DUMP // 2**30} GiB")
            with np.load(path, allow_pickle=False) as file:
                found = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read: {error!s:.150}. Save a few samples' arrays with NumPy.") from None
    return {name: tensor for name, each in found.items() if isinstance(tensor := as_tensor(each), Tensor)}
