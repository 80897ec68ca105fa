"""Data that does not fit: reading files as they are, packing them, and making batches."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outsize.data.collating import unstacked
    from outsize.data.errors import DataError, WorkerError
    from outsize.data.formats.images import read_image
    from outsize.data.formats.volume import Volume
    from outsize.data.opening import open, read_volume
    from outsize.data.packing.pack import pack
    from outsize.data.records import Records
    from outsize.data.splitting import folds
    from outsize.nn.extents import loss_without_padding

__all__ = [
    "DataError",
    "Records",
    "Volume",
    "WorkerError",
    "folds",
    "loss_without_padding",
    "open",
    "pack",
    "read_image",
    "read_volume",
    "unstacked",
]

# Each name is imported on first use, so that a worker process takes torch only if its work does.
_HOMES = {
    "DataError": ".errors",
    "Records": ".records",
    "Volume": ".formats.volume",
    "WorkerError": ".errors",
    "folds": ".splitting",
    "loss_without_padding": "..nn.extents",
    "open": ".opening",
    "pack": ".packing.pack",
    "read_image": ".formats.images",
    "read_volume": ".opening",
    "unstacked": ".collating",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outsize.data' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
