"""On made-up data. `benchmarks/diagnoses.py` does the same on real data, with more models."""

import copy
import os
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from outsize import Job, doctor, fit

X = torch.randn(2048, 12, generator=torch.Generator().manual_seed(0))
Y = X[:, :4].argmax(1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(32, 32)

    def forward(self, x):
        state = None
        for _ in range(8):
            state = self.cell(x, state)
        return state


def mlp(*middle, outputs=4, end=()):
    return lambda: nn.Sequential(nn.Linear(12, 32), *copy.deepcopy(middle), nn.ReLU(), nn.Linear(32, outputs), *end)


def adam(rate):
    return lambda parameters: torch.optim.Adam(parameters, rate)


def make_job(**changes):
    settings = {"model": mlp(), "data": (X, Y), "loss": F.cross_entropy, "optimizer": adam(0.01), "batch_size": 32}
    return Job(**settings | changes)


FAULTS = [
    ("input-scale", {"data": (X * 80 + 128, Y)}),
    ("input-scale", {"data": (X * torch.tensor([1.0] * 11 + [5000]), Y)}),
    ("learning-rate", {"optimizer": adam(1e-6)}),
    ("learning-rate", {"optimizer": lambda parameters: torch.optim.SGD(parameters, 100)}),
    ("dead-units", {"model": mlp(Apply(lambda x: x - 10))}),
    ("no-gradient", {"model": mlp(Apply(torch.Tensor.detach))}),
    ("no-gradient", {"loss": lambda output, target: (output.argmax(1) != target).float().mean()}),
    ("double-softmax", {"model": mlp(end=[nn.Softmax(1)])}),
    ("label-range", {"data": (X, Y + 1)}),
    ("label-range", {"data": (X, Y.index_fill(0, torch.tensor([1500]), 9)), "shuffle": False}),
    ("shape-broadcast", {"model": mlp(outputs=1), "data": (X, X[:, 0]), "loss": lambda o, t: (o - t).square().mean()}),
    ("train-eval-gap", {"model": mlp(Apply(lambda x: F.dropout(x, 0.2)))}),
    ("train-eval-gap", {"model": mlp(Apply(lambda x: x + 3), nn.BatchNorm1d(32, momentum=1e-4))}),
    ("non-finite", {"data": (X.index_fill(0, torch.tensor([999]), torch.nan), Y), "shuffle": False}),
    ("non-finite", {"model": mlp(Apply(lambda x: x.relu().pow(0.5) + (0 * x).sqrt()))}),
    ("python-loop-rnn", {"model": mlp(CellLoop())}),
]


@pytest.mark.parametrize(("code", "changes"), FAULTS, ids=[code for code, _ in FAULTS])
def test_a_planted_fault_is_the_one_finding(code, changes):
    findings = doctor(make_job(**changes))
    assert [finding.code for finding in findings] == [code], findings
    if rate := findings[0].learning_rate:
        optimizer = type(changes["optimizer"]([nn.Parameter(X[0])]))
        assert fit(make_job(optimizer=lambda p: optimizer(p, rate)), epochs=1).losses[-10:].mean() < 0.4


@pytest.mark.parametrize("seed", range(4))
def test_a_low_rate_is_found_where_the_batches_differ_more_than_it_gains(seed):
    findings = doctor(make_job(model=lambda: nn.Linear(12, 4), data=(3 * X, Y), optimizer=adam(1e-6), seed=seed))
    assert [finding.code for finding in findings] == ["learning-rate"]


def test_slow_input_is_found():
    def stream():
        for sample in zip(X[:64], Y, strict=False):
            time.sleep(0.003)
            yield sample

    assert (
        "mostly for reading"
        in {each.code: each.message for each in doctor(make_job(data=stream), max_time=16)}["slow-input"]
    )


def test_a_healthy_job_has_no_findings_and_is_left_as_it_was():
    model = mlp(nn.BatchNorm1d(32), nn.Dropout(0.1))().eval()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 100)
    assert doctor(make_job(model=model, optimizer=lambda _: (optimizer, scheduler))) == []
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state), scheduler.last_epoch) == (0.01, 0, 0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.training, model[0].weight.grad, torch.get_rng_state().equal(random_state)) == (False, None, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_a_compiled_keras_model_is_examined_and_left_as_it_was():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    def codes(activation=None, labels=Y, rate=0.01):
        model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(4, activation=activation)])
        model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        before = model.weights[0].value.clone()
        findings = doctor(Job(model, (X, labels), batch_size=32))
        assert (model.weights[0].value.equal(before), int(model.optimizer.iterations)) == (True, 0)
        return [finding.code for finding in findings]

    found = [codes(), codes("softmax"), codes(labels=Y + 1), codes(rate=1e-6)]
    assert found == [[], ["double-softmax"], ["label-range"], ["learning-rate"]]


@pytest.mark.parametrize(
    ("changes", "epochs", "codes", "advice"),
    [
        ({"data": (X[:32], Y[:32].flip(0))}, 40, ["overfitting"], "smaller model"),
        (
            {"model": lambda: nn.Sequential(nn.Linear(12, 1), nn.Linear(1, 4))},
            4,
            ["underfitting"],
            "Try a larger model",
        ),
        ({}, 4, [], "suits the data"),
    ],
)
def test_a_run_tells_overfitting_from_underfitting(tmp_path, changes, epochs, codes, advice):
    fit(
        make_job(**{"data": (X[:1600], Y[:1600]), "validation": (X[1600:], Y[1600:])} | changes),
        epochs=epochs,
        run_dir=tmp_path,
    )
    findings = doctor(tmp_path)
    assert ([finding.code for finding in findings], advice in " ".join(str(findings).split())) == (codes, True), (
        findings
    )
