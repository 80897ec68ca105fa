"""A text file with a path on each line, and after it a label, some numbers or the path of a mask."""

import posixpath
import re
from array import array

import numpy as np

from outsize.data.errors import DataError, some
from outsize.data.formats.files import SUFFIXES, Files, is_sample
from outsize.data.formats.text import MOST_CLASSES, classes_of, lines_of, open_text
from outsize.data.storage.names import Names
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

# Paths and labels may both have spaces, so a path ends with the last suffix that something follows.
_LINE = re.compile(rf"(.*(?:{'|'.join(map(re.escape, SUFFIXES))}))[\"']?[\s,;|]+(.+)", re.IGNORECASE)
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")  # 007 is a name.
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LONGEST_ENTRY = 2**16


def open_list(store: Store, name: str, encoding: str | None, classes: list[str] | None) -> Files:
    paths, masks, numbers, labels = Names(), Names(), array("i"), dict[str, int]()
    first_kind, has_heading = None, False
    with open_text(store, name, encoding) as file:
        for number, line in enumerate(lines_of(file, name), 1):
            path, label = _split(line[:_LONGEST_ENTRY])
            if not path or (line.startswith("#") and not store.exists(posixpath.join(posixpath.dirname(name), path))):
                continue
            if not is_sample(path) and not paths and not has_heading and not re.search(r"\.\w", path):
                has_heading = True
                continue
            kind = "a mask" if is_sample(label) else "a label" if label else "no label"
            first_kind = first_kind or kind
            if not is_sample(path) or kind != first_kind or len(line) > _LONGEST_ENTRY:
                fault = (
                    f"has {kind}, and the first has {first_kind}"
                    if is_sample(path)
                    else "names no image, scan or array"
                )
                raise DataError(f"{shown(name)}, line {number}, {fault}: {line.strip()!r:.100}. Correct or remove it.")
            paths.append(path.replace("\\", "/"))
            if kind == "a mask":
                masks.append(label.replace("\\", "/"))
            elif label:
                numbers.append(labels.setdefault(label, len(labels)))
    root = posixpath.dirname(name)
    if not labels:
        return Files(store, root, paths, masks or None, classes)
    has_numbers = not classes and all(map(_WHOLE.fullmatch, labels))
    values, classes = _values(name, list(labels), classes)
    return Files(store, root, paths, values[numbers], classes, has_numbers=has_numbers)


def _split(line: str) -> tuple[str, str]:
    line = line.strip().rstrip(",;")
    path, label = found.groups() if (found := _LINE.fullmatch(line)) else (line, "")
    return _unquoted(path), _unquoted(label)


def _unquoted(text: str) -> str:
    return text[1:].removesuffix(text[0]) if text.startswith(('"', "'")) else text


def _values(name: str, labels: list[str], classes: list[str] | None) -> tuple[np.ndarray, list[str] | None]:
    """What each distinct label stands for."""
    are_codes = all(map(str.isdecimal, labels)) and not all(map(_WHOLE.fullmatch, labels))
    if not are_codes and not (classes and set(classes) >= set(labels)):
        if all(map(_WHOLE.fullmatch, labels)):
            values = np.array(list(map(int, labels)))
            are_classes = values.min() >= 0 and values.max() < MOST_CLASSES
            return values, classes or ([str(n) for n in range(values.max() + 1)] if are_classes else None)
        rows = [
            re.split(r"[\s;]+|,\s+" if re.fullmatch(r"-?\d+,\d+", label) else r"[\s,;]+", label) for label in labels
        ]
        if all(_NUMBER.fullmatch(value) for row in rows for value in row) and len(set(map(len, rows))) == 1:
            return np.array(rows if len(rows[0]) > 1 else labels, np.float32), None
        odd = [label for label in labels if not _NUMBER.fullmatch(label)]
        if not classes and (len(odd) < len(labels) or all(re.fullmatch(r"[-+\d\s.,;]+", label) for label in odd)):
            raise DataError(
                f"In {shown(name)}, it is not clear whether labels such as {some(odd, 3)} are numbers or names. "
                "Write the same count of numbers on each line, with decimal points, or give all names as `classes`."
            )
    places = {label: at for at, label in enumerate(classes or classes_of(labels, shown(name)))}
    if unknown := [label for label in labels if label not in places]:
        raise DataError(f"{shown(name)} has labels that are not among `classes`: {some(unknown)}.")
    return np.array([places[label] for label in labels], np.int32), list(places)
