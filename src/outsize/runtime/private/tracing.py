"""Fake tensors and `torch.compile`."""

import copy
import functools
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_C: Any = torch._C
_COMPOSITE_HOMES = ("torch.nn.functional", "torch._C._nn", "torch.functional", "torch._C._linalg")


@contextmanager
def fake_tensors() -> Iterator[Callable[[Any], Any]]:
    """Make tensors that have shapes and no data. Gives a `deepcopy` that makes fake ones of real ones."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def copy_as_fake(value: Any) -> Any:
        with _disable_current_modes(), FakeCopyMode(mode):
            return copy.deepcopy(value)

    logger = logging.getLogger(FakeTensorMode.__module__)  # It logs each error that it raises.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with mode:
            yield copy_as_fake
    finally:
        logger.disabled = was_disabled


_FAKE = _C._TorchDispatchModeKey.FAKE


def is_faking() -> bool:
    """Whether this thread makes fake tensors, as `torch.export` does to trace and to load."""
    return _C._get_dispatch_mode(_FAKE) is not None


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def keep_the_compiler_out(*functions: Callable[..., Any]) -> None:
    """Of those functions and all that they call, also where a compiled function reaches them between two graphs."""
    frames: Any = importlib.import_module("torch._dynamo.eval_frame")
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(*[frames.FrameAction.SKIP] * 2))


def run_compiled_functions_eagerly(when: Callable[[], bool]) -> None:
    """Torch's own `force_eager` would hold for every thread, and break `torch.cond`, which has to be traced."""
    frames: Any = importlib.import_module("torch._dynamo.eval_frame")
    usual = frames._callback_from_stance

    def choose(callback: Any) -> Any:
        if (chosen := usual(callback)) is None or _is_tracing_a_branch() or not when():
            return chosen
        # After torch 2.11, `fullgraph=True` insists on a compiled frame.
        if (set_count := getattr(frames, "set_fullgraph_compiled_frame_count", None)) and set_count(-1) >= 0:
            set_count(1)
        return None

    keep_the_compiler_out(choose)
    frames._callback_from_stance = choose


def _is_tracing_a_branch() -> bool:
    return bool(importlib.import_module("torch._higher_order_ops.utils")._in_hop_compile())


def wrap_compiled_regions(wrap: Callable[[torch.fx.GraphModule, Callable[[], Any], bool], Any]) -> None:
    """Have `torch.compile` run `wrap(graph, compile, is_inductors)` for each region that it traces.

    What it has compiled so far is traced again. Regions that replay CUDA graphs do not count as Inductor's.
    """
    graphs: Any = importlib.import_module("torch._dynamo.output_graph").OutputGraph
    usual = graphs.call_user_compiler

    def call_user_compiler(self: Any, graph: torch.fx.GraphModule, *args: Any) -> Any:
        if self.export or _is_tracing_a_branch():
            return usual(self, graph, *args)
        is_inductors, backend = False, self.compiler_fn
        while backend is not None and not is_inductors:
            is_inductors = isinstance(backend, torch._TorchCompileInductorWrapper)
            is_inductors &= is_inductors and not backend.config.get("triton.cudagraphs")
            backend = vars(backend).get("_torchdynamo_orig_backend") if hasattr(backend, "__dict__") else None
        return wrap(graph, lambda: usual(self, graph, *args), is_inductors)

    graphs.call_user_compiler = call_user_compiler
    forget_compiled_regions()


def inline_nested_regions(graph: torch.fx.GraphModule) -> None:
    """So that the graph runs eagerly. The operator of `nested_compile_region` has a backward only while tracing."""
    for module in (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)):
        if nodes := module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
            for node in nodes:
                node.target = _call_subgraph
            module.recompile()


def _call_subgraph(subgraph: Callable[..., Any], _identifier: str, *operands: Any) -> Any:
    return subgraph(*operands)


def forget_compiled_regions() -> None:
    importlib.import_module("torch._dynamo").reset_code_caches()


def wrap_inductor_graphs(run: Callable[[Callable[[list[Any]], Any], list[Any]], Any]) -> None:
    """Have the forward and the backward graphs of Inductor's regions go through `run(kernels, inputs)`."""
    kind: Any = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
    usual = kind.__call__
    if not hasattr(usual, "__wrapped__"):
        kind.__call__ = functools.wraps(usual)(lambda self, inputs: run(functools.partial(usual, self), inputs))


@contextmanager
def compiling_in_this_process() -> Iterator[None]:
    """Inductor would start workers that each import torch, and compile backward only once memory is at its peak."""
    with (
        importlib.import_module("torch._inductor.config").patch(compile_threads=1),
        importlib.import_module("torch._functorch.config").patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def made_inside(node: torch.fx.Node) -> list[Tensor]:
    """The fake tensors that a traced composite function makes besides its results, such as attention's scores."""
    results, home = node.meta.get("example_value"), str(getattr(node.target, "__module__", ""))
    first = results[0] if isinstance(results, tuple) and results else results
    if node.op != "call_function" or not isinstance(first, FakeTensor) or not home.startswith(_COMPOSITE_HOMES):
        return []
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("example_value"))
    shapes: Any = first.fake_mode.shape_env
    noting, given = _Noting(), [args, kwargs]
    with (
        suppress(Exception),  # Such as for types that only autocast makes agree.
        shapes.suppress_guards(),
        shapes.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        first.fake_mode,
        noting,
    ):
        given.append(node.target(*args, **kwargs))  # type: ignore[operator]
    known = {each.untyped_storage()._cdata for each in tree_leaves(given) if isinstance(each, FakeTensor)}
    return [each for each in noting.made if each.untyped_storage()._cdata not in known]


class _Noting(TorchDispatchMode):
    """Keeps what each operation gives."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        if not func.is_view:
            self.made += [
                each for each in tree_leaves(results) if type(each) is FakeTensor and each.layout is torch.strided
            ]
        return results


def evaluator(known: Sequence[tuple[Any, Any]]) -> Callable[[Any], int]:
    """Works out a traced size, given the values of some. The others have theirs from the trace, or count as 1."""
    values = {size.node.expr: value for size, value in known if isinstance(size, torch.SymInt)}

    def value_of(size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        shapes = size.node.shape_env
        traced = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
        formula = size.node.expr
        return int(formula.subs({each: values.get(each, traced.get(each, 1)) for each in formula.free_symbols}))

    return value_of
