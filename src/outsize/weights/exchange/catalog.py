"""Which versions there are, and the order of writing, reading and deleting that needs no lock.

A writer holds its token, stores the files, writes the manifest and lets go. A reader holds the token, and only then
checks that the manifest is still there. Pruning deletes manifests. Files go only if their token is, in this order, not
held, not in a manifest, and still not held: the first look rules out a writer, and the last one a reader.
"""

import dataclasses
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from outsize.weights.errors import ExchangeError
from outsize.weights.exchange.holds import Lease
from outsize.weights.exchange.place import Place
from outsize.weights.exchange.versions import (
    LARGEST_MANIFEST,
    MANIFEST,
    TOKEN,
    Version,
    best_first,
    manifest_of,
    version_in,
)

_MANIFESTS, _FILES = "versions", "files"
_TRIES_TO_PUBLISH = 3


class Catalog:
    """The versions in one folder or bucket."""

    def __init__(self, place: Place, lease_seconds: float) -> None:
        self.place, self.lease_seconds = place, lease_seconds
        self._known: dict[str, Version] = {}  # A manifest never changes.

    def versions(self) -> list[Version]:
        """Oldest first."""
        while True:
            names, known = self._manifests(), dict(self._known)
            try:
                for name in names - known.keys():
                    if version := version_in(self.place.read(f"{_MANIFESTS}/{name}", LARGEST_MANIFEST), name):
                        known[name] = version
            except FileNotFoundError:
                if name in self._manifests():
                    raise ExchangeError(f"{self.place} lists {name}, which cannot be read. Delete it.") from None
                self._known = known
                continue  # It was pruned, so there is a newer one that the list lacks.
            self._known = found = {name: known[name] for name in names & known.keys()}
            return sorted(found.values())

    def has(self, version: Version) -> bool:
        with suppress(FileNotFoundError):
            self.place.modified(f"{_MANIFESTS}/{version.id}.json")
            return True
        return False

    def hold(self, key: str) -> AbstractContextManager[Lease]:
        return Lease(self.place, key, self.lease_seconds).taken()

    def add(self, draft: Version, write: Callable[[Path], object], keep: int | None) -> Version:
        """It gets its number, token and time here."""
        for _ in range(_TRIES_TO_PUBLISH):
            with self.hold(token := secrets.token_hex(8)) as hold:
                self._store(token, write)
                number = max((int(name.partition("-")[0]) for name in self._manifests()), default=0) + 1
                version = dataclasses.replace(draft, number=number, token=token, time=time.time())
                hold.renew()
                if hold.has_lapsed:  # Its files may have been taken for a dead writer's.
                    continue
                self.place.write(f"{_MANIFESTS}/{version.id}.json", manifest_of(version))
                with suppress(OSError):  # It is published all the same, and the next writer prunes.
                    self._prune(version.name, keep)
                    self._delete_unused_files(hold)
                return version
        raise ExchangeError(f"Publishing to {self.place} keeps stalling for a whole lease. Give a longer `lease`.")

    @contextmanager
    def files_of(self, version: Version, names: Sequence[str]) -> Iterator[Path | None]:
        """A local folder with them, or `None` if the version has been pruned."""
        with ExitStack() as stack:
            with suppress(ExchangeError):  # One who may not write reads without a hold.
                stack.enter_context(self.hold(version.token))
            is_there = self.has(version)
            yield stack.enter_context(self.place.fetched(f"{_FILES}/{version.token}", names)) if is_there else None

    def _manifests(self) -> set[str]:
        return set(filter(MANIFEST.fullmatch, self.place.names(_MANIFESTS)))

    def _store(self, token: str, write: Callable[[Path], object]) -> None:
        try:
            with self.place.storing(f"{_FILES}/{token}") as folder:
                write(folder)
        except BaseException:
            with suppress(OSError):
                self.place.delete_folder(f"{_FILES}/{token}")
            raise

    def _prune(self, name: str, keep: int | None) -> None:
        if keep is None:
            return
        own, by_direction = [each for each in self.versions() if each.name == name], defaultdict(list)
        for version in best_first(own):
            by_direction[version.higher_is_better].append(version)
        for version in set(own[:-keep]) - {ranked[0] for ranked in by_direction.values()}:
            self.place.delete(f"{_MANIFESTS}/{version.id}.json")

    def _delete_unused_files(self, own: Lease) -> None:
        stored = set(filter(TOKEN.fullmatch, self.place.names(_FILES)))
        unused = stored - own.keys_of_others()
        names = self.place.names(_MANIFESTS)
        unused -= {match[2] for match in map(MANIFEST.fullmatch, names) if match}
        for token in unused and unused - own.keys_of_others():
            for name in (name for name in names if token in name):  # Half a manifest, of a writer that was killed.
                self.place.delete(f"{_MANIFESTS}/{name}")
            self.place.delete_folder(f"{_FILES}/{token}")
