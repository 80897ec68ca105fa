"""Every call that outsize makes to CUDA. They go through torch's device module, so a test can stand in for it."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outsize.runtime import private

DEVICE_TYPES = {"cuda"}


def with_index(device: torch.device) -> torch.device:
    """`cuda` is whichever GPU is current."""
    if device.index is not None or device.type not in DEVICE_TYPES:
        return device
    return torch.device(device.type, torch.get_device_module(device).current_device())


def devices_in_use() -> list[torch.device]:
    """The GPUs that hold tensors of this process. Asking starts none of them."""
    return [
        torch.device(kind, index)
        for kind in DEVICE_TYPES
        if (module := torch.get_device_module(kind)).is_initialized()
        for index in range(module.device_count())
        if module.memory_allocated(index)
    ]


def pinned_bytes(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def unpin_unused() -> None:
    private.empty_host_cache()


def bytes_refused(error: torch.OutOfMemoryError) -> int:
    """The size of the allocation that failed, which only the message gives."""
    found = re.search(r"Tried to allocate ([\d.]+) ([KMG])iB", str(error))
    return int(float(found[1]) * 1024 ** " KMG".index(found[2])) if found else 0


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Let the allocator return free pages from between live tensors, unless the user has chosen either way."""
    settings = private.allocator_settings()
    if sys.platform == "win32" or "expandable_segments" in settings or "cudaMallocAsync" in settings:
        yield
        return
    # Each call resets the options that it does not name, but for this one.
    private.set_allocator_settings(",".join(filter(None, [settings, "expandable_segments:True"])))
    try:
        yield
    finally:
        private.set_allocator_settings("expandable_segments:False")
        private.set_allocator_settings(settings)


class Device:
    """One GPU, with a side stream for transfers."""

    def __init__(self, device: torch.device) -> None:
        self._module: Any = torch.get_device_module(device)
        self._index = device.index
        self._side = self._module.Stream(device)
        self.total_bytes: int = self._module.mem_get_info(self._index)[1]

    def allocated_bytes(self) -> int:
        return self._module.memory_stats_as_nested_dict(self._index)["allocated_bytes"]["all"]["current"]

    def reserved_bytes(self) -> int:
        return self._module.memory_reserved(self._index)

    def most_reserved_bytes(self) -> int:
        return self._module.max_memory_reserved(self._index)

    def available_bytes(self) -> int:
        return self._module.mem_get_info(self._index)[0]

    def empty_cache(self) -> None:
        self._module.empty_cache()

    @property
    def cap(self) -> float:
        """The share of the device at which the allocator empties its cache, and past which it refuses."""
        return self._module.get_per_process_memory_fraction(self._index)

    @cap.setter
    def cap(self, share: float) -> None:
        self._module.set_per_process_memory_fraction(share, self._index)

    def current_stream(self) -> Any:
        return self._module.current_stream(self._index)

    def wait(self, stream: Any) -> None:
        """Wait for what has been queued so far on that stream, or with `None` on every stream."""
        if stream is None:
            self._module.synchronize(self._index)
        else:
            self._side.wait_stream(stream)
            self._side.synchronize()

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Copies that are started in the block run beside the computation, and are done when it ends."""
        try:
            # Without the first, leaving the second would start CUDA on GPU 0, which a new thread takes for its own.
            with self._module.device(self._index), self._module.stream(self._side):
                yield
        finally:
            self._side.synchronize()

    @contextmanager
    def stopwatch(self) -> Iterator[Callable[[], float]]:
        """Kernels return before they have run, so the device itself has to time them."""
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))

        def seconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        start.record(self.current_stream())
        yield seconds
        end.record(self.current_stream())
