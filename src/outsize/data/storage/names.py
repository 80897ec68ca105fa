"""Millions of paths, in a few bytes each."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

_PER_BLOCK = 64


class Names:
    """A list of paths that takes little memory.

    Neighbours in a listing are much alike, so they are compressed together.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._blocks: list[bytes] = []
        self._last: list[str] = []
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        self._last.append(name)
        if len(self._last) == _PER_BLOCK:
            self._blocks.append(zlib.compress("\0".join(self._last).encode(errors="surrogatepass"), 1))
            self._last = []

    def __len__(self) -> int:
        return len(self._blocks) * _PER_BLOCK + len(self._last)

    def __getitem__(self, index: int) -> str:
        block, at = divmod(index, _PER_BLOCK)
        return (self._last if block == len(self._blocks) else _unpacked(self._blocks[block]))[at]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(itertools.chain.from_iterable(map(_unpacked, self._blocks)), self._last)


def _unpacked(block: bytes) -> list[str]:
    return zlib.decompress(block).decode(errors="surrogatepass").split("\0")
