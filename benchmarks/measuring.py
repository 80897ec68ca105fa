"""One run of a workload in a process of its own, measured by the system and not by outsize."""

import hashlib
import math
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import peers
import psutil
import torch
from torch import Tensor, nn

MIB = 2**20
_VALUES_KEPT = 2048  # From each tensor, so that comparing takes little memory.

Values = dict[str, np.ndarray]


def _momentum(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=1e-4, momentum=0.9)


class Workload(NamedTuple):
    """`loss(model, *inputs)` is one step's forward pass. The inputs belong to the base, and the model does not."""

    model: Callable[[], nn.Module]
    inputs: list[Tensor]
    loss: Callable[..., Tensor]
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] = _momentum
    blocks: Callable[[nn.Module], Iterable[nn.Module]] = nn.Module.children


@dataclass(frozen=True)
class Setup:
    """How to run a workload.

    Attributes:
        room_bytes: The limit, above the base. `None` is plain PyTorch.
        nudged: Change the weights in their last bits, to see how far rounding alone moves the results.
        peer: One of `peers`.
        link: Slows the spill file to so many bytes a second.
    """

    workload: Callable[[], Workload]
    steps: int = 2
    device: str = "cpu"
    room_bytes: int | None = None
    nudged: bool = False
    peer: str | None = None
    link: float | None = None


class Measurement(NamedTuple):
    """Memory is the kernel's high-water mark, or on a GPU the most that torch reserved, above the base.

    The bytes written and read are the kernel's count for the last step.
    """

    base_bytes: int
    peak_bytes: int
    seconds: float
    first_seconds: float
    losses: list[float]
    gradients: Values
    buffers: Values
    random_state: str
    written_bytes: int
    read_bytes: int


def in_fresh_process(setup: Setup, task: Callable[[Setup], Any] | None = None) -> Any:
    """`measure`, or another task."""
    environment = mock.patch.dict(os.environ, peers.ENVIRONMENTS.get(setup.peer, {}))
    with environment, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(task or measure, setup).result()


def measure(setup: Setup) -> Measurement:
    import outsize

    torch.manual_seed(0)
    workload = setup.workload()
    base, seconds, losses = start_measuring(setup.device), [], []
    if setup.link:
        _slow_down_the_spill_file(setup.link)
    limit = setup.room_bytes and base + setup.room_bytes
    with outsize.budget(limit, device=setup.device) if limit else peers.scope(setup.peer):
        model = workload.model().to(setup.device)
        model = peers.prepare(setup.peer, model, list(workload.blocks(model)))
        if setup.nudged:
            _nudge(model)
        optimizer = workload.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
        for _ in range(setup.steps):
            started, before = time.perf_counter(), psutil.Process().io_counters()
            optimizer.zero_grad()
            loss = workload.loss(model, *(tensor.to(setup.device) for tensor in workload.inputs))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - started)
            after = psutil.Process().io_counters()
            if setup.peer == "compile" and len(seconds) == 1:
                start_measuring(setup.device)  # The compiler's own peak does not count against it.
        gradients = _sample((name, parameter.grad) for name, parameter in model.named_parameters())
        # Keras keeps moving statistics and seeds as parameters that take no gradient.
        frozen = [(name, parameter) for name, parameter in model.named_parameters() if not parameter.requires_grad]
        buffers = _sample([*model.named_buffers(), *frozen])
    peak = high_water(setup.device) - base
    typical = statistics.median(seconds[1:] or seconds)
    moved = after.write_bytes - before.write_bytes, after.read_bytes - before.read_bytes
    return Measurement(base, peak, typical, seconds[0], losses, gradients, buffers, _random_state(setup.device), *moved)


def _slow_down_the_spill_file(bytes_a_second: float) -> None:
    """Its reads and writes share one link, and each returns when that would have finished it."""
    lock, free_at = threading.Lock(), 0.0

    def paced(transfer: Callable[..., int]) -> Callable[..., int]:
        def wait_for(*arguments: Any) -> int:
            nonlocal free_at
            started, nbytes = time.monotonic(), transfer(*arguments)
            with lock:
                until = free_at = max(free_at, started) + nbytes / bytes_a_second
            time.sleep(max(0.0, until - time.monotonic()))
            return nbytes

        return wait_for

    os.preadv, os.pwritev = paced(os.preadv), paced(os.pwritev)


def relative_error(got: Values, want: Values) -> float:
    """Over all tensors together."""
    if got.keys() != want.keys():
        return math.inf
    gap = math.hypot(*(np.linalg.norm(got[name] - want[name]) for name in want))
    return gap / (math.hypot(*map(np.linalg.norm, want.values())) or 1)


def start_measuring(device: str) -> int:
    # What sampling and optimizers import belongs to the base.
    _sample([("", torch.ones(2, 2))])
    _momentum([torch.zeros(1, requires_grad=True)]).step()
    if device != "cpu":
        torch.get_device_module(device).reset_peak_memory_stats()
        return torch.get_device_module(device).memory_reserved()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    return _status_bytes("VmRSS")


def high_water(device: str) -> int:
    return _status_bytes("VmHWM") if device == "cpu" else torch.get_device_module(device).max_memory_reserved()


def _status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def _random_state(device: str) -> str:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    return hashlib.sha256(torch.cat(states).numpy().tobytes()).hexdigest()


def _sample(named_tensors: Iterable[tuple[str, Tensor | None]]) -> Values:
    flat = {name: tensor.detach().reshape(-1) for name, tensor in named_tensors if tensor is not None}
    steps = {name: len(tensor) // _VALUES_KEPT | 1 for name, tensor in flat.items()}
    return {name: tensor[:: steps[name]].to("cpu", torch.float64, copy=True).numpy() for name, tensor in flat.items()}


def _nudge(model: nn.Module) -> None:
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.mul_(1 + 1e-6 * torch.randn(parameter.shape, generator=generator).to(parameter.device))
