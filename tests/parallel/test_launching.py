"""Processes that outsize starts itself: their memory, their signals and their faults."""

import ast
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import fresh_process
import models
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import outsize

MIB = 2**20


def job_that(misbehaves):
    def loss(output, target):
        if os.environ["RANK"] == "1":
            misbehaves()
        return F.mse_loss(output, target)

    data = torch.randn(8, 3), torch.randn(8, 1)
    return outsize.Job(lambda: nn.Linear(3, 1), data, loss=loss, optimizer=models.sgd, batch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: {}["oops"], KeyError, r"(?s)In rank 1:\nTraceback.*in loss"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), outsize.RankError, "Rank 1 was ended by SIGKILL"),
        pytest.param(
            lambda: time.sleep(600),
            outsize.RankError,
            r"(?s)waited for 8 s.*Rank 1 did not answer.*time\.sleep\(600\)",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_fault_in_one_rank_ends_the_run_with_its_story(fault, kind, message):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(kind, match=message):
        outsize.fit(job_that(fault), steps=10, processes=2, timeout=8)
    assert set(psutil.Process().children(recursive=True)) <= before


def watched(command, folder, each_moment):
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                each_moment([parent := psutil.Process(process.pid), *parent.children(recursive=True)])
            time.sleep(0.05)
        output = process.stdout.read()
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
def test_the_processes_share_the_limit_listen_on_loopback_and_stop_for_ctrl_c(tmp_path):
    """Plain PyTorch would take 900 MiB for the activations of each."""
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import torch, outsize
        model = torch.nn.Sequential(torch.nn.Conv1d(1, 32, 1), *[torch.nn.Tanh() for _ in range(14)])
        data = [torch.randn(1, 500_000) for _ in range(2)]
        job = outsize.Job(model, data, step=lambda model, x: model(x).mean(), optimizer=torch.optim.Adam, batch_size=2)
        """)
    )
    peaks, addresses, signalled = [], set(), []

    def look(processes):
        peaks.append(sum(each.memory_full_info().pss for each in processes))
        addresses.update(c.laddr.ip for each in processes for c in each.net_connections() if c.status == "LISTEN")
        if not signalled and (log := tmp_path / "runs/job/log.jsonl").exists() and '"steps"' in log.read_text():
            signalled.append(processes[0].send_signal(signal.SIGINT))

    # Python and torch take twice as much with a build for CUDA. The room above that is the same for any build.
    imports = fresh_process.run("answer(base=start_measuring())", tmp_path)["base"]
    limit = 3 * imports + 700 * MIB
    train = [sys.executable, "-m", "outsize", "train", "job.py", "--processes=2", f"--memory={limit}", "--steps=999"]
    result = json.loads(watched([*train, "--json"], tmp_path, look).splitlines()[-1])
    assert imports + 600 * MIB < max(peaks) <= limit
    assert addresses == {"127.0.0.1"}
    assert (result["stop_reason"], [each["samples"] for each in result["ranks"]]) == (
        "interrupted",
        [result["step"]] * 2,
    )
    assert result["report"]["spilled_bytes"] > 0
    assert (tmp_path / result["weights_path"]).exists()


@pytest.mark.slow
def test_each_stage_takes_its_share_of_the_memory_and_the_users_own_model_is_trained(tmp_path):
    found = fresh_process.run(
        """
        import copy
        def step(model, x):
            with open(f"base-{os.environ.get('RANK')}", "a") as file:
                print(status("VmRSS"), file=file)
            return model(x).square().mean()
        model = nn.Sequential(*[layer for _ in range(48) for layer in (nn.Linear(64, 64), nn.Tanh())])
        twin, data = copy.deepcopy(model), [torch.randn(65_536, 64)]
        split = outsize.fit(outsize.Job(model, data, step=step, optimizer=torch.optim.Adam), steps=1, stages=2)
        base = start_measuring()
        outsize.fit(outsize.Job(twin, data, step=step, optimizer=torch.optim.Adam), steps=1)
        answer(
            alone=status("VmHWM") - base,
            stages=[each.peak_bytes - int(open(f"base-{each.rank}").readline()) for each in split.ranks],
            is_own=split.model is model,
            difference=max((a - b).abs().max().item() for a, b in zip(model.parameters(), twin.parameters())),
        )
        """,
        tmp_path,
    )
    saved_for_backward = 48 * 65_536 * 64 * 4  # One process takes that, and what the heap wastes.
    assert saved_for_backward / 2 < max(found["stages"]) < 1.3 / 2 * found["alone"]
    assert (found["is_own"], found["difference"] < 1e-6) == (True, True)


KERAS_SCRIPT = """
import keras, numpy as np
keras.utils.set_random_seed(1)
x = np.random.randn(41, 6, 3).astype("float32")
y = (x.sum((1, 2)) > 0).astype(int)
layers = keras.layers
model = keras.Sequential([layers.Conv1D(4, 3), layers.BatchNormalization(), layers.Flatten()])
model.add(layers.Dense(2, "softmax"))
model.compile(keras.optimizers.SGD(0.1, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [keras.callbacks.CSVLogger("log.csv", append=True), keras.callbacks.ModelCheckpoint("last.keras")]
history = model.fit(x, y, 8, 2, 0, callbacks, validation_split=0.18, class_weight={0: 1, 1: 3}).history
print(history)
np.savez("weights.npz", *keras.saving.load_model("last.keras").get_weights())
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_keras_own_fit_on_two_processes_is_that_on_one(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(KERAS_SCRIPT)
    command = [sys.executable, "-m", "outsize", "run", "--processes=2", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[2] for line in done.stderr.splitlines() if " cpu " in line] == ["34", "32"]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    (alone := tmp_path / "alone").mkdir()
    monkeypatch.chdir(alone)
    exec(KERAS_SCRIPT, own := {})
    for name, values in ast.literal_eval(done.stdout).items():
        assert values == pytest.approx(own["history"][name], abs=1e-5), name
    with np.load(tmp_path / "weights.npz") as several, np.load(alone / "weights.npz") as one:
        for name in one:
            np.testing.assert_allclose(several[name], one[name], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processes": 0}, "`processes` has to be a whole number"),
        ({"processes": 1000}, "256 processes at most"),
        ({"processes": 2, "stages": 2}, "`stages` or `processes`, and not both"),
        ({"processes": 2, "shard": True}, "`shard` has to be one of"),
        ({"micro_batches": 2}, "needs `stages`"),
        ({"processes": 2, "timeout": "soon"}, "`timeout` is a time"),
        ({"processes": 2, "parallel": "diloco"}, "`parallel` is outsize.branches"),
        ({"processes": 2, "memory": "lots"}, "as a memory limit"),
    ],
)
def test_wrong_options_are_refused_before_any_process_starts(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        outsize.fit(models.wide(), steps=1, **options)


def test_a_job_that_cannot_be_sent_says_what_to_do():
    with open(os.devnull, "w") as file, pytest.raises(TypeError, match=r"cannot be sent.*torchrun"):  # noqa: PTH123
        outsize.fit(job_that(file.flush), steps=1, processes=2)


def test_one_process_needs_nothing_of_torch_distributed(tmp_path):
    """Some builds of torch have none."""
    code = """
        outsize.budget()
        del torch.distributed.Store, torch.distributed.TCPStore, torch.distributed.ProcessGroupGloo
        job = outsize.Job(nn.Linear(1, 1), (torch.ones(2, 1),) * 2, loss=F.mse_loss, optimizer=torch.optim.Adam)
        answer(step=outsize.fit(job, steps=1).step)
        """
    assert fresh_process.run(code, tmp_path) == {"step": 1}
