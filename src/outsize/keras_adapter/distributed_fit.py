"""Keras's own `fit`, in a script that several processes run, as one training."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from outsize.keras_adapter.distributed_steps import SharedSteps
from outsize.keras_adapter.models import is_keras
from outsize.memory.budget import Budget
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.rendezvous import joined
from outsize.runtime.log import logger
from outsize.training.progress import rank_lines

_WRITERS = ("CSVLogger", "TensorBoard")


def share_keras_fits(rank_info: RankInfo, scope: Budget, timeout: float) -> None:
    """From now on, and whenever the script comes to import Keras."""

    def adapt(keras: Any) -> None:
        keras.Model.fit = _shared_fit(keras.Model.fit, rank_info, scope, timeout)
        for name in ("save", "save_weights"):
            setattr(keras.Model, name, _whole_or_not_at_all(getattr(keras.Model, name), rank_info.rank))

    class AfterImport:
        """An import hook that adapts Keras once it has been imported."""

        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(name) if name == "keras" else None
            if spec:
                run = spec.loader.exec_module
                spec.loader.exec_module = lambda module: adapt(run(module) or module)
            return spec

    if "keras" in sys.modules:
        adapt(sys.modules["keras"])
    else:
        sys.meta_path.insert(0, AfterImport)


def _shared_fit(fit: Callable[..., Any], rank_info: RankInfo, scope: Budget, timeout: float) -> Callable[..., Any]:
    @functools.wraps(fit)
    def shared(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        if rank_info.rank and isinstance(callbacks := call.arguments.get("callbacks"), list | tuple):
            call.arguments["callbacks"] = [
                each for each in callbacks if not any(is_keras(each, kind) for kind in _WRITERS)
            ]
            for backup in [each for each in callbacks if is_keras(each, "BackupAndRestore")]:  # It still restores.
                backup._save_model = backup.on_train_end = lambda *args, **kwargs: None
        with joined(rank_info, timeout) as group, (steps := SharedSteps(group, model, scope)).installed():
            history = fit(*call.args, **call.kwargs)
            ranks = steps.accounts.ranks(group.gather(steps.accounts.figures(), "ending a fit"))
        if rank_info.rank == 0:
            logger.info("\n".join(rank_lines(ranks)))
        return history

    return shared


def _whole_or_not_at_all(save: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Each process writes the same file, so any may load it next, and none has to wait for another."""

    @functools.wraps(save)
    def saving(model: Any, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> Any:
        is_one_file = str(filepath).endswith((".keras", ".h5")) and "://" not in str(filepath)
        if not is_one_file or not overwrite or any(args) or kwargs.get("max_shard_size"):
            return None if rank else save(model, filepath, overwrite, *args, **kwargs)
        # Processes on different machines may have the same id.
        own = Path(filepath).with_name(f".{rank}-{os.getpid()}-{Path(filepath).name}")
        try:
            save(model, str(own), overwrite, *args, **kwargs)
            own.replace(filepath)
        finally:
            own.unlink(missing_ok=True)

    return saving
