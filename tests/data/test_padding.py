"""`pad` holds whatever lies between `data.open` and the batch."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, default_collate

from outsize import Job, Loader, data


@pytest.fixture
def masked(tmp_path):
    for n, size in enumerate([(5, 6), (9, 3)]):
        for folder in ("images", "masks"):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.new("L", size, n + 1).save(tmp_path / folder / f"{n}.png")
    return data.open(tmp_path, pad=8)


class Pairs:
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return dict(self.records[index])


def through_monai(records):
    from monai.transforms import Compose, Flipd

    return records, {"transform": Compose([Flipd("input", 0), Flipd("input", 0)])}


@pytest.mark.parametrize(
    "wrap",
    [
        through_monai,
        lambda records: (Subset(records, [0, 1]), {}),
        lambda records: (ConcatDataset([Subset(records, [0]), Subset(records, [1])]), {}),
        lambda records: (Pairs(records), {}),
        lambda records: (lambda: iter(records), {}),
        lambda records: (records, {"collate_fn": default_collate}),
    ],
    ids=["monai", "subset", "concatenation", "own dataset", "stream", "collate_fn"],
)
@pytest.mark.parametrize("size", [1, 2])
def test_the_first_batch_is_padded(masked, wrap, size):
    source, options = wrap(masked)
    inputs, targets = torch.zeros(size, 3, 8, 8 * size), torch.full((size, 8, 8 * size), -100)
    for n, (width, height) in enumerate([(5, 6), (9, 3)][:size]):
        inputs[n, :, :height, :width], targets[n, :height, :width] = (n + 1) / 255, n + 1
    batch = next(iter(Loader(source, size, **options)))
    torch.testing.assert_close(batch, {"input": inputs, "target": targets})


def test_a_bare_input_is_padded_and_what_cannot_be_is_refused(masked):
    assert next(iter(Loader(masked, transform=lambda sample: sample["input"]))).shape == (1, 3, 8, 8)
    with pytest.raises(data.DataError, match="`pad` needs an input that is a tensor or an array, and it is a dict"):
        next(iter(Loader(masked, transform=lambda sample: [sample, sample])))


def test_a_validation_behind_a_subset_is_cropped_in_the_middle(tmp_path):
    Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).save(tmp_path / "0.png")
    photos = Subset(data.open(tmp_path, size=4, random_crop=True), [0])
    validation = Job(torch.nn.Identity(), photos, validation=photos, loss=print, optimizer=print).loading[1]
    assert validation.samples.read(0)["input"].equal(data.open(tmp_path, size=4)[0]["input"])
