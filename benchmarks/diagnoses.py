"""Plant each fault in three models on Fashion-MNIST, see that `doctor` names it first, and train with its fix.

Then examine ten healthy jobs. The data is Zalando Research's: apt install dataset-fashion-mnist
"""

import argparse
import functools
import gzip
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import outsize

os.environ["KERAS_BACKEND"] = "torch"
import keras

SAMPLES, BATCH_SIZE, STEPS = 6400, 32, 150


@functools.cache
def clothes() -> tuple[Tensor, Tensor]:
    """At half size, from 0 to 1."""
    images, labels = (
        np.frombuffer(
            gzip.decompress(Path(f"/usr/share/datasets/fashion-mnist/t10k-{name}-ubyte.gz").read_bytes()), "u1"
        )
        for name in ("images-idx3", "labels-idx1")
    )
    pixels = torch.tensor(images[16:]).view(-1, 14, 2, 14, 2).float().mean((2, 4)) / 255
    return pixels[:SAMPLES], torch.tensor(labels[8 : 8 + SAMPLES]).long()


@dataclass(frozen=True)
class Design:
    """A job, healthy by default."""

    body: str
    rate: float = 3e-3
    scale: float = 1
    shift: float = 0
    bias: float = 0
    first_label: int = 0
    detaches: bool = False
    softmax: bool = False
    regresses: bool = False
    flat_target: bool = False
    always_drops: bool = False
    has_gaps: bool = False
    delay: float = 0
    loops: bool = False


class Rows(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind: str, loops: bool) -> None:
        super().__init__()
        self.rnn, self.loops = getattr(nn, kind + "Cell" * loops)(14, 64), loops

    def forward(self, images: Tensor) -> Tensor:
        if not self.loops:
            return self.rnn(images.transpose(0, 1))[0][-1]
        state = None
        for row in images.unbind(1):
            state = self.rnn(row, state)
        return state[0] if isinstance(state, tuple) else state


class Model(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()]
        bodies = {
            "mlp": [nn.Flatten(), nn.Linear(196, 128), nn.ReLU()],
            "cnn": [nn.Unflatten(1, (1, 14)), *convolutions],
            "normed cnn": [
                nn.Unflatten(1, (1, 14)),
                nn.Conv2d(1, 16, 3, 2),
                nn.BatchNorm2d(16),
                nn.ReLU(),
                nn.Flatten(),
            ],
            "transformer": [nn.Linear(14, 32), nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), nn.Flatten()],
        }
        self.design, self.body = design, nn.Sequential(*bodies.get(design.body) or [Rows(design.body, design.loops)])
        self.hidden = nn.Linear(self.body(torch.zeros(2, 14, 14)).shape[1], 64)
        self.head = nn.Linear(64, 1 if design.regresses else 10)
        nn.init.constant_(self.hidden.bias, design.bias)

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images)
        hidden = self.hidden(features.detach() if self.design.detaches else features).relu()
        scores = self.head(F.dropout(hidden, 0.3, self.training or self.design.always_drops))
        return scores.softmax(1) if self.design.softmax else scores


def keras_model(design: Design) -> Any:
    layers = keras.layers
    body = [layers.Reshape((14, 14, 1)), layers.Conv2D(16, 3, 2, activation="relu"), layers.Flatten()]
    x = inputs = keras.Input((14, 14))
    for layer in [layers.LSTM(64)] if design.loops else body:
        x = layer(x)
    x = layers.Lambda(keras.ops.stop_gradient)(x) if design.detaches else x
    x = layers.Dense(64, activation="relu", bias_initializer=keras.initializers.Constant(design.bias))(x)
    x = layers.Dropout(0.3)(x, **{"training": True} if design.always_drops else {})
    model = keras.Model(inputs, layers.Dense(1 if design.regresses else 10, "softmax" if design.softmax else None)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(design.rate), (lambda y, p: (y - p).square().mean()) if design.regresses else loss
    )
    return model


def job_of(design: Design) -> outsize.Job:
    images, labels = clothes()
    inputs, targets = (images - design.shift) * design.scale, labels + design.first_label
    if design.has_gaps:
        inputs[::200, 3, 3] = torch.nan
    if design.regresses:  # How much ink there is.
        targets = (images.mean((1, 2)) - 0.29) / 0.125
        targets = targets if design.flat_target else targets[:, None]

    def from_a_slow_mount() -> Iterator[Any]:
        for sample in zip(inputs[:640], targets, strict=False):
            time.sleep(design.delay)
            yield sample

    data = from_a_slow_mount if design.delay else (inputs[:-1000], targets[:-1000])
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "validation": (inputs[-1000:], targets[-1000:])}
    if design.body == "keras":
        loss = (lambda output, target: (output - target).square().mean()) if design.regresses else None
        return outsize.Job(functools.partial(keras_model, design), data, loss=loss, **options)
    loss, optimizer = (
        F.mse_loss if design.regresses else F.cross_entropy,
        functools.partial(torch.optim.Adam, lr=design.rate),
    )
    return outsize.Job(functools.partial(Model, design), data, loss=loss, optimizer=optimizer, **options)


FAULTS: list[tuple[str, dict[str, Any]]] = [
    ("input-scale", {"scale": 4095}),
    ("learning-rate", {"rate": 3.0}),
    ("learning-rate", {"rate": 3e-7}),
    ("dead-units", {"bias": -10}),
    ("no-gradient", {"detaches": True}),
    ("double-softmax", {"softmax": True}),
    ("label-range", {"first_label": 1}),
    ("shape-broadcast", {"regresses": True, "flat_target": True}),
    ("train-eval-gap", {"always_drops": True}),
    ("non-finite", {"has_gaps": True}),
    ("slow-input", {"delay": 0.003}),
    ("python-loop-rnn", {"loops": True}),
]


def with_the_fix(design: Design, finding: Any) -> Design:
    """Where the fix has numbers, those. Otherwise it says to undo what was planted."""
    if finding.code == "input-scale":
        mean, spread = map(float, re.search(r"\(x - (\S+)\) / (\S+)\.", finding.fix).groups())
        return replace(design, shift=mean / design.scale, scale=design.scale / spread)
    return Design(design.body, finding.learning_rate or Design.rate, regresses=design.regresses)


def healthy_jobs() -> dict[str, outsize.Job]:
    def with_warm_up(parameters: Any) -> Any:
        optimizer = torch.optim.AdamW(parameters, 3e-3)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=5000)

    jobs = {body: job_of(Design(body)) for body in ("mlp", "cnn", "LSTM", "keras")}
    images = clothes()[0].flatten(1)
    return jobs | {
        "transformer with warm-up": replace(job_of(Design("transformer")), optimizer=with_warm_up, clip_norm=1.0),
        "batch norm on pixels up to 255": job_of(Design("normed cnn", scale=255)),
        "SGD with momentum": replace(jobs["cnn"], optimizer=lambda p: torch.optim.SGD(p, 0.01, momentum=0.9)),
        "a cautious rate": job_of(Design("mlp", rate=1e-4)),
        "regression": job_of(Design("cnn", regresses=True)),
        "autoencoder": outsize.Job(
            lambda: nn.Sequential(nn.Linear(196, 32), nn.Tanh(), nn.Linear(32, 196), nn.Sigmoid()),
            (images, images),
            batch_size=BATCH_SIZE,
            loss=F.binary_cross_entropy,
            optimizer=torch.optim.Adam,
        ),
    }


def examined(job: outsize.Job) -> tuple[Any, float]:
    started = time.monotonic()
    return outsize.doctor(job), time.monotonic() - started


@functools.cache
def final_loss(design: Design) -> float:
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):  # noqa: PTH123
        return outsize.fit(job_of(design), steps=STEPS).metrics["loss"]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codes", nargs="*", help='all by default, and "healthy"')
    parser.add_argument("--verbose", action="store_true", help="print each finding")
    options, failures = parser.parse_args(), 0
    print("| Fault | Model | Findings | Seconds | Validation loss with the fix |\n|---|---|---|---|---|")
    for code, planted in (fault for fault in FAULTS if fault[0] in (options.codes or fault)):
        for body in ("GRU", "LSTM", "keras") if "loops" in planted else ("mlp", "cnn", "keras"):
            findings, seconds = examined(job_of(design := Design(body, **planted)))
            codes = [finding.code for finding in findings]
            loss = final_loss(with_the_fix(design, findings[0])) if codes[:1] == [code] else np.nan
            failures += not loss < (0.25 if design.regresses else 1.2)  # Guessing gives 1 and 2.3.
            print(f"| {code} {planted} | {body} | {', '.join(codes)} | {seconds:.0f} | {loss:.2f} |", flush=True)
            print(f"{findings}\n" * options.verbose, end="")
    for name, job in healthy_jobs().items() if "healthy" in (options.codes or ["healthy"]) else ():
        findings, seconds = examined(job)
        failures += bool(findings)
        print(f"| none | {name} | {', '.join(finding.code for finding in findings)} | {seconds:.0f} | |", flush=True)
        print(f"{findings}\n" * options.verbose, end="")
    print(f"{failures} failures")
    return not failures


if __name__ == "__main__":
    sys.exit(not main())
