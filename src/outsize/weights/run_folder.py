"""The folder that a run saves into."""

import tempfile
from pathlib import Path

_WEIGHTS_FILE = "model.safetensors"


class RunFolderError(OSError):
    """The run folder cannot be written, or is another run's."""


def claim_weights_path(run_dir: Path) -> Path:
    """The path for the trained model, once it is known that it can be written there."""
    path = run_dir / _WEIGHTS_FILE
    try:
        is_taken = path.exists()
        run_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=run_dir).close()
    except OSError as error:
        raise RunFolderError(f"Cannot write in the run folder {run_dir}: {error.strerror}. Choose another.") from None
    if is_taken:
        raise RunFolderError(
            f"{path} holds an earlier run's model. Give another `run_dir` (`--run-dir`), or delete that file."
        )
    return path
