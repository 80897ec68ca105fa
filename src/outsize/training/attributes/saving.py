"""Changed attributes in a checkpoint, and in the file that takes a trained model to another process."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outsize.training.attributes.tracking import Change, apply
from outsize.training.attributes.values import digest
from outsize.training.attributes.walk import walk
from outsize.training.strategy import Strategy
from outsize.weights import run_folder, safetensors_file, state_tree
from outsize.weights.checkpoints import WEIGHTS, Checkpoint, Checkpoints, open_checkpoint
from outsize.weights.model_state import STEP, Weights

PART, _IN_A_FILE = "attributes", "outsize.attributes"


def digests_of(changes: list[Change]) -> dict[str, str]:
    return {str(each.address): digest(each.value) for each in changes}


def as_state(changes: list[Change], strategy: Strategy) -> list[dict[str, Any]]:
    """This process's, less those that the first process has too. All call it together."""
    if strategy.size > 1:
        digests = digests_of(changes)
        first = strategy.gather(None if strategy.rank else digests)[0] or {}
        changes = [c for c in changes if not strategy.rank or first.get(str(c.address)) != digests[str(c.address)]]
    return [each._asdict() for each in changes]


def changes_in(checkpoint: Checkpoint, strategy: Strategy) -> list[Change]:
    """The first process's, and this one's own where the run had as many processes."""
    of_each = checkpoint.read(PART) if checkpoint.has(PART) else []
    own = of_each[strategy.rank] if len(of_each) == strategy.size else []
    changes = [Change(**each) for state in (*reversed(of_each), own) for each in state]
    return list({each.address: each for each in changes}.values())


def changes_for(weights_file: Path) -> list[Change]:
    """Those that go with a file of a run's weights. Any other file has none."""
    folder, step = weights_file.parent, _step_of(weights_file)
    if weights_file.name == run_folder.BEST and _step_of(path := folder / run_folder.BEST_ATTRIBUTES) == step:
        return changes_beside(safetensors_file.File(path).tensors) if step else []
    if weights_file.name != WEIGHTS or not step:
        return []
    run_dir = folder.parent.parent if folder in Checkpoints(folder.parent.parent).folders() else folder
    same = [
        each
        for each in Checkpoints(run_dir).folders()
        if (each / WEIGHTS).exists() and _step_of(each / WEIGHTS) == step
    ]
    return changes_in(open_checkpoint(same[0], is_verified=True), Strategy()) if same else []


def _step_of(path: Path) -> str | None:
    is_ours = path.is_file() and path.name in (WEIGHTS, run_folder.BEST, run_folder.BEST_ATTRIBUTES)
    return safetensors_file.File(path).metadata.get(STEP) if is_ours else None


def give_to_the_model(model: nn.Module, changes: list[Change], gpu: torch.device | None) -> None:
    """Only the model's own attributes change, and no class or function that other models share."""
    apply(walk(None, model), [each for each in changes if each.address.is_in_the_model], gpu)


def beside(weights: Weights, changes: list[Change]) -> Weights:
    """For one file with both."""
    encoder = state_tree.Encoder()
    tree = encoder.encode([each._asdict() for each in changes], f"/{_IN_A_FILE}")
    tensors = weights.tensors | encoder.tensors | {_IN_A_FILE: _as_bytes(tree)}
    return Weights(tensors, weights.metadata)


def changes_beside(tensors: Mapping[str, safetensors_file.StoredTensor]) -> list[Change]:
    """Those in a file that `beside` has made."""
    tree = json.loads(bytes(safetensors_file.bytes_of(tensors[_IN_A_FILE].read())))
    return [Change(**each) for each in state_tree.decode(tree, tensors)]


def _as_bytes(tree: Any) -> torch.Tensor:
    """A file's header has a largest size."""
    return torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
