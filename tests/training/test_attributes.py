"""State outside any `state_dict` survives a resume. The truth is the unbroken run."""

import collections
import enum
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import outsize
from outsize import Job, fit

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
X = torch.linspace(-9, 9, 48).view(12, 4).sin()
Y = X[:, :2].cos()
Phase = enum.Enum("Phase", ["EARLY", "LATE"])


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


class Stateful(nn.Module):
    calls, last = 0, None

    def __init__(self, gain=1.0, heat=2.0, freezes=True):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.settings, self.heat, self.phase = {"gain": gain, "turns": 0}, heat, Phase.EARLY
        self.recent, self.sizes, self.meter = collections.deque(maxlen=2), collections.defaultdict(int), Meter()
        self.mean = self.same_mean = torch.zeros(4)
        self.histogram, self.freezes = np.zeros(3), freezes
        self.register_buffer("spread", torch.ones(()), persistent=False)

    def forward(self, x):
        self.calls += 1  # In validations too.
        if self.training:
            self.settings["turns"] += 1
            self.heat *= 0.9
            self.recent.append(float(x.sum()))
            self.sizes[self.calls % 3] += 1
            self.meter.total += 0.1
            self.mean.data.lerp_(x.mean(0), 0.5)
            self.histogram[self.calls % 3] += 1
            self.spread = self.spread * 1.1
        if self.settings["turns"] == 2 and self.phase is Phase.EARLY:
            self.phase = Phase.LATE
            self.norm.eval()
            self.first.bias.requires_grad_(not self.freezes)
        numbers = self.settings["turns"] + sum(self.recent) + self.sizes[1] + self.meter.total + self.histogram[2]
        hidden = self.norm(self.first(x - self.same_mean)) * self.spread * self.heat + numbers / 9 * self.phase.value
        earlier, self.last = self.last, hidden.mean(0)
        hidden = hidden if earlier is None else hidden + earlier.detach()
        return self.second(hidden) * min(1, self.calls / 20) * self.settings["gain"]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.randn(2, generator=torch.Generator().manual_seed(1)))

    def forward(self, output, target):
        self.centre.lerp_(output.detach().mean(0), 0.3)
        return F.mse_loss(output - self.centre, target)


class Fading:
    strength = 1.0

    def __call__(self, batch):
        self.strength /= 2
        return [batch[0] + self.strength, batch[1]]


def adversarial_step():
    critic, turn, losses = nn.Linear(2, 1), 0, []
    critic.weight.data, critic.bias.data = torch.ones(1, 2), torch.zeros(1)
    optimizer = torch.optim.Adam(critic.parameters(), 0.1)

    def step(model, batch):
        nonlocal turn
        output = model(batch[0])
        if model.training:
            turn += 1
            optimizer.zero_grad()
            critic(output.detach()).square().mean().backward()
            optimizer.step()
            losses.append(float(output.detach().sum()))
        return F.mse_loss(output, batch[1]) + critic(output).mean() / (turn + len(losses))

    return step


class Counting(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        return super().step() if self.count % 3 else None


def make_job(**changes):
    settings = {"model": Stateful, "data": (X, Y), "loss": F.mse_loss, "batch_size": 4}
    return Job(**settings | {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.02)} | changes)


JOBS = {
    "model": make_job,
    "validated": lambda: make_job(validation=(X, Y)),
    "loss and batch_transform": lambda: make_job(loss=Centred(), batch_transform=Fading()),
    "step": lambda: make_job(data=list(zip(X, Y, strict=True)), loss=None, step=adversarial_step()),
    "optimizer": lambda: make_job(optimizer=lambda parameters: Counting(parameters, 0.02)),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("is_made_anew", [True, False])
def test_a_run_in_parts_is_the_unbroken_run(tmp_path, name, is_made_anew):
    job = JOBS[name]()
    for steps in (1, 3, 4, 8):
        run = fit(JOBS[name]() if is_made_anew else job, steps=steps, run_dir=tmp_path)
    assert (run.losses.tolist(), len(run.notes)) == (fit(JOBS[name](), steps=8).losses.tolist(), 1)


def test_a_validation_that_fails_half_way_leaves_no_count(tmp_path):
    def stream():
        yield from zip(X[:8], Y, strict=False)
        if not (tmp_path / "mounted").exists():
            raise OSError("the mount is gone")

    with pytest.raises(OSError, match="mount"):
        fit(job := make_job(validation=stream), steps=5, run_dir=tmp_path / "run")
    (tmp_path / "mounted").touch()
    assert fit(job, steps=5, run_dir=tmp_path / "run").losses.tolist() == fit(job, steps=5).losses.tolist()


def test_variables_of_the_users_modules_and_classes_resume(tmp_path, monkeypatch):
    (tmp_path / "shared_state.py").write_text("turns = 0")
    monkeypatch.syspath_prepend(tmp_path)
    source = """
import shared_state
shared_state.turns = count = 0

class Loss:
    calls = 0

    def __call__(self, output, target, seen=[]):
        global count
        count, Loss.calls, shared_state.turns = count + 1, Loss.calls + 2, shared_state.turns + 3
        seen.append(0)
        return (output - target).square().mean() / (count + Loss.calls + shared_state.turns + len(seen))
"""

    def job():
        exec(source, names := {"__name__": "__main__"})
        return make_job(loss=names["Loss"]())

    fit(job(), steps=2, run_dir=tmp_path / "run")
    assert fit(job(), steps=4, run_dir=tmp_path / "run").losses.tolist() == fit(job(), steps=4).losses.tolist()


def test_a_module_that_has_been_trained_further_goes_back_to_the_checkpoint(tmp_path):
    job = make_job(model=Stateful(freezes=False))
    fit(job, steps=3, run_dir=tmp_path / "run")
    copied = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    truth = fit(job, steps=7, run_dir=tmp_path / "run")
    assert fit(job, steps=7, run_dir=copied).losses.tolist() == truth.losses.tolist()


def test_an_edited_setting_is_refused_or_kept(tmp_path):
    fit(make_job(), steps=2, run_dir=tmp_path)
    for edit in ({"gain": 0.5}, {"heat": 3.0}):
        with pytest.raises(OSError, match="the model differs"):
            fit(make_job(model=lambda edit=edit: Stateful(**edit)), steps=3, run_dir=tmp_path)
    for steps, gain in [(3, 0.5), (4, 0.25)]:
        job = make_job(model=lambda gain=gain: Stateful(gain))
        assert fit(job, steps=steps, run_dir=tmp_path, allow_changes=True).model.settings == {
            "gain": gain,
            "turns": steps,
        }


def test_what_cannot_be_saved_is_named_after_the_first_step(tmp_path, capsys):
    class Odd(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.turns, self.meter, self.path = itertools.count(), None, Path()

        def forward(self, x):
            print(f"step {next(self.turns) + 1}: {capsys.readouterr().err}")
            self.meter = self.meter or Meter()
            return super().forward(x)

    (note,) = fit(make_job(model=Odd), steps=2, run_dir=tmp_path).notes
    assert "cannot hold model.turns (count), model.meter (Meter), so" in note
    assert f"step 2: {note}" in capsys.readouterr().out


def test_a_run_of_version_2_goes_on(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "frozen/run-v2", tmp_path / "run")
    with pytest.raises(OSError, match="the loss"):
        fit(make_job(loss=F.l1_loss), steps=7, run_dir=folder)
    run = fit(make_job(), steps=7, run_dir=folder)
    assert run.notes[0].startswith("Going on after step 4")
    assert run.losses == pytest.approx(fit(make_job(), steps=7).losses, rel=1e-4)


def test_a_keras_layers_attributes_and_random_numbers_resume(keras, tmp_path):
    class Warming(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self._calls, self.sizes, self.own = 0, [], np.random.default_rng(0)

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            self._calls += 1
            self.sizes.append(1)
            return x * self._calls / 9 + len(self.sizes) * keras.random.normal((2,)) + self.own.random()

    job = make_job(model=lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), Warming()]))
    fit(job, steps=2, run_dir=tmp_path)
    run = fit(job, steps=5, run_dir=tmp_path)
    assert run.losses.tolist() == fit(job, steps=5).losses.tolist()
    assert not any("cannot hold" in note for note in run.notes)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"processes": 2}, {"stages": 2}], ids=str)
def test_attributes_resume_in_other_processes_and_come_back(tmp_path, options):
    class Counter(nn.Sequential):
        calls, total = 0, torch.zeros(())

        def __init__(self, *layers):
            super().__init__(*layers)
            self.register_buffer("shift", torch.zeros(4), persistent=False)

        def forward(self, x):
            self.calls, self.total = self.calls + 1, self.total + x.mean()
            output = super().forward(x + self.shift.add_(0.1))
            self.total = self.total + output.detach().mean()
            return output * self.calls / 9 + self.total

    def job():
        return make_job(
            model=lambda: Counter(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)), batch_transform=Fading()
        )

    fit(job(), steps=2, run_dir=tmp_path, **options)
    run, truth = fit(last := job(), steps=4, run_dir=tmp_path, **options), fit(job(), steps=4, **options)
    assert run.losses.tolist() == truth.losses.tolist()
    assert (run.model.calls, truth.model.calls, last.batch_transform.strength < 0.1) == (4, 4, True)
    assert fit(job(), steps=5, run_dir=tmp_path).model.calls == 5


def test_the_doctor_leaves_attributes_as_they_were():
    model, loss = Stateful(), Centred()
    outsize.doctor(make_job(model=model, loss=loss), max_time=1)
    assert (model.calls, model.settings["turns"], model.mean.tolist()) == (0, 0, [0] * 4)
    assert loss.centre.equal(Centred().centre)


def test_a_populations_rounds_keep_attributes_and_share_none(tmp_path):
    def member(settings, loss=Centred()):  # noqa: B008
        return make_job(loss=loss, validation=(X, Y))

    options = {"exchange": tmp_path, "members": 2, "interval": 3, "replace": 0}
    for steps in (3, 6):
        found = outsize.population(member, {"unused": [0]}, steps=steps, **options)
    truth = fit(member({}, Centred()), steps=6)
    assert [each.score for each in found.rounds] == list(truth.validation_losses.values()) * 2
    assert found.model.settings["turns"] == found.version.step


if __name__ == "__main__":  # A new format gets a sample of its own.
    fit(make_job(), steps=4, run_dir=Path(__file__).parents[1] / "frozen/run-v2")


def test_a_loaded_model_has_the_attributes_that_go_with_its_weights(tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x)

    rows, metrics = torch.ones(2, 1), {"worse": lambda output, target: -F.mse_loss(output, target)}
    job = outsize.Job(
        lambda: Counting(1, 1),
        (rows, rows),
        loss=F.mse_loss,
        optimizer=torch.optim.Adam,
        validation=(rows, rows),
        metrics=metrics,
    )
    run = outsize.fit(job, epochs=2, minimize="worse", run_dir=tmp_path)
    assert run.best_step < run.step
    for path, calls in ((tmp_path, run.best_step), (run.weights_path, run.step)):
        assert outsize.load(path, job=job).model.calls == calls


def test_a_registry_that_builds_its_values_is_left_alone(tmp_path):
    class Registry(dict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

        def __iter__(self):
            return super().__iter__()

    registry, rows = Registry(loss=nn.MSELoss), torch.ones(2, 1)
    job = outsize.Job(
        nn.Linear(1, 1), (rows, rows), loss=lambda *pair: registry["loss"](*pair), optimizer=torch.optim.Adam
    )
    outsize.fit(job, steps=1, run_dir=tmp_path)
    assert list(registry.values()) == [nn.MSELoss]
