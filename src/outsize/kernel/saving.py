"""A fitted estimator as safetensors: its arrays, with its parameters as JSON in the metadata."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from outsize.kernel.estimator import KernelEstimator
from outsize.kernel.kmeans import KernelKMeans
from outsize.kernel.nystroem import Nystroem
from outsize.kernel.regressor import KernelRegressor
from outsize.weights import safetensors_file, state_tree
from outsize.weights.errors import WeightsError

FORMAT_VERSION, _KEY = 1, "outsize.kernel"
_KINDS = {kind.__name__: kind for kind in (KernelKMeans, KernelRegressor, Nystroem)}
# Those of the machine that it was fitted on.
_NOT_SAVED = ("memory", "device")


def save(estimator: KernelEstimator, path: Path) -> None:
    stated = estimator.get_params(deep=False)
    parameters = {name: _plain(each) for name, each in stated.items() if name not in _NOT_SAVED}
    fitted = {
        name: _plain(each)
        for name, each in vars(estimator).items()
        if name.endswith("_") and name not in estimator._not_saved
    }
    kind = next(name for name, each in _KINDS.items() if isinstance(estimator, each))
    tree = (encoder := state_tree.Encoder()).encode({"kind": kind, "parameters": parameters, "fitted": fitted})
    if encoder.left_out:
        raise TypeError(f"{encoder.left_out[0]} has no plain form, and cannot be saved. Use numbers, text and arrays.")
    safetensors_file.save(encoder.tensors, path, {_KEY: json.dumps({"version": FORMAT_VERSION, "state": tree})})


def load(path: str | os.PathLike[str], **parameters: Any) -> Any:
    """The estimator that `save` wrote. `parameters` may give `memory`, `device`, and a `kernel` function."""
    (file := safetensors_file.File(Path(path).expanduser())).verify()
    try:
        if (content := json.loads(file.metadata[_KEY]))["version"] != FORMAT_VERSION:
            raise WeightsError(f"{path} is of version {content['version']!r:.20}. Upgrade outsize to read it.")
        state = state_tree.decode(content["state"], file.tensors)
        estimator: Any = _KINDS[state["kind"]](**state["parameters"])
        vars(estimator).update({name: each for name, each in state["fitted"].items() if name.endswith("_")})
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError, RecursionError):
        raise WeightsError(f"{path} was not saved by an estimator of outsize.kernel. Check the path.") from None
    if estimator.set_params(**parameters).kernel is None:
        raise WeightsError(f"The kernel of {path} is a function, which is not saved. Give it: load(path, kernel=...).")
    if hasattr(estimator, "feature_names_in_"):
        estimator.feature_names_in_ = np.array(estimator.feature_names_in_, object)
    estimator._derive_attributes()
    return estimator


def _plain(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return None
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if isinstance(value, np.ndarray) and (value.dtype == object or not value.ndim) else value
