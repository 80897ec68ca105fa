"""Recording one step of a job, on fake tensors if the model allows, and without changing the model."""

import copy
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.batches import Batches, Source
from outsize.data.order import shuffled_index
from outsize.memory import private
from outsize.memory.budget import Budget
from outsize.memory.engine import engine
from outsize.memory.planning.recorder import Recorder, Recording
from outsize.memory.planning.trace import Purpose
from outsize.training.job import Job
from outsize.training.placing import moved

_SECONDS_FOR_SAMPLES = 10.0


def largest_sample(data: Source) -> tuple[int, int]:
    """Its index, and how many samples there was time to look at."""
    deadline, largest, seen = time.monotonic() + _SECONDS_FOR_SAMPLES, (-1, 0), 0
    while seen < len(data) and (not seen or time.monotonic() < deadline):
        index = shuffled_index(seen, len(data), 0, 0)
        largest, seen = max(largest, (_size(data[index]), index)), seen + 1
    return largest[1], seen


def record_step(job: Job, index: int, scope: Budget, named: torch.device | None) -> tuple[Recording, str | None]:
    """A step on a batch that is made of that sample, and the reason if it had to be a real one."""
    device = named or scope.device
    reason = "Keras keeps state that fake tensors would spoil"
    if "keras" not in sys.modules:
        try:
            with warnings.catch_warnings(action="ignore"), private.fake_tensors() as copy_as_fake:
                return _record(job, index, device, copy_as_fake), None
        except Exception as error:  # If the mistake is the job's own, the real step raises it again.
            reason = f"{type(error).__name__} on fake tensors"
    with scope, engine().recomputer.paused():
        return _record(job, index, device, copy.deepcopy), reason


def _record(job: Job, index: int, device: torch.device, duplicate: Callable[[nn.Module], nn.Module]) -> Recording:
    recorder, gpu = Recorder(device), None if device.type == "cpu" else device
    with recorder:
        model = job.build_model()
    existing = [
        (private.weak_reference(tensor)[1], tensor.nbytes * (tensor.device.type == device.type))
        for tensor in _state(model)
        if not recorder.knows(tensor) and not private.is_fake(tensor)
    ]
    if existing:  # The user may hold these too.
        model = duplicate(model)
    own_bytes = sum(nbytes for reference, nbytes in existing if not reference.expired())
    with recorder:
        model = (model.to(gpu) if gpu else model).train()
        recorder.label(_state(model), Purpose.WEIGHTS)
        recorder.purpose = Purpose.OPTIMIZER
        optimizer, _ = job.build_optimizer(model)
        _make_state(optimizer)
        recorder.start()
        recorder.purpose = Purpose.ACTIVATIONS
        batches = Batches(job.data, job.batch_size, False, job.seed, job.collate_fn)
        batch = moved(batches.load([index] * min(job.batch_size, len(job.data))), gpu)
        job.mean_loss(model, batch).backward()
        recorder.purpose = Purpose.OPTIMIZER
        if not isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step()
        optimizer.zero_grad()
        del batch
    return Recording(recorder.finish(), recorder.examples, device, own_bytes, sum(recorder.inputs.values()))


def _state(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(tensor)]


def _make_state(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer's moments appear in its first step, and every later step holds them throughout."""
    with suppress(RuntimeError, TypeError, ValueError):  # It wants a closure or sparse gradients, or layers are lazy.
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    optimizer.zero_grad()


def _size(sample: Any) -> int:
    """Bytes of arrays, and a byte for each character or number besides."""
    sizes: list[int] = []

    def note(leaf: Any) -> None:
        sizes.append(getattr(leaf, "nbytes", None) or (len(leaf) if isinstance(leaf, str | bytes) else 1))

    private.map_leaves(note, dict(sample) if hasattr(sample, "keys") else sample, is_leaf=lambda _: False)
    return sum(sizes)
