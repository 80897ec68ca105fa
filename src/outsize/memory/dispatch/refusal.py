"""The error for an operation that has found no room."""

from outsize.memory.errors import BudgetError, NoRoom
from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.forecast import Forecast
from outsize.memory.tiling import independent
from outsize.memory.tiling.plan import can_tile


def refusal(no_room: NoRoom, call: Call, expected: Forecast, *, may_tile: bool) -> BudgetError:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in call.tensors[:3] or tensors_in(expected.results))
    is_tiled = may_tile and can_tile(call, expected) and call.op.rule is not independent.derived
    if expected.is_small:
        advice = ", or free some of what cannot be moved out: Python objects, small arrays and what libraries hold"
    elif not may_tile:
        advice = ", or allow tiling with exact=False"
    else:
        advice = "" if is_tiled else ", or make this operation smaller, since it cannot be tiled"
    return no_room.explain(f"{call.op.func}({shapes})", advice, 0 if is_tiled else expected.own_bytes)
