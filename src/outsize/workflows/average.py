"""`average`: the mean of saved weights."""

import dataclasses
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from outsize.data.errors import check_count
from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget, checked_device, resolve
from outsize.runtime.frameworks import framework_of
from outsize.training import norm_statistics
from outsize.training.job import Job
from outsize.training.model_setup import prepared_model
from outsize.training.seeding import seeded
from outsize.weights.averaging.files import Average, average_files, replace_keras_weights
from outsize.weights.averaging.inputs import is_of_keras
from outsize.weights.loading import load_weights
from outsize.weights.model_state import Weights

_Path = str | os.PathLike[str]


def average(
    paths: Iterable[_Path],
    out: _Path,
    *,
    weights: Sequence[float] | None = None,
    copy: str | Sequence[str] = (),
    refresh: Job | None = None,
    refresh_batches: int = 200,
    memory: int | str | Budget = "auto",
    device: str | torch.device | None = None,
) -> Average:
    """Save the mean of any number of models, without holding one of them in memory.

    ```python
    outsize.average(["runs/a", "runs/b", "c.pt"], "mean.safetensors", weights=[2, 1, 1])
    ```

    Sums are in double precision. Whole numbers and spectral norm's vectors are the first file's. It warns if the
    models seem to share no starting point.

    Args:
        paths: Whatever `load_weights` takes.
        out: A `.safetensors` file, or for files of Keras one of their kind. It is written whole or not at all.
        weights: How much each counts, such as its number of samples. By default all count alike.
        copy: Patterns for more tensors to take from the first file, such as `"*.codebook"`.
        refresh: A job of this model, on whose data the statistics of batch norms are then measured anew.
        refresh_batches: On this many batches at most.
        memory: The limit for that.
        device: Where to do that.

    Returns:
        An `Average`, which tells what was written.

    Raises:
        WeightsError: A file is missing or damaged, or a tensor does not match or is not finite.
    """
    if isinstance(paths, str | os.PathLike):
        raise TypeError("`paths` is a list of paths. For a pattern, write sorted(glob.glob(pattern)).")
    if not isinstance(refresh, Job | None):
        raise TypeError(f"`refresh` is an outsize.Job with the model and its data, not {refresh!r:.60}.")
    check_count("refresh_batches", refresh_batches, least=1)
    named = None if device is None else checked_device(device)
    files, patterns = [Path(path).expanduser() for path in paths], [copy] if isinstance(copy, str) else copy
    out = Path(out).expanduser()
    if refresh:
        scope, named = resolve(memory, device)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".average-") as draft:
            result = average_files(files, Path(draft, out.name), weights, patterns)
            with scope, seeded(refresh.seed):
                count = _refresh(result, refresh, refresh_batches, scope, named)
            result = dataclasses.replace(result, path=result.path.replace(out), refreshed=count)
        if not count:
            result.notes.append("The model has no batch norm to refresh.")
    else:
        result = average_files(files, out, weights, patterns)
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def _refresh(mean: Average, job: Job, most_batches: int, scope: Budget, device: torch.device | None) -> int:
    model, gpu = prepared_model(job, scope, device)
    load_weights(model, path := mean.path)
    if norms := norm_statistics.batch_norms(model):
        with loader_with(settings := job.loading[0], device=gpu or settings.device) as batches:
            norm_statistics.refresh(job, model, itertools.islice(batches, most_batches))
        if is_of_keras(path):
            framework_of(model).save(model, refreshed := path.with_name(f"refreshed-{path.name}"))
            replace_keras_weights(path, refreshed, mean.averaged)
        else:
            Weights.of(model, 0).save(path)
    return len(norms)
