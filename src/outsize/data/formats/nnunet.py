"""nnU-Net's layout, in which each channel of a case is a file: `imagesTr/case_0000.nii.gz`, `case_0001.nii.gz`."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from outsize.data.errors import DataError, some
from outsize.data.formats import images
from outsize.data.formats.files import CHANNEL_SEPARATOR, below, without_suffix
from outsize.data.formats.reader import parsing
from outsize.data.formats.text import open_text
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown


def description_in(store: Store, folder: str) -> dict[str, Any]:
    """Its `dataset.json`, which the Decathlon's layout has too. Empty if there is none."""
    name = next((each for each in store.entries(folder) if each.lower() == "dataset.json"), None)
    if not name:
        return {}
    with parsing(name := below(folder, name), "JSON"), open_text(store, name, None) as file:
        return found if isinstance(found := json.load(file), dict) else {}


def channels_in(description: dict[str, Any]) -> int:
    """0 if it is not nnU-Net's."""
    return len(names) if isinstance(names := description.get("channel_names"), dict) else 0


def channels_beside(store: Store, folder: str) -> int:
    """For a folder such as `imagesTs`."""
    parent, name = posixpath.split(folder.rstrip("/"))
    return channels_in(description_in(store, parent or ".")) if re.fullmatch("imagesT[rs]", name) else 0


def listed_cases(store: Store, root: str, names: list[str], description: dict[str, Any]) -> list[str]:
    """The list `training` may name a case's first file, or as in nnU-Net's first version, the case without a number."""
    count = channels_in(description) or len(description.get("modality") or ())
    parts = [(stem := without_suffix(name), name[len(stem) :]) for name in names]
    if count > 1 and all(stem.endswith("_0000") for stem, _ in parts):
        parts = [(stem.removesuffix("_0000"), suffix) for stem, suffix in parts]
    elif store.exists(below(root, names[0])):
        return names
    numbered = ["".join(f"{stem}_{at:04}{suffix}{CHANNEL_SEPARATOR}" for at in range(count)) for stem, suffix in parts]
    has_files = count and store.exists(below(root, numbered[0].split(CHANNEL_SEPARATOR)[-2]))
    return numbered if has_files else names


def cases(root: str, names: Iterable[str], channels: int = 0) -> list[str]:
    """A name for each, which has all its files in it. A file with no number is a case by itself."""
    found, others = defaultdict[str, dict[int, str]](dict), []
    for name in names:
        if numbered := re.fullmatch(r"(.*)_(\d{4})", without_suffix(name), re.DOTALL | re.ASCII):
            found[numbered[1]][int(numbered[2])] = name
        else:
            others.append(name)
    # The colours of a photo count as channels, and share one file.
    are_photos = all(list(files) == [0] and files[0].lower().endswith(images.SUFFIXES) for files in found.values())
    wanted = range(1 if are_photos and channels == 3 else channels or max(map(len, found.values()), default=0))
    for case, files in found.items():
        if sorted(files) != list(wanted):
            raise DataError(
                f"{shown(below(root, case))} has the channels {some(sorted(files))}, and should have "
                f"{some(wanted)}. Add the missing file, or correct `channel_names` in dataset.json."
            )
    return others + ["".join(files[at] + CHANNEL_SEPARATOR for at in wanted) for files in found.values()]
