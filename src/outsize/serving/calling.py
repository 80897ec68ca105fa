"""Calling a model on a batch of inputs, without the targets that came along with them."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from outsize.runtime.frameworks import framework_of
from outsize.serving import batch_trees
from outsize.serving.exported import OnnxModel

# Given one of these, a model of Hugging Face also returns its loss.
_TARGETS = frozenset("label labels target start_positions end_positions next_sentence_label mc_labels".split())


def call(model: Any, inputs: Any, training: bool | None = None) -> Any:
    """A job gives its model one argument. A model that takes several gets the parts of a tuple or a dict."""
    framework = framework_of(model)
    if isinstance(inputs, Tensor):
        return framework.call(model, inputs, training)
    if not isinstance(model, OnnxModel):
        inputs = batch_trees.with_lists(inputs)
    if not framework.is_plain_torch:
        return framework.call(model, inputs, training)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    if [each.kind for each in parameters.values()] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]:
        return _without_loss(model(inputs))
    if isinstance(inputs, Mapping):
        return _without_loss(model(**_without_targets(model, inputs, parameters)))
    return model(*inputs) if isinstance(inputs, list | tuple) and batch_trees.tensors_of(inputs) else model(inputs)


def _without_targets(model: Any, inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Another model's `labels` may be what it is conditioned on, and stay if it names them."""
    is_of_transformers = hasattr(getattr(model, "config", None), "model_type")
    named = () if is_of_transformers else model.shapes if isinstance(model, OnnxModel) else parameters
    kept = {name: each for name, each in inputs.items() if name not in _TARGETS or name in named}
    if (
        is_of_transformers
        and model.config.is_encoder_decoder
        and "labels" in inputs
        and "decoder_input_ids" not in kept
    ):
        return dict(inputs)  # It makes the decoder's input of them.
    return kept


def _without_loss(outputs: Any) -> Any:
    """And without a cache of keys and values. Neither has a row for each sample."""
    if not isinstance(outputs, Mapping) or len(outputs) == 1:
        return outputs
    return {
        name: each
        for name, each in outputs.items()
        if name != "past_key_values" and not ("loss" in str(name) and isinstance(each, Tensor) and not each.dim())
    }
