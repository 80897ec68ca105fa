"""Calling the hooks of a Keras dataset for every epoch up to the one that is wanted, since they often shuffle it."""

from outsize.data.loading.generators import Generators
from outsize.data.loading.settings import Settings


class EpochHooks:
    """Does nothing for a source that has no hooks.

    Attributes:
        epoch: The last that the dataset was told of. It cannot be taken back.
    """

    def __init__(self, settings: Settings) -> None:
        self._source, self._seed, self.epoch = settings.samples.source, settings.seed, -1
        self.exist = settings.samples.are_batches and hasattr(self._source, "on_epoch_end")

    def announce(self, epoch: int) -> None:
        if not self.exist:
            return
        generators = Generators.of_data(self._source)
        for each in range(self.epoch + 1, epoch + 1):
            with generators.seeded(f"{self._seed},{each},hooks"):
                if each:
                    self._source.on_epoch_end()
                self._source.on_epoch_begin()
        self.epoch = max(self.epoch, epoch)
