import contextlib
import dataclasses
import itertools
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from outsize import Exchange, Job, fit, population
from outsize.workflows.population.space import Space

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
X = torch.linspace(-1, 1, 48).view(24, 2).sin()
Y = X @ torch.tensor([[2.0], [-1.0]])
SPACE = {"lr": (1e-3, 0.3), "momentum": (0.0, 0.9)}


def make_job(settings, **more):
    def optimizer(parameters):
        made = torch.optim.SGD(parameters, settings["lr"], settings["momentum"])
        return made, torch.optim.lr_scheduler.StepLR(made, 3, 0.9)

    options = {"batch_size": 24, "shuffle": False, "loss": F.mse_loss, "optimizer": optimizer} | more
    return Job(lambda: nn.Linear(2, 1), (X, Y), validation=(X, Y), **options)


def replayed(lineage):
    """In plain PyTorch."""
    torch.manual_seed(0)
    model, step = nn.Linear(2, 1), 0
    optimizer = torch.optim.SGD(model.parameters())
    for each in lineage:
        while step < each.step:
            optimizer.param_groups[0] |= {
                "lr": each.settings["lr"] * 0.9 ** (step // 3),
                "momentum": each.settings["momentum"],
            }
            optimizer.zero_grad()
            F.mse_loss(model(X), Y).backward()
            optimizer.step()
            step += 1
    return model


def test_every_round_is_what_plain_pytorch_gives_for_its_lineage(tmp_path):
    found = population(make_job, SPACE, exchange=tmp_path, members=4, steps=18, interval=4)
    rounds = {(each.member, each.number): each for each in found.rounds}

    def lineage(last):
        return [*(lineage(rounds[last.parent]) if last.parent else []), last]

    heirs = [each for each in found.rounds if each.parent and each.parent[0] != each.member]
    assert (len(rounds), len(heirs) >= 3, found.is_complete) == (20, True, True)
    for each in heirs:
        assert each.settings != rounds[each.parent].settings
        assert rounds[each.parent].score < rounds[each.member, each.number - 1].score
    for each in found.rounds:
        assert each.score == pytest.approx(F.mse_loss(replayed(lineage(each))(X), Y).item(), rel=1e-3)
    assert found.score == min(each.score for each in found.rounds)
    torch.testing.assert_close(found.model.weight, replayed(found.lineage).weight)
    found.plot(tmp_path / "population.svg")
    assert "momentum" in (tmp_path / "population.svg").read_text()


def test_rounds_change_no_bit_of_a_member_that_keeps_its_settings(tmp_path):
    def shuffling(settings):
        return make_job(settings, batch_size=5, shuffle=True, transform=lambda s: (s[0] + torch.rand(2) / 99, s[1]))

    population(shuffling, SPACE, exchange=tmp_path, members=1, steps=5, interval=3)
    found = population(shuffling, SPACE, exchange=tmp_path, members=1, steps=12, interval=4)
    truth = fit(shuffling(found.settings), steps=12, validate_every=1).validation_losses
    assert {each.step: each.score for each in found.rounds} == {step: truth[step] for step in (3, 5, 9, 12)}


def test_the_optimizer_the_batch_size_and_divergence_may_all_vary(tmp_path):
    def varied(settings):
        kind, rate = getattr(torch.optim, settings["kind"]), 0.01 if any(tmp_path.glob("versions/*.json")) else 1e30
        return make_job({}, batch_size=settings["size"], optimizer=lambda parameters: kind(parameters, rate))

    space = {"kind": ["SGD", "Adam", "RMSprop"], "size": (2, 9)}
    found = population(varied, space, exchange=tmp_path, members=4, steps=15, interval=3, replace=0.5)
    assert found.rounds[0].score is None
    assert all(each.score is not None for each in found.rounds if each.number > 1)
    found.plot(tmp_path / "population.png")


def test_a_keras_heir_trains_at_its_new_rate(keras, tmp_path):
    def keras_job(settings):
        def build():
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(settings["lr"], momentum=0.5), "mse")
            return model

        return Job(build, (X, Y), batch_size=24, validation=(X, Y))

    found = population(keras_job, {"lr": (0.01, 0.2)}, exchange=tmp_path, members=2, steps=4, interval=2, replace=0.5)
    (heir,) = [each for each in found.rounds if each.parent and each.parent[0] != each.member]
    truth = keras_job(next(each for each in found.rounds if (each.member, each.number) == heir.parent).settings).model()
    truth.fit(X, Y, 24, 2, verbose=0)
    truth.optimizer.learning_rate = heir.settings["lr"]
    truth.fit(X, Y, 24, 2, verbose=0)
    assert heir.score == pytest.approx(truth.evaluate(X, Y, verbose=0), rel=1e-5)


@pytest.mark.slow
def test_a_worker_is_killed_in_a_round_and_the_other_does_its_work(tmp_path):
    def job_that_kills(settings, data=(X, Y), mark=tmp_path / "killed", exchange=tmp_path):
        def loss(output, target):
            if os.environ.get("RANK") and any(exchange.glob("versions/*2-*.json")) and not mark.exists():
                with contextlib.suppress(FileExistsError):
                    mark.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            return F.mse_loss(output, target)

        return Job(
            lambda: nn.Linear(2, 1), data, validation=0.5, loss=loss, optimizer=lambda p: torch.optim.SGD(p, **settings)
        )

    found = population(job_that_kills, SPACE, exchange=tmp_path, members=3, steps=6, interval=2, processes=2)
    assert ((tmp_path / "killed").exists(), found.is_complete) == (True, True)
    assert {each.member for each in found.rounds if each.step == 6} == {0, 1, 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make_job": lambda settings: make_job(settings, loss=F.l1_loss)}, "the loss differs"),
        ({"make_job": lambda settings: make_job(settings, transform=lambda s: (-s[0], s[1]))}, "the data differs"),
        ({"space": SPACE | {"lr": (0.1, 0.3)}}, "the space of lr"),
    ],
)
def test_another_search_is_not_taken_for_the_old_one(tmp_path, changes, message):
    options = {"make_job": make_job, "space": SPACE, "exchange": tmp_path, "members": 1, "interval": 1}
    population(**options, steps=1)
    with pytest.raises(ValueError, match=f"(?s)another population.*{message}"):
        population(**options | changes, steps=1)
    population(**options | changes, steps=2, allow_changes=True)
    assert len(population(**options | changes, steps=2).rounds) == 2


def test_members_are_not_compared_by_a_loss_that_a_setting_changes(tmp_path):
    def varied(settings):
        return make_job(settings, loss=nn.HuberLoss(delta=settings["delta"]), metrics={"error": F.l1_loss})

    options = {"space": SPACE | {"delta": (0.01, 0.1)}, "exchange": tmp_path, "members": 1, "steps": 1, "interval": 1}
    with pytest.raises(ValueError, match="'delta' changes the loss itself"):
        population(varied, **options)
    assert population(varied, **options, minimize="error").is_complete


def test_an_heir_keeps_its_own_setting_in_a_buffer(tmp_path):
    def buffered(settings):
        def model():
            (layer := nn.Linear(2, 1)).register_buffer("heat", torch.tensor(settings["momentum"]))
            return layer

        return dataclasses.replace(make_job(settings), model=model)

    found = population(buffered, SPACE, exchange=tmp_path, members=2, steps=2, interval=1, replace=0.5)
    assert any(each.parent and each.parent[0] != each.member for each in found.rounds)
    for version in (exchange := Exchange(tmp_path)).versions():
        exchange.load(version, model := buffered(found.settings).model())
        assert float(model.heat) == pytest.approx(version.settings["momentum"])


def test_a_damaged_best_model_gives_way_to_the_next(tmp_path):
    best = population(make_job, SPACE, exchange=tmp_path, members=2, steps=2, interval=2)
    (tmp_path / "files" / best.version.token / "model.safetensors").write_text("cut")
    with pytest.warns(UserWarning, match="next best"):
        assert population(make_job, SPACE, exchange=tmp_path, members=2, steps=2, interval=2).score > best.score


def test_ctrl_c_gives_what_there_is(tmp_path):
    def loss(output, target):
        if len(list(tmp_path.glob("versions/*.json"))) == 3 and output.requires_grad:
            signal.raise_signal(signal.SIGINT)
        return F.mse_loss(output, target)

    found = population(lambda settings: make_job(settings, loss=loss), SPACE, exchange=tmp_path, steps=8, interval=2)
    assert (len(found.rounds), found.is_complete) == (3, False)


def test_ctrl_c_in_the_last_step_of_a_short_round_gives_what_there_is(tmp_path):
    def loss(output, target):
        if any(tmp_path.glob("versions/*.json")) and output.requires_grad:
            signal.raise_signal(signal.SIGINT)
        return F.mse_loss(output, target)

    options = {"exchange": tmp_path, "members": 1, "steps": 3, "interval": 2}
    found = population(lambda settings: make_job(settings, loss=loss), SPACE, **options)
    assert (len(found.rounds), found.is_complete) == (1, False)


@given(st.integers(-5, 50), st.integers(1, 1000), st.sampled_from([int, float]), st.integers())
def test_settings_stay_in_their_ranges_and_move(low, width, kind, seed):
    space, generator = Space({"a": (kind(low), kind(low + width)), "b": [None, "x"]}), random.Random(seed)
    walk = list(
        itertools.accumulate(range(30), lambda last, _: space.nudged(last, generator), initial=space.drawn(generator))
    )
    assert all(
        type(each["a"]) is kind and low <= each["a"] <= low + width and each["b"] in (None, "x") for each in walk
    )
    assert len({each["a"] for each in walk}) > 1


def test_mistakes(tmp_path):
    def search(make=make_job, space=SPACE, **options):
        population(make, space, **{"exchange": tmp_path, "members": 1, "steps": 1, "interval": 1} | options)

    shared = nn.Linear(2, 1)
    search()
    for options, error, message in [
        ({"space": {"lr": (1, 0)}}, ValueError, "'lr' in `space`"),
        ({"space": SPACE | {"new": [1]}}, ValueError, "another population"),
        ({"maximize": "loss"}, ValueError, "another population"),
        (
            {"make": lambda _: Job(shared, (X, Y), loss=F.mse_loss, optimizer=torch.optim.SGD)},
            ValueError,
            "`validation`",
        ),
        (
            {"make": lambda _: Job(shared, (X, Y), validation=0.5, loss=F.mse_loss, optimizer=torch.optim.SGD)},
            ValueError,
            "same module",
        ),
        (
            {"make": lambda s: make_job(s, loss=lambda o, t: o.sum() * np.nan), "exchange": tmp_path / "b"},
            FloatingPointError,
            "diverged",
        ),
    ]:
        with pytest.raises(error, match=message):
            search(**options)


def test_a_population_of_version_1_goes_on(tmp_path):
    exchange = shutil.copytree(Path(__file__).parents[1] / "frozen/exchange-v1", tmp_path / "copy")
    found = population(make_job, SPACE, exchange=exchange, members=2, steps=8, interval=4, replace=0.5)
    assert [each.step for each in found.lineage] == [4, 8]
    torch.testing.assert_close(found.model.weight, replayed(found.lineage).weight)
