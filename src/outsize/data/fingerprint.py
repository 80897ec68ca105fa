"""A digest of a source or a transform, which is the same in every process for as long as they are."""

import hashlib
import os
import re
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.data.records import Records
from outsize.data.storage.store import Store
from outsize.runtime.reachable import is_array, is_plain, is_users_code, reachable

_BYTES_AT_ONCE = 2**24
# A pack stores its source's fingerprint, so what goes into that is part of the format.
_SHAPING = ("size", "random_crop", "spacing", "channels", "channels_last", "raw")
_PICKING = ("roles", "_fields", "_unwraps", "_classes")


def fingerprint(thing: Any, *, is_portable: bool = False) -> str:
    """Of its values, of the user's code in it, and of the sizes and times of the files that it names.

    One that `is_portable` knows files only by their last names, and so is the same for a copy on another machine.
    """
    digest = hashlib.blake2b(digest_size=16)
    for way, value in reachable(thing, everything=True):
        for trait in (way, *(() if isinstance(value, np.ndarray) else [type(value).__qualname__])):
            digest.update(trait.encode(errors="surrogatepass"))
        for trait in _portable_traits(value) if is_portable else _traits(value):
            digest.update(trait if isinstance(trait, bytes) else ascii(trait).encode())
    return digest.hexdigest()


def _portable_traits(value: Any) -> Iterator[Any]:
    if isinstance(value, Records):
        yield from _traits_of_records(value, lambda name: Path(name).name)
    elif isinstance(value, str | os.PathLike):
        yield os.fspath(value).rstrip("/").rpartition("/")[2]
    elif isinstance(value, np.memmap) or type(value).__module__.startswith("h5py"):
        yield getattr(value, "shape", None)
    else:
        yield from _traits(value)


def _traits_of_records(records: Records, trait_of_file: Callable[[str], str]) -> Iterator[Any]:
    options = records.shaping and {name: getattr(records.shaping, name) for name in _SHAPING} | {"most_bytes": 0}
    picks = records.picker and {name: getattr(records.picker, name) for name in _PICKING}
    yield len(records), records.classes, records.padding, options, picks
    yield from map(trait_of_file, records.reader.files())
    yield from _traits(np.asarray(getattr(records.reader, "labels", ())))


def _traits(value: Any) -> Iterator[Any]:
    if isinstance(value, Records):
        yield from _traits_of_records(value, lambda name: value.store.stamp(name) + name)
    elif isinstance(value, str | os.PathLike):
        yield os.fspath(value)
        if len(os.fspath(value)) < 4096 and os.path.isfile(value):  # noqa: PTH113
            yield Store().stamp(os.fspath(value))
    elif is_plain(value):
        yield value
    elif isinstance(value, np.memmap) and value.filename:
        yield value.shape, value.dtype, Store().stamp(str(value.filename))
    elif is_array(value):
        yield tuple(value.shape), str(value.dtype)
        yield from _contents(value)
    elif isinstance(value, set | frozenset):
        yield sorted(repr(each) for each in value if is_plain(each))
    elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        yield _code(value.__code__) if is_users_code(value) else value.__qualname__  # type: ignore[union-attr]
    elif type(value).__module__.startswith("h5py") and hasattr(value, "file"):
        yield value.name, Store().stamp(value.file.filename)
    elif isinstance(value, torch.dtype | np.dtype | re.Pattern | slice | np.ufunc):
        yield repr(value)


def _contents(array: Any) -> Iterator[bytes]:
    rows = array if array.ndim else array[None]
    step = max(1, len(rows) * _BYTES_AT_ONCE // max(1, rows.nbytes))
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        if isinstance(part, torch.Tensor):
            part = part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        yield ascii(part.tolist()).encode() if part.dtype.hasobject else part.tobytes()


def _code(code: types.CodeType) -> Any:
    """Without its place in the file, so that a comment changes nothing."""
    constants = [
        _code(each)
        if isinstance(each, types.CodeType)
        else sorted(map(repr, each))
        if isinstance(each, frozenset)
        else each
        for each in code.co_consts
    ]
    return code.co_code, code.co_names, constants
