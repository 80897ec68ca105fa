"""Copying between a GPU and pinned memory on two streams, one for each direction.

Events order the copies among the kernels, so the host never waits. Where a thread would wait for a transfer, the
streams that compute do.
"""

from collections import deque
from typing import Any

from torch import Tensor

from outsize.memory.policy.eviction import Link, Throughput
from outsize.memory.sizes import MIB
from outsize.memory.tiers import cuda
from outsize.runtime import private

# A shorter copy is over before the next is launched, so its time is the host's.
_SHORTEST_TIMED = 2 * MIB


class LaunchedCopy:
    """The `Arrival` of a copy that a stream has been given."""

    def __init__(self, streams: "CopyStreams", end: Any) -> None:
        self.end, self._streams, self._is_awaited = end, streams, False

    def done(self) -> bool:
        return self._is_awaited or self.end.query()

    def cancel(self) -> bool:
        return False

    def result(self) -> None:
        """Kernels that are launched from now on run after it."""
        if not self._is_awaited:
            self._is_awaited = True
            for stream in self._streams.computing:
                stream.wait_event(self.end)

    exception = result


class CopyStreams:
    """The two streams of one GPU, and a third for the thread that moves bytes on to the disk.

    Attributes:
        computing: The streams on which the program has been seen to launch kernels.
        has_unseen_work: Kernels may be running on others.
    """

    def __init__(self, gpu: cuda.Device, link: Link) -> None:
        self.computing: tuple[Any, ...] = ()
        self.has_unseen_work = True
        self._gpu, self._link = gpu, link
        self._out, self._in, self._to_disk = (gpu.new_stream() for _ in range(3))
        # For each direction, the pinned addresses and the events of the copies that may not be over.
        self._under_way = {outwards: deque[tuple[range, Any]]() for outwards in (False, True)}
        self._unread_timings: deque[tuple[Throughput, int, Any, Any]] = deque(maxlen=64)

    def note_current(self) -> None:
        """Before the program launches a kernel. Its memory may be some that another stream has just given up."""
        if (stream := self._gpu.current_stream()) not in self.computing:
            for other in (self._out, self._in, *self.computing):
                stream.wait_stream(other)
            self.computing += (stream,)

    def join(self) -> None:
        """Before memory is freed. The allocator reuses it at once, in the order of one stream alone."""
        if self.has_unseen_work:
            self.synchronize()
        if len(self.computing) > 1:
            for event in [self._gpu.event(stream) for stream in self.computing]:
                LaunchedCopy(self, event).result()

    def synchronize(self) -> None:
        self._gpu.synchronize()
        self.has_unseen_work = False

    def launch(
        self, on_host: list[Tensor], on_device: list[Tensor], addresses: range, *, outwards: bool, after: Any = None
    ) -> LaunchedCopy:
        """Copy between pinned tensors and as many on the device.

        Args:
            addresses: Those of the pinned memory.
            after: The event of the last write to what goes out. By default it follows all kernels so far.
        """
        if self.has_unseen_work:
            self.synchronize()
        self._take_in_what_has_ended()
        stream = self._out if outwards else self._in
        if after is None:
            for each in self.computing:
                stream.wait_stream(each)
        else:
            stream.wait_event(after)
            if reading := self._last_copy_of(addresses, outwards=False):
                stream.wait_event(reading)
        is_timed = len(on_host) == 1 and on_host[0].nbytes >= _SHORTEST_TIMED
        start = is_timed and self._gpu.event(stream, is_timed=True)
        with self._gpu.on(stream):
            private.launch_copies(*((on_host, on_device) if outwards else (on_device, on_host)))
        end = self._gpu.event(stream, is_timed=is_timed)
        if is_timed:
            speed = self._link.writes if outwards else self._link.reads
            self._unread_timings.append((speed, on_host[0].nbytes, start, end))
        self._under_way[outwards].append((addresses, end))
        return LaunchedCopy(self, end)

    def copy_and_wait(self, on_host: Tensor, on_device: Tensor, *, outwards: bool) -> None:
        """From any thread."""
        if self.has_unseen_work:
            self.synchronize()
        for each in self.computing:
            self._to_disk.wait_stream(each)
        with self._gpu.on(self._to_disk):
            target, source = (on_host, on_device) if outwards else (on_device, on_host)
            target.copy_(source, non_blocking=True)
        self._to_disk.synchronize()

    def wait_for_copies_of(self, addresses: range) -> None:
        """Before the host itself touches that pinned memory."""
        if self.has_unseen_work:
            self.synchronize()
        for outwards in self._under_way:
            if event := self._last_copy_of(addresses, outwards=outwards):
                event.synchronize()

    def _last_copy_of(self, addresses: range, *, outwards: bool) -> Any:
        for copied, event in reversed(self._under_way[outwards]):
            if copied.start < addresses.stop and addresses.start < copied.stop:
                return event
        return None

    def _take_in_what_has_ended(self) -> None:
        for copies in self._under_way.values():
            while copies and copies[0][1].query():
                copies.popleft()
        while self._unread_timings and self._unread_timings[0][-1].query():
            speed, nbytes, start, end = self._unread_timings.popleft()
            speed.note_time(nbytes, start.elapsed_time(end) / 1000)
