"""Opening a text file that a person has typed or saved."""

import codecs
import gzip
import io
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

from outsize.data.errors import DataError
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

LONGEST_LINE, MOST_CLASSES = 2**24, 10**6


@contextmanager
def open_text(store: Store, name: str, encoding: str | None) -> Iterator[IO[str]]:
    """UTF-8, unless a byte order mark says UTF-16. Any other encoding could only be guessed."""
    with store.open(name) as stored:
        binary: IO[bytes] = gzip.GzipFile(fileobj=stored) if name.lower().endswith(".gz") else stored  # type: ignore[assignment]
        is_wide = binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        binary.seek(0)
        is_utf8 = not encoding or codecs.lookup(encoding).name == "utf-8"
        chosen = "utf-16" if is_wide and not encoding else "utf-8-sig" if is_utf8 else encoding
        try:
            with io.TextIOWrapper(binary, chosen, newline="") as file:
                yield file
        except UnicodeError as error:
            near = (
                error.object[max(0, error.start - 20) : error.end + 20] if isinstance(error, UnicodeDecodeError) else ""
            )
            raise _wrong_encoding(name, f"near {near!r}") from None


def lines_of(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise DataError(f"{shown(name)}, line {number}, has over {LONGEST_LINE:,} characters. That is the most.")
        if "\0" in line:
            raise _wrong_encoding(name, f"line {number} has a zero byte")
        yield line


def classes_of(labels: Collection[str], where: str) -> list[str]:
    """Sorted. "cat" and "Cat " may be a slip or two classes, so they are refused."""
    if len(labels) > MOST_CLASSES:
        raise DataError(f"{where} has over {MOST_CLASSES:,} values: too many for classes.")
    seen: dict[str, str] = {}
    for label in (classes := sorted(labels)):
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if (other := seen.setdefault(plain, label)) != label:
            raise DataError(
                f"{where} has the labels {other!a:.60} and {label!a:.60}, which may be one class or two. "
                "Spell them alike, or give all names as `classes`."
            )
    return classes


def _wrong_encoding(name: str, where: str) -> DataError:
    return DataError(
        f"{shown(name)} is not text in the expected encoding ({where}). Save it as UTF-8, or give its `encoding`, "
        'such as "cp1252" for a file from Excel, or "utf-16-le".'
    )
