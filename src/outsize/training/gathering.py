"""Bringing together for the first process to save what several hold. It goes through files, a piece at a time."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from outsize.runtime import private
from outsize.training.strategy import Strategy
from outsize.weights import safetensors_file, shard_files, state_tree
from outsize.weights.errors import RunFolderError
from outsize.weights.model_state import Weights
from outsize.weights.shard_files import Shard

NOT_SHARED = "Every machine has to see the same `run_dir`: put it on shared storage."


class Gatherer:
    """Brings tensors from all ranks to the first."""

    def __init__(self, strategy: Strategy, run_dir: Path) -> None:
        self._strategy, self._folder = strategy, run_dir / ".parts"
        self._sharded_weights: dict[str, Shard] = {}

    def check_folder(self) -> None:
        """Now, and not at the first checkpoint."""
        if self._strategy.is_split:
            with self.tidily():
                self._strategy.by_leader(lambda: self._folder.mkdir(exist_ok=True))
                if not all(seen := self._strategy.gather(self._folder.exists())):
                    raise RunFolderError(f"Rank {seen.index(False)} does not see {self._folder.parent}. {NOT_SHARED}")

    def own(self, weights: Weights) -> Weights:
        """Those that this process has to supply."""
        if self._strategy.is_split:
            weights = weights.named_as(*self._strategy.by_leader(lambda: (weights.aliases(), weights.metadata)))
        strategy, self._sharded_weights = self._strategy, _shards_among(weights.tensors, self._strategy.shards())
        own = {
            name: tensor
            for name, tensor in weights.tensors.items()
            if name in self._sharded_weights or (strategy.holder_of(tensor) or 0) == strategy.rank
        }
        return Weights(own, weights.metadata)

    def weights(self, own: Weights) -> Weights:
        if not self._strategy.is_split:
            return own
        return Weights(self._tensors("weights", own.tensors, self._sharded_weights), own.metadata)

    def state(self, name: str, state: Any) -> Any:
        if not self._strategy.is_split:
            return state
        shards = self._strategy.shards()

        def order_of(tensor: Tensor) -> Iterable[int]:
            shard = shards.get(private.storage_id(tensor.untyped_storage()))
            return range(len(shard.shape)) if shard else tensor.dim_order()

        encoder = state_tree.Encoder(order_of)
        tree = state_tree.merged(self._strategy.gather(encoder.encode(state, f"/{name}")))
        return state_tree.EncodedTree(
            tree, self._tensors(name, encoder.tensors, _shards_among(encoder.tensors, shards))
        )

    def of_each(self, name: str, state: Any) -> Any:
        """A list with each process's."""
        if self._strategy.size == 1:
            return [state]
        encoder = state_tree.Encoder()
        trees = self._strategy.gather(encoder.encode(state, f"/{name}/{self._strategy.rank}"))
        has_tensors = any(self._strategy.gather(bool(encoder.tensors))[1:])
        return state_tree.EncodedTree(
            trees, self._tensors(name, encoder.tensors, {}) if has_tensors else encoder.tensors
        )

    @contextmanager
    def tidily(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._strategy.size > 1 and not self._strategy.rank:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _tensors(self, name: str, own: Mapping[str, Tensor], shards: Mapping[str, Shard]) -> dict[str, Any]:
        strategy, failure, found = self._strategy, None, dict[str, Any](own)
        paths = [self._folder / f"{name}-{rank}.safetensors" for rank in range(strategy.size)]
        strategy.gather(None)  # The first process has tidied up.
        try:
            if shards:
                shard_files.write(own, shards, paths[strategy.rank].with_suffix(""))
            if strategy.rank:
                self._folder.mkdir(exist_ok=True)
                safetensors_file.save({key: own[key] for key in own if key not in shards}, paths[strategy.rank])
        except OSError as error:
            failure = [error.errno, error.strerror]
        if failure := next(filter(None, strategy.gather(failure)), None):
            raise OSError(*failure)
        for path in [] if strategy.rank else paths[1:]:
            found = safetensors_file.File(path).tensors | found
        return found if strategy.rank else found | shard_files.joined([each.with_suffix("") for each in paths], shards)


def _shards_among(tensors: Mapping[str, Any], shards: dict[int, Shard]) -> dict[str, Shard]:
    keys = {name: private.storage_id(each.untyped_storage()) for name, each in tensors.items() if shards}
    return {name: shards[key] for name, key in keys.items() if key in shards}
