"""`predict`."""

import os
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import Any

import torch
from torch import Tensor

from outsize.data.errors import check_count
from outsize.memory.budget import Budget, as_budget, checked_device
from outsize.parallel.spread import USUAL_TIMEOUT, Spread
from outsize.serving import trees
from outsize.serving.loading import Model, predictor_for
from outsize.serving.predicting.inputs import Inputs, Rebatcher
from outsize.serving.predicting.outputs import About, Collected, checked_out, writer_for
from outsize.serving.predicting.sizing import Sizer
from outsize.serving.predicting.stages import predict_in_stages
from outsize.serving.predictor import Predictor
from outsize.training.durations import Duration


def predict(
    model: Model,
    inputs: Any,
    *,
    memory: int | str | Budget = "auto",
    out: str | os.PathLike[str] | None = None,
    labels: bool = False,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    trust_code: bool = False,
    stages: int = 1,
    timeout: Duration = USUAL_TIMEOUT,
) -> Any:
    """The model's outputs in order, in evaluation mode and inside a memory limit. No sample is cut into windows.

    ```python
    scores = outsize.predict(model, images)
    outsize.predict("runs/unet", "scans/", out="masks/{name}.nii.gz", labels=True, memory="2GiB", trust_code=True)
    ```

    Args:
        model: A torch module, a Keras model, any function on tensors, a predictor, or a path that `load` takes.
        inputs: A tensor or an array with a row for each sample, a tuple or a dict of those, a path that `data.open`
            takes, any source or generator of samples, or a loader. Targets are ignored.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself.
        out: Write the outputs as they come: to one `.npy`, `.csv` or `.parquet` file, or with `{name}` in it to a
            `.nii.gz`, `.nii`, `.png` or `.npy` file each.
        labels: Give the highest channel's number in place of the scores.
        batch_size: The samples that go through at once. By default it follows from the limit.
        device: Where to run, as for `fit`.
        trust_code: As for `load`.
        stages: Split a module over this many processes. Each works on the next batch while the later ones go on.
        timeout: A process that keeps the others waiting this long counts as hung.

    Returns:
        What the model returns, for all samples and on the host, or a list if their shapes differ. With `out`, the
        number of samples.
    """
    if batch_size is not None:
        check_count("batch_size", batch_size, least=1)
    if (spread := Spread(stages=stages, timeout=timeout)).count > 1:
        if out is not None or labels:
            raise ValueError("With `stages`, the output is returned as it is. Leave out `out` and `labels`.")
        return predict_in_stages(model, inputs, memory, batch_size, device, spread)
    path, named = None if out is None else checked_out(out), None if device is None else checked_device(device)
    with as_budget(memory, named) as scope:
        predictor = predictor_for(model, named, scope, trust_code=trust_code)
        predictor.warn_if_unprepared()
        source, count = Inputs(inputs, predictor.card.opening), 0
        about = About(source.records, predictor.classes, predictor.has_channels_last, labels)
        with (
            writer_for(path, about) if path else nullcontext(Collected()) as sink,
            predictor.evaluating(),
            closing(source.chunks()) as chunks,
        ):
            first = (rebatcher := Rebatcher(chunks)).peek()
            is_of_tokens = bool(first and trees.tensors_of(first.inputs)[0].dtype in (torch.int64, torch.int32))
            axis, first = -1 if predictor.has_channels_last or is_of_tokens else 1, None
            for outputs, affines in _batches(predictor, rebatcher, Sizer(scope, batch_size)):
                sink.add(count, _labels(outputs, axis) if labels else outputs, affines)
                count += len(affines)
                del outputs
            if not count:
                raise ValueError("`inputs` has no sample. A generator can be used only once.")
            return sink.result() if isinstance(sink, Collected) else count


def _batches(predictor: Predictor, rebatcher: Rebatcher, sizer: Sizer) -> Iterator[tuple[Any, list[Any]]]:
    ranks: list[int] = []
    while first := rebatcher.peek():
        batch = rebatcher.take(sizer.size_for(first.inputs))
        outputs = [trees.with_rows(sizer.run(predictor.forward, batch.inputs), len(batch), ranks)]
        ranks = [each.dim() for each in trees.tensors_of(outputs[0][0])]
        if len(outputs[0]) == 1:
            yield outputs.pop().pop(), batch.affines
        else:
            yield from ((each, [affine]) for each, affine in zip(outputs.pop(), batch.affines, strict=True))


def _labels(outputs: Any, axis: int) -> Tensor:
    scores = trees.tensors_of(outputs)[0]
    if scores.dim() < 2 or scores.shape[axis] < 2:
        raise ValueError(
            "`labels` needs a channel for each class. For a single one, apply your threshold to the scores."
        )
    is_grid = scores.dim() > 2 and scores.shape[axis] <= 256
    return scores.argmax(axis).to(torch.uint8 if is_grid else torch.int64)
