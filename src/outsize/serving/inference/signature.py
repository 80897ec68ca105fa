"""What a served model takes and gives, found by running it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from outsize.serving import batch_trees
from outsize.serving.exporting import shapes
from outsize.serving.inference.protocol import DATATYPES, Arrays, Spec
from outsize.serving.loaded_model import LoadedModel
from outsize.serving.predicting.grids import as_array
from outsize.serving.predicting.sizing import Sizer

_LARGEST_PROBE = 2**20


@dataclass(frozen=True)
class Signature:
    """A served model's inputs and outputs."""

    example: Any
    inputs: list[Spec]
    outputs: list[Spec]
    ranks: list[int]

    @staticmethod
    def of(predictor: LoadedModel, example: Any, sizer: Sizer) -> "Signature":
        first = batch_trees.tensors_of(example := batch_trees.rows(example, slice(1)))[0]
        probe = batch_trees.rows(example, [0] * sizer.size_for(example))
        outputs = batch_trees.named(
            batch_trees.with_rows(sizer.run(predictor.forward, probe), batch_trees.row_count(probe), [])[0], "output"
        )
        is_text = isinstance(first, batch_trees.Texts)
        if is_text:
            free = []
        elif first.nbytes <= _LARGEST_PROBE:
            free = shapes.free_dims(predictor.forward, probe, predictor.model)
        else:  # Trying would take long. A size that the model refuses is a 400 all the same.
            free = list(range(1, first.dim() - 1) if predictor.has_channels_last else range(2, first.dim()))
        larger = outputs
        if is_text or (free and first.nbytes <= _LARGEST_PROBE):
            sizes = {dim: 2 * first.shape[dim] for dim in free}
            doubled = batch_trees.map_tensors(_twice, probe) if is_text else shapes.resized(probe, sizes)
            larger = batch_trees.named(
                batch_trees.with_rows(predictor.forward(doubled), batch_trees.row_count(probe), [])[0], "output"
            )
        inputs = batch_trees.named(example, "input")

        def free_in(name: str, output: Tensor) -> list[int]:
            is_unknown = larger is outputs and output.dim() == first.dim()
            return (
                free
                if is_unknown
                else [dim for dim, size in enumerate(output.shape) if size != larger[name].shape[dim]]
            )

        return Signature(
            example,
            [spec_of(name, each, shapes.dims_shared_with(first, each, free)) for name, each in inputs.items()],
            [spec_of(name, each, free_in(name, each)) for name, each in outputs.items()],
            [each.dim() for each in outputs.values()],
        )

    def inputs_from(self, arrays: Arrays) -> Any:
        pairs = zip(self.inputs, batch_trees.tensors_of(self.example), strict=True)
        return batch_trees.as_tensors(
            batch_trees.rebuilt(self.example, [_like(own, arrays[spec.name]) for spec, own in pairs])
        )


def _like(own: Any, array: Any) -> Any:
    """A text comes as a string in JSON, and as bytes otherwise."""
    if not isinstance(own, batch_trees.Texts):
        return array
    kind = type(own.flat[0])
    texts = [
        each if isinstance(each, kind) else each.encode() if kind is bytes else each.decode() for each in array.flat
    ]
    return batch_trees.Texts.of(texts).reshape(array.shape)


def _twice(input: Any) -> Any:
    is_string = isinstance(input, batch_trees.Texts) and isinstance(input.flat[0], str)
    return input + " " + input if is_string else input


def spec_of(name: str, tensor: Tensor, free: list[int]) -> Spec:
    shape = [-1 if dim in (0, *free) else size for dim, size in enumerate(tensor.shape)]
    return Spec(name, DATATYPES[as_array(tensor[:0]).dtype], shape)
