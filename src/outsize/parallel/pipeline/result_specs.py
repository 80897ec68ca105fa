"""What an operation has returned, as plain data from which the other processes make placeholders.

It is taken from the real results, since meta kernels are often wrong about strides and workspaces. For most
operations it follows from the arguments' shapes, and is sent only the first time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.ops.geometry import Geometry
from outsize.parallel.comm.communicator import dtype_name
from outsize.parallel.ownership import placeholder
from outsize.runtime import private

_DEPENDS_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_MOST_INTEGERS = 2**14


def is_fixed(call: Call) -> bool:
    func = call.op.func
    if call.op.name == "index":
        return not any(each.dtype in (torch.bool, torch.uint8) for each in call.tensors[1:])
    gives_tensors = all("Tensor" in str(each.type) for each in private.schema(func).returns)
    is_known = func.namespace == "aten" and call.op.name != "_pack_padded_sequence"
    return gives_tensors and is_known and not _DEPENDS_ON_VALUES.intersection(func.tags)


def scales_of(call: Call) -> Any:
    """A call's signature leaves its floats out, and these decide a shape."""
    return tuple(call.get("scale_factors") or ())


def outline_of(results: Any, arguments: list[Tensor], call: Call) -> Any:
    if isinstance(results, list | tuple):
        return {
            "list" if isinstance(results, list) else "tuple": [outline_of(each, arguments, call) for each in results]
        }
    if not isinstance(results, Tensor):
        return {"value": results}
    if (at := next((at for at, each in enumerate(arguments) if each is results), None)) is not None:
        return {"argument": at}
    if not private.has_plain_storage(results):
        raise TypeError(f"A model that is split cannot make sparse or nested tensors, as {call.op.func} does.")
    kind = [dtype_name(results.dtype), results.device.type, list(results.shape)]
    is_integer = not (results.is_floating_point() or results.is_complex())
    if is_integer and results.numel() < _MOST_INTEGERS and not is_fixed(call):  # Torch may read lengths directly.
        return {"integers": [*kind, results.reshape(-1).tolist()]}
    return {"tensor": [*kind, results.stride(), results.storage_offset(), results.untyped_storage().nbytes()]}


def filled(outline: Any, results: Any, call: Call, place: Callable[[Tensor, Tensor | None], Tensor]) -> Any:
    """The results as placeholders. `place` gets each, with its values if this process has made them."""
    ((kind, content),) = outline.items()
    if kind in ("list", "tuple"):
        items = [filled(each, results and results[at], call, place) for at, each in enumerate(content)]
        return items if kind == "list" else tuple(items)
    if kind in ("value", "argument"):
        return content if kind == "value" else call.tensors[content]
    dtype = getattr(torch, content[0])
    device = torch.empty(0, device=content[1]).device if content[1] != "cpu" else torch.device("cpu")
    if kind == "integers":
        return torch.tensor(content[3], dtype=dtype, device=device).reshape(content[2])
    shape, strides, offset, nbytes = content[2:]
    blank = placeholder(Geometry(dtype, offset, shape, strides), nbytes, device)
    return place(blank, None if results is None else _laid_out_as(blank, results, call))


def _laid_out_as(blank: Tensor, values: Tensor, call: Call) -> Tensor:
    if (blank.shape, blank.dtype) != (values.shape, values.dtype):
        raise TypeError(
            f"The shape that {call.op.func} gives depends on values, which a model that is split cannot follow."
        )
    if (
        Geometry.of(blank) == Geometry.of(values)
        and blank.untyped_storage().nbytes() == values.untyped_storage().nbytes()
    ):
        return values
    storage = torch.empty(blank.untyped_storage().nbytes(), dtype=torch.uint8, device=blank.device).untyped_storage()
    return Geometry.of(blank).on(storage).copy_(values)
