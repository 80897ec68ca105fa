"""A model with its job's transforms before it, as one module that torch can trace."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.samples import input_of, target_of, with_input, with_target
from outsize.runtime.rng import Generators
from outsize.serving import batch_trees
from outsize.serving.calling import call
from outsize.serving.closeness import relative_gap, usual_tolerance
from outsize.serving.errors import ExportError
from outsize.serving.exporting import shapes
from outsize.serving.loaded_model import LoadedModel, module_of, padded


class _WithTransforms(nn.Module):
    """A model with its job's transforms before it.

    The transform takes one sample, so it is mapped over the batch. The target is a stand-in.
    """

    def __init__(self, predictor: LoadedModel) -> None:
        super().__init__()
        preprocessing = predictor.preprocessing
        assert preprocessing
        self.model, settings, template = predictor.model, preprocessing.settings, preprocessing.template
        self.transform, self.batch_transform = settings.transform, settings.batch_transform
        if isinstance(template, Mapping) and "input" in template:  # Its other fields are not those of a new input.
            template = {key: template[key] for key in ("input", "target") if key in template}
        self._template, self._multiple = with_input(template, torch.zeros(())), predictor.card.opening.get("pad")
        self._has_channels_last, self._is_single = predictor.has_channels_last, predictor.is_single

    def forward(self, inputs: Tensor) -> Any:
        if self.transform is not None:
            with Generators.of_data(self.transform).seeded(getattr(self.transform, "fixed_seed", "")):
                inputs = torch.vmap(self._transformed, randomness="same")(inputs)
        if self.batch_transform is not None:
            fixed = getattr(self.batch_transform, "fixed", self.batch_transform)
            with Generators.of_data(fixed).seeded(getattr(fixed, "fixed_seed", "")):
                inputs = input_of(fixed(self._sample(inputs, [inputs.shape[0]])))
        inputs = inputs.float() if self._is_single and inputs.dtype == torch.float64 else inputs
        if not self._multiple:
            return call(self.model, inputs)
        spatial = slice(1, -1) if self._has_channels_last else slice(2, None)
        own = (slice(None),) * spatial.start + tuple(map(slice, inputs.shape[spatial]))
        outputs = call(self.model, padded(inputs, self._multiple, has_channels_last=self._has_channels_last))
        return batch_trees.map_tensors(lambda each: each[own] if each.dim() == inputs.dim() else each, outputs)

    def _transformed(self, input: Tensor) -> Tensor:
        assert self.transform is not None
        return input_of(self.transform(self._sample(input, [])))

    def _sample(self, input: Tensor, rows: list[int]) -> Any:
        sample = with_input(self._template, input.clone())
        if isinstance(target := target_of(sample), Tensor) or (rows and isinstance(target, int | float)):
            target = torch.as_tensor(target)
            return with_target(sample, target.expand([*rows, *target.shape]).clone())
        return sample


def with_preparation(predictor: LoadedModel, example: Any) -> tuple[nn.Module, Any]:
    """A module that gives what the predictor does, and an example for it. Call it inside `evaluating`.

    Raises:
        ExportError: With the reason why there is none.
    """
    preprocessing = predictor.preprocessing
    assert preprocessing
    module, own = module_of(predictor, "Exporting"), preprocessing.example()
    example = own if example is None else batch_trees.as_tensors(example)
    if preprocessing.settings.collate_fn is not None:
        raise ExportError("it has a `collate_fn`")
    if not preprocessing.is_idle and not (isinstance(example, Tensor) and example.dim() == getattr(own, "ndim", 0)):
        raise ExportError("the example is not one tensor like the job's inputs")
    try:
        inputs = batch_trees.map_tensors(torch.Tensor.cpu, shapes.varied(shapes.resized(example, {0: 3})))
        truth = batch_trees.tensors_of(predictor.forward(batch_trees.map_tensors(torch.clone, inputs)))
        if preprocessing.is_idle:
            return module, example
        whole = _WithTransforms(predictor).eval()
        found = batch_trees.tensors_of(whole(inputs.to(predictor.device)))
    except MemoryError:
        raise
    except Exception as error:
        raise ExportError(f"torch cannot trace it ({' '.join(str(error).split()):.120})") from error
    if preprocessing.locator and preprocessing.locator.has_moved:
        raise ExportError("it moves the input's points, and the outputs have to be moved back")
    is_alike = [each.shape for each in found] == [each.shape for each in truth]
    if not is_alike or max(map(relative_gap, truth, (each.cpu() for each in found))) > usual_tolerance(truth):
        raise ExportError("traced, it gives other values")
    return whole, example
