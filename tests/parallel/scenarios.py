"""What each of three processes runs. They start once, since that takes longer than all of this."""

import dataclasses
import functools
import os
import pickle
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import models
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import outsize
from outsize import Job, Loader
from outsize.parallel.together import weights_and_buffers

FOLDER = Path()
WAYS = {
    "processes": {},
    "optimizer": {"shard": "optimizer"},
    "weights": {"shard": "weights"},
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
        split = {name: count if name == "stages" else value for name, value in WAYS[way].items()}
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
    "reentrant": lambda: Job(
        lambda: Reentrant().double(),
        (torch.arange(9), torch.arange(9) % 4),
        loss=F.cross_entropy,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.5),
        batch_size=4,
    ),
}
EQUAL = [
    *[(job, way, count) for job in ("cnn", "unet", "language") for way in ("processes", "stages") for count in (2, 3)],
    *[(job, way, 3) for job in ("cnn", "language", "keras") for way in ("optimizer", "weights")],
    *[("keras", way, 3) for way in ("processes", "stages", "sides")],
    *[("wide", way, count) for way, count in (("towers", 2), ("towers", 3), ("stages", 3))],
    *[
        (job, "processes", 3)
        for job in ("metrics", "transform", "stream", "skipping", "sum", "divided", "parts", "reentrant")
    ],
    ("keras masks", "processes", 3),
    ("keras masks", "micro-batches", 3),
    ("scans", "stages", 3),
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


def predicted(batch_size):
    torch.manual_seed(0)
    model, inputs = models.UNet().double().eval(), models.numbers(3, 1, 8, 8)
    return outsize.predict(model, inputs, stages=3, batch_size=batch_size), model(inputs).detach()


def refusal(job, **options):
    try:
        outsize.fit(job, steps=1, **options)
    except (ValueError, outsize.RankError) as error:
        return str(error)


SCENARIOS = {
    **{case: functools.partial(lambda job, *rest: fit(JOBS[job](), *rest), *case) for case in EQUAL},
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
    "micro-batches and norms": lambda: fit(models.unet(), "micro-batches", steps=1),
    **{("not finite", way): functools.partial(not_finite, way) for way in ("processes", "stages")},
    **{("overflow", way): functools.partial(overflowing, way) for way in ("optimizer", "stages")},
    "spilling stages": lambda: spilling("stages", 2, "+160MiB"),
    "islands": lambda: islands(6),
    "islands resumed": islands_resumed,
    **{("own loop", name): functools.partial(own_loop, make) for name, make in BATCHES.items()},
    **{("predicted", size): functools.partial(predicted, size) for size in (None, 2)},
    "small batch": lambda: refusal(models.scans()),
    "L-BFGS": lambda: refusal(models.cnn(optimizer=torch.optim.LBFGS), shard="optimizer"),
    "no such branch": lambda: refusal(models.wide(), parallel=outsize.branches("tower")),
    "other models": lambda: refusal(models.unet(model=lambda: models.UNet(2 + int(os.environ["RANK"])).double())),
}

if __name__ == "__main__":
    FOLDER, results = Path(sys.argv[1]), {}
    for name, scenario in SCENARIOS.items():
        try:
            results[name] = scenario()
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
    (FOLDER / f"rank-{os.environ['RANK']}").write_bytes(pickle.dumps(results))
