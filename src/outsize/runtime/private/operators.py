"""Schemas, kernels and the dispatcher."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from outsize.runtime.private.modes import bare_kernels

_C: Any = torch._C


def is_subgraph(argument: Any) -> bool:
    """Whether an argument of a higher-order operator is code for it to call."""
    return callable(argument) and not isinstance(argument, OpOverload | HigherOrderOperator)


def run_eager_kernel(func: HigherOrderOperator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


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


def has_own_cpu_kernel(func: OpOverload) -> bool:
    """False for a generated `out=` overload, which computes a fresh result and then copies it."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), DispatchKey.CPU))
