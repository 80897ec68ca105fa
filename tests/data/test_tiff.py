"""Against tifffile's and Pillow's writers."""

import numpy as np
import pytest
import tifffile
import torch
from fresh_process import run
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from outsize import data
from outsize.data import DataError
from outsize.data.formats import tiff

TYPES = st.sampled_from("u1 i1 u2 i2 u4 i4 f2 f4 f8".split())


def noise(shape, dtype):
    return np.random.default_rng(0).integers(0, 256, (*shape, np.dtype(dtype).itemsize), "u1").view(dtype)[..., 0]


@given(
    dtype=TYPES,
    size=st.tuples(*[st.integers(2, 40)] * 2),
    bands=st.sampled_from([1, 2, 3, 4, 7]),
    is_planar=st.booleans(),
    is_large=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "compression": st.sampled_from([None, None, "lzw", "zlib", "zstd", "packbits"]),
            "tile": st.sampled_from([None, (16, 16)]),
            "rowsperstrip": st.sampled_from([None, 3]),
        }
    ),
)
@settings(max_examples=100)
def test_every_bit_comes_back(tmp_path_factory, dtype, size, bands, is_planar, is_large, options):
    pixels, path = noise((bands, *size), dtype), tmp_path_factory.mktemp("tiff") / "a.tif"
    stored = pixels[0] if bands == 1 else pixels if is_planar else pixels.transpose(1, 2, 0)
    layout = {"planarconfig": "separate" if is_planar else "contig"} if bands > 1 else {}
    tifffile.imwrite(path, stored, photometric="rgb" if bands == 3 else "minisblack", **layout, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiff, "_BY_SEGMENTS_FROM", 0 if is_large else 2**30)
        patch.setattr(tiff, "_PIECE_BYTES", 1000)
        np.testing.assert_array_equal(data.read_image(path).numpy(), pixels, strict=True)
        found = data.open(path, raw=True)[0]["input"].numpy()
    np.testing.assert_array_equal(found, pixels.repeat(3, 0) if bands == 1 else pixels)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("P", "tiff_lzw"),
        ("CMYK", None),
        ("RGB", "jpeg"),
        ("RGBA", None),
        ("LA", None),
        ("YCbCr", None),
    ],
)
def test_colours_are_those_that_pillow_shows(tmp_path, mode, compression):
    image = Image.fromarray(noise((3, 4, 3), "u1")).resize((40, 30), Image.BILINEAR).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    with Image.open(tmp_path / "a.tif") as saved:
        for channels, wanted in {1: "L", 3: "RGB", 4: "RGBA"}.items():
            truth = (saved if compression else image).convert("RGBA").convert(wanted)
            found = data.open(tmp_path, raw=True, channels=channels, channels_last=True)[0]["input"]
            np.testing.assert_allclose(found.squeeze().int(), np.array(truth), atol=1)


def test_white_may_be_zero(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, 1000]], "u2"), photometric="miniswhite")
    assert data.read_image(tmp_path / "a.tif").tolist() == [[[65535, 64535]]]


@given(
    dtype=st.sampled_from(["u1", "u2", "f4"]),
    shape=st.tuples(st.integers(2, 6), st.integers(1, 3), st.integers(5, 9), st.integers(5, 9)),
    kind=st.sampled_from(["imagej", "ome"]),
    byteorder=st.sampled_from("<>"),
)
@settings(max_examples=20)
def test_a_stack_is_a_scan_with_its_spacing(tmp_path_factory, dtype, shape, kind, byteorder):
    stack, path = noise(shape, dtype), tmp_path_factory.mktemp("stack") / "a.tif"
    about = {"spacing": 3, "unit": "um", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}
    options = {"photometric": "minisblack", "resolution": (2, 4), "byteorder": byteorder, kind: True}
    tifffile.imwrite(path, stack, metadata={"axes": "ZCYX", **about}, **options)
    volume = data.read_volume(path)
    np.testing.assert_allclose(volume.spacing, [0.0005, 0.00025, 0.003])
    np.testing.assert_array_equal(volume.voxels.reshape(*volume.voxels.shape[:3], -1), stack.transpose(3, 2, 0, 1))
    np.testing.assert_array_equal(data.read_image(path), stack.swapaxes(0, 1))
    np.testing.assert_array_equal(data.open(path, raw=True)[0]["input"], stack.transpose(1, 3, 2, 0))


def test_pages_make_a_stack_however_they_were_written(tmp_path):
    stack = noise((5, 6, 7), "u1")
    pages = list(map(Image.fromarray, stack))
    pages[0].save(tmp_path / "pillow.tif", save_all=True, append_images=pages[1:])
    tifffile.imwrite(tmp_path / "whole.tif", stack)
    tifffile.imwrite(tmp_path / "channels.tif", stack, imagej=True, metadata={"axes": "CYX"})
    for page in stack:
        tifffile.imwrite(tmp_path / "appended.tif", page, append=True)
    for name in ("pillow", "whole", "appended"):
        np.testing.assert_array_equal(data.read_volume(tmp_path / f"{name}.tif").voxels, stack.T)
    np.testing.assert_array_equal(data.read_image(tmp_path / "channels.tif"), stack)


def test_a_stack_and_its_mask_line_up(tmp_path):
    stack, about = noise((5, 5, 5), "u1"), {"axes": "ZYX", "spacing": 3, "unit": "um"}
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for name in "ab":
        tifffile.imwrite(tmp_path / f"images/{name}.tif", stack, imagej=True, metadata=about)
    tifffile.imwrite(tmp_path / "images/c.tif", stack[0])
    np.save(tmp_path / "masks/a.npy", stack > 200)
    tifffile.imwrite(tmp_path / "masks/b.tif", stack > 200)
    tifffile.imwrite(tmp_path / "masks/c.tif", stack[0] > 200)
    for sample in data.open(tmp_path, raw=True):
        assert torch.equal(sample["input"][0] > 200, sample["target"].bool())


def test_a_page_that_was_taken_out_of_a_stack(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", stack := noise((5, 60, 70), "u1"), imagej=True, metadata={"axes": "ZYX"})
    for compression in (None, "tiff_lzw"):
        with Image.open(tmp_path / "stack.tif") as image:
            image.save(tmp_path / "page.tif", compression=compression)
        np.testing.assert_array_equal(data.read_image(tmp_path / "page.tif"), stack[:1])


def test_a_pyramid_is_read_at_the_level_that_suffices(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for side, options in {128: {"subifds": 2}, 64: {"subfiletype": 1}, 32: {"subfiletype": 1}}.items():
            writer.write(np.full((side, side, 3), side, "u1"), tile=(16, 16), **options)
        writer.write(np.zeros((9, 20), "u1"))  # The slide's label.
    assert data.read_image(tmp_path / "a.tif").shape == (3, 128, 128)
    assert [data.open(tmp_path, size=size, raw=True)[0]["input"].max() for size in (100, 64, 33, 8)] == [
        128,
        64,
        64,
        32,
    ]


@pytest.mark.parametrize("shape", [(40, 50), (6, 40, 50)])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"imagej": True}, {"tile": (16, 16)}])
def test_a_tiff_that_is_cut_short_names_itself(tmp_path, shape, options):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(shape, "u2"), **options)
    whole = path.read_bytes()
    for size in (4, 100, len(whole) // 2):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"a\.tif cannot be read"):
            data.read_image(path)


def test_separate_images_and_bands_that_are_no_colours_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((5, 6, 7), "u1"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(DataError, match="7 bands"):
        data.open(tmp_path / "a.tif", channels=1)[0]
    tifffile.imwrite(tmp_path / "a.tif", noise((50, 60), "u1"), append=True)
    with pytest.raises(DataError, match="2 separate images"):
        data.read_image(tmp_path / "a.tif")


@pytest.mark.slow
def test_a_file_is_read_inside_the_limit_or_refused_by_its_name(tmp_path):
    pixels = (np.arange(12_000, dtype="u2")[:, None] + np.arange(9000, dtype="u2")) // 100
    tifffile.imwrite(tmp_path / "tiles.tif", pixels, tile=(512, 512), compression="zstd")
    tifffile.imwrite(tmp_path / "stack.tif", pixels.reshape(12, 1000, 9000), compression="zstd")
    code = """
    import imagecodecs, tifffile
    base = start_measuring()
    with outsize.budget("+120MiB"):
        total = sum(part.long().sum().item() for part in outsize.data.read_image("tiles.tif")[0].split(100))
        try:
            outsize.data.read_volume("stack.tif")
        except outsize.BudgetError as error:
            answer(used=status("VmHWM") - base, total=total, error=str(error))
    """
    found = run(code, tmp_path)
    assert (found["total"], "stack.tif" in found["error"]) == (pixels.sum(), True)
    assert found["used"] <= 120 * 2**20 < torch.from_numpy(pixels).nbytes
