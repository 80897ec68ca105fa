"""A device that behaves as a GPU does wherever the engine could go wrong, and computes with the CPU's kernels.

- Its memory has a capacity and a cap, past which it raises `OutOfMemoryError`. Freed memory is overwritten.
- A copy on a side stream happens only when somebody waits for it.
- Such a copy fails if it has not waited for the kernels that use its memory.
- A kernel is native code: no thread is paused inside one, and it asks for writable data only where it writes.
- A kernel fails on memory that is neither the device's nor pinned.

Installing it changes the process for good, so it needs a process of its own.
"""

import contextlib
import ctypes
import functools
import threading
import time
import types
import weakref

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.tiers import cuda
from outsize.runtime.private import address_of

NAME = "standin"
MIB = 2**20
# As a multiple of the first argument. No forecast knows of it.
HIDDEN_WORKSPACES = {"aten::cummax": 3}

aten = torch.ops.aten
_ON_CPU = DispatchKeySet(DispatchKey.CPU)
_libraries = []
forbidden = {}


class Hazard(AssertionError):
    """On a real GPU this would be a race or an illegal address."""


state = types.SimpleNamespace(
    capacity=16 * 2**30,
    share=1.0,
    allocated=0,
    peak=0,
    kernels_queued=0,
    kernels_awaited=0,
    side_streams=weakref.WeakSet(),
    pinned=weakref.WeakKeyDictionary(),
    current=threading.local(),
)


class Allocation:
    def __init__(self, memory):
        self.memory, self.address, self.nbytes = memory, address_of(memory), 0
        nbytes = memory.nbytes() + -memory.nbytes() % 512
        if state.allocated + nbytes > state.capacity * state.share:
            raise torch.OutOfMemoryError(f"The stand-in is out of memory. Tried to allocate {nbytes / MIB:.2f} MiB.")
        self.nbytes = nbytes
        self.last_kernel = state.kernels_queued  # The allocator reuses memory that queued kernels still work on.
        state.allocated += nbytes
        state.peak = max(state.peak, state.allocated)

    def __del__(self, state=state, memset=ctypes.memset):
        state.allocated -= self.nbytes
        memset(self.address, 0xFF, min(self.memory.nbytes(), MIB))


class Stream:
    def __init__(self, device=None):
        self.copies, self.kernels_awaited, self._copying = [], 0, threading.RLock()
        state.side_streams.add(self)

    def wait_stream(self, other):
        assert other is COMPUTE
        self.kernels_awaited = state.kernels_queued

    def synchronize(self):
        with self._copying:  # Another thread may be in the middle of the last copy, and that has to be waited for too.
            while self.copies:
                target, source = self.copies.pop(0)
                target.copy_(source)
        state.kernels_awaited = max(state.kernels_awaited, self.kernels_awaited)


COMPUTE = object()


class Event:
    def __init__(self, enable_timing):
        self.is_done = False

    def record(self, stream):
        self.time = time.perf_counter()

    def synchronize(self):
        self.is_done = True

    def elapsed_time(self, end):
        if not end.is_done:
            raise Hazard("an event was read before anybody waited for it")
        return (end.time - self.time) * 1000


def synchronize(device=None):
    state.kernels_awaited = state.kernels_queued
    for stream in list(state.side_streams):
        stream.synchronize()


@contextlib.contextmanager
def on_stream(stream):
    state.current.stream = stream
    try:
        yield
    finally:
        state.current.stream = None


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def is_pinned(address):
    return any(address in addresses for addresses in list(state.pinned.values()))


def as_cpu(tensor):
    """A CPU tensor on the same bytes."""
    storage = tensor.untyped_storage()
    if message := forbidden.get(storage._cdata):
        raise RuntimeError(message)
    if not allocation_of(tensor) and storage.nbytes() and not is_pinned(address_of(storage)):
        raise Hazard("a kernel touched memory that the device cannot reach")
    alias = torch._C._construct_storage_from_data_pointer(address_of(storage), torch.device("cpu"), storage.nbytes())
    alias.keeps = allocation_of(tensor) and allocation_of(tensor).memory
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(address_of(memory), torch.device(NAME, 0), memory.nbytes())
    storage.allocation = Allocation(memory)
    forbidden.pop(storage._cdata, None)  # The mark of a dead storage that had this address.
    cuda.private._set_resizable(storage)
    return storage


def on_device(tensor):
    """Takes over a CPU tensor's memory."""
    result, storage = torch._C._acc.create_empty_tensor((0,), tensor.dtype), device_storage(tensor.untyped_storage())
    geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, result, storage, *geometry)


def as_native_code(function):
    """Tracing does not reach into it."""
    api = {
        name: ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((f"PyThreadState_{name}", ctypes.pythonapi))
        for name in ("Get", "EnterTracing", "LeaveTracing")
    }

    @functools.wraps(function)
    def untraced(*args, **kwargs):
        api["EnterTracing"](thread := api["Get"](None))
        try:
            return function(*args, **kwargs)
        finally:
            api["LeaveTracing"](thread)

    return untraced


@as_native_code
def launch(op, *args, **kwargs):
    state.kernels_queued += 1
    for written in Call(describe(op), args, kwargs).written():
        torch._C.StorageBase.data_ptr(written.untyped_storage())
    originals = {}

    def convert(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not is_ours(value):
            if (
                isinstance(value, torch.Tensor)
                and value.dim()
                and "index" not in op.name()
                and op != aten.copy_.default
            ):
                raise RuntimeError(f"Expected all tensors of {op} to be on the same device")
            return value
        if allocation := allocation_of(value):
            allocation.last_kernel = state.kernels_queued
        twin = as_cpu(value) if value.untyped_storage().nbytes() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(twin)] = value, twin
        return twin

    def convert_back(result):
        if id(result) not in originals:
            return result if any(result is each for each in args) else on_device(result)
        original = originals[id(result)][0]
        if result.shape != original.shape:  # An `out=` tensor that was resized.
            resize(original, result.shape)
            as_cpu(original).copy_(result)
        return original

    hidden = HIDDEN_WORKSPACES.get(op.name(), 0)
    _workspace = hidden and Allocation(torch.UntypedStorage(hidden * args[0].nbytes))
    return tree_map_only(torch.Tensor, convert_back, op(*tree_map(convert, args), **tree_map(convert, kwargs)))


def copy(target, source, non_blocking=False):
    stream = getattr(state.current, "stream", None)
    if stream is None:
        return launch(aten.copy_.default, target, source)
    on_gpu, on_host = (target, source) if is_ours(target) else (source, target)
    if not is_pinned(address_of(on_host.untyped_storage())) or not non_blocking:
        raise Hazard("a transfer would block the computation")
    if allocation_of(on_gpu).last_kernel > max(stream.kernels_awaited, state.kernels_awaited):
        raise Hazard("a transfer did not wait for the kernels that use its memory")
    stream.copies.append([as_cpu(each) if is_ours(each) else each for each in (target, source)])
    return target


def resize(tensor, shape, memory_format=None):
    layout = torch.empty(shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    old, nbytes = tensor.untyped_storage(), (tensor.storage_offset() + layout.numel()) * tensor.itemsize
    if nbytes > old.nbytes():
        new = device_storage(torch.UntypedStorage(nbytes))
        ctypes.memmove(address_of(new), address_of(old), old.nbytes())
        swap_memory(old, new)
    return aten.as_strided_.default.redispatch(_ON_CPU, tensor, layout.shape, layout.stride())


def swap_memory(a, b, swap=cuda.private.swap_memory):
    swap(a, b)
    a.allocation, b.allocation = getattr(b, "allocation", None), getattr(a, "allocation", None)


def pinned_bytes(nbytes):
    memory = torch.zeros(1 << (nbytes - 1).bit_length(), dtype=torch.uint8)
    storage = memory.untyped_storage()
    state.pinned[storage] = range(address_of(storage), address_of(storage) + storage.nbytes())
    return memory[:nbytes]


def _cudnn_batch_norm(*args):
    return (*aten.native_batch_norm(*args), args[0].new_empty(0, dtype=torch.uint8))


def _cudnn_batch_norm_backward(input, gradient, *args):
    return aten.native_batch_norm_backward(gradient, input, *args[:5], True, args[5], [True] * 3)


def _register_kernels():
    library = torch.library.Library("aten", "IMPL")
    special = {
        "copy_": copy,
        "resize_": resize,
        "cudnn_batch_norm": _cudnn_batch_norm,
        "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
    }
    for name, kernel in special.items():
        library.impl(name, kernel, "PrivateUse1")
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {*with_cpu_kernel, "aten::convolution", "aten::convolution_backward"}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or packet in (*special, "_fused_sdp_choice"):
            continue
        op = getattr(getattr(aten, packet), overload or "default")
        only_metadata = op.is_view or packet in ("set_", "is_set_to")
        kernel = functools.partial(op.redispatch, _ON_CPU) if only_metadata else functools.partial(launch, op)
        library.impl(op, kernel, "PrivateUse1")
    _libraries.append(library)


def _reset_peak(device=None):
    state.peak = state.allocated


def _module():
    """The part of `torch.cuda` that outsize and the tests call."""
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        Stream=Stream,
        Event=Event,
        stream=on_stream,
        device=contextlib.nullcontext,
        current_stream=lambda device=None: COMPUTE,
        synchronize=synchronize,
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (state.capacity - state.allocated, state.capacity),
        memory_allocated=lambda device=None: state.allocated,
        memory_reserved=lambda device=None: state.allocated,
        max_memory_reserved=lambda device=None: state.peak,
        reset_peak_memory_stats=_reset_peak,
        memory_stats_as_nested_dict=lambda device: {"allocated_bytes": {"all": {"current": state.allocated}}},
        get_per_process_memory_fraction=lambda device=None: state.share,
        set_per_process_memory_fraction=lambda share, device=None: setattr(state, "share", share),
    )


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(NAME, backend_module=_module())
    _register_kernels()
    cuda.private.swap_memory = swap_memory
    # Only CUDA builds of torch have these two.
    torch._C._set_storage_data_ptr_access_error_msg = forbidden.__setitem__
    torch._C._clear_storage_data_ptr_access_error_msg = forbidden.pop
    cuda.DEVICE_TYPES.add(NAME)
    cuda.pinned_bytes, cuda.unpin_unused = pinned_bytes, lambda: None
    return torch.device(NAME, 0)
