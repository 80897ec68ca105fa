"""From a batch to its loss, in whichever form a job gives that."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor, nn

from outsize.data.loading.settings import Settings
from outsize.data.padding import Padding
from outsize.nn.extents import as_one_sample, mean_over, without_padding
from outsize.nn.label_count import LabelCount
from outsize.runtime import private
from outsize.runtime.frameworks import framework_of, framework_of_function
from outsize.training import library_losses

_NOT_LOSSES = ("count", "output", "target")


class Objective(Protocol):
    """The part of a `Job` that gives its loss."""

    @property
    def loss(self) -> Any: ...

    @property
    def step(self) -> Any: ...

    @property
    def gradient_accumulation_steps(self) -> int: ...

    @property
    def loading(self) -> tuple[Settings, Settings | None]: ...


@dataclass
class Outcome:
    """The result of one forward pass: the loss, and what the metrics need.

    Attributes:
        loss: A mean. `None` if a `step` gave only what the metrics need.
        count: What it is a mean over, if the job tells.
        labels: For accumulating and validating, the labels that a cross-entropy is a mean over, or the unpadded points.
        parts: Of a dict of losses.
        padding: Set if the output and the target are padded.
    """

    loss: Tensor | None
    count: Any = None
    parts: dict[str, Tensor] = field(default_factory=dict)
    input: Any = None
    output: Any = None
    target: Any = None
    weight: Any = None
    padding: Padding | None = None
    labels: Any = None

    @property
    def terms(self) -> float | None:
        """What its batch counts for among others, unless that is its samples."""
        count = self.labels if self.count is None else self.count
        return None if count is None else float(count)

    def required_loss(self) -> Tensor:
        if self.loss is None:
            raise TypeError("In training, the dict that `step` returns needs a loss: a tensor with one number in it.")
        return self.loss

    def detached_parts(self) -> dict[str, Tensor]:
        return {name: part.detach() for name, part in self.parts.items()}


def outcome_of(job: Objective, model: nn.Module, batch: Any, join: Callable[[Any], Any] = lambda own: own) -> Outcome:
    """`join` gets the arguments of the loss as a list, and gives those to take it on."""
    if job.gradient_accumulation_steps == 1:
        return _outcome_of(job, model, batch, join)
    with LabelCount() as labels:
        outcome = _outcome_of(job, model, batch, join)
    if outcome.padding:
        return outcome
    if labels.total is None and not job.step:
        return replace(outcome, labels=_labels_counted(job, model, outcome.output, outcome.target))
    return replace(outcome, labels=labels.total)


def _labels_counted(job: Objective, model: nn.Module, output: Any, target: Any) -> Tensor | None:
    loss = job.loss or getattr(framework_of(model).compiled(model), "loss", None)
    framework = framework_of_function(job.loss) if job.loss else framework_of(model)
    return framework.labels_counted(loss, output, target)


def _outcome_of(job: Objective, model: nn.Module, batch: Any, join: Callable[[Any], Any]) -> Outcome:
    if job.step:
        return _counted(
            lambda: job.step(model, batch), counts=not model.training and library_losses.is_pretrained(model)
        )
    if job.loss is None and library_losses.is_pretrained(model):
        return Outcome(*library_losses.own_loss(model, batch))
    input, target, *weight = parts_of(batch)
    output = (framework := framework_of(model)).call(model, input)
    seen, output, target, *weight = join(
        [input if framework.loss_reads_input(model) and not job.loss else None, output, target, *weight]
    )
    loss, padding = _loss_function(job, model, input if seen is None else seen), _padding(job, output, target)
    loss = library_losses.adapted(loss, has_heads=(heads := library_losses.has_stacked_heads(model, input, output)))
    if padding:
        samples = without_padding(output, target, *weight, channels_last=padding.channels_last, heads=heads)
        if is_pooled := library_losses.pools_the_batch(job.loss):
            samples = as_one_sample(samples, output.dim() - 2 - heads)
        mean, count = mean_over(functools.partial(_total, job, model, loss), samples, output)
        outcome = Outcome(mean, labels=None if is_pooled else count)
    else:
        outcome = _counted(lambda: loss(output, target, *weight), counts=not model.training)
        if not model.training and outcome.labels is None:
            outcome.labels = _labels_counted(job, model, output, target)
    if job.loss and (penalties := framework.penalties(model)):
        outcome.loss = outcome.required_loss() + sum(each.sum() for each in penalties)
    outcome.input, outcome.output, outcome.target, outcome.padding = input, output, target, padding
    outcome.weight = weight[0] if weight else None
    return outcome


def _counted(take_loss: Callable[[], Any], *, counts: bool) -> Outcome:
    """A validation's cross-entropy is a mean over all its labels, however they fall into batches."""
    labels = LabelCount()
    with labels if counts else nullcontext():
        outcome = _understood(take_loss())
    outcome.labels = labels.of(outcome.loss)
    return outcome


def parts_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping) and {"input", "target"} <= batch.keys():
        return [batch[key] for key in ("input", "target", "weight") if key in batch]
    if isinstance(batch, list | tuple) and len(batch) in (2, 3):
        return list(batch)
    got = f"a dict with the keys {list(batch)}" if isinstance(batch, Mapping) else kind_of(batch)
    raise TypeError(
        f"A sample has to be (input, target), (input, target, weight) or a dict with those keys, but a batch is {got}. "
        "For any other form, give the job `step(model, batch)` in place of `loss`."
    )


def kind_of(value: object) -> str:
    return "None" if value is None else f"an object of type {type(value).__name__}"


def _loss_function(job: Objective, model: Any, input: Any) -> Callable[..., Any]:
    if job.loss is not None:
        return framework_of_function(job.loss).as_loss(job.loss)
    if not (framework := framework_of(model)).compiled(model):
        raise TypeError(
            "Give the job either `loss(output, target)` or `step(model, batch)`, or compile its Keras model."
        )
    return framework.own_loss(model, input)


def _padding(job: Objective, output: Any, target: Any) -> Padding | None:
    paddings = [each.samples.padding for each in job.loading if each]
    are_grids = any(paddings) and all(isinstance(each, Tensor) and each.dim() > 2 for each in (output, target))
    return next(filter(None, paddings)) if are_grids and not private.is_fake(output) else None


def _total(job: Objective, model: nn.Module, loss: Callable[..., Any], *arguments: Any) -> Any:
    outcome = _understood(loss(*arguments))
    count = _labels_counted(job, model, *arguments[:2]) if outcome.count is None else outcome.count
    return outcome.required_loss() if count is None else (outcome.required_loss(), count)


def _understood(result: Any) -> Outcome:
    if isinstance(result, tuple) and result:
        outcome = _understood(result[0])
        outcome.count = result[1] if len(result) > 1 else None
        return outcome
    if not isinstance(result, Mapping):
        return Outcome(_one_number(result))
    parts = _losses_in(result)
    if (total := parts.pop("loss", None)) is None and result.get("loss") is not None:
        _one_number(result["loss"])
    if total is None and parts:
        total = functools.reduce(Tensor.add, parts.values())
    return Outcome(total, result.get("count"), parts, output=result.get("output"), target=result.get("target"))


def _losses_in(result: Mapping[str, Any]) -> dict[str, Tensor]:
    """Without a `loss`, all are summed, so one that is not a single number must not be passed over."""
    found, has_total = dict[str, Tensor](), result.get("loss") is not None
    for name, value in result.items():
        if name in _NOT_LOSSES or value is None:
            continue
        if isinstance(value, Mapping):
            inner = {key: each for key, each in value.items() if isinstance(each, Tensor) and each.numel() == 1}
            found |= {f"{name}.{key}": each for key, each in inner.items()}
        elif not has_total or (isinstance(value, Tensor) and value.numel() == 1):
            found[name] = _one_number(value, f"The loss {name!r}")
    return found


def _one_number(value: Any, what: str = "The loss") -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else kind_of(value)
        raise TypeError(f"{what} is {got}. It has to be a tensor with one number in it, such as `losses.mean()`.")
    return value
