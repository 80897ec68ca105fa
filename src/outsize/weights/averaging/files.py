"""Averaging files: checking that they go together, choosing what is averaged, and writing the result."""

import fnmatch
import json
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from outsize.runtime.durable import whole_file
from outsize.weights import run_folder, safetensors_file
from outsize.weights.averaging import mean
from outsize.weights.averaging.inputs import Input, datasets_of, is_of_keras, open_input
from outsize.weights.errors import WeightsError
from outsize.weights.model_state import KERAS_NAMES
from outsize.weights.run_folder import IN_A_KERAS_ARCHIVE
from outsize.weights.sources import file_for

# Spectral norm's unit vectors, whose signs are arbitrary, and what a file of Keras has besides the model.
_NEVER_AVERAGED = re.compile(
    r"(^|\.)(weight_u|\d+\._[uv])$|vector_u|(^|/)spectral_normalization(_\d+)?/vars/0$"
    r"|(^|/)(optimizer|optimizer_weights|_?metrics|_compile_metrics|_loss_tracker)/"
)
_EXPECTED_TO_DIFFER = re.compile(r"num_batches_tracked$|seed_generator")
_LEAST_CORRELATION = 0.2


@dataclass(frozen=True)
class Average:
    """The result of `average`.

    Attributes:
        path: The file that was written.
        averaged: The names of the tensors that were averaged.
        copied: The names of those that are the first file's.
        correlations: Of each file's weights with the first one's.
        refreshed: How many batch norms got new statistics.
        notes: What was warned of.
    """

    path: Path
    averaged: list[str] = field(repr=False)
    copied: list[str] = field(repr=False)
    correlations: list[float]
    refreshed: int = 0
    notes: list[str] = field(default_factory=list)


def average_files(paths: Sequence[Path], out: Path, weights: Sequence[float] | None, copy: Sequence[str]) -> Average:
    shares, files = shares_of(weights, len(paths)), [_file_for(path, out) for path in paths]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".average-") as scratch:
            return _average([open_input(file, Path(scratch)) for file in files], shares, copy, out, Path(scratch))
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise WeightsError(f"{out} could not be made. {cause}. Check the path, and the room on its disk.") from None


def replace_keras_weights(path: Path, source: Path, names: Sequence[str]) -> None:
    """With those in another file of its kind. Its optimizer and its configuration stay."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".average-") as scratch:
        own, other = (open_input(each, Path(scratch)) for each in (path, source))
        _write_keras(own, {name: mean.copied(name, other) for name in names}, path, Path(scratch))


def shares_of(weights: Sequence[float] | None, count: int) -> list[float]:
    if not count:
        raise ValueError("There is nothing to average: `paths` is empty. Check its pattern.")
    values = [1.0] * count if weights is None else list(map(float, weights))
    if len(values) != count:
        raise ValueError(f"`weights` needs one number for each of the {count} paths, and has {len(values)}.")
    if not all(0 <= value < math.inf for value in values) or not 0 < (total := sum(values)) < math.inf:
        raise ValueError(f"`weights` are finite numbers, none below 0 and some above, not {values!r:.100}.")
    return [value / total for value in values]


def _file_for(path: Path, out: Path) -> Path:
    is_run_of_keras = out.suffix == ".keras" and (path / run_folder.KERAS).is_file()
    file = path / run_folder.KERAS if is_run_of_keras else file_for(path)
    if _suffix(file) != out.name[-len(_suffix(file)) :].lower() or (is_of_keras(out) and _suffix(out) != _suffix(file)):
        raise WeightsError(f"The mean of {file} is saved as {_suffix(file)}, and not as {out.name}. Change its suffix.")
    return file


def _suffix(file: Path) -> str:
    if not is_of_keras(file):
        return ".safetensors"
    return ".weights.h5" if file.name.lower().endswith(".weights.h5") else file.suffix.lower()


def _average(inputs: list[Input], shares: list[float], copy: Sequence[str], out: Path, scratch: Path) -> Average:
    first, kinship = inputs[0], mean.Correlation(len(inputs))
    wanted = [name for name in first.tensors if not _NEVER_AVERAGED.search(name)]
    for other in inputs[1:]:
        _require_alike(first, other)
    kept = _matching(copy, first) | {name for name in wanted if name.endswith("weight_v") and _has_u(name, first)}
    floats = {name for name, each in first.tensors.items() if each.dtype.is_floating_point or each.dtype.is_complex}
    means = {
        name: mean.TensorMean(name, inputs, shares, kinship) for name in wanted if name in floats and name not in kept
    }
    whole = [name for name in wanted if name not in floats | kept and not _EXPECTED_TO_DIFFER.search(name)]
    differing = [name for name in whole if mean.differs(name, inputs)]
    if matrix := next((name for name in differing if sum(side > 1 for side in first.tensors[name].shape) > 1), None):
        raise WeightsError(
            f"{matrix!r:.120} is a matrix of whole numbers that differ between the files, as quantized weights "
            "do, and those have no mean. Average the models as floats, or name it in `copy` to take the first one's."
        )
    notes = [
        f"{name!r:.120} holds whole numbers that differ between the files. It is not averaged, but the first one's."
        for name in differing[:1]
    ]
    notes += [f"{name!r:.120} is no dense tensor, and is left out." for name in first.left_out[:1]]
    pieces = {name: each.pieces() for name, each in means.items()}
    if is_of_keras(out):
        _write_keras(first, pieces, out, scratch)
    else:
        _write_safetensors(first, pieces, out)
    correlations = kinship.correlations()
    if (least := min(correlations)) < _LEAST_CORRELATION:
        notes.append(
            f"{inputs[correlations.index(least)].path} and {first.path} seem to share no starting point: their weights "
            f"correlate by {least:.2f}. The mean of such models predicts poorly. Train all from the same first weights."
        )
    return Average(out, list(means), [name for name in first.tensors if name not in means], correlations, notes=notes)


def _has_u(name: str, source: Input) -> bool:
    """Weight norm has a `weight_v` too, which is trained."""
    return f"{name[:-1]}u" in source.tensors


def _matching(patterns: Sequence[str], source: Input) -> set[str]:
    found = set[str]()
    for pattern in patterns:
        if not (names := [name for name in source.tensors if fnmatch.fnmatchcase(name, pattern)]):
            example = next(iter(source.tensors), None)
            raise WeightsError(
                f"No tensor of {source.path} matches {pattern!r:.80}. Its names are like {example!r:.80}."
            )
        found.update(names)
    return found


def _require_alike(first: Input, other: Input) -> None:
    def described(source: Input, name: str) -> str:
        if (each := source.tensors.get(name)) is None:
            return "missing"
        return f"{list(each.shape)} of {str(each.dtype).removeprefix('torch.')}"

    for name in first.tensors | other.tensors:
        if not _NEVER_AVERAGED.search(name) and described(first, name) != described(other, name):
            raise WeightsError(
                f"{name!r:.120} is {described(first, name)} in {first.path} and {described(other, name)} in "
                f"{other.path}. Only weights of one and the same architecture and type can be averaged."
            )


def _write_safetensors(first: Input, means: Mapping[str, Iterator[Tensor]], out: Path) -> None:
    names = first.own_names if first.keras_names else {name: name for name in first.tensors}
    tensors = {
        names[name]: safetensors_file.StreamedTensor(
            each.shape, each.dtype, means.get(name) or mean.copied(name, first)
        )
        for name, each in first.tensors.items()
    }
    safetensors_file.save(tensors, out, {KERAS_NAMES: json.dumps(names)} if first.keras_names else None)


def _write_keras(first: Input, means: Mapping[str, Iterator[Tensor]], out: Path, scratch: Path) -> None:
    """The first file with other numbers in it, so that no model is built and no custom layer is needed."""
    hdf5 = scratch / IN_A_KERAS_ARCHIVE
    if is_archive := out.suffix.lower() == ".keras":
        with zipfile.ZipFile(first.path) as archive:
            archive.extract(IN_A_KERAS_ARCHIVE, scratch)
    else:
        shutil.copyfile(first.path, hdf5)
    places = datasets_of(hdf5, hdf5, 0)
    with hdf5.open("r+b") as file:
        for name, pieces in means.items():
            file.seek(places[name].start)
            file.writelines(map(safetensors_file.bytes_of, pieces))
    with whole_file(out) as file:
        if not is_archive:
            with hdf5.open("rb") as source:
                return shutil.copyfileobj(source, file)
        with zipfile.ZipFile(first.path) as archive, zipfile.ZipFile(file, "w") as new:
            for name in archive.namelist():
                with (
                    hdf5.open("rb") if name == IN_A_KERAS_ARCHIVE else archive.open(name) as member,
                    new.open(name, "w", force_zip64=True) as target,
                ):
                    shutil.copyfileobj(member, target)
