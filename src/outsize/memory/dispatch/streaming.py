"""Keeping `torch.save`, `torch.load`, safetensors and shared memory inside the limit. They pass no dispatch mode."""

import functools
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor, UntypedStorage

from outsize.memory.dispatch.engine import CPU, Engine
from outsize.memory.ops.geometry import bytes_of
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.threads import membership
from outsize.memory.tiers import system
from outsize.memory.tiers.sweeper import sweeping
from outsize.runtime import imports, private

_ROOM_TO_STREAM, _CHUNK = 96 * MIB, 8 * MIB
_ZIP_HEADER_BYTES = 30


class Streaming:
    """Wraps those calls. They write the same files as ever."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._pager = engine, engine.host_pager
        for owner, name in private.STORAGE_WRITERS:
            setattr(owner, name, self._saving(getattr(owner, name)))
        for name in private.STORAGE_SHARERS:
            setattr(UntypedStorage, name, self._sharing(getattr(UntypedStorage, name)))
        private.wrap_loading(self._load)
        imports.when_imported("safetensors.torch", self._wrap_safetensors)

    def _is_bounded(self) -> bool:
        engine = self._engine
        return CPU in engine.tilings and membership.is_member() and not (engine.is_inherited or engine.is_busy_here)

    def _saving(self, write: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(write)
        def saving(*args: Any, **kwargs: Any) -> Any:
            storages = [each for each in args if isinstance(each, UntypedStorage)]
            with self._reading_evicted(sum(storage.nbytes() for storage in storages), storages):
                return write(*args, **kwargs)

        return saving

    def _wrap_safetensors(self, module: ModuleType) -> None:
        serialize = module.serialize_file

        @functools.wraps(serialize)
        def serialize_file(*args: Any, **kwargs: Any) -> Any:
            with self._reading_evicted(self._pager.registry.offloaded_bytes(), []):
                return serialize(*args, **kwargs)

        vars(module)["serialize_file"] = serialize_file

    @contextmanager
    def _reading_evicted(self, nbytes: int, storages: list[UntypedStorage]) -> Iterator[None]:
        """Around native code that may read that much through the spill file's mappings."""
        engine, pager = self._engine, self._pager
        if not self._is_bounded() or nbytes < SMALLEST_BLOCK or pager.is_all_resident:
            yield
            return
        for storage in storages:
            engine.storages.expose(storage)
        with engine.exclusively():
            found = [pager.registry.find(storage) for storage in storages]
            is_resident = bool(found) and not any(block and block.is_offloaded for block in found)
            if not is_resident and not pager.is_free(nbytes):
                pager.make_room_if_possible(min(nbytes, _ROOM_TO_STREAM))
                if pager.free_bytes() < nbytes:
                    with sweeping(engine.host, engine.host.release_touched, pager.free_bytes()):
                        yield
                    return
        yield

    def _sharing(self, share: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(share)
        def sharing(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            nbytes = storage.nbytes()
            if self._is_bounded() and self._pager.free_bytes() < 2 * nbytes and not storage.is_shared():
                with self._engine.exclusively():
                    self._pager.make_room_if_possible(nbytes, spare_bytes=nbytes)
            return share(storage, *args, **kwargs)

        return sharing

    def _load(self, file: Any, offset: int, nbytes: int, read_as_usual: Callable[[], Tensor]) -> Tensor:
        engine, pager = self._engine, self._pager
        if not self._is_bounded() or nbytes < SMALLEST_BLOCK or pager.free_bytes() >= nbytes:
            return read_as_usual()
        with engine.exclusively():
            engine.between_operations(nbytes)
            if pager.make_room_if_possible(nbytes) or not _is_stored_plainly(file, offset, nbytes):
                return read_as_usual()
            storage = pager.allocate(nbytes, (), 0)
            file.seek(offset)
            for start in range(0, nbytes, _CHUNK):
                piece = system.bytes_at(private.address_of(storage) + start, min(_CHUNK, nbytes - start))
                if file.readinto(piece) != len(piece):
                    raise EOFError(f"{getattr(file, 'name', 'The checkpoint')} ends in the middle of a tensor.")
                engine.host.release_touched()
            return bytes_of(storage)


def _is_stored_plainly(file: Any, offset: int, nbytes: int) -> bool:
    """Torch does not compress, but another tool may have packed the file again."""
    if not hasattr(file, "readinto"):
        return False
    with zipfile.ZipFile(file) as archive:
        records = [each for each in archive.infolist() if each.header_offset + _ZIP_HEADER_BYTES <= offset]
    record = max(records, key=lambda each: each.header_offset, default=None)
    is_whole_file = any(each.header_offset == 0 for each in records)
    return bool(record and is_whole_file and (record.compress_type, record.file_size) == (zipfile.ZIP_STORED, nbytes))
