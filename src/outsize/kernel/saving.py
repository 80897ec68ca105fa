"""A fitted estimator as safetensors: its arrays, with its parameters as JSON in the metadata."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from outsize.weights import safetensors_file, state_tree

FORMAT_VERSION, KEY = 1, "outsize.kernel"
# Those of the machine that it was fitted on.
_NOT_SAVED = ("memory", "device")


def save(estimator: Any, path: Path) -> None:
    stated = estimator.get_params(deep=False)
    parameters = {name: _plain(each) for name, each in stated.items() if name not in _NOT_SAVED}
    fitted = {
        name: _plain(each)
        for name, each in vars(estimator).items()
        if name.endswith("_") and name not in estimator._not_saved
    }
    kind = next(each.__name__ for each in type(estimator).__mro__ if each.__module__.startswith("outsize."))
    tree = (encoder := state_tree.Encoder()).encode({"kind": kind, "parameters": parameters, "fitted": fitted})
    if encoder.left_out:
        raise TypeError(f"{encoder.left_out[0]} has no plain form, and cannot be saved. Use numbers, text and arrays.")
    safetensors_file.save(encoder.tensors, path, {KEY: json.dumps({"version": FORMAT_VERSION, "state": tree})})


def _plain(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return None
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if isinstance(value, np.ndarray) and (value.dtype == object or not value.ndim) else value
