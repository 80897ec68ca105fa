"""`data.open` and `data.read_volume`."""

import codecs
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from outsize.data.errors import DataError, check_choice, check_count
from outsize.data.finding import FORMATS, Finder
from outsize.data.formats import dicom, images, itk, nifti, tiff
from outsize.data.formats.csv_layout import Dialect, Style
from outsize.data.formats.files import SERIES_SEPARATOR, read_file
from outsize.data.formats.folders import samples_among
from outsize.data.formats.packed import Packed
from outsize.data.formats.picking import Fields, Picker, Picks
from outsize.data.formats.volume import Volume, origins
from outsize.data.padding import Padding
from outsize.data.records import Records
from outsize.data.shaping import Shaping
from outsize.data.storage.cache import Cache
from outsize.data.storage.store import Store, store_of
from outsize.memory.sizes import parse_limit
from outsize.memory.tiers import disk
from outsize.runtime.urls import is_url, shown

Path = str | os.PathLike[str]
_USUAL_CROP = (0.08, 1.0)


def open(
    path: Path,
    *,
    input: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    weight: str | None = None,
    masks: Path | None = None,
    classes: Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    random_crop: bool | tuple[float, float] = False,
    spacing: float | Sequence[float] | None = None,
    pad: int | None = None,
    channels: Literal[1, 3, 4] = 3,
    channels_last: bool = False,
    raw: bool = False,
    cache: int | str | None = "auto",
    retries: int = 3,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
) -> Records:
    """Open data as it is, and load none of it.

    ```python
    photos = outsize.data.open("pets/", size=224)
    scans = outsize.data.open("Task04_Hippocampus/", spacing=1.0, pad=16)
    rows = outsize.data.open("s3://bucket/sales/*.parquet", target="price")
    ```

    Args:
        path: A file, a folder, a pattern or an fsspec URL.
        input: The field that is the input, or several to join into a vector. In a table, by default all but the target.
        target: Likewise.
        weight: The field that is a sample's weight.
        masks: A folder or a pattern, with a mask for each input, named alike.
        classes: The names of the targets, in their order. By default those found, sorted.
        size: Resize each input and its mask to this.
        random_crop: Resize a random part of each image: 8 to 100% of its area, or the shares given.
        spacing: Resample each scan to voxels of this many millimetres.
        pad: Pad the samples of a batch to their largest, and on to a multiple of this. A job's loss leaves that out.
        channels: Make every input image grey (1), RGB (3) or RGBA (4).
        channels_last: The channels come last, as Keras wants them.
        raw: Keep the stored type. Otherwise images are float32 from 0 to 1, scans float32, and masks int64.
        cache: Keep this much of what is read on the local disk. By default a tenth of the free disk for a URL.
        retries: How often a read that fails is tried again.
        storage_options: For fsspec, such as credentials.
        format: `"csv"`, `"jsonl"`, `"parquet"`, `"hdf5"`, `"tar"`, `"tfrecord"`, `"list"`, `"rows"` (of `.npy` or
            `.npz` files), `"files"` (each is a sample), `"nnunet"`, `"coco"` or `"yolo"`. By default the names tell.
        encoding: Of a text file. By default UTF-8.
        delimiter: Of a CSV file. By default the one that splits its lines alike.
        decimal: The mark in a CSV file's numbers, if they do not tell.
        header: Whether a CSV file has one, if its first line has numbers.
        skip_rows: The lines before that, if they are more than a title.

    Raises:
        DataError: The data is missing, damaged or ambiguous.
    """
    return open_like(Style(), **locals())


def open_like(style: Style, path: Path, **options: Any) -> Records:
    """`open`, where the `style` of another CSV file settles what this one leaves in doubt."""
    given = SimpleNamespace(**open.__kwdefaults__ | options)  # type: ignore[operator]
    check_count("retries", given.retries, least=0)
    check_choice("format", given.format, [None, *FORMATS])
    check_choice("channels", given.channels, [1, 3, 4])
    if (pad := given.pad) is not None:
        check_count("pad", pad := 1 if pad is True else pad, least=1)
    picks = Picks(*(_fields(role, getattr(given, role)) for role in ("input", "target", "weight")))  # type: ignore[arg-type]
    picks = picks._replace(classes=_checked_classes(given.classes))
    geometry = _checked_geometry(given.size, given.random_crop, given.spacing)
    shaping = Shaping(*geometry, given.channels, given.channels_last, given.raw)
    dialect = Dialect(given.encoding, given.delimiter, given.decimal, given.header, given.skip_rows, style)
    _check_dialect(dialect)

    store, name = store_of(path, given.storage_options, given.retries)
    store.cache = _cache(given.cache, is_remote=store.is_remote)
    finder = Finder(store, picks, given.format, dialect)
    if given.masks is None:
        reader = finder.find(name)
    elif is_url(os.fspath(given.masks)) != store.is_remote:
        raise ValueError("The inputs and `masks` have to be on the same storage.")
    else:
        reader = finder.find_pairs(name, store_of(given.masks, given.storage_options)[1])
    if not len(reader):
        raise DataError(f"{shown(name)} has no samples. Check the path.")

    names = reader.classes or picks.classes
    picker = Picker(finder.picks, names, unwraps=finder.format == "tfrecord") if finder.picks.roles else None
    padding = Padding(pad, given.channels_last) if pad else None
    if isinstance(reader, Packed):
        return Records(store, reader, picker, shaping if given.size else None, padding or reader.padding, names)
    return Records(store, reader, picker, shaping, padding, names, finder.style)


def read_volume(path: Path) -> Volume:
    """Read a scan, with its axes as they are stored. It needs the `scans` extra.

    Args:
        path: A NIfTI, NRRD, MetaImage or DICOM file, a TIFF stack, or a folder with one DICOM series. It may be a URL.

    Raises:
        DataError: The scan is missing or damaged, or its slices make no even grid.
    """
    store, name = store_of(path)
    volume = _read_volume(store, name)
    if not store.is_remote:
        origins[volume] = os.path.realpath(name)
    return volume


def _read_volume(store: Store, name: str) -> Volume:
    if name.lower().endswith((*nifti.SUFFIXES, ".img", ".img.gz")):
        return nifti.read_nifti(store, name)
    if name.lower().endswith(itk.SUFFIXES):
        return itk.read_scan(store, name)
    if name.lower().endswith(tiff.SUFFIXES):
        if not isinstance(stack := images.read_encoded(store, name).or_stack(), Volume):
            raise DataError(f"{shown(name)} is one image, and no stack. Use `data.read_image`.")
        return stack
    if not name.lower().endswith(dicom.SUFFIXES) and store.is_folder(name):
        found = [each for each in samples_among(store, name, store.walk(name)) if each.endswith(SERIES_SEPARATOR)]
        if len(found) != 1:
            raise DataError(
                f"{shown(name)} has {len(found)} DICOM series, and not one. `data.open` gives each by itself."
            )
        return read_file(store, name, found[0])
    if not dicom.is_dicom(store, name):
        raise DataError(f"{shown(name)} is none of NIfTI, NRRD, MetaImage, TIFF and DICOM. Convert it to one.")
    return dicom.read_series(store, [name])


def _fields(role: str, fields: Any) -> Fields:
    if fields is None or isinstance(fields, str):
        return fields
    if not hasattr(fields, "__len__") or not len(fields) or not all(isinstance(field, str) for field in fields):
        raise TypeError(f"`{role}` is the name of a field or a list of names, not {fields!r:.80}.")
    return list(fields)


def _checked_geometry(size: Any, crop: Any, spacing: Any) -> tuple[Any, Any, Any]:
    if size is not None:
        sizes = list(size) if hasattr(size, "__len__") and len(size) in (1, 2, 3) else [size]
        for each in sizes:
            check_count("size", each, least=1)
        size = tuple(map(int, sizes)) if hasattr(size, "__len__") else int(size)
    if spacing is not None:
        given, spacing = spacing, tuple(spacing) if hasattr(spacing, "__len__") else (spacing,) * 3
        if len(spacing) != 3 or not all(hasattr(mm, "__float__") and 0 < mm < math.inf for mm in spacing):
            raise ValueError(f"`spacing` is one number of millimetres above 0, or three, not {given!r:.80}.")
        if size:
            raise ValueError("Give `size` or `spacing`, and not both. `pad` lets scans of one spacing be stacked.")
    crop = _USUAL_CROP if crop is True else crop or None
    if crop and not (size and isinstance(crop, tuple | list) and len(crop) == 2 and 0 < crop[0] <= crop[1] <= 1):
        raise ValueError("`random_crop` needs a `size`, and is True or two shares of the area, such as (0.5, 1.0).")
    return size, crop, spacing


def _checked_classes(classes: Any) -> list[str] | None:
    if classes is not None and (isinstance(classes, str) or len(set(map(str, classes))) != len(classes)):
        raise ValueError(f"`classes` is a list of names, each of them once, not {classes!r:.80}.")
    return None if classes is None else list(map(str, classes))


def _check_dialect(dialect: Dialect) -> None:
    encoding, delimiter, header = dialect.encoding, dialect.delimiter, dialect.header
    check_choice("decimal", dialect.decimal, [None, ".", ","])
    check_count("skip_rows", dialect.skip_rows, least=0)
    if header is not None and not isinstance(header, bool):
        raise ValueError(f"`header` is True or False, not {header!r:.60}. `skip_rows` skips the lines before it.")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1):
        raise ValueError(f"`delimiter` is one character, not {delimiter!r:.60}.")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ValueError(f'`encoding` is a name such as "utf-8" or "cp1252", not {encoding!r:.60}.') from None


def _cache(size: int | str | None, *, is_remote: bool) -> Cache | None:
    if not size or (size == "auto" and not is_remote):
        return None
    free_bytes = shutil.disk_usage(disk.choose_folder(None)).free
    return Cache(parse_limit("10%" if size == "auto" else size).resolve(0, free_bytes))
