"""Reading a pack: WebDataset shards, an index for each, and a manifest."""

import bisect
import itertools
import json
import re
from typing import Any

import google_crc32c

from outsize.data.errors import DataError
from outsize.data.formats.npy import decode_npy
from outsize.data.formats.pack_encoding import decode
from outsize.data.formats.reader import Reader, check_size, parsing
from outsize.data.padding import Padding
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

VERSION = 1
# The manifest has the second name until the last shard is written.
MANIFEST, PROGRESS = "pack.json", "pack.unfinished.json"
OWN_FILES = re.compile(r"shard-\d+\.(tar|index\.npy|files\.json)|pack\.(unfinished\.)?json(\.tmp)?|\.lock")


def shard_names(number: int) -> tuple[str, str]:
    return f"shard-{number:05}.tar", f"shard-{number:05}.index.npy"


def read_manifest(store: Store, name: str) -> dict[str, Any]:
    with parsing(name, "the manifest of a pack"):
        manifest = json.loads(store.read(name, once=True))
        if manifest["outsize.pack"] != VERSION:
            raise DataError(
                f"{shown(name)} is of version {manifest['outsize.pack']!r:.20}. Upgrade outsize to read it."
            )
        manifest["shards"] = [int(samples) for samples in manifest["shards"]]
        return {key: manifest[key] for key in ("classes", "padding", "compression", "fingerprint")} | manifest


class Packed(Reader):
    """The reader of a pack."""

    def __init__(self, store: Store, folder: str) -> None:
        manifest = read_manifest(store, f"{folder}/{MANIFEST}")
        self._store, self._folder, self._compression = store, folder, manifest["compression"]
        self._starts = [0, *itertools.accumulate(manifest["shards"])]
        self._indexes: dict[int, Any] = {}
        self.classes, self.padding = manifest["classes"], manifest["padding"] and Padding(*manifest["padding"])
        self.opening, self.has_transform = manifest.get("opening", {}), manifest.get("has_transform", False)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> Any:
        shard, where = self._shard_of(index), self.locate(index)
        tar_name, index_name = (f"{self._folder}/{name}" for name in shard_names(shard))
        if shard not in self._indexes:
            self._indexes[shard] = decode_npy(index_name, self._store.read(index_name, once=True))
        with parsing(where, "a packed sample"):
            start, size, checksum = self._indexes[shard][index - self._starts[shard]].tolist()
            check_size(where, size)
            if google_crc32c.value(data := self._store.read(tar_name, start, size)) != checksum:
                raise DataError(f"{where} fails its checksum. Copy the shard again, or pack anew with overwrite=True.")
            return decode(where, data, self._compression)

    def locate(self, index: int) -> str:
        return f"{shown(self._folder)}/{shard_names(self._shard_of(index))[0]}, key {index:010}"

    def files(self) -> list[str]:
        return [f"{self._folder}/{MANIFEST}"]

    def _shard_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1
