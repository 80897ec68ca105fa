"""Every private API of torch that outsize uses. Check this module first when torch has a new release."""

import copy
import ctypes
import functools
import importlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]

_C: Any = torch._C


class Mode(TorchDispatchMode):
    """A mode that sees higher-order operators too, and costs as little as torch allows."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch would not trace the branches of `torch.cond`.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that keeps the compiler out is slow, and `keep_the_compiler_out` costs nothing.


def load_lazy_modules() -> None:
    """Import what the first operation under a mode would, so that it counts before the limit is set."""
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.fx.experimental.symbolic_shapes")


def is_active(mode: type[TorchDispatchMode]) -> bool:
    """Whether this thread's operations already pass through such a mode."""
    return any(isinstance(active, mode) for active in _get_current_dispatch_mode_stack())


def is_only_mode(mode: type[TorchDispatchMode]) -> bool:
    return [type(active) for active in _get_current_dispatch_mode_stack()] == [mode]


def is_called_by_autograd(depth: int) -> bool:
    """Whether the function so many frames up was reached from a backward pass with no Python in between."""
    caller = sys._getframe(depth + 1).f_back
    return caller is None or caller.f_code.co_name == "_engine_run_backward"


@contextmanager
def in_this_thread_alone(mode: TorchDispatchMode) -> Iterator[None]:
    """Entering a mode in the usual way also sets flags that every thread sees."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def without_modes() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()


def without_function_modes() -> AbstractContextManager[None]:
    return _C.DisableTorchFunction()


def backward_under_function_modes(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """`torch.autograd.backward`, which would show itself to each function mode and so switch that off."""
    autograd: Any = torch.autograd
    tensors, inputs = ((each,) if isinstance(each, Tensor) else tuple(each or ()) for each in (tensors, inputs))
    seeds = autograd._make_grads(tensors, autograd._tensor_or_tensors_to_tuple(grad_tensors, len(tensors)), False)
    keeps = create_graph if retain_graph is None else retain_graph
    autograd._engine_run_backward(
        tensors, seeds, keeps, create_graph, inputs, allow_unreachable=True, accumulate_grad=True
    )


def without_the_innermost_mode() -> AbstractContextManager[Any]:
    return _pop_mode_temporarily()


@contextmanager
def bare_kernels() -> Iterator[None]:
    """Run operations as they are, with no mode, subclass, autograd or autocast in the way."""
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._DisableAutocast(),
        _C._AutoDispatchBelowADInplaceOrView(),
        _C._DisableFuncTorch(),
    ):
        yield


def wrap_printing(wrap: Callable[[Tensor], AbstractContextManager[Any]]) -> None:
    """Torch prints a tensor with every mode switched off. Have it read the values inside `wrap(tensor)`."""
    printing: Any = importlib.import_module("torch._tensor_str")
    usual = printing._tensor_str

    def values_as_text(tensor: Tensor, indent: int) -> str:
        with wrap(tensor):
            return usual(tensor, indent)

    printing._tensor_str = values_as_text


# A device and a type; the lists of parameters, of gradients and of each state; and the parameters' positions.
OptimizerGroup = tuple[tuple[torch.device, Any], tuple[list[list[Any]], list[int]]]


def regroup_optimizers(regroup: Callable[[OptimizerGroup, bool], Iterator[OptimizerGroup]]) -> None:
    """`foreach` and fused optimizers loop over groups of tensors. Have them loop over what `regroup` makes of each.

    It is also told whether the update has to stay on its device.
    """
    optimizer: Any = torch.optim.Optimizer
    usual = optimizer._group_tensors_by_device_and_dtype

    def grouped(lists: Any, with_indices: bool = False) -> Any:
        groups = usual(lists, with_indices)
        if torch.compiler.is_compiling():
            return groups
        caller = sys._getframe(1)
        is_torchs = str(caller.f_globals.get("__name__")).startswith("torch.optim.")
        must_stay = not is_torchs or caller.f_code.co_name.startswith("_group")  # Adafactor takes all groups first.
        must_stay |= bool(caller.f_locals.get("capturable")) and "fused" not in caller.f_code.co_name
        return _LazyGroups(groups, lambda: (each for group in groups.items() for each in regroup(group, must_stay)))

    optimizer._group_tensors_by_device_and_dtype = staticmethod(grouped)


class _LazyGroups(dict[Any, Any]):
    """Makes each group only once the loop has updated the one before."""

    def __init__(self, groups: dict[Any, Any], items: Callable[[], Iterator[OptimizerGroup]]) -> None:
        super().__init__(groups)
        vars(self).update(items=items, values=lambda: (value for _, value in items()))


# Fake tensors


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


# Compiling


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


def forget_compiled_regions() -> None:
    importlib.import_module("torch._dynamo").reset_code_caches()


def wrap_inductor_graphs(run: Callable[[Callable[[list[Any]], Any], list[Any]], Any]) -> None:
    """Have the forward and the backward graphs of Inductor's regions go through `run(kernels, inputs)`."""
    kind: Any = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
    usual = kind.__call__
    if not hasattr(usual, "__wrapped__"):
        kind.__call__ = functools.wraps(usual)(lambda self, inputs: run(functools.partial(usual, self), inputs))


def compiling_in_this_process() -> AbstractContextManager[Any]:
    """Inductor would start a pool of workers, each of which imports torch."""
    return importlib.import_module("torch._inductor.config").patch(compile_threads=1)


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


def plain_tensors_in(tensor: Tensor) -> list[Tensor]:
    """Itself, or those that a subclass such as `DTensor` wraps."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, Tensor) for part in plain_tensors_in(each)]
    return [tensor] if has_plain_storage(tensor := without_functorch(tensor)) else []


def without_any_mode() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def is_subgraph(argument: Any) -> bool:
    """Whether an argument of a higher-order operator is code for it to call."""
    return callable(argument) and not isinstance(argument, OpOverload | HigherOrderOperator)


def run_eager_kernel(func: HigherOrderOperator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


# Operators


def schema(func: OpOverload) -> Any:
    return func._schema


def kernel_of(func: OpOverload) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return func._op


def is_composite(func: OpOverload) -> bool:
    """Whether the operator is only a sequence of others. Such ones reach a mode under `inference_mode`."""
    name = func.name()
    return bool(
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CompositeImplicitAutograd)
        and not any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _BACKENDS)
    )


_BACKENDS = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.PrivateUse1)


def run_composite(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def amend_arguments(func: OpOverload, amend: Callable[..., Sequence[Any]]) -> object:
    """Pass the arguments of an operator through `amend`, below every mode, while the result is kept."""

    def kernel(keys: Any, *args: Any) -> Any:
        with bare_kernels():
            return func.redispatch(keys & _C._dispatch_keyset_full_after(DispatchKey.BackendSelect), *amend(*args))

    library = torch.library.Library("aten", "IMPL")
    library.impl(func, kernel, "BackendSelect", with_keyset=True)
    return library


def backend_flags() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and to set each flag by which torch picks a kernel or its precision."""
    names = ["mkldnn_enabled", "mkldnn_deterministic", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"]
    flags = [(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")) for name in names]
    accessors = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    for key in itertools.product(["cuda", "mkldnn"], ["matmul", "conv", "rnn"]):
        flags.append(tuple(functools.partial(each, *key) for each in accessors))  # type: ignore[arg-type]
    return flags


def sees_operations() -> bool:
    """False where torch has switched modes off for a moment, as it does to read the list in `torch.tensor`."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)


def overload_of(operator: Any) -> OpOverload:
    """Also of a packet with one overload, and of what `torch.library.custom_op` gives."""
    func = getattr(operator, "_opoverload", None) or getattr(operator, "default", operator)
    if not isinstance(func, OpOverload):
        raise TypeError(f"{operator!r:.80} is not an operator. Register it with torch.library.custom_op first.")
    return func


def has_python_kernel(func: OpOverload) -> bool:
    if func.name() in torch._library.custom_ops.OPDEFS:
        return True
    name = func.name().replace("::", "/")
    return any(f"{name}/{key}" in torch.library._impls for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))


def run_kernel(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Past the active mode, which goes on to see the operations inside."""
    devices = {each.device.type for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
    key = DispatchKey.CUDA if "cuda" in devices else DispatchKey.Meta if "meta" in devices else DispatchKey.CPU
    return func.redispatch(_C.DispatchKeySet(key), *args, **kwargs)


def callers_autocast(func: OpOverload) -> tuple[tuple[str, torch.dtype], ...]:
    """What would hold in an operator's kernel. Inside a mode, autocast is switched off."""
    keys = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
    kinds = [kind for kind, key in keys.items() if not _C._dispatch_has_kernel_for_dispatch_key(func.name(), key)]
    with _C._RestorePythonTLSSnapshot():
        return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def decomposition_of(func: OpOverload) -> Any:
    return importlib.import_module("torch._decomp").decomposition_table.get(func)


def has_batching_rule(func: OpOverload) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), DispatchKey.FuncTorchBatched))


def sharding_rules(func: OpOverload, arguments: dict[str, Any], results: int) -> list[tuple[int | None, ...]]:
    """DTensor's ways to shard a call with no partial value: the dimension of each result, and then of each argument."""
    if not torch.distributed.is_available():
        return []
    tensor: Any = importlib.import_module("torch.distributed.tensor")
    table = getattr(tensor.DTensor._op_dispatcher.sharding_propagator, "op_single_dim_strategy_funcs", {})
    if func not in table:
        return []

    def described(each: Tensor) -> Any:
        return tensor._dtensor_spec.TensorMeta(each.shape, each.stride(), each.dtype)

    given, schema = pytree.tree_map_only(Tensor, described, arguments), func._schema.arguments
    args = tuple(given.get(each.name, each.default_value) for each in schema if not each.kwarg_only)
    kwargs = {each.name: given[each.name] for each in schema if each.kwarg_only and each.name in given}
    try:
        rules = getattr(table[func], "func", table[func])(func, args, kwargs)
    except (AssertionError, RuntimeError, ValueError, IndexError):  # It does not take such arguments.
        return []
    plain = [[each for each in rule if each is not None] for rule in rules]
    plain = [rule for rule in plain if not any(isinstance(each, tensor.Partial) for each in rule)]
    dims = [tuple(getattr(each, "dim", None) for each in rule) for rule in plain]
    return [each for each in dims if None not in each[:results]]


def peak_allocation(run: Callable[[], Any]) -> tuple[Any, int]:
    """What it gives, and the most that torch's allocator held for it on the CPU. That is 0 under a user's profiler."""
    if _C._autograd._profiler_enabled():
        return run(), 0
    profiler = _C._profiler
    options = False, True, False, False, False, profiler._ExperimentalConfig()
    _C._autograd._enable_profiler_legacy(profiler.ProfilerConfig(profiler.ProfilerState.CPU, *options))
    try:
        result = run()
    finally:
        threads = _C._autograd._disable_profiler_legacy()
    changes = ([each.cpu_memory_usage() for each in events if each.kind() == "memory_alloc"] for events in threads)
    return result, sum(max(itertools.accumulate(each, initial=0)) for each in changes)


@contextmanager
def with_lazy_conjugates() -> Iterator[None]:
    """Inside a mode, torch no longer resolves the views that `conj` gives."""
    with (
        _C._SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        _C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
    ):
        yield


def longest_in(nested: Tensor) -> int:
    return int(nested._nested_tensor_size()[:, 0].max())


def has_own_cpu_kernel(func: OpOverload) -> bool:
    """False for a generated `out=` overload, which computes a fresh result and then copies it."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), DispatchKey.CPU))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is just a view of its storage: no wrapper, and no `__torch_dispatch__` of its own."""
    is_wrapper = has_own_dispatch(type(tensor)) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapper and has_plain_storage(tensor)


def without_functorch(tensor: Tensor) -> Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_plain_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor._is_zerotensor())


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The strided tensors inside a sparse or nested one."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values()] if tensor.is_nested else []


# Storages

# All of the process's memory, for the fields that each operation reads. A `ctypes` object takes ten times as long.
_WORD = ctypes.sizeof(ctypes.c_size_t)
_BYTES = memoryview((ctypes.c_char * 2**60).from_address(0)).cast("B")
_WORDS = _BYTES.cast("Q")


def offset_in_checkpoint(storage: torch.UntypedStorage) -> int:
    """Of one that `torch.load` has put on the meta device, or else -1."""
    return getattr(storage, "_checkpoint_offset", -1)


def storage_id(storage: UntypedStorage) -> int:
    return int(storage._cdata)


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors share the storage. Its Python object holds the one other reference."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def address_of(storage: UntypedStorage | int) -> int:
    """The data pointer, which `data_ptr` would count as handed out. A `storage_id` works in a finalizer too."""
    identity = storage if isinstance(storage, int) else storage._cdata
    return _WORDS[(identity + _fields().data) // _WORD]


# What `torch.save` passes a storage to, in its two formats.
STORAGE_WRITERS = ((_C.PyTorchFileWriter, "write_record"), (UntypedStorage, "_write_file"))
# What copies a storage into shared memory, as a `DataLoader`'s worker does with each batch.
STORAGE_SHARERS = ("_share_fd_cpu_", "_share_filename_cpu_")


def wrap_loading(load: Callable[[Any, int, int, Callable[[], Tensor]], Tensor]) -> None:
    """Have `torch.load` get each storage, as a tensor, from `load(file, offset, nbytes, read_as_usual)`."""
    opener: Any = torch.serialization._open_zipfile_reader

    class Reader(_C.PyTorchFileReader):  # type: ignore[misc]
        def __init__(self, file: Any) -> None:
            super().__init__(file)
            self._file = file

        def get_storage_from_record(self, name: str, count: int, kind: Any) -> Tensor:
            usual = functools.partial(super().get_storage_from_record, name, count, kind)
            return load(self._file, self.get_record_offset(name), count, usual) if kind is UntypedStorage else usual()

    opener.__init__ = lambda self, file: super(opener, self).__init__(Reader(file))


def can_watch_access() -> bool:
    """Torch 2.11 cannot."""
    return _materializer_offset() is not None


def watch_access(storage: UntypedStorage) -> bool:
    """Have torch note the next time that any code, C++ too, asks for writable data. False if it cannot.

    Torch calls a storage's materializer once at that moment, for copy-on-write, and then clears it. So one that does
    nothing is a dirty bit.
    """
    if (offset := _materializer_offset()) is None or (hook := _word(storage, offset)).value not in (0, _NO_OP):
        return False
    hook.value = _NO_OP
    _checks_access(storage).value = True
    return True


def is_access_watched(storage: UntypedStorage) -> bool:
    """Whether nothing has asked for writable data since `watch_access`."""
    offset, start = _materializer_offset(), storage._cdata
    is_hooked = offset is not None and _WORDS[(start + offset) // _WORD] == _NO_OP
    return is_hooked and _BYTES[start + _fields().resizable + 2] != 0


def unwatch_access(storage: UntypedStorage) -> None:
    if (offset := _materializer_offset()) is not None and (hook := _word(storage, offset)).value == _NO_OP:
        hook.value = 0


# A C function that changes nothing and needs no GIL.
_NO_OP = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0


def _checks_access(storage: UntypedStorage) -> ctypes.c_bool:
    """`has_mutable_data_ptr_check_`, the second flag after `resizable_`."""
    return ctypes.c_bool.from_address(storage._cdata + _fields().resizable + 2)


@functools.cache
def _materializer_offset() -> int | None:
    """It lies before the allocator, if copy-on-write sets that word and a write clears it."""
    offset = _fields().allocator - ctypes.sizeof(ctypes.c_size_t)
    with bare_kernels():
        storage = (sample := torch.empty(8, device="cpu")).untyped_storage()
        states = []
        for change in (Tensor.dim, torch._lazy_clone, Tensor.zero_):
            change(sample)
            states.append((bool(_word(storage, offset).value), _checks_access(storage).value))
    return offset if states == [(False, False), (True, True), (False, False)] else None


def swap_memory(a: UntypedStorage, b: UntypedStorage) -> None:
    """Every tensor on either storage gets the other's memory."""
    getattr(UntypedStorage, "_swap_data_ptr_", swap_fields)(a, b)


def swap_fields(a: UntypedStorage, b: UntypedStorage) -> None:
    """`_swap_data_ptr_`, which torch 2.11 lacks. The pointer, its deleter, the size and the flags lie in a row."""
    row = ctypes.c_char * (_fields().allocator + ctypes.sizeof(ctypes.c_size_t) - _fields().data)
    first, second = (row.from_address(storage._cdata + _fields().data) for storage in (a, b))
    first.raw, second.raw = second.raw, first.raw


def point_at(storage: UntypedStorage, address: int, nbytes: int) -> None:
    """Free the storage's memory, and give it some that it does not own. It stays resizable."""
    allocator = _word(storage, _fields().allocator).value
    swap_memory(storage, _C._construct_storage_from_data_pointer(address, storage.device, nbytes))
    _word(storage, _fields().allocator).value = allocator
    _set_resizable(storage)


def point_into(storage: UntypedStorage, owner: UntypedStorage, start: int) -> None:
    """Free the storage's memory, and make it a slice of `owner`, which it keeps alive. It stays resizable."""
    allocator = _word(storage, _fields().allocator).value
    swap_memory(storage, _C.StorageBase.__getitem__(owner, slice(start, start + storage.nbytes())))
    _word(storage, _fields().allocator).value = allocator
    _set_resizable(storage)


def is_only_pythons(tensor: Tensor) -> bool:
    """Whether no C++ code holds the tensor, or any other on its storage."""
    return _C.TensorBase._use_count(tensor) == 1 and tensors_on(tensor.untyped_storage()) == 1


def storage_without_memory(nbytes: int, device: torch.device) -> UntypedStorage:
    """Views can be taken of it. A kernel that asks for its data gets an error, or a null pointer."""
    return _C._construct_storage_from_data_pointer(0, device, nbytes)


def missing_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    """One that has no memory yet. Whatever asks for its data, in C++ too, gets an error."""
    storage = (
        UntypedStorage(0, device="cpu") if device.type == "cpu" else torch.empty(0, device=device).untyped_storage()
    )
    point_at(storage, 0, nbytes)
    _set_throws(storage, True)
    return storage


def take_memory(storage: UntypedStorage) -> None:
    """Free it, and leave the storage as a `missing_storage`."""
    point_at(storage, 0, storage.nbytes())
    _set_throws(storage, True)


def give_memory(missing: UntypedStorage, filled: UntypedStorage) -> None:
    """`filled` is left empty."""
    _set_throws(missing, False)
    point_at(missing, 0, 0)
    swap_memory(missing, filled)


def set_on(tensor: Tensor, storage: UntypedStorage, *geometry: Any) -> Tensor:
    """`set_`, which looks at the data pointer, and so would refuse a `missing_storage`."""
    if not ctypes.c_bool.from_address(storage._cdata + _fields().resizable + 4).value or address_of(storage):
        return tensor.set_(storage, *geometry)
    _set_throws(storage, False)
    try:
        return tensor.set_(storage, *geometry)
    finally:
        _set_throws(storage, True)


def _set_throws(storage: UntypedStorage, throws: bool) -> None:
    """`throw_on_immutable_data_ptr_` is the fourth flag after `resizable_`."""
    ctypes.c_bool.from_address(storage._cdata + _fields().resizable + 4).value = throws
    _checks_access(storage).value = throws


def is_slice(storage: UntypedStorage) -> bool:
    """Whether it is a part of another storage, as the tensors of a file that safetensors has mapped are."""
    return _word(storage, _fields().deleter).value == _slice_deleter()


@functools.cache
def _slice_deleter() -> int:
    sample = _C.StorageBase.__getitem__(_cpu_sample(), slice(1, 2))
    return _word(sample, _fields().deleter).value


# The methods of a storage that reach its data without an operation, and whether others can write to it afterwards.
STORAGE_READERS = {"is_shared": False, "_get_filename": False, "_write_file": False, "copy_": False} | dict.fromkeys(
    "__getitem__ __setitem__ fill_ _byteswap _set_from_file _share_fd_cpu_ _share_filename_cpu_ _share_cuda_".split(),
    True,
)


def is_from_cpu_allocator(storage: UntypedStorage | int) -> bool:
    identity = storage if isinstance(storage, int) else storage._cdata
    return _WORDS[(identity + _fields().deleter) // _WORD] == _word(_cpu_sample(), _fields().deleter).value


def make_resizable(storage: UntypedStorage) -> None:
    """For one that `is_from_cpu_allocator`. NumPy takes the flag away, so it also tells that no array shares it."""
    _word(storage, _fields().allocator).value = _word(_cpu_sample(), _fields().allocator).value
    _set_resizable(storage)


def forbid_access(storage: UntypedStorage, message: str | None) -> None:
    """Make whatever asks for the data raise this message. `None` allows it again. CUDA only."""
    if message is not None:
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
    elif hasattr(_C, "_clear_storage_data_ptr_access_error_msg"):
        _C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    else:  # In torch 2.11, `throw_on_immutable_data_ptr_` is the fourth flag after `resizable_`.
        ctypes.c_bool.from_address(storage._cdata + _fields().resizable + 4).value = False


def weak_reference(tensor: Tensor) -> tuple[int, Any]:
    """A key for the tensor, or its base, and an object with `expired()`. A `weakref` would upset `swap_tensors`."""
    owner = base_of(tensor)
    return owner._cdata, _C._WeakTensorRef(owner)


class _Fields(NamedTuple):
    """The offsets of some fields in a `c10::StorageImpl`."""

    data: int
    deleter: int
    resizable: int
    allocator: int


@functools.cache
def _fields() -> _Fields:
    """Found by comparing storages that differ in them, so that another layout is an error and never a wrong write."""
    size = ctypes.sizeof(ctypes.c_size_t)
    own = _cpu_sample()
    address = _C.StorageBase.data_ptr(own)
    foreign = _C._construct_storage_from_data_pointer(address, own.device, own.nbytes())
    words = [_word(own, at * size).value for at in range(12)]
    data, after_size = words.index(address) * size, (words.index(own.nbytes()) + 1) * size
    # The size is followed by a word of flags, and then by the allocator.
    flags = [ctypes.string_at(storage._cdata + after_size, 4) for storage in (own, foreign)]
    differing = [at for at, pair in enumerate(zip(*flags, strict=True)) if pair == (1, 0)]
    allocators = [at for at in (after_size + size, after_size + 2 * size) if _word(own, at).value]
    allocators = [at for at in allocators if not _word(foreign, at).value]
    if len(differing) != 1 or len(allocators) != 1:
        raise RuntimeError(f"outsize does not know the storages of torch {torch.__version__}. Install torch 2.13.")
    # The deleter and its context follow, in an order that depends on the C++ library. Here the context is the data.
    deleter = data + (size if _word(own, data + size).value != address else 2 * size)
    return _Fields(data, deleter, after_size + differing[0], allocators[0])


@functools.cache
def _cpu_sample() -> UntypedStorage:
    return UntypedStorage(12345, device="cpu")


def _word(storage: UntypedStorage, offset: int) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(storage._cdata + offset)


def _set_resizable(storage: UntypedStorage) -> None:
    ctypes.c_bool.from_address(storage._cdata + _fields().resizable).value = True


# The GPU's allocator


def allocator_settings() -> str:
    if hasattr(_C, "_accelerator_getAllocatorSettings"):
        return _C._accelerator_getAllocatorSettings()
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")  # Torch 2.11.


def set_allocator_settings(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)


def launch_copies(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Between two devices it is a loop in C++."""
    torch._foreach_copy_(targets, sources, non_blocking=True)


def observe_refusals(observer: Callable[..., None]) -> None:
    """It is called with the device's index and the size, before the allocator raises. What it raises goes first."""
    _C._cuda_attach_out_of_memory_observer(observer)


def empty_host_cache() -> None:
    """Give back the pinned memory that nothing uses. Torch 2.11 has no public name for it."""
    (getattr(torch.accelerator, "empty_host_cache", None) or _C._host_emptyCache)()


# Autograd


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def alias_sharing_version(tensor: Tensor) -> Tensor:
    """`detach`, for use inside a mode, where it would otherwise start a version counter of its own."""
    with _C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def version_source(tensor: Tensor) -> Tensor:
    """A tensor whose version moves with this one's, and which keeps no memory alive."""
    return alias_sharing_version(tensor).set_(tensor.new_empty(0).untyped_storage(), 0, [0], [1])


@contextmanager
def gradient_hooks_held(tensor: Tensor) -> Iterator[tuple[list[Callable[..., Any]], list[Callable[..., Any]]]]:
    """Take off a leaf's hooks for the block. Gives those for its gradient, and those for after that is accumulated."""
    tables: list[Any] = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
    before = [dict(each or {}) for each in tables]
    for table in filter(None, tables):
        table.clear()
    try:
        yield list(before[0].values()), list(before[1].values())
    finally:
        for table, hooks in zip(tables, before, strict=True):
            if hooks:
                table.update(hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def newest_node_number() -> int:
    """Nodes are numbered as they are made, which is just before their operation reaches a mode."""
    return _C._autograd._get_sequence_nr() - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    return _C._current_autograd_node()


def wrap_backward(wrap: Callable[[Callable[[], Any], Sequence[Any]], Any]) -> None:
    """Have `backward` and `grad` go through `wrap(run, roots)`."""
    autograd: Any = torch.autograd
    usual = autograd._engine_run_backward

    @functools.wraps(usual)
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return wrap(lambda: usual(roots, *args, **kwargs), roots)

    autograd._engine_run_backward = run_backward


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def backward_pass_id() -> int:
    """It rises from one backward pass to the next, and is -1 outside them."""
    return _C._current_graph_task_id()


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return has_plain_storage(a) and has_plain_storage(b) and a.untyped_storage()._cdata == b.untyped_storage()._cdata


CUDNN_RNN = torch.ops.aten._cudnn_rnn.default, torch.ops.aten._cudnn_rnn_backward.default


# Convolution

CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def convolution_backend(input: Tensor, weight: Tensor, *settings: Any) -> Any:
    """The kernel that torch picks, given the values of `CONVOLUTION_SETTINGS`."""
    if input.dim() == 3 and not input.is_contiguous():  # Torch would make a contiguous copy, only to look at its shape.
        strides = input.shape[1] * input.shape[2], input.shape[2], 1
        input = set_on(input.new_empty(0), missing_storage(input.nbytes, input.device), 0, input.shape, strides)
    return _C._select_conv_backend(input, weight, None, *settings)


def convolution_format(input: Tensor, weight: Tensor, *settings: Any) -> torch.memory_format:
    """The layout that torch gives a convolution's results, which meta kernels do not know."""
    backend = convolution_backend(input, weight, *settings)
    if input.dim() == 3:  # Torch makes the input contiguous, and then runs it as 2D.
        input, weight = input.new_empty(1, 2, 1, 2), weight.unsqueeze(2)
    layout: torch.memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    return layout


def onednn_takes(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def onednn_transposed_convolution(
    input: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    result: Tensor = torch.ops.mkldnn._convolution_transpose_pointwise(
        input, weight, None, padding, [0] * len(stride), stride, dilation, groups, "none", [], ""
    )
    return result


# Layouts


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """The layout that kernels take a tensor to have, and give to their results."""
    return suggest_memory_format(tensor)


def works_in(results: Any) -> list[Any]:
    """The handles among the results of a collective's operator. One that ran on the caller's stream has none."""
    boxes = [
        each for each in (results if isinstance(results, tuple) else [results]) if isinstance(each, _C.ScriptObject)
    ]
    return [work for each in boxes if (work := torch.distributed.Work.unbox(each)) is not None]


def after_waiting_for_work(note: Callable[[Any], None]) -> None:
    kind: Any = torch.distributed.Work
    usual = kind.wait

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        result = usual(work, *args, **kwargs)
        note(work)
        return result

    kind.wait = wait


def wait_tensor(tensor: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def new_process_group(store: Any, rank: int, size: int) -> Any:
    """One that torch's engines can use, though there is no default group."""
    return torch.distributed.ProcessGroup(store, rank, size)


_group_numbers = itertools.count()


def add_backend(group: Any, device_type: str, kind: str, backend: Any) -> None:
    backend_type = getattr(torch.distributed.ProcessGroup.BackendType, kind)
    is_first = not group._device_types
    name = f"outsize-{next(_group_numbers)}" if is_first else group.group_name
    group._register_backend(torch.device(device_type), backend_type, backend)
    group._set_default_backend(backend_type)
    group._set_group_name(name)  # Its backends keep it.
    if is_first:
        _C._distributed_c10d._register_process_group(name, group)


def forget_process_group(group: Any) -> None:
    _C._distributed_c10d._unregister_process_group(group.group_name)


def mesh_of(group: Any, device_type: str) -> Any:
    """`DeviceMesh.from_group` would ask the default group for its ranks."""
    rank = group.rank()
    mesh: Any = torch.distributed.DeviceMesh(device_type, list(range(group.size())), _init_backend=False, _rank=rank)
    mesh._dim_group_names = [group.group_name]
    mesh.get_rank = mesh.get_local_rank = lambda *_, **__: rank
    return mesh


def ddp_reducer(leaves: list[Tensor], bucket_bytes: int, send: Callable[[Tensor], None]) -> Any:
    """The reducer of `DistributedDataParallel`. It hands each full bucket to `send`, and its views are the sums."""

    def hook(_: None, bucket: Any) -> Any:
        send(bucket.buffer())
        (done := torch.futures.Future[Tensor]()).set_result(bucket.buffer())
        return done

    # One with no backend. A reducer that is the last to hold gloo's joins its threads while it has the GIL, and hangs.
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    buckets, limits = torch.distributed._compute_bucket_assignment_by_size(leaves, [bucket_bytes])
    reducer = torch.distributed.Reducer(leaves, buckets, limits, group, gradient_as_bucket_view=True)
    torch.distributed._register_comm_hook(reducer, None, hook)
    return reducer


def restart_reducer(reducer: Any) -> None:
    reducer._reset_state()
    reducer.prepare_for_backward([])


def mark_ready(reducer: Any, number: int) -> None:
    reducer._autograd_hook(number)


def wrapper_tensor(kind: type[Tensor], view: Any, like: UntypedStorage) -> Any:
    """An instance of a subclass with no memory, as if it were a view of that `Geometry` on such a storage."""
    options: dict[str, Any] = {"dtype": view.dtype, "device": like.device, "storage_size": like.nbytes()}
    return Tensor._make_wrapper_subclass(kind, view.shape, view.strides, view.offset, **options)


def without_subclass_functions() -> AbstractContextManager[None]:
    return _C.DisableTorchFunctionSubclass()
