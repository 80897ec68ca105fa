"""What the losses and the models of MONAI and Hugging Face need, so that they work as they are."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from outsize.nn.label_count import LabelCount


def has_stacked_heads(model: Any, input: Any, output: Any) -> bool:
    """With deep supervision, MONAI's `DynUNet` gives `[batch, heads, channels, ...]` in training."""
    are_tensors = isinstance(input, Tensor) and isinstance(output, Tensor)
    return are_tensors and getattr(model, "deep_supervision", False) is True and output.dim() == input.dim() + 1


def adapted(loss: Any, *, has_heads: bool) -> Callable[..., Any]:
    """A loss of MONAI gets a mask with a channel. Each head counts half as much as the one before, as in nnU-Net.

    A function of the user's gets the output and the target as they are.
    """
    own = getattr(loss, "func", loss)
    home = str(getattr(own, "__module__", "")) if not isinstance(own, nn.Module) else type(own).__module__
    if home.startswith("monai.losses"):
        return functools.partial(_with_a_channel, loss, has_heads)
    return functools.partial(_over_heads, loss) if has_heads and home.startswith("torch.nn.") else loss


def pools_the_batch(loss: Any) -> bool:
    """Whether it is one of MONAI's overlaps with `batch=True`, which sum over all points of all samples."""
    parts = loss.modules() if isinstance(loss, nn.Module) and type(loss).__module__.startswith("monai.losses") else ()
    kinds = {type(each).__name__ for each in parts if getattr(each, "batch", False) is True}
    return bool(kinds) and kinds <= {"DiceLoss", "GeneralizedDiceLoss", "TverskyLoss"}


def _with_a_channel(loss: Any, has_heads: bool, output: Any, target: Any, *rest: Any) -> Any:
    first = output[0] if isinstance(output, list | tuple) else output[:, 0] if has_heads else output
    if isinstance(target, Tensor) and target.dim() == first.dim() - 1 > 1:
        target = target[:, None]
    if type(loss).__name__ == "DeepSupervisionLoss":
        return loss(list(output.unbind(1)) if has_heads else output, target, *rest)
    return _over_heads(loss, output, target, *rest) if has_heads else loss(output, target, *rest)


def _over_heads(loss: Any, output: Tensor, *rest: Any) -> Any:
    """With the labels that it is a mean over, if it is a cross-entropy. All heads have the same."""
    first, *others = output.unbind(1)
    with LabelCount() as labels:
        own = loss(first, *rest)
    mean = sum((loss(head, *rest) / 2**at for at, head in enumerate(others, 1)), own) / (2 - 2 ** -len(others))
    return mean if (count := labels.of(own)) is None else (mean, count)


def is_pretrained(model: Any) -> bool:
    """Whether it is a model of Hugging Face's Transformers, perhaps inside one of PEFT."""
    return hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "model_type")


def own_loss(model: Any, batch: Any) -> tuple[Tensor, Any]:
    """With the number of labels that it is a mean over, where that can be told."""
    if not isinstance(batch, Mapping):
        raise TypeError("A model of Hugging Face takes a dict of its arguments. Give the job its data collator.")
    with LabelCount() as labels:
        loss = getattr(model(**batch), "loss", None)
    if loss is None:
        raise TypeError(f"The model gave no loss for a batch of {list(batch)}. It needs `labels`, as collators add.")
    return loss, labels.total
