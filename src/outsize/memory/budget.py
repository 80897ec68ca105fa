"""`budget`: the public face of the engine."""

import functools
import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType

import torch

from outsize.memory import machine, private, signals
from outsize.memory.engine import Engine, Settings
from outsize.memory.errors import BudgetError
from outsize.memory.interception import Interception
from outsize.memory.keras_backend import keras_on_torch
from outsize.memory.report import Report
from outsize.memory.sizes import MIB, format_size, parse_limit
from outsize.memory.tiers.spill_file import choose_folder
from outsize.memory.tiers.tier import UNLIMITED

_SMALLEST_SLAB, _LARGEST_SLAB = 4 * MIB, 256 * MIB
_LEAST_ROOM = 8 * MIB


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
        limit: The most that the whole process may hold. Bytes as an int, `"8GiB"`, `"8 GB"`, `"80%"`
            of what is available, `"+256MiB"` above what is held now, or `"auto"`, which is `"80%"`.
        exact: Never tile, so that every bit of the results is plain PyTorch's.
        device: The device whose memory `limit` bounds. Only the CPU is supported. An operation on
            another device is an error, unless `device="cpu"` says that the process alone is meant.
        host_limit: A limit on the process. On the CPU it bounds the same memory, so the lower one holds.
        spill_dir: The folder for the spill file. By default, the temporary folder if it is on a real disk.

    Raises:
        ValueError: The limit cannot be read, or the device is not supported.
        BudgetError: On entering, if the process already holds too much.
        OSError: The spill folder cannot be used.
    """
    return Budget(limit, exact=exact, device=device, host_limit=host_limit, spill_dir=spill_dir)


def check_device(device: str | torch.device | None) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise ValueError(f'A budget cannot bound the memory of {device}. Use device="cpu", with the model there.')


@functools.cache
def engine() -> Engine:
    if sys.platform != "linux":
        raise OSError(f"A budget needs Linux, and this is {sys.platform}. On Windows, run it under WSL 2.")
    private.load_lazy_modules()
    return Engine()


@dataclass
class _Totals:
    peak_bytes: int = 0
    spilled_bytes: int = 0
    recomputed_ops: int = 0
    tiled_ops: int = 0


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
        stated = [parse_limit(limit)] + ([parse_limit(host_limit)] if host_limit != "auto" else [])
        check_device(device)
        self._names_cpu = device is not None
        host = engine().host
        self._spill_dir = choose_folder(spill_dir)
        host.spill_to(self._spill_dir)
        host.release_unused()
        held, available = host.used_bytes(), machine.available_bytes()
        binding = min(stated, key=lambda each: each.resolve(held, available))
        self.limit_bytes = binding.resolve(held, available)
        # A slab's size decides the rounding, so it follows from the limit as stated and not from a reading.
        scale = int(binding.amount) // 4 if binding.kind == "extra" else self.limit_bytes // 8
        self._slab_bytes = None if exact else min(max(2 ** scale.bit_length() // 2, _SMALLEST_SLAB), _LARGEST_SLAB)
        self._totals = _Totals()
        self._exits: dict[int, list[ExitStack]] = {}

    def __enter__(self) -> "Budget":
        with signals.deferred(deliver_at_end=False), ExitStack() as undo:
            undo.enter_context(keras_on_torch())
            _active.add(self)
            undo.callback(_active.remove, self)
            self._check_room()
            if not private.is_active(Interception):
                undo.enter_context(Interception(engine()))
            self._exits.setdefault(threading.get_ident(), []).append(undo.pop_all())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with signals.deferred():
            self._exits[threading.get_ident()].pop().close()

    def report(self) -> Report:
        """What the budget has done so far. It may be called inside the block too."""
        _active.settle_accounts()
        return Report(limit_bytes=self.limit_bytes, spill_dir=str(self._spill_dir), **vars(self._totals))

    def _check_room(self) -> None:
        pager = engine().pagers[engine().host.device]
        with engine().exclusively():
            if pager.can_fit(_LEAST_ROOM):
                return pager.make_room(_LEAST_ROOM)
        needed = pager.no_room(_LEAST_ROOM).needed_bytes
        raise BudgetError(
            f"The limit of {format_size(self.limit_bytes)} is too low: this process already holds "
            f"{format_size(pager.used_bytes())}, and the limit counts all of it, Python and torch too. "
            f'Raise it to "{needed // MIB}MiB" or more, state it as room above what is held ("+1GiB"), '
            "or load large things inside the budget.",
            needed,
        )


class _ActiveBudgets:
    """The budgets that are entered now. The strictest of their settings hold, and each counts all that happens."""

    def __init__(self) -> None:
        self._budgets: list[Budget] = []
        self._counted = _Totals()

    def add(self, budget: Budget) -> None:
        with engine().exclusively():
            engine().host.spill_to(budget._spill_dir)
            self.settle_accounts()
            self._budgets.append(budget)
            self._apply()
            if len(self._budgets) == 1:
                engine().host.open()

    def remove(self, budget: Budget) -> None:
        with engine().exclusively():
            self.settle_accounts()
            self._budgets.remove(budget)
            self._apply()
            if not self._budgets:
                engine().host.close()

    def settle_accounts(self) -> None:
        host = engine().host
        pager = engine().pagers[host.device]
        now = _Totals(
            host.high_water_bytes(), host.link.writes.nbytes, engine().recomputer.recomputed_ops, engine().tiled_ops
        )
        # The kernel's high-water mark is exact, but tells of this stretch only if it rose during it.
        peak = max(pager.used_bytes(), pager.peak_bytes, now.peak_bytes * (now.peak_bytes > self._counted.peak_bytes))
        for totals in {id(budget): budget._totals for budget in self._budgets}.values():
            totals.peak_bytes = max(totals.peak_bytes, peak)
            for name in ("spilled_bytes", "recomputed_ops", "tiled_ops"):
                setattr(totals, name, getattr(totals, name) + getattr(now, name) - getattr(self._counted, name))
        self._counted, pager.peak_bytes = now, 0

    def _apply(self) -> None:
        slabs = [budget._slab_bytes or 0 for budget in self._budgets]
        engine().settings = Settings(min(slabs, default=0) or None, all(budget._names_cpu for budget in self._budgets))
        engine().host.limit_bytes = min((budget.limit_bytes for budget in self._budgets), default=UNLIMITED)


_active = _ActiveBudgets()
