"""Losses that are put together at random from terms of every kind, and jobs that train on them."""

import random

import models
import torch
import torch.nn.functional as F
from torch import nn

from outsize import Job

# Of the scores, a label, and targets of which a few are 1. Each is one mean or one sum over the samples.
SEPARABLE = {
    "ignored and smoothed": lambda x, y, t: F.cross_entropy(x, y.masked_fill(y == 0, -100), label_smoothing=0.1),
    "class weights": lambda x, y, t: F.cross_entropy(x, y, torch.tensor([1.0, 5, 2]).double()),
    "a sum": lambda x, y, t: F.cross_entropy(x, y, reduction="sum"),
    "a sum over a constant": lambda x, y, t: (x - t).square().sum() / 100,
    "a sum over a count": lambda x, y, t: F.cross_entropy(x, y, reduction="sum") / (y + 1).sum(),
    "a sum over the samples": lambda x, y, t: F.cross_entropy(x, y, reduction="none").sum() / len(y),
    "times a reciprocal": lambda x, y, t: (x - t).abs().sum() * (1 / len(y)),
    "a mean times the samples": lambda x, y, t: F.mse_loss(x, t) * len(y),
    "over the positives": lambda x, y, t: (x * t).square().sum() / t.sum().clamp(min=1),
    "masked": lambda x, y, t: x[y != 1].square().mean(),
    "means of means": lambda x, y, t: x.square().mean(0).sum(),
    "Dice of each": lambda x, y, t: 1 - ((x.sigmoid() * t).sum(1) / (x.sigmoid() + t).sum(1)).mean(),
    "divergence": lambda x, y, t: F.kl_div(x.log_softmax(1), t.softmax(1), reduction="batchmean"),
}
INSEPARABLE = {
    "Dice of the batch": lambda x, y, t: 1 - 2 * (x.sigmoid() * t).sum() / (x.sigmoid() + t).sum(),
    "contrastive": lambda x, y, t: F.cross_entropy(x @ (t + y[:, None]).t(), torch.arange(len(x))),
    "root of the mean": lambda x, y, t: F.mse_loss(x, t).sqrt(),
    "the hardest half": lambda x, y, t: F.cross_entropy(x, y, reduction="none").topk((len(y) + 1) // 2)[0].mean(),
    "centred targets": lambda x, y, t: (x * (t - t.mean(0))).mean(),
    "neighbours": lambda x, y, t: (x - x.roll(1, 0)).square().mean(),
    "balanced classes": lambda x, y, t: F.binary_cross_entropy_with_logits(x, t, pos_weight=len(t) / (t.sum() + 1)),
    "the worst": lambda x, y, t: (x - t).square().max(),
    "above the median": lambda x, y, t: (x * (x.detach() >= x.detach().median())).mean(),
    "a floor": lambda x, y, t: F.mse_loss(x, t).clamp(min=0.05),
}
TERMS = SEPARABLE | INSEPARABLE


def loss_of(names):
    return lambda x, target: sum(TERMS[name](x, *target) / (1 + at) for at, name in enumerate(names))


def drawn(seed):
    choices = random.Random(seed)
    return choices.sample(sorted(TERMS), choices.randint(1, 3))


def data(seed=0, count=20):
    labels = torch.randint(3, (count,), generator=models.draws(seed))
    return models.numbers(count, 5, seed=seed), labels, (models.numbers(count, 3, seed=seed + 1) > 0.8).double()


def model():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).double()


def job(names, form, seed=0):
    """20 samples in batches of 9 leave a third process nothing of the last."""
    loss, samples = loss_of(names), [(x, (y, t)) for x, y, t in zip(*data(seed), strict=True)]
    code = {"loss": loss} if form == "loss" else {"step": lambda model, batch: loss(model(batch[0]), batch[1])}
    return Job(model, samples, optimizer=models.sgd, batch_size=9, **code)
