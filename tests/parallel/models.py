"""Small jobs in double precision, where a difference in rounding cannot pass for a mistake or hide one."""

import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from outsize import Job

os.environ["KERAS_BACKEND"] = "torch"


def draws(seed=0):
    return torch.Generator().manual_seed(seed)


def numbers(*shape, seed=0):
    return torch.randn(*shape, generator=draws(seed), dtype=torch.float64)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    optimizer = torch.optim.AdamW(parameters, 0.01, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def cnn(**changes):
    """16 samples in batches of 7 leave a third process nothing of the last, and the others one row each."""

    def build():
        head = [nn.Flatten(), nn.Linear(6 * 16, 200), nn.BatchNorm1d(200, affine=False), nn.Linear(200, 200)]
        model = nn.Sequential(block(2, 4), block(4, 6), nn.MaxPool2d(2), *head, nn.Tanh(), nn.Linear(200, 3))
        return model.double().to(memory_format=torch.channels_last)

    data = numbers(16, 2, 8, 8), torch.arange(16) % 3
    settings = {"loss": nn.CrossEntropyLoss(numbers(3).abs()), "optimizer": sgd, "batch_size": 7, "clip_norm": 1.0}
    return Job(**{"model": build, "data": data} | settings | changes)


class UNet(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.down = nn.ModuleList([block(1, width), block(width, width), block(width, width)])
        self.up = nn.ModuleList([block(2 * width, width), block(2 * width, width)])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(x := down(x))
            x = F.max_pool2d(x, 2)
        x = checkpoint(self.down[-1], x, use_reentrant=False)
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


def weighted_error(output, target, weight):
    return ((output - target).square().mean((1, 2, 3)) * weight).sum() / weight.sum()


def unet(**changes):
    data = numbers(9, 1, 8, 8), numbers(9, 1, 8, 8, seed=1), numbers(9, seed=2).abs()
    settings = {"loss": weighted_error, "optimizer": adam, "batch_size": 4}
    return Job(**{"model": lambda: UNet().double(), "data": data} | settings | changes)


class Volumes(nn.Module):
    """Strides, a transposed convolution, three norms, padding, cropping, interpolation, and a gate from a mean."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU())
        self.down = nn.Sequential(nn.Conv3d(4, 6, 5, 2, 2), nn.GroupNorm(2, 6), nn.GELU(), nn.AvgPool3d(3, 1, 1))
        self.up = nn.Sequential(nn.ConvTranspose3d(6, 4, 2, 2), nn.BatchNorm3d(4), nn.ReLU(inplace=True))
        self.gate, self.head = nn.Linear(4, 4), nn.Conv3d(8, 3, 3, padding=2, dilation=2, padding_mode="reflect")

    def forward(self, x):
        up = self.up(self.down(skip := self.first(x)))[:, :, : x.shape[2]]
        up = up * self.gate(up.flatten(2).mean(2)).sigmoid()[..., None, None, None]
        coarse = F.max_pool3d(F.pad(skip, [0, 0, 0, 0, 1, 2]), 3, 2, 1)
        return self.head(torch.cat([up, skip + F.interpolate(coarse, x.shape[2:], mode="trilinear")], 1))


def dice_and_entropy(output, labels):
    wanted, scores = F.one_hot(labels, 3).movedim(-1, 1), output.softmax(1)
    dice = (wanted * scores).sum((0, 2, 3, 4)) / (wanted + scores).sum((0, 2, 3, 4))
    return F.cross_entropy(output, labels) - dice.mean()


def volumes(**changes):
    data = numbers(4, 2, 11, 6, 6), torch.randint(3, (4, 11, 6, 6), generator=draws())
    settings = {"loss": dice_and_entropy, "optimizer": sgd, "batch_size": 2}
    return Job(**{"model": lambda: Volumes().double(), "data": data} | settings | changes)


def scans():
    """One at a time, each of another size."""
    samples = [(numbers(1, 4 * n, 8), numbers(1, 4 * n, 8, seed=1), 1.0) for n in (2, 5, 3)]
    return unet(data=samples, batch_size=1)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1100, 16), nn.Linear(16, 1100, bias=False)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(3))
        self.unused = nn.Linear(2, 2)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) / 4
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], dtype=x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x).transpose(1, 2)


def language(**changes):
    """Sentences have from 0 to 5 tokens that count."""
    tokens = torch.randint(1100, (10, 7), generator=draws())
    targets = tokens[:, 1:].masked_fill(torch.arange(6) >= torch.tensor([5, 0, 1, 4, 2, 5, 0, 3, 5, 1])[:, None], -100)
    settings = {"loss": F.cross_entropy, "optimizer": adam, "batch_size": 4, "clip_norm": 0.5}
    return Job(**{"model": lambda: LanguageModel().double(), "data": (tokens[:, :-1], targets)} | settings | changes)


class Wide(nn.Module):
    """The towers share a layer, a trunk and a loss. Which of two heads runs depends on the values."""

    def __init__(self):
        super().__init__()
        self.trunk, shared = nn.Linear(5, 8), nn.Linear(8, 8)
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), shared) for _ in range(6))
        self.heads = nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])

    def forward(self, x):
        x = self.trunk(x)
        votes = torch.stack([tower(x) for tower in self.towers]).softmax(0).square().sum(0)
        return self.heads[x.detach().numpy()[0, 0].item() > 0](votes)[:, 0] + votes[votes > 0.17].sum() / 100


def wide():
    data = numbers(12, 5), numbers(12, seed=1)
    return Job(lambda: Wide().double(), data, loss=F.mse_loss, optimizer=sgd, batch_size=4)


def keras_model():
    import keras

    layers = keras.layers
    start = layers.Input((6, 3))
    x = layers.BatchNormalization()(layers.Conv1D(4, 3, kernel_regularizer="l2")(start))
    sides = [layers.Dense(5, "tanh", name=f"side{at}")(x) for at in range(3)]
    x = layers.GlobalAveragePooling1D()(layers.Add()(sides))
    model = keras.Model(start, layers.Dense(3, "softmax")(x))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def keras_data(count=13):
    return numbers(count, 6, 3).float().numpy(), np.arange(count) % 3, numbers(count, seed=1).abs().float().numpy()


def keras_job(**changes):
    return Job(**{"model": keras_model, "data": keras_data(), "batch_size": 6, "validation": keras_data(14)} | changes)


def wide_keras_job():
    """It has a weight that is large enough to be sharded."""

    def build():
        import keras

        layers = keras.layers
        start = [layers.Input((6, 3)), layers.Conv1D(120, 3, padding="same"), layers.BatchNormalization()]
        wide = layers.Conv1D(121, 3, activation="tanh", kernel_regularizer="l2")
        model = keras.Sequential([*start, wide, layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.AdamW(0.001, epsilon=1e-2), "sparse_categorical_crossentropy")
        return model

    return keras_job(model=build)


def masked_keras_job():
    def build():
        import keras

        layers = keras.layers
        model = keras.Sequential([layers.Input((6,)), layers.Embedding(9, 4), layers.Dense(4), layers.Dense(9)])
        model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0))
        return model

    tokens = np.tril(np.arange(1, 7), 1)[[0, 4, 1, 5, 2, 3, 0]]
    return Job(build, (tokens, tokens), batch_size=4)


def dice_of_labels(output, labels, _weights):
    wanted = F.one_hot(labels, 3)
    return 1 - (2 * (output * wanted).sum(0) / (output + wanted).sum(0)).mean()


def keras_for_its_own_fit(kind):
    """A compiled model, its inputs and its targets."""
    import keras

    class OwnStep(keras.Sequential):
        def train_step(self, data):
            self.zero_grad()
            (loss := (self(data[0], training=True) - data[1]).square().sum() / 100).backward()
            with torch.no_grad():
                self.optimizer.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
            return {"loss": loss}

    def dice(target, output):
        return 1 - 2 * keras.ops.sum(target * output) / keras.ops.sum(target + output)

    keras.utils.set_random_seed(0)
    if kind == "masked":
        job = masked_keras_job()
        return job.model(), *(np.tile(each, (2, 1)) for each in job.data)
    layers, (inputs, labels, _) = keras.layers, keras_data()
    stack = [layers.Input((6, 3)), layers.Flatten(), layers.Dense(4), layers.BatchNormalization()]
    stack.append(layers.Dense(3, "sigmoid"))
    model = (OwnStep if kind == "own step" else keras.Sequential)(stack)
    loss = dice if kind == "dice" else keras.losses.MeanSquaredError(reduction="sum")
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae", dice] if kind == "dice" else ["mae"])
    return model, inputs, np.eye(3, dtype="float32")[labels]
