"""Where predictions go as they come: into memory, one file, or a file each. A file appears whole or not at all."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from outsize.data.errors import DataError, import_extra
from outsize.data.formats.files import Files
from outsize.data.records import Records
from outsize.data.storage.store import Store
from outsize.runtime.durable import whole_file
from outsize.serving import batch_trees
from outsize.serving.predicting import grids
from outsize.serving.predicting.destinations import NAME, is_for_each, name_of, path_for
from outsize.serving.predicting.inputs import Place

_NPY_HEADER_BYTES, _MOST_COLUMNS = 512, 16_384


@dataclass(frozen=True)
class About:
    """What is known of the samples and the model, besides the numbers."""

    records: Records | None
    classes: list[str] | None
    has_channels_last: bool
    are_labels: bool

    def file_of(self, index: int) -> tuple[Store, str] | None:
        if self.records and isinstance(reader := self.records.reader, Files):
            return self.records.store, reader.input_path(index)
        return None


class Collected:
    """In memory. Outputs of several shapes are a list, with an item for each sample."""

    def __init__(self) -> None:
        self._batches: list[Any] = []

    def add(self, start: int, outputs: Any, places: list[Place]) -> None:
        self._batches.append(outputs)

    def result(self) -> Any:
        first, *others = map(batch_trees.sample_shapes, self._batches)
        if all(each == first for each in others):
            return batch_trees.with_lists(batch_trees.joined(self._batches))
        return [batch_trees.rows(batch, at) for batch in self._batches for at in range(batch_trees.row_count(batch))]


class _ArrayWriter:
    """Writes one `.npy` file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rows = file, 0
        self._first: Any = None

    def add(self, start: int, outputs: Any, places: list[Place]) -> None:
        if not isinstance(batch := _only_tensor(outputs), Tensor):
            raise DataError("The model gives text, which an .npy would pickle. Write a .csv or a .parquet.")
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


class _TableWriter:
    """A row for each sample: its index, its file, the name of its class, and its numbers."""

    def __init__(self, file: IO[bytes], about: About, *, is_csv: bool) -> None:
        self._file, self._about, self._is_csv = file, about, is_csv
        self._names: list[str] | None = None
        self._parquet: Any = None

    def add(self, start: int, outputs: Any, places: list[Place]) -> None:
        columns = self._columns(range(start, start + len(places)), outputs)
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
        about, records = self._about, self._about.records
        columns = dict[str, Any](index=np.array(list(map(records.reader.row_of, indices)) if records else indices))
        if name_of(records, indices[0]):
            columns["file"] = [name_of(records, index) for index in indices]
        for name, tensor in batch_trees.named(outputs, "label" if about.are_labels else "output").items():
            if tensor[:1].numel() > _MOST_COLUMNS:
                raise DataError(
                    f"A table takes {_MOST_COLUMNS:,} numbers for a sample, not {tensor[0].numel():,}. Use .npy."
                )
            values = grids.as_array(tensor).reshape(len(indices), -1)
            classes = about.classes if "label" not in columns else None
            if values.dtype == object:
                columns |= {
                    name + f"_{at}" * (values.shape[1] > 1): list(map(str, each)) for at, each in enumerate(values.T)
                }
            elif classes and about.are_labels and tensor.dim() == 1 and values.max() < len(classes):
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


class _FilesWriter:
    """Writes a file for each sample."""

    def __init__(self, pattern: Path, about: About) -> None:
        self._pattern, self._about = pattern, about

    def add(self, start: int, outputs: Any, places: list[Place]) -> None:
        for index, (output, place) in enumerate(zip(_only_tensor(outputs), places, strict=True), start):
            (path := path_for(self._pattern, self._about.records, index)).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path) as file:
                if (name := path.name.lower()).endswith(".npy"):
                    (array := _ArrayWriter(file)).add(0, batch_trees.rows(output, None), [])
                    array.finish(is_one_sample=True)
                else:
                    grid = self._channels_first(name, output, place)
                    grids.write(file, name, grid, place.output_affine, self._about.file_of(index))

    def _channels_first(self, name: str, output: Tensor, place: Place) -> Tensor:
        is_scan = name.endswith(grids.SCAN_SUFFIXES) or (place.output_affine is not None and not name.endswith(".png"))
        if self._about.are_labels or output.dim() <= 2 + is_scan:
            return output[None]
        return output.movedim(-1, 0) if self._about.has_channels_last else output


@contextmanager
def writer_for(path: Path, about: About) -> Iterator[_ArrayWriter | _TableWriter | _FilesWriter]:
    if is_for_each(path):
        yield _FilesWriter(path, about)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as file:
        suffix = path.suffix.lower()
        writer = _ArrayWriter(file) if suffix == ".npy" else _TableWriter(file, about, is_csv=suffix == ".csv")
        try:
            yield writer
        except BaseException:
            if isinstance(writer, _TableWriter):
                writer.finish()
            raise
        writer.finish()


def _only_tensor(outputs: Any) -> Tensor:
    if len(found := batch_trees.named(outputs, "output")) != 1:
        raise DataError(
            f"The model gives {list(found)!r:.200}, and this format holds one. Wrap it in a function that picks."
        )
    return next(iter(found.values()))


def _as_text(cell: str) -> str:
    """A spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell
