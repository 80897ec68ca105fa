"""Keras's own files, written and read by Keras, with room made for the arrays that it copies."""

import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from outsize.keras_adapter.models import is_keras
from outsize.memory import room
from outsize.runtime import private
from outsize.runtime.durable import whole_file
from outsize.weights.errors import WeightsError
from outsize.weights.run_folder import IN_A_KERAS_ARCHIVE


def save(model: Any, path: Path) -> None:
    """Through a folder, since Keras would build the archive in memory."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".keras-") as folder:
        with _room_for_copies(model), warnings.catch_warnings(action="ignore"):
            if path.suffix != ".keras":
                (model.save_weights if path.name.endswith(".weights.h5") else model.save)(Path(folder, path.name))
                Path(folder, path.name).replace(path)
                return
            model.save(parts := Path(folder, "model"), zipped=False)
        with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
            for each in sorted(parts.rglob("*")):
                archive.write(each, each.relative_to(parts))


def load(model: Any, file: Path, *, strict: bool) -> dict[str, str]:
    """Gives what was skipped."""
    if not is_keras(model, "Model"):
        raise WeightsError(f"{file} is a file of Keras, and the model is not a Keras model.")
    weights = [(weight.path, weight.value) for weight in model.weights]
    versions = [private.version(tensor) for _, tensor in weights]
    before = [tensor.detach().clone() for _, tensor in weights]  # Keras may stop half way.
    try:
        with _room_for_copies(model), warnings.catch_warnings(action="ignore"):
            if (spare := _arrays_in(file) - len(weights)) > 0 and strict:  # Keras would pass them over.
                raise ValueError(f"it has {spare} more weights than the model.")
            model.load_weights(str(file), skip_mismatch=not strict)
    except (ValueError, OSError, KeyError, zipfile.BadZipFile) as error:
        for (_, tensor), copy in zip(weights, before, strict=True):
            tensor.detach().copy_(copy)
        advice = "\nWith strict=False, what fits is loaded." * (strict and isinstance(error, ValueError))
        raise WeightsError(f"Keras cannot load {file} into this model: {error!s:.500}{advice}") from error
    untouched = [name for (name, tensor), old in zip(weights, versions, strict=True) if private.version(tensor) == old]
    skipped = dict.fromkeys(untouched, "is not in the file, or its layer has other shapes there")
    return skipped | ({f"{spare} weights of the file": "are not in the model"} if spare > 0 else {})


def load_model(file: Path) -> Any:
    import keras

    try:
        with warnings.catch_warnings(action="ignore"):
            return keras.saving.load_model(file, compile=False, safe_mode=True)
    except Exception as error:  # Such as a layer of the user's own.
        raise WeightsError(f"Keras cannot build {file} by itself ({error!s:.150}).") from None


def _arrays_in(file: Path) -> int:
    """Those of layers, in the layout of Keras 3. For the older one, Keras counts the layers itself."""
    if file.suffix == ".json":
        return 0
    import h5py

    names: list[str] = []
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(file)) if file.suffix == ".keras" else None
        source = stack.enter_context(archive.open(IN_A_KERAS_ARCHIVE)) if archive else file
        stack.enter_context(h5py.File(source, "r")).visit(names.append)
    return sum(bool(re.fullmatch(r"layers/(?!.*(optimizer|metrics)/).*/vars/\d+", name)) for name in names)


@contextmanager
def _room_for_copies(model: Any) -> Iterator[None]:
    nbytes = 3 * max((weight.value.nbytes for weight in model.weights), default=0)
    room.require_room(nbytes, "Keras's copy of the largest weight", "")

    class MakingRoom(TorchFunctionMode):
        """Makes room before each of Keras's calls to torch."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            room.make_room(nbytes)
            return func(*args, **kwargs or {})

    with MakingRoom():
        yield
