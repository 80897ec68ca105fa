"""The layouts of nnU-Net, COCO and YOLO, and folds by patient."""

import json

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import outsize
from outsize.data import DataError

BOXES = [[10, 5, 30, 25], [0, 0, 80, 10]]


@pytest.fixture
def nnunet(tmp_path):
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
    for number, case in enumerate(f"p{patient}_visit{visit}" for patient in range(4) for visit in range(2)):
        files = {f"imagesTr/{case}_0000": number, f"imagesTr/{case}_0001": 100 + number, f"labelsTr/{case}": number % 2}
        for name, value in files.items():
            nibabel.Nifti1Image(np.full((4, 5, 6), value, "uint8"), np.eye(4)).to_filename(tmp_path / f"{name}.nii.gz")
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"tumour": 1, "background": 0}}
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"file_ending": ".nii.gz"}))
    return tmp_path


def test_a_case_of_nnunet_has_its_channels_in_order_and_its_mask(nnunet):
    scans = outsize.data.open(nnunet)
    assert (len(scans), scans.classes) == (8, ["background", "tumour"])
    assert (scans[3]["input"][:, 0, 0, 0].tolist(), scans[3]["target"].unique().tolist()) == ([3, 103], [1])
    assert outsize.data.open(nnunet / "imagesTr")[3]["input"].equal(scans[3]["input"])


def test_a_missing_channel_is_named(nnunet):
    (nnunet / "imagesTr/p1_visit0_0001.nii.gz").unlink()
    with pytest.raises(DataError, match="p1_visit0 has the channels"):
        outsize.data.open(nnunet)


def test_folds_keep_a_patient_on_one_side_and_validate_each_scan_once(nnunet):
    folds = outsize.data.folds(outsize.data.open(nnunet), 3, by=r"p\d+")
    assert sorted(index for _, validation in folds for index in validation.indices) == list(range(8))
    for training, validation in folds:
        assert {at // 2 for at in training.indices}.isdisjoint(at // 2 for at in validation.indices)


def test_crops_favour_the_foreground():
    mask = torch.zeros(20, 40, 40, dtype=torch.long)
    mask[:, 37, 2] = 1
    scan, cropped = outsize.Augment(crop=8, foreground=1)([mask[:, None].float(), mask])
    assert cropped.sum((1, 2)).tolist() == [1] * 20
    torch.testing.assert_close(scan[:, 0], cropped.float(), atol=1e-4, rtol=0)


def write_images(folder):
    folder.mkdir(parents=True)
    for name in ("a", "b"):
        Image.new("RGB", (80, 40)).save(folder / f"{name}.png")


def coco(root, **saving):
    write_images(root / "train2017")
    found = {
        "images": [{"id": at, "file_name": f"{name}.png", "width": 80, "height": 40} for at, name in enumerate("ab")],
        "categories": [{"id": 7, "name": "chèvre"}, {"id": 3, "name": "no"}],
        "annotations": [
            {"id": kind, "image_id": 0, "category_id": kind, "bbox": [x, y, right - x, bottom - y]}
            for kind, (x, y, right, bottom) in zip((7, 3), BOXES, strict=True)
        ],
    }
    (root / "annotations").mkdir()
    text = json.dumps(found, ensure_ascii=False, indent=1)
    (path := root / "annotations/instances_train2017.json").write_text(text, **saving)
    return path, {}


def yolo(root, **saving):
    write_images(root / "images/train")
    (root / "labels/train").mkdir(parents=True)
    (root / "labels/train/a.txt").write_text("1 0.25 0.375 0.25 0.5\n\n0 0 0 1 0 1 0.25\n", **saving)
    (root / "data.yaml").write_text("names:\n  0: no\n  1: chèvre\n", **saving)
    return root / "images/train", {"format": "yolo"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("write", [coco, yolo])
def test_boxes_are_corners_in_the_pixels_of_the_resized_image(write, encoding, tmp_path):
    path, options = write(tmp_path, encoding=encoding, newline="\r\n")
    images = outsize.data.open(path, size=(80, 40), **options)
    (batch,) = outsize.Loader(images, 2)
    first, second = batch["target"]
    assert (images.classes, first["labels"].tolist(), second["boxes"].shape) == (["no", "chèvre"], [1, 0], (0, 4))
    torch.testing.assert_close(first["boxes"], torch.tensor(BOXES) * torch.tensor([0.5, 2, 0.5, 2]))


@pytest.mark.parametrize("line", ["1 20 15 20 20", "1 0,2 0,3 0,2 0,5", "5 0.2 0.2 0.1 0.1", "1 nan 0 0 0"])
def test_a_wrong_line_of_yolo_is_named(line, tmp_path):
    path, options = yolo(tmp_path)
    (tmp_path / "labels/train/a.txt").write_text(line)
    with pytest.raises(DataError, match=r"a\.txt, line 1"):
        outsize.data.open(path, **options)[0]


@pytest.mark.parametrize(("old", "new", "cause"), [('"bbox"', '"box"', 'no "bbox"'), ("20,", "NaN,", "not a corner")])
def test_a_wrong_entry_of_coco_is_named(old, new, cause, tmp_path):
    path, _ = coco(tmp_path, encoding="utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(DataError, match=cause):
        outsize.data.open(path)
