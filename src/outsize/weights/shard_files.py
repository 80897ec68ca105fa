"""Sharded tensors on their way into a checkpoint: each process writes its own with `torch.distributed.checkpoint`.

They are written as safetensors and with no collective, since torch's own format and its planning use pickle.
"""

import errno
import importlib
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.weights.safetensors_file import File, StoredTensor, StreamedTensor

_PIECE = 2**19


class Shard(NamedTuple):
    """What a flat tensor is a run of the elements of, and the `DeviceMesh` of those that have the others."""

    shape: torch.Size
    strides: tuple[int, ...]
    mesh: Any


def write(tensors: Mapping[str, Tensor], shards: Mapping[str, Shard], folder: Path) -> None:
    """One at a time, since torch's writer holds all that it is given."""
    checkpoint = importlib.import_module("torch.distributed.checkpoint")  # It takes a second.
    from torch.distributed.tensor import DTensor, placement_types

    for number, (name, (shape, _, mesh)) in enumerate(shards.items()):
        placements, size = [placement_types.Shard(0)], torch.Size([shape.numel()])
        tensor = DTensor.from_local(tensors[name].detach().clone(), mesh, placements, shape=size, stride=(1,))
        writer = checkpoint.HuggingFaceStorageWriter(str(folder / str(number)), save_distributed=True)
        try:
            with warnings.catch_warnings(action="ignore"):  # That there is no default group.
                checkpoint.save({name: tensor}, storage_writer=writer, no_dist=True, use_collectives=False)
        except checkpoint.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None


def joined(folders: list[Path], shards: Mapping[str, Shard]) -> dict[str, StreamedTensor]:
    """The whole tensors, which are read a piece at a time."""
    runs: dict[str, dict[int, StoredTensor]] = {name: {} for name in shards}
    for file in (File(path) for folder in folders for path in folder.rglob("*.safetensors")):
        for name, place in json.loads(file.metadata["DCP_SHARDING_INFO"]).items():
            runs[name][place["saved_offsets"][0]] = file.tensors[name]
    return {
        name: StreamedTensor(
            tuple(shards[name].shape), own[0].dtype, _Pieces([own[start] for start in sorted(own)], shards[name])
        )
        for name, own in runs.items()
    }


@dataclass(frozen=True)
class _Pieces:
    """It can be gone through again, as after a full disk."""

    runs: list[StoredTensor]
    whole: Shard

    def __iter__(self) -> Iterator[Tensor]:
        if sum(run.shape[0] for run in self.runs) != self.whole.shape.numel():
            raise OSError(errno.EIO, "the first process does not see the parts that the others wrote")
        for run in self.runs:
            for start in range(0, run.shape[0], _PIECE):
                yield run.read_span(start, min(start + _PIECE, run.shape[0]))
