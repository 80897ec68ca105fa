"""A run folder refuses every job but its own. The truth is the unbroken run, and plain PyTorch."""

import copy
import functools
import itertools
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from typer.testing import CliRunner

import outsize
from outsize import Job, fit
from outsize.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
X = torch.linspace(-40, 40, 1200).view(200, 6).sin()
Y = (X[:, 0] * 7).long() % 3
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor[0]
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient, None


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU, rate=0.2, between=lambda x, hidden: hidden + x.mean(1, True)):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), activation(), nn.Dropout(rate))
        self.between, self.last = between, nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.between(x, self.first(x)))


def net(**changes):
    return {"model": functools.partial(Net, **changes)}


def smoothed(output, target, smoothing=0.1, weights=CLASS_WEIGHTS, ignored=-100):
    return F.cross_entropy(output, target, weights, ignore_index=ignored, label_smoothing=smoothing)


def decaying(rate=0.1, decay=0.9):
    return lambda parameters: (sgd := torch.optim.SGD(parameters, rate, 0.9), LambdaLR(sgd, lambda step: decay**step))


def make_job(**changes):
    settings = {"model": Net, "data": (X, Y), "loss": smoothed, "optimizer": decaying(), "batch_size": 8}
    metrics = {"top": lambda output, target: output.max(1).values} if changes.get("validation", True) else None
    return Job(**settings | {"validation": (X[:9], Y[:9]), "metrics": metrics} | changes)


def edited(tensor, row, value):
    (tensor := tensor.clone())[row] = value
    return tensor


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def other_first_weights():
    (model := Net()).last.weight.data.zero_()
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit(make_job(), steps=3, run_dir=(folder := tmp_path_factory.mktemp("saved")))
    return folder


CHANGES = {
    "one value": ({"data": (edited(X, (131, 2), 0.5), Y)}, "the data differs in the samples' 'input'"),
    "one label": ({"data": (X, edited(Y, 77, (Y[77] + 1) % 3))}, "the data differs in the samples' 'target'"),
    "one label in a list": ({"data": list(zip(X, edited(Y, 9, (Y[9] + 1) % 3), strict=True))}, "'target'"),
    "the order": ({"data": (X.flip(0), Y.flip(0))}, "the data differs"),
    "validation": ({"validation": (X[1:10], Y[:9])}, "the validation data differs"),
    "no validation": ({"validation": None}, "the validation data was 9 samples"),
    "transform": ({"transform": lambda sample: (sample[0] + torch.rand(6) / 50, sample[1])}, "`transform`.*'input'"),
    "batch_transform": ({"batch_transform": lambda batch: [batch[0].flip(1), batch[1]]}, "batch_transform.*flip"),
    "loss": ({"loss": F.multi_margin_loss}, "the loss .*multi_margin_loss in place of cross_entropy"),
    "constant": ({"loss": functools.partial(smoothed, smoothing=0.1001)}, "label_smoothing.* was 0.1 and is 0.1001"),
    "class weights": ({"loss": functools.partial(smoothed, weights=CLASS_WEIGHTS.flip(0))}, "the loss differs"),
    "ignored class": ({"loss": functools.partial(smoothed, ignored=255)}, "ignore_index"),
    "small term": (
        {"loss": lambda output, target: smoothed(output, target) + output.square().mean() / 1e3},
        "the loss",
    ),
    "activation": (net(activation=nn.ReLU6), "the model differs: model.first.2 was ReLU and is ReLU6"),
    "dropout": (net(rate=0.21), "model.first.3.p was 0.2 and is 0.21"),
    "forward": (net(between=lambda x, hidden: hidden * x.mean(1, True)), "the model .*mul in place of add"),
    "wiring": (net(between=lambda x, hidden: hidden + hidden.mean(1, True)), "the model differs in what it gives"),
    "detach": (net(between=lambda x, hidden: hidden.detach() + x.mean(1, True)), "its gradients"),
    "first weights": ({"model": other_first_weights}, "the model starts from other weights"),
    "schedule": ({"optimizer": decaying(decay=0.8)}, "the scheduler's function"),
    "metric": ({"metrics": {"top": lambda output, target: output.min(1).values}}, "the metric 'top' differs"),
    "clip_norm": ({"clip_norm": 1}, "clip_norm was None and is 1.0"),
    "precision": ({"precision": "bfloat16"}, "precision was None and is bfloat16"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_by_name(saved, name):
    before, (changes, message) = contents(saved), CHANGES[name]
    with pytest.raises(OSError, match=f"(?s)another job.*{message}.*allow_changes") as refusal:
        fit(make_job(**changes), steps=3, run_dir=saved)
    assert (len(str(refusal.value).splitlines()), contents(saved)) == (3 + (name == "transform"), before)


def renamed(scores, labels):
    return nn.CrossEntropyLoss(CLASS_WEIGHTS.clone(), label_smoothing=0.1)(scores, labels)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return {"input": X[index].numpy(), "target": int(Y[index])}


SAME = {
    "renamed": {"loss": renamed},
    "rewritten": net(between=lambda x, hidden: x.sum(1)[:, None] / 6 + hidden, activation=lambda: nn.ReLU(True)),
    "as a step": {"loss": None, "metrics": None, "step": lambda model, batch: smoothed(model(batch[0]), batch[1])},
    "rounded": {"data": (X * (1 + 2e-7), Y)},
    "a dataset": {"data": Rows()},
    "idle transform": {"transform": lambda sample: sample},
    "other first weights": {"model": Net()},
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_behaviour_resumes(saved, tmp_path, name):
    run = fit(make_job(**copy.deepcopy(SAME[name])), steps=5, run_dir=shutil.copytree(saved, tmp_path / "run"))
    assert run.losses == pytest.approx(fit(make_job(), steps=5).losses, rel=1e-4)


def test_a_custom_backward_pass_is_compared(tmp_path):
    def reversing(factor):
        return make_job(**net(between=lambda x, hidden: Reversal.apply(hidden, [factor])))

    fit(reversing(1.0), steps=1, run_dir=tmp_path)
    fit(reversing(1.0), steps=1, run_dir=tmp_path)
    with pytest.raises(OSError, match="its gradients"):
        fit(reversing(0.5), steps=1, run_dir=tmp_path)


def test_a_warm_up_that_starts_at_zero_hides_no_change(tmp_path):
    def muted(function):
        return make_job(**net(between=lambda x, hidden: function(hidden) * 0.0))

    fit(muted(torch.sin), steps=1, run_dir=tmp_path)
    with pytest.raises(OSError, match="it calls cos in place of sin"):
        fit(muted(torch.cos), steps=1, run_dir=tmp_path)


def test_a_large_array_is_not_written_to_by_the_probe(tmp_path):
    def loss(output, target):
        counts[0] += output.requires_grad
        return smoothed(output, target)

    counts = np.zeros(2**22)
    fit(make_job(loss=loss), steps=2, run_dir=tmp_path)
    assert counts[0] == 2


def test_a_folder_of_images_may_move_but_not_change(tmp_path):
    def on(folder):
        layers = lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 3))  # noqa: E731
        return make_job(model=layers, data=outsize.data.open(folder, size=2, random_crop=True), validation=0.25)

    for number, colour in enumerate(["red", "green", "blue"] * 4):
        (tmp_path / "here" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(tmp_path / "here" / colour / f"{number}.png")
    fit(on(tmp_path / "here"), steps=1, run_dir=tmp_path / "run")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert fit(on(moved), steps=2, run_dir=tmp_path / "run").step == 2
    Image.new("RGB", (4, 4), "pink").save(moved / "red" / "3.png")
    with pytest.raises(OSError, match="the data differs in the samples' 'input'"):
        fit(on(moved), steps=2, run_dir=tmp_path / "run")


def test_a_stream_is_compared_and_loses_no_sample(tmp_path):
    def once():
        samples = zip(X, Y, strict=True)
        return make_job(data=lambda: samples, shuffle=False)

    assert fit(once(), steps=3, run_dir=tmp_path / "once").losses.tolist() == fit(once(), steps=3).losses.tolist()
    fit(make_job(data=lambda: zip(X, Y, strict=True)), steps=1, run_dir=tmp_path / "run")
    with pytest.raises(OSError, match="the data differs"):
        fit(make_job(data=lambda: zip(X, Y.roll(1), strict=True)), steps=1, run_dir=tmp_path / "run")


def test_chance_that_no_seed_fixes_is_no_change(tmp_path):
    def noisy(sample):
        return sample[0] + random.SystemRandom().random(), sample[1]

    unseeded = {"transform": noisy, **net(between=lambda x, hidden: hidden + random.SystemRandom().random())}
    fit(make_job(**unseeded), steps=1, run_dir=tmp_path)
    assert fit(make_job(**unseeded), steps=2, run_dir=tmp_path).step == 2
    with pytest.raises(OSError, match="label_smoothing"):
        fit(make_job(**unseeded, loss=functools.partial(smoothed, smoothing=0.2)), steps=2, run_dir=tmp_path)


class Restless(nn.Module):
    """It changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(0.3), nn.Linear(8, 3))
        self.layers[3] = nn.utils.parametrizations.spectral_norm(self.layers[3])
        self.sums, self.total, self.own, self.seen = np.zeros(1), torch.zeros(6), torch.Generator(), []

    def forward(self, x):
        self.sums += 1
        self.total.data.add_(x.mean(0))
        self.seen.append(len(x))
        return self.layers(x + self.total + self.sums[0] + sum(self.seen) * torch.rand(6, generator=self.own))


@pytest.mark.parametrize("has_iterator", [False, True])
def test_the_probe_changes_no_bit(tmp_path, has_iterator):
    def restless():
        epochs, turns = 0, itertools.count(1) if has_iterator else None

        def stream():
            nonlocal epochs
            epochs += 1
            return zip(X[:16] * epochs, Y, strict=False)

        def loss(output, target):
            return smoothed(output, target) * (next(turns) if turns else np.random.rand())

        return make_job(model=Restless, data=stream, loss=loss, batch_transform=lambda b: [F.dropout(b[0]), b[1]])

    probed, truth = fit(restless(), steps=4, run_dir=tmp_path), fit(restless(), steps=4)
    assert (probed.losses.tolist(), probed.validations) == (truth.losses.tolist(), truth.validations)
    torch.testing.assert_close(probed.model.state_dict(), truth.model.state_dict(), rtol=0, atol=0)


def test_the_probe_of_a_large_scan_runs_on_a_corner(tmp_path, capsys):
    def loss(output, target):
        print(list(output.shape))
        return F.mse_loss(output, target)

    scans = torch.ones(1, 1, 70, 80, 90)
    fit(make_job(model=nn.Conv3d(1, 1, 1), data=(scans, scans), loss=loss, validation=None), steps=1, run_dir=tmp_path)
    assert capsys.readouterr().out.splitlines() == ["[1, 1, 64, 64, 64]", "[1, 1, 70, 80, 90]"]


def test_with_allow_changes_the_new_job_holds_from_the_checkpoint_on(tmp_path):
    def plain(rate, data, loss, size):
        sgd = lambda parameters: torch.optim.SGD(parameters, rate, 0.9)  # noqa: E731
        return make_job(model=model, data=data, loss=loss, optimizer=sgd, batch_size=size, shuffle=False)

    truth = copy.deepcopy(model := nn.Linear(6, 3))
    fit(plain(0.1, (X, Y), F.cross_entropy, 8), steps=2, run_dir=tmp_path)
    changed = plain(0.01, (-X, Y), smoothed, 5)
    run = fit(changed, steps=4, run_dir=tmp_path, allow_changes=True)
    optimizer = torch.optim.SGD(truth.parameters(), 0.1, 0.9)
    for rate, rows, sign in [
        (0.1, slice(8), 1),
        (0.1, slice(8, 16), 1),
        (0.01, slice(5), -1),
        (0.01, slice(5, 10), -1),
    ]:
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = rate
        (F.cross_entropy if sign > 0 else smoothed)(truth(sign * X[rows]), Y[rows]).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), truth.state_dict())
    assert (run.best_step, (tmp_path / "until-step-2-best.safetensors").exists()) == (4, True)
    assert fit(changed, steps=5, run_dir=tmp_path).step == 5
    with pytest.raises(OSError, match="is gone"):
        fit(make_job(), steps=5, run_dir=tmp_path, allow_changes=True)


def test_the_command_has_the_flag(tmp_path):
    def train(loss, *flags):
        job = f"outsize.Job(nn.Linear(1, 1), [(torch.ones(1),) * 2], loss=nn.{loss}(), optimizer=torch.optim.Adam)"
        (file := tmp_path / f"{loss}.py").write_text(f"import outsize, torch\nfrom torch import nn\njob = {job}")
        return CliRunner().invoke(app, ["train", str(file), "--steps=1", f"--run-dir={tmp_path / 'run'}", *flags])

    assert train("MSELoss").exit_code == 0
    assert "--allow-changes" in train("L1Loss").output
    assert train("L1Loss", "--allow-changes").exit_code == 0


def test_a_keras_job_is_compared(keras, tmp_path):
    def job(activation="relu", loss="sparse_categorical_crossentropy", penalty=0.01, decay=10):
        hidden = keras.layers.Dense(8, activation, kernel_regularizer=keras.regularizers.L2(penalty))
        layers = [
            hidden,
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(3, "softmax"),
        ]
        model = keras.Sequential([keras.Input((6,)), *layers])
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, decay)), loss)
        return Job(model, (X, Y), batch_size=8)

    fit(job(), steps=1, run_dir=tmp_path)
    assert fit(job(), steps=2, run_dir=tmp_path).step == 2
    focal = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
    changes = {"activation": "tanh", "loss": focal, "penalty": 0.02, "decay": 20}
    for (name, value), message in zip(
        changes.items(), ["'relu' and is 'tanh'", "loss", "0.02", "decay_steps"], strict=True
    ):
        with pytest.raises(OSError, match=message):
            fit(job(**{name: value}), steps=2, run_dir=tmp_path)


def test_a_keras_dataset_may_shuffle_itself(keras, tmp_path):
    class Batches(keras.utils.PyDataset):
        def __init__(self, rows):
            super().__init__()
            self.rows, self.order = rows, np.random.default_rng().permutation(len(rows))

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.rows[chosen := self.order[8 * index :][:8]], Y[chosen]

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    for steps in (3, 4):
        assert fit(make_job(data=Batches(X), batch_size=1), steps=steps, run_dir=tmp_path).step == steps
    with pytest.raises(OSError, match="the data differs"):
        fit(make_job(data=Batches(X / 2), batch_size=1), steps=4, run_dir=tmp_path)
