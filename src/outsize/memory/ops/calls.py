"""One call of an operator, with its arguments by name."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.runtime import private, trees
from outsize.runtime.private import OpOverload

_OVER_ALL_PARAMETERS = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_SEQUENCES, _INEXACT = (list, tuple), (float, complex)
_PLAIN = (int, float, str, torch.dtype, torch.device, torch.memory_format, torch.layout)


@dataclass(frozen=True, eq=False)
class Operator:
    """All that is known of an operator. `memory.operators.describe` gives it.

    Attributes:
        written: The arguments that it changes.
        is_view: It allocates nothing, and touches no data.
        makes_new_owner: It gives a storage a tensor with a version counter of its own.
        takes_all_parameters: It is a `foreach` operation or a fused optimizer.
        asks_for_address: Though it is a view.
        reads_data: False if it takes only a shape from its arguments.
        leaves_versions: It counts on inner operations to tell autograd of its writes, which below a mode they do not.
        fills_results: False if it leaves them uninitialised, and so not yet resident.
        needs_storage: It may resize or keep a storage, or see more in it than its arguments' views.
        is_repeatable: Equal arguments and random state give equal bits. `None` means so if it has a rule.
        may_be_any_size: Even small arguments can give a large result.
        count_results: For results whose size depends on the data, a function of `data_dependent`.
        meta: Gives its results as meta tensors, from a call on such, where torch cannot.
        workspace: A `WorkspaceModel`, if its kernel is unlike the usual.
        rule: Lays down the passes that tile it, and gives the results.
        rule_out_of_place: For an in-place operator, a rule that gives a new tensor, with which a chain can go on.
        rule_packed: A rule that keeps the last result in fewer bytes, from which its last pass unpacks it.
        tables: The arguments that its rule looks up in, which cannot be pulled.
        autocast: The kinds of device and the types with which a Python kernel's own operations are cast.
        lowering: Computes it by other operators, where it has no plan.
        has_python_kernel: It is a custom operator, whose function may make any operations.
        differs_under_a_mode: Its gradient has another formula while any dispatch mode is active.
        factors: For a product, its factors and the multiplications that one element of its result takes.
    """

    func: OpOverload
    kernel: Callable[..., Any]
    name: str
    overload: str
    positions: dict[str, int]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool
    is_random: bool
    is_collective: bool
    takes_tensors: bool
    takes_all_parameters: bool
    leaves_versions: bool
    makes_new_owner: bool = False
    reads_data: bool = True
    fills_results: bool = True
    needs_storage: bool = False
    is_repeatable: bool | None = None
    may_be_any_size: bool = False
    count_results: Callable[["Call", Callable[[str, Tensor], int]], int] | None = None
    meta: Callable[["Call"], Any] | None = None
    workspace: Any = None
    rule: Callable[[Any, "Call"], Any] | None = None
    rule_out_of_place: Callable[[Any, "Call"], Tensor] | None = None
    rule_packed: Callable[[Any, "Call"], Any] | None = None
    factors: Callable[["Call"], tuple[list[Tensor], float]] | None = None
    tables: tuple[str, ...] = ()
    lowering: Callable[["Call", int], Any] | None = None
    has_python_kernel: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    asks_for_address: bool = False
    differs_under_a_mode: bool = False


@functools.cache
def from_schema(func: OpOverload) -> Operator:
    """What the operator's schema and tags tell."""
    schema = private.schema(func)
    name = schema.name.removeprefix("aten::")
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    changes_only_shape = torch.Tag.inplace_view in func.tags and not name.startswith("resize")
    is_composite, is_collective = private.is_composite(func), "c10d" in func.namespace
    takes_a_list = any(str(first.type) == "List[Tensor]" for first in schema.arguments[:1])
    return Operator(
        func=func,
        kernel=private.kernel_of(func),
        name=name,
        overload=schema.overload_name or "default",
        positions={argument.name: position for position, argument in enumerate(schema.arguments)},
        defaults={argument.name: argument.default_value for argument in schema.arguments},
        written=written,
        is_view=not is_composite and (func.is_view or changes_only_shape),
        is_composite=is_composite,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        is_collective=is_collective,
        takes_tensors=any("Tensor" in str(argument.type) and not argument.is_out for argument in schema.arguments),
        takes_all_parameters=name.startswith(_OVER_ALL_PARAMETERS) and "out" not in written and takes_a_list,
        leaves_versions=name.startswith("_foreach_") and written == ("self",),
        needs_storage=is_collective or name.startswith(("as_strided", "resize")),
    )


class Call:
    """An operator with its arguments. `call["dim"]` gives one by name, or its default.

    Attributes:
        tensors: The arguments that have an ordinary storage.
        unusual: The tensors among the arguments that have none, such as sparse ones.
        signature: Equal for calls that take equal memory.
    """

    __slots__ = ("args", "kwargs", "op", "signature", "tensors", "unusual")

    def __init__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors: list[Tensor] = []
        self.unusual: list[Tensor] = []
        self.signature: Hashable = (
            op,
            self._sign(args),
            tuple(kwargs),
            self._sign(kwargs.values()),
            torch.get_default_dtype(),
        )

    def __getitem__(self, name: str) -> Any:
        position = self.op.positions[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, self.op.defaults[name])

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.op.positions else default

    def named(self) -> dict[str, Any]:
        """The arguments that were given."""
        return dict(zip(self.op.positions, self.args, strict=False)) | self.kwargs

    def named_tensors(self) -> dict[str, Tensor]:
        """Those of them that are a single tensor."""
        return {name: value for name, value in self.named().items() if isinstance(value, Tensor)}

    def read(self) -> list[Tensor]:
        """The arguments whose data the kernel touches."""
        return self.tensors if self.op.reads_data else []

    def written(self) -> list[Tensor]:
        if self.op.is_collective:  # Their schemas do not say which.
            return self.tensors
        if not self.op.written:
            return []
        targets = [self[name] for name in self.written_names()]
        if not self.unusual:
            return tensors_in(targets)
        unusual = [each for each in self.unusual if any(each is leaf for leaf in trees.leaves(targets))]
        return tensors_in(targets) + [part for each in unusual for part in private.parts_of(each)]

    def written_names(self) -> tuple[str, ...]:
        """A fused optimizer writes to the gradients only to unscale them."""
        is_unscaled = self.op.takes_all_parameters and self.get("grad_scale", 1) is None
        return tuple(name for name in self.op.written if name != "grads") if is_unscaled else self.op.written

    def hidden_tensors(self) -> list[Tensor]:
        """The ordinary tensors that the unusual ones are made of."""
        return [part for tensor in self.unusual for part in private.parts_of(tensor)]

    def run(self, /, **changes: Any) -> Any:
        """Run the kernel, with some arguments replaced."""
        with self.autocasting() if self.op.autocast else nullcontext():
            return self.op.kernel(**self.named() | changes) if changes else self.op.kernel(*self.args, **self.kwargs)

    def run_flat(self, pieces: Sequence[Tensor], length: int) -> list[Tensor]:
        """Run an elementwise kernel on flat pieces of the tensors that it reads."""
        shaped = pieces if self.op.reads_data else [each.new_empty(length) for each in self.tensors]
        changes = {name: value for name, value in (("size", [length]), ("memory_format", None)) if name in self.named()}
        return tensors_in(self.with_tensors(shaped).run(**changes))

    @contextmanager
    def autocasting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device_type, dtype in self.op.autocast:
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            yield

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        """The same call on others, in the order of `tensors`. For one that has no list of them."""
        remaining = iter(tensors)

        def swapped(value: Any) -> Any:
            return next(remaining) if isinstance(value, Tensor) else value

        return Call(self.op, [*map(swapped, self.args)], {name: swapped(each) for name, each in self.kwargs.items()})

    def _sign(self, values: Any) -> tuple[Hashable, ...]:
        parts: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                if private.has_plain_storage(value):
                    self.tensors.append(value)
                    size = value.untyped_storage().nbytes()
                    parts.append((value.shape, value.stride(), value.dtype, value.device, size))
                else:
                    self.unusual.append(value)
                    parts.append((value.layout, *(part.shape for part in private.parts_of(value))))
            elif isinstance(value, _SEQUENCES):
                parts.append(self._sign(value))
            elif isinstance(value, _INEXACT) and self.tensors:
                parts.append(type(value))  # A learning rate changes at each step, and no size depends on it.
            elif isinstance(value, _PLAIN):
                parts.append((type(value), value))
            else:
                parts.append(type(value))
        return tuple(parts)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that have an ordinary storage, in an argument or a result."""
    if isinstance(value, Tensor):
        return [value] if private.has_plain_storage(value) else []
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, _SEQUENCES) else []
