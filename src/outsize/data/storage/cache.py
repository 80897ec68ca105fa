"""A copy, on the local disk, of what was read from slow storage."""

import hashlib
import threading

from outsize.data.storage.scratch import Scratch

# Each takes about 120 bytes of RAM.
_MOST_ENTRIES = 2**20
_SIZE_BITS = 40


class Cache:
    """A cache of reads, on the local disk.

    It fills up and then stays as it is. Under a shuffle, evicting would only throw out what is still to come.
    """

    def __init__(self, most_bytes: int) -> None:
        self.hits = self.reads = 0
        self._bytes_left, self._lock = most_bytes, threading.Lock()
        self._places: dict[int, int] = {}
        self._scratch = Scratch()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            place = self._places.get(_digest(key))
            self.reads, self.hits = self.reads + 1, self.hits + (place is not None)
        return None if place is None else self._scratch.read(*divmod(place, 2**_SIZE_BITS))

    def offer(self, key: str, data: bytes) -> None:
        with self._lock:
            if len(data) > self._bytes_left or len(self._places) >= _MOST_ENTRIES:
                return
            self._bytes_left -= len(data)
        try:
            self._places[_digest(key)] = self._scratch.append(data) << _SIZE_BITS | len(data)
        except OSError:  # A full disk makes the training slower, and no more than that.
            self._bytes_left = 0


def _digest(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=15).digest())
