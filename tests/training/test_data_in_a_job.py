import dataclasses
import os

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import outsize
from outsize import Job, Loader, data, fit
from outsize.training.evaluation_data import first_sample


def frozen(parameters):
    return torch.optim.SGD(parameters, lr=0)


@pytest.fixture
def pets(tmp_path):
    for n in range(20):
        (folder := tmp_path / "pets" / ["dark", "light"][n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200 + n, 300 - n), (n + 200 * (n % 2),) * 3).save(folder / f"{n}.jpg")
    return tmp_path / "pets"


def test_photos_of_mixed_sizes_train_and_plan(pets):
    job = Job(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2)),
        data.open(pets, size=8),
        batch_size=6,
        validation=0.1,
        batch_transform=outsize.Augment(flip=True),
        loss=F.cross_entropy,
        optimizer=lambda parameters: torch.optim.Adam(parameters, 0.02),
    )
    run = fit(job, epochs=8)
    assert (list(run.validation_losses), run.loading.samples) == (list(range(3, 25, 3)), 8 * 18)
    assert run.validation_losses[24] < 0.7 * run.validation_losses[3]
    plan = outsize.plan(job)
    packed = data.pack(job.data, pets.parent / "pack")
    assert plan.pack_bytes == pytest.approx(sum(file.stat().st_size for file in pets.parent.glob("pack/shard-*")), 0.02)
    assert "packing" in str(plan)
    assert fit(dataclasses.replace(job, data=packed), epochs=8).losses.tolist() == run.losses.tolist()


def test_a_keras_model_takes_channels_last(pets):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(2, 8), keras.layers.Flatten()])
    photos = data.open(pets, size=8, channels_last=True)
    run = fit(Job(model, photos, batch_size=20, loss=F.cross_entropy, optimizer=torch.optim.Adam), steps=9)
    assert run.losses[-1] < run.losses[0]


def test_padding_is_left_out_of_any_loss(tmp_path):
    for n, shape in enumerate([(5, 6, 7), (9, 3, 4)]):
        for folder, voxels in (("images", np.random.default_rng(n).random(shape)), ("masks", np.ones(shape))):
            (tmp_path / folder).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / folder / f"{n}.nii")
    model = nn.Conv3d(1, 1, 1)

    def loss(output, target):
        return F.mse_loss(output[:, 0], target.float())

    job = Job(model, data.open(tmp_path, pad=8), batch_size=2, loss=loss, optimizer=frozen)
    outputs = torch.cat([model(scan["input"]).flatten() for scan in data.open(tmp_path)])
    assert fit(job, steps=1).losses[0] == pytest.approx((outputs - 1).square().mean().item())
    assert outsize.plan(job).fits
    wrapped = dataclasses.replace(job, data=torch.utils.data.Subset(job.data, [1, 0]))
    assert fit(wrapped, steps=1).losses[0] == pytest.approx((outputs - 1).square().mean().item())


def scans_of(folder, *masks):
    for n, mask in enumerate(masks):
        noisy = mask + np.random.default_rng(n).normal(0, 0.4, mask.shape)
        for part, voxels in (("images", noisy), ("masks", mask.astype("u1"))):
            (folder / part).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / part / f"{n}.nii")
    return data.open(folder, pad=4)


def labels(shape, classes, seed=0):
    return np.random.default_rng(seed).choice(classes, shape)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["weights and ignored labels", "Dice of the batch"])
def test_a_loss_over_all_points_of_a_batch_is_that_with_padding_too(tmp_path, kind):
    from monai.losses import DiceLoss

    loss = nn.CrossEntropyLoss(torch.tensor([0.1, 1, 1]), ignore_index=2)
    loss = DiceLoss(to_onehot_y=True, softmax=True, batch=True) if "Dice" in kind else loss
    scans = scans_of(tmp_path, labels((5, 6, 7), [0, 1, 2]), labels((3, 9, 2), [0, 2, 2]), labels((2, 2, 2), [2]))
    model = nn.Conv3d(1, 3, 1)
    outputs = torch.cat([model(each["input"]).flatten(1) for each in scans], 1)[None]
    targets = torch.cat([each["target"].flatten() for each in scans])[None]
    expected = loss(outputs, targets[None] if "Dice" in kind else targets).item()
    assert fit(Job(model, scans, batch_size=3, loss=loss, optimizer=frozen), steps=1).losses == pytest.approx(
        [expected]
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scans_scores_do_not_depend_on_its_batch_and_an_absent_class_has_none(tmp_path):
    from monai.metrics import DiceMetric

    scans = scans_of(tmp_path, labels((4, 4, 4), [0, 1]), labels((12, 12, 12), [0, 1]))
    model = nn.Sequential(nn.InstanceNorm3d(1), nn.Conv3d(1, 3, 1))
    metrics = {"dice": DiceMetric(False, "mean_batch", return_with_label=["a", "b"])}
    job = Job(model, scans, validation=scans, loss=F.cross_entropy, metrics=metrics, optimizer=frozen)
    alone, together = (fit(dataclasses.replace(job, batch_size=size), steps=1).metrics for size in (1, 2))
    assert together == pytest.approx(alone, nan_ok=True)
    assert np.isnan([alone["dice.a"], alone["dice.b"]]).tolist() == [False, True]


def test_a_validations_cross_entropy_is_a_mean_over_all_its_labels():
    model, inputs, targets = nn.Conv1d(1, 3, 1), torch.randn(4, 1, 9), torch.randint(3, (4, 9))
    targets[:2, 1:] = -100
    job = Job(
        model, (inputs, targets), validation=(inputs, targets), batch_size=2, loss=F.cross_entropy, optimizer=frozen
    )
    assert fit(job, steps=1).metrics["loss"] == pytest.approx(F.cross_entropy(model(inputs), targets).item())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_mask_that_monai_would_move_in_another_way_than_its_scan_is_refused(tmp_path):
    from monai import transforms

    scans, flip = scans_of(tmp_path, labels((4, 4, 4), [0, 1])), transforms.RandFlipd(["input", "target"], 1, 0)
    with pytest.raises(data.DataError, match="RandFlipd has taken the mask's first axis for channels"):
        list(Loader(scans, transform=flip))
    with pytest.raises(ValueError, match="Put `EnsureChannelFirstd"):
        list(Loader(scans, transform=transforms.Spacingd(["input", "target"], 2)))
    mended = transforms.Compose([transforms.EnsureChannelFirstd("target", channel_dim="no_channel"), flip])
    assert next(iter(Loader(scans, transform=mended)))["target"][0, 0].equal(scans[0]["target"].flip(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("way", ["transform", "augment", "pack"])
def test_monai_moves_an_opened_scan_as_it_moves_one_that_it_has_loaded(tmp_path, way):
    from monai import transforms as T

    keys, files = ["input", "target"], {"input": tmp_path / "images/0.nii", "target": tmp_path / "masks/0.nii"}
    for file in files.values():
        file.parent.mkdir()
        nibabel.Nifti1Image(labels((12, 10, 4), [0, 1]).astype("u1"), np.diag([0.5, 1, 3, 1])).to_filename(file)
    steps = [T.Spacingd(keys, 1.5, mode=("bilinear", "nearest")), T.Orientationd(keys, "SRA")]
    expected = T.Compose([T.LoadImaged(keys, ensure_channel_first=True), *steps])(files)
    scans, transform = data.open(tmp_path), T.Compose([T.EnsureChannelFirstd(keys), *steps])
    if way == "pack":
        found = data.pack(scans, tmp_path / "pack", transform=transform)[0]
    else:
        job = Job(nn.Conv3d(1, 2, 1), scans, loss=F.cross_entropy, optimizer=frozen, **{way: transform})
        found = first_sample(job.loading[0], job.loading[0].transform)
    assert found["input"].shape == (1, 7, 5, 7)
    for key in keys:
        np.testing.assert_allclose(found[key].numpy(), expected[key].numpy(), atol=1e-5)
    np.testing.assert_allclose(found["affine"], expected["input"].affine)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_padded_heads_weigh_by_their_labels(tmp_path):
    class Heads(nn.Conv3d):
        deep_supervision = True

        def forward(self, scans):
            return super().forward(scans).unflatten(1, (2, 3))

    scans, model = scans_of(tmp_path, labels((5, 6, 7), [0, 1]), labels((3, 9, 8), [0, 2, 2, 2])), Heads(1, 6, 1)
    outputs = torch.cat([model(each["input"][None]).flatten(3) for each in scans], 3)
    targets, loss = torch.cat([each["target"].flatten() for each in scans])[None], nn.CrossEntropyLoss(ignore_index=2)
    expected = (2 * loss(outputs[:, 0], targets) + loss(outputs[:, 1], targets)).item() / 3
    job = Job(model, scans, batch_size=2, loss=loss, optimizer=frozen)
    assert fit(job, steps=1).losses == pytest.approx([expected])


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("framework", ["torch", "keras"])
@pytest.mark.parametrize(("size", "steps"), [(3, 1), (2, 2), (1, 3)])
def test_padded_scans_weigh_by_their_labels_however_they_are_batched(tmp_path, keras, framework, size, steps):
    scans = scans_of(tmp_path, labels((5, 6, 7), [0, 1]), labels((3, 9, 8), [0, 2, 2, 2]), labels((2, 2, 2), [2]))
    model, loss, optimizer, channels = nn.Conv3d(1, 3, 1), nn.CrossEntropyLoss(ignore_index=2), frozen, 1
    if framework == "keras":
        scans, channels = data.open(tmp_path, pad=4, channels_last=True), -1
        model = keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Conv3D(3, 1)])
        loss, optimizer = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=2), keras.optimizers.SGD(0.0)
    outputs = torch.cat([model(each["input"][None]).movedim(channels, -1).reshape(-1, 3) for each in scans])
    expected = F.cross_entropy(outputs, torch.cat([each["target"].flatten() for each in scans]), ignore_index=2).item()
    options = {"batch_size": size, "gradient_accumulation_steps": steps, "optimizer": optimizer}
    run = fit(Job(model, scans, validation=scans, loss=loss, **options), steps=1)
    assert [*run.losses, run.metrics["loss"]] == pytest.approx([expected] * 2, rel=1e-5)


def cubic_by_hand(sample):
    return sample | {key: sample[key].repeat_interleave(4, -1) for key in ("input", "target")}


def cubic_by_monai(sample):
    from monai.transforms import EnsureChannelFirstd, Spacingd

    return Spacingd(["input", "target"], 1, mode="nearest")(EnsureChannelFirstd("target")(sample))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("resample", [cubic_by_hand, cubic_by_monai])
def test_a_ball_that_a_transform_has_resampled_stays_a_ball_as_it_turns(tmp_path, resample):
    pytest.importorskip("monai")
    ball = np.linalg.norm((np.indices((48, 48, 12)).T - [23.5, 23.5, 5.5]) * [1, 1, 4], axis=3).T < 14
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
        nibabel.Nifti1Image(ball.astype("u1"), np.diag([1, 1, 4, 1])).to_filename(tmp_path / part / "0.nii")
    (still,) = Loader(scans := data.open(tmp_path), transform=resample)
    assert still["target"].shape[-1] >= 45
    for seed in range(3):
        (turned,) = Loader(scans, transform=resample, batch_transform=outsize.Augment(rotate=30), seed=seed)
        assert (turned["target"] * still["target"]).sum() > 0.88 * still["target"].sum()


def test_scores_that_are_nan_get_no_label():
    with pytest.raises(data.DataError, match="scores have NaN"):
        outsize.predict(nn.Conv1d(1, 2, 1), torch.tensor([[[0, 1, torch.nan]]]), labels=True)


def test_held_out_samples_are_never_trained_on_and_their_loss_is_a_mean_over_samples():
    seen = {True: [], False: []}

    def step(model, batch):
        seen[model.training] += batch.tolist()
        return batch.double().mean() + 0 * model.weight.sum()

    run = fit(Job(nn.Linear(1, 1), range(50), step=step, batch_size=4, validation=0.2, optimizer=frozen), epochs=2)
    assert sorted(seen[True] + seen[False]) == sorted([*range(50)] * 2)
    assert seen[False][:10] == seen[False][10:] != list(range(10))
    assert run.validation_losses == pytest.approx({10: np.mean(seen[False]), 20: np.mean(seen[False])})
    assert run.model.training


def test_validating_changes_nothing_about_the_training():
    rows = [(torch.randn(3), torch.randn(1)) for _ in range(8)]

    def losses(**options):
        def model():
            return nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))

        return fit(
            Job(model, rows, batch_size=4, loss=F.mse_loss, optimizer=torch.optim.Adam, **options), epochs=3
        ).losses

    assert losses().tolist() == losses(validation=rows[:3]).tolist()


def test_a_job_takes_a_stream_or_a_loader():
    def stream():
        yield from ((torch.ones(1), torch.ones(1)) for _ in range(7))

    options = {"loss": F.mse_loss, "optimizer": frozen}
    run = fit(job := Job(nn.Linear(1, 1), stream, batch_size=2, **options), epochs=2)
    assert (run.step, run.stop_reason, outsize.plan(job).epoch_seconds) == (8, "epochs", None)
    assert fit(Job(nn.Linear(1, 1), Loader(stream, 2, drop_last=True), **options), epochs=2).step == 6
    with pytest.raises(TypeError, match="give `batch_size` to that"):
        Job(nn.Linear(1, 1), Loader(stream), batch_size=2, **options)
    with pytest.raises(ValueError, match="data of its own"):
        Job(nn.Linear(1, 1), stream, validation=0.1, **options)
    once = stream()
    with pytest.raises(ValueError, match="no batch in epoch 2"):
        fit(Job(nn.Linear(1, 1), lambda: once, **options), epochs=2)


def test_a_module_as_the_transform_is_in_evaluation_mode_for_the_validation_alone():
    def step(model, batch):
        return batch.eq(0).float().mean() + 0 * model.weight.sum()

    job = Job(nn.Linear(1, 1), torch.ones(8, 50), step=step, transform=nn.Dropout(), validation=0.5, optimizer=frozen)
    run = fit(job, epochs=2)
    assert (run.metrics["loss"], min(run.losses) > 0) == (0, True)


def test_a_pair_of_like_arrays_is_not_taken_for_two_samples():
    with pytest.raises(ValueError, match="columns or samples"):
        Job(nn.Linear(2, 2), (torch.ones(9, 2), torch.zeros(9, 2)), step=print, optimizer=frozen)
