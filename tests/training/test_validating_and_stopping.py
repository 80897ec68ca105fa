import json
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchmetrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from outsize import Job, Loader, fit, load_weights

X = torch.randn(41, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()
TRAIN, HELD_OUT = (X[:30], Y[:30]), (X[30:], Y[30:])


def make_model():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def make_job(**changes):
    settings = {"loss": F.cross_entropy, "optimizer": lambda p: torch.optim.Adam(p, 0.05), "batch_size": 10}
    return Job(**{"model": make_model, "data": TRAIN, "validation": HELD_OUT} | settings | changes)


def test_each_sample_counts_once_in_every_kind_of_metric():
    metrics = {
        "accuracy": lambda output, target: output.argmax(1) == target,
        "recall": lambda output, target: output.argmax(1)[target == 1] == 1,
        "each": lambda output, target: {"mean": (output[target == 0].mean(), (target == 0).sum())},
        "auc": torchmetrics.AUROC("multiclass", num_classes=2),
    }
    run = fit(make_job(validation=Loader(HELD_OUT, 4, drop_last=True, echo=2), metrics=metrics), steps=5)
    output, target = run.model.eval()(HELD_OUT[0]).detach(), HELD_OUT[1]
    right, scores = (output.argmax(1) == target).float(), output.softmax(1)[:, 1]
    pairs = (scores[target == 1, None] > scores[target == 0]).float()
    truth = {"loss": F.cross_entropy(output, target), "accuracy": right.mean(), "recall": right[target == 1].mean()}
    truth["each.mean"] = output[target == 0].mean()
    assert run.metrics == pytest.approx({name: float(each) for name, each in (truth | {"auc": pairs.mean()}).items()})
    assert list(run.validations) == [3, 5]


def test_validation_leaves_the_training_as_it_is():
    def noisy(output, target):
        return F.cross_entropy(output + torch.rand(2), target)

    alone = fit(make_job(loss=noisy, validation=None), steps=7)
    assert fit(make_job(loss=noisy), steps=7, validate_every=2).losses.tolist() == alone.losses.tolist()


def test_a_dict_of_losses_is_summed_and_logged(tmp_path):
    def step(model, batch):
        output = model(batch[0])
        losses = {"fit": F.cross_entropy(output, batch[1]), "<size>": output.square().mean()}
        return losses | {"output": output, "target": batch[1]}

    job = make_job(loss=None, step=step, metrics=[torchmetrics.Accuracy("multiclass", num_classes=2)])
    run = fit(job, epochs=2, run_dir=tmp_path, tensorboard=True)
    assert list(run.metrics) == ["loss", "fit", "<size>", "MulticlassAccuracy"]
    assert run.metrics["loss"] == pytest.approx(run.metrics["fit"] + run.metrics["<size>"])
    start, first, *_, validation, stop = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert (start["outsize.log"], validation["metrics"], stop["reason"]) == (1, run.metrics, "epochs")
    assert sum(first["parts"].values()) == pytest.approx(run.losses[0])
    assert {"<size>", "memory, MiB"} <= set(ElementTree.parse(tmp_path / "progress.svg").getroot().itertext())
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("validation/loss")] == pytest.approx([*run.validation_losses.values()])


@pytest.mark.parametrize("options", [{}, {"maximize": "margin"}])
def test_patience_ends_the_run_and_the_best_weights_are_kept(tmp_path, capsys, options):
    job = make_job(metrics={"margin": lambda output, target: -F.multi_margin_loss(output, target)})
    run = fit(job, patience=3, run_dir=tmp_path, **options)
    scores = {step: -each["margin"] if options else each["loss"] for step, each in run.validations.items()}
    assert (run.stop_reason, run.best_step, run.step) == ("patience", min(scores, key=scores.get), run.best_step + 9)
    assert "ends by patience in" in capsys.readouterr().err
    load_weights(best := make_model(), run.best_path)
    torch.testing.assert_close(best.state_dict(), fit(job, steps=run.best_step).model.state_dict(), rtol=0, atol=0)
    again = fit(job, patience=3, run_dir=tmp_path, **options)
    assert (again.step, again.stop_reason, again.best_path) == (run.step, "patience", run.best_path)


def test_a_stop_changes_neither_patience_nor_a_plateau_nor_a_loss_that_learns(tmp_path):
    def job():
        def optimizer(parameters):
            adam = torch.optim.Adam([*parameters, temperature], 0.05)
            return adam, torch.optim.lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=1)

        temperature, metrics = nn.Parameter(torch.ones(())), {"gain": lambda o, t: -F.cross_entropy(o * temperature, t)}
        return make_job(loss=lambda o, t: F.cross_entropy(o * temperature, t), optimizer=optimizer, metrics=metrics)

    truth = fit(job(), patience=3, steps=90)
    for steps in range(1, truth.step + 5):
        run = fit(job(), patience=3, steps=min(steps, 90), run_dir=tmp_path, maximize="gain")
    assert run.losses.tolist() == truth.losses.tolist()


def test_time_counts_over_all_calls(tmp_path):
    job = make_job(loss=lambda output, target: time.sleep(0.02) or F.cross_entropy(output, target))
    first, again, longer = (fit(job, max_time=each, run_dir=tmp_path) for each in ("0.2s", 0.2, "0.5 seconds"))
    assert (first.stop_reason, again.step) == ("time", first.step)
    assert 1 <= first.step <= 10
    assert first.step <= longer.step <= 25


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_clipping_and_mixed_precision_are_those_of_a_loop_written_by_hand(precision):
    sgd = lambda parameters: torch.optim.SGD(parameters, 0.5)  # noqa: E731
    run = fit(make_job(optimizer=sgd, shuffle=False, clip_norm=0.1, precision=precision), steps=3)
    torch.manual_seed(0)
    model, scaler = make_model(), torch.GradScaler("cpu", enabled=precision == "float16")
    optimizer = sgd(model.parameters())
    for x, y in zip(TRAIN[0].split(10), TRAIN[1].split(10), strict=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", getattr(torch, precision or "bfloat16"), enabled=bool(precision)):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=0, atol=0)


class Fuse(nn.Module):
    """It blows in its fifth step."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, x):
        self.calls += self.training
        return self.fault(x) if self.calls >= 5 and self.training else x


def bad_gradient(x):
    return x + (x * 0).sqrt()


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        (lambda x: (x - 99).log(), {}, "The loss of step 5 is nan: it first appears in the output of '1' (Fuse)"),
        (bad_gradient, {}, "The loss of step 6 is nan: an update has spoiled the weights, from '0.bias' back"),
        (bad_gradient, {"clip_norm": 1}, "the gradient is not finite, from '0.bias' back"),
    ],
)
def test_a_loss_that_is_not_finite_stops_the_run_and_is_traced(tmp_path, fault, changes, message):
    job = make_job(model=lambda: nn.Sequential(nn.Linear(4, 8), Fuse(fault), nn.Linear(8, 2)), **changes)
    run = fit(job, steps=50, run_dir=tmp_path, save_every=2)
    assert (run.stop_reason, message in run.notes[0]) == ("non-finite", True), run.notes
    good = fit(job, steps=4).model.state_dict()
    torch.testing.assert_close(safetensors.torch.load_file(run.weights_path), dict(good), rtol=0, atol=0)


def test_spoiled_weights_are_never_saved(tmp_path):
    job = make_job(model=lambda: nn.Sequential(nn.Linear(4, 2), Fuse(bad_gradient)), validation=None)
    run = fit(job, steps=5, run_dir=tmp_path, save_every=1)
    assert (run.stop_reason, np.isfinite(run.losses).all()) == ("non-finite", True)
    assert max(each.name for each in tmp_path.glob("checkpoints/*")) == "step-000000004"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"steps": None}, "`steps`, `epochs`, `max_time`.*`patience`"),
        ({}, {"max_time": "90"}, "with its unit"),
        ({}, {"max_time": "1 month"}, "with its unit"),
        ({}, {"save_every": 5}, "needs a `run_dir`"),
        ({}, {"maximize": "accuracy"}, "has no 'accuracy'.*one of: loss"),
        ({"validation": None}, {"patience": 2}, "needs `validation`"),
        ({"validation": None, "metrics": [F.cross_entropy]}, {}, "taken on the `validation`"),
        ({"metrics": ["accuracy"]}, {}, "has to be a function"),
        ({"metrics": [F.nll_loss], "loss": None, "step": lambda m, b: m(b[0]).sum()}, {}, '"output" and "target"'),
        ({"loss": lambda output, target: {"each": output[:, 0]}}, {}, "The loss 'each' is a tensor of shape"),
        ({"precision": "half"}, {}, "'bfloat16', 'float16'"),
        ({"optimizer": None}, {}, "Give the job an `optimizer`"),
    ],
)
def test_a_wrong_call_names_the_cause(changes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(make_job(**changes), **{"steps": 1} | options)


def test_a_watched_metric_that_is_nan_is_named():
    job = make_job(metrics={"recall": lambda output, target: output.argmax(1)[target == 2] == 2})
    run = fit(job, patience=2, maximize="recall")
    assert (run.stop_reason, run.best_step) == ("patience", None)
    assert sum("'recall' is NaN" in note for note in run.notes) == 1
