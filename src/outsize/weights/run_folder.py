"""The folder that a run saves into."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from outsize.runtime.durable import remove_abandoned
from outsize.weights.checkpoints import WEIGHTS, Checkpoints
from outsize.weights.errors import RunFolderError

BEST, KERAS, LOG, CHART = "best.safetensors", "model.keras", "log.jsonl", "progress.svg"
PRETRAINED = "pretrained"
IN_A_KERAS_ARCHIVE = "model.weights.h5"
BEST_ATTRIBUTES = "best.attributes"


@contextmanager
def claimed(run_dir: Path, wait_seconds: float = 0) -> Iterator[None]:
    """For this run alone. The system lets go of the lock when the process ends, however it does."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=run_dir).close()
        is_foreign = not Checkpoints(run_dir).folders() and (run_dir / WEIGHTS).exists()
        lock = None if is_foreign else filelock.FileLock(run_dir / ".lock", timeout=wait_seconds).acquire()
    except filelock.Timeout:
        raise RunFolderError(
            f"Another run is using {run_dir}. Wait for it, or give another `run_dir` (`--run-dir`)."
        ) from None
    except OSError as error:
        raise RunFolderError(f"Cannot write in the run folder {run_dir}: {error.strerror}. Choose another.") from None
    if lock is None:
        raise RunFolderError(
            f"{run_dir / WEIGHTS} holds an earlier run's model, and there is no checkpoint to go on from. "
            "Give another `run_dir` (`--run-dir`), or delete that file. `load_weights` starts a new run from it."
        )
    with lock:
        remove_abandoned(run_dir, of_any_writer=True)
        yield
