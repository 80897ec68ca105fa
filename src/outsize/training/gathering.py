"""Bringing together for the first process to save what several hold. It goes through files, a piece at a time."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from outsize.training.team import Team
from outsize.weights import safetensors_file, state_tree
from outsize.weights.errors import RunFolderError
from outsize.weights.model_state import Weights

NOT_SHARED = "Every machine has to see the same `run_dir`: put it on shared storage."


class Gatherer:
    def __init__(self, team: Team, run_dir: Path) -> None:
        self._team, self._folder = team, run_dir / ".parts"

    def check_folder(self) -> None:
        """Now, and not at the first checkpoint."""
        if self._team.is_split:
            with self.tidily():
                self._team.by_leader(lambda: self._folder.mkdir(exist_ok=True))
                if not all(seen := self._team.gather(self._folder.exists())):
                    raise RunFolderError(f"Rank {seen.index(False)} does not see {self._folder.parent}. {NOT_SHARED}")

    def own(self, weights: Weights) -> Weights:
        """Those that this process has to supply."""
        holders = {name: self._team.holder_of(tensor) or 0 for name, tensor in weights.tensors.items()}
        own = {name: tensor for name, tensor in weights.tensors.items() if holders[name] == self._team.rank}
        return Weights(own, weights.metadata)

    def weights(self, own: Weights) -> Weights:
        return Weights(self._tensors("weights", own.tensors), own.metadata) if self._team.is_split else own

    def state(self, name: str, state: Any) -> Any:
        if not self._team.is_split:
            return state
        encoder = state_tree.Encoder()
        tree = state_tree.merged(self._team.gather(encoder.encode(state, f"/{name}")))
        return state_tree.Encoded(tree, self._tensors(name, encoder.tensors))

    def of_each(self, name: str, state: Any) -> Any:
        """A list with each process's."""
        if self._team.size == 1:
            return [state]
        encoder = state_tree.Encoder()
        trees = self._team.gather(encoder.encode(state, f"/{name}/{self._team.rank}"))
        has_tensors = any(self._team.gather(bool(encoder.tensors))[1:])
        return state_tree.Encoded(trees, self._tensors(name, encoder.tensors) if has_tensors else encoder.tensors)

    @contextmanager
    def tidily(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._team.size > 1 and not self._team.rank:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _tensors(self, name: str, own: Mapping[str, Tensor]) -> dict[str, Any]:
        team, failure, found = self._team, None, dict[str, Any](own)
        paths = [self._folder / f"{name}-{rank}.safetensors" for rank in range(team.size)]
        team.gather(None)  # The first process has tidied up.
        try:
            if team.rank:
                self._folder.mkdir(exist_ok=True)
                safetensors_file.save(own, paths[team.rank])
        except OSError as error:
            failure = [error.errno, error.strerror]
        if failure := next(filter(None, team.gather(failure)), None):
            raise OSError(*failure)
        for path in [] if team.rank else paths[1:]:
            found = safetensors_file.File(path).tensors | found
        return found
