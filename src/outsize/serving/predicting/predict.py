"""`predict`."""

import copy
import itertools
import os
import signal
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outsize.data.errors import check_count
from outsize.memory.budget import Budget, BudgetOptions, resolve
from outsize.parallel.comm.rendezvous import USUAL_TIMEOUT
from outsize.parallel.options import ParallelOptions
from outsize.parallel.rank_context import RankContext, Resources
from outsize.parallel.spatial.dealer import Dealer
from outsize.parallel.spatial.kept import gather_what_is_kept
from outsize.parallel.strategy import broadcast_from_first, weights_and_buffers
from outsize.runtime.log import logger
from outsize.runtime.signals import handling_signals
from outsize.serving import batch_trees
from outsize.serving.loaded_model import LoadedModel, module_of
from outsize.serving.loading import Model, predictor_for
from outsize.serving.predicting.destinations import checked_out, clear_the_way, is_for_each
from outsize.serving.predicting.grids import SCAN_SUFFIXES
from outsize.serving.predicting.inputs import Inputs, Place, Rebatcher
from outsize.serving.predicting.outputs import About, Collected, writer_for
from outsize.serving.predicting.processes import in_processes
from outsize.serving.predicting.sizing import Sizer
from outsize.serving.predicting.stages import predict_in_stages
from outsize.training.durations import Duration
from outsize.training.seeding import seeded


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
    spatial: int = 1,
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
            `.nii.gz`, `.nii`, `.nrrd`, `.mha`, `.tif`, `.png` or `.npy` file each, on its input's own grid.
        labels: Give the highest channel's number in place of the scores.
        batch_size: The samples that go through at once. By default it follows from the limit.
        device: Where to run, as for `fit`.
        trust_code: As for `load`.
        spatial: Deal each sample among this many processes, as for `fit`.
        stages: Split a module over this many processes. Each works on the next batch while the later ones go on.
        timeout: A process that keeps the others waiting this long counts as hung.

    Returns:
        What the model returns, for all samples and on the host, or a list if their shapes differ. With `out`, the
        number of samples.
    """
    if batch_size is not None:
        check_count("batch_size", batch_size, least=1)
    spread, path = (
        ParallelOptions(stages=stages, timeout=timeout, spatial=spatial),
        None if out is None else checked_out(out),
    )
    if stages > 1:
        if out is not None or labels:
            raise ValueError("With `stages`, the output is returned as it is. Leave out `out` and `labels`.")
        return predict_in_stages(model, inputs, BudgetOptions.of(memory), batch_size, device, spread)
    if spatial > 1:
        machine = Resources.of(BudgetOptions.of(memory), device, model, take_turns=False, timeout=spread.seconds)
        work = partial(_with_samples_dealt, model, inputs, path, labels, batch_size or 1, trust_code)
        return in_processes(work, machine, spread)
    scope, named = resolve(memory, device)
    with scope, handling_signals(_stop) if path else nullcontext():
        predictor = predictor_for(model, named, scope, trust_code=trust_code)
        return _predict(predictor, inputs, path, labels, Sizer(scope, batch_size))


def _with_samples_dealt(
    model: Model,
    inputs: Any,
    path: Path | None,
    labels: bool,
    batch_size: int,
    trust_code: bool,
    context: RankContext,
    stays: bool,
) -> Any:
    """Every process reads all inputs, and the first one writes."""
    group, scope, gpu = context
    predictor = copy.copy(predictor_for(model, gpu, scope, trust_code=trust_code))
    if gpu:
        group.use_gpu(gpu)
    broadcast_from_first(group, weights_and_buffers(module := module_of(predictor, "`spatial`")))
    predictor.dealer = Dealer(group, gpu or torch.device("cpu"), logger.debug if group.rank else logger.warning)
    is_wanted = not group.rank or (stays and not path)
    with seeded(group.announce(int(torch.randint(2**31, ())), 0)):  # Or each would shuffle or crop in its own way.
        predicted = _predict(predictor, inputs, path, labels, Sizer(scope, batch_size), is_wanted=is_wanted)
    gather_what_is_kept(predictor.dealer, None, module)
    return predicted


def _predict(
    predictor: LoadedModel, inputs: Any, path: Path | None, labels: bool, sizer: Sizer, *, is_wanted: bool = True
) -> Any:
    takes_paths = bool(predictor.preprocessing and predictor.preprocessing.takes_paths)
    source, count, job = Inputs(inputs, predictor.card, as_paths=takes_paths), 0, predictor.job
    predictor.check_prepared(are_raw=source.are_raw)
    if path and is_wanted:
        clear_the_way(path, source.records, source.count(), [source.given, job and job.data, job and job.validation])
    as_masks = labels or bool(path and path.name.lower().endswith(SCAN_SUFFIXES))
    with predictor.evaluating():
        if source.is_path or (path and is_for_each(path)):
            source.keep_origins(may_crop=not _needs_all_of_an_image(predictor, source, as_masks))
        about = About(source.records, predictor.classes, predictor.has_channels_last, labels)
        with (
            writer_for(path, about) if path and is_wanted else nullcontext(Collected()) as sink,
            closing(source.chunks()) as chunks,
        ):
            for outputs, places in _batches(predictor, Rebatcher(chunks), sizer, labels, as_masks):
                if is_wanted:
                    sink.add(count, outputs, places)
                count += len(places)
                del outputs
            if not count:
                raise ValueError("`inputs` has no sample. A generator can be used only once.")
            return sink.result() if is_wanted and isinstance(sink, Collected) else count


def _stop(number: int, frame: object) -> None:
    """So that a file that is half written is removed."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _needs_all_of_an_image(predictor: LoadedModel, source: Inputs, as_masks: bool) -> bool:
    """Whether the model gives a value for each point. Otherwise it gets the middle of what it saw random crops of."""
    if not (source.records and source.records.is_random):
        return False
    ((outputs, layout, _),) = predictor.run(batch_trees.as_batch(source.records.cropped_in_the_middle()[0]["input"]))
    return any(layout.is_grid(each) or (as_masks and each.dim() > 3) for each in batch_trees.tensors_of(outputs))


def _batches(
    predictor: LoadedModel, rebatcher: Rebatcher, sizer: Sizer, labels: bool, as_masks: bool
) -> Iterator[tuple[Any, list[Place]]]:
    ranks: list[int] = []
    while first := rebatcher.peek():
        batch = rebatcher.take(sizer.size_for(first.inputs))
        places, run = iter(batch.places), partial(predictor.run, affines=[each.affine for each in batch.places])
        parts = sizer.run(run, batch.inputs)
        while parts:
            outputs, layout, count = parts.pop(0)
            own, outputs = list(itertools.islice(places, count)), batch_trees.with_rows(outputs, count, ranks)
            ranks = [each.dim() for each in batch_trees.tensors_of(outputs[0])]
            if labels:
                outputs = [batch_trees.tensors_of(each)[0] for each in outputs]
            if len(outputs) == 1:  # Otherwise a detector has given an item for each sample.
                outputs = layout.restored(
                    outputs.pop(), [each.on_origin for each in own], labels=labels, as_masks=as_masks
                )
            if len(outputs) == 1:
                yield outputs.pop(), own
            else:
                yield from ((outputs.pop(0), [place]) for place in own)
