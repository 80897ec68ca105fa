"""What users of Lightning and Keras expect of `fit`, against loops written by hand."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import outsize
from outsize.weights.errors import RunFolderError

X, Y = torch.linspace(-1, 1, 48).view(12, 4).sin(), torch.arange(12) % 3


def make_job(**changes):
    settings = {
        "model": lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)),
        "data": (X, Y),
        "loss": F.cross_entropy,
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.5),
        "batch_size": 4,
        "shuffle": False,
    }
    return outsize.Job(**settings | changes)


def of_loader(loader, **changes):
    return make_job(data=loader, batch_size=1, shuffle=True, **changes)


class Listener(outsize.Callback):
    def __init__(self, stop_at=None):
        self.heard, self.stop_at = [], stop_at

    def on_train_batch_end(self, progress, logs):
        torch.rand(3)
        self.heard.append((progress.step, logs))
        progress.should_stop = progress.step == self.stop_at

    def on_validation_end(self, progress, logs):
        self.heard.append(("validation", logs))


def test_callbacks_hear_the_runs_numbers_and_change_none():
    job = make_job(model=lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), validation=(X, Y))
    run = outsize.fit(job, epochs=1, callbacks=[listener := Listener()])
    assert [when for when, _ in listener.heard] == [1, 2, 3, "validation"]
    assert [logs["loss"] for _, logs in listener.heard[:3]] == list(outsize.fit(job, epochs=1).losses)
    assert listener.heard[3][1] == {"val_loss": run.metrics["loss"]}


def test_a_run_that_a_callback_stops_or_breaks_goes_on(tmp_path):
    class Broken(outsize.Callback):
        def on_train_batch_end(self, progress, logs):
            raise ConnectionError

    assert outsize.fit(make_job(), steps=5, run_dir=tmp_path, callbacks=[Listener(2)]).step == 2
    with pytest.raises(ConnectionError):
        outsize.fit(make_job(), steps=5, run_dir=tmp_path, callbacks=[Broken()])
    run = outsize.fit(make_job(), steps=5, run_dir=tmp_path, callbacks=[listener := Listener()])
    assert [step for step, _ in listener.heard] == [4, 5]
    assert list(run.losses) == list(outsize.fit(make_job(), steps=5).losses)


def test_groups_by_name_and_a_scheduler_by_epoch_are_those_of_a_loop_by_hand(tmp_path):
    def optimizer(parameters):
        made = torch.optim.SGD(parameters.groups({"*.bias": {"lr": 0.1}}), 0.5)
        return {"optimizer": made, "lr_scheduler": StepLR(made, 1, 0.5)}

    outsize.fit(make_job(optimizer=optimizer), steps=4, run_dir=tmp_path)
    run = outsize.fit(make_job(optimizer=optimizer), epochs=3, run_dir=tmp_path)
    torch.manual_seed(0)
    model = make_job().model()
    for epoch in range(3):
        for x, y in zip(X.split(4), Y.split(4), strict=True):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for name, each in model.named_parameters():
                each.data -= (0.1 if "bias" in name else 0.5) / 2**epoch * each.grad
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())


def test_a_pattern_that_names_no_parameter_is_refused():
    with pytest.raises(ValueError, match="No parameter is named 'head"):
        outsize.fit(make_job(optimizer=lambda p: torch.optim.SGD(p.groups({"head.*": {}}))), steps=1)


@pytest.mark.parametrize("ignored", [[], [0, 1, 2, 7], [4, 5]], ids=str)
def test_accumulated_batches_are_one_batch_whatever_labels_they_ignore(ignored, tmp_path):
    data = X[:11], Y[:11].index_fill(0, torch.tensor(ignored, dtype=torch.long), -100)
    job = make_job(data=data, batch_size=2, gradient_accumulation_steps=4)
    outsize.fit(job, steps=1, run_dir=tmp_path)
    run, whole = outsize.fit(job, epochs=2, run_dir=tmp_path), outsize.fit(make_job(data=data, batch_size=8), epochs=2)
    np.testing.assert_allclose(run.losses, whole.losses, rtol=1e-5)
    torch.testing.assert_close(run.model.state_dict(), whole.model.state_dict())


def counted(output, target):
    count = (target >= 0).sum()
    return F.cross_entropy(output, target, reduction="sum") / count.clamp(min=1), count


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "changes", [{"batch_size": 2, "gradient_accumulation_steps": 2}, {"loss": counted}], ids=["accumulated", "counted"]
)
def test_a_step_without_labels_is_no_best_loss_for_a_plateau(changes, processes):
    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, 0.1)
        return sgd, ReduceLROnPlateau(sgd, patience=0)

    rows = torch.arange(4).repeat(5)
    data = X[rows], Y[rows].index_fill(0, torch.arange(4, 8), -100)
    run = outsize.fit(make_job(data=data, optimizer=optimizer, **changes), epochs=1, processes=processes)
    without = outsize.fit(make_job(data=(X[:4], Y[:4]), optimizer=optimizer, **changes), steps=4)
    torch.testing.assert_close(run.model.state_dict(), without.model.state_dict())


def test_a_data_loader_gives_the_batches_of_its_sampler():
    order = [5, 5, 0, 11, 3, 2, 7]
    run = outsize.fit(of_loader(DataLoader(TensorDataset(X, Y), 3, sampler=order)), epochs=2)
    assert list(run.losses) == list(outsize.fit(make_job(data=(X[order], Y[order]), batch_size=3), epochs=2).losses)


def test_a_random_sampler_draws_anew_each_epoch_and_resumes(tmp_path):
    loader = outsize.Loader(range(12), 4, sampler=WeightedRandomSampler([1, 0] * 6, 12))
    first, second = (torch.cat(list(loader)) for _ in range(2))
    assert (first.equal(second), bool((first % 2).any())) == (False, False)
    job = of_loader(DataLoader(TensorDataset(X, Y), 4, sampler=WeightedRandomSampler([1, 2] * 6, 12)))
    outsize.fit(job, steps=4, run_dir=tmp_path)
    assert list(outsize.fit(job, steps=8, run_dir=tmp_path).losses) == list(outsize.fit(job, steps=8).losses)


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_a_keras_model_with_named_inputs_trains_as_in_its_own_fit(keras):
    def build():
        keras.utils.set_random_seed(0)
        inputs = {"scan": keras.Input((3,), name="scan"), "age": keras.Input((1,), name="age")}
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(list(inputs.values()))))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    data = {"age": X[:, :1].numpy(), "scan": X[:, 1:].numpy()}, Y[:, None].float().numpy()
    run = outsize.fit(outsize.Job(build(), data, batch_size=4, shuffle=False), epochs=2)
    (own := build()).fit(*data, batch_size=4, shuffle=False, epochs=2, verbose=0)
    torch.testing.assert_close(run.model.get_weights(), own.get_weights())


def test_the_preview_has_the_mask_where_it_is(tmp_path):
    mask = torch.zeros(2, 8, 8, dtype=torch.long)
    mask[:, :4] = 1
    data = torch.rand(2, 1, 8, 8), mask
    job = make_job(model=lambda: nn.Conv2d(1, 2, 1), data=data, validation=data)
    outsize.fit(job, steps=1, run_dir=tmp_path, callbacks=[outsize.Preview()])
    with Image.open(tmp_path / "preview.png") as picture:
        is_coloured = np.ptp(np.asarray(picture), axis=2) > 0
    assert (is_coloured[32:128, 256:512].all(), is_coloured[128:256, :512].any()) == (True, False)


def test_each_of_many_classes_has_its_own_colour_in_the_preview_and_its_legend(tmp_path):
    data = torch.zeros(2, 1, 16, 16), torch.arange(16).expand(2, 16, 16)
    job = make_job(model=lambda: nn.Conv2d(1, 16, 1), data=data, validation=data)
    outsize.fit(job, steps=1, callbacks=[outsize.Preview(tmp_path / "preview.png")])
    with Image.open(tmp_path / "preview.png") as picture:
        pixels = np.asarray(picture)
    legend = np.unique(pixels[256:].reshape(-1, 3), axis=0)
    assert len(np.unique(pixels[128, 256:512], axis=0)) == 16
    assert np.count_nonzero(np.ptp(legend, axis=1)) == 15


@pytest.mark.filterwarnings("ignore")
def test_dynunets_heads_have_the_loss_of_monais_own_wrapper():
    from monai.losses import DeepSupervisionLoss, DiceCELoss
    from monai.networks.nets import DynUNet

    model = DynUNet(2, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [2] * 4, deep_supervision=True)
    scan, mask, loss = torch.randn(1, 1, 16, 16), torch.randint(3, (1, 16, 16)), DiceCELoss(False, True, softmax=True)
    wanted = DeepSupervisionLoss(loss)(list(model(scan).unbind(1)), mask[:, None]).item() / 1.5
    assert outsize.fit(make_job(model=model, data=(scan, mask), loss=loss), steps=1).losses[0] == pytest.approx(wanted)


def test_a_callback_that_evaluates_leaves_the_model_training():
    class Sampling(outsize.Callback):
        def on_train_batch_end(self, progress, logs):
            progress.model.eval()

    job = make_job(model=lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 3)))
    assert list(outsize.fit(job, steps=3, callbacks=[Sampling()]).losses) == list(outsize.fit(job, steps=3).losses)


def test_what_would_silently_train_otherwise_is_refused():
    class Unfreezing(outsize.Callback):
        def on_epoch_end(self, progress, logs):
            progress.model.requires_grad_()

    job = make_job(model=nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)))
    with pytest.raises(ValueError, match=r"Unfreezing has unfrozen .*0\.weight"):
        outsize.fit(job, epochs=2, callbacks=[Unfreezing()])
    with pytest.raises(TypeError, match="two optimizers"):
        outsize.fit(make_job(optimizer=lambda p: [torch.optim.SGD(p[:2]), torch.optim.SGD(p[2:])]), steps=1)


def test_another_folds_sampler_is_another_job(tmp_path):
    def fold(rows):
        return of_loader(DataLoader(TensorDataset(X, Y), 3, sampler=SubsetRandomSampler(rows)))

    outsize.fit(fold(range(6)), steps=1, run_dir=tmp_path)
    assert outsize.fit(fold(range(6)), steps=2, run_dir=tmp_path).step == 2
    with pytest.raises(RunFolderError, match="the sampler's first epoch"):
        outsize.fit(fold(range(6, 12)), steps=2, run_dir=tmp_path)


def test_a_sampler_that_counts_its_own_epochs_resumes(tmp_path):
    class Rotating:
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter(range(self.epoch, self.epoch + 4))

    def job(sampler):
        return of_loader(DataLoader(TensorDataset(X, Y), 2, sampler=sampler))

    outsize.fit(job(sampler := Rotating()), epochs=1, run_dir=tmp_path)
    outsize.fit(job(sampler), steps=5, run_dir=tmp_path)
    order = [row for epoch in range(1, 5) for row in range(epoch, epoch + 4)]
    expected = outsize.fit(make_job(data=(X[order], Y[order]), batch_size=2), epochs=1)
    assert list(outsize.fit(job(Rotating()), steps=8, run_dir=tmp_path).losses) == list(expected.losses)


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("way", ["ignore_class", "mask_zero"])
def test_accumulated_batches_are_one_batch_whatever_labels_keras_leaves_out(keras, way):
    def losses(batch_size, batches):
        keras.utils.set_random_seed(0)
        layers = [keras.Input((4,)), keras.layers.Embedding(5, 4, mask_zero=way == "mask_zero"), keras.layers.Dense(5)]
        loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0 if way == "ignore_class" else None)
        (model := keras.Sequential(layers)).compile(keras.optimizers.SGD(0.5), loss)
        job = outsize.Job(
            model, (tokens, tokens), batch_size=batch_size, gradient_accumulation_steps=batches, shuffle=False
        )
        return outsize.fit(job, steps=2).losses

    tokens = np.array([[1, 0, 0, 0], [2, 2, 0, 0], [3, 4, 3, 4], [4, 3, 1, 0]])
    np.testing.assert_allclose(losses(2, 2), losses(4, 1), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("form", ["lists", "tuple", "series"])
def test_several_inputs_and_targets_are_taken_in_kerass_forms(keras, form):
    def build():
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((3,), name="scan"), keras.Input((), name="age")]
        joined = keras.layers.concatenate([inputs[0], inputs[1][:, None]])
        outputs = [keras.layers.Dense(1)(joined) for _ in range(2)]
        named = {each.name: each for each in inputs}
        model = keras.Model(named if form == "series" else inputs, outputs if form == "lists" else outputs[0])
        model.compile(keras.optimizers.SGD(0.1), ["mse", "mae"] if form == "lists" else "mse")
        return model

    scan, age, y = X[:, 1:].numpy(), X[:, 0].numpy(), Y[:, None].float().numpy()
    data = {
        "lists": ([scan, age], [y, -y]),
        "tuple": ((scan, age), y),
        "series": ({"scan": scan, "age": pd.Series(age)}, y),
    }[form]
    run = outsize.fit(outsize.Job(build(), data, batch_size=12), epochs=2)
    np.testing.assert_allclose(
        run.losses, build().fit(*data, batch_size=12, epochs=2, verbose=0).history["loss"], rtol=1e-5
    )


class Pretrained(nn.Linear):
    """What outsize needs of a model of Hugging Face."""

    config = SimpleNamespace(model_type="linear")

    def forward(self, x, labels):
        return SimpleNamespace(loss=F.cross_entropy(super().forward(x), labels))

    def save_pretrained(self, folder):
        folder.mkdir()
        save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text("{}")


def test_the_pretrained_folder_has_the_last_step_and_loses_no_file_of_the_users(tmp_path):
    class Broken(outsize.Callback):
        def on_train_batch_end(self, progress, logs):
            raise ConnectionError

    job = make_job(model=lambda: Pretrained(4, 3), data={"x": X, "labels": Y}, loss=None)
    (folder := tmp_path / "pretrained").mkdir()
    with pytest.raises(RunFolderError, match="would be overwritten"):
        outsize.fit(job, steps=1, run_dir=tmp_path)
    folder.rmdir()
    outsize.fit(job, steps=1, run_dir=tmp_path)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ConnectionError):
        outsize.fit(job, steps=2, run_dir=tmp_path, callbacks=[Broken()])
    run = outsize.fit(job, steps=2, run_dir=tmp_path)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(run.model.state_dict()))
    assert (folder / "notes.txt").read_text() == "mine"
