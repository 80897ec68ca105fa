"""Keras's own `fit`, `evaluate` and `load_model` are the truth."""

import dataclasses
import os

import fresh_process
import numpy as np
import pytest
import torch

import outsize
from outsize import Job, fit, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
X = np.random.default_rng(0).normal(size=(22, 5)).astype("float32")
Y, WEIGHTS = (X[:, 0] > 0).astype("int64"), np.linspace(0.5, 2, 22, dtype="float32")


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def build(keras, dropout=0.0, classes=2):
    layers = keras.layers
    hidden = [layers.Dense(6, kernel_regularizer="l2"), layers.BatchNormalization(), layers.Dropout(dropout)]
    model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(classes, activation="softmax")])
    rate = keras.optimizers.schedules.CosineDecay(0.05, 10)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def assert_same_weights(model, truth):
    torch.testing.assert_close([w.value for w in model.weights], [w.value for w in truth.weights], rtol=0, atol=0)


def test_a_compiled_model_trains_as_in_keras(keras, tmp_path):
    ours, theirs, data = build(keras), build(keras), (X, Y, WEIGHTS)
    theirs.set_weights(ours.get_weights())
    run = fit(Job(ours, data, batch_size=8, shuffle=False, validation=data), epochs=2, run_dir=tmp_path)
    theirs.fit(X, Y, sample_weight=WEIGHTS, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(ours, theirs)
    assert run.metrics == pytest.approx(theirs.evaluate(X, Y, sample_weight=WEIGHTS, return_dict=True, verbose=0))
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same_weights(loaded, theirs)
    assert int(loaded.optimizer.iterations) == 6


@pytest.mark.parametrize("is_compiled", [True, False])
def test_it_resumes_although_its_layers_have_other_names(keras, tmp_path, is_compiled):
    own = {"loss": keras.losses.SparseCategoricalCrossentropy(), "optimizer": torch.optim.Adam}
    job = Job(lambda: build(keras, 0.5), (X, Y), batch_size=8, validation=(X, Y), **{} if is_compiled else own)
    fit(job, steps=4, run_dir=tmp_path)
    resumed, truth = fit(job, steps=7, run_dir=tmp_path), fit(job, steps=7)
    assert resumed.losses.tolist() == truth.losses.tolist()
    assert_same_weights(resumed.model, truth.model)
    assert outsize.plan(dataclasses.replace(job, model=resumed.model)).fits
    assert_same_weights(resumed.model, truth.model)


def test_moving_averages_end_up_in_the_model_as_in_keras(keras, tmp_path):
    def averaging(weights=None):
        (model := build(keras)).compile(keras.optimizers.Adam(0.05, use_ema=True), "sparse_categorical_crossentropy")
        model.set_weights(weights or model.get_weights())
        return model

    first = (theirs := averaging()).get_weights()
    theirs.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    for epochs in (1, 2):
        job = Job(averaging(first), (X, Y), batch_size=8, shuffle=False, validation=(X, Y))
        run = fit(job, epochs=epochs, run_dir=tmp_path)
    load_weights(loaded := averaging(), tmp_path)
    for model in (run.model, loaded, keras.models.load_model(tmp_path / "model.keras")):
        assert_same_weights(model, theirs)
    assert run.metrics["loss"] == pytest.approx(theirs.evaluate(X, Y, return_dict=True, verbose=0)["loss"])


@pytest.mark.slow
def test_the_optimizer_comes_back_from_other_processes(keras):
    model = build(keras)
    fit(Job(model, (X, Y), batch_size=8), steps=3, processes=2)
    assert int(model.optimizer.iterations) == 3
    assert all(each.value.any() for each in model.optimizer.variables)


def test_a_model_with_no_input_layer_is_built_first(keras, tmp_path):
    model = keras.Sequential([keras.layers.Dense(1)])
    job = Job(
        model, (X, X[:, :1]), batch_size=22, loss=keras.losses.mean_squared_error, optimizer=keras.optimizers.SGD(0.2)
    )
    losses = fit(job, steps=20, run_dir=tmp_path).losses
    assert losses[-1] < losses[0] / 100


@pytest.mark.parametrize("name", ["", "model.keras", "own.weights.h5"])
def test_weights_load_whole_or_as_far_as_they_fit(keras, tmp_path, name):
    trained = fit(Job(build(keras), (X, Y), batch_size=8), steps=1, run_dir=tmp_path).model
    trained.save_weights(tmp_path / "own.weights.h5")
    same = build(keras)
    assert load_weights(same, tmp_path / name) == {}
    assert_same_weights(same, trained)
    wider, before = build(keras, classes=3), build(keras, classes=3)
    before.set_weights(wider.get_weights())
    with pytest.raises(outsize.WeightsError, match="strict=False"):
        load_weights(wider, tmp_path / name)
    assert_same_weights(wider, before)
    assert len(load_weights(wider, tmp_path / name, strict=False)) == 2
    assert wider.weights[0].value.equal(trained.weights[0].value)
    with pytest.raises(outsize.WeightsError, match="strict=False"):
        load_weights(keras.Sequential([keras.Input((5,)), keras.layers.Dense(6)]), tmp_path / name)


@pytest.mark.slow
def test_a_model_larger_than_the_limit_is_saved_as_keras_inside_it(tmp_path):
    found = fresh_process.run(
        """
        os.environ["KERAS_BACKEND"] = "torch"
        import keras

        def build():
            model = keras.Sequential([keras.Input((1500,)), *(keras.layers.Dense(1500) for _ in range(16))])
            model.compile(keras.optimizers.SGD(1e-4), "mse")
            return model

        base = start_measuring()
        job = outsize.Job(build, [(torch.ones(1500), torch.ones(1500))])
        run = outsize.fit(job, memory=base + 110 * MIB, steps=1, run_dir="run")
        answer(peak=(status("VmHWM") - base) / MIB, notes=run.notes, size=os.path.getsize("run/model.keras") / MIB)
        """,
        tmp_path,
    )
    assert (found["peak"] <= 110 < found["size"], found["notes"]) == (True, []), found
