"""The memory of large batches. Filling fresh pages costs more than the copy itself, so it is used again."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.memory import room
from outsize.memory.dispatch.mode import DispatchMode
from outsize.runtime import private

_SPARE_BUFFERS = 4
_ALIGNMENT = 64


class Buffers:
    """Lends the memory for batches, and takes it back once they are collected.

    Attributes:
        pinned: Allocate what a GPU can fetch in the background. Torch uses that again by itself.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self.pinned = pinned
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BUFFERS)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, NDArray[np.uint8] | None]:
        """A tensor, and its bytes unless the engine manages them."""
        if private.is_active(DispatchMode):
            return torch.empty(shape, dtype=dtype, device="cpu"), None
        nbytes = math.prod(shape) * dtype.itemsize
        if self.pinned:
            flat = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            return flat.view(dtype).view(shape), flat.numpy()
        memory = self._take(nbytes + _ALIGNMENT)
        # Through a memoryview, since a view of a view would keep `memory` alive and not `lent`.
        lent = np.frombuffer(memory.data, np.uint8, nbytes, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lent, self._give_back, memory).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape), lent

    def clear(self) -> None:
        self._spare.clear()

    def _take(self, nbytes: int) -> NDArray[np.uint8]:
        for _ in range(_SPARE_BUFFERS):
            try:
                memory = self._spare.popleft()
            except IndexError:
                break
            if nbytes <= len(memory) <= 2 * nbytes:
                return memory
            self._spare.append(memory)
        return np.empty(nbytes, np.uint8)

    def _give_back(self, memory: NDArray[np.uint8]) -> None:
        if not room.is_short():  # The engine may have put its spill file there.
            self._spare.append(memory)
