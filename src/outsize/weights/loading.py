"""`load_weights`."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from outsize.runtime import private
from outsize.runtime.frameworks import framework_of, framework_of_file
from outsize.weights.errors import WeightsError
from outsize.weights.safetensors_file import StoredTensor
from outsize.weights.sources import file_for, open_saved

# What DataParallel, DistributedDataParallel and torch.compile put into the names.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_MOST_LISTED = 8


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> dict[str, str]:
    """Load saved weights into a model, a piece at a time and wherever the model is.

    ```python
    outsize.load_weights(model, "runs/unet")
    skipped = outsize.load_weights(model, "pretrained.pth", strict=False)
    ```

    Args:
        model: A torch module, or a Keras model that has been built.
        path: Safetensors, the index of their shards, a file of `torch.save` or of Keras, a run folder, or a folder
            with one of those.
        strict: Everything has to fit. Otherwise, what fits is loaded.

    Returns:
        The names that were skipped, each with the reason.

    Raises:
        WeightsError: The file is missing or damaged, or does not fit. The model is then as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`load_weights` takes a model and then a path, not an object of type {type(model).__name__}.")
    if not framework_of(model).is_built(model):
        raise WeightsError("The Keras model has no weights yet. Give it an `Input`, or call it on a batch first.")
    if framework := framework_of_file(file := file_for(Path(path).expanduser())):
        return framework.load_weights(model, file, strict=strict)
    own, pairs, skipped = _paired(model, file)
    if strict and skipped:
        raise _does_not_fit(file, skipped)
    if any(getattr(tensor, "is_meta", False) for tensor in own.values()):
        raise WeightsError('The model is on the meta device. Call model.to_empty(device="cpu") first.')
    _copy(model, own, pairs)
    return skipped


def load_some(model: nn.Module, file: Path, is_wanted: Callable[[Any], bool]) -> None:
    """Those of the model's tensors that are wanted, from a file that has all."""
    own, pairs, skipped = _paired(model, file)
    if skipped:
        raise _does_not_fit(file, skipped)
    _copy(model, own, {name: saved for name, saved in pairs.items() if is_wanted(own[name])})


def _paired(model: nn.Module, file: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    saved, keras_names = open_saved(file)
    if keras_names is not None and not (framework := framework_of(model)).is_plain_torch:
        own: dict[str, Any] = framework.named_weights(model)
        saved = {lasting: saved[name] for lasting, name in keras_names.items() if name in saved}
    else:
        own = dict(model.state_dict(keep_vars=True))
    return own, *_matched(own, saved)


def _matched(own: Mapping[str, Any], saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """What is saved for each of the model's names, and what has no partner."""
    bare = {WRAPPERS.sub("", name): name for name in saved if name not in own}
    pairs, skipped, unused = {}, {}, dict.fromkeys(saved)
    for name, tensor in own.items():
        if (partner := name if name in saved else bare.get(WRAPPERS.sub("", name))) is None:
            continue
        unused.pop(partner, None)
        shapes = [list(getattr(each, "shape", ())) for each in (saved[partner], tensor) if not _is_lazy(each)]
        if shapes[0] == shapes[-1]:
            pairs[name] = saved[partner]
        else:
            skipped[name] = f"is {shapes[0]} in the file and {shapes[1]} in the model"
    filled = {_place(own[name]) for name in pairs}  # Of tied weights, a file may have only one.
    for name, tensor in own.items():
        if name not in skipped and _place(tensor) not in filled and not name.endswith("num_batches_tracked"):
            skipped[name] = "is not in the file"
    return pairs, skipped | dict.fromkeys(unused, "is not in the model")


def _is_lazy(value: Any) -> bool:
    return nn.parameter.is_lazy(value)


def _place(value: Any) -> Any:
    if not isinstance(value, Tensor) or _is_lazy(value) or not private.is_ordinary(value):
        return id(value)
    return private.storage_id(value.untyped_storage()), value.storage_offset(), value.numel()


def _copy(model: nn.Module, own: Mapping[str, Any], pairs: Mapping[str, Any]) -> None:
    live = [*model.parameters(), *model.buffers(), *framework_of(model).state(model)]
    direct, done, computed = set(map(id, live)), set(), {}
    for name, saved in pairs.items():
        if _is_lazy(tensor := own[name]):
            tensor.materialize(saved.shape)
        if id(tensor) not in direct:  # A hook or `get_extra_state` made it, so only the model knows where it goes.
            computed[name] = saved.read() if isinstance(saved, StoredTensor) else saved
        elif id(tensor) not in done:
            done.add(id(tensor))
            if isinstance(saved, StoredTensor):
                saved.read_into(tensor)
            else:
                tensor.detach().copy_(saved.detach())
    if computed:
        model.load_state_dict(computed, strict=False)


def _does_not_fit(file: Path, skipped: Mapping[str, str]) -> WeightsError:
    lines = [f"  {name!r:.120} {reason}" for name, reason in list(skipped.items())[:_MOST_LISTED]]
    lines += [f"  and {len(skipped) - _MOST_LISTED:,} more"] * (len(skipped) > _MOST_LISTED)
    return WeightsError(
        "\n".join([f"{file} does not fit the model:", *lines, "With strict=False, what fits is loaded."])
    )
