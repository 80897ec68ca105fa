"""`foreach` and fused optimizer operations take every parameter at once. Here each gets a call of its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from outsize.memory.ops.calls import Call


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
