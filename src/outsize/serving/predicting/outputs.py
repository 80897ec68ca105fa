"""Where predictions go as they come: into memory, one file, or a file each. A file appears whole or not at all."""

import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from outsize.data.errors import DataError, import_extra
from outsize.data.formats.files import Files, without_suffix
from outsize.data.records import Records
from outsize.files.durable import whole_file
from outsize.serving import trees
from outsize.serving.predicting import grids

NAME = "{name}"
_GRIDS, _TABLES = (".nii", ".nii.gz", ".png"), (".csv", ".parquet")
_NPY_HEADER_BYTES, _MOST_COLUMNS = 512, 16_384


@dataclass(frozen=True)
class About:
    """What is known of the samples and the model, besides the numbers."""

    records: Records | None
    classes: list[str] | None
    has_channels_last: bool
    are_labels: bool

    def file_of(self, index: int) -> str | None:
        if self.records and isinstance(reader := self.records.reader, Files):
            return reader.input_name(index)
        return None

    def local_path_of(self, index: int) -> Path | None:
        if self.records and isinstance(reader := self.records.reader, Files) and not self.records.store.is_remote:
            return Path(reader.input_path(index))
        return None


class Collected:
    """In memory. Outputs of several shapes are a list, with an item for each sample."""

    def __init__(self) -> None:
        self._batches: list[Any] = []

    def add(self, start: int, outputs: Any, affines: list[Any]) -> None:
        self._batches.append(outputs)

    def result(self) -> Any:
        first, *others = map(trees.sample_shapes, self._batches)
        if all(each == first for each in others):
            return trees.joined(self._batches)
        return [trees.rows(batch, at) for batch in self._batches for at in range(trees.row_count(batch))]


class _Array:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rows = file, 0
        self._first: Any = None

    def add(self, start: int, outputs: Any, affines: list[Any]) -> None:
        batch = _only_tensor(outputs)
        if self._first is None:
            self._first = grids.as_array(batch[:0])
            self._file.seek(_NPY_HEADER_BYTES)
        if batch.shape[1:] != self._first.shape[1:]:
            shapes = f"{list(batch.shape[1:])}, and the first was {list(self._first.shape[1:])}"
            raise DataError(f"The output of sample {start} is {shapes}. Put {NAME} in `out`, for a file each.")
        for slab in grids.slabs(batch.flatten()):
            self._file.write(grids.as_array(slab).astype(self._first.dtype, copy=False).data)
        self._rows += len(batch)

    def finish(self, *, is_one_sample: bool = False) -> None:
        shape = (*[self._rows] * (not is_one_sample), *self._first.shape[1:])
        text = repr({"descr": self._first.dtype.str, "fortran_order": False, "shape": shape})
        self._file.seek(0)
        size = _NPY_HEADER_BYTES - 10
        self._file.write(np.lib.format.magic(1, 0) + size.to_bytes(2, "little") + f"{text:<{size - 1}}\n".encode())


class _Table:
    """A row for each sample: its index, its file, the name of its class, and its numbers."""

    def __init__(self, file: IO[bytes], about: About, *, is_csv: bool) -> None:
        self._file, self._about, self._is_csv = file, about, is_csv
        self._names: list[str] | None = None
        self._parquet: Any = None

    def add(self, start: int, outputs: Any, affines: list[Any]) -> None:
        columns = self._columns(range(start, start + len(affines)), outputs)
        if self._names not in (None, list(columns)):
            raise DataError(f"The output of sample {start} has another shape. Use {NAME}.npy, for a file each.")
        if self._is_csv:
            self._write_csv(columns)
        else:
            self._write_parquet(columns)
        self._names = list(columns)

    def finish(self) -> None:
        if self._parquet:
            self._parquet.close()

    def _columns(self, indices: range, outputs: Any) -> dict[str, Any]:
        about, columns = self._about, dict[str, Any](index=np.array(indices))
        if about.file_of(indices[0]):
            columns["file"] = list(map(about.file_of, indices))
        for name, tensor in trees.named(outputs, "label" if about.are_labels else "output").items():
            if tensor[0].numel() > _MOST_COLUMNS:
                raise DataError(
                    f"A table takes {_MOST_COLUMNS:,} numbers for a sample, not {tensor[0].numel():,}. Use .npy."
                )
            values = grids.as_array(tensor).reshape(len(indices), -1)
            classes = about.classes if "label" not in columns else None
            if classes and about.are_labels and tensor.dim() == 1 and values.max() < len(classes):
                columns["label"] = [classes[each] for each in values[:, 0]]
            elif classes and not about.are_labels and tensor.shape[1:] == (len(classes),):
                columns["label"] = [classes[each] for each in values.argmax(1)]
                columns |= {f"{name}_{each}": column for each, column in zip(classes, values.T, strict=True)}
            else:
                columns |= {name + f"_{at}" * (values.shape[1] > 1): column for at, column in enumerate(values.T)}
        return columns

    def _write_csv(self, columns: dict[str, Any]) -> None:
        cells = [map(_as_text, each) if isinstance(each, list) else each.astype(str) for each in columns.values()]
        writer = csv.writer(text := io.StringIO())
        writer.writerows([*[map(_as_text, columns)] * (self._names is None), *zip(*cells, strict=True)])
        self._file.write(text.getvalue().encode(errors="backslashreplace"))

    def _write_parquet(self, columns: dict[str, Any]) -> None:
        table = import_extra("pyarrow", "tables").table(columns)
        self._parquet = self._parquet or import_extra("pyarrow.parquet", "tables").ParquetWriter(
            self._file, table.schema
        )
        self._parquet.write_table(table)


class _FileEach:
    def __init__(self, pattern: Path, about: About) -> None:
        self._pattern, self._about, self._written = pattern, about, set[Path]()

    def add(self, start: int, outputs: Any, affines: list[Any]) -> None:
        for index, (output, affine) in enumerate(zip(_only_tensor(outputs), affines, strict=True), start):
            path, source = self._path(index), self._about.local_path_of(index)
            if path in self._written:
                cause = "Two inputs would be written to" if NAME in str(self._pattern) else "Only one sample fits in"
                raise DataError(f"{cause} {path}. Put {NAME} in `out`, and give each input a name of its own.")
            if source and path.exists() and path.samefile(source):
                raise DataError(f"{path} is an input, and would be overwritten. Choose another folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path) as file:
                self._write(file, path.name.lower(), output, affine, source)
            self._written.add(path)

    def _write(self, file: IO[bytes], name: str, output: Tensor, affine: Any, source: Path | None) -> None:
        if name.endswith(".npy"):
            (array := _Array(file)).add(0, output[None], [])
            return array.finish(is_one_sample=True)
        has_channels = not self._about.are_labels and output.dim() > (2 if name.endswith(".png") else 3)
        grid = output[None] if not has_channels else output.movedim(-1, 0) if self._about.has_channels_last else output
        if name.endswith(".png"):
            return grids.write_png(file, grid)
        original = source if source and source.name.lower().endswith((".nii", ".nii.gz")) else None
        return grids.write_nifti(file, grid, affine, original, is_compressed=name.endswith(".gz"))

    def _path(self, index: int) -> Path:
        name = self._about.file_of(index) or f"{index:06}"
        parts = [part for part in re.split(r"[/\\]", without_suffix(name)) if part not in ("", ".", "..")]
        return Path(str(self._pattern).replace(NAME, "/".join(parts)))


def checked_out(out: str | os.PathLike[str]) -> Path:
    name = (path := Path(out).expanduser()).name.lower()
    if not name.endswith((".npy", *_GRIDS, *_TABLES)) or (NAME in str(path) and name.endswith(_TABLES)):
        raise ValueError(
            f"`out` is one .npy, .csv or .parquet file, or a pattern for a file each, such as masks/{NAME}.nii.gz, "
            f"{NAME}.png or {NAME}.npy. {str(out)!r:.80} is neither."
        )
    return path


@contextmanager
def writer_for(path: Path, about: About) -> Iterator[_Array | _Table | _FileEach]:
    if NAME in str(path) or path.name.lower().endswith(_GRIDS):
        yield _FileEach(path, about)
        return
    if about.records and path.exists() and str(path.absolute()) in about.records.reader.files():
        raise DataError(f"{path} is an input, and would be overwritten. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as file:
        suffix = path.suffix.lower()
        writer = _Array(file) if suffix == ".npy" else _Table(file, about, is_csv=suffix == ".csv")
        try:
            yield writer
        except BaseException:
            if isinstance(writer, _Table):
                writer.finish()
            raise
        writer.finish()


def _only_tensor(outputs: Any) -> Tensor:
    if len(found := trees.named(outputs, "output")) != 1:
        raise DataError(
            f"The model gives {list(found)!r:.200}, and this format holds one. Wrap it in a function that picks."
        )
    return next(iter(found.values()))


def _as_text(cell: str) -> str:
    """A spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell
