"""A predicted mask lies on its input, voxel for voxel, as another library reads both."""

import contextlib
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import Subset

import outsize
from outsize import Augment, Job, fit, load, predict
from outsize.data import DataError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
KEYS = ["input", "target"]


class Threshold(nn.Module):
    """Marks what is brighter than a half."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.gain * torch.cat([0.5 - batch[:, :1], batch[:, :1] - 0.5], 1)


def blobs(shape, seed, side=6):
    """Blocks that no flip or shift leaves alike, and the voxels that lie 2 or more inside one."""
    coarse = np.random.default_rng(seed).integers(0, 2, [-(-size // side) for size in shape], "u1")
    coarse.flat[:2] = 0, 1
    indices = np.indices(shape)
    return coarse[tuple(indices // side)], ((indices % side >= 2) & (indices % side < side - 2)).all(0)


def affine_of(seed, *, is_oblique):
    generator, affine = np.random.default_rng(seed), np.eye(4)
    axes = np.linalg.qr(generator.normal(size=(3, 3)))[0] if is_oblique else generator.permutation(np.eye(3))
    affine[:3, :3] = axes * generator.uniform(1, 2, 3) * generator.choice([-1, 1], 3)
    affine[:3, 3] = generator.uniform(-50, 50, 3)
    return affine


def save_scans(folder, shapes, seed=0, *, is_oblique=True, suffix=".nii.gz"):
    for at, shape in enumerate(shapes):
        for part, dtype in (("images", "f4"), ("masks", "u1")):
            (folder / part).mkdir(exist_ok=True)
            scan = nibabel.Nifti1Image(
                blobs(shape, seed + at)[0].astype(dtype), affine_of(seed + at, is_oblique=is_oblique)
            )
            scan.to_filename(path := folder / part / f"{at}.nii.gz")
            if suffix != ".nii.gz":
                SimpleITK.WriteImage(SimpleITK.ReadImage(path), folder / part / f"{at}{suffix}")
                path.unlink()


def save_images(folder, shapes):
    for at, shape in enumerate(shapes):
        for part, scale in (("images", 255), ("masks", 1)):
            (folder / part).mkdir(exist_ok=True)
            Image.fromarray(blobs(shape, at)[0] * scale).save(folder / part / f"{at}.png")


def trained(folder, data, model=Threshold, **options):
    loss = lambda output, target: F.cross_entropy(output, target.long().reshape(output[:, 0].shape))  # noqa: E731
    job = Job(model, data, loss=loss, optimizer=lambda each: torch.optim.SGD(each, 0.01), **options)
    fit(job, steps=1, run_dir=folder / "run")
    return load(folder / "run", job=job)


def assert_on_scans(folder, shapes, seed=0, suffix=".nii.gz", inputs=".nii.gz", *, is_exact=False):
    for at, shape in enumerate(shapes):
        mask, scan = (SimpleITK.ReadImage(folder / name) for name in (f"out/{at}{suffix}", f"images/{at}{inputs}"))
        for what in ("Size", "Spacing", "Origin", "Direction"):
            np.testing.assert_allclose(*(getattr(each, f"Get{what}")() for each in (mask, scan)), atol=1e-4)
        (truth, is_inside), found = blobs(shape, seed + at), SimpleITK.GetArrayFromImage(mask).T
        np.testing.assert_array_equal(*(each if is_exact else each[is_inside] for each in (found, truth)))
        assert (found == truth).mean() > 0.9


@pytest.mark.slow
@given(
    shapes=st.lists(st.tuples(*[st.integers(7, 21)] * 3), min_size=2, max_size=2),
    seed=st.integers(0, 999),
    is_oblique=st.booleans(),
    opening=st.sampled_from(
        [{}, {"pad": 8}, {"spacing": 0.7, "pad": 4}, {"spacing": (1, 2, 1.5)}, {"size": (24, 19, 30)}]
    ),
    suffixes=st.tuples(*[st.sampled_from([".nii.gz", ".nrrd", ".mha"])] * 2),
)
@settings(max_examples=25)
def test_a_round_trip_of_random_geometry(tmp_path_factory, shapes, seed, is_oblique, opening, suffixes):
    save_scans(folder := tmp_path_factory.mktemp("trip"), shapes, seed, is_oblique=is_oblique, suffix=suffixes[0])
    predictor = trained(folder, outsize.data.open(folder, **opening))
    assert predictor(folder / "images", out=folder / f"out/{{name}}{suffixes[1]}", labels=True) == 2
    assert_on_scans(folder, shapes, seed, suffixes[1], suffixes[0], is_exact=opening.keys() <= {"pad"})
    in_memory = predictor(volume := outsize.data.read_volume(folder / f"images/0{suffixes[0]}"), labels=True)[0]
    written = outsize.data.read_volume(folder / f"out/0{suffixes[1]}")
    assert (torch.equal(in_memory, written.voxels), written.disagreement(volume)) == (True, None)


@given(seed=st.integers(0, 999), factors=st.tuples(*[st.sampled_from([0.5, 1, 1.7, 3])] * 3))
def test_no_resampling_shifts_a_voxel(tmp_path_factory, seed, factors):
    """A linear ramp is its own interpolation, so any shift would show."""
    ramps, path = np.indices((12, 10, 14), "f4").transpose(1, 2, 3, 0), tmp_path_factory.mktemp("ramp") / "a.nii"
    nibabel.Nifti1Image(ramps, affine_of(seed, is_oblique=True)).to_filename(path)
    spacing = np.array(outsize.data.read_volume(path).in_ras().spacing) / factors
    predict(lambda x: x, outsize.data.open(path, spacing=spacing), out=path.with_name("out.nii"))
    found = nibabel.load(path.with_name("out.nii"), mmap=False)
    np.testing.assert_allclose(found.get_fdata()[1:-1, 1:-1, 1:-1], ramps[1:-1, 1:-1, 1:-1], atol=1e-4)
    np.testing.assert_array_equal(found.affine, nibabel.load(path).affine)


def monai_steps(name):
    from monai import transforms as T

    return {
        "resizing": [T.Resized(KEYS, (25, 30, 22), mode=("trilinear", "nearest-exact"))],
        "turning": [T.Flipd(KEYS, 1), T.Rotate90d(KEYS), T.SpatialPadd(KEYS, 25), T.ScaleIntensityd("input")],
        "foreground": [
            T.Spacingd(KEYS, (0.7, 0.8, 0.9), mode=("bilinear", "nearest")),
            T.CropForegroundd(KEYS, "input"),
        ],
        "oblique": [T.Orientationd(KEYS, "LPI"), T.Rotated(KEYS, (0.3, 0, 0.2), False, mode=("bilinear", "nearest"))],
        "guarded patches": [T.RandSpatialCropd(KEYS, 6), T.ResizeWithPadOrCropd(KEYS, 6)],
        "patches": [
            T.Flipd(KEYS, 0),
            T.RandSpatialCropd(KEYS, 6),
            T.RandFlipd(KEYS, 0.9),
            T.RandGaussianNoised("input"),
        ],
    }[name]


@pytest.mark.parametrize("name", ["resizing", "turning", "foreground", "oblique", "patches", "guarded patches"])
@pytest.mark.parametrize("loader", ["outsize", "outsize and a function", "monai"])
def test_monais_transforms_are_undone(tmp_path, name, loader):
    from monai import transforms as T

    save_scans(tmp_path, shapes := [(13, 19, 15), (20, 14, 17)])
    data, start = outsize.data.open(tmp_path), T.EnsureChannelFirstd("target", channel_dim="no_channel")
    if "function" in loader:

        def start(sample):
            return {"input": sample["input"], "target": sample["target"][None]}

    if loader == "monai":
        data = [{"input": str(tmp_path / "images/0.nii.gz"), "target": str(tmp_path / "masks/0.nii.gz")}]
        start = T.LoadImaged(KEYS, ensure_channel_first=True)
    predictor = trained(tmp_path, data, transform=T.Compose([start, *monai_steps(name)]))
    predictor(tmp_path / "images", out=tmp_path / "out/{name}.nii.gz", labels=True)
    assert_on_scans(tmp_path, shapes, is_exact=name == "turning" or "patches" in name)
    if loader == "outsize":  # With no affine of its own.
        assert (predictor(data[0]["input"][None], labels=True)[0] == data[0]["target"]).float().mean() > 0.9


def both(move):
    return lambda sample: sample | {key: move(sample[key]) for key in KEYS}


def resized(sample):
    input = F.interpolate(sample["input"][None], (40, 31), mode="bilinear")[0]
    return {"input": input, "target": F.interpolate(sample["target"][None, None].float(), (40, 31))[0, 0] > 0}


def at_random(draw, change):
    return lambda sample: change(sample) if draw() < 0.5 else sample


def patch(sample):
    top, left = np.random.randint(0, 8, 2)
    return both(lambda grid: grid[..., top : top + 9, left : left + 9])(sample)


def rescaled(sample):
    """Right only if it is given the whole image, whose mean is not that of a patch."""
    return sample | {"input": sample["input"] * (sample["input"].shape[-1] > 9) / sample["input"].max()}


def turned(sample):
    turns = np.random.randint(4)
    return both(lambda grid: grid.rot90(turns, (-2, -1)))(sample)


def with_albumentations():
    import os

    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    steps = A.Compose([A.RandomCrop(9, 9), A.Resize(48, 50), A.HorizontalFlip(), A.OneOf([A.Rotate(), A.Blur()])])

    def transform(sample):
        found = steps(image=sample["input"].movedim(0, -1).numpy(), mask=sample["target"].byte().numpy())
        return found["image"].transpose(2, 0, 1), found["mask"]

    return transform


MOVING = {
    "a flip": lambda: {"transform": both(lambda grid: grid.flip(-1))},
    "a turn and mirrored padding": lambda: {
        "transform": both(
            lambda grid: torch.from_numpy(np.pad(grid.mT, [(0, 0)] * (grid.dim() - 2) + [(3, 5)] * 2, "reflect"))
        )
    },
    "a resize": lambda: {"transform": resized},
    "a random flip": lambda: {"transform": at_random(np.random.rand, both(lambda grid: grid.flip(-2)))},
    "a resize and a random flip": lambda: {
        "transform": lambda each: at_random(np.random.rand, both(lambda grid: grid.flip(-1)))(resized(each))
    },
    "a random patch": lambda: {"transform": patch},
    "scaling and a random patch": lambda: {"transform": lambda each: turned(patch(rescaled(each)))},
    "a little padding": lambda: {"transform": both(lambda grid: F.pad(grid, (1, 0, 1, 1)))},
    "a patch on the device": lambda: {"batch_transform": Augment(crop=9, rotate=30)},
    "a flip on the device": lambda: {"batch_transform": both(lambda grid: grid.flip(-1))},
    "augment": lambda: {"transform": both(lambda grid: grid.flip(-2)), "augment": patch, "validation": 0.4},
    "Albumentations": lambda: {"transform": with_albumentations()},
}


@pytest.mark.parametrize("name", MOVING)
@pytest.mark.filterwarnings("ignore:The `transform` both")
def test_a_transform_is_undone_or_left_out(tmp_path, name):
    save_images(tmp_path, shapes := [(19, 25), (19, 25), (27, 18)])
    trained(tmp_path, outsize.data.open(tmp_path), **MOVING[name]())(
        tmp_path / "images", out=tmp_path / "out/{name}.png", labels=True
    )
    for at, shape in enumerate(shapes):
        with Image.open(tmp_path / f"out/{at}.png") as found:
            (truth, is_inside), mask = blobs(shape, at), np.array(found)
        assert (mask == truth)[is_inside if "resize" in name else ...].all()
        assert (mask == truth).mean() > 0.9


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (both(lambda grid: grid[..., 3:, :]), "cuts off a part"),
        (both(lambda grid: grid.roll(7, -1)), "cannot be undone|cuts off"),
        (lambda sample: resized(patch(rescaled(sample))), "cuts off a part.*`augment`"),
    ],
)
@pytest.mark.filterwarnings("ignore:The `transform` both")
def test_what_cannot_be_undone_is_an_error_at_the_first_file(tmp_path, transform, message):
    save_images(tmp_path, [(19, 25)] * 2)
    with pytest.raises(DataError, match=message):
        trained(tmp_path, outsize.data.open(tmp_path), transform=transform)(
            tmp_path / "images", out=tmp_path / "out/{name}.png", labels=True
        )
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("size", "before", "after"), [(62, 1, 1), (63, 1, 0), (126, 2, 0), (252, 1, 3), (250, -2, -2)])
def test_a_small_pad_or_crop_is_not_taken_for_a_resize(tmp_path, size, before, after):
    mask = torch.rand(size, size) > 0.5
    predictor = trained(
        tmp_path,
        [{"input": mask[None].float(), "target": mask}],
        transform=both(lambda g: F.pad(g, (before, after) * 2)),
    )
    with pytest.raises(DataError, match="cuts off") if before < 0 else contextlib.nullcontext():
        assert torch.equal(predictor(mask[None, None].float(), labels=True)[0].bool(), mask)


def test_a_pack_a_subset_and_a_list_of_files_keep_the_geometry(tmp_path):
    save_scans(tmp_path, shapes := [(13, 19, 15), (20, 14, 17)])
    data = outsize.data.open(tmp_path, spacing=0.8)
    predictor, seen = trained(tmp_path, outsize.data.pack(data, tmp_path / "pack")), []
    predictor.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1:]))
    for inputs in (
        sorted(tmp_path.glob("images/*")),
        Subset(outsize.data.open(tmp_path / "images", spacing=0.8), [0, 1]),
    ):
        predictor(inputs, out=tmp_path / "out/{name}.nii.gz", labels=True)
        assert_on_scans(tmp_path, shapes)
        shutil.rmtree(tmp_path / "out")
    assert seen == [each["input"].shape for each in data] * 2
    halved = outsize.data.pack(data, tmp_path / "halved", transform=lambda each: each | {"input": each["input"] / 2})
    with pytest.raises(DataError, match="Pack these files alike"):
        trained(tmp_path / "out", halved)(tmp_path / "images")


def test_a_random_crop_a_stride_and_a_model_that_halves(tmp_path):
    class Halving(Threshold):
        def forward(self, batch):
            return super().forward(batch + 0 * F.interpolate(F.avg_pool2d(batch, 4), scale_factor=4))

    save_images(tmp_path, [(30, 42)])
    truth, is_inside = blobs((30, 42), 0)
    for number, (opening, options) in enumerate(
        [
            ({"size": 32, "random_crop": True}, {}),
            ({}, {"model": Halving, "batch_transform": Augment(crop=8)}),
        ]
    ):
        (tmp_path / str(number)).mkdir()
        predictor = trained(tmp_path / str(number), outsize.data.open(tmp_path, **opening), **options)
        assert (predictor(tmp_path / "images", labels=True)[0].numpy() == truth)[is_inside].all()
    strided = predict(lambda x: F.avg_pool2d(Threshold()(x), 2), tmp_path / "images", labels=True)
    np.testing.assert_array_equal(strided[0], truth)
    with pytest.raises(DataError, match=r"gives \[28, 40\] for an input of \[30, 42\]"):
        predict(lambda x: Threshold()(x)[..., 1:-1, 1:-1], tmp_path / "images", labels=True)


def test_keras_has_its_channels_last(keras, tmp_path):
    save_scans(tmp_path, shapes := [(13, 19, 15), (20, 14, 17)])
    model = keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Conv3D(2, 1)])
    model.set_weights([np.array([-9.0, 9]).reshape(1, 1, 1, 1, 2), np.array([4.5, -4.5])])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = outsize.data.open(tmp_path, channels_last=True, spacing=0.8)
    fit(job := Job(model, data, transform=both(lambda grid: grid.flip(1))), steps=1, run_dir=tmp_path / "run")
    load(tmp_path / "run", job=job)(tmp_path / "images", out=tmp_path / "out/{name}.nrrd", labels=True)
    assert_on_scans(tmp_path, shapes, suffix=".nrrd")


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii.gz"])
def test_scores_have_a_channel_for_each_class(tmp_path, suffix):
    save_scans(tmp_path, [(7, 8, 9)])
    predict(Threshold(), tmp_path / "images", out=tmp_path / f"out/{{name}}{suffix}")
    scores = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / f"out/0{suffix}"))
    np.testing.assert_array_equal(scores.take(1, 0 if "nii" in suffix else -1).T, blobs((7, 8, 9), 0)[0] - 0.5)


def test_a_stack_gives_a_stack_and_a_pyramid_a_pyramid(tmp_path):
    stack, slide = blobs((7, 20, 13), 0)[0], blobs((600, 520), 1)[0]
    about = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, resolution=(2, 4), metadata=about)
    with tifffile.TiffWriter(tmp_path / "slide.tif") as writer:
        writer.write(slide * 255, tile=(64, 64), subifds=1, resolution=(40, 40), resolutionunit="CENTIMETER")
        writer.write(slide[::2, ::2] * 255, tile=(64, 64), subfiletype=1)
    predict(Threshold(), tmp_path / "*.tif", out=tmp_path / "out/{name}.tif", labels=True)
    predict(Threshold(), tmp_path / "*.tif", out=tmp_path / "scores/{name}.tif")
    with tifffile.TiffFile(tmp_path / "out/stack.tif") as file:
        np.testing.assert_array_equal(file.asarray(), stack)
        assert (file.imagej_metadata["spacing"], file.pages[0].resolution) == (3, (2, 4))
    with tifffile.TiffFile(tmp_path / "out/slide.tif") as file:
        np.testing.assert_equal([level.asarray() for level in file.series[0].levels], [slide, slide[1::2, 1::2]])
        assert file.pages[0].resolution == (40, 40)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "scores/stack.tif")[:, 1], stack - 0.5)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "scores/slide.tif")[1], slide - 0.5)
