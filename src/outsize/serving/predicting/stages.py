"""Predicting with a model that is split over processes."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.arrays import as_tensor
from outsize.data.moving import moved
from outsize.memory import private
from outsize.memory.budget import Budget, budget
from outsize.nn.keras_models import is_keras
from outsize.parallel.holdings import Holdings
from outsize.parallel.member import Means, Member, launched
from outsize.parallel.splitting.rehearsal import leaving_no_trace
from outsize.parallel.splitting.split_model import SplitModel
from outsize.parallel.splitting.units import WeightUses
from outsize.parallel.spread import Spread
from outsize.parallel.talking.seat import Seat
from outsize.parallel.together import make_equal, weights_and_buffers
from outsize.training.placing import place_on_gpu
from outsize.training.validating import evaluating
from outsize.weights import safetensors_file, state_tree

_CPU, _OUTPUTS = torch.device("cpu"), "outputs.safetensors"


def predict_in_stages(
    model: Any,
    inputs: Any,
    memory: int | str | Budget,
    batch_size: int | None,
    device: str | torch.device | None,
    spread: Spread,
) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"With `stages`, the model is a module, not an object of type {type(model).__name__}.")
    if not isinstance(rows := as_tensor(inputs), Tensor) or not rows.dim() or not len(rows):
        raise TypeError(
            "With `stages`, `inputs` is a tensor or an array, with one row for each sample and at least one."
        )
    size = batch_size or len(rows)
    seat = spread.seat()
    means = Means.of(memory, device, model, take_turns=size >= len(rows), timeout=spread.seconds)
    if seat:
        with means.taking(seat) as member, member.scope:
            return _in_stages(model, rows, size, member, stays=True)
    with (
        launched(functools.partial(_predict, model, rows, size), means, spread.count) as (tree, folder),
        budget(
            means.terms.host_limit if means.first_gpu else means.terms.limit,
            device="cpu",
            spill_dir=means.terms.spill_dir,
        ),
    ):
        return state_tree.decode(tree, safetensors_file.File(folder / _OUTPUTS).tensors)


def _predict(model: nn.Module, rows: Tensor, size: int, means: Means, seat: Seat, folder: Path) -> Any:
    with means.taking(seat) as member, member.scope:
        encoder = state_tree.Encoder()
        tree = encoder.encode(_in_stages(model, rows, size, member, stays=False), "/output")
        if seat.rank == 0:
            safetensors_file.save(encoder.tensors, folder / _OUTPUTS)
    return tree


def _in_stages(model: nn.Module, rows: Tensor, size: int, member: Member, *, stays: bool) -> Any:
    """One process's part of the work.

    Args:
        stays: The script goes on in every process, so each needs the output, and its whole model back.
    """
    group, gpu, batches = member.group, place_on_gpu(model, member.gpu, member.scope.device), rows.split(size)
    if gpu:
        group.use_gpu(gpu)
    split = SplitModel(group, holdings := Holdings(group), WeightUses(), is_concurrent=len(batches) > 1)
    with evaluating(model), torch.no_grad():
        if stays:
            make_equal(group, weights_and_buffers(model))

        def rehearse() -> None:
            with leaving_no_trace(model, weights_and_buffers(model)):
                _output(model, batches[0], gpu)

        split.deal_out(weights_and_buffers(model), rehearse, {})
        with split.with_ghosts():
            outputs = []
            for batch in batches:
                with split.forward_pass():
                    outputs.append(_output(model, batch, gpu))
            outputs = split.everywhere(outputs) if stays else _map_tensors(lambda each: split.at(each, 0), outputs)
        if stays:
            split.lay_ghosts()
            holdings.share_all()
        return _joined(moved(outputs, _CPU), size) if stays or group.rank == 0 else None


def _output(model: nn.Module, batch: Tensor, gpu: torch.device | None) -> Any:
    return model(moved(batch, gpu), training=False) if is_keras(model) else model(moved(batch, gpu))


def _map_tensors(convert: Callable[[Tensor], Any], tree: Any) -> Any:
    return private.map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, tree, lambda _: False)


def _joined(outputs: list[Any], size: int) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    if any(isinstance(each, Tensor) and each.shape[:1] != (size,) for each in private.leaves_of(outputs[0])):
        raise ValueError("An output has no row for each sample, so batches cannot be joined. Leave out `batch_size`.")
    columns = zip(
        *([leaf for leaf in private.leaves_of(each) if isinstance(leaf, Tensor)] for each in outputs), strict=True
    )
    return _map_tensors(lambda _: torch.cat(next(columns)), outputs[0])
