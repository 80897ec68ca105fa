"""A run's checkpoints: a folder for each, which is written and synced before it gets its name."""

import errno
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outsize.runtime.durable import checked_json, json_with_checksum, sync_folder, whole_file
from outsize.weights import safetensors_file, state_tree
from outsize.weights.errors import RunFolderError, WeightsError
from outsize.weights.model_state import Weights

# Version 1 differs only in lacking some parts of the state.
FORMAT_VERSION = 2
FILES = WEIGHTS, _TENSORS, _STATE = "model.safetensors", "state.safetensors", "state.json"
# The one before the newest is what a damaged file falls back to.
_KEPT = 2
_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose checksums hold."""

    folder: Path
    _parts: dict[str, Any]
    _tensors: safetensors_file.File

    @property
    def weights_path(self) -> Path:
        return self.folder / WEIGHTS

    def has(self, part: str) -> bool:
        return part in self._parts

    def read(self, part: str, fresh: Any = None, *, without: Iterable[str] = ()) -> Any:
        """The tensors at or below the paths in `without` are not read."""
        unwanted = tuple(f"{part}/{path}/" for path in without)
        tensors = {name: each for name, each in self._tensors.tensors.items() if not f"{name}/".startswith(unwanted)}
        return state_tree.decode(self._parts[part], tensors, fresh)


def open_checkpoint(folder: Path, *, is_verified: bool = False) -> Checkpoint:
    """Raises `WeightsError` if it is damaged."""
    try:
        content = checked_json((folder / _STATE).read_bytes())
    except FileNotFoundError:
        content = None
    if content is None:
        raise WeightsError(f"{folder / _STATE} is missing or damaged.")
    if content["outsize.checkpoint"] not in (1, FORMAT_VERSION):
        raise RunFolderError(
            f"{folder} is of version {content['outsize.checkpoint']!r:.20}. Upgrade outsize to read it."
        )
    files = {name: safetensors_file.File(folder / name) for name in (WEIGHTS, _TENSORS)}
    for name, file in () if is_verified else files.items():
        file.require_checksum(content["files"][name])
    return Checkpoint(folder, content["state"], files[_TENSORS])


def write_checkpoint(folder: Path, weights: Weights, parts: Mapping[str, Any]) -> None:
    """Into a folder that is there."""
    encoder = state_tree.Encoder()
    state = {name: encoder.encode(part, f"/{name}") for name, part in parts.items()}
    files = {
        WEIGHTS: weights.save(folder / WEIGHTS),
        _TENSORS: safetensors_file.save(encoder.tensors, folder / _TENSORS),
    }
    with whole_file(folder / _STATE) as file:
        file.write(json_with_checksum({"outsize.checkpoint": FORMAT_VERSION, "files": files, "state": state}))
    sync_folder(folder)


class Checkpoints:
    """The checkpoints in a run's folder."""

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"

    def folders(self) -> list[Path]:
        """Newest first."""
        found = {each: _NAME.fullmatch(each.name) for each in self._root.glob("step-*")}
        numbers = {each: (int(name[1]), int(name[2] or 0)) for each, name in found.items() if name}
        return sorted(numbers, key=numbers.__getitem__, reverse=True)

    def set_aside(self, folder: Path) -> Path:
        """What is still sound in it may be worth something."""
        names = (self._root / f"damaged-{count}-{folder.name}" for count in range(1, 10**6))
        return folder.rename(next(name for name in names if not name.exists()))

    def save(self, step: int, weights: Weights, parts: Mapping[str, Any]) -> Path:
        """Gives its folder. On an `OSError`, the newest checkpoint is as it was."""
        try:
            saved = self._write(step, weights, parts)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(self.folders()) < _KEPT:
                raise
            self._prune(1)
            saved = self._write(step, weights, parts)
        self._prune(_KEPT)
        return saved

    def _write(self, step: int, weights: Weights, parts: Mapping[str, Any]) -> Path:
        partial = self._root / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            write_checkpoint(partial, weights, parts)
            folder = partial.rename(self._free_name(step))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sync_folder(self._root)
        return folder

    def _free_name(self, step: int) -> Path:
        """A step may be saved again, after its validation."""
        names = filter(None, (_NAME.fullmatch(folder.name) for folder in self.folders()))
        again = max((int(name[2] or 0) + 1 for name in names if int(name[1]) == step), default=0)
        return self._root / (f"step-{step:09}" + f"-{again}" * bool(again))

    def _prune(self, kept: int) -> None:
        for folder in self.folders()[kept:]:  # Renamed first, so that a kill leaves none that looks damaged.
            shutil.rmtree(self._root / ".old", ignore_errors=True)
            shutil.rmtree(folder.rename(self._root / ".old"), ignore_errors=True)
