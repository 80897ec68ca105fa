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


@pytest.mark.parametrize("number", ["", "_0000"])
def test_a_list_of_nnunets_cases_has_all_their_channels(nnunet, number):
    listed = [{"image": f"./imagesTr/p1_visit1{number}.nii.gz", "label": "./labelsTr/p1_visit1.nii.gz"}]
    (nnunet / "dataset.json").write_text(json.dumps({"modality": {"0": "T1", "1": "T2"}, "training": listed}))
    assert outsize.data.open(nnunet)[0]["input"][:, 0, 0, 0].tolist() == [3, 103]


def test_nnunets_layout_needs_no_description_if_it_is_named(nnunet):
    (nnunet / "dataset.json").unlink()
    for path, options in {nnunet: {}, nnunet / "imagesTr": {"masks": nnunet / "labelsTr"}}.items():
        assert outsize.data.open(path, format="nnunet", **options)[3]["input"][:, 0, 0, 0].tolist() == [3, 103]


def test_the_colours_of_a_photo_share_one_file(tmp_path):
    for name, mode in {"imagesTr/road_0000.png": "RGB", "labelsTr/road.png": "L"}.items():
        (tmp_path / name).parent.mkdir()
        Image.new(mode, (8, 4)).save(tmp_path / name)
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate("RGB"))}))
    assert outsize.data.open(tmp_path)[0]["input"].shape == (3, 4, 8)


def test_what_was_not_annotated_is_no_class_unasked(nnunet):
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "ignore": 1}}
    (nnunet / "dataset.json").write_text(json.dumps(description))
    with pytest.raises(DataError, match="ignore_index=1"):
        outsize.data.open(nnunet)
    assert outsize.data.open(nnunet, classes=["background", "ignore"])[3]["target"].unique().tolist() == [1]
    with pytest.raises(DataError, match="another order"):
        outsize.data.open(nnunet, classes=["ignore", "background"])
    description["labels"] = {"background": 0, "whole": [1, 2], "ignore": 3}
    (nnunet / "dataset.json").write_text(json.dumps(description))
    with pytest.raises(DataError, match="ignore_index=3"):
        outsize.data.open(nnunet)


def test_the_files_of_a_cases_channels_are_predicted_together(nnunet):
    model, scans = torch.nn.Conv3d(2, 2, 1), outsize.data.open(nnunet)
    job = outsize.Job(model, scans, loss=torch.nn.CrossEntropyLoss(), optimizer=torch.optim.SGD)
    outsize.fit(job, steps=1, run_dir=nnunet / "run")
    files = sorted(nnunet.glob("imagesTr/p1_visit1_*"), reverse=True)
    found = outsize.predict(outsize.load(nnunet / "run", model=model), files)
    torch.testing.assert_close(found, model(scans[3]["input"][None]))


@pytest.mark.parametrize("by", [r"p\d+", r"(?P<patient>p\d+)_visit\d"])
def test_folds_keep_a_patient_on_one_side_and_validate_each_scan_once(nnunet, by):
    folds = outsize.data.folds(outsize.data.open(nnunet), 3, by=by)
    assert sorted(index for _, validation in folds for index in validation.indices) == list(range(8))
    for training, validation in folds:
        assert {at // 2 for at in training.indices}.isdisjoint(at // 2 for at in validation.indices)


def test_a_group_that_may_or_may_not_be_the_patient_is_refused(nnunet):
    with pytest.raises(DataError, match="may be 'p0_visit0' or only 'p0'"):
        outsize.data.folds(outsize.data.open(nnunet), 2, by=r"(p\d+)_visit\d")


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


@pytest.mark.parametrize("write", [coco, yolo])
def test_images_with_boxes_have_folds_and_predictions_by_their_names(write, tmp_path):
    path, options = write(tmp_path, encoding="utf-8")
    images = outsize.data.open(path, **options)
    outsize.predict(torch.nn.Flatten(), images, out=tmp_path / "found/{name}.npy")
    assert sorted(each.name for each in (tmp_path / "found").iterdir()) == ["a.npy", "b.npy"]
    assert sorted(validation.indices for _, validation in outsize.data.folds(images, 2)) == [[0], [1]]


def test_yolos_settings_are_its_own_whatever_their_name(tmp_path):
    path, options = yolo(root := tmp_path / "tigers", encoding="utf-8")
    (root / "data.yaml").unlink()
    (tmp_path / "data.yaml").write_text("path: pets\nnames: [cat, dog]")
    assert outsize.data.open(path, **options).classes is None
    (root / "ci.yml").write_text("namespace: a\n---\nkind: b")
    (tmp_path / "zoo.yaml").write_text("train: tigers/images/train\nnames: [lynx, tiger]")
    assert outsize.data.open(path, **options).classes == ["lynx", "tiger"]
    (root / "tiger-pose.yaml").write_text("names: [tiger]\nkpt_shape: [2, 2]")
    (root / "labels/train/a.txt").write_text("0 0.5 0.5 0.25 0.5 0.45 0.45 0.55 0.55")
    images = outsize.data.open(path, **options)
    assert (images.classes, images[0]["target"]["boxes"].tolist()) == (["tiger"], [[30, 10, 50, 30]])


def test_yolos_splits_are_not_merged_and_misnamed_labels_are_no_background(tmp_path):
    path, options = yolo(tmp_path, encoding="utf-8")
    (tmp_path / "labels/train/a.txt").rename(tmp_path / "labels/train/a.png.txt")
    with pytest.raises(DataError, match=r"belong in 'a\.txt'"):
        outsize.data.open(path, **options)
    path.rename(path.with_name("train2017"))
    with pytest.raises(DataError, match="has the splits"):
        outsize.data.open(tmp_path)
