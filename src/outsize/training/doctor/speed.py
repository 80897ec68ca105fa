"""What makes a job slow without making it wrong."""

import itertools
import time
from collections import Counter
from typing import Any

import torch
from torch import nn

from outsize.data.loading.loader import loader_with
from outsize.data.loading.report import LoaderReport
from outsize.runtime.frameworks import framework_of
from outsize.training.doctor.experiment import Experiment
from outsize.training.doctor.findings import Finding
from outsize.training.doctor.watching import watching
from outsize.training.layers import floats_in
from outsize.training.learner import Learner

_CELL_CALLS, _LINEAR_CALLS = 8, 16
_WAITING_SHARE, _LEAST_WAIT_SECONDS = 0.5, 0.005
_FIXES = {
    "transforming": "Do what is not random once, with `data.pack`, and the rest in a `batch_transform`.",
    "collating": "Make the `collate_fn` cheaper, or move its work into a `transform`, which all workers share.",
    "batch_transform": "Make it cheaper, or crop before it.",
}
_FIX_FOR_READING = "Pack the data with `outsize pack`, give `data.open` a `cache`, or give a Loader `echo=2`."


def check_loops(experiment: Experiment) -> list[Finding]:
    calls: Counter[nn.Module] = Counter()

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        if _is_recurrent(layer) or (type(layer).__name__ in ("Linear", "Dense") and floats_in(output)[0].dim() <= 2):
            calls[layer] += 1

    def count_products(name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Keras's LSTM and GRU loop without calling their cells."""
        layer = experiment.layers.innermost
        if (
            name in ("matmul", "mm", "addmm")
            and (own := framework_of(layer)).is_recurrent(layer)
            and not own.is_plain_torch
        ):
            calls[layer] += 1

    with torch.no_grad(), watching(experiment, count_products, count):
        experiment.fresh().evaluate(next(experiment.some(1)))
    for layer, times in sorted(calls.items(), key=lambda item: not _is_recurrent(item[0])):
        if times >= (_CELL_CALLS if _is_recurrent(layer) else _LINEAR_CALLS):
            message = (
                f"{experiment.layers.name(layer)} takes about {times} steps in one forward pass, in a loop in Python."
            )
            fix = (
                "If it steps through sequences, give them whole to nn.LSTM, nn.GRU or nn.RNN. `outsize.ragged` "
                "does that for any lengths, and for Keras's recurrent layers, which loop in Python on a CPU."
            )
            return [Finding("python-loop-rnn", message, fix)]
    return []


def _is_recurrent(layer: nn.Module) -> bool:
    is_named_so = type(layer).__name__.endswith(("Cell", "Bidirectional"))
    return framework_of(layer).is_recurrent(layer) or is_named_so


def check_input_speed(experiment: Experiment, seconds: float) -> list[Finding]:
    """With the job's own loader, once that has had time to choose its workers."""
    settings = experiment.job.loading[0]
    samples = settings.samples
    if not (samples.records or samples.is_foreign or samples.stream or settings.transform or settings.collate_fn):
        return []
    learner = experiment.fresh()
    with loader_with(settings, device=experiment.gpu or settings.device) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(2):
            before = loader.report()
            _run_for(seconds / 2, learner, batches)
            if not (findings := _judge(before, loader.report())):
                return []
    return findings


def _run_for(seconds: float, learner: Learner, batches: Any) -> None:
    deadline = time.monotonic() + seconds
    for count, batch in enumerate(batches):
        learner.differentiate(batch)
        if count and time.monotonic() > deadline:
            break


def _judge(before: LoaderReport, after: LoaderReport) -> list[Finding]:
    waited = {stage: seconds - before.waited.get(stage, 0) for stage, seconds in after.waited.items()}
    share = sum(waited.values()) / (after.seconds - before.seconds)
    each = sum(waited.values()) / (after.batches - before.batches)
    if share < _WAITING_SHARE or each < _LEAST_WAIT_SECONDS:
        return []
    stage = max(waited, key=waited.__getitem__)
    message = f"The training waits for data {share:.0%} of the time, {each * 1000:.0f} ms a batch, mostly for {stage}."
    message += "".join(f" {note[0].upper()}{note[1:]}." for note in after.notes)
    return [Finding("slow-input", message, _FIXES.get(stage, _FIX_FOR_READING))]
