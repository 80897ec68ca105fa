"""The exporter's own logic runs in this process, and twice through `export`, which starts another."""

import json
import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from outsize import BudgetError, ExportError, Job, WeightsError, budget, export, fit, load, predict
from outsize.cli.app import app
from outsize.memory.budget import BudgetOptions
from outsize.serving.exporting import fitting
from outsize.serving.exporting.exporter import Exporter

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def export_here(model, example, path, dynamic=None):
    path.parent.mkdir(exist_ok=True)
    try:
        return Exporter(model, example, path, dynamic, None, {}, BudgetOptions(device="cpu"))()
    finally:
        logging.disable(logging.NOTSET)


def run_onnx(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, {name: np.asarray(each) for name, each in inputs.items()})


@pytest.mark.slow
def test_a_model_in_training_mode_is_exported_for_evaluation_at_any_size(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.MaxPool2d(2))
    result = export(model, torch.randn(1, 3, 8, 8), tmp_path / "model.onnx")
    assert (result.dynamic, model.training, [each.name for each in tmp_path.iterdir()]) == (
        [0, 2, 3],
        True,
        ["model.onnx"],
    )
    inputs = torch.randn(5, 3, 21, 13)
    np.testing.assert_allclose(run_onnx(result.path, input=inputs)[0], model.eval()(inputs).detach(), atol=1e-5)
    torch.testing.assert_close(predict(result.path, inputs), model(inputs))


@pytest.mark.slow
def test_an_export_that_differs_replaces_nothing(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x.sin() if x.shape[1] > 10 else x.cos()

    (path := tmp_path / "model.pt2").write_text("old")
    with pytest.raises(ExportError, match=r"For an input of \[2, 16\], the export fails.*dynamic=\[0\]"):
        export(Branching(), torch.randn(2, 8), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    with pytest.raises(ExportError, match=r"For an input of \[2, 16\], the export is off by"):
        export_here(Branching(), torch.randn(2, 8), tmp_path / "a/model.onnx")
    result = export_here(Branching(), torch.randn(2, 8), tmp_path / "b/model.pt2", dynamic=[0])
    with pytest.raises(WeightsError, match="trust_code"):
        predict(result.path, torch.ones(7, 8))
    torch.testing.assert_close(predict(result.path, torch.ones(7, 8), trust_code=True), torch.ones(7, 8).cos())


@pytest.mark.slow
def test_a_program_with_named_inputs_is_exported_loaded_and_run_inside_a_limit(tmp_path):
    class Difference(nn.Module):
        def forward(self, left, right):
            return left - right

    example, others = {"left": torch.rand(2, 3), "right": torch.rand(2, 3)}, torch.rand(2, 5, 7)
    with budget("+1GiB") as scope:
        result = export(Difference(), example, tmp_path / "model.pt2", memory=scope)
        found = predict(result.path, {"right": others[1], "left": others[0]}, trust_code=True)
    torch.testing.assert_close(found, others[0] - others[1])
    assert load(result.path, trust_code=True).example()["right"].shape == (1, 3)


def test_an_example_is_shrunk_to_what_onnx_runtime_has_room_for():
    model, example, scope = nn.Conv2d(1, 32, 1), torch.rand(2, 1, 512, 512), budget("+200MiB")
    with torch.no_grad():
        with pytest.raises(BudgetError, match="smaller example"):
            fitting.require_room_for_the_runtime(model, example, scope)
        smaller = fitting.shrunk(model, example, [0, 2, 3], scope)
        fitting.require_room_for_the_runtime(model, smaller, scope)
    assert 8 <= smaller.shape[-1] <= 256


def test_an_lstms_length_is_not_baked_in(tmp_path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(20, 4), nn.LSTM(4, 5, batch_first=True)

        def forward(self, ids, mask):
            return {"tags": self.lstm(self.embedding(ids))[0] * mask[..., None]}

    model, longer = Tagger(), {"ids": torch.randint(20, (3, 31)), "mask": torch.rand(3, 31)}
    result = export_here(model, {name: each[:2, :6] for name, each in longer.items()}, tmp_path / "a/model.onnx")
    np.testing.assert_allclose(run_onnx(result.path, **longer)[0], model(**longer)["tags"].detach(), atol=1e-5)


@pytest.mark.slow
def test_the_commands_export_and_compare_a_keras_run(keras, tmp_path):
    layers, inputs = keras.layers, np.random.rand(9, 8, 8, 1).astype("float32")
    hidden = [layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *hidden, layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    fit(Job(model, (inputs, np.arange(9) % 2), batch_size=3), steps=3, run_dir=tmp_path / "run")
    np.save(tmp_path / "inputs.npy", inputs)
    run, path = str(tmp_path / "run"), str(tmp_path / "model.onnx")
    done = CliRunner().invoke(app, ["export", run, path, "--json"])
    assert (done.exit_code, json.loads(done.stdout)["dynamic"]) == (0, [0])
    np.testing.assert_allclose(run_onnx(path, input=inputs)[0], model.predict(inputs, verbose=0), atol=1e-5)
    done = CliRunner().invoke(app, ["compare", run, path, str(tmp_path / "inputs.npy")])
    assert (done.exit_code, "match for 9 samples" in done.stdout) == (0, True)


@pytest.mark.parametrize("name", ["export-v1.pt2", "export-v2.onnx"])
def test_a_frozen_file_opens(name):
    predictor = load(Path(__file__).parents[1] / "frozen" / name, trust_code=True)
    assert (predictor.example().shape, predictor(torch.tensor([[-1.0, 2.0]])).tolist()) == ((1, 2), [[0, 2]])


def test_the_frozen_export_opens_and_a_newer_one_is_refused(tmp_path):
    predictor = load(frozen := Path(__file__).parents[1] / "frozen/export-v1.onnx")
    assert (predictor.example().shape, predictor(torch.tensor([[-1.0, 2.0]])).tolist()) == ((1, 2), [[0, 2]])
    (newer := tmp_path / "newer.onnx").write_bytes(frozen.read_bytes().replace(b'"version": 1', b'"version": 3'))
    with pytest.raises(WeightsError, match="newer outsize"):
        load(newer)
