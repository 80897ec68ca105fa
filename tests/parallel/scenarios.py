"""What each of three processes runs. They start once, since that takes longer than all of this."""

import atexit
import dataclasses
import functools
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import composed
import models
import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import batch_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import outsize
from outsize import Job, Loader
from outsize.keras_adapter.distributed_steps import SharedSteps
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.rendezvous import joined
from outsize.parallel.strategy import weights_and_buffers

FOLDER = Path()
WEIGHTED = WeightedRandomSampler(range(1, 17), 21)
WAYS = {
    "processes": {},
    "optimizer": {"shard": "optimizer"},
    "weights": {"shard": "weights"},
    "spatial": {"spatial": 3},
    "stages": {"stages": 3},
    "micro-batches": {"stages": 3, "micro_batches": 2},
    "towers": {"parallel": outsize.branches("towers")},
    "sides": {"parallel": outsize.branches("side*")},
}


def summary(run):
    weights = [each.detach().double().numpy() for each in weights_and_buffers(run.model)]
    return {
        "losses": run.losses,
        "weights": weights,
        "validations": run.validations,
        "ranks": run.ranks,
        "notes": run.notes,
        "reason": run.stop_reason,
    }


@contextmanager
def among(count):
    """The first few processes go on as if the others did not exist."""
    with mock.patch.dict(os.environ, WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)):
        yield int(os.environ.get("RANK", 0)) < count


def fit(job, way="processes", count=3, **options):
    with among(count) as takes_part:
        split = {name: count if name in ("stages", "spatial") else value for name, value in WAYS[way].items()}
        return summary(outsize.fit(job, **{"steps": 4, "timeout": 60} | split | options)) if takes_part else None


def stream():
    yield from zip(*models.cnn().data, strict=True)


def jitter(sample):
    return sample[0] + torch.randn_like(sample[0]) + np.random.rand(), sample[1]


def flaky(sample):
    if sample[1] == 1:
        raise ValueError("bad")
    return sample


class Reentrant(nn.Module):
    """One layer gets its gradient in two goes, one a sparse one, and one only from some samples."""

    def __init__(self):
        super().__init__()
        self.table, self.twice, self.rare = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_parameter("wide", nn.Parameter(torch.zeros(600_000)))

    def forward(self, tokens):
        x = self.table(tokens)
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True).tanh()
        x = torch.where((tokens == 0)[:, None], self.rare(x), x) if (tokens == 0).any() else x
        return x + self.wide[-4:]


class Remembering(nn.Module):
    """It counts its calls, carries a state, sets a bias from its first batch, and keeps a result to look at."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls, self.state = nn.ModuleList(nn.Linear(5, 5) for _ in range(4)), 0, 0

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            if self.calls == 1:
                layer.bias.data.sub_(layer(x).detach().mean(0))
            x = layer(x + self.state).tanh() / self.calls
        self.state, self.text = x.detach().mean(0), f"{x[0]} {torch.tensor([x.detach().mean()])}"
        return x[:, 0]


def remembered(**options):
    run = outsize.fit(dataclasses.replace(models.wide(), model=lambda: Remembering().double()), steps=3, **options)
    return summary(run) | {"state": run.model.state.numpy().copy()}


class Normed(nn.Linear):
    """Its norm is called as `how` says, and again by checkpointing."""

    def __init__(self, how):
        super().__init__(5, 3, dtype=torch.float64)
        self.how = how
        self.register_buffer("seen", torch.zeros(3, dtype=torch.float64))

    def forward(self, x):
        return checkpoint(self.how, self, super().forward(x), use_reentrant=True).tanh()


def normed(how, form="loss"):
    return dataclasses.replace(composed.job(["class weights"], form), model=lambda: Normed(how))


def remembering_the_mean(layer, x):
    if not torch.is_grad_enabled():
        layer.seen.lerp_(x.mean(0), 0.1)
    return x


def padded_to_the_longest(samples):
    inputs, targets = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(targets)


def ragged(collate, step):
    samples = [(models.numbers(length, 5, seed=at), at % 3) for at, length in enumerate([3] * 12 + [1, 6, 2, 5, 4, 2])]
    options = {"optimizer": models.sgd, "batch_size": 6, "shuffle": False, "collate_fn": collate}
    return Job(lambda: nn.Linear(5, 3).double(), samples, step=step, **options)


class FadingMixup:
    strength = 1.0

    def __call__(self, batch):
        self.strength /= 2
        return batch[0].lerp(batch[0][torch.randperm(len(batch[0]))], self.strength), batch[1]


def alike_at_first(*names):
    """The first two batches have no label that is ignored, and each row has one positive."""
    inputs, labels, targets = composed.data(count=36)
    labels[:18], targets[:18] = labels[:18].clamp(min=1), F.one_hot(labels[:18], 3)
    samples = [(x, (y, t)) for x, y, t in zip(inputs, labels, targets, strict=True)]
    return dataclasses.replace(composed.job(names, "step"), data=samples, shuffle=False)


class Queue(nn.Module):
    """A loss that compares with the outputs of earlier steps."""

    earlier = torch.zeros(1, 3, dtype=torch.float64)

    def forward(self, model, batch):
        output = model(batch[0])
        loss, self.earlier = (output @ self.earlier.t()).logsumexp(1).mean(), output.detach()
        return loss + F.cross_entropy(output, batch[1][0])


def warming_up():
    def step(model, batch):
        output, model.calls = model(batch[0]), getattr(model, "calls", 0) + 1
        loss = F.cross_entropy(output, batch[1][0])
        return loss + composed.TERMS["contrastive"](output, *batch[1]) if model.calls == 4 else loss

    return dataclasses.replace(composed.job([], "step"), step=step)


def clipping_in_hooks():
    for parameter in (model := composed.model()).parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return model


class Taught(nn.Module):
    """Its teacher follows by an assignment to `data`, as in MoCo. Both are large enough to be sharded."""

    def __init__(self, **embedding):
        super().__init__()
        self.student, self.head = nn.Embedding(300, 80, **embedding), nn.Linear(80, 3)
        self.teacher = nn.Embedding(300, 80).requires_grad_(False)

    def forward(self, tokens):
        if self.training:
            self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.student.weight.data
        return self.head((self.student(tokens) + self.teacher(tokens)).mean(1))


def taught(**embedding):
    data = torch.randint(20, (12, 5), generator=models.draws()), torch.arange(12) % 3
    options = {"loss": F.cross_entropy, "optimizer": models.sgd, "batch_size": 4}
    return Job(lambda: Taught(**embedding).double(), data, validation=(data[0] + 10, data[1]), **options)


class Changing(outsize.Callback):
    def __init__(self, change):
        self.change = change

    def on_train_batch_end(self, progress, logs):
        self.change(progress.model)


def with_metrics():
    import torchmetrics

    both = {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
    }
    held_out = models.numbers(30, 2, 8, 8, seed=3), torch.arange(30) % 3
    return models.cnn(validation=held_out, metrics=both | {"largest": lambda output, _: output.max()})


JOBS = {
    "cnn": models.cnn,
    "unet": models.unet,
    "language": models.language,
    "keras": models.keras_job,
    "scans": models.scans,
    "wide": models.wide,
    "metrics": with_metrics,
    "transform": lambda: models.cnn(transform=jitter),
    "stream": lambda: models.cnn(data=stream),
    "skipping": lambda: models.cnn(data=Loader(models.cnn().data, 8, transform=flaky, on_error="skip"), batch_size=1),
    "divided": lambda: models.cnn(loss=lambda o, t: F.cross_entropy(o, t, reduction="none").sum() / len(t)),
    "keras masks": models.masked_keras_job,
    "sum": lambda: models.cnn(loss=functools.partial(F.cross_entropy, reduction="sum")),
    "parts": lambda: models.cnn(loss=lambda o, t: ({"a": F.cross_entropy(o, t), "b": o.square().mean()}, len(t))),
    "norm by name": lambda: normed(lambda _, x: batch_norm(x, None, None, training=True)),
    "norm by hand": lambda: normed(lambda _, x: x - x.mean(0)),
    "norm by hand in a step": lambda: normed(lambda _, x: x - x.mean(0), "step"),
    "buffer": lambda: normed(remembering_the_mean),
    "padded": lambda: ragged(padded_to_the_longest, lambda model, b: F.cross_entropy(model(b[0]).mean(1), b[1])),
    "unstacked": lambda: ragged(
        outsize.data.unstacked, lambda model, b: F.cross_entropy(torch.stack([model(x).mean(0) for x in b[0]]), b[1])
    ),
    "mixup": lambda: models.cnn(batch_transform=FadingMixup()),
    "ignored later": lambda: alike_at_first("ignored and smoothed"),
    "two counts later": lambda: alike_at_first("ignored and smoothed", "over the positives"),
    "queue": lambda: dataclasses.replace(composed.job([], "step"), step=Queue()),
    "warm-up": warming_up,
    "hooks": lambda: dataclasses.replace(composed.job(["class weights"], "loss"), model=clipping_in_hooks),
    "keras wide": models.wide_keras_job,
    "Adagrad": lambda: models.language(optimizer=lambda each: torch.optim.Adagrad(each, 0.01, eps=1e-4)),
    "Adafactor": lambda: models.language(optimizer=torch.optim.Adafactor),
    "volumes": models.volumes,
    "taught": taught,
    "max_norm": lambda: taught(max_norm=1),
    "by frequency": lambda: taught(scale_grad_by_freq=True),
    "wrapping": lambda: wrapping(),
    "keeping": lambda: keeping(),
    "updating": lambda: updating(),
    "padded scans": lambda: padded(nn.CrossEntropyLoss(torch.tensor([0.2, 1, 3]), ignore_index=2)),
    "padded Dice": lambda: padded(monai_dice()),
    "aliasing": lambda: aliasing(),
    "accumulated": lambda: models.language(batch_size=3, gradient_accumulation_steps=2),
    "accumulated dice": lambda: models.volumes(batch_size=3, gradient_accumulation_steps=2),
    "sampled": lambda: models.cnn(
        data=DataLoader(TensorDataset(*models.cnn().data), 7, sampler=WEIGHTED), batch_size=1
    ),
    "keras dice": lambda: models.keras_job(loss=models.dice_of_labels),
    "reentrant": lambda: Job(
        lambda: Reentrant().double(),
        (torch.arange(9), torch.arange(9) % 4),
        loss=F.cross_entropy,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.5),
        batch_size=4,
    ),
}
IN_ONE_PIECE = (
    "norm by hand",
    "norm by hand in a step",
    "buffer",
    "two counts later",
    "queue",
    "warm-up",
    "max_norm",
    "by frequency",
)
EQUAL = [
    *[(job, way, count) for job in ("cnn", "unet", "language") for way in ("processes", "stages") for count in (2, 3)],
    *[(job, way, 3) for job in ("cnn", "language", "keras") for way in ("optimizer", "weights")],
    *[("keras", way, 3) for way in ("processes", "stages", "sides")],
    *[("wide", way, count) for way, count in (("towers", 2), ("towers", 3), ("stages", 3))],
    *[
        (job, "processes", 3)
        for job in ("metrics", "transform", "stream", "skipping", "sum", "divided", "parts", "reentrant")
    ],
    *[
        (job, "processes", 3)
        for job in ("norm by name", "padded", "unstacked", "mixup", "ignored later", "keras dice", "hooks")
    ],
    *[(job, "processes", 2) for job in IN_ONE_PIECE],
    ("keras masks", "processes", 3),
    ("keras masks", "micro-batches", 3),
    ("scans", "stages", 3),
    *[(job, "weights", 3) for job in ("keras wide", "Adagrad", "Adafactor", "metrics")],
    *[(job, "spatial", 3) for job in ("cnn", "unet", "scans", "volumes", "language", "keras wide", "metrics")],
    ("volumes", "spatial", 2),
    *[(job, "spatial", 3) for job in ("wrapping", "keeping", "updating", "aliasing")],
    *[(job, "processes", 3) for job in ("accumulated", "accumulated dice", "sampled")],
    *[(job, "processes", 3) for job in ("padded scans", "padded Dice")],
    ("accumulated", "weights", 2),
    ("taught", "weights", 2),
    ("metrics", "stages", 2),
    ("language", "micro-batches", 3),
]


def branches_of(job, *which):
    return summary(outsize.fit(JOBS[job](), steps=4, parallel=outsize.branches(*which)))


def with_dropout():
    return models.cnn(model=lambda: nn.Sequential(nn.Dropout(0.3), models.cnn().model(), nn.Dropout(0.1)))


def resumed(job, *legs):
    """Each leg takes two more steps."""
    folder, found = FOLDER / "-".join([job.__name__, *(f"{way}{count}" for way, count in legs)]), None
    for number, (way, count) in enumerate(legs, 1):
        fit(models.wide(), steps=1)  # Those that sat out the last leg wait here.
        found = fit(
            job(), way, count, steps=2 * number, run_dir=folder if count > 1 or os.environ["RANK"] == "0" else None
        )
    return found and found | {"folder": folder}


def validated():
    return models.language(validation=0.3)


def spilling(way, count, memory):
    def build():
        return nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.Tanh())]).double()

    data = models.numbers(2, 30_000, 32), models.numbers(2, 30_000, 32, seed=1)
    with among(count) as takes_part:
        job = Job(build, data, loss=F.mse_loss, optimizer=models.sgd, batch_size=2)
        run = takes_part and outsize.fit(job, steps=2, memory=memory, **{way: count})
    return run and summary(run) | {"report": run.report}


def not_finite(way):
    inputs, labels = models.cnn().data
    return fit(models.cnn(data=(inputs.index_fill(0, torch.tensor([13]), torch.nan), labels), shuffle=False), way)


def overflowing(way):
    """Only the first layer's gradient overflows, and only at first."""

    def build():
        model = nn.Sequential(nn.Linear(5, 40), nn.Linear(40, 30), nn.Linear(30, 20), nn.Linear(20, 1), nn.Flatten(0))
        factors = iter([torch.inf])
        model[0].weight.register_hook(lambda gradient: gradient * next(factors, 1.0))
        return model

    data = models.numbers(12, 5).float() / 10, models.numbers(12).float() / 10
    job = Job(build, data, loss=F.mse_loss, optimizer=models.sgd, batch_size=6, precision="float16")
    return fit(job, way, steps=1), fit(job, way, count=1, steps=1)


def islands(steps, **options):
    job = models.wide()
    return summary(outsize.fit(job, steps=steps, parallel=outsize.diloco(3, lr=0.7, momentum=0.5), **options))


def islands_resumed():
    islands(4, run_dir=FOLDER / "islands")
    return islands(6, run_dir=FOLDER / "islands")


def own_loop(make_batches):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model, losses = models.cnn().model(), []
    optimizer, batches = (
        models.sgd(model.parameters()),
        make_batches(torch.utils.data.TensorDataset(*models.cnn().data)),
    )
    with outsize.replicas(model) as team:
        for _ in range(2):
            for inputs, labels in team.parts(batches):
                optimizer.zero_grad()
                losses.append(team.backward(F.cross_entropy(model(inputs), labels)))
                optimizer.step()
    return {
        "losses": losses,
        "weights": [each.detach().double().numpy() for each in weights_and_buffers(model)],
        "validations": {},
    }


BATCHES = {
    "Loader": lambda data: Loader(data, 7, shuffle=True),
    "DataLoader": lambda data: torch.utils.data.DataLoader(data, 7),
}


def composed_in_a_loop(names, count, data=None):
    with among(count) as takes_part, warnings.catch_warnings(record=True, action="always") as caught:
        if not takes_part:
            return None
        torch.manual_seed(0)
        model, loss, losses, rows = composed.model(), composed.loss_of(names), [], []
        optimizer, loader = models.sgd(model.parameters()), Loader(data or composed.job(names, "loss").data, 9)
        with outsize.replicas(model) as team:
            for inputs, targets in team.parts(loader):
                optimizer.zero_grad()
                losses.append(team.backward(loss(model(inputs), targets)))
                rows.append(len(inputs))
                optimizer.step()
    weights = [each.detach().double().numpy() for each in weights_and_buffers(model)]
    notes = [str(each.message) for each in caught]
    return {"losses": losses, "weights": weights, "validations": {}, "rows": rows, "notes": notes}


def late_surprise():
    names = "ignored and smoothed", "over the positives"
    try:
        composed_in_a_loop(names, 3, alike_at_first(*names).data)
    except ValueError as error:
        return str(error)


def with_noise(form):
    """Dropout and noise in the targets are no reason to run whole batches."""
    job = composed.job(["a sum over a constant"], form)
    noisy = dataclasses.replace(job, model=lambda: nn.Sequential(nn.Dropout(0.3), *composed.model(), nn.Dropout(0.5)))
    step = lambda model, batch: F.mse_loss(model(batch[0]), torch.randn_like(batch[1][1]))  # noqa: E731
    return fit(dataclasses.replace(noisy, step=step) if form == "step" else noisy)


def keras_own_fit(kind, count=3):
    with among(count), ExitStack() as stack:
        model, inputs, targets = models.keras_for_its_own_fit(kind)
        if count > 1:
            group = stack.enter_context(joined(RankInfo.from_environment(), 60))
            stack.enter_context((steps := SharedSteps(group, model, outsize.budget())).installed())
        history = model.fit(
            inputs, targets, 6, 2, 0, shuffle=False, validation_data=(inputs[:11], targets[:11])
        ).history
    return {"history": history, "weights": model.get_weights(), "samples": count > 1 and steps.accounts.samples}


def predicted(batch_size):
    torch.manual_seed(0)
    model, inputs = models.UNet().double().eval(), models.numbers(3, 1, 8, 8)
    return outsize.predict(model, inputs, stages=3, batch_size=batch_size), model(inputs).detach()


def predicted_in_parts():
    torch.manual_seed(0)
    model, inputs = models.Volumes().double().eval(), models.volumes().data[0]
    return outsize.predict(model, inputs, spatial=3), model(inputs).detach()


class Noting(nn.Conv1d):
    """It keeps its mask of dropout, and then scans along the dealt dimension."""

    def forward(self, x):
        self.kept = F.dropout(torch.ones_like(x := super().forward(x)), 0.5).ne(0).flatten().tolist()
        return x.cumsum(2)


class Wrapping(nn.Conv1d):
    def forward(self, x):
        (x := super().forward(x))[:, :, :3] += x[:, :, -3:]
        return x


def wrapping():
    data = models.numbers(2, 1, 12), models.numbers(2, 1, 12, seed=1)
    return Job(lambda: Wrapping(1, 1, 1).double(), data, loss=F.mse_loss, optimizer=models.sgd)


class Keeping(nn.Conv1d):
    """It keeps activations from step to step in each of the usual ways."""

    def __init__(self):
        super().__init__(1, 2, 3, padding=1, dtype=torch.float64)
        self.register_buffer("assigned", torch.zeros(2, 12).double())
        self.register_buffer("given_data", torch.zeros(2, 12).double())
        self.pair, self.last = (0, 0), {}

    def forward(self, x):
        now = (x := super().forward(x)).detach()
        x = x + self.assigned + self.given_data + self.pair[1] + self.last.get("x", 0) + getattr(self, "state", 0)
        self.assigned, self.given_data.data = 0.9 * self.assigned + now.mean(0), now.mean(0).sin()
        self.pair, self.last["x"], self.state = (now, now / 3), now / 4, now / 5
        return x


class Updating(nn.Conv1d):
    """It keeps one activation under two names, and a leaf whose gradient it reads in the next step."""

    def forward(self, x):
        x = super().forward(x)
        if not hasattr(self, "total"):
            self.total, self.offset = x.detach().clone(), torch.zeros_like(x, requires_grad=True)
            self.first = self.total[:, :1]
        self.total += x.detach().sin()
        return x + self.first / 9 + self.offset + (0 if self.offset.grad is None else self.offset.grad.clone())


def updating():
    return dataclasses.replace(keeping(), model=lambda: Updating(1, 2, 1).double())


class Aliasing(nn.Conv1d):
    """It writes to activations by their other names."""

    def gated(self, x):
        (gate := torch.zeros(x.shape, dtype=x.dtype)).data = x.detach().cos()
        return (x * gate).tanh()

    def forward(self, x):
        x = super().forward(x) * 2
        x.data = x.data.round(decimals=1)
        (other := x * 1).data = (ramp := torch.linspace(0, 1, 48, dtype=x.dtype).view(x.shape))
        ramp *= 3
        x = checkpoint(self.gated, x, use_reentrant=False)
        (spectrum := torch.fft.fft(x, dim=1)).real[:, :, 2:7] = 0
        joined = torch.zeros_like(x, dtype=torch.complex128)
        early = joined.detach().imag
        joined.real, joined.imag = x, other
        array = (mask := (x > 0).double()).numpy()
        mask *= 2
        array[array == 0] = 0.5
        with torch.inference_mode():
            frozen = x[:, :1] * 2
        return ((spectrum * joined).real * mask + x * frozen.clone() + early).div(9).tanh()


def with_sequences(model, **options):
    data = models.numbers(4, 1, 12), models.numbers(4, 2, 12, seed=1)
    return Job(model, data, batch_size=2, loss=F.mse_loss, optimizer=models.sgd, **options)


def padded(loss):
    """Scans of different sizes, of which the third has no label that counts."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    for at, shape in enumerate([(5, 6, 4), (3, 3, 7), (4, 4, 4), (6, 2, 3)]):
        voxels = np.random.default_rng(at).random(shape)
        for part, values in {"images": voxels, "masks": (voxels ** (at != 2) * 2.9).astype("u1")}.items():
            Path(folder.name, part).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), Path(folder.name, part, f"{at}.nii"))
    scans = outsize.data.open(folder.name, pad=2)
    return Job(lambda: nn.Conv3d(1, 3, 1), scans, validation=scans, loss=loss, optimizer=models.sgd, batch_size=4)


def monai_dice():
    from monai.losses import DiceCELoss

    return DiceCELoss(to_onehot_y=True, softmax=True, batch=True)


def keeping_alone():
    return with_sequences(Keeping)


def keeping():
    return with_sequences(Keeping, validation=(models.numbers(2, 1, 12, seed=2), models.numbers(2, 2, 12, seed=3)))


def aliasing():
    return with_sequences(lambda: Aliasing(1, 2, 1).double())


def one_convolution(wrap=lambda model: model):
    return with_sequences(lambda: wrap(nn.Conv1d(1, 2, 1).double()))


def kept_after_predicting():
    torch.manual_seed(0)
    outsize.predict(model := Keeping(), models.numbers(1, 1, 12), spatial=3)
    return model.state, model.pair[0] / 5


def other_samples():
    data = torch.ones(2, 1, 12).cumsum(2).roll(int(os.environ["RANK"]), 2), torch.ones(2, 1, 12)
    return refusal(Job(nn.Conv1d(1, 1, 1), data, loss=F.mse_loss, optimizer=models.sgd), spatial=3)


def dropout_and_a_scan():
    data = torch.ones(1, 1, 600), torch.ones(1, 1, 600)
    run = outsize.fit(Job(Noting(1, 1, 1), data, loss=F.mse_loss, optimizer=models.sgd), steps=1, spatial=3)
    return run.model.kept, run.notes


def dealt_operators_of(pattern):
    import dealt_operators

    with joined(RankInfo.from_environment(), 60) as group, warnings.catch_warnings(action="ignore"):
        return dealt_operators.differences(group, 1, pattern)


def purposes_of_steps():
    """Of the gathers of plain data in the fourth to the sixth step."""
    purposes, gather = [], Communicator.gather

    def optimizer(parameters):
        (made := models.sgd(parameters)).register_step_post_hook(lambda *_: purposes.append("update"))
        return made

    with mock.patch.object(Communicator, "gather", lambda *given: purposes.append(given[2]) or gather(*given)):
        fit(models.language(optimizer=optimizer, batch_size=5), steps=6)
    return "|".join(purposes).split("update")[3:6]


def gradients_that_are_kept():
    """They are views of DDP's buckets."""
    model, kept = nn.Linear(2, 1, bias=False), []
    with outsize.replicas(model, trial=False) as team:
        for batch in team.parts([torch.full((3, 2), float(n)) for n in (1, 2, 3)]):
            model.zero_grad()
            team.backward(model(batch).mean(), len(batch))
            kept.append(model.weight.grad.detach())
    return [round(each[0, 0].item(), 5) for each in kept]


def sharded_sizes():
    sizes = []

    def optimizer(parameters):
        made = models.sgd(parameters)
        made.register_step_post_hook(lambda *_: sizes.append(made.state[parameters[0]]["momentum_buffer"].numel()))
        return made

    return fit(models.language(optimizer=optimizer), "weights", steps=1) and sizes


def refusal(job, **options):
    try:
        outsize.fit(job, steps=1, **options)
    except (ValueError, outsize.RankError) as error:
        return str(error)


COMPOSED = [(form, seed, 2 + (seed + at) % 2) for at, form in enumerate(("loss", "step")) for seed in range(10)]
LOOPED = [
    (name, count)
    for name in ("ignored and smoothed", "a sum over a constant", "masked", "Dice of the batch", "contrastive")
    for count in (2, 3)
]
KERAS_KINDS = ("masked", "summed", "dice", "own step")
SCENARIOS = {
    **{case: functools.partial(lambda job, *rest: fit(JOBS[job](), *rest), *case) for case in EQUAL},
    **{
        ("composed", form, seed, count): functools.partial(
            fit, composed.job(composed.drawn(seed), form, seed), count=count
        )
        for form, seed, count in COMPOSED
    },
    **{("looped", name, count): functools.partial(composed_in_a_loop, [name], count) for name, count in LOOPED},
    "late surprise": late_surprise,
    **{("noise", form): functools.partial(with_noise, form) for form in ("loss", "step")},
    **{("Keras's fit", kind): functools.partial(keras_own_fit, kind) for kind in KERAS_KINDS},
    "micro-batches of a contrastive loss": lambda: fit(composed.job(["contrastive"], "loss"), "micro-batches"),
    "cnn in branches": lambda: branches_of("cnn", nn.Conv2d, nn.Linear),
    "unet in branches": lambda: branches_of("unet", "down", "up"),
    "language in branches": lambda: branches_of("language", "layers"),
    "remembered": lambda: remembered(stages=3),
    "dropout in stages": lambda: (fit(with_dropout(), "stages", 2), fit(with_dropout(), "stages", 3)),
    "dropout unbroken": lambda: fit(with_dropout()),
    "dropout resumed": lambda: resumed(with_dropout, ("processes", 3), ("processes", 3)),
    "from N to M": lambda: resumed(
        validated, ("weights", 3), ("stages", 2), ("processes", 1), ("optimizer", 3), ("processes", 2)
    ),
    "Keras from N to M": lambda: resumed(models.keras_job, ("stages", 3), ("optimizer", 2)),
    "Keras sharded": lambda: resumed(models.wide_keras_job, ("weights", 3), ("weights", 2)),
    "micro-batches and norms": lambda: fit(models.unet(), "micro-batches", steps=1),
    **{("not finite", way): functools.partial(not_finite, way) for way in ("processes", "stages")},
    **{("overflow", way): functools.partial(overflowing, way) for way in ("optimizer", "stages")},
    "spilling stages": lambda: spilling("stages", 2, "+160MiB"),
    "islands": lambda: islands(6),
    "islands resumed": islands_resumed,
    **{("own loop", name): functools.partial(own_loop, make) for name, make in BATCHES.items()},
    **{("predicted", size): functools.partial(predicted, size) for size in (None, 2)},
    "predicted in parts": predicted_in_parts,
    "kept after predicting": kept_after_predicting,
    "kept and resumed": lambda: resumed(keeping_alone, ("spatial", 3), ("spatial", 2)),
    "compiled and dealt": lambda: fit(one_convolution(functools.partial(torch.compile, backend="eager")), "spatial"),
    "other samples": other_samples,
    "dropout and a scan": dropout_and_a_scan,
    "dealt operators": lambda: dealt_operators_of("conv|pool|norm|pad|cat|roll|flip|mm$|softmax|sum|var|gather|view"),
    "spilling parts": lambda: spilling("spatial", 2, "+200MiB"),
    "sampling callback": lambda: fit(models.wide(), callbacks=[Changing(lambda m: m.eval()(models.numbers(2, 5)))]),
    "purposes": purposes_of_steps,
    "kept gradients": gradients_that_are_kept,
    "sharded sizes": sharded_sizes,
    "small batch": lambda: refusal(models.scans()),
    "L-BFGS": lambda: refusal(models.cnn(optimizer=torch.optim.LBFGS), shard="optimizer"),
    "no such branch": lambda: refusal(models.wide(), parallel=outsize.branches("tower")),
    "other models": lambda: refusal(models.unet(model=lambda: models.UNet(2 + int(os.environ["RANK"])).double())),
}

# Variations on those that remain, which `make test-slow` runs in a launch of their own.
SLOW = {
    *[case for case in EQUAL if case[2] == 2 and (*case[:2], 3) in EQUAL],
    *[(job, "spatial", 3) for job in ("cnn", "scans", "metrics")],
    *[("composed", *case) for case in COMPOSED if case[1] >= 3],
    *[("looped", *case) for case in LOOPED if case[1] == 2],
    *[("keras", "optimizer", 3), ("cnn", "optimizer", 3), ("Adagrad", "weights", 3), ("metrics", "weights", 3)],
    ("padded Dice", "processes", 3),
    *["dealt operators", "Keras from N to M", "unet in branches", "language in branches"],
}

if __name__ == "__main__":
    FOLDER, results = Path(sys.argv[1]), {}
    for name in [name for name in SCENARIOS if (name in SLOW) == (FOLDER.name == "slow")]:
        try:
            results[name] = SCENARIOS[name]()
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
    (FOLDER / f"rank-{os.environ['RANK']}").write_bytes(pickle.dumps(results))


def sum_of_ones(rows, counts):
    return (torch.ones(rows, count).sum().item() for count in counts)
