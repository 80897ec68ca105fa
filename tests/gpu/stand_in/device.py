"""The stand-in as a torch device: its memory, its kernels, and the part of `torch.cuda` that outsize calls."""

import contextlib
import ctypes
import functools
import types
import weakref

import torch
import torch._decomp
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import forecast
from outsize.memory.ops.geometry import first_byte, span_bytes
from outsize.memory.tiers import cuda, gpu
from outsize.runtime.private import address_of
from stand_in import libraries
from stand_in.allocator import MIB, Refused, allocator
from stand_in.clock import Accesses, Event, Hazard, Stream, as_kernel, clock, current_stream, off_the_clock, synchronize

NAME = "standin"
# As a multiple of the first argument. No forecast knows of it.
HIDDEN_WORKSPACES = {"aten::cummax": 3}
# What cuBLAS and cuDNN take past the allocator, as they load their kernels.
LIBRARY_BYTES = 300 * MIB
# The host's time for the allocator's statistics, which torch builds a dict of, and for a change of stream.
_STATISTICS_SECONDS, _SWITCH_SECONDS = 2e-5, 1e-5
_VIEW_SECONDS = 1e-6
_EVERYTHING = range(2**62)

aten = torch.ops.aten
_ON_CPU = DispatchKeySet(DispatchKey.CPU)
_libraries = []
forbidden = {}

state = types.SimpleNamespace(
    computes=True,  # If not, large tensors have no values, and a step takes only the time of its Python.
    workspace_share=0.0,  # What cuDNN's fastest convolution takes, as a multiple of the input.
    slow_convolutions=set(),
    hazards=[],  # Those that were found where nothing can be raised.
    launches=0,
    pinned=weakref.WeakKeyDictionary(),
    pinned_accesses=Accesses(),
)


class Allocation:
    place = None

    def __init__(self, memory):
        self.memory, self.address, self.stream = memory, address_of(memory), current_stream()
        self.place, self.accesses = allocator.allocate(memory.nbytes()), Accesses()

    @off_the_clock
    def __del__(self, state=state, allocator=allocator, memset=ctypes.memset):
        if self.place is None:
            return
        allocator.free(*self.place)
        memset(self.address, 0xFF, min(self.memory.nbytes(), MIB) * state.computes)
        try:  # The next kernel of its stream may get this memory.
            self.accesses.check(self.stream, _EVERYTHING, writes=True, what="memory was freed")
        except Hazard as hazard:
            state.hazards.append(hazard)


@contextlib.contextmanager
def on_stream(stream):
    outer, clock.current.stream = current_stream(), stream
    clock.now += _SWITCH_SECONDS
    try:
        yield
    finally:
        clock.current.stream = outer


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def is_pinned(address):
    return any(address in addresses for addresses in list(state.pinned.values()))


def note_access(tensor, *, writes):
    """By the current stream."""
    storage = tensor.untyped_storage()
    if message := forbidden.get(storage._cdata):
        raise RuntimeError(message)
    if allocation := allocation_of(tensor):
        allocation.accesses.note(current_stream(), _EVERYTHING, writes=writes)
    elif is_pinned(address_of(storage)):
        addresses = range(first_byte(tensor), first_byte(tensor) + span_bytes(tensor))
        state.pinned_accesses.note(current_stream(), addresses, writes=writes)
    elif is_ours(tensor) and storage.nbytes():
        raise Hazard("a kernel touched memory that the device cannot reach")


def as_cpu(tensor):
    """A CPU tensor on the same bytes."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(address_of(storage), torch.device("cpu"), storage.nbytes())
    alias.keeps = allocation_of(tensor) and allocation_of(tensor).memory
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(address_of(memory), torch.device(NAME, 0), memory.nbytes())
    storage.allocation = Allocation(memory)
    forbidden.pop(storage._cdata, None)  # The mark of a dead storage that had this address.
    cuda.private.storages._set_resizable(storage)
    return storage


def on_device(tensor):
    """Takes over a CPU tensor's memory."""
    result, storage = torch._C._acc.create_empty_tensor((0,), tensor.dtype), device_storage(tensor.untyped_storage())
    geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, result, storage, *geometry)


@as_kernel
def launch(op, kernel, *args, **kwargs):
    call, originals = Call(describe(op), args, kwargs), {}
    written = call.written()
    for each in written:
        torch._C.StorageBase.data_ptr(each.untyped_storage())
    is_copy = op is aten.copy_.default
    if not is_copy and "index" not in op.name() and any(each.dim() and not is_ours(each) for each in call.tensors):
        raise RuntimeError(f"Expected all tensors of {op} to be on the same device")

    def convert(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not is_ours(value):
            return value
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

    _workspace, slowdown = take_workspace(call)
    expected = forecast(call)
    if written and expected.results is not None:  # A kernel is refused its results before it writes anything.
        allocator.free(*allocator.allocate(expected.new_bytes))
    skips = not state.computes and expected.results is not None and not expected.is_small
    # A model may branch on its tokens and positions.
    skips &= expected.total_bytes > MIB or "index" in op.name() or any(map(torch.is_floating_point, call.tensors))
    seconds = seconds_of(call, expected.results) * slowdown
    if seconds:
        current_stream().enqueue(seconds)
        state.launches += 1
        for each in call.read():
            note_access(each, writes=any(each is target for target in written))
    if skips and written and op.name() != "aten::native_batch_norm":
        for each, meta in zip(written, tree_leaves(expected.results), strict=False):
            if each.shape != meta.shape:
                resize(each, meta.shape)
        results = None if op._schema.returns == [] else written[0] if len(written) == 1 else tuple(written)
    elif skips:
        results = tree_map_only(torch.Tensor, lambda meta: on_device(without_values(meta)), expected.results)
    else:
        with allocator.unfailing() if written else contextlib.nullcontext():
            results = kernel(*tree_map(convert, args), **tree_map(convert, kwargs))
            results = tree_map_only(torch.Tensor, convert_back, results)
    for each in filter(is_ours, tree_leaves(results) * bool(seconds)):
        if not any(each is given for given in call.tensors):
            note_access(each, writes=True)
    if op.name() in ("aten::_local_scalar_dense", "aten::equal", "aten::nonzero"):
        current_stream().synchronize()
    return results


def without_values(meta):
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)


def seconds_of(call, results):
    if call.op.name == "copy_" and call["self"].device != call["src"].device:
        on_host = call["src"] if is_ours(call["self"]) else call["self"]
        return clock.card.copy_seconds(call["self"].nbytes) * (1 if is_pinned(first_byte(on_host)) else 2)
    return clock.card.kernel_seconds(call, results)


def take_workspace(call):
    """Gives it, and how much slower the kernel is without."""
    if call.op.factors and allocator.outside_bytes < LIBRARY_BYTES:
        if allocator.available < LIBRARY_BYTES:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        allocator.outside_bytes = LIBRARY_BYTES
    if share := HIDDEN_WORKSPACES.get(call.op.func.name()):
        return Allocation(torch.UntypedStorage(share * call.args[0].nbytes)), 1
    if not call.op.name.startswith("convolution"):
        return None, 1
    if (key := (call.op, call["input"].shape, call["weight"].shape)) not in state.slow_convolutions:
        try:
            return Allocation(torch.UntypedStorage(int(state.workspace_share * call["input"].nbytes))), 1
        except Refused:
            state.slow_convolutions.add(key)
    return None, 3


def copy(target, source, non_blocking=False):
    if is_ours(source) and not is_ours(target) and not libraries.in_order_of_memory(source).is_contiguous():
        allocator.free(*allocator.allocate(source.nbytes))  # CUDA packs it first.
    launch(aten.copy_.default, aten.copy_.default, target, source)
    if target.device != source.device:
        on_host = source if is_ours(target) else target
        is_staged = is_ours(target) and source.nbytes <= 2**16  # The driver takes so little along with the launch.
        if not non_blocking or not (is_staged or is_pinned(first_byte(on_host))):
            current_stream().synchronize()
    return target


def copy_each(targets, sources, non_blocking=False):
    for target, source in zip(targets, sources, strict=True):
        copy(target, source, non_blocking)
        clock.now += 2 * _VIEW_SECONDS  # Their views were made in C++ too, which the stand-in does in Python.


def unbind(tensor, dim=0):
    return [tensor.select(dim, at) for at in range(tensor.shape[dim])]


@off_the_clock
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


@off_the_clock
def pinned_bytes(nbytes):
    memory = (torch.zeros if state.computes else torch.empty)(1 << (nbytes - 1).bit_length(), dtype=torch.uint8)
    storage = memory.untyped_storage()
    state.pinned[storage] = range(address_of(storage), address_of(storage) + storage.nbytes())
    return memory[:nbytes]


def on_the_host(tier, block, usual=gpu.Gpu.on_the_host):
    if (storage := usual(tier, block)) is not None:
        addresses = range(address_of(storage), address_of(storage) + storage.nbytes())
        state.pinned_accesses.check(None, addresses, writes=True, what="the host took pinned memory")
    return storage


def _register_kernels():
    library, special = torch.library.Library("aten", "IMPL"), libraries.kernels()
    library.impl("copy_", as_kernel(copy), "PrivateUse1")
    library.impl("_foreach_copy_", as_kernel(copy_each), "PrivateUse1")
    library.impl("unbind.int", as_kernel(unbind), "PrivateUse1")
    library.impl("resize_", resize, "PrivateUse1")
    for name, choice in libraries.CHOICES.items():
        library.impl(name, choice, "AutogradPrivateUse1")
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    # CUDA takes a list of tensors in one launch.
    lists = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")]
    names = {"aten::convolution", "aten::convolution_backward", *(op.name() for op in special)}
    for name in {*with_cpu_kernel, *names, *(each for each in lists if not each.endswith("out"))}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or packet in (
            "copy_",
            "_foreach_copy_",
            "unbind",
            "resize_",
            "_fused_sdp_choice",
        ):
            continue
        op = getattr(getattr(aten, packet), overload or "default")
        if op.is_view or packet in ("set_", "is_set_to"):
            library.impl(op, as_kernel(functools.partial(op.redispatch, _ON_CPU)), "PrivateUse1")
        else:
            library.impl(op, functools.partial(launch, op, special.get(op, op)), "PrivateUse1")
    _libraries.append(library)


def _reset_peak(device=None):
    allocator.peak = allocator.reserved


@off_the_clock
def _statistics(device):
    clock.now += _STATISTICS_SECONDS
    return {"allocated_bytes": {"all": {"current": allocator.allocated}}, "num_alloc_retries": allocator.flushes}


def _module():
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=libraries.generator.manual_seed,
        default_generators=[libraries.generator],
        current_device=lambda: 0,
        get_allocator_backend=lambda: "native",
        device_count=lambda: 1,
        get_device_properties=lambda device: types.SimpleNamespace(
            multi_processor_count=libraries.generator.threads // 256, max_threads_per_multi_processor=256
        ),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        Stream=Stream,
        Event=Event,
        stream=on_stream,
        device=contextlib.nullcontext,
        current_stream=current_stream,
        synchronize=synchronize,
        empty_cache=off_the_clock(allocator.empty_cache),
        mem_get_info=lambda device=None: (allocator.available, allocator.capacity),
        memory_allocated=lambda device=None: allocator.allocated,
        memory_reserved=lambda device=None: allocator.reserved,
        max_memory_reserved=lambda device=None: allocator.peak,
        reset_peak_memory_stats=_reset_peak,
        memory_stats_as_nested_dict=_statistics,
        get_per_process_memory_fraction=lambda device=None: allocator.share,
        set_per_process_memory_fraction=lambda share, device=None: setattr(allocator, "share", share),
    )


def _seconds_for_a_view(device):
    tensor, read, times = torch.empty(4, device=device), off_the_clock(lambda: clock.now), []
    for _ in range(100):
        started = read()
        tensor.view(4)
        times.append(read() - started)
    return min(times)


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(NAME, backend_module=_module())
    _register_kernels()
    cuda.private.swap_memory = cuda.private.storages.swap_memory = swap_memory
    gpu.Gpu.on_the_host = on_the_host
    # Only CUDA builds of torch have these.
    torch._C._set_storage_data_ptr_access_error_msg = forbidden.__setitem__
    torch._C._clear_storage_data_ptr_access_error_msg = forbidden.pop
    torch._C._cuda_attach_out_of_memory_observer = allocator.observers.append
    cuda.DEVICE_TYPES.add(NAME)
    cuda.pinned_bytes, cuda.unpin_unused = pinned_bytes, lambda: None
    clock.crossing_seconds = max(0.0, _seconds_for_a_view(NAME) - _seconds_for_a_view("cpu"))
    return torch.device(NAME, 0)
