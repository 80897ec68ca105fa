"""The mode that writes down a step's operations, whether they run on fake tensors or on real ones."""

import statistics
import time
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.dispatch import foreach
from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.geometry import Geometry
from outsize.memory.planning.trace import KernelStats, Operation, Purpose, StepTrace, Storage
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.runtime import private, trees


class TensorSpec(NamedTuple):
    """A tensor argument, less its data. Those with equal `storage` share one."""

    geometry: Geometry
    device: torch.device
    storage: int
    nbytes: int


class SampleCall(NamedTuple):
    """One call of a kernel, from which another can be made."""

    op: Operator
    arguments: dict[str, Any]


class Recording(NamedTuple):
    """A step's trace, with a sample call of each kernel.

    Attributes:
        own_bytes: The weights of a model that exists already. They are in the process and in the trace.
        input_bytes: The samples that the step reads from memory, and that can then be moved out.
    """

    trace: StepTrace
    examples: dict[KernelStats, SampleCall]
    device: torch.device
    own_bytes: int
    input_bytes: int


class Recorder(private.Mode):
    """Follows the storages on one kind of device.

    Attributes:
        purpose: What the storages that are made now are for.
        inputs: The sizes of the large storages that the step reads, and that were there before the recording.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.purpose = Purpose.WEIGHTS
        self.examples: dict[KernelStats, SampleCall] = {}
        self.inputs: dict[int, int] = {}
        self._device = device
        self._alive: dict[int, Storage] = {}
        self._kernels: dict[Hashable, KernelStats] = {}
        self._lasting: list[Storage] = []
        self._operations: list[Operation] | None = None
        self._pauses: list[float] = []
        self._last_ended = 0.0

    def knows(self, tensor: Tensor) -> bool:
        return private.storage_id(tensor.untyped_storage()) in self._alive

    def label(self, tensors: Iterable[Tensor], purpose: Purpose) -> None:
        for tensor in tensors_in(list(tensors)):
            if tensor.device.type == self._device.type:
                self._storage(tensor.untyped_storage()).purpose = purpose

    def start(self) -> None:
        self._lasting, self._operations, self._last_ended = list(self._alive.values()), [], time.perf_counter()

    def finish(self) -> StepTrace:
        operations, self._operations = self._operations or [], None
        # The gradient of a weight is told by its size, also where it is only a term of the sum.
        sizes = {storage.nbytes for storage in self._lasting if storage.purpose is Purpose.WEIGHTS}
        made = {storage for operation in operations for storage in operation.makes}
        for operation in operations:
            operation.frees = [storage for storage in operation.frees if storage in made]
            for storage in operation.makes:
                if operation.is_backward and storage.nbytes in sizes:
                    storage.purpose = Purpose.GRADIENTS
        # The longest pauses of a first step are imports and the like.
        usual = sorted(self._pauses)[: len(self._pauses) * 19 // 20] or [0.0]
        return StepTrace(self._lasting, operations, statistics.fmean(usual) * len(self._pauses))

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(func, private.HigherOrderOperator) or func.namespace == "prim":
            return func(*args, **kwargs or {})
        if self._operations is not None:
            self._pauses.append(time.perf_counter() - self._last_ended)
        op = describe(func)
        try:
            return func(*args, **kwargs or {}) if op.is_view else self._record(Call(op, args, kwargs or {}))
        finally:
            self._last_ended = time.perf_counter()

    def _record(self, call: Call) -> Any:
        if call.op.takes_all_parameters and len(call.args[0]) > 1:
            return foreach.run_one_by_one(call, self._record)
        results = call.run()
        fresh = [t for t in tensors_in(results) if t.device.type == self._device.type and not self.knows(t)]
        given = {private.storage_id(tensor.untyped_storage()) for tensor in call.tensors}
        makes = [
            self._storage(t.untyped_storage()) for t in fresh if private.storage_id(t.untyped_storage()) not in given
        ]
        if self._operations is not None:
            for storage in [t.untyped_storage() for t in call.tensors if not self.knows(t)]:
                if storage.nbytes() >= SMALLEST_BLOCK and storage.resizable() and storage.device == self._device:
                    self.inputs[private.storage_id(storage)] = storage.nbytes()
            reads, writes = self._known(call.read()), self._known(call.written())
            operation = Operation(
                self._kernel(call), reads, writes, list(dict.fromkeys(makes)), private.is_in_backward()
            )
            self._operations.append(operation)
        return results

    def _known(self, tensors: list[Tensor]) -> list[Storage]:
        found = (self._alive.get(private.storage_id(tensor.untyped_storage())) for tensor in tensors)
        return list(dict.fromkeys(filter(None, found)))

    def _storage(self, storage: UntypedStorage) -> Storage:
        identity = private.storage_id(storage)
        if identity not in self._alive:
            self._alive[identity] = Storage(storage.nbytes(), self.purpose)
            weakref.finalize(storage, _on_death, weakref.ref(self), identity).atexit = False
        return self._alive[identity]

    def _kernel(self, call: Call) -> KernelStats:
        def placeholder(tensor: Tensor) -> TensorSpec:
            storage = tensor.untyped_storage()
            return TensorSpec(Geometry.of(tensor), tensor.device, private.storage_id(storage), storage.nbytes())

        if call.signature not in self._kernels:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in call.tensors[:3])
            kernel = self._kernels[call.signature] = KernelStats(f"{call.op.name}({shapes})")
            if not call.unusual:
                self.examples[kernel] = SampleCall(call.op, trees.map_only(Tensor, placeholder, call.named()))
        return self._kernels[call.signature]


def _on_death(reference: "weakref.ref[Recorder]", identity: int) -> None:
    if recorder := reference():
        storage = recorder._alive.pop(identity)
        if recorder._operations:
            recorder._operations[-1].frees.append(storage)
