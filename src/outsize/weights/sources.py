"""From a path to the tensors that are saved there, none of them read yet."""

import json
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory import room
from outsize.weights import safetensors_file
from outsize.weights.checkpoints import WEIGHTS, Checkpoints
from outsize.weights.errors import WeightsError
from outsize.weights.model_state import KERAS_NAMES
from outsize.weights.safetensors_file import StoredTensor

# In a folder, the first of these that is there stands for it.
_IN_A_FOLDER = (
    WEIGHTS,
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
    "*.keras",
)
# Where training scripts put the weights, beside the optimizer and the epoch.
_NESTED = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights")
_LARGEST_INDEX = 10**8


class Saved(NamedTuple):
    """The tensors of a file, by name.

    Attributes:
        keras_names: From the lasting names of a Keras model's weights to those of the tensors.
    """

    tensors: dict[str, StoredTensor | Any]
    keras_names: dict[str, str] | None = None


def file_for(path: Path) -> Path:
    if not path.exists():
        raise WeightsError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return path
    if checkpoints := Checkpoints(path).folders():
        return _newest_sound(checkpoints)
    for pattern in _IN_A_FOLDER:
        if len(found := sorted(path.glob(pattern))) > 1:
            raise WeightsError(f"{path} has several files of weights: {found[0].name}, {found[1].name}. Name one.")
        if found:
            return found[0]
    raise WeightsError(f"{path} holds no checkpoint and no weights under a usual name. Name the file.")


def _newest_sound(checkpoints: list[Path]) -> Path:
    for folder in checkpoints[:-1]:
        try:
            safetensors_file.File(folder / WEIGHTS).verify()
            return folder / WEIGHTS
        except WeightsError as error:
            warnings.warn(f"{error} The checkpoint before it is used.", stacklevel=4)
    return checkpoints[-1] / WEIGHTS


def open_saved(path: Path) -> Saved:
    if path.suffix == ".json":
        return Saved({name: each for shard in shards_of(path) for name, each in open_saved(shard).tensors.items()})
    with path.open("rb") as file:
        start = file.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise WeightsError(f"{path} is only a pointer of Git LFS. Fetch the file with `git lfs pull`.")
    if path.suffix != ".safetensors" and start[8:9] != b"{":
        return Saved(from_torch(path))
    found = safetensors_file.File(path)
    found.verify()
    names = found.metadata.get(KERAS_NAMES)
    return Saved(dict(found.tensors), json.loads(names) if names else None)


def shards_of(index: Path) -> list[Path]:
    try:
        with index.open("rb") as file:
            names = sorted(set(json.loads(file.read(_LARGEST_INDEX))["weight_map"].values()))
        is_sound = all(Path(name).name == name and not name.endswith(".json") for name in names)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise WeightsError(f"{index} is not an index of shards: it needs a `weight_map` that names files beside it.")
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise WeightsError(f"The shard {missing[0]!r:.100} of {index} is missing. Copy it there.")
    return [index.parent / name for name in names]


def from_torch(path: Path, device: str = "cpu") -> dict[str, Any]:
    if not (can_map := zipfile.is_zipfile(path)):  # The format before torch 1.6 can only be read whole.
        room.make_room(path.stat().st_size)
    try:
        with warnings.catch_warnings(action="ignore"):
            found = torch.load(path, map_location=device, weights_only=True, mmap=can_map and device == "cpu")
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise WeightsError(
                f"{path} holds Python objects besides tensors, and loading those could run code. If you trust it, "
                "load it with torch.load(path, weights_only=False), and save its `state_dict` alone."
            ) from None
        raise WeightsError(
            f"{path} is damaged, or is none of safetensors, torch.save and Keras. Copy it again, or check the path."
        ) from error
    while isinstance(found, Mapping) and (nested := [key for key in _NESTED if isinstance(found.get(key), Mapping)]):
        found = found[nested[0]]
    if not isinstance(found, Mapping) or not any(isinstance(value, Tensor) for value in found.values()):
        holds = f"the keys {list(found)!r:.100}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise WeightsError(f"{path} holds no `state_dict`, but {holds}. Save the model's `state_dict` alone.")
    return {str(name): value for name, value in found.items()}
