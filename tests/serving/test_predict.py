import csv
import dataclasses
import json
import shutil
import signal
import subprocess
from pathlib import Path

import fresh_process
import nibabel
import numpy as np
import onnxruntime
import pandas
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import Subset
from typer.testing import CliRunner

import outsize
from outsize import Job, WeightsError, fit, load, predict
from outsize.cli.app import app
from outsize.data import DataError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
PETS = """
import pathlib, torch, outsize
from torch import nn

pathlib.Path(__file__).with_name("imported").touch()
job = outsize.Job(
    lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(4 * 36, 2)),
    outsize.data.open(pathlib.Path(__file__).with_name("pets"), size=8, channels=1),
    transform=lambda sample: sample | {"input": 4 * sample["input"] - 2},
    batch_size=4,
    validation=0.25,
    loss=nn.functional.cross_entropy,
    optimizer=torch.optim.Adam,
)
"""


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    for at in range(12):
        (path := folder / "pets" / ["=cat", "dog"][at % 2] / f"{at:02}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(at).integers(0, 100 + 150 * (at % 2), (9 + at, 12, 3), np.uint8)).save(
            path
        )
    (folder / "job.py").write_text(PETS)
    assert invoke("train", folder / "job.py", "--epochs=4", "--run-dir", folder / "run").exit_code == 0
    (folder / "imported").unlink()
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(4 * 36, 2))
    outsize.load_weights(model, folder / "run/best.safetensors")
    images = torch.stack([each["input"] for each in outsize.data.open(folder / "pets", size=8, channels=1)])
    return folder, model.eval()(4 * images - 2).detach(), images


def test_a_run_gives_its_best_weights_preprocessing_and_classes_and_runs_code_only_when_told(pets):
    folder, truth, images = pets
    with pytest.raises(WeightsError, match=r"job\.py.*trust_code=True"):
        load(folder / "run")
    assert not (folder / "imported").exists()
    predictor = load(folder / "run", trust_code=True)
    assert predictor.classes == ["=cat", "dog"]
    for inputs in (folder / "pets", images, images.numpy(), iter(images)):
        torch.testing.assert_close(predictor(inputs), truth)
    torch.testing.assert_close(predictor(folder / "pets/dog/01.png"), truth[6:7])
    with pytest.warns(UserWarning, match="transform, which is not here"):
        load(folder / "run", model=predictor.model)(images)


@pytest.mark.slow
def test_an_export_of_a_run_has_its_transform(pets, tmp_path):
    (folder, truth, images), path = pets, tmp_path / "model.onnx"
    predictor = load(folder / "run", trust_code=True)
    assert outsize.export(predictor, None, path).left_out is None
    torch.testing.assert_close(
        torch.tensor(onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})[0]), truth
    )
    for exported in (load(path), load(path, job=predictor.job)):
        torch.testing.assert_close(exported(folder / "pets"), truth)
    assert outsize.compare(predictor, path, folder / "pets").matches


@pytest.mark.slow
def test_an_export_that_lacks_the_transform_says_so_and_takes_no_files(pets, tmp_path):
    (folder, truth, images), path = pets, tmp_path / "model.onnx"
    job = dataclasses.replace(
        load(folder / "run", trust_code=True).job,
        transform=lambda each: each | {"input": 4 * each["input"].numpy() - 2},
    )
    with pytest.warns(UserWarning, match="lacks the job's transform"):
        assert "left out" in str(outsize.export(load(folder / "run", job=job), None, path))
    with pytest.warns(UserWarning, match="transform, which is not here"):
        torch.testing.assert_close(predict(path, 4 * images - 2), truth)
    with pytest.raises(DataError, match="transform, which is not here"):
        predict(path, folder / "pets")
    torch.testing.assert_close(load(path, job=job)(folder / "pets"), truth)


def test_a_table_is_read_as_in_training_and_keeps_its_rows_and_labels(tmp_path):
    (tmp_path / "train.csv").write_text("1,500;2;007\n2,250;3;010\n")
    (tmp_path / "new.csv").write_text("1,125;2\n;\n\n3,000;4\n")
    data, model = outsize.data.open(tmp_path / "train.csv", target="2", header=False, decimal=","), nn.Linear(2, 2)
    fit(Job(model, data, loss=F.cross_entropy, optimizer=torch.optim.Adam), steps=1, run_dir=tmp_path / "run")
    frozen = shutil.copytree(tmp_path / "run", tmp_path / "frozen")
    shutil.copy(Path(__file__).parents[1] / "frozen/card-v2.json", frozen / "run.json")
    for run in (tmp_path / "run", frozen):
        load(run, model=model)(tmp_path / "new.csv", out=tmp_path / "out.csv")
        rows, truth = (
            list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1:],
            model(torch.tensor([[1.125, 2], [3, 4]])),
        )
        assert [row[:2] for row in rows] == [
            [at, ["007", "010"][each]] for at, each in zip("03", truth.argmax(1), strict=True)
        ]
        np.testing.assert_allclose(np.array(rows)[:, 2:].astype(float), truth.detach(), atol=1e-6)


def test_whatever_would_clash_is_found_before_any_work(tmp_path):
    def model(batch):
        raise AssertionError

    for name in ("in/a.png", "in/b.png", "in/c.png", "two/a.jpg", "two/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "in")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.png").symlink_to(tmp_path / "in/c.png")
    (tmp_path / "list.csv").write_text("file,label\nin/c.png,cat\n")
    np.save(tmp_path / "in/rows.npy", np.ones((2, 2)))
    nibabel.save(nibabel.Nifti1Image(np.ones((2, 2, 2)), np.eye(4)), tmp_path / "in/scan.nii")
    rows, before = np.load(tmp_path / "in/rows.npy", "r"), sorted(tmp_path.rglob("*"))
    for inputs, out, message in [
        (tmp_path / "in/*.png", "link/{name}.png", "is an input"),
        (tmp_path / "in/*.png", "new/../in/{name}.png", "is an input"),
        (tmp_path / "in/*.png", "out/{name}.png", "is an input"),
        (tmp_path / "in/rows.npy", "new/../link/rows.npy", "is an input"),
        (rows, "link/rows.npy", "is an input"),
        (outsize.data.read_volume(tmp_path / "in/scan.nii"), "link/scan.nii", "is an input"),
        (outsize.Loader(Subset(outsize.data.open(tmp_path / "in/rows.npy"), [0])), "in/rows.npy", "is an input"),
        (outsize.data.open(tmp_path / "list.csv", target="label"), "in/c.png", "is an input"),
        (tmp_path / "two", "new/{name}.png", r"a\.jpg and .*a\.png would both"),
        (tmp_path / "in/*.png", "one.png", "Only one sample"),
    ]:
        with pytest.raises(DataError, match=message):
            predict(model, inputs, out=tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_two_runs_share_no_partial_file_and_none_is_left_behind(tmp_path):
    def meanwhile(batch):
        predict(torch.neg, batch, out=tmp_path / "out.npy")
        return batch

    predict(meanwhile, torch.ones(5, 2), out=tmp_path / "out.npy", batch_size=2)
    assert np.load(tmp_path / "out.npy").tolist() == [[1, 1]] * 5
    code = "outsize.predict(lambda x: os.kill(os.getpid(), {}) or x, torch.ones(3, 2), out='out.npy')"
    for number, left in ((signal.SIGTERM, 0), (signal.SIGKILL, 1)):
        assert subprocess.run(fresh_process.command(code.format(int(number)), tmp_path), cwd=tmp_path).returncode
        assert len(list(tmp_path.glob(".*.partial"))) == left
    with pytest.raises(ZeroDivisionError):
        predict(lambda x: 1 / 0, torch.ones(1, 2), out=tmp_path / "out.npy")
    assert (list(tmp_path.glob(".*.partial")), np.load(tmp_path / "out.npy").sum()) == ([], 10)


def test_a_model_gets_no_targets_and_may_take_and_give_text(tmp_path):
    def with_loss(ids, labels=None):
        return {"logits": 2 * ids} | ({} if labels is None else {"loss": labels.sum()})

    samples = [{"ids": torch.tensor([n]), "labels": torch.tensor(1), "target": 0} for n in range(3)]
    assert predict(with_loss, samples)["logits"].tolist() == [[0], [2], [4]]
    assert predict(lambda texts: [each.upper() for each in texts], ["a", "bc", "d"]) == ["A", "BC", "D"]
    predict(lambda texts: ["=" + each for each in texts], np.array(["a", "b"]), out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["index,output", "0,'=a", "1,'=b"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_a_model_of_hugging_face_with_labels_in_its_samples(kind):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(num_hidden_layers=1, vocab_size=9, decoder_start_token_id=0)).eval()
    ids = torch.randint(9, (5, 4))
    batch = {"input_ids": ids, "labels": ids[:, 0] % 2 if "Bert" in kind.__name__ else ids}
    found = predict(model, [{name: each[at] for name, each in batch.items()} for at in range(5)])
    torch.testing.assert_close(found["logits"], model(**batch).logits, atol=1e-4, rtol=1e-4)
    assert "loss" not in found


def test_a_tables_columns_are_taken_by_their_names(tmp_path):
    frame, model = pandas.DataFrame(np.random.rand(9, 3), columns=list("abc")), nn.Linear(3, 2)
    frame.assign(y=["no", "yes", "no"] * 3).to_csv(tmp_path / "train.csv", index=False)
    frame[list("cab")].to_csv(tmp_path / "new.csv", index=False, sep=";")
    data = outsize.data.open(tmp_path / "train.csv", target="y")
    fit(Job(model, data, loss=F.cross_entropy, optimizer=torch.optim.Adam), steps=1, run_dir=tmp_path / "run")
    predictor, truth = load(tmp_path / "run", model=model), model(torch.tensor(frame.to_numpy()).float())
    for inputs in (tmp_path / "train.csv", tmp_path / "new.csv", frame[list("cba")], frame.to_numpy()):
        torch.testing.assert_close(predictor(inputs), truth)


def test_a_collate_fn_runs_tokens_get_a_label_each_and_the_inputs_stay_as_they_were(tmp_path):
    def collate(samples):
        return [torch.stack(column) / 255 for column in zip(*samples, strict=True)]

    model, points, ids = nn.Linear(3, 3), torch.randn(4, 3), torch.randint(9, (3, 5))
    job = Job(
        model, list(zip(points, points, strict=True)), collate_fn=collate, loss=F.mse_loss, optimizer=torch.optim.Adam
    )
    fit(job, steps=1, run_dir=tmp_path)
    torch.testing.assert_close(load(tmp_path, job=job)(points), model(points / 255))
    assert predict(lambda x: F.one_hot(x, 9), ids, labels=True).tolist() == ids.tolist()
    assert predict(torch.relu_, points).min() == 0 > points.min()


def test_the_command_writes_tables_in_which_text_stays_text_and_times_the_devices(pets, tmp_path, monkeypatch):
    folder, truth, _ = pets
    common = ["predict", folder / "run", folder / "pets", "--job", folder / "job.py"]
    for name in ("out.csv", "out.parquet", "out.npy"):
        assert invoke(*common, "--out", tmp_path / name).exit_code == 0
    rows, table = (
        list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines())),
        pyarrow.parquet.read_table(tmp_path / "out.parquet"),
    )
    assert (rows[0]["file"], table["file"][0].as_py()) == ("'=cat/00.png", "=cat/00.png")
    assert [row["label"] for row in rows] == [["'=cat", "dog"][each] for each in truth.argmax(1)]
    for found in ([float(row["output_dog"]) for row in rows], table["output_dog"], np.load(tmp_path / "out.npy")[:, 1]):
        np.testing.assert_allclose(found, truth[:, 1], atol=1e-5)
    monkeypatch.setattr("outsize.serving.predicting.timing._SECONDS", 0)
    timing = json.loads(invoke(*common, "--benchmark", "--json").stdout)[0]
    assert (timing["device"][:3], timing["batch_size"] > 1, timing["samples_a_second"] > 0) == ("cpu", True, True)
    assert [invoke(*common, *more).exit_code for more in ([], ["--out", "out.txt"])] == [2, 2]


def test_a_script_that_trains_as_it_is_imported_is_stopped_there(pets, tmp_path):
    shutil.copytree(pets[0] / "run", tmp_path / "run")
    shutil.copytree(pets[0] / "pets", tmp_path / "pets")
    (tmp_path / "script.py").write_text(
        PETS.replace("job =", "work =") + "outsize.fit(work, steps=1)\nraise SystemExit"
    )
    card = json.loads((Path(__file__).parents[1] / "frozen/card-v1.json").read_text())
    (tmp_path / "run/run.json").write_text(json.dumps(card | {"job_file": str(tmp_path / "script.py")}))
    torch.testing.assert_close(predict(tmp_path / "run", tmp_path / "pets", trust_code=True), pets[1])


def test_a_keras_run_needs_no_code(keras, tmp_path):
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(5), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    )
    model.compile("adam", "mse")
    fit(Job(model, (inputs := torch.randn(9, 3), torch.randn(9, 2))), steps=2, run_dir=tmp_path)
    np.testing.assert_allclose(load(tmp_path)(inputs), model.predict(inputs, verbose=0), atol=1e-6)


@given(
    st.lists(st.integers(2, 4), min_size=1, max_size=12), st.none() | st.integers(1, 5), st.sampled_from([list, iter])
)
def test_samples_of_any_sizes_come_back_in_order(sizes, batch_size, kind):
    samples = [torch.randn(size, 2) for size in sizes]
    found = predict(lambda x: x.cumsum(1).squeeze(), kind([(each, "label") for each in samples]), batch_size=batch_size)
    assert torch.is_tensor(found) == (len(set(sizes)) == 1)
    torch.testing.assert_close(list(found), [each.cumsum(0) for each in samples])


def test_several_inputs_several_outputs_and_an_item_for_each_sample():
    a, b = torch.randn(7, 3), torch.randn(7, 3)
    torch.testing.assert_close(predict(lambda b, a: {"gap": a - b}, {"a": a, "b": b}), {"gap": a - b})
    found = predict(lambda batch: [{"boxes": row[row > 0]} for row in batch], a)
    torch.testing.assert_close(found, [{"boxes": row[row > 0]} for row in a])
    with pytest.raises(ValueError, match="no row for each sample"):
        predict(torch.sum, a)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 0, 2)])
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, 1), (1, -1, -1)])
def test_a_nifti_output_lies_voxel_for_voxel_on_its_input(tmp_path, axes, signs):
    affine, voxels = np.eye(4), np.random.rand(4, 5, 6).astype("float32")
    affine[:3] = np.column_stack([np.diag([1.0, 2, 3])[:, axes] * signs, [7, 8, 9]])
    nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / "scan.nii.gz")

    def scores(batch):
        return torch.cat([1 - batch, batch], 1)

    predict(scores, tmp_path / "scan.nii.gz", out=tmp_path / "masks/{name}.nii.gz", labels=True)
    predict(scores, tmp_path / "scan.nii.gz", out=tmp_path / "scores.nii")
    mask, both = nibabel.load(tmp_path / "masks/scan.nii.gz"), nibabel.load(tmp_path / "scores.nii", mmap=False)
    np.testing.assert_allclose([mask.affine, both.affine], [affine, affine], atol=1e-5)
    np.testing.assert_array_equal(np.asarray(mask.dataobj), voxels > 0.5)
    np.testing.assert_array_equal(both.get_fdata()[..., 1], voxels)


def test_padded_images_give_masks_of_their_own_sizes(tmp_path):
    for folder, channels in (("images", [3]), ("masks", [])):
        (tmp_path / folder).mkdir()
        for at, size in enumerate([(9, 14), (12, 7)]):
            Image.fromarray(np.random.randint(0, 255 if channels else 3, [*size, *channels], np.uint8)).save(
                tmp_path / folder / f"{at}.png"
            )
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ConvTranspose2d(4, 3, 4, 4))
    job = Job(model, outsize.data.open(tmp_path, pad=4), loss=F.cross_entropy, optimizer=torch.optim.Adam)
    fit(job, steps=1, run_dir=tmp_path / "run")
    predictor, image = load(tmp_path / "run", model=model), outsize.data.open(tmp_path / "images")[0]["input"]
    assert predictor(tmp_path / "images", out=tmp_path / "out/{name}.png", labels=True) == 2
    predict(lambda x: x, tmp_path / "images", out=tmp_path / "same/{name}.png")
    with Image.open(tmp_path / "out/0.png") as mask, Image.open(tmp_path / "same/0.png") as same:
        np.testing.assert_array_equal(mask, model(F.pad(image, (0, 2, 0, 3))).argmax(0)[:9, :14])
        np.testing.assert_array_equal(same, (255 * image).round().movedim(0, -1))
    for out, message in [("images/{name}.png", "is an input"), ("one.png", "Only one sample"), ("all.npy", "sample 1")]:
        with pytest.raises(DataError, match=message):
            predictor(tmp_path / "images", out=tmp_path / out)
    assert not (tmp_path / "all.npy").exists()


@pytest.mark.slow
def test_neither_the_activations_nor_the_output_need_to_fit(tmp_path):
    code = """
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.Conv2d(16, 8, 1))
    images = torch.randn(3, 1, 1600, 1600)
    base = start_measuring()
    outsize.predict(model, images, out="out.npy", memory="+100MiB")
    peak = status("VmHWM") - base
    answer(peak=peak, gap=float(np.abs(np.load("out.npy", "r")[2] - model(images[2]).detach().numpy()).max()))
    """
    found = fresh_process.run(code, tmp_path)
    assert (found["peak"] < 100 * 2**20 < (tmp_path / "out.npy").stat().st_size / 2, found["gap"] < 1e-4) == (
        True,
        True,
    )
