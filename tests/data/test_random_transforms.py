"""The seed alone fixes what any library's random transforms draw."""

import os
import random
import tempfile
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset

from outsize import Loader, data

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it would ask PyPI for a newer version.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def photos(tmp_path):
    for n in range(6):
        Image.linear_gradient("L").resize((8, 8)).save(tmp_path / f"{n}.png")
    return data.open(tmp_path)


def epochs(source, count=2, **options):
    with Loader(source, 2, **options) as loader:
        return [torch.cat(list(loader)).flatten(1).tolist() for _ in range(count)]


def of_monai():
    from monai.transforms import Compose, RandFlipd, RandGaussianNoised

    noisy = Compose([RandFlipd("input", 0.5), RandGaussianNoised("input", 1)])
    # Taking its length gives all its transforms new generators.
    return lambda sample: (noisy(sample) if noisy else sample)["input"].as_tensor()


def of_albumentations():
    import albumentations as A

    noisy = A.Compose([A.OneOf([A.HorizontalFlip(), A.VerticalFlip()]), A.GaussNoise(p=1)])
    return lambda sample: A.Rotate(p=1)(image=noisy(image=sample["input"].movedim(0, -1).numpy())["image"])["image"]


def of_torchio():
    import torchio

    noisy = torchio.Compose([torchio.RandomFlip(), torchio.RandomNoise(), torchio.RandomGamma()])
    return lambda sample: noisy(sample["input"][..., None] + 2)


def of_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    noisy = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.5, 0.5), v2.GaussianNoise()])
    return lambda sample: noisy(sample)["input"]


@pytest.mark.parametrize("make", [of_monai, of_albumentations, of_torchio, of_torchvision])
@pytest.mark.parametrize("workers", ["auto", pytest.param(1, marks=pytest.mark.slow)])
def test_a_librarys_transforms_follow_the_seed(make, workers, photos):
    alone = epochs(photos, transform=make(), num_workers=0)
    assert epochs(photos, transform=make(), num_workers=workers) == alone
    other = epochs(photos, 1, transform=make(), seed=1)
    assert len({tuple(sample) for epoch in alone + other for sample in epoch}) == 18


def test_monais_compose_given_directly_is_left_as_it_was(photos):
    from monai.transforms import Compose, RandGaussianNoised

    def first_epoch(noisy):
        return torch.cat([batch["input"] for batch in Loader(photos, 2, transform=noisy)]).tolist()

    noisy, untouched = (Compose([RandGaussianNoised("input", 1)]).set_random_state(5) for _ in range(2))
    assert first_epoch(noisy) == first_epoch(Compose([RandGaussianNoised("input", 1)]))
    assert noisy(photos[0])["input"].tolist() == untouched(photos[0])["input"].tolist()


class Drawing:
    def __init__(self, draws=True):
        self.generator = np.random.default_rng() if draws else None

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return np.array([self.generator.random() if self.generator else 0.0])


class Lazy(Drawing):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(0)
        return super().__getitem__(index)


class Unseeded(Lazy):
    def __getitem__(self, index):
        return np.array([np.random.default_rng().random(), np.random.RandomState().rand(), random.Random().random()])


class Seldom(Lazy):
    def __getitem__(self, index):
        time.sleep(0.002)  # So that it is given to threads.
        return np.array([0.0 if index < 30 else (self.generator or np.random.default_rng()).random()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConcatDataset([Drawing(draws=n >= 140) for n in range(150)]),
        lambda: Lazy(draws=False),
        Unseeded,
        Seldom,
        lambda: Seldom(draws=False),
    ],
    ids=["far down a list", "made on first use", "made in each call", "seldom used", "seldom made"],
)
def test_a_generator_follows_the_seed_wherever_it_is(make):
    alone = epochs(make(), num_workers=0)
    assert epochs(make()) == alone
    resumed = Loader(make(), 2)
    resumed.load_state_dict(resumed.state_dict() | {"epoch": 1, "batch": 16})
    assert torch.cat(list(resumed)).tolist() == alone[1][32:]
    assert len({sample[0] for epoch in alone for sample in epoch[-10:]}) == 20


def test_a_generator_in_another_module_or_behind_much_data(tmp_path, monkeypatch):
    (tmp_path / "own_noise.py").write_text("import random\ngenerator = random.Random()\ndef draw(): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    global own_noise
    import own_noise

    table, deep = [[[n, m, "x"] for n in range(100)] for m in range(100)], [[[[[random.Random()]]]]]

    def transform(index):
        return np.array([len(table), own_noise.generator.random(), deep[0][0][0][0][0].random()])

    first = epochs(range(4), transform=transform)
    own_noise.generator.random(), deep[0][0][0][0][0].random()
    assert epochs(range(4), transform=transform) == first


def test_a_stream_that_begins_to_draw_late():
    def stream():
        yield from (np.array([random.random() if n > 9 else 0.0]) for n in range(20))

    assert epochs(stream) == epochs(stream, num_workers=0)


def test_other_code_still_gets_its_seeds_from_the_system():
    def name(_):
        return next(tempfile._RandomNameSequence())

    assert list(Loader([0], transform=name)) != list(Loader([0], transform=name))
    assert np.random.default_rng().random() != np.random.default_rng().random()
    assert random.Random().random() != random.Random().random()
