"""Predicting with a model that is split over processes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.arrays import as_tensor
from outsize.memory.budget import BudgetOptions
from outsize.parallel.options import ParallelOptions
from outsize.parallel.ownership import Ownership
from outsize.parallel.pipeline.dry_run import leaving_no_trace
from outsize.parallel.pipeline.partitioned_model import PartitionedModel
from outsize.parallel.pipeline.units import WeightUses
from outsize.parallel.rank_context import RankContext, Resources
from outsize.parallel.strategy import broadcast_from_first, weights_and_buffers
from outsize.runtime import trees
from outsize.runtime.frameworks import framework_of
from outsize.runtime.trees import moved
from outsize.serving.predicting.processes import in_processes
from outsize.training.model_setup import place_on_gpu
from outsize.training.validating import evaluating

_CPU = torch.device("cpu")


def predict_in_stages(
    model: Any,
    inputs: Any,
    budget_options: BudgetOptions,
    batch_size: int | None,
    device: str | torch.device | None,
    spread: ParallelOptions,
) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"With `stages`, the model is a module, not an object of type {type(model).__name__}.")
    if not isinstance(rows := as_tensor(inputs), Tensor) or not rows.dim() or not len(rows):
        raise TypeError(
            "With `stages`, `inputs` is a tensor or an array, with one row for each sample and at least one."
        )
    size = batch_size or len(rows)
    machine = Resources.of(budget_options, device, model, take_turns=size >= len(rows), timeout=spread.seconds)
    return in_processes(functools.partial(_in_stages, model, rows, size), machine, spread)


def _in_stages(model: nn.Module, rows: Tensor, size: int, context: RankContext, stays: bool) -> Any:
    """One process's part of the work. If it `stays`, it gets its whole model back."""
    group, gpu, batches = context.group, place_on_gpu(model, context.gpu, context.scope.device), rows.split(size)
    if gpu:
        group.use_gpu(gpu)
    split = PartitionedModel(group, ownership := Ownership(group), WeightUses(), is_concurrent=len(batches) > 1)
    with evaluating(model), torch.no_grad():
        if stays:
            broadcast_from_first(group, weights_and_buffers(model))

        def dry_run() -> None:
            with leaving_no_trace(model, weights_and_buffers(model)):
                _output(model, batches[0], gpu)

        split.partition(weights_and_buffers(model), dry_run, {})
        with split.with_placeholders():
            outputs = []
            for batch in batches:
                with split.forward_pass():
                    outputs.append(_output(model, batch, gpu))
            outputs = split.everywhere(outputs) if stays else _map_tensors(lambda each: split.at(each, 0), outputs)
        if stays:
            split.install_placeholders()
            ownership.share_all()
        return _joined(moved(outputs, _CPU), size) if stays or group.rank == 0 else None


def _output(model: nn.Module, batch: Tensor, gpu: torch.device | None) -> Any:
    return framework_of(model).call(model, moved(batch, gpu), training=False)


def _map_tensors(convert: Callable[[Tensor], Any], tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def _joined(outputs: list[Any], size: int) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    if any(isinstance(each, Tensor) and each.shape[:1] != (size,) for each in trees.leaves(outputs[0])):
        raise ValueError("An output has no row for each sample, so batches cannot be joined. Leave out `batch_size`.")
    columns = zip(*(trees.tensors(each) for each in outputs), strict=True)
    return _map_tensors(lambda _: torch.cat(next(columns)), outputs[0])
