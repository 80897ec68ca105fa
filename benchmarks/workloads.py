"""The workloads that are timed."""

import os

import torch
import torch.nn.functional as F
from measuring import Workload
from torch import Tensor, nn


def brain() -> Workload:
    """MONAI's BasicUNet, 16 channels wide, on the whole 1 mm MNI152 brain."""
    from monai.networks.nets import BasicUNet
    from nilearn import datasets

    loaders = (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    scan, grey, white = (torch.tensor(load(resolution=1).get_fdata(dtype="float32")).contiguous() for load in loaders)
    labels = torch.stack([1 - grey - white, grey, white]).argmax(0)
    return Workload(
        lambda: BasicUNet(3, 1, 3, features=(16, 16, 32, 64, 128, 16)),
        [scan[None, None], labels[None]],
        lambda model, scan, labels: F.cross_entropy(model(scan), labels),
    )


def resnet50() -> Workload:
    """At batch 32, with batch norm in training mode."""
    from transformers import ResNetConfig, ResNetForImageClassification

    return Workload(
        lambda: ResNetForImageClassification(ResNetConfig(num_labels=1000)),
        [torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))],
        lambda model, images, labels: model(images, labels=labels).loss,
        blocks=lambda model: [
            model.resnet.embedder,
            *(b for stage in model.resnet.encoder.stages for b in stage.layers),
        ],
    )


def gpt2() -> Workload:
    """The small one, with dropout and AdamW, on two texts of 512 tokens."""
    return _gpt2((2, 512))


def dynamic() -> Workload:
    """Twenty residual blocks, each picked out of four by the data."""

    def block() -> nn.Module:
        return nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    def loss(blocks: nn.ModuleList, x: torch.Tensor) -> torch.Tensor:
        for _ in range(20):
            x = x + blocks[int(x[0].argmax()) % 4](x)
        return x.square().mean()

    return Workload(lambda: nn.ModuleList(block() for _ in range(4)), [torch.randn(13_000, 256)], loss)


def keras3d() -> Workload:
    """Three 3D convolutions with batch norm in Keras, on 128^3 voxels."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    def block() -> nn.Module:
        return keras.Sequential([layers.Conv3D(16, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()])

    def model() -> nn.Module:
        head = [layers.GlobalAveragePooling3D(), layers.Dense(2)]
        return keras.Sequential([keras.Input((128, 128, 128, 1)), block(), block(), block(), *head])

    return Workload(
        model,
        [torch.randn(1, 128, 128, 128, 1)],
        lambda model, volume: model(volume, training=True).square().mean(),
        blocks=lambda model: model.layers[:3],
    )


def cells() -> Workload:
    """A thousand steps of a small GRU cell. Everything fits, so this shows the cost of an operation."""

    def loss(cell: nn.Module, sequence: torch.Tensor) -> torch.Tensor:
        state = torch.zeros(16, 128, device=sequence.device)
        for item in sequence:
            state = cell(item, state)
        return state.square().mean()

    return Workload(lambda: nn.GRUCell(64, 128), [torch.randn(1000, 16, 64)], loss)


def gpt2_xl() -> Workload:
    """GPT-2 XL from its configuration, with AdamW: 25 GB of weights, gradients and moments."""
    return _gpt2((1, 256), n_embd=1600, n_layer=48, n_head=25)


def _gpt2(shape: tuple[int, int], **settings: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    configuration = GPT2Config(use_cache=False, **settings)
    return Workload(
        lambda: GPT2LMHeadModel(configuration),
        [torch.randint(configuration.vocab_size, shape)],
        lambda model, tokens: model(tokens, labels=tokens).loss,
        lambda parameters: torch.optim.AdamW(parameters, lr=1e-5),
        blocks=lambda model: model.transformer.h,
    )


def vocabulary() -> Workload:
    """A small Llama on 8,192 tokens, nearly all of whose memory is logits for 49,152 words."""
    return _llama(8192, vocab_size=49152, tie_word_embeddings=True)


def vocabulary_by_hand() -> Workload:
    """The same, edited to take its loss in chunks with torch's `linear_cross_entropy`."""

    def loss(model: nn.Module, tokens: Tensor) -> Tensor:
        hidden = model.model(tokens).last_hidden_state[0, :-1]
        return F.linear_cross_entropy(
            hidden, model.lm_head.weight, tokens[0, 1:], options=nn.LinearCrossEntropyOptions()
        )

    return vocabulary()._replace(loss=loss)


def attention() -> Workload:
    """A small Llama on 4,096 tokens with dropout in its attention, whose matrices torch spells out on the CPU."""
    return _llama(4096, vocab_size=1024, attention_dropout=0.1)


def _llama(length: int, **settings: float) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    configuration = LlamaConfig(**sizes, **settings, max_position_embeddings=length, use_cache=False)
    return Workload(
        lambda: LlamaForCausalLM(configuration),
        [torch.randint(configuration.vocab_size, (1, length))],
        lambda model, tokens: model(tokens, labels=tokens).loss,
        blocks=lambda model: model.model.layers,
    )


# Each with the peers that suit it, and outsize's limits as shares of plain PyTorch's peak.
WORKLOADS = {
    "brain": (brain, ["tuned", "checkpoint"], [0.05, 0.1]),
    "resnet50": (resnet50, ["tuned", "checkpoint", "compile"], [0.33, 2]),
    "gpt2": (gpt2, ["tuned", "checkpoint", "compile"], [0.25]),
    "dynamic": (dynamic, ["tuned", "checkpoint"], [0.2]),
    "keras3d": (keras3d, ["tuned", "checkpoint"], [0.2]),
    "vocabulary": (vocabulary, ["checkpoint"], [0.1]),
    "vocabulary_by_hand": (vocabulary_by_hand, ["checkpoint"], []),
    "attention": (attention, ["checkpoint"], [0.1]),
    "cells": (cells, ["empty mode"], [20]),
}
