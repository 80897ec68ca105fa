"""How a Python process becomes a member. Every Python of the job imports this as it starts, so it imports little."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from outsize.runtime.imports import ImportHook, when_imported
from outsize.supervisor.messages import VARIABLE, Settings

if TYPE_CHECKING:
    from outsize.supervisor.member import Membership

_BYTES_TO_IMPORT_TORCH = 320 * 2**20


def join_when_torch_is_imported() -> None:
    if text := os.environ.get(VARIABLE):
        _Joining(Settings(*json.loads(text)))


class _Joining:
    """Enters the job's budget as soon as torch is imported, and no module of outsize is in the middle of its import."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._depth, self._until_exit = settings, 0, ExitStack()
        self._membership: Membership | None = None
        self._hook = ImportHook(lambda name: name == "torch" or name.startswith("outsize."), self._importing)
        self._hook.install()
        when_imported("multiprocessing.process", self._keep_temporary_files_with_the_job)
        atexit.register(gc.unfreeze)  # Or the script's globals would never die, and its open files not be flushed.
        atexit.register(self._until_exit.close)  # Now, so that it comes after all of the program's own.

    def _keep_temporary_files_with_the_job(self, module: ModuleType) -> None:
        """A worker that is killed would leave the folder of its socket behind."""
        module.current_process()._config.setdefault("tempdir", self._settings.folder)

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        self._depth += 1
        try:
            with self._starting() if name == "torch" else ExitStack():
                yield
        finally:
            self._depth -= 1
        if self._membership and "torch" in sys.modules and not self._depth:
            self._hook.remove()
            with _hidden_from_the_collector():
                self._enter(self._membership)

    @contextmanager
    def _starting(self) -> Iterator[None]:
        from outsize.memory.tiers.system import held_bytes
        from outsize.supervisor.member import Membership

        self._membership = Membership(self._settings.address)
        self._membership.tell(asks_for=held_bytes() + _BYTES_TO_IMPORT_TORCH, is_needed=True)
        with _hidden_from_the_collector():
            yield

    def _enter(self, membership: "Membership") -> None:
        import dataclasses
        import threading

        from outsize.memory.budget import budget, checked_device
        from outsize.memory.dispatch.engine import CPU, engine
        from outsize.memory.errors import BudgetError, SpillError
        from outsize.memory.tiers.system import held_bytes

        settings, host = self._settings, engine().host
        try:
            # Only a process that uses a GPU is to make a context on it.
            is_for_gpus = settings.device is not None and checked_device(settings.device) != CPU
            limit = settings.host_limit if is_for_gpus else settings.memory
            scope = budget(
                limit,
                exact=settings.exact,
                device="cpu" if settings.device else None,
                host_limit=settings.host_limit,
                spill_dir=settings.spill_dir,
            )
            scope.leave_others_to_a_supervisor(settings.memory if is_for_gpus else None)
            membership.tell(margin_bytes=host.largest_margin)
            engine().host_pager.share.supervisor = membership
            membership.describe = lambda: {
                "is_on_gpu": scope.device != CPU,
                "margin_bytes": host.margin,
                "written_bytes": host.link.writes.nbytes,
                "read_bytes": host.link.reads.nbytes,
            }
            self._until_exit.callback(lambda: membership.tell(report=dataclasses.asdict(scope.report())))
            scope.__enter__()
            membership.tell(stage="running", fixed_bytes=held_bytes())
        except (BudgetError, SpillError, ValueError, RuntimeError) as error:
            membership.tell(error=str(error))
            os._exit(1)
        if threading.current_thread() is threading.main_thread():  # Only the thread that has entered can leave.
            self._until_exit.callback(scope.__exit__, None, None, None)


@contextmanager
def _hidden_from_the_collector() -> Iterator[None]:
    """Its walks through torch's modules take two fifths of a start, and make forked workers copy their pages."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
