"""Calling the hooks of a Keras dataset for every epoch up to the one that is wanted, since they often shuffle it."""

import weakref
from dataclasses import dataclass

from outsize.data.errors import DataError
from outsize.data.loading.placement import contents_of
from outsize.data.loading.settings import Settings
from outsize.runtime.rng import Generators


@dataclass
class _Progress:
    """The last epoch that a dataset was told of, by any loader, and whether its hooks have ever changed it."""

    epoch: int = -1
    has_changed: bool = False


# By the dataset's id. A run that is resumed in the same process has a new loader and the old dataset.
_PROGRESS: dict[int, _Progress] = {}


class EpochHooks:
    """Calls a dataset's `on_epoch_begin` and `on_epoch_end`, if it has them.

    Attributes:
        epoch: The last that this loader has begun.
    """

    def __init__(self, settings: Settings) -> None:
        self._source, self._seed, self.epoch = settings.samples.source, settings.seed, -1
        self.exist = settings.samples.are_batches and hasattr(self._source, "on_epoch_end")

    def announce(self, epoch: int, batch: int = 0) -> None:
        if not self.exist:
            return
        progress = self._progress()
        if epoch < progress.epoch and batch and progress.has_changed:
            raise DataError(
                f"The PyDataset has changed itself for epoch {progress.epoch + 1}, so the rest of epoch {epoch + 1} "
                "would repeat some samples and miss others. Make the dataset anew, and go on with that."
            )
        # A second run on a used dataset still has its hooks called between its epochs.
        last = self.epoch if 0 <= self.epoch < epoch <= progress.epoch else progress.epoch
        generators = Generators.of_data(self._source)
        for each in range(last + 1, epoch + 1):
            before = contents_of(self._source) if each and not progress.has_changed else None
            with generators.seeded(f"{self._seed},{each},hooks"):
                if each:
                    self._source.on_epoch_end()
                self._source.on_epoch_begin()
            progress.epoch = each
            progress.has_changed |= before is not None and before != contents_of(self._source)
        self.epoch = epoch

    def _progress(self) -> _Progress:
        dataset = getattr(self._source.on_epoch_end, "__self__", self._source)
        if id(dataset) not in _PROGRESS:
            _PROGRESS[id(dataset)] = _Progress()
            weakref.finalize(dataset, _PROGRESS.pop, id(dataset))
        return _PROGRESS[id(dataset)]
