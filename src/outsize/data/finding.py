"""From a path, a pattern or a URL to the reader of what is there."""

import itertools
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from outsize.data.errors import DataError, import_extra, some
from outsize.data.formats import boxes, folders, hdf5, nnunet, rows, tar
from outsize.data.formats.csv_layout import Dialect, Style
from outsize.data.formats.files import Files, below, is_sample
from outsize.data.formats.json_lines import JsonLines
from outsize.data.formats.lists import open_list
from outsize.data.formats.packed import MANIFEST, PROGRESS, Packed
from outsize.data.formats.picking import Picks
from outsize.data.formats.reader import Joined, Reader
from outsize.data.formats.tfrecord import TFRecord
from outsize.data.storage.names import Names
from outsize.data.storage.store import Store, is_hidden
from outsize.runtime.urls import is_url, shown

# Files with many samples in each. A folder is searched for them in this order.
_CONTAINERS = {
    "tar": r".*\.(tar|tar\.gz|tgz)",
    "tfrecord": r".*\.(tfrecords?|tfrec)(-\d+-of-\d+)?(\.gz|\.zlib|\.zz)?|.*-\d+-of-\d+(\.gz)?",
    "parquet": r".*\.(parquet|pq)",
    "hdf5": rf".*({'|'.join(map(re.escape, hdf5.SUFFIXES))})",
    "csv": r".*\.(csv|tsv)(\.gz)?",
    "jsonl": r".*\.(jsonl|ndjson)(\.gz)?",
    "list": r".*\.(txt|lst|list)",
}
FORMATS = (*_CONTAINERS, "rows", "files", "nnunet", "coco", "yolo")
_MOST_IN_BRACES = 10**6
_KNOWN = "images, NIfTI, NRRD, MetaImage, DICOM, .npy, .npz, HDF5, CSV, JSON Lines, Parquet, tar, TFRecord or a list"


@dataclass
class Finder:
    """Finds the reader for a path, and notes its `format` on the way.

    Attributes:
        picks: Those that are left to do once a reader has been found.
        style: Of a CSV file.
    """

    store: Store
    picks: Picks
    format: str | None
    dialect: Dialect
    style: Style | None = None

    def find(self, path: str) -> Reader:
        store = self.store
        if self.format == "yolo":
            inside = boxes.yolo_images_in(store, path)
            return boxes.Yolo(store, inside or path, self.picks.classes, self.dialect.encoding)
        if self._is_pattern(path):
            return self._among(*self._matches(path), whole=path)
        if self._is_folder(path):
            if store.exists(below(path, MANIFEST)):
                self.format = "pack"
                return Packed(store, path)
            if not store.is_remote and store.exists(below(path, PROGRESS)):
                raise DataError(
                    f"{shown(path)} is a pack that is not finished. Pack again, and it goes on where it was."
                )
            if found := self._with_boxes_inside(path) or folders.with_masks_inside(
                store, path, self.picks.classes, has_channel_files=self.format == "nnunet"
            ):
                return found
            channels = 0 if self.format else nnunet.channels_beside(store, path)
            self.format = "nnunet" if channels else self.format
            return self._among(path, store.walk(path), whole=path, channels=channels)
        store.size(path)
        if self.format == "coco" or (not self.format and path.lower().endswith(".json")):
            return boxes.Coco(store, path, self.picks.classes, self.dialect.encoding)
        path = re.sub(r"\.img(\.gz)?$", r".hdr\1", path)  # A NIfTI pair goes by its header.
        if not self.format and path.lower().endswith((".npy", ".npz")):
            self.format = "rows"
        return self._among(posixpath.dirname(path), [posixpath.basename(path)], whole=path, is_named=True)

    def _with_boxes_inside(self, folder: str) -> Reader | None:
        if self.format in (None, "coco") and (name := boxes.coco_file_in(self.store, folder)):
            return boxes.Coco(self.store, name, self.picks.classes, self.dialect.encoding)
        if self.format == "coco":
            raise DataError(f"For COCO's layout, open the JSON file of the annotations, and not {shown(folder)}.")
        inside = not self.format and boxes.yolo_images_in(self.store, folder)
        return boxes.Yolo(self.store, inside, self.picks.classes, self.dialect.encoding) if inside else None

    def find_pairs(self, inputs: str, masks: str) -> Reader:
        found = []
        for path in (inputs, masks):
            root, names = self._matches(path) if self._is_pattern(path) else (path, self.store.walk(path))
            found.append(list(folders.samples_among(self.store, "", (below(root, name) for name in names))))
        are_masks = set(found[1])  # The pattern of the inputs may match them too.
        cases = [name for name in found[0] if name not in are_masks]
        cases = nnunet.cases("", cases) if self.format == "nnunet" else cases
        return folders.paired(self.store, "", cases, found[1], self.picks.classes)

    def _is_folder(self, path: str) -> bool:
        # To fsspec, any web address that answers is a folder, and asking would fetch the file.
        names_a_file = self.store.is_remote and (
            self.format not in (None, "files", "nnunet")
            or path.lower().endswith(".json")
            or is_sample(path)
            or _format_of(path)
        )
        return not names_a_file and (self.store.is_folder(path) or self.store.exists(below(path, MANIFEST)))

    def _is_pattern(self, path: str) -> bool:
        magic = r"[*\[{]" if self.store.is_remote else r"[*?\[{]"
        return bool(re.search(magic, path)) and (self.store.is_remote or not self.store.exists(path))

    def _matches(self, pattern: str) -> tuple[str, list[str]]:
        root = posixpath.dirname(re.split(r"[*?\[{]", pattern)[0])
        found = [
            name
            for each in _expanded(pattern)
            for name in (self.store.glob(each) if re.search(r"[*?\[]", each) else [each])
        ]
        names = [name[len(root) :].lstrip("/") for name in found if not is_hidden(posixpath.basename(name))]
        if not names:
            raise DataError(f"Nothing matches {shown(pattern)}. Check the pattern.")
        return root, names

    def _among(
        self, root: str, names: Iterable[str], *, whole: str, is_named: bool = False, channels: int = 0
    ) -> Reader:
        names = Names(names)
        if self.format in (None, "files", "nnunet") and not (is_named and _format_of(names[0])):
            samples: Iterable[str] = folders.samples_among(self.store, root, names)
            samples = nnunet.cases(root, samples, channels) if self.format == "nnunet" else samples
            files: Files = folders.by_class(self.store, root, samples, self.picks.classes)
            if len(files):
                return files
        by_format = {kind: [n for n in names if _format_of(n) == kind] for kind in _CONTAINERS}
        if len(by_format["hdf5"]) < sum(map(len, by_format.values())) - len(by_format["list"]):
            by_format["hdf5"] = [n for n in by_format["hdf5"] if not n.lower().endswith(".mat")]  # Often an old copy.
        found = [kind for kind in _CONTAINERS if by_format[kind] and (kind != "list" or len(names) == 1)]
        if self.format:
            found = [self.format]
        elif len(set(found) - {"csv", "jsonl"}) > 1 or found == ["csv", "jsonl"]:
            raise DataError(
                f"{shown(whole)} has files of several formats: {some(found)}. Open a pattern, or give `format`."
            )
        if not found or not names or self.format in ("files", "nnunet", "coco"):
            seen = f" It has {some(list(itertools.islice(names, 3)))}." if names and not is_named else ""
            raise DataError(
                f"{shown(whole)} is none of {_KNOWN}, and holds none.{seen} If its name misleads, give `format`."
            )
        self.format = found[0]
        return self._containers([below(root, name) for name in by_format.get(self.format) or names])

    def _containers(self, names: list[str]) -> Reader:
        store, wanted = self.store, self.picks.fields
        if self.format in ("csv", "parquet"):
            return self._table(names)
        if self.format == "jsonl":
            lines = JsonLines(store, names, self.picks, self.dialect.encoding)
            self.picks = lines.picks
            return lines
        if self.format == "list":
            if len(names) > 1:
                raise DataError(f"There are several lists: {some(names)}. Open one.")
            return open_list(store, names[0], self.dialect.encoding, self.picks.classes)

        def reader(name: str) -> Reader:
            if self.format == "rows":
                return (
                    rows.open_npz(store, name, wanted) if name.lower().endswith(".npz") else rows.open_npy(store, name)
                )
            if self.format == "hdf5":
                return hdf5.open_hdf5(store, name, wanted)
            return tar.Tar(store, name, wanted) if self.format == "tar" else TFRecord(store, name)

        return Joined(list(map(reader, names)))

    def _table(self, names: list[str]) -> Reader:
        import_extra("pyarrow", "tables")
        from outsize.data.formats import csv_file, parquet, tables

        if self.format == "csv":
            files = csv_file.CsvFiles(self.store, names, self.dialect, self.picks)
            schema, parts, notes, self.style = files.schema, files.parts, files.notes, files.style
            if self.dialect.header is None and self.style.header is False and schema.names == ["0", "1"]:
                self.picks = self.picks if self.picks.roles else self.picks._replace(input="0", target="1")
        else:
            (schema, parts), notes = parquet.parquet_parts(self.store, names), {}
        if not parts:
            return Joined([])
        table = tables.Table(self.store, schema, parts, self.picks, notes)
        table = tables.Numbers(table) if tables.Numbers.suits(table) else table
        self.picks = table.picks
        return table


def _format_of(name: str) -> str | None:
    name = name.partition("?")[0] if is_url(name) or re.search(r"\?[^/]*=", name) else name
    return next((kind for kind, pattern in _CONTAINERS.items() if re.fullmatch(pattern, name, re.I | re.S)), None)


def _expanded(pattern: str) -> list[str]:
    """`shard-{00..12}.tar` and `{train,extra}.csv`, as a shell would."""
    found = [""]
    for at, piece in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        span = re.fullmatch(r"(\d{1,12})\.\.(\d{1,12})", piece) if at % 2 else None
        choices = range(int(span[1]), int(span[2]) + 1) if span else piece.split(",") if at % 2 else [piece]
        if len(found) * len(choices) > _MOST_IN_BRACES:
            raise DataError(f"{shown(pattern)} stands for over {_MOST_IN_BRACES:,} files, which is the most.")
        found = [start + str(choice).zfill(len(span[1]) if span else 0) for start in found for choice in choices]
    return found
