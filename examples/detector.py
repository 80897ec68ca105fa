"""Fine-tune DETR to find clothes, with COCO's mAP taken in the same process and the same limit.

Each scene has one to three of Zalando Research's Fashion-MNIST photos: apt install dataset-fashion-mnist
It also needs: pip install transformers scipy pycocotools
"""

import argparse
import io
import re
from contextlib import redirect_stdout
from typing import Any

import fashion
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import outsize

CLASSES = {1: "trousers", 8: "bag", 9: "boot"}
SIDE, PRETRAINED = 160, "facebook/detr-resnet-50"


class Scenes:
    """Each is an image, and its boxes as DETR takes them: the centre, the width and the height, from 0 to 1."""

    def __init__(self, split: str, count: int) -> None:
        photos, labels = fashion.arrays(split)
        self.photos, self.count = [photos[labels == label][:1000] for label in CLASSES], count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        generator, scene, boxes = np.random.default_rng(index), torch.zeros(SIDE, SIDE), []
        labels = generator.integers(len(CLASSES), size=generator.integers(1, 4))
        for label, quarter in zip(labels, generator.permutation(4), strict=False):
            size = int(generator.integers(SIDE // 4, SIDE // 2))
            photo = F.interpolate(torch.tensor(generator.choice(self.photos[label]))[None, None] / 255, size)[0, 0]
            top, left = SIDE // 2 * np.array(divmod(quarter, 2)) + generator.integers(SIDE // 2 - size, size=2)
            scene[top : top + size, left : left + size] = photo
            low, high = (photo > 0.1).nonzero().flip(1).aminmax(dim=0)
            boxes.append(torch.cat([torch.tensor([left, top]) + (low + high + 1) / 2, high + 1 - low]) / SIDE)
        return 4 * scene.expand(3, -1, -1) - 2, {"class_labels": torch.tensor(labels), "boxes": torch.stack(boxes)}


def collate(samples: list[Any]) -> tuple[Tensor, list[dict[str, Tensor]]]:
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def step(model: nn.Module, batch: Any) -> dict[str, Any]:
    images, targets = batch
    found = model(pixel_values=images, labels=targets)
    parts = {name: found.loss_dict[f"loss_{name}"] for name in ("ce", "bbox", "giou")}
    return {"loss": found.loss, **parts, "output": (found.logits, found.pred_boxes), "target": targets}


class MeanAveragePrecision:
    """Over the whole set, by COCO's own tool."""

    def reset(self) -> None:
        self.found: list[dict[str, Any]] = []
        self.truth: list[dict[str, Any]] = []
        self.images = 0

    def update(self, output: tuple[Tensor, Tensor], targets: list[dict[str, Tensor]]) -> None:
        for logits, boxes, target in zip(*output, targets, strict=True):
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            self.found += self._annotations(boxes, labels, scores)
            self.truth += self._annotations(target["boxes"], target["class_labels"], torch.ones(len(target["boxes"])))
            self.images += 1

    def compute(self) -> dict[str, float]:
        with redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {
                "info": {},
                "images": [{"id": image} for image in range(self.images)],
                "categories": [{"id": label} for label in range(len(CLASSES))],
                "annotations": [each | {"id": number} for number, each in enumerate(self.truth, 1)],
            }
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(self.found), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return {"all": evaluation.stats[0], "at_50": evaluation.stats[1]}

    def _annotations(self, boxes: Tensor, labels: Tensor, scores: Tensor) -> list[dict[str, Any]]:
        from_corner = SIDE * torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]], 1)
        return [
            {
                "image_id": self.images,
                "category_id": label,
                "bbox": box,
                "score": score,
                "area": box[2] * box[3],
                "iscrowd": 0,
            }
            for box, label, score in zip(from_corner.tolist(), labels.tolist(), scores.tolist(), strict=True)
        ]


def make_model() -> nn.Module:
    """With transformers' own ResNet as the backbone, which needs neither timm nor torchvision."""
    backbone = ResNetConfig(out_features=["stage4"])
    config = DetrConfig(backbone_config=backbone, num_labels=len(CLASSES))
    model = DetrForObjectDetection.from_pretrained(PRETRAINED, config=config, ignore_mismatched_sizes=True)
    saved = load_file(hf_hub_download(PRETRAINED, "model.safetensors"))
    prefix = "model.backbone.conv_encoder.model."
    weights = {renamed(name.removeprefix(prefix)): each for name, each in saved.items() if name.startswith(prefix)}
    model.model.backbone.model.load_state_dict(weights)
    model.model.backbone.requires_grad_(False)
    return model


def renamed(name: str) -> str:
    """From timm's name for a ResNet's weight."""
    stage, block, kind, number, rest = re.fullmatch(r"(?:layer(\d)\.(\d)\.)?([a-z]+)\.?(\d)\.(.*)", name).groups()
    part = "convolution" if kind == "conv" or (kind, number) == ("downsample", "0") else "normalization"
    if not stage:
        return f"embedder.embedder.{part}.{rest}"
    place = "shortcut" if kind == "downsample" else f"layer.{int(number) - 1}"
    return f"encoder.stages.{int(stage) - 1}.layers.{block}.{place}.{part}.{rest}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    job = outsize.Job(
        make_model,
        Scenes("train", 10_000),
        batch_size=4,
        collate_fn=collate,
        step=step,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-4),
        clip_norm=0.1,
        validation=Scenes("t10k", 50),
        metrics={"map": MeanAveragePrecision()},
    )
    run = outsize.fit(
        job, memory="1.2GiB", steps=arguments.steps, validate_every=50, maximize="map.all", run_dir="runs/detector"
    )
    print(*(f"{name:<12} {value:.3f}" for name, value in run.metrics.items()), run.report, sep="\n")


if __name__ == "__main__":
    main()
