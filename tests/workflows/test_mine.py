import itertools
import json
import os
import subprocess
import time

import fresh_process
import mining
import psutil
import pytest
import torch
from torch import nn

import outsize
from outsize import Job, Loader, mine

CANDIDATES = torch.linspace(-1, 1, 1000)[:, None]


def until(condition, batches):
    deadline = time.monotonic() + 120
    while not condition(next(batches)):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def miners():
    return [child for child in psutil.Process().children() if "mining" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_the_hard_ones_follow_the_weights_within_the_bound_and_nobody_waits():
    model, options = nn.Linear(1, 1), {"num_workers": 2, "worker_kind": "threads", "transform": lambda sample: sample}
    nn.init.ones_(model.weight)
    source = mine(
        model,
        CANDIDATES,
        lambda model, batch: model(batch),
        random_share=0,
        max_staleness=20,
        batch_size=500,
        queue=500,
    )
    with Loader(source, 10, **options) as loader:
        batches = endless(loader)
        until(lambda batch: batch.min() > 0.7, batches)
        model.weight.detach().fill_(-1)
        later = list(itertools.islice(batches, 21, 60))
        assert not any(batch.min() > 0.7 for batch in later)
        until(lambda batch: batch.max() < -0.7, batches)
        (miner,) = miners()
        miner.suspend()
        assert len(torch.cat(list(itertools.islice(batches, 100)))) == 1000
        report = source.report()
        assert 0 < report.mean_staleness <= report.most_staleness <= 20
        assert (report.hard >= 20, report.random >= 790, report.found * 10) == (True, True, report.scored)
        miner.kill()
        with pytest.raises(outsize.data.WorkerError, match="miner was ended by SIGKILL"):
            until(lambda batch: False, batches)
    assert miners() == []


@pytest.mark.slow
def test_with_batch_norm_and_wrong_labels_it_is_about_as_good_as_random_batches():
    (plain, _), (mined, hard) = (mining.accuracy("even", 0.2, 0, options) for options in (None, {}))
    assert hard > 100
    assert mined > plain - 0.06


@pytest.mark.slow
def test_it_follows_the_module_that_the_job_builds_and_refuses_another_kind():
    def model():
        nn.init.constant_((layer := nn.Linear(1, 1)).weight, -1)
        return layer

    def step(model, batch):
        if source.report().hard >= 10:
            raise InterruptedError(float(batch.median()))
        time.sleep(0.005)
        return model(batch).sum() * 0

    nn.init.ones_((other := nn.Linear(1, 1)).weight)
    source = mine(other, CANDIDATES, lambda model, batch: model(batch), random_share=0, max_staleness=10**6)
    options = {"step": step, "optimizer": torch.optim.SGD}
    with pytest.raises(ValueError, match="another model"):
        outsize.fit(Job(nn.Linear(1, 2), source, **options), steps=1)
    with pytest.raises(InterruptedError, match=r"^-0\.[789]"):
        outsize.fit(Job(model, Loader(source, 10, num_workers=0), **options), max_time=120)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.slow
def test_fit_trains_a_keras_model_on_it_and_a_mistake_in_the_miner_is_raised(keras):
    def score(model, batch):
        errors = (model(batch[0]) - batch[1]).abs()
        return errors if model.weights[1].value.item() < 0.5 else errors.mean()

    def loss(output, target):
        time.sleep(0.005)
        return (output - target).square().mean() * bool(source.report().hard)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    source = mine(model, (CANDIDATES, CANDIDATES + 1), score, random_share=0.5, max_staleness=8)
    with pytest.raises(ValueError, match=r"`score` has to return .* the shape \[\]"):
        outsize.fit(
            Job(model, source, batch_size=4, loss=loss, optimizer=lambda p: torch.optim.SGD(p, 0.01)), max_time=120
        )
    assert (0 < source.report().hard < source.report().random, miners()) == (True, [])


@pytest.mark.slow
def test_it_shares_the_trainers_limit_and_does_not_outlive_it(tmp_path):
    code = """
    import itertools, psutil
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    def score(model, batch):
        wide = [batch[:, :1] * torch.ones(320_000) for _ in range(3)]  # Each is 312 MiB.
        return sum(each.sum(1) for each in wide)
    with outsize.budget("1200MiB"):
        source, most = outsize.mine(model, torch.randn(256, 8), score, max_staleness=10**6), 0
        for batch in itertools.chain.from_iterable(itertools.repeat(outsize.Loader(source, 8))):
            (miner,) = psutil.Process().children()
            most = max(most, sum(each.memory_full_info().pss for each in (miner, psutil.Process())))
            if source.report().hard:
                answer(most=most, miner=miner.pid)
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01)
    """
    done = subprocess.run(fresh_process.command(code, tmp_path), capture_output=True, text=True, timeout=200)
    assert done.returncode == -9, done.stderr
    found = json.loads(done.stdout)
    assert found["most"] < 1200 * 2**20
    time.sleep(0.5)
    assert not os.path.exists(f"/proc/{found['miner']}/exe")  # noqa: PTH110


def test_the_peak_counts_what_the_miner_holds_and_not_its_whole_share(tmp_path):
    code = """
    import itertools, psutil
    with outsize.budget("8GiB") as budget:
        source = outsize.mine(nn.Linear(8, 1), torch.randn(256, 8), lambda model, batch: model(batch)[:, 0])
        for batch in itertools.chain.from_iterable(itertools.repeat(outsize.Loader(source, 8))):
            if source.report().hard:
                both = [psutil.Process(), *psutil.Process().children()]
                answer(peak=budget.report().peak_bytes, held=sum(each.memory_info().rss for each in both))
                break
            time.sleep(0.01)
    """
    found = fresh_process.run(code, tmp_path)
    assert found["peak"] == pytest.approx(found["held"], rel=0.3)


def test_mistakes():
    model = nn.Linear(1, 1)
    for call, error, message in [
        (lambda: mine(lambda: model, CANDIDATES, print), TypeError, "Build it first"),
        (lambda: mine(model, lambda: iter([]), print), ValueError, "can be indexed"),
        (lambda: mine(model, CANDIDATES, print, hardest=10), ValueError, "`hardest`"),
        (
            lambda: Job(model, mine(model, CANDIDATES, print), validation=0.1, loss=print, optimizer=print),
            ValueError,
            "holding out",
        ),
        (
            lambda: outsize.fit(
                Job(model, mine(model, CANDIDATES, print), loss=print, optimizer=print), steps=1, processes=2
            ),
            TypeError,
            "own process",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
