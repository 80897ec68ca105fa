"""Picking up new weights from a run folder or an exchange. They are fetched and checked aside, and then swapped in."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, Protocol

from outsize.runtime.durable import link_or_copy
from outsize.runtime.log import logger
from outsize.serving.inference.batching import Batcher
from outsize.serving.inference.metrics import Metrics
from outsize.serving.loaded_model import module_of
from outsize.serving.loading import version_of, weights_in
from outsize.training.non_finite import spoiled_weights
from outsize.weights import run_folder, safetensors_file
from outsize.weights.checkpoints import WEIGHTS, Checkpoints
from outsize.weights.errors import WeightsError
from outsize.weights.exchange.exchange import Exchange
from outsize.weights.exchange.versions import Version
from outsize.weights.loading import load_weights
from outsize.weights.model_state import Weights

_SECONDS_BETWEEN_LOOKS = 0.25


class WeightSource(Protocol):
    """Where new weights come from."""

    def newest(self) -> object | None:
        """A mark that changes when the weights do."""

    def fetch(self, mark: object, path: Path) -> str:
        """Gives their version."""


class FromRun:
    """A run's best weights, or those of its newest checkpoint."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def newest(self) -> object | None:
        files = [self._run_dir / run_folder.BEST, *Checkpoints(self._run_dir).folders()]
        return next(((each.name, each.stat().st_mtime_ns) for each in files if each.exists()), None)

    def fetch(self, mark: object, path: Path) -> str:
        link_or_copy(weights_in(self._run_dir), path)
        return version_of(path)


class FromExchange:
    """An exchange's latest version."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def newest(self) -> object | None:
        return self._exchange.latest()

    def fetch(self, mark: object, path: Path) -> str:
        assert isinstance(mark, Version)
        with self._exchange.open(mark) as folder:
            link_or_copy(folder / WEIGHTS, path)
        return str(mark.number)


class FromEither:
    """A run or an exchange: a folder that is still empty may become either."""

    def __init__(self, url: str) -> None:
        self._url, self._exchange = url, FromExchange(Exchange(url))

    def newest(self) -> object | None:
        return self._exchange.newest() or (None if "://" in self._url else FromRun(Path(self._url)).newest())

    def fetch(self, mark: object, path: Path) -> str:
        return (self._exchange if isinstance(mark, Version) else FromRun(Path(self._url))).fetch(mark, path)


class Follower:
    """Polls a source, and puts its new weights into the live model."""

    def __init__(self, origin: WeightSource, batcher: Batcher, metrics: Metrics, folder: Path) -> None:
        self._origin, self._batcher, self._metrics = origin, batcher, metrics
        self._model, self._mark = module_of(batcher.predictor, "Following"), object()
        self._live, self._next, self._lock = folder / "live.safetensors", folder / "next.safetensors", threading.Lock()
        self._said = ""
        Weights.of(self._model, 0).save(self._live)

    def catch_up(self, *, is_serving: bool = True) -> None:
        """Weights that are damaged, do not fit or are not finite are passed over."""
        with self._lock, self._telling():
            if (mark := self._origin.newest()) is None:
                raise WeightsError("There are no weights to follow yet.")
            if mark == self._mark:
                return
            with suppress(FileNotFoundError):  # It was pruned just now, so there is a newer one.
                try:
                    version = self._origin.fetch(mark, self._next)
                    safetensors_file.File(self._next).verify()
                    if is_serving:
                        self._batcher.between_batches(lambda: self._swap(version))
                    else:
                        self._swap(version)
                except WeightsError:
                    self._mark = mark
                    raise
                self._mark = mark

    def run(self) -> NoReturn:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self.catch_up()

    def _swap(self, version: str) -> None:
        predictor = self._batcher.predictor
        load_weights(self._model, self._next)
        if spoiled_weights(self._model):
            load_weights(self._model, self._live)
            raise WeightsError(f"Version {version} has weights that are not finite.")
        self._next.replace(self._live)
        predictor.version = version
        self._metrics.version.set(int(version))
        logger.info(f"Version {version} is live.")

    @contextmanager
    def _telling(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it is, the next weights may be sound.
            if str(error) != self._said:
                self._said = str(error)
                logger.warning(f"Version {self._batcher.predictor.version} stays live. {error}")
