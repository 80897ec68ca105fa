"""Recording one step of a job, on fake tensors if the model allows, and without changing the model."""

import copy
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from outsize.data.arrays import as_tensor
from outsize.data.buffers import Buffers
from outsize.data.collating import Collation
from outsize.data.loading.loader import loader_with
from outsize.data.loading.settings import Settings
from outsize.data.samples import map_leaves
from outsize.memory.budget import Budget
from outsize.memory.dispatch.engine import engine
from outsize.memory.planning.recorder import Recorder, Recording
from outsize.memory.planning.trace import Purpose
from outsize.runtime import frameworks, private, trees
from outsize.runtime.frameworks import framework_of, hidden_layers
from outsize.runtime.trees import moved
from outsize.training.attributes.undoing import tensors_of, undone, writes_undone
from outsize.training.attributes.walk import walk
from outsize.training.job import Job
from outsize.training.learner import Learner

_SECONDS_FOR_SAMPLES = 10.0


def largest_sample(settings: Settings) -> tuple[Any, int]:
    """After the transform, and how many samples there was time to look at."""
    deadline, largest, seen = time.monotonic() + _SECONDS_FOR_SAMPLES, (-1, None), 0
    bare = {
        "batch_transform": None,
        "device": None,
        "lengths": None,
        "echo": 1,
        "keep": False,
        "share": None,
        "draws": None,
    }
    is_shuffled = not settings.samples.stream
    with loader_with(settings, batch_size=1, shuffle=is_shuffled, collate_fn=list, num_workers=0, **bare) as loader:
        for seen, (sample,) in enumerate(loader, 1):  # noqa: B007
            largest = max(largest, (_size(sample), sample), key=lambda each: each[0])
            if time.monotonic() > deadline:
                break
    if not seen:
        raise ValueError("`data` has no samples. Check the path or the filter that made it.")
    return largest[1], seen


def batch_size_of(settings: Settings) -> int:
    size = settings.samples_per_batch
    return size if settings.samples.stream else min(size, len(settings.samples))


def _batch_maker(settings: Settings, sample: Any) -> Callable[[], Any]:
    """What it gives can be called on fake tensors, where a batch takes no memory."""
    padding, count = settings.samples.padding, batch_size_of(settings)
    if settings.collate_fn:
        return functools.partial(settings.collate_fn, [sample] * count)
    if not padding and not settings.are_batches:
        return functools.partial(default_collate, [map_leaves(as_tensor, sample)] * count)
    one = Collation([sample], Buffers(), padding or None, are_batches=settings.are_batches)
    for fill in one.copies:
        fill()
    return lambda: map_leaves(lambda leaf: torch.cat([leaf] * count) if isinstance(leaf, Tensor) else leaf, one.batch)


def record_step(job: Job, sample: Any, scope: Budget, named: torch.device | None) -> tuple[Recording, str | None]:
    """A step on a batch that is made of that sample, and the reason if it had to be a real one."""
    device = named or scope.device
    try:
        return record_on_fake_tensors(job, sample, device), None
    except _NeedsRealValues as error:
        reason = str(error)
    except Exception as error:  # If the mistake is the job's own, the real step raises it again.
        reason = f"{type(error).__name__} on fake tensors"
    with scope, engine().recomputer.paused(), undone(walk(job, nn.Module())), writes_undone():
        return _record(job, _batch_maker(job.loading[0], sample), device, copy.deepcopy, is_real=True), reason


def record_on_fake_tensors(job: Job, sample: Any, device: torch.device) -> Recording:
    """It takes no memory, and raises where the model needs real values."""
    make_batch = _batch_maker(job.loading[0], sample)
    try:
        with (
            _as_it_was(job),
            warnings.catch_warnings(action="ignore"),
            frameworks.in_all(lambda each: each.refusing_variables(_KeepsState)),
            private.fake_tensors() as copy_as_fake,
        ):
            return _record(job, make_batch, device, copy_as_fake, is_real=False)
    except _KeepsState:
        raise _NeedsRealValues("Keras keeps state that fake tensors would spoil") from None


@contextmanager
def _as_it_was(job: Job) -> Iterator[None]:
    """The job's code must not keep fake tensors. And a write to a tiny real one really takes place."""
    found = walk(job, nn.Module())
    before = [(each, each.detach().clone()) for each in tensors_of(found) if each.numel() == 1]
    try:
        with undone(found):
            yield
    finally:
        for tensor, value in before:
            tensor.data.copy_(value)


class _NeedsRealValues(Exception):
    """The step reads a value, which a fake tensor lacks."""


class _KeepsState(BaseException):
    """A framework has state that would stay fake. Keras would swallow an `Exception` while it builds a layer."""


def _record(
    job: Job,
    make_batch: Callable[[], Any],
    device: torch.device,
    duplicate: Callable[[nn.Module], nn.Module],
    *,
    is_real: bool,
) -> Recording:
    recorder, gpu = Recorder(device), None if device.type == "cpu" else device
    with recorder:
        model = job.build_model()
    if not is_real and hidden_layers(model):
        raise _KeepsState
    existing = [
        (private.weak_reference(tensor)[1], tensor.nbytes * (tensor.device.type == device.type))
        for tensor in _state(model)
        if not recorder.knows(tensor) and not private.is_fake(tensor)
    ]
    if not framework_of(
        model
    ).is_plain_torch:  # Keras copies a model by saving it, which fails for many. So its writes are undone.
        existing *= model is job.model
    elif existing:  # The user may hold these too.
        model = duplicate(model)
    own_bytes = sum(nbytes for reference, nbytes in existing if not reference.expired())
    with recorder:
        model = (model.to(gpu) if gpu else model).train()
        recorder.label(_state(model), Purpose.WEIGHTS)
        recorder.purpose = Purpose.OPTIMIZER
        learner = Learner(job, model, gpu, apart=True)
        optimizer = learner.optimizer
        _make_state(optimizer)
        recorder.start()
        recorder.purpose = Purpose.ACTIVATIONS
        batch = moved(make_batch(), gpu)
        if transform := job.loading[0].batch_transform:
            batch = transform(batch)
        learner.evaluate(batch).required_loss().backward()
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

    trees.map_leaves(note, dict(sample) if hasattr(sample, "keys") else sample)
    return sum(sizes)
