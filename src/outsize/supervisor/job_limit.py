"""The job's limit on host memory, which may change as it runs."""

import shutil
import time

from outsize.memory.sizes import MIB, Limit, parse_limit
from outsize.memory.tiers import machine
from outsize.supervisor.messages import Settings

_SECONDS_BETWEEN_LOOKS = 0.25
# Under a limit such as "+1GiB", this much of each other process is its base: a shell, or a bare Python.
BASE_OF_ANY_PROCESS = 32 * MIB


class JobLimit:
    """`memory`, until a member uses a GPU. From then on that is each GPU's, and `host_limit` is the job's.

    Attributes:
        spare_bytes: What the machine has left.
    """

    def __init__(self, settings: Settings, own_bytes: int) -> None:
        self._stated, self._on_host = parse_limit(settings.memory), parse_limit(settings.host_limit)
        self._has_host_limit, self._is_for_the_host = settings.host_limit != "auto", settings.device == "cpu"
        self._is_on_gpu = settings.device not in (None, "cpu")
        self._at_start = own_bytes, machine.available_bytes()
        self.spare_bytes, self._machine_bytes, self._next_look = 0, 0, 0.0
        may_mean_gpu = self._is_on_gpu or self.may_yet_mean_gpu
        for limit in (self._on_host, self._stated)[: 1 if may_mean_gpu else 2]:
            machine.check_has(limit)

    @property
    def may_yet_mean_gpu(self) -> bool:
        return not (self._is_on_gpu or self._is_for_the_host) and bool(shutil.which("nvidia-smi"))

    def now(self, held_bytes: int, base_bytes: int, *, uses_gpu: bool) -> int:
        """`base_bytes` is what a limit such as "+1GiB" comes on top of."""
        self._is_on_gpu |= uses_gpu and not self._is_for_the_host
        if time.monotonic() > self._next_look or self._machine_bytes - held_bytes < self.spare_bytes // 2:
            self._next_look, self.spare_bytes = time.monotonic() + _SECONDS_BETWEEN_LOOKS, machine.spare_bytes()
            self._machine_bytes = held_bytes + self.spare_bytes

        def resolve(limit: Limit) -> int:
            if limit.kind == "share":
                return min(limit.resolve(*self._at_start), self._machine_bytes)
            return limit.resolve(base_bytes, 0)

        limits = [self._on_host] if self._is_on_gpu else [self._stated, *[self._on_host] * self._has_host_limit]
        return min(map(resolve, limits))
