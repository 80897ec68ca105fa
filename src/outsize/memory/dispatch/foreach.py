"""`foreach` and fused optimizer operations take every parameter at once. If need be, each gets a call of its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from outsize.memory.dispatch.limits import Tiling
from outsize.memory.offload.pagers import Pagers
from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import Forecast
from outsize.memory.values import missing_value


def fits_together(call: Call, expected: Forecast, pagers: Pagers, tiling: Tiling | None) -> bool:
    """Whether no parameter's own call would be tiled, and nothing has to be moved for them all."""
    largest, lists = max((each.nbytes for each in call.tensors), default=0), len(call.tensors) // len(call.args[0])
    if call.unusual or (tiling and largest * (lists + 1) > tiling.whole_bytes):
        return False
    if tiling and expected.device.type != "cpu" and expected.total_bytes <= tiling.slab_bytes:
        return True  # Moving a few takes less than a launch for each.
    return are_resident(call.tensors, pagers) and pagers[expected.device].free_bytes() >= expected.new_bytes + largest


def are_resident(tensors: list[Tensor], pagers: Pagers) -> bool:
    if pagers.are_all_resident():
        return True
    blocks = filter(None, (pagers.known(each) for each in tensors))
    return not any(each.is_offloaded for each in blocks) and not any(
        missing_value(t.untyped_storage()) for t in tensors
    )


def run_one_by_one(call: Call, run: Callable[[Call], Any]) -> Any:
    arguments = call.named()
    parts = []
    for position in range(len(call.args[0])):
        own = {name: _share(name, value, position) for name, value in arguments.items()}
        parts.append(run(Call(call.op, [own.pop(next(iter(arguments)))], own)))
    return None if parts[0] is None else [result for part in parts for result in part]


def _share(name: str, value: Any, position: int) -> Any:
    is_per_parameter = isinstance(value, list | tuple) or (name == "scalars" and isinstance(value, Tensor))
    return value[position : position + 1] if is_per_parameter else value
