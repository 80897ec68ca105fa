"""Every call that outsize makes to CUDA. They go through torch's device module, so a test can stand in for it."""

import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outsize.memory.sizes import MIB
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


def default_generator(device: torch.device) -> Any:
    return torch.get_device_module(device).default_generators[device.index]


def rewinding(generator: Any, draw: Callable[[], Any]) -> Any:
    """What `draw` gives. If it is refused memory after it has drawn, as attention may be, the numbers are put back."""
    state = generator.get_state()
    try:
        return draw()
    except torch.OutOfMemoryError:
        generator.set_state(state)
        raise


def resident_threads(device: torch.device) -> int:
    """How many threads a kernel that strides over its tensor starts, in blocks of 256."""
    card = torch.get_device_module(device).get_device_properties(device.index)
    return int(card.multi_processor_count * (card.max_threads_per_multi_processor // 256) * 256)


def bytes_refused(error: torch.OutOfMemoryError) -> int:
    """The size of the allocation that failed, which only the message gives."""
    found = re.search(r"Tried to allocate ([\d.]+) ([KMG])iB", str(error))
    return int(float(found[1]) * 1024 ** " KMG".index(found[2])) if found else 0


def has_expandable_segments() -> bool:
    """Whether a budget's allocator can return free pages from between live tensors."""
    settings = private.allocator_settings().replace(" ", "")
    if "expandable_segments" in settings:
        return "expandable_segments:False" not in settings and sys.platform != "win32"
    # Windows builds lack them. Under WSL2 the driver may refuse to map pages, and that error cannot be retried.
    return sys.platform != "win32" and "microsoft" not in platform.release().lower() and not torch.version.hip


@contextmanager
def against_fragmentation(limit_bytes: int) -> Iterator[None]:
    """Tune the allocator for a tight limit, where the user has not chosen."""
    settings, expands = private.allocator_settings(), has_expandable_segments()
    # A fixed segment is freed only as a whole, so no small tensor may move into a large one.
    name, value = ("expandable_segments", True) if expands else ("max_split_size_mb", max(32, limit_bytes // MIB // 16))
    if name in settings:
        yield
        return
    private.set_allocator_settings(",".join(filter(None, [settings, f"{name}:{value}"])))
    try:
        yield
    finally:
        # Each call resets the options that it does not name, but for this one.
        private.set_allocator_settings("expandable_segments:False" if expands else settings)
        private.set_allocator_settings(settings)


class Device:
    """One GPU: its allocator, its streams and its events."""

    def __init__(self, device: torch.device) -> None:
        self._module: Any = torch.get_device_module(device)
        self._device, self._index = device, device.index
        if (backend := self._module.get_allocator_backend()) != "native":
            raise ValueError(
                f"A budget on {device} needs torch's own caching allocator, and this process uses the {backend} one. "
                "Take `backend:` out of PYTORCH_ALLOC_CONF, or do not call `change_current_allocator`."
            )
        self.total_bytes: int = self._module.mem_get_info(self._index)[1]

    def allocated_bytes_and_flushes(self) -> tuple[int, int]:
        """The second is how often the allocator has had to empty its cache, for which it waits for the device."""
        statistics = self._module.memory_stats_as_nested_dict(self._index)
        return statistics["allocated_bytes"]["all"]["current"], statistics["num_alloc_retries"]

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
        with self._module.device(self._index):  # Some releases leave that device the current one.
            self._module.set_per_process_memory_fraction(share, self._index)

    def report_refusals(self, when: Callable[[], bool]) -> None:
        """cuDNN catches the allocator's error, takes a slower algorithm and keeps it. This one it does not catch."""

        def on_refusal(index: int, nbytes: int, *_: int) -> None:
            if index == self._index and when():
                raise torch.OutOfMemoryError(f"{self._device} is full. Tried to allocate {nbytes / MIB:.2f} MiB.")

        private.observe_refusals(on_refusal)

    def new_stream(self) -> Any:
        return self._module.Stream(self._device)

    def current_stream(self) -> Any:
        return self._module.current_stream(self._index)

    @contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        # Without the first, leaving the second would start CUDA on GPU 0, which a new thread takes for its own.
        with self._module.device(self._index), self._module.stream(stream):
            yield

    def event(self, stream: Any, *, is_timed: bool = False) -> Any:
        """One that is reached when the stream has done what it has been given so far."""
        (event := self._module.Event(enable_timing=is_timed)).record(stream)
        return event

    def synchronize(self) -> None:
        self._module.synchronize(self._index)
