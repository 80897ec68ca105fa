"""The files that predictions go to. Whatever they would clash with is found before any work."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from outsize.data.errors import DataError
from outsize.data.formats.files import Files, without_suffix
from outsize.data.formats.volume import Volume, origins
from outsize.data.loading.loader import Loader, settings_of
from outsize.data.records import Records
from outsize.runtime.durable import remove_abandoned
from outsize.runtime.reachable import objects_in
from outsize.runtime.urls import shown
from outsize.serving.predicting import grids

NAME = "{name}"
TABLES = (".csv", ".parquet")


def checked_out(out: str | os.PathLike[str]) -> Path:
    name = (path := Path(out).expanduser()).name.lower()
    if not name.endswith((".npy", *grids.SUFFIXES, *TABLES)) or (NAME in str(path) and name.endswith(TABLES)):
        raise ValueError(
            f"`out` is one .npy, .csv or .parquet file, or a pattern for a file each, such as masks/{NAME}.nii.gz, "
            f"or with .nrrd, .mha, .tif, .png or .npy. {str(out)!r:.80} is neither."
        )
    return path


def is_for_each(out: Path) -> bool:
    return NAME in str(out) or out.name.lower().endswith(grids.SUFFIXES)


def name_of(records: Records | None, index: int) -> str | None:
    """Of a sample's file, below its folder."""
    return records.reader.input_name(index) if records and isinstance(records.reader, Files) else None


def path_for(out: Path, records: Records | None, index: int) -> Path:
    if NAME not in str(out) and index:
        raise DataError(f"Only one sample fits in {out}. Put {NAME} in `out`, for a file each.")
    name = name_of(records, index) or f"{records.reader.row_of(index) if records else index:06}"
    parts = [part for part in re.split(r"[/\\]", without_suffix(name)) if part not in ("", ".", "..")]
    return Path(str(out).replace(NAME, "/".join(parts)))


def clear_the_way(out: Path, records: Records | None, count: int | None, sources: Iterable[Any]) -> None:
    """Raise if two samples would get one file, or if a file that those sources read would be replaced."""
    paths = [path_for(out, records, index) for index in range(count or 1)] if is_for_each(out) else [out]
    real = [os.path.realpath(each) for each in paths]  # Also through a ".." behind a folder that is yet to be made.
    fold, first = _folding(Path(real[0])), dict[str, int]()
    for index, path in enumerate(real):
        if (other := first.setdefault(fold(path), index)) != index:
            assert records
            raise DataError(
                f"{records.locate(other)} and {records.locate(index)} would both be written to "
                f"{shown(str(paths[index]))}. Rename one, or predict them apart."
            )
    if folder := next((each for each in real if Path(each).is_dir()), None):
        raise DataError(f"{shown(folder)} is a folder, where a file would be written. Choose another `out`.")
    existing = {identity: path for path, each in zip(paths, real, strict=True) if (identity := _identity(each))}
    for name in itertools.chain.from_iterable(map(_files_of, sources)) if existing else ():
        if path_of_input := existing.get(_identity(name) or (0, 0)):
            raise DataError(f"{shown(str(path_of_input))} is an input, and would be overwritten. Choose another `out`.")
    for each in {Path(each).parent for each in real}:
        remove_abandoned(each)


def _identity(name: str) -> tuple[int, int] | None:
    try:
        found = Path(name).stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _folding(path: Path) -> Any:
    """Takes names that the file system has for one file to one, as macOS and Windows ignore case."""
    folder = next((each for each in path.parents if each.exists() and each.name != each.name.swapcase()), None)
    if folder and _identity(str(folder)) == _identity(str(folder.with_name(folder.name.swapcase()))):
        return lambda name: unicodedata.normalize("NFC", name).casefold()
    return str


def _files_of(source: Any) -> Iterator[str]:
    for _, value, *_ in objects_in(settings_of(source).samples.source if isinstance(source, Loader) else source):
        if isinstance(value, Records) and not value.store.is_remote:
            yield from itertools.chain(value.reader.files(), value.reader.named_files())
        parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        for part in (*parts, *getattr(value, "__dict__", {}).values()):
            if isinstance(part, Volume) and part in origins:
                yield origins[part]
            elif isinstance(part, np.memmap) and part.filename:
                yield str(part.filename)
            elif isinstance(part, str | os.PathLike) and "\0" not in (name := os.fspath(part)):
                yield name
