"""The calls that processes make together, over gloo for host memory and NCCL for GPUs.

The group is not torch's default one. Keras and TorchMetrics would notice that, and start to talk on their own.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from outsize.memory import room
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.parallel.comm.buckets import Bucket, buckets_for, buffer_bytes, flat
from outsize.parallel.errors import RankError
from outsize.runtime import private
from outsize.weights import state_tree

# A message that fits takes one call.
_FRAME_BYTES, _LENGTH_BYTES = 256, 8


class CommunicationError(RankError):
    """A call has failed or timed out, for which another process is to blame."""


class Communicator:
    """The collectives of one process group. Nothing that arrives is unpickled.

    Attributes:
        seconds: Spent on `"communicating"` tensors and on `"waiting"` for short messages.
        calls: That gather or add up.
        is_in_a_call: So this process is not the one that hangs.
    """

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.sent_bytes, self.calls, self.is_in_a_call = rank, size, 0, 0, False
        self.seconds = {"communicating": 0.0, "waiting": 0.0}
        self._store, self._timeout = store, timedelta(seconds=timeout)
        self._buffers: dict[torch.device, Tensor] = {}
        with self._calling("waiting"):
            gloo: Any = dist.ProcessGroupGloo
            self._backends = {"cpu": gloo(dist.PrefixStore("gloo", store), rank, size, self._timeout)}

    def use_gpu(self, gpu: torch.device) -> None:
        if gpu.type in self._backends:
            return
        if len(set(self.gather(str(torch.cuda.get_device_properties(gpu).uuid), "choosing GPUs"))) < self.size:
            raise ValueError('Several processes have their model on one GPU. With device="cuda", each gets its own.')
        nccl: Any = dist.ProcessGroupNCCL
        (options := nccl.Options())._timeout = self._timeout
        self._backends[gpu.type] = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size, options)

    def close(self, *, has_failed: bool) -> None:
        """It closes the connections, which wakes whoever waits for this process."""
        for backend in self._backends.values():
            backend.abort() if has_failed else backend.shutdown()
        self._backends, self._buffers = {}, {}

    # Plain values

    def gather(self, value: Any, purpose: str) -> list[Any]:
        """Each process's."""
        message = _framed([purpose, value])
        frames = self._gather_bytes(message[:_FRAME_BYTES])
        if (longest := max(map(_length, frames))) > _FRAME_BYTES:
            frames = self._gather_bytes(np.pad(message, (0, longest - len(message))))
        purposes, values = zip(*map(_unframed, frames), strict=True)
        if other := next((rank for rank, each in enumerate(purposes) if each != purposes[0]), None):
            raise RankError(
                f"The processes are out of step: rank 0 is {purposes[0]}, and rank {other} is {purposes[other]}. "
                "All have to run the same job on the same data, and a stream has to give each the same samples."
            )
        return list(values)

    def announce(self, value: Any, source: int) -> Any:
        """The source's value."""
        message = _framed(value if self.rank == source else None)
        with self._calling("waiting"):
            self._backends["cpu"].broadcast(torch.from_numpy(message[:_FRAME_BYTES]), source).wait()
            if (length := _length(message)) > _FRAME_BYTES:
                message = np.pad(message, (0, length - len(message)))
                self._backends["cpu"].broadcast(torch.from_numpy(message), source).wait()
        self.sent_bytes += len(message) * (self.size - 1) * (self.rank == source)
        return _unframed(message)

    def share(self, tree: Any, source: int) -> Any:
        """The source's containers of tensors and arrays. The others get them on the host."""
        encoder = state_tree.Encoder()
        encoded = encoder.encode(tree, "/") if self.rank == source else None
        kinds = {name: [dtype_name(each.dtype), list(each.shape)] for name, each in encoder.tensors.items()}
        encoded, kinds = self.announce([encoded, kinds], source)
        if self.rank == source:
            self.broadcast([each.cpu() for each in encoder.tensors.values()], source)
            return tree
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, kind), device="cpu") for name, (kind, shape) in kinds.items()
        }
        self.broadcast(list(tensors.values()), source)
        return state_tree.decode(encoded, tensors)

    def _gather_bytes(self, own: Any) -> Any:
        frames = np.empty((self.size, len(own)), np.uint8)
        with self._calling("waiting"):
            self._backends["cpu"].allgather([list(torch.from_numpy(frames))], [torch.from_numpy(own)]).wait()
        self.calls += 1
        self.sent_bytes += len(own) * (self.size - 1)
        return frames

    # Tensors, in place

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) == 1 and tensors[0].is_contiguous() and tensors[0].untyped_storage().nbytes() < SMALLEST_BLOCK:
            return self.finish(self.start_all_reduce(tensors[0]), "waiting")
        self._through_buffers(
            tensors, lambda packed: self.finish(self.start_all_reduce(packed)), gives=True, takes=True
        )

    def start_all_reduce(self, packed: Tensor) -> Any:
        """For a tensor that cannot be evicted."""
        self.calls += 1
        self.sent_bytes += 2 * packed.nbytes * (self.size - 1) // self.size
        with self._calling("communicating"):
            return self._backends[packed.device.type].allreduce(
                [torch.view_as_real(packed) if packed.is_complex() else packed]
            )

    def finish(self, work: Any, activity: Literal["communicating", "waiting"] = "communicating") -> None:
        with self._calling(activity):
            work.wait()

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        def transfer(packed: Tensor) -> None:
            self.sent_bytes += packed.nbytes * (self.size - 1) * (self.rank == source)
            with self._calling("communicating"):
                self._backends[packed.device.type].broadcast(packed.view(torch.uint8), source).wait()

        self._through_buffers(tensors, transfer, gives=self.rank == source, takes=self.rank != source)

    def send_recv(self, tensor: Tensor, source: int, target: int) -> None:
        """Only those two call it."""
        gives = self.rank == source

        def transfer(packed: Tensor, activity: str = "communicating") -> None:
            self.sent_bytes += packed.nbytes * gives
            backend = self._backends[packed.device.type]
            with self._calling(activity):
                (backend.send if gives else backend.recv)(
                    [packed.view(torch.uint8)], target if gives else source, 0
                ).wait()

        if tensor.nbytes >= SMALLEST_BLOCK:  # Tells waiting for the other from the transfer itself.
            transfer(torch.zeros(1, device="cpu"), "waiting")
        activity = "communicating" if tensor.nbytes >= SMALLEST_BLOCK else "waiting"
        self._through_buffers([tensor], lambda packed: transfer(packed, activity), gives=gives, takes=not gives)

    @torch.no_grad()
    def _through_buffers(
        self, tensors: Sequence[Tensor], transfer: Callable[[Tensor], None], *, gives: bool, takes: bool
    ) -> None:
        flats: dict[int, Tensor] = {}
        for bucket in buckets_for(tensors):
            flats |= {number: flat(tensors[number]) for number, *_ in bucket.pieces if number not in flats}
            buffer = self._buffer_for(bucket)
            if gives:
                bucket.pack(flats, buffer)
            transfer(bucket.within(buffer))
            if takes:
                bucket.unpack(buffer, flats)
            for number, source, _ in bucket.pieces:
                if source.stop == (tensor := tensors[number]).numel():
                    values = flats.pop(number)
                    if takes and not tensor.is_contiguous():
                        tensor.detach().copy_(values.view(tensor.shape))

    def _buffer_for(self, bucket: Bucket) -> Tensor:
        if bucket.device not in self._buffers:
            self._buffers[bucket.device] = room.fixed_buffer(buffer_bytes(bucket.device), bucket.device)
        return self._buffers[bucket.device]

    @contextmanager
    def _calling(self, activity: str) -> Iterator[None]:
        started, self.is_in_a_call = time.perf_counter(), True
        try:
            with private.bare_kernels():  # The backend's threads take over the caller's modes.
                yield
        except RuntimeError as error:
            raise CommunicationError(str(error)) from None
        finally:
            self.seconds[activity] += time.perf_counter() - started
            self.is_in_a_call = False


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _framed(value: Any) -> Any:
    text = json.dumps(value, separators=(",", ":")).encode()
    message = (_LENGTH_BYTES + len(text)).to_bytes(_LENGTH_BYTES, "little") + text
    return np.frombuffer(bytearray(message.ljust(_FRAME_BYTES)), np.uint8)


def _length(frame: Any) -> int:
    return int.from_bytes(frame[:_LENGTH_BYTES].tobytes(), "little")


def _unframed(frame: Any) -> Any:
    return json.loads(frame[_LENGTH_BYTES : _length(frame)].tobytes())
