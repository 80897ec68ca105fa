"""The probe of a job's model and loss: one pass over a few samples, with made-up weights."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from outsize.data.samples import leaves, map_leaves, rows_of
from outsize.runtime import private
from outsize.runtime.frameworks import framework_of
from outsize.runtime.rng import Generators
from outsize.runtime.trees import moved
from outsize.training.attributes.undoing import large_arrays_locked, tensors_of, undone, writes_undone
from outsize.training.attributes.values import is_small
from outsize.training.attributes.walk import Walk, walk, weights_in
from outsize.training.layers import Layers
from outsize.training.learner import Learner
from outsize.training.losses import Outcome, outcome_of
from outsize.training.metrics import MetricTotals, named_metrics
from outsize.training.probing.calls import CallRecorder, Calls
from outsize.training.probing.sketches import noise, sketch

PARTS = TRANSFORM, MODEL, LOSS = "batch_transform", "model", "loss"
# Beyond these, in elements of the weights and of all results, there is no backward pass.
_MOST_WEIGHTS, _MOST_RESULTS = 2**24, 2**26
_LARGEST_WHOLE, _SIDE_OF_A_CROP = 2**18, 64
_PERIOD, _MOST_OUTPUTS, _MOST_SKETCHED = 8191, 16, 2**20


def is_large(model: nn.Module) -> bool:
    return sum(each.numel() for each in weights_in(model) if not nn.parameter.is_lazy(each)) > _MOST_WEIGHTS


def made_up_attributes(found: Walk, learner: Learner) -> dict[str, Tensor]:
    """By their addresses, the tensors outside the weights whose first values are not remembered."""
    trained = set(map(id, learner.parameters))
    return {
        str(address): each
        for address, each in found.data.items()
        if isinstance(each, Tensor) and not address.is_in_the_data
        if isinstance(each, nn.Parameter) or id(each) in trained or not is_small(each)
    }


def forward_pass(learner: Learner, batch: Any, *, in_own_precision: bool) -> dict[str, Any]:
    """The calls and the results of each part. Nothing that the training depends on is changed."""
    job, settings = learner.job, learner.job.loading[0]
    batch, transform = moved(batch, learner.gpu or settings.device), settings.batch_transform
    with _trial(learner, batch) as (model, weights), writes_undone() as operations, ExitStack() as end:
        layers, outputs, results = Layers(model), list[Any](), dict[str, Any]()
        has_gradients = not is_large(model)

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            if len(outputs) < _MOST_OUTPUTS and layers.is_outermost(layer):
                outputs.append(output)
                recording.note_output(output)

        def part() -> str:
            return TRANSFORM if TRANSFORM not in results else MODEL if layers.is_in_model else LOSS

        given = [*weights, *(each for each in leaves(batch) if isinstance(each, Tensor))]
        recording, drawn = CallRecorder(part, given, operations), {}
        end.callback(recording.remove_hooks)
        with recording:
            batch = transform(batch) if transform else batch
        results[TRANSFORM], drawn[TRANSFORM] = sketch(batch, most=_MOST_SKETCHED), operations.has_drawn
        with (
            torch.set_grad_enabled(has_gradients or bool(job.step)),  # A step may take gradients itself.
            learner.precision() if in_own_precision else nullcontext(),
            layers.watched(note),
            recording,
        ):
            loss = (outcome := outcome_of(job, model, batch)).required_loss()
        results |= {MODEL: sketch(outputs, most=_MOST_SKETCHED), LOSS: sketch(loss.reshape(()))}
        outputs.clear()
        found: dict[str, Any] = {
            name: {
                "calls": vars(recording.parts.get(name, Calls())),
                "result": results[name],
                "has_drawn": drawn.get(name, operations.has_drawn),
            }
            for name in PARTS
        }
        found["metrics"] = _metrics(learner, outcome, rows_of(batch))
        del outcome
        if has_gradients and operations.elements <= _MOST_RESULTS and loss.requires_grad:
            found["gradients"] = {"has_own_backward": _has_own_backward(loss)}
            loss.backward()
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights_in(model)]
            found["gradients"]["result"] = sketch(gradients, most=_MOST_SKETCHED)
    return found


def cropped(batch: Any) -> Any:
    """A corner of large images and scans, and of the masks that go with them."""
    tensors = [each for each in leaves(batch) if isinstance(each, Tensor)]
    grid = max(tensors, key=Tensor.numel, default=torch.zeros(()))
    if grid.dim() < 4 or grid[0].numel() <= _LARGEST_WHOLE:
        return batch
    sides = {side for side in grid.shape[1:] if side > _SIDE_OF_A_CROP}
    others = [each for each in tensors if each.dim() < 3 and not each.is_floating_point() and each.numel()]
    if any(
        each.max() >= _SIDE_OF_A_CROP for each in others
    ):  # They may be places, and a GPU does not survive a bad one.
        return batch

    def crop(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.dim() < 3:
            return leaf
        return leaf[:, *(slice(_SIDE_OF_A_CROP if side in sides else None) for side in leaf.shape[1:])].contiguous()

    return map_leaves(crop, batch)


def made_up(batch: Any, *, keeps_integers: bool) -> Any:
    """With the same shapes, and values from 0 to 1 that are the same every time."""

    def replace(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or (keeps_integers and not leaf.is_floating_point()):
            return leaf
        return _filled(leaf, lambda row: (row + 1) / 2, "batch")

    return map_leaves(replace, batch)


@contextmanager
def _trial(learner: Learner, batch: Any) -> Iterator[tuple[nn.Module, list[Tensor]]]:
    """Gives the model and the tensors that have made-up values, so that it does not matter how it was initialised."""
    job, model = learner.job, learner.model
    transform = job.loading[0].batch_transform
    with learner.random_numbers_apart("probe"), Generators.of_data(transform).seeded("probe"):
        if any(map(nn.parameter.is_lazy, weights_in(model))):
            model = _materialized(learner, batch)
        found = walk(job, model)
        with undone(found), large_arrays_locked(found):
            own, usable = weights_in(model), set(map(id, tensors_of(found)))
            others = made_up_attributes(found, learner).values()
            weights = [each for each in {id(each): each for each in (*own, *others)}.values() if id(each) in usable]
            for at, weight in enumerate(weights):
                weight.data = _made_up_weight(weight, at, framework_of(model).channels_last)
            for at, seed in enumerate(learner.framework_seeds()):
                seed.detach().fill_(at + 1)
            learner.generators.seed("probe")
            yield model, weights


def _materialized(learner: Learner, batch: Any) -> nn.Module:
    """A copy whose lazy layers have weights. The model's own get theirs in step 1, from its random numbers."""
    shared = {id(each): each for each in weights_in(learner.model) if not nn.parameter.is_lazy(each)}
    model, transform = copy.deepcopy(learner.model, shared), learner.job.loading[0].batch_transform
    lazy = [each for each in model.modules() if isinstance(each, nn.modules.lazy.LazyModuleMixin)]
    found = walk(learner.job, model)
    kept = {way: each for way, each in found.holders.items() if not any(each.thing is layer for layer in lazy)}
    with undone(dataclasses.replace(found, holders=kept)), writes_undone(), torch.no_grad():
        batch = copy.deepcopy(batch)
        outcome_of(learner.job, model, transform(batch) if transform else batch)
    return model


def _made_up_weight(weight: Tensor, number: int, has_outputs_last: bool) -> Tensor:
    """Matrices keep the size of their input. Vectors are positive, since they may be variances."""
    if weight.dim() < 2 or not weight.numel():
        return _filled(weight, lambda row: 0.5 + 0.4 * row, number)
    inputs = weight.numel() // weight.shape[-1 if has_outputs_last else 0]
    return _filled(weight, lambda row: row * math.sqrt(6 / inputs), number)


def _filled(like: Tensor, scaled: Callable[[Any], Any], key: object) -> Tensor:
    if not like.is_floating_point() or not private.is_ordinary(like):
        # Indices are 0, masks are open, and a count of steps is not at 0, where a warm-up would hide all else.
        return torch.full_like(like, like.dtype == torch.bool or like.numel() == 1, requires_grad=False)
    row = torch.tensor(scaled(noise(min(like.numel(), _PERIOD), key)), device="cpu").to(like.dtype).to(like.device)
    flat, whole = torch.empty(like.numel(), dtype=like.dtype, device=like.device), like.numel() // _PERIOD * _PERIOD
    if whole:
        flat[:whole].view(-1, _PERIOD).copy_(row)
    flat[whole:].copy_(row[: like.numel() - whole])
    return flat.view(like.shape) if like.is_contiguous() else torch.empty_like(like).copy_(flat.view(like.shape))


def _metrics(learner: Learner, outcome: Outcome, samples: int) -> dict[str, float]:
    """Those of the job's that can be taken of this outcome."""
    job, found = learner.job, dict[str, float]()
    for name, metric in named_metrics(job.metrics).items():
        with suppress(Exception), torch.no_grad():
            tally = MetricTotals({name: metric}, learner.model, learner.gpu, job.loss, job.loading[0].samples.padding)
            tally.add(outcome, samples)
            found |= {key: each for key, each in tally.result().items() if key.partition(".")[0] == name}
    return {name: each for name, each in found.items() if math.isfinite(each)}


def _has_own_backward(loss: Tensor) -> bool:
    """Whether the graph has a custom autograd function, whose backward pass is not among the calls."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if isinstance(node := waiting.pop(), BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
