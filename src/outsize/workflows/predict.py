"""`predict`: run a model inside a memory limit, in one process or split over several."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.data.arrays import as_tensor
from outsize.data.errors import check_count
from outsize.data.moving import moved
from outsize.memory import private
from outsize.memory.budget import Budget, budget, checked_device
from outsize.nn.keras_models import is_keras
from outsize.parallel.holdings import Holdings
from outsize.parallel.member import Means, Member, launched
from outsize.parallel.splitting.rehearsal import leaving_no_trace
from outsize.parallel.splitting.split_model import SplitModel
from outsize.parallel.splitting.units import Layers
from outsize.parallel.spread import USUAL_TIMEOUT, Spread
from outsize.parallel.talking.seat import Seat
from outsize.parallel.together import make_equal, weights_and_buffers
from outsize.training.durations import Duration
from outsize.training.placing import place_on_gpu
from outsize.training.validating import evaluating
from outsize.weights import safetensors_file, state_tree

_CPU, _OUTPUTS = torch.device("cpu"), "outputs.safetensors"


def predict(
    model: nn.Module,
    inputs: Tensor | np.ndarray[Any, Any],
    *,
    memory: int | str | Budget = "auto",
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    stages: int = 1,
    timeout: Duration = USUAL_TIMEOUT,
) -> Any:
    """The model's output on the host, in evaluation mode and inside a memory limit.

    ```python
    labels = outsize.predict(run.model, scans, memory="8GiB", batch_size=1, stages=2).argmax(1)
    ```

    Args:
        model: A torch module or a Keras model. It may return a tensor, or a tuple or a dict of them.
        inputs: With one row for each sample.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself.
        batch_size: The samples that go through at once. By default all.
        device: Where to run, as for `fit`.
        stages: Split the model over this many processes. Each works on the next batch while the later ones go on.
        timeout: A process that keeps the others waiting this long counts as hung.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`predict` takes a model and then its inputs, not an object of type {type(model).__name__}.")
    if not isinstance(rows := as_tensor(inputs), Tensor) or not rows.dim() or not len(rows):
        raise TypeError("`inputs` is a tensor or an array of numbers, with one row for each sample and at least one.")
    check_count("batch_size", size := len(rows) if batch_size is None else batch_size, least=1)
    spread = Spread(stages=stages, timeout=timeout)
    if stages == 1:
        named = None if device is None else checked_device(device)
        with (
            memory if isinstance(memory, Budget) else budget(memory, device=named) as scope,
            evaluating(model),
            torch.no_grad(),
        ):
            gpu = place_on_gpu(model, named, scope.device)
            return _joined([moved(_output(model, batch, gpu), _CPU) for batch in rows.split(size)], size)
    seat = spread.seat()
    means = Means.of(memory, device, model, take_turns=size >= len(rows), timeout=spread.seconds)
    if seat:
        with means.taking(seat) as member, member.scope:
            return _in_stages(model, rows, size, member, stays=True)
    with (
        launched(functools.partial(_predict, model, rows, size), means, stages) as (tree, folder),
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
    """Args:
    stays: The script goes on in every process, so each needs the output, and its whole model back.
    """
    group, gpu, batches = member.group, place_on_gpu(model, member.gpu, member.scope.device), rows.split(size)
    if gpu:
        group.use_gpu(gpu)
    split = SplitModel(group, holdings := Holdings(group), Layers(), is_concurrent=len(batches) > 1)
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
