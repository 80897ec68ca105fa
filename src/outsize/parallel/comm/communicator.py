"""The calls that processes make together, over gloo for host memory and NCCL for GPUs.

The group is not torch's default one. Keras and TorchMetrics would notice that, and start to talk on their own.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from outsize.memory import room
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.parallel.errors import RankError
from outsize.runtime import private
from outsize.weights import state_tree

# A message that fits takes one call.
_FRAME_BYTES, _LENGTH_BYTES = 1024, 8
Activity = Literal["communicating", "waiting"]


class CommunicationError(RankError):
    """A call has failed or timed out, for which another process is to blame."""


@dataclass
class Traffic:
    """What a process has exchanged with the others.

    Attributes:
        seconds: Spent on `"communicating"` tensors and on `"waiting"` for short messages.
        calls: That gather or add up.
        is_in_a_call: So this process is not the one that hangs.
    """

    seconds: dict[Activity, float] = field(default_factory=lambda: defaultdict(float))
    sent_bytes: int = 0
    calls: int = 0
    is_in_a_call: bool = False


class Communicator:
    """The collectives of one process group. Nothing that arrives is unpickled.

    Attributes:
        process_group: The same, for DDP's reducer, FSDP and `DTensor`.
    """

    def __init__(
        self, store: "dist.Store", rank: int, size: int, timeout: float, traffic: Traffic | None = None
    ) -> None:
        self.rank, self.size, self.traffic = rank, size, traffic or Traffic()
        self._store, self._timeout = store, timedelta(seconds=timeout)
        self._buffers: dict[torch.device, Tensor] = {}
        self._backends: dict[str, Any] = {}
        self._meshes: dict[str, Any] = {}
        self._subgroups: list[Communicator] = []
        self.process_group: Any = private.new_process_group(store, rank, size)
        with self._calling("waiting"):
            self._add_gloo("cpu")

    def use_gpu(self, gpu: torch.device) -> None:
        if gpu.type in self._backends:
            return
        if len(set(self.gather(str(torch.cuda.get_device_properties(gpu).uuid), "choosing GPUs"))) < self.size:
            raise ValueError('Several processes have their model on one GPU. With device="cuda", each gets its own.')
        if not dist.is_nccl_available():
            return self._add_gloo(gpu.type)
        nccl: Any = dist.ProcessGroupNCCL
        (options := nccl.Options())._timeout = self._timeout
        self._add(gpu.type, "NCCL", nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size, options))

    def _add_gloo(self, device_type: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        backend = self._backends.get("cpu")
        backend = backend or gloo(dist.PrefixStore("gloo", self._store), self.rank, self.size, self._timeout)
        self._add(device_type, "GLOO", backend)

    def _add(self, device_type: str, kind: str, backend: Any) -> None:
        self._backends[device_type] = backend
        private.add_backend(self.process_group, device_type, kind, backend)

    def subgroup(self, ranks: range) -> "Communicator":
        """Those processes call it together, and all call it equally often."""
        store = dist.PrefixStore(f"subgroup {len(self._subgroups)} of {ranks}", self._store)
        timeout = self._timeout.total_seconds()
        self._subgroups.append(Communicator(store, ranks.index(self.rank), len(ranks), timeout, self.traffic))
        return self._subgroups[-1]

    def largest_in_one_piece(self, device: torch.device) -> int:
        """The bytes that a collective may take at once in every process. All call it together."""
        return max(2 * buffer_bytes(device), min(self.gather(room.stated_room(device), "comparing limits")) // 8)

    def mesh(self, device: torch.device) -> Any:
        if device.type not in self._meshes:
            self._meshes[device.type] = private.mesh_of(self.process_group, device.type)
        return self._meshes[device.type]

    def close(self, *, has_failed: bool) -> None:
        """It closes the connections, which wakes whoever waits for this process."""
        for subgroup in self._subgroups:
            subgroup.close(has_failed=has_failed)
        for backend in self._backends.values():
            backend.abort() if has_failed else backend.shutdown()
        if self.process_group:
            private.forget_process_group(self.process_group)
        self._backends, self._buffers, self._meshes, self.process_group = {}, {}, {}, None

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
        self.traffic.sent_bytes += len(message) * (self.size - 1) * (self.rank == source)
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
        self.traffic.calls += 1
        self.traffic.sent_bytes += len(own) * (self.size - 1)
        return frames

    # Tensors, in place

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        def add_up(packed: Tensor, activity: Activity = "communicating") -> None:
            self.note_sum(packed.nbytes)
            with self._calling(activity):
                real = torch.view_as_real(packed) if packed.is_complex() else packed
                self._backends[packed.device.type].allreduce([real]).wait()

        if len(tensors) == 1 and tensors[0].is_contiguous() and tensors[0].untyped_storage().nbytes() < SMALLEST_BLOCK:
            return add_up(tensors[0], "waiting")
        self._through_buffers(tensors, add_up, gives=True, takes=True)

    def add_partials(self, tensors: list[Tensor]) -> None:
        """Dense tensors, of which each process has a term. Half precision is added in fp32."""
        from torch.distributed.tensor import DTensor, Partial  # It takes a second to import.

        for tensor in tensors:
            mesh, wide = self.mesh(tensor.device), torch.float32 if tensor.itemsize < 4 else tensor.dtype
            for piece in tensor.as_strided([tensor.numel()], [1]).split(buffer_bytes(tensor.device) // 4):
                self.note_sum(piece.nbytes)
                with self.calling(), torch.no_grad():
                    piece.copy_(DTensor.from_local(piece.to(wide, copy=True), mesh, [Partial()]).full_tensor())

    def start_all_reduce(self, tensor: Tensor) -> Any:
        """For one that fits in memory. It stays there until the work that this gives is done."""
        self.note_sum(tensor.nbytes)
        with self.calling():
            return self.process_group.allreduce([tensor])

    def note_sum(self, nbytes: int) -> None:
        self.traffic.calls += 1
        self.traffic.sent_bytes += 2 * nbytes * (self.size - 1) // self.size

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        def transfer(packed: Tensor) -> None:
            self.traffic.sent_bytes += packed.nbytes * (self.size - 1) * (self.rank == source)
            with self._calling("communicating"):
                self._backends[packed.device.type].broadcast(packed.view(torch.uint8), source).wait()

        self._through_buffers(tensors, transfer, gives=self.rank == source, takes=self.rank != source)

    def send_recv(self, tensor: Tensor, source: int, target: int) -> None:
        """Only those two call it."""
        gives = self.rank == source

        def transfer(packed: Tensor, activity: Activity = "communicating") -> None:
            self.traffic.sent_bytes += packed.nbytes * gives
            backend = self._backends[packed.device.type]
            with self._calling(activity):
                (backend.send if gives else backend.recv)(
                    [packed.view(torch.uint8)], target if gives else source, 0
                ).wait()

        if tensor.nbytes >= SMALLEST_BLOCK:  # Tells waiting for the other from the transfer itself.
            transfer(torch.zeros(1, device="cpu"), "waiting")
        activity: Activity = "communicating" if tensor.nbytes >= SMALLEST_BLOCK else "waiting"
        self._through_buffers([tensor], lambda packed: transfer(packed, activity), gives=gives, takes=not gives)

    @torch.no_grad()
    def _through_buffers(
        self, tensors: Sequence[Tensor], transfer: Callable[[Tensor], object], *, gives: bool, takes: bool
    ) -> None:
        """They have a fixed size, so that tensors of any size may be spilled meanwhile."""
        dense = [each.detach().contiguous() for each in tensors]
        for pieces in _in_portions(dense):
            if (device := pieces[0].device) not in self._buffers:
                self._buffers[device] = room.fixed_buffer(buffer_bytes(device), device)
            packed = self._buffers[device][: sum(each.nbytes for each in pieces)].view(pieces[0].dtype)
            places = packed.split([len(each) for each in pieces])
            for place, piece in zip(places, pieces, strict=True) if gives else ():
                place.copy_(piece)
            transfer(packed)
            for place, piece in zip(places, pieces, strict=True) if takes else ():
                piece.copy_(place)
        for tensor, values in zip(tensors, dense, strict=True):
            if takes and not tensor.is_contiguous():
                tensor.detach().copy_(values)

    @contextmanager
    def calling(self, activity: Activity = "communicating") -> Iterator[None]:
        """Around a call of torch's own on `process_group`, which the budget sees."""
        started, self.traffic.is_in_a_call = time.perf_counter(), True
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError | RankError):
                raise
            raise CommunicationError(str(error)) from None
        finally:
            self.traffic.seconds[activity] += time.perf_counter() - started
            self.traffic.is_in_a_call = False

    @contextmanager
    def _calling(self, activity: Activity) -> Iterator[None]:
        with self.calling(activity), private.bare_kernels():  # The backend's threads take over the caller's modes.
            yield


def buffer_bytes(device: torch.device) -> int:
    """Enough that a transfer's latency does not count."""
    return (4 if device.type == "cpu" else 32) * MIB


def _in_portions(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Flat pieces of one kind that fit a buffer together."""
    portion, nbytes = list[Tensor](), 0
    for tensor in sorted(filter(Tensor.numel, tensors), key=lambda each: (each.device.type, str(each.dtype))):
        for piece in tensor.view(-1).split((most := buffer_bytes(tensor.device)) // tensor.itemsize):
            is_alike = portion and (piece.dtype, piece.device) == (portion[0].dtype, portion[0].device)
            if portion and (not is_alike or nbytes + piece.nbytes > most):
                yield portion
                portion, nbytes = [], 0
            portion.append(piece)
            nbytes += piece.nbytes
    if portion:
        yield portion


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
