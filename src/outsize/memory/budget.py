"""`budget`: the public face of the engine."""

import dataclasses
import os
import threading
from contextlib import ExitStack
from types import TracebackType
from typing import NamedTuple

import torch

from outsize.memory.cards import CARDS
from outsize.memory.dispatch.engine import CPU, LEAST_ROOM, engine
from outsize.memory.dispatch.limits import Bound
from outsize.memory.dispatch.mode import DispatchMode, reach_past_the_mode
from outsize.memory.dispatch.scopes import PAGED, USE_THE_CPU, Scope, active
from outsize.memory.dispatch.watchers import watchers
from outsize.memory.errors import BudgetError
from outsize.memory.offload.share import bytes_of_children
from outsize.memory.report import Report
from outsize.memory.sizes import format_size, parse_limit
from outsize.memory.threads import membership
from outsize.memory.tiers import cuda, machine
from outsize.memory.tiers.disk import choose_folder
from outsize.memory.timeline import ACTIVITIES, timeline
from outsize.runtime import frameworks, private, signals

_COUNTS = ("spilled_bytes", "read_bytes", "steps", "recomputed_ops", "tiled_ops", "deferred_ops")


def budget(
    limit: int | str = "auto",
    *,
    exact: bool = False,
    device: str | torch.device | None = None,
    host_limit: int | str = "auto",
    spill_dir: str | os.PathLike[str] | None = None,
) -> "Budget":
    """Keep the code inside a `with` block within a memory limit.

    ```python
    with outsize.budget("8GiB") as budget:
        loss_fn(model(scan), labels).backward()
        optimizer.step()
    print(budget.report())
    ```

    Args:
        limit: The most that the process and its children may hold, or on a GPU the most that torch may reserve there.
            Bytes as an int, `"8GiB"`, `"8 GB"`, `"80%"` of what is available, `"+256MiB"` above what is held
            now, or `"auto"`, which is `"80%"`.
        exact: Never tile, so that every bit of the results is plain PyTorch's.
        device: Whose memory `limit` bounds: `"cpu"`, or `"cuda"` for each GPU that is used. By default it is
            the process's until that uses a GPU.
        host_limit: A limit on the process. On the CPU it bounds the same memory, so the lower one holds.
        spill_dir: The folder for the spill file. By default, the temporary folder if it is on a real disk.

    Raises:
        ValueError: The limit cannot be read or is more than the machine has, or the device is not supported.
        BudgetError: On entering, if the process already holds too much.
        OSError: The spill folder cannot be used.
    """
    return BudgetOptions(limit, exact, device, host_limit, spill_dir).budget()


def checked_device(device: str | torch.device) -> torch.device:
    """The device with its index, if a budget can bound it."""
    try:
        named = torch.device(device)
    except RuntimeError:
        cards = f"`plan` also models these cards: {', '.join(CARDS)}."
        raise ValueError(f'{device!r:.60} is not a device. Write "cpu", "cuda" or "cuda:1". {cards}') from None
    if named.type == "cpu":
        return CPU
    if named.type not in cuda.DEVICE_TYPES:
        raise ValueError(f"A budget cannot bound the memory of {named}. {USE_THE_CPU}")
    if (count := torch.get_device_module(named).device_count()) <= (named.index or 0):
        raise ValueError(
            f"Cannot use {named}: torch {torch.__version__} finds {count} GPU{'s' * (count != 1)}. "
            'Check the driver, CUDA_VISIBLE_DEVICES and that torch was built for CUDA, or use device="cpu".'
        )
    return cuda.with_index(named)


class BudgetOptions(NamedTuple):
    """The arguments of `budget`."""

    limit: int | str = "auto"
    exact: bool = False
    device: str | torch.device | None = None
    host_limit: int | str = "auto"
    spill_dir: str | os.PathLike[str] | None = None

    @classmethod
    def of(cls, memory: "int | str | Budget | BudgetOptions", device: torch.device | None = None) -> "BudgetOptions":
        """What a public call's `memory=` stands for. A bare limit bounds the named device."""
        if isinstance(memory, Budget | BudgetOptions):
            return memory.options if isinstance(memory, Budget) else memory
        parse_limit(memory)
        return cls(memory, device=device)

    def budget(self, *, for_any_machine: bool = False) -> "Budget":
        """Only a plan may be made `for_any_machine`, and so for a limit that this one does not have."""
        made = Budget(**self._asdict())
        is_for_the_host = made.device == CPU and (self.device is not None or not torch.cuda.device_count())
        for limit in [] if for_any_machine else [self.host_limit, *[self.limit] * is_for_the_host]:
            machine.check_has(parse_limit(limit))
        return made


class Budget:
    """A memory limit, made by `budget`. It may be entered again and again, and inside another."""

    def __init__(
        self,
        limit: int | str,
        *,
        exact: bool,
        device: str | torch.device | None,
        host_limit: int | str,
        spill_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.options = BudgetOptions(limit, exact, device, host_limit, spill_dir)
        stated, on_host = parse_limit(limit), parse_limit(host_limit)
        named = None if device is None else checked_device(device)
        folder, host = choose_folder(spill_dir), engine().host
        with engine().lock:
            if mapped := engine().host_pager.mapped:
                mapped.arrays.release_dead()
            host.release_unused()
        children = bytes_of_children()
        bound, host_bound = (
            Bound.resolve(each, host, exact=exact, others_bytes=children) for each in (stated, on_host)
        )
        if host_limit != "auto":
            bound = min(bound, host_bound, key=lambda each: each.limit_bytes)
        self._scope = Scope(None if named == CPU else stated, host_bound, exact, folder, {CPU: bound})
        self._scope.is_share = stated.kind == on_host.kind == "share"
        for gpu in cuda.devices_in_use() if named in (None, CPU) else [named]:
            self._scope.extend_to(gpu)
        self._exits: dict[int, list[ExitStack]] = {}

    @property
    def device(self) -> torch.device:
        """The device that `limit_bytes` is for."""
        return self._scope.device

    @property
    def limit_bytes(self) -> int:
        return self._scope.bounds[self.device].limit_bytes

    @limit_bytes.setter
    def limit_bytes(self, nbytes: int) -> None:
        """It holds from the next time that the budget is entered."""
        bounds = self._scope.bounds
        bounds[self.device] = dataclasses.replace(bounds[self.device], limit_bytes=nbytes)

    @property
    def exact(self) -> bool:
        return self._scope.exact

    def held_bytes(self) -> int:
        """What counts against the limit now."""
        return engine().pagers[self.device].used_bytes()

    def peak_bytes(self) -> int:
        active.settle_accounts()
        return self._scope.peak_bytes[self.device]

    def store_everything(self) -> None:
        """From now on nothing is dropped or deferred, since other code swaps the memory of storages."""
        self._scope.stores_all = engine().recomputer.stores_all = True
        engine().store_all()

    def leave_others_to_a_supervisor(self, gpu_limit: int | str | None) -> None:
        """It is the whole job's. `gpu_limit` is for each GPU, from the moment that this process uses it."""
        self._scope.is_supervised = True
        if gpu_limit is not None:
            self._scope.limit = parse_limit(gpu_limit)

    def bound_on(self, device: torch.device) -> Bound:
        if device not in self._scope.bounds:
            raise ValueError(f"This budget does not bound {device}. Give `budget` and the job the same device.")
        return self._scope.bounds[device]

    def __enter__(self) -> "Budget":
        with signals.deferred(deliver_at_end=False), ExitStack() as undo:
            undo.enter_context(frameworks.in_all(lambda each: each.on_torch()))
            active.add(self._scope)
            undo.callback(active.remove, self._scope)
            for device in self._scope.bounds:
                self._check_room(device)
            reach_past_the_mode()
            if not private.is_active(DispatchMode):
                undo.enter_context(membership.as_member())
                undo.enter_context(DispatchMode(engine()))
                undo.enter_context(watchers().arrays.in_this_thread())
            self._exits.setdefault(threading.get_ident(), []).append(undo.pop_all())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with signals.deferred():
            self._exits[threading.get_ident()].pop().close()

    def report(self) -> Report:
        """What the budget has done so far. It may be called inside the block too."""
        active.settle_accounts()
        scope = self._scope
        waits = {activity: scope.counts[activity] / 1e6 for activity in ACTIVITIES}
        events = [e for e in timeline.events.copy() if scope.first_entered <= e.start <= scope.last_active]
        return Report(
            seconds={"computing": max(0.0, scope.counts["microseconds"] / 1e6 - sum(waits.values())), **waits},
            events=events,
            device=str(scope.device),
            limit_bytes=self.limit_bytes,
            peak_bytes=scope.peak_bytes[scope.device],
            host_limit_bytes=scope.bounds[CPU].limit_bytes,
            host_peak_bytes=scope.peak_bytes[CPU],
            spill_dir=str(scope.spill_dir),
            **{name: scope.counts[name] for name in _COUNTS},
            paged_ops={name.removeprefix(PAGED): n for name, n in scope.counts.items() if name.startswith(PAGED)},
            obstacle=scope.obstacle,
        )

    def _check_room(self, device: torch.device) -> None:
        pager = engine().pagers[device]
        with engine().exclusively():
            if device == CPU and not self._scope.is_supervised:
                engine().host_pager.share.note_children(bytes_of_children())
            engine().between_operations(0)
            if pager.can_fit(LEAST_ROOM):
                return pager.make_room(LEAST_ROOM)
        needed, held = pager.no_room(LEAST_ROOM).advised_bytes(), format_size(pager.used_bytes())
        option = "limit" if device == self.device else "host_limit"
        limit = f"The {option} of {format_size(pager.tier.limit_bytes)}"
        cause = f"{device} already holds {held}, and {format_size(pager.tier.margin)} have to stay free"
        if device == CPU:
            holder = (
                "this process already holds"
                if not pager.child_bytes()
                else "this process, with its children, already holds"
            )
            cause = f"{holder} {held}, and the limit counts all of it, Python and torch too"
        may_mean_gpu = self.device == CPU and self._scope.limit and torch.cuda.is_available()
        others = ' or more, state it as room above what is held ("+1GiB"), or load large things inside the budget'
        others += '. If it is meant for the GPU, say device="cuda"' * bool(may_mean_gpu)
        raise BudgetError(f"{limit} is too low: {cause}.", needed, option, others)


def resolve(
    memory: int | str | Budget | BudgetOptions,
    device: str | torch.device | None = None,
    *,
    for_any_machine: bool = False,
) -> tuple[Budget, torch.device | None]:
    """A public call's `memory=` and `device=`, checked. Nothing below the call sees them in any other form."""
    named = None if device is None else checked_device(device)
    if isinstance(memory, Budget):
        return memory, named
    return BudgetOptions.of(memory, named).budget(for_any_machine=for_any_machine), named
