import os
import random
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import outsize

X, Y = torch.linspace(-1, 1, 40).view(10, 4), torch.arange(10) % 3


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def make_job(**changes):
    settings = {
        "model": make_model,
        "data": list(zip(X, Y, strict=True)),
        "loss": F.cross_entropy,
        "optimizer": lambda parameters: torch.optim.AdamW(parameters, 0.05),
        "batch_size": 4,
    }
    return outsize.Job(**settings | changes)


def with_scheduler(parameters):
    optimizer = torch.optim.AdamW(parameters, 0.05)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def test_fit_equals_a_loop_written_by_hand_and_saves_that_model(tmp_path):
    run = outsize.fit(make_job(shuffle=False, seed=7, optimizer=with_scheduler), epochs=2, run_dir=tmp_path)

    torch.manual_seed(7)
    model, losses = make_model(), []
    optimizer, scheduler = with_scheduler(model.parameters())
    for x, y in [*zip(X.split(4), Y.split(4), strict=True)] * 2:
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())

    assert (run.losses.tolist(), run.step, run.stop_reason) == (losses, 6, "epochs")
    torch.testing.assert_close(safetensors.torch.load_file(run.weights_path), dict(model.state_dict()), rtol=0, atol=0)


def test_the_seed_fixes_the_run_and_the_callers_random_numbers_go_on():
    class Noisy:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return X[index] + random.random() + np.random.rand() + torch.rand(1), Y[index]

    before = torch.get_rng_state(), random.getstate()
    first, again, other = (outsize.fit(make_job(data=Noisy(), seed=seed), steps=5).losses for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_every_form_of_sample_and_of_loss_gives_the_same_run():
    def weighted(output, target, weight):
        return (F.cross_entropy(output, target, reduction="none") * weight).mean(), len(target)

    dicts = [{"input": x, "target": y, "weight": 1.0} for x, y in zip(X, Y, strict=True)]
    jobs = [
        make_job(data=dicts, loss=weighted),
        make_job(data=[tuple(each.values()) for each in dicts], loss=weighted),
        make_job(data=range(10), collate_fn=list, loss=None, step=lambda model, i: F.cross_entropy(model(X[i]), Y[i])),
    ]
    for job in jobs:
        np.testing.assert_allclose(outsize.fit(job, steps=2).losses, outsize.fit(make_job(), steps=2).losses, rtol=1e-5)


@pytest.mark.parametrize(("rules", "expected"), [((4, 5), (4, "steps")), ((40, 1), (3, "epochs"))])
def test_the_first_rule_to_be_met_ends_the_run(rules, expected):
    run = outsize.fit(make_job(), steps=rules[0], epochs=rules[1], memory=outsize.budget("+1GiB", exact=True))
    assert (run.step, run.stop_reason) == expected


def test_ctrl_c_ends_the_step_and_saves(tmp_path):
    def loss(output, target):
        os.kill(os.getpid(), signal.SIGINT)
        return F.cross_entropy(output, target)

    run = outsize.fit(make_job(loss=loss), steps=100, run_dir=tmp_path)
    assert (run.step, run.stop_reason) == (1, "interrupted")
    whole_step = outsize.fit(make_job(), steps=1).model.state_dict()
    torch.testing.assert_close(safetensors.torch.load_file(run.weights_path), dict(whole_step), rtol=0, atol=0)


def test_an_earlier_model_is_never_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(saved := safetensors.torch.save(make_model().state_dict()))
    with pytest.raises(OSError, match="earlier run's model"):
        outsize.fit(make_job(), steps=2, run_dir=tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"steps": None}, "Say when to stop"),
        ({}, {"steps": 0}, "`steps` has to be a whole number"),
        ({}, {"device": "cuda"}, 'device="cpu"'),
        ({}, {"run_dir": "/proc/run"}, "Cannot write in the run folder"),
        ({"data": []}, {}, "no samples"),
        ({"data": iter([1])}, {}, "length and indexing"),
        ({"data": list(X)}, {}, r"has to be \(input, target\)"),
        ({"data": [(X[0], 0), (X[0, :2], 1)]}, {}, "cannot be stacked"),
        ({"batch_size": 2.5}, {}, "`batch_size` has to be a whole number"),
        ({"loss": None}, {}, "either `loss"),
        ({"loss": lambda output, target: output}, {}, r"shape \[4, 3\].*mean"),
        ({"model": lambda: None}, {}, "returned None"),
        ({"optimizer": torch.optim.SGD(make_model().parameters())}, {}, "lambda parameters"),
    ],
)
def test_a_wrong_call_names_the_cause(changes, options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        outsize.fit(make_job(**changes), **{"steps": 1} | options)
