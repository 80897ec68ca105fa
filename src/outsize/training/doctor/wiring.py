"""Faults that one pass shows: in how the output, the targets and the loss are joined."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from outsize.training import non_finite
from outsize.training.doctor.experiment import Experiment
from outsize.training.doctor.findings import Finding
from outsize.training.doctor.watching import watching
from outsize.training.losses import parts_of

_BATCHES = 3
_ELEMENTWISE = frozenset("sub rsub subtract add mul multiply mse_loss l1_loss smooth_l1_loss huber_loss".split())
_NO_SOFTMAX = (
    "Let the model end with its last linear layer, and apply the {0} only to predictions. In Keras, either remove "
    "the last activation or set from_logits=False."
)


class _Fatal(BaseException):
    """Raised before a kernel would fail, which on a GPU would end the process."""


def check_wiring(experiment: Experiment) -> list[Finding]:
    observer, learner = _Observer(experiment), experiment.fresh()
    try:
        for number, batch in enumerate(experiment.some(min(_BATCHES, len(experiment.batches)))):
            observer.target = None if experiment.job.step else parts_of(batch)[1]
            with watching(experiment, observer.look), torch.enable_grad():
                loss = learner.evaluate(batch).required_loss()
            if not loss.requires_grad:
                fix = "Compute it with torch alone: no `argmax`, `round`, `.item()`, `.detach()`, NumPy or `no_grad`."
                return [Finding("no-gradient", "The loss does not depend on any weight that can be trained.", fix)]
            del loss
            if not number:
                observer.check_other_targets()
    except _Fatal:
        return list(observer.found.values())
    return [*observer.found.values(), *_check_finite(experiment)]


def _check_finite(experiment: Experiment) -> list[Finding]:
    """Before any step, so that the learning rate is not to blame."""
    learner = experiment.fresh()
    suspects = [batch for batch in experiment.batches if non_finite.is_in_batch(experiment.job, batch)]
    for batch in experiment.some(min(2, len(experiment.batches)), [*suspects[:1], *experiment.batches]):
        loss, _, is_finite, *_ = learner.differentiate(batch)
        if math.isfinite(loss) and learner.scales_loss:
            continue  # A scaled gradient is meant to overflow at first.
        if not is_finite or non_finite.spoiled_gradient(experiment.model):
            fix = "Guard what it takes a log, a root or a quotient of, as with `clamp(min=1e-6)`."
            if non_finite.is_in_batch(experiment.job, batch):
                fix = "Fill in or leave out the missing values, as with `nan_to_num` in a `transform`."
            where = non_finite.origin(learner, batch, loss)
            return [Finding("non-finite", f"Before any training, the loss is {loss:.4g}: {where}.", fix)]
    return []


class _Observer:
    """Looks at the arguments of the losses and activations that a job calls."""

    def __init__(self, experiment: Experiment) -> None:
        self.found: dict[str, Finding] = {}
        self.target: Any = None
        self._experiment, self._ranges = experiment, list[tuple[int, int | None]]()

    def look(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        given = [*args, *(kwargs[key] for key in ("input", "target", "other", "num_classes", "dim") if key in kwargs)]
        if len(given) < 2 or not isinstance(first := given[0], Tensor):
            return
        if name in ("cross_entropy", "nll_loss"):
            axis = min(1, first.dim() - 1)
            self._check_classes(given[1], first.shape[axis], kwargs.get("ignore_index", -100))
            self._check_probabilities(name, first, axis)
        elif name == "one_hot" and given[1] > 0:
            self._check_classes(first, given[1], None)
        elif name == "log_softmax" and isinstance(given[1], int):
            self._check_probabilities(name, first, given[1])
        elif name.startswith("binary_cross_entropy"):
            self._check_binary(name, first, given[1])
        elif name in _ELEMENTWISE and isinstance(given[1], Tensor):
            self._check_shapes(name, first, given[1])

    def check_other_targets(self) -> None:
        """Where the loss takes a batch's target as it is, the other batches need no forward pass."""
        for classes, ignored in list(self._ranges):
            for batch in self._experiment.batches:
                self._check_classes(parts_of(batch)[1], classes, ignored)

    def _check_classes(self, labels: Tensor, classes: int, ignored: int | None) -> None:
        if labels.is_floating_point():
            return
        own = self.target
        if isinstance(own, Tensor) and ignored is not None and labels.flatten().equal(own.flatten().to(labels)):
            self._ranges.append((classes, ignored))
        values = [value for value in labels.unique().tolist() if value != ignored]
        if wrong := [value for value in values if not 0 <= value < classes]:
            self._add(
                "label-range",
                f"The model has {classes} outputs, for the labels 0 to {classes - 1}, and a batch has the label "
                f"{wrong[0]}. Its labels run from {values[0]} to {values[-1]}.",
                "Number the classes from 0, give the model an output for each, or name the label as `ignore_index`.",
            )
            raise _Fatal

    def _check_binary(self, name: str, output: Tensor, target: Tensor) -> None:
        if target.numel() and (target.min() < 0 or target.max() > 1):
            message = f"{name} takes targets from 0 to 1, and they run from {target.min():g} to {target.max():g}."
            self._add("label-range", message, "Bring them to 0 and 1, as with `(target > 0).float()`.")
            raise _Fatal
        node: Any = output.grad_fn
        while node and len(node.next_functions) == 1 and any(w in node.name() for w in ("View", "queeze", "Select")):
            node = node.next_functions[0][0]
        if name.endswith("logits") and node and node.name().startswith("Sigmoid"):
            message = f"{name} is given a sigmoid's output and applies another, so it never predicts less than 0.5."
            self._add("double-softmax", message, _NO_SOFTMAX.format("sigmoid"))

    def _check_probabilities(self, name: str, scores: Tensor, axis: int) -> None:
        if not scores.requires_grad or not scores.numel() or (classes := scores.shape[axis]) < 2 or scores.min() < 0:
            return
        if (scores.float().sum(axis) - 1).abs().max() > 1e-2:
            return
        if name == "nll_loss":
            message = "nll_loss takes logarithms of probabilities, and is given the probabilities themselves."
            return self._add("double-softmax", message, "Use `log_softmax` in place of `softmax`.")
        self._add(
            "double-softmax",
            f"{name} is given scores that are probabilities already: none is negative, and they sum to 1. It applies "
            f"a second softmax, so the loss cannot fall below {math.log(math.e + classes - 1) - 1:.2f}.",
            _NO_SOFTMAX.format("softmax"),
        )

    def _check_shapes(self, name: str, one: Tensor, other: Tensor) -> None:
        is_loss = name.endswith("loss") or not self._experiment.layers.is_in_model
        sizes = [[size for size in each.shape if size != 1] for each in (one, other)]
        is_suspect = is_loss and one.requires_grad != other.requires_grad and one.dim() != other.dim()
        if not is_suspect or sizes[0] != sizes[1]:
            return
        with suppress(RuntimeError):  # They do not go together at all, and torch is about to say so.
            if (joint := torch.broadcast_shapes(one.shape, other.shape)).numel() > one.numel():
                self._add(
                    "shape-broadcast",
                    f"In the loss, {name} joins the shapes {list(one.shape)} and {list(other.shape)} into "
                    f"{list(joint)}. So each output is compared with every target, and the model learns their mean.",
                    "Give both one shape, as with `output.view_as(target)`.",
                )

    def _add(self, code: str, message: str, fix: str) -> None:
        self.found.setdefault(code, Finding(code, message, fix))
