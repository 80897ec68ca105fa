import io

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from outsize import Loader, data
from outsize.data import DataError
from outsize.data.formats.images import Encoded, Picture


def photo(path, size=(40, 30), **options):
    """Smooth, and different in each corner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    corners = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [200, 200, 50]]], np.uint8)
    Image.fromarray(corners).resize(size, Image.BILINEAR).save(path, **options)
    return path


def as_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_upright(tmp_path, suffix, orientation):
    path = photo(tmp_path / f"a.{suffix}", exif=turned(orientation))
    with Image.open(path) as image:
        assert torch.equal(data.read_image(path), as_tensor(ImageOps.exif_transpose(image)))


@given(orientation=st.integers(1, 8), seed=st.integers(0, 99), size=st.sampled_from([16, (20, 50), 100]))
def test_a_crop_decoded_small_is_the_crop_of_the_whole(tmp_path_factory, orientation, seed, size):
    path = photo(tmp_path_factory.mktemp("crop") / "a.jpg", (403, 301), exif=turned(orientation), quality=95)
    with Image.open(path) as image:
        ImageOps.exif_transpose(image).save(path.with_suffix(".png"))
    small, whole = (
        next(iter(Loader(data.open(each, size=size, random_crop=True), seed=seed)))["input"]
        for each in (path, path.with_suffix(".png"))
    )
    assert (small - whole).abs().mean() < 0.015


@given(
    options=st.fixed_dictionaries(
        {"subsampling": st.integers(0, 2), "progressive": st.booleans(), "restart_marker_rows": st.integers(0, 2)}
    ),
    corner=st.tuples(st.integers(0, 140), st.integers(0, 40)),
    trailer=st.sampled_from([b"", b"what a phone appends"]),
)
def test_a_jpeg_that_is_decoded_in_part_has_pillows_pixels(options, corner, trailer):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (171, 75, 3), np.uint8))
    noise.save(file := io.BytesIO(), "JPEG", **options)
    (top, left), content = corner, file.getvalue() + trailer
    truth = as_tensor(Image.open(io.BytesIO(content)))[:, top : top + 31, left : left + 33]
    assert torch.equal(Picture(Encoded("a.jpg", content)).pixels(box=(top, left, 31, 33)), truth)
    with pytest.raises(DataError, match="truncated"):
        Picture(Encoded("a.jpg", content[:-200])).pixels(box=(top, left, 31, 33))


def test_class_folders_of_every_kind_of_image(tmp_path):
    photo(tmp_path / "cat/UPPER.JPG", format="JPEG")
    photo(tmp_path / "dog/deeper/b.png", (9, 50))
    Image.new("L", (5, 5), 51).save(tmp_path / "dog/grey.png")
    Image.fromarray(np.full((5, 5), 13107, np.uint16)).save(tmp_path / "dog/grey16.png")
    Image.new("CMYK", (8, 8), (204, 204, 204, 0)).save(tmp_path / "dog/ink.jpg")
    for junk in ("cat/.DS_Store", "cat/._UPPER.JPG", "cat/notes.txt", "README"):
        (tmp_path / junk).write_text("junk")
    pets = data.open(tmp_path, size=(8, 6))
    batch = next(iter(Loader(pets, 8)))
    assert (pets.classes, batch["target"].tolist()) == (["cat", "dog"], [0, 1, 1, 1, 1])
    torch.testing.assert_close(batch["input"][2:], torch.full((3, 3, 8, 6), 0.2), atol=0.005, rtol=0)
    assert data.read_image(tmp_path / "dog/grey16.png").tolist() == [[[13107] * 5] * 5]
    assert torch.equal(
        data.open(tmp_path, size=(8, 6), channels_last=True)[0]["input"], batch["input"][0].movedim(0, -1)
    )
    assert data.open(tmp_path / "*/*.png", classes=["cat", "dog"])[0]["target"] == 1
    with pytest.raises(DataError, match=r"UPPER\.JPG.*b\.png.*cannot be stacked.*`size`"):
        list(Loader(data.open(tmp_path), 2))


def test_resizing_is_pillows(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    image.save(tmp_path / "a.png")
    ours = data.open(tmp_path, size=(20, 30), raw=True)[0]["input"]
    assert (ours.int() - as_tensor(image.resize((30, 20), Image.BILINEAR))).abs().max() <= 1


def test_a_palette_mask_keeps_its_numbers_and_follows_the_crop(tmp_path):
    labels = np.kron(np.arange(16, dtype=np.uint8).reshape(4, 4), np.ones((32, 32), np.uint8))
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    Image.fromarray(labels * 15).save(tmp_path / "images/a.png")
    mask = Image.fromarray(labels)
    mask.putpalette(list(range(200, 248)))
    mask.save(tmp_path / "masks/a_mask.png")
    assert data.open(tmp_path)[0]["target"].tolist() == labels.tolist()
    sample = data.open(tmp_path / "images", masks=tmp_path / "masks", size=64, random_crop=(0.3, 0.5))[0]
    assert ((sample["input"][0] * 17).round() == sample["target"]).float().mean() > 0.9
    photo(tmp_path / "images/b.png")
    with pytest.raises(DataError, match=r"No mask has the name of .*b\.png"):
        data.open(tmp_path)


@pytest.mark.parametrize("damage", [lambda whole: whole[: len(whole) // 2], lambda whole: b"", lambda whole: None])
def test_a_bad_file_is_named_with_its_index_or_skipped(tmp_path, damage):
    paths = [photo(tmp_path / f"{n}.jpg", (200, 200)) for n in range(3)]
    photos, content = data.open(tmp_path, size=8), damage(paths[1].read_bytes())
    paths[1].unlink() if content is None else paths[1].write_bytes(content)
    with pytest.raises(DataError, match=r"(?s)1\.jpg.*sample 1 "):
        list(Loader(photos, 3))
    loader = Loader(photos, 3, on_error="skip")
    assert (len(next(iter(loader))["input"]), loader.report().skipped) == (2, 1)


@pytest.mark.parametrize(
    "content",
    [
        b"a b.png 1\nsub/c.png 0\n",
        b"\xef\xbb\xbfa b.png\t1\r\n\r\n./sub\\c.png\t0",
        b'# Two pets.\npath,label\n"a b.png",1\nsub/c.png , 0,\n',
        "a b.png golden retriever\rsub/c.png cat\r".encode("utf-16"),
    ],
)
def test_a_list_however_it_was_saved(tmp_path, content):
    photo(tmp_path / "a b.png", (4, 4)), photo(tmp_path / "sub/c.png", (5, 5))
    (tmp_path / "list.txt").write_bytes(content)
    assert [(each["input"].shape[1], each["target"]) for each in data.open(tmp_path / "list.txt")] == [(4, 1), (5, 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png 1\nb.png\n", "line 2, has no label"),
        (b"a.png 1\nb.pgn 0\n", "line 2, names no image"),
        (b"a.png 1\nb.png O\n", "numbers or names"),
        (b"a.png 1,5\n", "decimal points"),
        (b"caf\xe9.png 1\n", "`encoding`"),
        (b"", "no samples"),
    ],
)
def test_an_unclear_list_is_refused(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(DataError, match=message):
        data.open(tmp_path / "list.txt")


@pytest.mark.parametrize("names", ["train2017 val2017", "seg_train seg_test", "imagesTr imagesTs", "Train_set dev"])
def test_splits_are_not_taken_for_classes(tmp_path, names):
    for name in names.split():
        photo(tmp_path / name / "a.png")
    with pytest.raises(DataError, match="splits and not classes"):
        data.open(tmp_path)
    assert data.open(tmp_path, classes=names.split()).classes == names.split()


def test_classes_may_be_trains(tmp_path):
    photo(tmp_path / "bullet_train/a.png"), photo(tmp_path / "steam_train/a.png")
    assert data.open(tmp_path).classes == ["bullet_train", "steam_train"]


@given(bands=st.integers(1, 4), dtype=st.sampled_from(["u1", "u2"]), size=st.tuples(*[st.integers(1, 9)] * 2))
@settings(max_examples=30)
def test_a_png_keeps_every_bit(tmp_path_factory, bands, dtype, size):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (*size, bands), dtype)
    (path := tmp_path_factory.mktemp("png") / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    np.testing.assert_array_equal(data.read_image(path), pixels.transpose(2, 0, 1))
    colours = pixels[..., : 3 if bands > 2 else 1] / np.iinfo(dtype).max
    np.testing.assert_allclose(data.open(path, channels_last=True)[0]["input"], colours * np.ones(3), atol=1e-6)


def test_a_deep_ppm_keeps_every_bit(tmp_path):
    pixels = np.arange(1, 19, dtype=">u2").reshape(2, 3, 3) * 1001
    (tmp_path / "a.ppm").write_bytes(b"P6\n3 2\n65535\n" + pixels.astype(">u2").tobytes())
    np.testing.assert_array_equal(data.read_image(tmp_path / "a.ppm"), pixels.transpose(2, 0, 1))


def test_unclear_folders_are_refused(tmp_path):
    photo(tmp_path / "train/cat/a.png"), photo(tmp_path / "val/cat/a.png")
    with pytest.raises(DataError, match="splits and not classes"):
        data.open(tmp_path)
    photo(tmp_path / "train/stray.png")
    with pytest.raises(DataError, match=r"stray\.png lies beside"):
        data.open(tmp_path / "train")
    (tmp_path / "val/cat/loop").symlink_to(tmp_path / "val")
    with pytest.raises(DataError, match="links back"):
        data.open(tmp_path / "val")
    with pytest.raises(DataError, match="does not exist"):
        data.open(tmp_path / "missing")
