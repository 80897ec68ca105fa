"""Images with boxes, in the layouts of COCO and YOLO."""

import itertools
import json
import math
import posixpath
import re
from abc import abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.data.errors import DataError, import_extra, some
from outsize.data.formats import images
from outsize.data.formats.files import Files, below, without_suffix
from outsize.data.formats.folders import is_split
from outsize.data.formats.reader import make_room_for, parsing
from outsize.data.formats.text import MOST_CLASSES, lines_of, open_text
from outsize.data.storage.names import Names
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

_KEPT = frozenset(
    "images annotations categories id name file_name width height image_id category_id bbox iscrowd".split()
)
# A corner may lie this far outside, as a share of the image, from rounding or a loose hand.
_OUTSIDE = 0.5
_YAML, _USUAL_YAML = (".yaml", ".yml"), ("data.yaml", "dataset.yaml", "data.yml")


class Objects(NamedTuple):
    """One image's boxes, before the image is shaped.

    Attributes:
        corners: Left, top, right and bottom, as shares of the upright image.
        size: The height and the width that the annotations were made for, if they tell.
    """

    corners: NDArray[np.float64]
    labels: NDArray[np.int64]
    size: tuple[int, int] | None = None


class Annotated(Files):
    """The base of the readers of boxes."""

    def read(self, index: int) -> dict[str, Any]:
        image = images.read_encoded(self._store, below(self._root, self._inputs[index]))
        return {"input": image, "target": self.objects(index)}

    @abstractmethod
    def objects(self, index: int) -> Objects: ...


class _Entry(dict[str, Any]):
    """An object of COCO's JSON."""

    def __missing__(self, key: str) -> Any:
        raise ValueError(f'the entry {self!r:.120} has no "{key}"')


class Coco(Annotated):
    """The reader of COCO's JSON. Crowds are left out, and the categories are numbered in the order of their ids."""

    def __init__(self, store: Store, name: str, classes: list[str] | None, encoding: str | None) -> None:
        make_room_for(name, 3 * store.size(name))
        with parsing(name, "COCO's JSON"), open_text(store, name, encoding) as file:
            found = json.load(file, object_pairs_hook=lambda pairs: _Entry(p for p in pairs if p[0] in _KEPT))
            if not isinstance(found, dict) or not {"images", "categories"} <= found.keys():
                raise ValueError('it has no "images" and "categories"')
            categories = {each["id"]: str(each["name"]) for each in sorted(found["categories"], key=lambda c: c["id"])}
            classes = classes or list(dict.fromkeys(categories.values()))
            numbers, rows = {kind: at for at, kind in enumerate(classes)}, defaultdict(list)
            for each in (each for each in found.get("annotations", ()) if not each.get("iscrowd")):
                if (kind := categories.get(each["category_id"])) not in numbers:
                    raise ValueError(f"the category {kind or each['category_id']!r:.60} is not among the classes")
                left, top, width, height = map(float, each["bbox"])
                if not (math.isfinite(left + top + width + height) and min(width, height) >= 0):
                    raise ValueError(f"the box {each['bbox']!r:.80} is not a corner, a width and a height")
                rows[str(each["image_id"])].append((left, top, left + width, top + height, numbers[kind]))
            self._sizes = np.array([(each["height"], each["width"]) for each in found["images"]], np.int64)
            own = [rows.pop(str(each["id"]), []) for each in found["images"]]
            if rows:
                raise ValueError(f"it has boxes for the images {some(rows)}, which it does not list")
            names = Names(each["file_name"].replace("\\", "/") for each in found["images"])
        self._starts = np.cumsum([0, *map(len, own)])
        self._rows = np.array(list(itertools.chain.from_iterable(own)), np.float64).reshape(-1, 5)
        super().__init__(store, _folder_of_images(store, name, names[0]) if len(names) else "", names, None, classes)

    def objects(self, index: int) -> Objects:
        rows, (height, width) = self._rows[self._starts[index] : self._starts[index + 1]], self._sizes[index].tolist()
        return Objects(rows[:, :4] / [width, height, width, height], rows[:, 4].astype(np.int64), (height, width))


def _folder_of_images(store: Store, name: str, first: str) -> str:
    folder, file = posixpath.split(name)
    split, above = posixpath.splitext(file)[0].rpartition("_")[2], posixpath.join(folder, "..")
    ways = [(above, split), (above, "images", split), (folder, split), (folder,), (folder, "images"), (folder, "data")]
    tried = [posixpath.join(*way) for way in (*ways, (above, "images"), (above,))]
    if (found := next((each for each in tried if store.exists(below(each, first))), None)) is None:
        raise DataError(f"{shown(name)} lists {first!r:.100}, which is in none of {some(list(map(shown, tried)))}.")
    return found


def coco_file_in(store: Store, folder: str) -> str | None:
    """As Roboflow exports it, beside the images."""
    return name if store.exists(name := below(folder, "_annotations.coco.json")) else None


class Yolo(Annotated):
    """The reader of a folder below `images`, whose boxes are in text files at the same place below `labels`."""

    def __init__(self, store: Store, folder: str, classes: list[str] | None, encoding: str | None) -> None:
        parts = folder.rstrip("/").split("/")
        if "images" not in parts:
            raise DataError(
                f"For YOLO's layout, open a folder that is named images or lies in one, not {shown(folder)}."
            )
        at = len(parts) - 1 - parts[::-1].index("images")
        self._labels, self._encoding = "/".join([*parts[:at], "labels", *parts[at + 1 :]]), encoding
        if not store.is_folder(self._labels):
            raise DataError(f"The boxes of {shown(folder)} should be in {shown(self._labels)}, which is missing.")
        names = Names(name for name in store.walk(folder) if name.lower().endswith(images.SUFFIXES))
        folders = {name.partition("/")[0] for name in names}
        splits = set(filter(is_split, folders))
        if splits & {"train", "val", "valid", "test"} or len(splits) > 1 or (splits and splits == folders):
            raise DataError(
                f'{shown(folder)} has the splits {some(sorted(splits))}. Open one of them, with format="yolo".'
            )
        texts = {name[: -len(".txt")] for name in store.walk(self._labels) if name.endswith(".txt")} - {"classes"}
        if texts and len(names) and texts.isdisjoint(map(without_suffix, names)):
            raise DataError(
                f"No file in {shown(self._labels)} is named after an image. "
                f"The boxes of {names[0]!r:.80} belong in {without_suffix(names[0]) + '.txt'!r:.80}."
            )
        super().__init__(store, folder, names)
        settings = _settings_near(store, "/".join(parts[:at]) or ".")
        self.classes, self._has_keypoints = classes or self._class_names(settings), "kpt_shape" in settings

    def _class_names(self, settings: dict[str, Any]) -> list[str] | None:
        if isinstance(names := settings.get("names"), dict) and {*map(str, names)} == {*map(str, range(len(names)))}:
            return [str(names[key]) for key in sorted(names, key=int)]
        if isinstance(names, list):
            return list(map(str, names))
        if names is not None:
            raise DataError(f"The `names` of {shown(self._labels)} are not numbered from 0. Give `classes`.")
        for name in filter(
            self._store.exists, (below(self._labels, each) for each in ("classes.txt", "../classes.txt"))
        ):
            with open_text(self._store, name, self._encoding) as file:
                return [line.strip() for line in lines_of(file, name) if line.strip()]
        return None

    def objects(self, index: int) -> Objects:
        """An image with no file has no objects."""
        name, rows = below(self._labels, without_suffix(self._inputs[index]) + ".txt"), []
        if self._store.exists(name):
            with open_text(self._store, name, self._encoding) as file:
                lines = enumerate(lines_of(file, name), 1)
                rows = [self._row(line, f"{shown(name)}, line {number},") for number, line in lines if line.strip()]
        table = np.array(rows, np.float64).reshape(-1, 5)
        return Objects(table[:, :4], table[:, 4].astype(np.int64))

    def _row(self, line: str, where: str) -> list[float]:
        """A box is its centre and its size. An outline becomes the box around it."""
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        values = values[:4] if self._has_keypoints else values
        is_in_range = all(-_OUTSIDE <= each <= 1 + _OUTSIDE for each in values)
        if len(values) < 4 or len(values) % 2 or not is_in_range or (len(values) == 4 and min(values[2:]) < 0):
            raise DataError(
                f"{where} is {line.strip()!r:.80}. It has to be a class's number, and then a centre, a width and a "
                "height or the points of an outline, as shares from 0 to 1 with decimal points."
            )
        if label % 1 or not 0 <= label < (len(self.classes) if self.classes else MOST_CLASSES):
            raise DataError(f"{where} has the class {label:g}, which is not among the classes' numbers.")
        points = np.reshape(values, (-1, 2))
        low, high = (
            (points[0] - points[1] / 2, points[0] + points[1] / 2)
            if len(values) == 4
            else (points.min(0), points.max(0))
        )
        return [*low, *high, label]


def _settings_near(store: Store, folder: str) -> dict[str, Any]:
    """The data set's YAML file lies beside `images`. Or it lies above, if that is a split or the file names it."""
    name = posixpath.basename(folder if store.is_remote else posixpath.abspath(folder))

    def is_meant(settings: dict[str, Any]) -> bool:
        places = " ".join(str(settings.get(key)) for key in ("path", "train", "val", "test"))
        return is_split(name) or name in re.split(r"[/\\'\s]", places)

    found = _settings_in(store, folder) or {
        file: each for file, each in _settings_in(store, posixpath.join(folder, "..")).items() if is_meant(each)
    }
    if usual := next(filter(found.__contains__, _USUAL_YAML), None):
        return found[usual]
    if len({repr([each["names"], "kpt_shape" in each]) for each in found.values()}) > 1:
        raise DataError(f"{some(found)} near {shown(folder)} name other classes. Call the right one data.yaml.")
    return next(iter(found.values()), {})


def _settings_in(store: Store, folder: str) -> dict[str, dict[str, Any]]:
    """Of its YAML files that name classes."""
    found = {}
    for file in (each for each in store.entries(folder) if each.lower().endswith(_YAML)):
        with parsing(name := below(folder, file), "YAML"), open_text(store, name, None) as text:
            content = text.read()
            if file.lower() in _USUAL_YAML or re.search(r"^names\s*:", content, re.MULTILINE):
                found[file.lower()] = _parsed(content)
    return {file: each for file, each in found.items() if isinstance(each, dict) and "names" in each}


def _parsed(content: str) -> Any:
    """All as text, since YAML would make a class such as `no` or `007` something else."""
    yaml = import_extra("yaml", "boxes")
    try:
        return yaml.load(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}") from None


def yolo_images_in(store: Store, folder: str) -> str | None:
    """The folder `images` in one that has that beside `labels` with text files."""
    if folder.lower().endswith(_YAML):
        raise DataError(f"For YOLO's layout, open the images of a split, such as images/train, not {shown(folder)}.")
    if not {"images/", "labels/"} <= set(store.entries(folder)):
        return None
    first = list(itertools.islice(store.walk(below(folder, "labels")), 100))
    return below(folder, "images") if first and all(name.endswith((".txt", ".cache")) for name in first) else None
