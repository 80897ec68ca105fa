"""A model's weights on their way to a file."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from outsize.runtime.frameworks import framework_of
from outsize.weights import safetensors_file

# For a Keras model: the name in the file for each of its `named_weights`.
KERAS_NAMES = "outsize.keras_names"
STEP = "outsize.step"


@dataclass(frozen=True)
class Weights:
    """A model's `state_dict`, with its metadata."""

    tensors: dict[str, Any]  # Each is a tensor, or still in a file.
    metadata: dict[str, str]

    @staticmethod
    def of(model: nn.Module, step: int) -> "Weights":
        tensors, metadata = dict(model.state_dict(keep_vars=True)), {STEP: str(step)}
        if not (framework := framework_of(model)).is_plain_torch:
            own, weights = {id(tensor): name for name, tensor in tensors.items()}, framework.named_weights(model)
            names = {lasting: own.get(id(tensor), lasting) for lasting, tensor in weights.items()}
            tensors |= {names[lasting]: tensor for lasting, tensor in weights.items()}
            metadata[KERAS_NAMES] = json.dumps(names)
        return Weights(tensors, metadata)

    def aliases(self) -> dict[str, list[str]]:
        """For each weight of a Keras model, all the names that it has here."""
        by_tensor = defaultdict(list)
        for name, tensor in self.tensors.items():
            by_tensor[id(tensor)].append(name)
        names = json.loads(self.metadata.get(KERAS_NAMES, "{}"))
        return {lasting: by_tensor[id(self.tensors[name])] for lasting, name in names.items()}

    def named_as(self, aliases: dict[str, list[str]], metadata: dict[str, str]) -> "Weights":
        """Like another process's. Keras numbers its layers by how many a process has made."""
        names = {a: b for key, own in self.aliases().items() for a, b in zip(own, aliases[key], strict=True)}
        return Weights({names.get(name, name): tensor for name, tensor in self.tensors.items()}, metadata)

    def copy(self) -> "Weights":
        """On the host, where a budget can spill it."""
        distinct = {id(tensor): tensor for tensor in self.tensors.values()}
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in distinct.items()}
        return Weights({name: copies[id(tensor)] for name, tensor in self.tensors.items()}, self.metadata)

    def save(self, path: Path) -> str:
        return safetensors_file.save(self.tensors, path, self.metadata)
