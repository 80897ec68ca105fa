"""The fields of a `c10::StorageImpl`, and what reads and writes storages."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.runtime.private.modes import bare_kernels

_C: Any = torch._C


# All of the process's memory, for the fields that each operation reads. A `ctypes` object takes ten times as long.
_WORD = ctypes.sizeof(ctypes.c_size_t)
_BYTES = memoryview((ctypes.c_char * 2**60).from_address(0)).cast("B")
_WORDS = _BYTES.cast("Q")


# A storage's pointers to its data lie within so many bytes of its `storage_id`.
STORAGE_HEAD_BYTES = 8 * _WORD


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
