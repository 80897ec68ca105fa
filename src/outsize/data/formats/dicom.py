"""DICOM series, through pydicom. Slices go by their position, never by their name or number."""

import io
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.data.arrays import as_tensor
from outsize.data.errors import DataError, import_extra
from outsize.data.formats.reader import check_size, make_room_for, parsing
from outsize.data.formats.volume import LPS_TO_RAS, Volume
from outsize.data.storage.store import Store
from outsize.runtime.urls import shown

SUFFIXES = (".dcm", ".dicom", ".ima")
_READS_IN_FLIGHT = 8
_SAME_PLACE_MM = 0.01
# A slice may lie this share of a step off its place: positions are stored as rounded text.
_UNEVENNESS = 0.05
_TIME_TAGS = ("TemporalPositionIdentifier", "EchoNumbers", "TriggerTime", "AcquisitionNumber", "InstanceNumber")


class _Slice(NamedTuple):
    """One frame, and where it lies.

    Attributes:
        axes: The step to the next column and the step to the next row, in mm.
    """

    pixels: NDArray[Any]
    position: NDArray[np.float64]
    axes: NDArray[np.float64]
    thickness: float
    time: tuple[float, ...]


def is_dicom(store: Store, name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or store.read(name, 0, 132, once=True)[128:] == b"DICM"


def series_in(store: Store, folder: str, names: Sequence[str]) -> list[list[str]]:
    """The files of one folder, by series. An image with no position, such as an X-ray, stands alone, as a dose does."""
    pydicom = import_extra("pydicom", "scans")

    def key(name: str) -> str | None:
        tags = ["SeriesInstanceUID", "ImagePositionPatient", "Rows", "SOPClassUID", "GridFrameOffsetVector"]
        with parsing(path := f"{folder}/{name}", "DICOM"), store.open(path) as file:
            header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=tags, force=True)
            if "Rows" not in header and "Image Storage" not in getattr(
                header.get("SOPClassUID"), "name", "Image Storage"
            ):
                return None  # A report, or a set of contours.
            is_slice = "ImagePositionPatient" in header and "GridFrameOffsetVector" not in header
            return str(header.get("SeriesInstanceUID")) if is_slice else f"/{name}"

    series = defaultdict(list)
    with ThreadPoolExecutor(_READS_IN_FLIGHT if store.is_remote else 1) as pool:
        for name, found in zip(names, pool.map(key, names), strict=True):
            if found:
                series[found].append(name)
    return list(series.values())


def read_series(store: Store, names: Sequence[str]) -> Volume:
    slices = _slices(names[0], store.read(names[0]))
    make_room_for(names[0], 2 * len(names) * sum(each.pixels.nbytes for each in slices))
    with ThreadPoolExecutor(_READS_IN_FLIGHT if store.is_remote else 1, "outsize-dicom") as pool:
        slices += [
            each for found in pool.map(lambda name: _slices(name, store.read(name)), names[1:]) for each in found
        ]
    first, where = slices[0], f"The series of {shown(names[0])}"
    if any(s.pixels.shape != first.pixels.shape or not np.allclose(s.axes, first.axes, atol=1e-3) for s in slices):
        raise DataError(f"{where} has slices of several sizes or orientations. Take out those that are localizers.")
    normal = np.cross(*first.axes)
    normal /= np.linalg.norm(normal)
    places: list[list[_Slice]] = []
    for each in sorted(slices, key=lambda each: each.position @ normal):
        if not places or (each.position - places[-1][0].position) @ normal > _SAME_PLACE_MM:
            places.append([])
        places[-1].append(each)
    if len({len(place) for place in places}) > 1 or any(len({s.time for s in p}) < len(p) for p in places):
        raise DataError(
            f"{where} has more slices at some positions than it should. A file is missing, or is there twice."
        )
    positions = np.array([place[0].position for place in places])
    step = (positions[-1] - positions[0]) / (len(places) - 1) if len(places) > 1 else normal * first.thickness
    even = positions[0] + np.arange(len(places))[:, None] * step
    if np.abs(positions - even).max() > _UNEVENNESS * np.linalg.norm(step):
        gaps = np.diff(positions @ normal)
        raise DataError(
            f"{where} has slices from {gaps.min():.3g} to {gaps.max():.3g} mm apart. Look for a missing file, "
            "or resample the series to an even spacing."
        )
    stack = np.array([[each.pixels for each in sorted(place, key=lambda each: each.time)] for place in places])
    voxels = stack.transpose(3, 2, 0, 1, *range(4, stack.ndim))
    voxels = voxels.reshape(*voxels.shape[:3], -1)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*first.axes, step, positions[0]])
    return Volume(as_tensor(voxels[..., 0] if voxels.shape[3] == 1 else voxels), LPS_TO_RAS @ affine)


def _slices(name: str, data: bytes) -> list[_Slice]:
    pydicom = import_extra("pydicom", "scans")
    with parsing(name, "DICOM"):
        file = pydicom.dcmread(io.BytesIO(data), force=True)
        if "MOSAIC" in file.get("ImageType", ()):
            raise DataError(f"{shown(name)} is a mosaic of slices. Convert its series to NIfTI, with dcm2niix.")
        count = int(file.get("NumberOfFrames") or 1)
        check_size(name, (values := count * file.Rows * file.Columns * file.SamplesPerPixel) * file.BitsAllocated // 8)
        make_room_for(name, values * (4 + file.BitsAllocated // 8))
        try:
            frames = file.pixel_array if count > 1 else [file.pixel_array]
        except RuntimeError as error:
            if "missing dependencies" in str(error):
                raise ImportError(f"{shown(name)} is compressed, and pydicom needs a plugin for it. {error}") from None
            raise
        return [_slice(file, at, pixels) for at, pixels in enumerate(frames)]


def _slice(file: Any, frame: int, pixels: NDArray[Any]) -> _Slice:
    def find(group: str, tag: str, default: Any) -> Any:
        """An enhanced file has a value for each frame, or one for all."""
        each, shared = file.get("PerFrameFunctionalGroupsSequence"), file.get("SharedFunctionalGroupsSequence")
        groups = [*([each[frame]] if each else []), *(shared or [])]
        holders = [*(inner for outer in groups for inner in outer.get(group, [])), file]
        holders += file.get("DetectorInformationSequence", [])[:1]  # Nuclear medicine has its place there.
        return next((holder.get(tag) for holder in holders if holder.get(tag) not in (None, "")), default)

    slope = float(find("PixelValueTransformationSequence", "RescaleSlope", file.get("DoseGridScaling") or 1))
    intercept = float(find("PixelValueTransformationSequence", "RescaleIntercept", 0))
    directions = np.array(find("PlaneOrientationSequence", "ImageOrientationPatient", [-1, 0, 0, 0, -1, 0]), float)
    spacing = find("PixelMeasuresSequence", "PixelSpacing", file.get("ImagerPixelSpacing") or [1, 1])
    position = np.array(find("PlanePositionSequence", "ImagePositionPatient", [0, 0, 0]), float)
    return _Slice(
        _values(file, pixels, slope, intercept),
        position + _offset(file, frame) * np.cross(*directions.reshape(2, 3)),
        directions.reshape(2, 3) * [[float(spacing[1])], [float(spacing[0])]],
        float(find("PixelMeasuresSequence", "SliceThickness", 1)) or 1,
        (*(float(np.ravel(file.get(tag) or 0)[0]) for tag in _TIME_TAGS), frame),
    )


def _offset(file: Any, frame: int) -> float:
    """How far a frame of a dose grid or of nuclear medicine lies from the first, in mm."""
    if (offsets := file.get("GridFrameOffsetVector")) is not None:
        return float(np.ravel(offsets)[frame]) - float(np.ravel(offsets)[0])
    if (slices := file.get("SliceVector")) is not None:
        return (np.ravel(slices)[frame] - 1) * float(
            file.get("SpacingBetweenSlices") or file.get("SliceThickness") or 1
        )
    return 0.0


def _values(file: Any, pixels: NDArray[Any], slope: float, intercept: float) -> NDArray[Any]:
    """What the stored numbers stand for. Higher is brighter, unless they are measurements."""
    pydicom, kind = import_extra("pydicom", "scans"), file.get("PhotometricInterpretation")
    if kind == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(pixels, file)
    bits, is_signed = file.get("BitsStored"), pixels.dtype.kind == "i"
    if file.get("ModalityLUTSequence"):
        pixels = pydicom.pixels.apply_modality_lut(pixels, file)
        bits, is_signed = file.ModalityLUTSequence[0].LUTDescriptor[2], False
    is_scaled = (slope, intercept) != (1, 0)
    is_measured = is_scaled and file.get("Modality") in ("CT", "PT", "RTDOSE")
    if kind == "MONOCHROME1" and bits and not is_measured:
        pixels = ~pixels if is_signed else 2**bits - 1 - pixels
    return (pixels * slope + intercept).astype(np.float32) if is_scaled else pixels
