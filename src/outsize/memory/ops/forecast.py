"""What an operation is going to allocate, worked out before it runs."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops import data_dependent, workspace
from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.runtime import trees
from outsize.runtime.log import ignoring_warnings

_REMEMBERED = 4096


@dataclass
class Forecast:
    """The memory of one call.

    Attributes:
        results: The results as meta tensors, or `None` if they cannot be known without the data.
        new_bytes: The size of the results.
        workspace_bytes: What the kernel is known to take while it runs.
        spare_bytes: What it may take besides. Kept free if that is possible, but never a reason to refuse.
        total_bytes: The first two, and every storage that the call touches.
        read_bytes: Of the views that it reads.
        depends_on_data: The data has to be counted to know `new_bytes`.
        may_be_any_size: Even small arguments can give a large result.
    """

    device: torch.device
    results: Any
    new_bytes: int
    workspace_bytes: int
    spare_bytes: int
    total_bytes: int
    read_bytes: int
    depends_on_data: bool
    may_be_any_size: bool

    @property
    def is_small(self) -> bool:
        return self.total_bytes < SMALLEST_BLOCK and not self.may_be_any_size

    @property
    def own_bytes(self) -> int:
        """What it takes in one piece, wherever its arguments lie."""
        return self.read_bytes + self.new_bytes + self.workspace_bytes

    def learn(self, grown_bytes: int) -> None:
        """Freed memory stays resident until it is trimmed, so growth over a call measures its workspace."""
        self.spare_bytes = max(self.spare_bytes, grown_bytes - self.new_bytes - self.workspace_bytes)


_forecasts: dict[Hashable, Forecast] = {}


def forecast(call: Call) -> Forecast:
    known = _forecasts.get(call.signature)
    if known is None:
        if len(_forecasts) >= _REMEMBERED:
            _forecasts.pop(next(iter(_forecasts)), None)
        known = _forecasts[call.signature] = _work_out(call)
    return known


def _work_out(call: Call) -> Forecast:
    try:
        results, new_bytes = _run_on_meta(call)
    except Exception:  # No meta kernel, a size that depends on the data, or an error for the real kernel to raise.
        results, new_bytes = None, 0
    device = _device_of(call)
    known, spare = workspace.estimate(call, results, device)
    stored = sum({id(s): s.nbytes() for s in [tensor.untyped_storage() for tensor in call.tensors]}.values())
    return Forecast(
        device=device,
        results=results,
        new_bytes=new_bytes,
        workspace_bytes=known,
        spare_bytes=spare,
        total_bytes=stored + new_bytes + known,
        read_bytes=sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in call.read() + call.hidden_tensors()),
        depends_on_data=data_dependent.depends_on_data(call),
        may_be_any_size=bool(call.unusual) or call.op.may_be_any_size,
    )


def _run_on_meta(call: Call) -> tuple[Any, int]:
    def to_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if call.unusual:
        raise LookupError("only strided tensors have a meta twin")
    if call.op.is_collective:
        raise LookupError("the other processes would not take part")
    if call.op.takes_all_parameters and call.op.written:
        return (), 0
    arguments = trees.map_only(Tensor, to_meta, call.named())
    for name, value in {"device": torch.device("meta"), "generator": None, "pin_memory": None}.items():
        if name in call.op.positions and (name == "device" or name in arguments):
            arguments[name] = value
    inputs = tensors_in(list(arguments.values()))
    if call.op.func.namespace != "aten" and not inputs:
        raise LookupError("without a tensor to send it to the meta device, it would really run")
    before = {id(storage): (storage, storage.nbytes()) for storage in [tensor.untyped_storage() for tensor in inputs]}
    with ignoring_warnings():  # The real kernel gives them.
        results = call.op.meta(Call(call.op, (), arguments)) if call.op.meta else call.op.func(**arguments)
    after = {id(storage): storage for storage in [tensor.untyped_storage() for tensor in tensors_in(results)]}
    return results, sum(s.nbytes() for key, s in after.items() if key not in before or s.nbytes() > before[key][1])


def _device_of(call: Call) -> torch.device:
    """Where the results go."""
    if isinstance(asked := call.get("device"), torch.device):
        return torch.device("cpu") if asked.type == "cpu" else asked
    devices = [tensor.device for tensor in call.written() or call.tensors + call.unusual]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
