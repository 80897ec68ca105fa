"""Bringing together for the first process to save what several hold. It goes through files, a piece at a time."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from outsize.training.strategy import Strategy
from outsize.weights import safetensors_file, state_tree
from outsize.weights.errors import RunFolderError
from outsize.weights.model_state import Weights

NOT_SHARED = "Every machine has to see the same `run_dir`: put it on shared storage."


class Gatherer:
    """Brings tensors from all ranks to the first."""

    def __init__(self, strategy: Strategy, run_dir: Path) -> None:
        self._strategy, self._folder = strategy, run_dir / ".parts"

    def check_folder(self) -> None:
        """Now, and not at the first checkpoint."""
        if self._strategy.is_split:
            with self.tidily():
                self._strategy.by_leader(lambda: self._folder.mkdir(exist_ok=True))
                if not all(seen := self._strategy.gather(self._folder.exists())):
                    raise RunFolderError(f"Rank {seen.index(False)} does not see {self._folder.parent}. {NOT_SHARED}")

    def own(self, weights: Weights) -> Weights:
        """Those that this process has to supply."""
        holders = {name: self._strategy.holder_of(tensor) or 0 for name, tensor in weights.tensors.items()}
        own = {name: tensor for name, tensor in weights.tensors.items() if holders[name] == self._strategy.rank}
        return Weights(own, weights.metadata)

    def weights(self, own: Weights) -> Weights:
        return Weights(self._tensors("weights", own.tensors), own.metadata) if self._strategy.is_split else own

    def state(self, name: str, state: Any) -> Any:
        if not self._strategy.is_split:
            return state
        encoder = state_tree.Encoder()
        tree = state_tree.merged(self._strategy.gather(encoder.encode(state, f"/{name}")))
        return state_tree.EncodedTree(tree, self._tensors(name, encoder.tensors))

    def of_each(self, name: str, state: Any) -> Any:
        """A list with each process's."""
        if self._strategy.size == 1:
            return [state]
        encoder = state_tree.Encoder()
        trees = self._strategy.gather(encoder.encode(state, f"/{name}/{self._strategy.rank}"))
        has_tensors = any(self._strategy.gather(bool(encoder.tensors))[1:])
        return state_tree.EncodedTree(trees, self._tensors(name, encoder.tensors) if has_tensors else encoder.tensors)

    @contextmanager
    def tidily(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._strategy.size > 1 and not self._strategy.rank:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _tensors(self, name: str, own: Mapping[str, Tensor]) -> dict[str, Any]:
        strategy, failure, found = self._strategy, None, dict[str, Any](own)
        paths = [self._folder / f"{name}-{rank}.safetensors" for rank in range(strategy.size)]
        strategy.gather(None)  # The first process has tidied up.
        try:
            if strategy.rank:
                self._folder.mkdir(exist_ok=True)
                safetensors_file.save(own, paths[strategy.rank])
        except OSError as error:
            failure = [error.errno, error.strerror]
        if failure := next(filter(None, strategy.gather(failure)), None):
            raise OSError(*failure)
        for path in [] if strategy.rank else paths[1:]:
            found = safetensors_file.File(path).tensors | found
        return found
