"""A validation that lacks a class, or orders its classes otherwise, still gets the training's numbers."""

import copy
import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import outsize
from outsize import Job, Loader, data, fit
from outsize.data import DataError

# In sorted order, so a perfect model answers with the place in this list.
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0), "white": (255, 255, 255)}
ALL, SOME = ["blue", "green", "red"], ["red", "green", "red"]


def perfect():
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.eye(3).flip(0) * 9
    return nn.Sequential(nn.Flatten(), layer)


def job(train, validation):
    metrics = {"right": lambda output, target: output.argmax(1) == target}
    options = {"loss": F.cross_entropy, "optimizer": lambda parameters: torch.optim.SGD(parameters, 0)}
    return Job(perfect, train, validation=validation, metrics=metrics, **options)


def accuracy(train, validation):
    return fit(job(train, validation), steps=1).metrics["right"]


def png(name):
    Image.new("RGB", (1, 1), COLOURS[name]).save(file := io.BytesIO(), "png")
    return file.getvalue()


def folder(path, names, labels=None):
    for at, (name, label) in enumerate(zip(names, labels or names, strict=True)):
        (path / label).mkdir(parents=True, exist_ok=True)
        (path / label / f"{at}.png").write_bytes(png(name))
    return data.open(path)


def listed(path, names, labels=None):
    folder(path, names)
    lines = (f"{name}/{at}.png {(labels or names)[at]}\n" for at, name in enumerate(names))
    (path / "list.txt").write_text("".join(lines))
    return data.open(path / "list.txt")


def csv(path, names, labels=None):
    rows = (",".join([*(str(each // 255) for each in COLOURS[n]), (labels or names)[at]]) for at, n in enumerate(names))
    path.with_suffix(".csv").write_text("\n".join(["r,g,b,kind", *rows]))
    return data.open(path.with_suffix(".csv"), target="kind")


def parquet(path, names):
    pq.write_table(pa.table({"image": list(map(png, names)), "kind": names}), path.with_suffix(".parquet"))
    return data.open(path.with_suffix(".parquet"), target="kind")


def tar(path, names):
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        for at, name in enumerate(names):
            for suffix, content in (("png", png(name)), ("txt", name.encode())):
                (member := tarfile.TarInfo(f"{at}.{suffix}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return data.open(path.with_suffix(".tar"), input="png", target="txt", classes=sorted(set(names)))


def tfrecord(path, names):
    from tfrecord import TFRecordWriter

    writer = TFRecordWriter(str(path.with_suffix(".tfrecord")))
    for name in names:
        writer.write({"image": (png(name), "byte"), "kind": (name.encode(), "byte")})
    writer.close()
    return data.open(path.with_suffix(".tfrecord"), input="image", target="kind", classes=ALL if names == ALL else None)


def packed(path, names):
    return data.pack(folder(path, names), path.with_suffix(".pack"), transform=lambda s: (s["input"], s["target"]))


class Folder:
    """Numbers the classes that it finds, as torchvision's `ImageFolder` does."""

    target_transform = None

    def __init__(self, path, names):
        self.classes, self.names = sorted(set(names)), names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.tensor(COLOURS[self.names[index]]) / 255, self.classes.index(self.names[index])


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("layout", [folder, listed, csv, parquet, tar, tfrecord, packed, Folder])
def test_a_perfect_model_is_right_on_a_validation_that_lacks_a_class(layout, tmp_path):
    train, validation = layout(tmp_path / "train", ALL), layout(tmp_path / "val", SOME)
    before = copy.deepcopy((validation.classes, list(map(str, (validation[at] for at in range(3))))))
    for given in (validation, Loader(validation, 2), Subset(validation, [0, 1]), ConcatDataset([train, validation])):
        assert accuracy(Subset(train, [0]), given) == 1
    assert (validation.classes, [str(validation[at]) for at in range(3)]) == before


@pytest.mark.parametrize("layout", [folder, listed, csv, parquet, tar, tfrecord, packed, Folder])
def test_an_unknown_class_is_named(layout, tmp_path):
    with pytest.raises(DataError, match="lacks: 'white'"):
        accuracy(layout(tmp_path / "train", ALL), layout(tmp_path / "val", ["red", "white"]))


def test_an_unknown_class_that_a_subset_leaves_out_is_no_error(tmp_path):
    assert accuracy(folder(tmp_path / "train", ALL), Subset(folder(tmp_path / "val", ["red", "white"]), [0])) == 1


@pytest.mark.parametrize("layout", [listed, csv])
def test_labels_that_are_numbers(layout, tmp_path):
    assert accuracy(folder(tmp_path / "named", ALL), layout(tmp_path / "numbers", SOME, ["2", "1", "2"])) == 1
    assert accuracy(layout(tmp_path / "few", ["blue"], ["0"]), layout(tmp_path / "more", SOME, ["2", "1", "2"])) == 1
    as_text = folder(tmp_path / "digits", ALL, ["1", "10", "2"])
    assert accuracy(as_text, layout(tmp_path / "names", SOME, ["2", "10", "2"])) == 1


def test_what_cannot_be_numbered_anew_is_refused_until_it_states_its_classes(tmp_path):
    train, mapped = folder(tmp_path / "train", ALL), Folder(None, SOME)
    mapped.target_transform = abs
    one_hot = data.pack(Folder(None, SOME), tmp_path / "pack", transform=lambda s: (s[0], torch.eye(2)[s[1]]))
    for validation, cause in [
        (Wrapper(folder(tmp_path / "val", SOME)), "inside a Wrapper"),
        (mapped, "target_transform"),
        (one_hot, "not single numbers"),
    ]:
        with pytest.raises(DataError, match=f"{cause}.*classes=train.classes"):
            accuracy(Wrapper(train), validation)
    assert accuracy(Wrapper(train), Wrapper(data.open(tmp_path / "val", classes=train.classes))) == 1


def test_the_parts_of_a_concatenation_get_one_numbering(tmp_path):
    whole, part = folder(tmp_path / "whole", ALL), folder(tmp_path / "part", SOME)
    (batch,) = Loader(ConcatDataset([part, whole]), 6)
    assert batch["target"].tolist() == perfect()(batch["input"]).argmax(1).tolist()
    with pytest.raises(DataError, match=r"\['green', 'red'\] and \['blue'\]"):
        Loader(ConcatDataset([part, folder(tmp_path / "other", ["blue"])]))


def test_prediction_names_the_trainings_classes(tmp_path):
    train, validation = folder(tmp_path / "train", ALL), folder(tmp_path / "val", SOME)
    fit(job(Subset(train, [0, 2]), validation), steps=1, run_dir=tmp_path / "run")
    outsize.load(tmp_path / "run", model=perfect())(validation, out=tmp_path / "out.csv")
    rows = data.open(tmp_path / "out.csv")
    assert [row["label"] for row in rows] == ["green", "red", "red"]


def test_a_table_names_a_label_that_is_not_among_its_classes(tmp_path):
    csv(tmp_path / "rows", ["red", "white"])
    with pytest.raises(DataError, match="not among `classes`: 'white'"):
        data.open(tmp_path / "rows.csv", target="kind", classes=ALL)[1]
