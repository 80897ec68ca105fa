import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fresh_process
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim import lr_scheduler

from outsize import Job, fit

ROOT = Path(__file__).parents[2]
X, Y = torch.linspace(-1, 1, 56).view(14, 4).sin(), torch.arange(14) % 3


class Noisy(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.LazyLinear(3))
        self.own = np.random.default_rng(0)

    def forward(self, x):
        return self.layers(x + 0.1 * (random.random() + np.random.rand() + self.own.random()))


def scheduled(make_optimizer, make_scheduler):
    return lambda parameters: (optimizer := make_optimizer(parameters), make_scheduler(optimizer))


OPTIMIZERS = [
    scheduled(optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20)),
    scheduled(lambda p: optim.SGD(p, 0.1, momentum=0.9), lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 5])),
    scheduled(optim.NAdam, lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step))),
    scheduled(optim.RMSprop, lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.5)),
    lambda parameters: optim.LBFGS(parameters, 0.01, max_iter=2),
]


def make_job(**changes):
    settings = {"loss": F.cross_entropy, "optimizer": OPTIMIZERS[0], "batch_size": 4, "validation": 0.15}
    return Job(**{"model": Noisy, "data": (X, Y), "transform": jitter} | settings | changes)


def jitter(sample):
    return sample[0] + torch.rand(4) / 10, sample[1]


def assert_same(run, truth):
    assert (run.losses.tolist(), run.validations[run.step]) == (truth.losses.tolist(), truth.metrics)
    torch.testing.assert_close(run.model.state_dict(), truth.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("stops", [[1, 3, 4], [6, 6, 7]])
def test_a_run_in_parts_is_the_unbroken_run(tmp_path, optimizer, stops):
    job = make_job(optimizer=optimizer, model=Noisy if optimizer != OPTIMIZERS[-1] else lambda: nn.Linear(4, 3))
    for steps in stops:
        assert fit(job, steps=steps, run_dir=tmp_path).step == steps
    assert_same(run := fit(job, epochs=3, run_dir=tmp_path, memory="+1GiB"), fit(job, epochs=3))
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert sum(line["loss"] * line["steps"] for line in lines if "steps" in line) == pytest.approx(run.losses.sum())
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


def test_a_stream_resumes(tmp_path):
    job = make_job(data=lambda: zip(X[:12], Y, strict=False), validation=(X, Y))
    fit(job, steps=4, run_dir=tmp_path)
    assert_same(fit(job, epochs=3, run_dir=tmp_path), fit(job, epochs=3))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("at_call", [2, 4])  # The fourth is in a validation.
def test_a_signal_saves_and_stops(tmp_path, number, at_call):
    calls = []

    def loss(output, target):
        calls.append(len(calls) + 1 == at_call and os.kill(os.getpid(), number))
        return F.cross_entropy(output, target)

    options = {"optimizer": OPTIMIZERS[3], "data": (X[:12], Y[:12]), "validation": (X, Y)}
    run = fit(make_job(loss=loss, **options), epochs=3, run_dir=tmp_path)
    assert (run.stop_reason, run.step, run.validations) == ("interrupted", min(at_call, 3), {})
    resumed, truth = (fit(make_job(**options), epochs=3, run_dir=folder) for folder in (tmp_path, None))
    assert_same(resumed, truth)
    assert resumed.validations == truth.validations


def test_a_bad_sample_loses_no_step(tmp_path):
    def stream():
        yield from zip(X[:8], Y, strict=False)
        raise OSError("the mount is gone")

    with pytest.raises(OSError, match="mount"):
        fit(make_job(data=stream, validation=None, shuffle=False), steps=9, run_dir=tmp_path)
    assert [each.name for each in tmp_path.glob("checkpoints/*")] == ["step-000000002"]


def test_a_failed_validation_loses_no_step_when_a_publication_is_due(tmp_path):
    def stream():
        yield X[0], Y[0]
        raise OSError("the mount is gone")

    options = {"run_dir": tmp_path / "run", "publish_to": tmp_path / "shared", "publish_every": 2}
    with pytest.raises(OSError, match="mount"):
        fit(make_job(validation=stream), steps=9, validate_every=2, **options)
    assert [each.name for each in tmp_path.glob("run/checkpoints/*")] == ["step-000000002"]


@pytest.mark.slow
def test_kills_at_random_moments_change_no_bit(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/survival.py", "--kills", "3", "--steps", "12"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "identical" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit(make_job(), steps=5, run_dir=(folder := tmp_path_factory.mktemp("saved")), save_every=2)
    return folder, fit(make_job(), steps=7)


@given(
    name=st.sampled_from(["model.safetensors", "state.safetensors", "state.json"]),
    harm=st.sampled_from(["flip", "flip", "cut", "remove"]),
    generator=st.randoms(use_true_random=False),
)
def test_damage_loses_only_the_newest_checkpoint(saved, tmp_path_factory, name, harm, generator):
    folder = shutil.copytree(saved[0], tmp_path_factory.mktemp("damaged") / "run")
    data = bytearray((path := folder / "checkpoints/step-000000005" / name).read_bytes())
    data[at := generator.randrange(len(data))] ^= 1 << generator.randrange(5)
    path.unlink() if harm == "remove" else path.write_bytes(data[:at] if harm == "cut" else data)
    run = fit(make_job(), steps=7, run_dir=folder)
    assert_same(run, saved[1])
    assert name in run.notes[0]
    assert run.notes[1].startswith("Going on after step 4")
    assert (folder / "checkpoints/damaged-1-step-000000005").is_dir()


def test_a_full_disk_loses_only_the_newest_checkpoint(saved, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = shutil.copytree(saved[0], tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        run = fit(make_job(), steps=7, run_dir=folder, save_every=1)
    assert_same(run, saved[1])
    assert (run.weights_path, "step 7 could not be saved: No space" in run.notes[-1]) == (None, True)
    assert [each.name for each in folder.glob("checkpoints/*")] == ["step-000000005"]
    assert_same(fit(make_job(), steps=7, run_dir=folder), saved[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda: Noisy(9)}, r"'layers.0.weight' was \[8, 4\] and is \[9, 4\]"),
        ({"model": lambda: nn.Linear(4, 3)}, "'layers.0.weight' is gone"),
        ({"optimizer": optim.SGD}, "the optimizer was AdamW and is SGD"),
        ({"optimizer": scheduled(optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.5, 20))}, "max_lr was 0.1"),
        ({"optimizer": scheduled(optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 30))}, "total_steps was 20"),
        ({"data": (X[1:], Y[1:])}, "samples was 12 and is 11"),
        ({"batch_size": 3}, "batch_size was 4 and is 3"),
        ({"seed": 1}, "seed was 0 and is 1"),
    ],
)
def test_another_job_is_refused_with_what_differs(saved, changes, message):
    before = {path: path.read_bytes() for path in saved[0].rglob("*.*") if path.name != ".lock"}
    with pytest.raises(OSError, match=f"(?s)another job.*{message}"):
        fit(make_job(**changes), steps=9, run_dir=saved[0])
    assert {path: path.read_bytes() for path in before} == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    def loss(output, target):
        with pytest.raises(OSError, match="Another run is using"):
            fit(make_job(), steps=1, run_dir=tmp_path)
        return F.cross_entropy(output, target)

    assert fit(make_job(loss=loss), steps=1, run_dir=tmp_path).step == 1


def test_a_run_of_version_1_goes_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/frozen/run-v1", tmp_path / "run")
    run, truth = fit(make_job(), steps=7, run_dir=folder), fit(make_job(), steps=7)
    assert run.notes[0].startswith("Going on after step 4")
    assert run.losses == pytest.approx(truth.losses, rel=1e-4)


@pytest.mark.slow
def test_a_model_larger_than_the_limit_is_saved_and_resumed_inside_it(tmp_path):
    code = """
        job = outsize.Job(
            lambda: nn.Sequential(nn.Linear(4000, 6000), nn.Linear(6000, 2000)),
            [(torch.ones(4000), torch.ones(2000))],
            loss=F.mse_loss,
            optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-4, momentum=0.9),
        )
        base = start_measuring()
        run = outsize.fit(job, memory=base + {room} * MIB, steps={steps}, run_dir="run")
        answer(peak=(status("VmHWM") - base) / MIB, losses=run.losses.tolist(), notes=run.notes)
    """
    assert fresh_process.run(code.format(room=100, steps=1), tmp_path)["peak"] <= 100
    found = fresh_process.run(code.format(room=80, steps=2), tmp_path)
    assert (found["peak"] <= 80, found["notes"][0][:21]) == (True, "Going on after step 1")
    assert found["losses"][1] < found["losses"][0]
    assert safetensors.torch.load_file(tmp_path / "run/model.safetensors")["0.weight"].isfinite().all()
