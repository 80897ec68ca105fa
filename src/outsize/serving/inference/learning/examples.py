"""The examples that were posted: a safetensors file for each request, numbered in the order of their arrival."""

import random
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from outsize.data.errors import import_extra
from outsize.serving.inference.protocol import Arrays
from outsize.weights.exchange.place import Place

FORMAT_VERSION, TARGET = 1, "target"
_FOLDER, _HELD_OUT_ONE_IN, _LARGEST_FILE = "examples", 5, 2**34
_NAME = re.compile(r"(\d{12})-(\d{1,12})-([0-9a-f]{8})\.safetensors")


class Examples:
    """The posted examples, in one folder or bucket.

    Attributes:
        counts: The examples in each file, by its number.
    """

    def __init__(self, place: Place) -> None:
        self._place, self._lock, self._library = place, threading.Lock(), import_extra("safetensors.numpy", "serve")
        found = filter(None, map(_NAME.fullmatch, sorted(place.names(_FOLDER))))
        self._names = {int(name[1]): name for name in found}
        self.counts = {number: int(name[2]) for number, name in self._names.items()}
        self._last = max(self.counts, default=0)

    def add(self, arrays: Arrays) -> int:
        """Once it returns, they survive a kill or a power cut."""
        data, count = self._library.save(arrays, {"outsize.examples": str(FORMAT_VERSION)}), len(arrays[TARGET])
        with self._lock:
            self._last += 1  # Also after a failure, which may have left the file.
            name = _NAME.fullmatch(f"{self._last:012}-{count}-{zlib.crc32(data):08x}.safetensors")
            assert name
            self._place.write(f"{_FOLDER}/{name[0]}", data)
            self._names[self._last], self.counts[self._last] = name, count
        return count

    def numbers(self) -> list[int]:
        with self._lock:
            return list(self.counts)

    def read(self, numbers: Sequence[int], most_bytes: int) -> tuple[list[Arrays], list[Arrays]]:
        """Those to train on and those held out, from as many of the files as fit, chosen at random."""
        parts: tuple[list[Arrays], list[Arrays]] = ([], [])
        for example in self._each(random.Random(len(numbers)).sample(numbers, len(numbers))):
            if (most_bytes := most_bytes - sum(each.nbytes + 1024 for each in example.values())) < 0 and all(parts):
                break
            parts[_is_held_out(example)].append(example)
        return parts

    def _each(self, numbers: Sequence[int]) -> Iterator[Arrays]:
        for name in (self._names[number] for number in numbers):
            data = self._place.read(f"{_FOLDER}/{name[0]}", _LARGEST_FILE)
            arrays: dict[str, Any] = self._library.load(data) if f"{zlib.crc32(data):08x}" == name[3] else {TARGET: []}
            for at in range(len(arrays[TARGET])):
                yield {key: np.array(each[at]) for key, each in arrays.items()}


def _is_held_out(example: Arrays) -> bool:
    """By its input, so that one that is posted twice is never on both sides."""
    inputs = b"".join(each.tobytes() for name, each in sorted(example.items()) if name != TARGET)
    return zlib.crc32(inputs) % _HELD_OUT_ONE_IN == 0
