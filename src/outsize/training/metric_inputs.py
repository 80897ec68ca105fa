"""From a model's scores and a target to what a metric of classes takes: probabilities, or one-hot decisions."""

from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Interpretation(NamedTuple):
    """One meaning that the scores of a whole validation may have. A single batch often allows several.

    Attributes:
        is_exclusive: Each point has one class. Otherwise each channel is a question of its own.
        are_logits: Otherwise they are probabilities.
    """

    is_exclusive: bool = True
    are_logits: bool = False

    def probabilities(self, scores: Tensor) -> Tensor:
        if not self.are_logits:
            return scores
        return scores.softmax(1) if self.is_exclusive else scores.sigmoid()

    def decisions(self, scores: Tensor) -> Tensor:
        if self.is_exclusive:
            return one_hot(scores.argmax(1, keepdim=True), scores.shape[1])
        return (scores > (0 if self.are_logits else 0.5)).float()


class AmbiguousInput(ValueError):
    """A metric cannot be given the output and the target without a guess."""


def may_be_probabilities(scores: Tensor) -> bool:
    return not ((scores < 0) | (scores > 1)).any()


def applies_a_sigmoid(loss: Any) -> bool:
    """Whether the loss shows that the model gives logits, even if all of them lie between 0 and 1."""
    parts = list(loss.modules()) if isinstance(loss, nn.Module) else [getattr(loss, "func", loss)]
    return any(
        each is F.binary_cross_entropy_with_logits
        or isinstance(each, nn.BCEWithLogitsLoss)
        or any(getattr(each, name, None) is True for name in ("sigmoid", "from_logits"))
        for each in parts
    )


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Along the one channel of `labels`. A label of no class has zeros."""
    numbers = torch.arange(classes, device=labels.device).view(-1, *[1] * (labels.dim() - 2))
    return (labels == numbers).float()


def is_one_hot(target: Tensor, axis: int = 1) -> bool:
    return target.shape[axis] > 1 and bool((target.sum(axis) == 1).all())


def channels_first(output: Any, target: Any, *, channels_last: bool) -> tuple[Tensor, Tensor]:
    """Both as plain tensors of `[batch, channels, ...]`. A target of class numbers gets one channel."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        refuse(f"the output is a {type(output).__name__} and the target a {type(target).__name__}, not two tensors")
    shapes = f"the output is {list(output.shape)} and the target {list(target.shape)}"
    output, target = output.as_subclass(Tensor), target.as_subclass(Tensor)
    output = output.float() if output.dtype in (torch.float16, torch.bfloat16) else output
    output = output[:, None] if output.dim() == 1 else output
    output = output.movedim(-1, 1) if channels_last else output
    if target.dim() == output.dim() - 1:
        target = target[:, None]
    elif channels_last and target.dim() == output.dim():
        target = target.movedim(-1, 1)
    if target.dim() != output.dim() or target.shape[2:] != output.shape[2:]:
        refuse(f"{shapes}, which do not match with the channels {'last' if channels_last else 'first'}")
    return output, target


def class_channels(output: Tensor, target: Tensor, ignored: int | None) -> Tensor:
    """The target with a 0 or a 1 for each of the output's channels. Both have their channels first."""
    classes = output.shape[1]
    if target.shape[1] == 1 and classes > 1:
        channels = one_hot(target, classes)
        if len(stray := target[(channels.sum(1, keepdim=True) == 0) & ~_equals(target, ignored)]):
            refuse(f"the target has the label {stray[0].item()}, and the output has the classes 0 to {classes - 1}")
        return channels
    if target.shape[1] != classes:
        refuse(f"the output has {classes} channels and the target {target.shape[1]}")
    if len(stray := target[(target != 0) & (target != 1) & ~(_equals(target, ignored) & (classes == 1))]):
        refuse(f"the target has the output's shape, and has {stray[0].item():g} where 0 or 1 is expected")
    if classes > 1 and target.dim() > 2 and not is_one_hot(target) and is_one_hot(target, -1) and target.any(-1).all():
        refuse("the target is one-hot along its last axis, and not along that of the channels")
    return target.float()


def _equals(target: Tensor, label: int | None) -> Tensor:
    return torch.zeros_like(target, dtype=torch.bool) if label is None else target == label


def refuse(cause: str) -> NoReturn:
    raise AmbiguousInput(cause)
