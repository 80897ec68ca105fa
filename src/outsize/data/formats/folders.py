"""Telling from a folder's layout which files are inputs, and what their targets are."""

import itertools
import posixpath
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from outsize.data.errors import DataError, some
from outsize.data.formats import dicom, nnunet
from outsize.data.formats.files import SERIES_SEPARATOR, Files, below, case_name, first_file, is_sample, without_suffix
from outsize.data.formats.reader import parsing
from outsize.data.storage.names import Names
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

# As in train, val2017, test_set, seg_train and imagesTr.
_SPLIT = re.compile(
    r"([a-z0-9]+[-_ ])?(train(ing|val)?|val(id(ation)?)?|test(ing)?|dev|eval|unlabell?ed)"
    r"([-_ ]?(\d{4}|set|data|images?|imgs?))?|(images|labels)T[rs]|annotations",
    re.IGNORECASE,
)
_INPUT_FOLDERS = ("images", "imagestr", "image", "imgs", "img", "scans", "volumes")
_MASK_FOLDERS = ("masks", "labelstr", "labels", "mask", "label", "segmentations", "annotations")
_NOT_DICOM = re.compile(r".*\.[a-z][a-z0-9]{0,9}|(.*/)?(dicomdir|readme|license)", re.IGNORECASE | re.DOTALL)
_ROLE = re.compile(
    r"(?:^|[_.-])(?:masks?|labels?|seg|segmentation|gt|images?|img|volume|0000$)(?=[_.-]|$)", re.IGNORECASE
)
_UNSUPPORTED_IMAGES = (".heic", ".heif", ".avif", ".jp2", ".jxl")


def samples_among(store: Store, root: str, names: Iterable[str]) -> Iterator[str]:
    """The names of the samples. That of a DICOM series has all its files in it."""
    for folder, group in itertools.groupby(names, posixpath.dirname):
        slices = []
        for name in group:
            if is_sample(name) and not name.lower().endswith(dicom.SUFFIXES):
                yield name
            elif name.lower().endswith(_UNSUPPORTED_IMAGES):
                raise DataError(
                    f"{shown(below(root, name))} is in a format that is not read. Convert it to JPEG or PNG."
                )
            elif (is_sample(name) or not _NOT_DICOM.fullmatch(name)) and dicom.is_dicom(store, below(root, name)):
                slices.append(posixpath.basename(name))
        for series in dicom.series_in(store, below(root, folder), slices) if slices else ():
            yield "".join(posixpath.join(folder, name) + SERIES_SEPARATOR for name in series)


def by_class(store: Store, root: str, samples: Iterable[str], classes: list[str] | None) -> Files:
    """Each folder right below the root is a class."""
    names, numbers, folders = Names(), array("i"), dict[str, int]()
    for name in samples:
        first = first_file(name)
        parts = (posixpath.dirname(first) if name.count(SERIES_SEPARATOR) > 1 else first).split("/", 1)
        names.append(name)
        numbers.append(folders.setdefault(parts[0] if len(parts) > 1 else "", len(folders)))
    if not folders.keys() - {""}:
        return Files(store, root, names)
    if "" in folders:
        stray = first_file(names[numbers.index(folders[""])])
        raise DataError(
            f"{shown(below(root, stray))} lies beside the folders of the classes. Move it into one, or away."
        )
    if classes is None and _are_splits(list(folders)):
        raise DataError(
            f"The folders of {shown(root)} are splits and not classes: {some(folders)}. "
            "Open one of them, or name them as `classes`."
        )
    classes = classes or sorted(folders)
    if unknown := folders.keys() - set(classes):
        raise DataError(f"{shown(root)} has folders that are not among `classes`: {some(sorted(unknown))}.")
    places = {name: at for at, name in enumerate(classes)}
    return Files(store, root, names, np.array([places[name] for name in folders], np.int32)[numbers], classes)


def is_split(folder: str) -> bool:
    return bool(_SPLIT.fullmatch(folder))


def _are_splits(folders: list[str]) -> bool:
    """And not such classes as `bullet_train` and `steam_train`."""
    found = list(map(_SPLIT.fullmatch, folders))
    kinds = {each[2].lower() for each in found if each and each[2]}
    return all(found) and (len(kinds) > 1 or not any(each and each[1] for each in found))


def with_masks_inside(store: Store, root: str, classes: list[str] | None, *, has_channel_files: bool) -> Files | None:
    """The layout of nnU-Net or the Medical Segmentation Decathlon, or a folder of images beside one of masks."""
    entries = {name.lower(): name for name in store.entries(root)}
    description = nnunet.description_in(store, root)
    names = _label_names(description)
    labels = description.get("labels")
    ignored = labels.get("ignore") if isinstance(labels, dict) else None
    ignored = len(names) - 1 if names and names[-1] == "ignore" else ignored
    if ignored is not None and "ignore" not in (classes or ()):
        raise DataError(
            f"In {shown(root)}, the label {ignored!r:.20} marks what is not annotated, and would be learnt. "
            f"Give the loss `ignore_index={ignored!r:.20}`, and open it with `classes={names or ['ignore']!r:.300}`."
        )
    if names and classes and classes != names and sorted(classes) == sorted(names):
        raise DataError(
            f"The masks in {shown(root)} number their classes as {names!r:.300}, and `classes` has another order. "
            "Leave it out, or renumber them in a transform."
        )
    if description.get("training"):
        with parsing(below(root, "dataset.json"), "JSON"):
            pairs = [[posixpath.normpath(pair[key]) for pair in description["training"]] for key in ("image", "label")]
        return Files(
            store, root, Names(nnunet.listed_cases(store, root, pairs[0], description)), Names(pairs[1]), names
        )
    inputs, masks = (
        next((entries[f"{n}/"] for n in usual if f"{n}/" in entries), "") for usual in (_INPUT_FOLDERS, _MASK_FOLDERS)
    )
    if not inputs or not masks:
        return None
    if others := _boxes_in(store, below(root, masks[:-1])):
        raise DataError(
            f"{shown(below(root, masks))} has {some(others, 2)}, and no masks. "
            f"Open the JSON file of COCO, or {inputs} alone."
        )
    found = [samples_among(store, root, store.walk(below(root, folder[:-1]), folder)) for folder in (inputs, masks)]
    count = nnunet.channels_in(description)
    cases = nnunet.cases(root, found[0], count) if count or has_channel_files else found[0]
    return paired(store, root, cases, found[1], names)


def _boxes_in(store: Store, folder: str) -> list[str]:
    first = list(itertools.islice(store.walk(folder), 100))
    return first if all(name.lower().endswith((".json", ".txt", ".xml", ".cache")) for name in first) else []


def paired(store: Store, root: str, inputs: Iterable[str], masks: Iterable[str], classes: list[str] | None) -> Files:
    """By their names, less the suffix and words such as `_mask`. Never by their order."""
    by_key, masks_by_key = _by_key(root, list(inputs)), _by_key(root, list(masks))
    if alone := [first_file(name) for key, name in by_key.items() if key not in masks_by_key]:
        raise DataError(
            f"No mask has the name of {some(alone)}. The masks are {some(masks_by_key.values(), 3) or 'none'}. "
            "Name them alike, or list the pairs in a text file."
        )
    return Files(store, root, Names(by_key.values()), Names(masks_by_key[key] for key in by_key), classes)


def _by_key(root: str, names: list[str]) -> dict[str, str]:
    paths = [posixpath.dirname(first_file(n)) if SERIES_SEPARATOR in n else case_name(n) for n in names]
    common = posixpath.dirname(posixpath.commonprefix(paths))
    found = defaultdict(list)
    for name, path in zip(names, paths, strict=True):
        folder, stem = posixpath.split(without_suffix(path)[len(common) :].lstrip("/"))
        found[f"{folder}/{_ROLE.sub('', stem).strip('_.-')}"].append(name)
    if alike := next((each for each in found.values() if len(each) > 1), None):
        raise DataError(
            f"Below {shown(root)}, {some(alike)} would have the same partner. List the pairs in a text file."
        )
    return {key: name for key, (name,) in found.items()}


def _label_names(description: dict[str, object]) -> list[str] | None:
    if not isinstance(labels := description.get("labels"), dict):
        return None
    names = {str(key): str(value) for key, value in labels.items()} | {str(v): str(k) for k, v in labels.items()}
    return [names[str(n)] for n in range(len(labels))] if all(str(n) in names for n in range(len(labels))) else None
