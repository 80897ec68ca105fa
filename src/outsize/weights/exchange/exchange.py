"""`Exchange`."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import nn

from outsize.runtime.durable import link_or_copy, sync_folder
from outsize.weights import optimizer_state, safetensors_file
from outsize.weights.checkpoints import FILES, WEIGHTS, open_checkpoint, write_checkpoint
from outsize.weights.errors import WeightsError
from outsize.weights.exchange.catalog import Catalog
from outsize.weights.exchange.place import place_at
from outsize.weights.exchange.versions import Version, as_json, best_first, finite_score
from outsize.weights.loading import load_weights
from outsize.weights.model_state import Weights

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.0
_LONGEST_NAME, _LONGEST_LEASE = 200, 10**8


class Unreadable(WeightsError):
    """A version has been pruned, or is damaged."""


class Exchange:
    """Versions of weights in a folder or a bucket, for any number of writers and readers.

    ```python
    exchange = outsize.Exchange("s3://bucket/unet")
    exchange.publish(model, score=dice)  # In one process,
    version = exchange.latest(model)  # and in another.
    ```

    A reader never sees half a version, nor loses one while it reads. Any of them may be killed at any moment.

    Args:
        url: A folder, or a URL of fsspec.
        keep: Publishing prunes the versions of the same name to this many and the best one. `None` keeps all.
        lease: In seconds. What a process on another machine was using is freed this long after its death.
        storage_options: For fsspec, such as credentials.

    Raises:
        OSError: From any method, if the store cannot be reached.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        lease: float = 120,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"`keep` is a whole number of at least 1, or None to keep all, not {keep!r:.60}.")
        if not isinstance(lease, int | float) or not 1 <= lease <= _LONGEST_LEASE:
            raise ValueError(f"`lease` is a number of seconds, at least 1, not {lease!r:.60}.")
        self.keep, self.catalog = keep, Catalog(place_at(url, storage_options or {}), lease)

    def __repr__(self) -> str:
        return f"Exchange({str(self.catalog.place)!r})"

    def publish(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        score: float | None = None,
        higher_is_better: bool = True,
        settings: Mapping[str, Any] | None = None,
        step: int = 0,
        name: str = "",
        details: Mapping[str, Any] | None = None,
    ) -> Version:
        """Add a version, a piece at a time and wherever the model is.

        Args:
            model: A torch module or a Keras model.
            optimizer: One of torch or Keras, whose state goes with the weights.
            score: What `best` goes by.
            higher_is_better: False for a loss.
            settings: Plain data, such as the learning rate.
            step: How far the training has come.
            name: Of this writer. Each name is pruned by itself.
            details: More plain data.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"`publish` takes a model, not an object of type {type(model).__name__}.")
        if not isinstance(name, str) or len(name) > _LONGEST_NAME:
            raise ValueError(f"`name` is text of at most {_LONGEST_NAME} characters, not {name!r:.60}.")
        if not hasattr(step, "__index__"):
            raise TypeError(f"`step` is a whole number, not {step!r:.60}.")
        draft = Version(
            number=0,
            token="",
            name=name,
            step=int(step),
            score=finite_score(score),
            higher_is_better=bool(higher_is_better),
            settings=as_json("settings", settings),
            details=as_json("details", details),
        )
        parts = {} if optimizer is None else {"learner": {"optimizer": optimizer_state.state_of(optimizer)}}
        return publish_checkpoint(self, draft, Weights.of(model, draft.step), parts)

    def versions(self, *, name: str | None = None) -> list[Version]:
        """All that are there, or those of one name, oldest first."""
        return [each for each in self.catalog.versions() if name in (None, each.name)]

    def latest(
        self, model: nn.Module | None = None, optimizer: Any = None, *, name: str | None = None
    ) -> Version | None:
        """The newest version, or `None` if there is none yet.

        Args:
            model: Gets the weights. A version that turns out to be damaged is passed over, with a warning.
            optimizer: Gets its state, with the learning rate.
            name: Look only at this writer's versions.
        """
        return self._first_sound(lambda: self.versions(name=name)[::-1], model, optimizer)

    def best(self, model: nn.Module | None = None, optimizer: Any = None, *, name: str | None = None) -> Version | None:
        """As `latest`, but the one with the best score. Versions without a score do not count."""

        def ranked() -> list[Version]:
            found = best_first(self.versions(name=name))
            if len({each.higher_is_better for each in found}) > 1:
                raise ValueError(f"In {self}, higher is better for some scores and lower for others. Give a `name`.")
            return found

        return self._first_sound(ranked, model, optimizer)

    def wait(
        self,
        model: nn.Module | None = None,
        optimizer: Any = None,
        *,
        after: Version | None = None,
        name: str | None = None,
        timeout: float | timedelta | None = None,
    ) -> Version | None:
        """As `latest`, once there is a version that is newer than `after`.

        Args:
            model: As for `latest`, as are `optimizer` and `name`.
            after: By default any version will do.
            timeout: Give `None` after this many seconds. By default it waits for ever.
        """

        def newer() -> list[Version]:
            return [each for each in reversed(self.versions(name=name)) if after is None or each > after]

        if not isinstance(after, Version | None):
            raise TypeError(f"`after` is a version that the exchange has given, not {after!r:.60}.")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline, pause = time.monotonic() + (math.inf if seconds is None else seconds), _FIRST_PAUSE_SECONDS
        damaged: set[Version] = set()
        while not (found := self._first_sound(newer, model, optimizer, damaged)) and time.monotonic() < deadline:
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        return found

    def load(self, version: Version, model: nn.Module, optimizer: Any = None) -> None:
        """Give the model, and the optimizer, the state of one version. That includes the learning rate.

        Raises:
            WeightsError: The version has been pruned, is damaged, or does not fit.
        """
        if optimizer is None:
            with self._opened(version, (WEIGHTS,)) as folder:
                load_weights(model, folder / WEIGHTS)
            return
        with self.open(version) as folder:
            if not (checkpoint := open_checkpoint(folder, is_verified=True)).has("learner"):
                raise WeightsError(f"Version {version.number} was published without an optimizer. Leave that out.")
            restore = optimizer_state.restorer(optimizer, model, checkpoint.read("learner")["optimizer"])
            load_weights(model, folder / WEIGHTS)
            restore()

    def restore(self, version: Version) -> Version:
        """Publish an earlier version again, so that it is the latest, and give the new version."""
        with self.open(version) as source:

            def write(folder: Path) -> None:
                for name in FILES:
                    link_or_copy(source / name, folder / name)
                sync_folder(folder)

            return self.catalog.add(version, write, self.keep)

    @contextmanager
    def open(self, version: Version) -> Iterator[Path]:
        """A local folder with the version's checkpoint, which stays until the block ends. `average` takes it."""
        with self._opened(version, FILES) as folder:
            yield folder

    @contextmanager
    def _opened(self, version: Version, names: tuple[str, ...]) -> Iterator[Path]:
        if not isinstance(version, Version):
            raise TypeError(f"Give a version from `versions`, `latest` or `best`, not {version!r:.60}.")
        with self.catalog.files_of(version, names) as folder:
            if folder is None:
                raise Unreadable(f"Version {version.number} has been pruned from {self}. Raise the writers' `keep`.")
            try:
                if names == FILES:
                    open_checkpoint(folder)
                else:
                    (file := safetensors_file.File(folder / WEIGHTS)).require_checksum(file.checksum or "")
            except (WeightsError, FileNotFoundError):
                raise Unreadable(f"Version {version.number} in {self} is damaged.") from None
            try:
                yield folder
            except (WeightsError, FileNotFoundError):
                if not folder.exists():  # Only one who could not hold it gets here.
                    raise Unreadable(f"Version {version.number} was pruned from {self} while it was read.") from None
                raise

    def _first_sound(
        self,
        ranked: Callable[[], list[Version]],
        model: nn.Module | None,
        optimizer: Any,
        damaged: set[Version] | None = None,
    ) -> Version | None:
        damaged = set() if damaged is None else damaged
        if not isinstance(model, nn.Module) and (model is not None or optimizer is not None):
            raise TypeError(f"The first argument is the model to load the weights into, not {model!r:.60}.")
        while version := next((each for each in ranked() if each not in damaged), None):
            try:
                if model is not None:
                    self.load(version, model, optimizer)
                return version
            except Unreadable as error:
                if self.catalog.has(version):
                    damaged.add(version)
                    warnings.warn(f"{error} It is passed over.", stacklevel=3)
        return None


def publish_checkpoint(exchange: Exchange, draft: Version, weights: Weights, parts: Mapping[str, Any]) -> Version:
    return exchange.catalog.add(draft, lambda folder: write_checkpoint(folder, weights, parts), exchange.keep)


def exchange_at(given: "Exchange | str | os.PathLike[str]") -> Exchange:
    return given if isinstance(given, Exchange) else Exchange(given)
