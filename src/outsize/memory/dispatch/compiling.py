"""Regions of `torch.compile`. One that fits stays compiled, as one operation. Any other runs eagerly, and is tiled.

Which it is follows from its sizes and the limit as stated, since compiled kernels round and draw in their own way.
"""

import sys
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.dispatch.engine import CPU, Engine
from outsize.memory.ops.calls import tensors_in
from outsize.memory.sizes import GIB, format_size
from outsize.runtime import private, trees

# The compiler's modules, and the C++ compiler that it starts.
COMPILER_BYTES = GIB
_FOR_BACKWARD = "outsize.needed_bytes"
# The gradients and buffers that are alive at once, as a multiple of a region's largest result.
_IN_FLIGHT = 3

Needs = Counter[torch.device]


class _Footprint(NamedTuple):
    """The most that a region takes on each device, by the operations that were traced."""

    inputs: Needs
    forward: Needs
    backward: Needs


class CompiledRegions:
    """Wraps each region as it is traced, and runs Inductor's graphs within the limit."""

    def __init__(self, engine: Engine, is_in_a_budget: Callable[[], bool]) -> None:
        self._engine, self._is_in_a_budget = engine, is_in_a_budget
        self._running = threading.local()
        private.run_compiled_functions_eagerly(when=self._lacks_room_to_compile)
        private.wrap_compiled_regions(self._wrap)

    def _lacks_room_to_compile(self) -> bool:
        if lacks := self._is_in_a_budget() and self._engine.rooms[CPU] < COMPILER_BYTES:
            _warn(f"the compiler needs {format_size(COMPILER_BYTES)} of the limit")
        return lacks

    def _wrap(self, graph: torch.fx.GraphModule, compile_it: Callable[[], Any], is_inductors: bool) -> Any:
        footprints: dict[Hashable, _Footprint] = {}
        sizes = _Sizes(graph)

        def footprint(args: Sequence[Any]) -> _Footprint:
            key = tuple(args[at].shape if isinstance(args[at], Tensor) else args[at] for at in sizes.varying)
            if key not in footprints:
                footprints[key] = sizes.footprint(args)
            return footprints[key]

        compiled = None
        # With sizes that vary, a later call may fit though this one does not.
        if not self._is_in_a_budget() or (is_inductors and (sizes.varying or self._fits(sizes.footprint(None)))):
            compiled = self._compile(compile_it)
            if is_inductors:
                private.wrap_inductor_graphs(self._run_graph)
        private.inline_nested_regions(graph)

        def region(*args: Any) -> Any:
            is_bounded = self._is_in_a_budget()
            if is_bounded and not (is_inductors and self._fits(needs := footprint(args))):
                _warn("it does not fit whole" if is_inductors else "only Inductor's kernels can be bounded")
            elif compiled is None:
                private.forget_compiled_regions()  # The next call compiles it.
            else:
                return self._run_region(compiled, args, needs) if is_bounded else compiled(*args)
            return graph(*args)

        private.keep_the_compiler_out(region)
        return region

    def _compile(self, compile_it: Callable[[], Any]) -> Any:
        if not self._is_in_a_budget():
            return compile_it()
        with self._engine.exclusively():
            self._engine.host_pager.make_room_if_possible(COMPILER_BYTES)
        with private.compiling_in_this_process():
            return compile_it()

    def _fits(self, footprint: _Footprint) -> bool:
        total = footprint.inputs + footprint.forward + footprint.backward
        return all(total[device] <= room for device, room in self._engine.rooms.items())

    def _run_region(self, compiled: Callable[..., Any], args: Sequence[Any], footprint: _Footprint) -> Any:
        newest, self._running.needs = private.newest_node_number(), footprint.forward
        try:
            results = compiled(*args)
        finally:
            self._running.needs = None
        nodes: list[Any] = [each.grad_fn for each in trees.tensors(results)]
        while nodes:
            if (node := nodes.pop()) and newest < private.node_number(node) <= private.newest_node_number():
                node.metadata[_FOR_BACKWARD] = footprint.backward
                if node.name() != "CompiledFunctionBackward":
                    nodes += [each for each, _ in node.next_functions]
        return results

    def _run_graph(self, kernels: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        """Its kernels pass no dispatcher. So they find their inputs resident, and the room for all that they make."""
        if not self._is_in_a_budget():
            return kernels(inputs)
        engine, node = self._engine, private.running_node()
        needs = getattr(self._running, "needs", None) or (node and node.metadata.get(_FOR_BACKWARD)) or Needs()
        with engine.exclusively():
            blocks = engine.make_resident([t for t in tensors_in(inputs) if t.device in engine.pagers], needs)
            with engine.pagers.computing_on(blocks):
                with private.without_any_mode(), engine.pagers.with_fallbacks():
                    results = kernels(inputs)
                blocks |= engine.pagers.use(tensors_in(results))
        return results


class _Sizes:
    """The storages of a traced region, whose sizes may be formulas.

    Attributes:
        varying: The positions of the inputs that those depend on.
    """

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self._inputs = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        self.varying = [at for at, each in enumerate(self._inputs) if any(map(_is_symbolic, _lengths(each)))]
        # By storage: its device and size, whether it is an input and takes a gradient, and its first and last node.
        self._storages: dict[int, list[Any]] = {}
        self._inside: list[Tensor] = []
        inner = (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
        for at, node in enumerate(node for each in inner for node in each.graph.nodes):
            self._inside += (hidden := private.made_inside(node))  # Held, so that no other storage gets their ids.
            for source in (node, *node.all_input_nodes):
                for tensor in trees.tensors([source.meta.get("example_value"), hidden if source is node else []]):
                    for part in private.plain_tensors_in(tensor):
                        storage = part.untyped_storage()
                        facts = [part.device, storage.nbytes(), source.op == "placeholder", part.requires_grad, at, at]
                        self._storages.setdefault(private.storage_id(storage), facts)[-1] = at
        self._is_differentiated = any(each[3] and not each[2] for each in self._storages.values())

    def footprint(self, args: Sequence[Any] | None) -> _Footprint:
        """For those inputs, or for the ones that it was traced with."""
        pairs = [] if args is None else [(_lengths(self._inputs[at]), _lengths(args[at])) for at in self.varying]
        value_of = private.evaluator([pair for symbols, values in pairs for pair in zip(symbols, values, strict=False)])
        inputs, gradients, largest, held, peak, changes = Needs(), Needs(), Needs(), Needs(), Needs(), []
        for device, formula, is_input, takes_gradient, first, last in self._storages.values():
            nbytes = value_of(formula)
            if is_input:
                inputs[device] += nbytes
                gradients[device] += nbytes * (takes_gradient and self._is_differentiated)
            else:  # Backward may need any of them.
                largest[device] = max(largest[device], nbytes)
                changes += [(first, nbytes, device), *[(last + 0.5, -nbytes, device)] * (not self._is_differentiated)]
        for _, nbytes, device in sorted(changes, key=lambda change: change[0]):
            held[device] += nbytes
            peak[device] = max(peak[device], held[device])
        in_flight = Needs({device: _IN_FLIGHT * nbytes * self._is_differentiated for device, nbytes in largest.items()})
        return _Footprint(inputs, peak + largest, gradients + in_flight)


def _lengths(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, Tensor) else [value]


def _is_symbolic(length: Any) -> bool:
    return isinstance(length, torch.SymInt)


def _warn(reason: str) -> None:
    packages = (
        str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())
    )
    stacklevel = next((at for at, name in enumerate(packages, 1) if name not in ("outsize", "torch")), 1)
    warnings.warn(
        f"A function under torch.compile runs eagerly inside this budget, since {reason}. Its results are those of "
        "the uncompiled function.",
        stacklevel=stacklevel,
    )
