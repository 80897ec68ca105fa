"""What goes wrong with saved weights and runs."""

from outsize.runtime.errors import ErrorWithFix


class WeightsError(ErrorWithFix, ValueError):
    """A file of weights is missing or damaged, or does not suit the model."""


class RunFolderError(OSError):
    """The run folder cannot be written, or is another run's."""


class ExchangeError(OSError):
    """An exchange cannot be reached, read or written."""
