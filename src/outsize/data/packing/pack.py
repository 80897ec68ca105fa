"""`pack`: preprocess once, into a few large files."""

import dataclasses
import functools
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import filelock
import google_crc32c
import numpy as np

from outsize.data import opening
from outsize.data.affines import with_affine
from outsize.data.errors import DataError, check_choice, some
from outsize.data.fingerprint import fingerprint
from outsize.data.formats.pack_encoding import encode, in_tar
from outsize.data.formats.packed import MANIFEST, OWN_FILES, PROGRESS, VERSION, read_manifest, shard_names
from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.data.packing.opened_files import Noted, changed_file, opened_files, read_noting, save_stamps, stream_noting
from outsize.data.records import Records
from outsize.data.sources import Source, samples_of
from outsize.data.storage.store import Store, is_hidden
from outsize.data.wrappers import classes_of, records_of
from outsize.memory.sizes import MIB, parse_limit
from outsize.runtime.durable import remove_abandoned, whole_file
from outsize.runtime.urls import is_url

_BATCH_BYTES, _LARGEST_BATCH = 2 * MIB, 256


def pack(
    source: Source,
    path: str | os.PathLike[str],
    *,
    transform: Callable[[Any], Any] | None = None,
    compression: Literal["gzip"] | None = None,
    shard_size: int | str = "256MiB",
    overwrite: bool = False,
    num_workers: int | Literal["auto"] = "auto",
    on_error: Literal["raise", "skip"] = "raise",
    progress: Callable[[int], object] | None = None,
) -> Records:
    """Write every sample of a source into a folder, and open that. The same call again goes on, or does nothing.

    ```python
    photos = outsize.data.pack(outsize.data.open("pets/", size=224), "pets.pack")
    ```

    Args:
        source: Whatever a `Loader` takes. A stream has to end.
        path: A local folder that is new, empty or this pack.
        transform: Applied once to each sample. Leave out what should be random in each epoch.
        compression: Of each array by itself, so that any sample can still be read alone.
        shard_size: A shard ends once it is this large. A kill loses one shard's work at most.
        overwrite: Replace a pack of another source or transform. Otherwise that is an error.
        num_workers: As for a `Loader`.
        on_error: With `"skip"`, bad samples are left out, and the manifest lists them.
        progress: Called now and then, with how many samples are done.

    Raises:
        DataError: The source has no samples, or the folder holds another pack or other files, or is being packed into.
    """
    check_choice("compression", compression, [None, "gzip"])
    if (limit := parse_limit(shard_size)).kind != "total":
        raise ValueError(f'`shard_size` is a size such as "256MiB", not {shard_size!r}.')
    if is_url(os.fspath(path)):
        raise ValueError("A pack is written to a local folder. Copy it from there; `data.open` reads it from any URL.")
    if (records := records_of(source)) and records.is_random:
        raise DataError("Packing would fix one `random_crop` for good. Pack whole images, and crop with `Augment`.")

    def loader(batch_size: int, workers: int | Literal["auto"]) -> Loader:
        options: dict[str, Any] = {"num_workers": workers, "collate_fn": list, "keep": False, "on_error": on_error}
        return Loader(source, batch_size, transform=_SampleEncoder(transform, compression), **options)

    marks = {"source": fingerprint(source), "transform": fingerprint(transform), "compression": compression}
    with loader(1, 0) as trial:
        with opened_files() as first_files:  # A dataset may open a file for its first sample and keep it open.
            first = next(iter(trial), None)
        if not first:
            raise DataError("The source has no samples to pack.")
    first = [each.value for each in first]
    marks["first sample"] = fingerprint(first)  # It stands for the code and the files that are out of sight.
    folder = Path(path).expanduser()
    manifest: dict[str, Any] = {
        "outsize.pack": VERSION,
        "shards": [],
        "classes": classes_of(source),
        "padding": samples_of(source).padding,
        "opening": json.loads(json.dumps(records.opening if records else {}, default=float)),
        "has_transform": transform is not None or bool(records and getattr(records.reader, "has_transform", False)),
        "compression": compression,
        "fingerprint": marks,
        "skipped": 0,
        "errors": [],
        "batch_size": min(max(1, _BATCH_BYTES // len(in_tar(0, first[0]))), _LARGEST_BATCH),
        "batches": 0,
    }
    del first
    with _claimed(folder):
        manifest = _earlier(folder, marks, overwrite) or manifest
        if not (folder / MANIFEST).exists():
            with _noting_files(loader(manifest["batch_size"], num_workers)) as batches:
                files = set() if isinstance(source, Records) else set(first_files)
                _write(folder, manifest, batches, int(limit.amount), progress or (lambda done: None), files)
    return opening.open(folder)


class _SampleEncoder:
    """Transforms a sample, and encodes it for a shard."""

    def __init__(self, transform: Callable[[Any], Any] | None, compression: str | None) -> None:
        self.transform, self.compression = with_affine(transform), compression

    def __call__(self, sample: Any) -> Noted:
        sample, earlier = sample if isinstance(sample, Noted) else (sample, [])
        with opened_files() as files:
            sample = sample if self.transform is None else self.transform(sample)
        return Noted(encode(sample, self.compression), earlier + files)


def _noting_files(loader: Loader) -> Loader:
    """The fingerprint has the files of `Records`. Those of the user's own dataset show only as it reads them."""
    samples = (settings := settings_of(loader)).samples
    if samples.stream:
        samples = dataclasses.replace(samples, stream=functools.partial(stream_noting, samples.stream))
    elif samples.is_foreign and samples.read:
        samples = dataclasses.replace(samples, read=functools.partial(read_noting, samples.read))
    return loader_with(settings, samples=samples)


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = [each.name for each in folder.iterdir() if not is_hidden(each.name)]
        is_ours = MANIFEST in names or PROGRESS in names
        if others := [name for name in names if not is_ours and not name.endswith(".json.tmp")]:
            raise DataError(f"{folder} holds other files: {some(sorted(others), 3)}. Pack into a new folder.")
        lock = filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise DataError(f"Another process is packing into {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise DataError(f"Cannot pack into {folder}: {error.strerror}. Choose another folder.") from None
    with lock:
        yield


def _earlier(folder: Path, marks: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
    """The manifest of the pack that is there, if it is this one. With `overwrite`, it is removed."""
    name = next((folder / name for name in (MANIFEST, PROGRESS) if (folder / name).exists()), None)
    remove_abandoned(folder, of_any_writer=bool(name))
    if name and overwrite:
        name.replace(folder / PROGRESS)  # From here on, nobody takes it for whole.
        empty = {"outsize.pack": VERSION, "shards": [], "fingerprint": {}}
        _save(empty | dict.fromkeys(["classes", "padding", "compression"]), folder)
        for each in folder.glob("shard-*"):
            if OWN_FILES.fullmatch(each.name):
                each.unlink()
    if not name or overwrite:
        return None
    manifest = read_manifest(Store(), str(name))
    if not manifest["shards"]:
        return None
    changed = [key for key in marks if manifest["fingerprint"].get(key) != marks[key]]
    if not changed and (file := changed_file(folder / shard_names(n)[0] for n in range(len(manifest["shards"])))):
        changed = [f"file {file}"]
    if changed:
        raise DataError(
            f"The {changed[0]} has changed since {folder} was packed. "
            "Pack into another folder, or replace this one with overwrite=True (--overwrite)."
        )
    return manifest


def _write(
    folder: Path, manifest: dict[str, Any], loader: Loader, shard_bytes: int, progress: Any, files: set[str]
) -> None:
    loader.load_state_dict(loader.state_dict() | {"batch": manifest["batches"]})
    batches, done, skipped, errors = iter(loader), sum(manifest["shards"]), manifest["skipped"], manifest["errors"]
    _save(manifest, folder)
    while batch := next(batches, None):
        (tar_name, index_name), index = shard_names(len(manifest["shards"])), []
        with whole_file(folder / tar_name) as file:
            while batch:
                for members, read in batch:
                    files.update(read)
                    data = in_tar(done, members)
                    index.append((file.tell(), file.write(data), google_crc32c.value(data)))
                    done += 1
                progress(done)
                manifest["batches"] = loader.state_dict()["batch"]
                batch = next(batches, None) if file.tell() < shard_bytes else None
            file.write(bytes(2 * tarfile.BLOCKSIZE))
        with whole_file(folder / index_name) as file:
            np.save(file, np.array(index, "<i8"))
        save_stamps(files, folder / tar_name)
        files.clear()
        manifest["shards"].append(len(index))
        _save(manifest | _bad_samples(loader, skipped, errors), folder)
    _save(manifest | _bad_samples(loader, skipped, errors), folder)
    (folder / PROGRESS).replace(folder / MANIFEST)


def _bad_samples(loader: Loader, skipped: int, errors: list[str]) -> dict[str, Any]:
    report = loader.report()
    return {"skipped": skipped + report.skipped, "errors": errors + report.errors}


def _save(manifest: dict[str, Any], folder: Path) -> None:
    with whole_file(folder / PROGRESS) as file:
        file.write(json.dumps(manifest, indent=1).encode())
