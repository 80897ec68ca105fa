"""Reading an estimator that `save` has written."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from outsize.kernel.kmeans import KernelKMeans
from outsize.kernel.nystroem import Nystroem
from outsize.kernel.regressor import KernelRegressor
from outsize.kernel.saving import FORMAT_VERSION, KEY
from outsize.weights import safetensors_file, state_tree
from outsize.weights.errors import WeightsError

_KINDS = {kind.__name__: kind for kind in (KernelKMeans, KernelRegressor, Nystroem)}


def load(path: str | os.PathLike[str], **parameters: Any) -> Any:
    """The estimator that `save` wrote. `parameters` may give `memory`, `device`, and a `kernel` function."""
    (file := safetensors_file.File(Path(path).expanduser())).verify()
    try:
        if (content := json.loads(file.metadata[KEY]))["version"] != FORMAT_VERSION:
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
