import json
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize import Loader, data
from outsize.data import DataError

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


def save(path, voxels=VOXELS, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.hdr"])
@pytest.mark.parametrize("version", ["Nifti1", "Nifti2"])
def test_nifti_is_read_as_nibabel_reads_it(tmp_path, name, version):
    kind = getattr(nibabel, version + ("Pair" if name.endswith("hdr") else "Image"))
    image = kind(np.stack([VOXELS * 0.37 - 5] * 2, -1), np.diag([-2, 3, 1, 1]), kind.header_class(endianness=">"))
    image.set_data_dtype(">i2")
    image.to_filename(tmp_path / name)
    volume, truth = data.read_volume(tmp_path / name), nibabel.load(tmp_path / name)
    np.testing.assert_allclose(volume.voxels, truth.get_fdata(), atol=1e-5)
    np.testing.assert_array_equal(volume.affine, truth.affine)


@given(order=st.permutations(range(3)), signs=st.tuples(*[st.sampled_from([-1.5, 2])] * 3))
def test_a_record_is_turned_to_ras_as_nibabel_would(tmp_path_factory, order, signs):
    path = save(tmp_path_factory.mktemp("ras") / "a.nii", affine=np.diag([*signs, 1])[:, [*order, 3]])
    record, truth = data.open(path)[0], nibabel.as_closest_canonical(nibabel.load(path))
    np.testing.assert_array_equal(record["input"][0], truth.get_fdata())
    np.testing.assert_allclose(record["affine"], truth.affine)


def test_resampling_keeps_each_point_in_its_place(tmp_path):
    millimetres = np.indices((10, 12, 8))[0] * 2.0 + 7
    affine = np.array([[2, 0, 0, 7], [0, 1, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1.0]])
    record = data.open(save(tmp_path / "a.nii", millimetres, affine), spacing=1)[0]
    assert record["input"].shape == (1, 20, 12, 24)
    places = record["affine"][0, 0] * torch.arange(20) + record["affine"][0, 3]
    torch.testing.assert_close(record["input"][0, 1:-1, 3, 3], places[1:-1].float())


def test_the_decathlon_layout_pairs_pads_and_checks_affines(tmp_path):
    for name, voxels in (("a", VOXELS), ("b", VOXELS[:3, :, :2])):
        save(tmp_path / f"imagesTr/{name}.nii.gz", voxels), save(tmp_path / f"labelsTr/{name}.nii.gz", voxels % 2)
    pairs = [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in "ba"]
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"1": "odd", "0": "even"}, "training": pairs}))
    scans = data.open(tmp_path, pad=4, channels_last=True)
    batch = next(iter(Loader(scans, 2)))
    assert (scans.classes, batch["input"].shape) == (["even", "odd"], (2, 4, 8, 8, 1))
    is_real = batch["target"] != -100
    assert is_real.sum((1, 2, 3)).tolist() == [30, 120]
    assert torch.equal(batch["input"][..., 0][is_real].long() % 2, batch["target"][is_real])

    flipped = np.array([[-1, 0, 0, 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    save(tmp_path / "labelsTr/a.nii.gz", VOXELS[::-1], flipped)
    assert scans[1]["target"].tolist() == VOXELS.tolist()
    save(tmp_path / "labelsTr/a.nii.gz", VOXELS, np.diag([1, 1, 1.2, 1]))
    with pytest.raises(DataError, match=r"imagesTr/a.*labelsTr/a.*1\.2 mm apart"):
        scans[1]


def test_a_damaged_scan_is_named(tmp_path):
    path = save(tmp_path / "a.nii.gz")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match=r"a\.nii\.gz cannot be read as NIfTI"):
        data.read_volume(path)


def save_series(folder, heights, series="1.2.3", suffix=".dcm"):
    """Slice n holds n, its own row and its own column. Names and numbers run against the positions."""
    folder.mkdir(parents=True, exist_ok=True)
    for n, height in enumerate(heights):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SeriesInstanceUID, file.InstanceNumber = pydicom.uid.CTImageStorage, series, 50 - n
        file.set_pixel_data((np.indices((3, 4))[0] * 10 + np.arange(4)).astype(np.int16), "MONOCHROME2", 16)
        file.ImagePositionPatient, file.ImageOrientationPatient = [5, 6, height], [1, 0, 0, 0, 1, 0]
        file.PixelSpacing, file.RescaleSlope, file.RescaleIntercept = [2, 0.5], 1, 100 * n
        file.save_as(folder / f"{series[-1]}{50 - n}{suffix}", enforce_file_format=True)


def test_dicom_slices_go_by_position_and_series_stay_apart(tmp_path):
    save_series(tmp_path, [10, 13, 16])
    volume = data.read_volume(tmp_path)
    column, row, height = np.indices((4, 3, 3))
    assert volume.voxels.tolist() == (column + 10 * row + 100 * height).tolist()
    assert (volume.affine @ [1, 1, 1, 1]).tolist() == [-5.5, -8, 13, 1]
    save_series(tmp_path, [0, 1], series="1.2.4", suffix="")
    assert [each["input"].shape[3] for each in data.open(tmp_path)] == [3, 2]
    with pytest.raises(DataError, match="2 DICOM series"):
        data.read_volume(tmp_path)


@pytest.mark.parametrize(("heights", "message"), [([0, 1, 3], "from 1 to 2 mm apart"), ([0, 1, 1], "there twice")])
def test_an_uneven_series_is_refused(tmp_path, heights, message):
    save_series(tmp_path, heights)
    with pytest.raises(DataError, match=message):
        data.read_volume(tmp_path)


TYPES = st.sampled_from("u1 i1 u2 i2 u4 i4 u8 i8 f4 f8".split())
SHAPES = st.tuples(*[st.integers(1, 5)] * 3)


def noise(shape, dtype):
    return (np.random.default_rng(0).normal(size=shape) * 40).clip(0 if dtype[0] == "u" else -127, 127).astype(dtype)


def oblique(seed):
    generator, affine = np.random.default_rng(seed), np.eye(4)
    affine[:3, :3] = np.linalg.qr(generator.normal(size=(3, 3)))[0] * generator.uniform(0.5, 3, 3)
    affine[:3, 3] = generator.uniform(-50, 50, 3)
    return affine


@given(
    shape=SHAPES, dtype=TYPES, order=st.sampled_from("<>"), seed=st.integers(0, 99), times=st.sampled_from([(), (2,)])
)
@settings(max_examples=30)
def test_nifti_of_any_type_and_byte_order(tmp_path_factory, shape, dtype, order, seed, times):
    voxels, path = noise((*shape, *times), dtype), tmp_path_factory.mktemp("nii") / "a.nii.gz"
    nibabel.Nifti1Image(voxels, oblique(seed), nibabel.Nifti1Header(endianness=order), dtype=dtype).to_filename(path)
    volume = data.read_volume(path)
    np.testing.assert_array_equal(volume.voxels.numpy(), voxels, strict=True)
    np.testing.assert_allclose(volume.affine, oblique(seed), atol=1e-4)


@given(
    shape=SHAPES,
    dtype=TYPES,
    suffix=st.sampled_from(["nrrd", "nhdr", "mha", "mhd"]),
    is_compressed=st.booleans(),
    channels=st.sampled_from([(), (3,)]),
    seed=st.integers(0, 99),
)
@settings(max_examples=40)
def test_what_itk_writes_lies_where_itk_says(tmp_path_factory, shape, dtype, suffix, is_compressed, channels, seed):
    voxels, affine = noise((*shape, *channels), dtype), oblique(seed)
    image = SimpleITK.GetImageFromArray(voxels.swapaxes(0, 2), isVector=bool(channels))
    image.SetSpacing(spacing := np.linalg.norm(affine[:3, :3], axis=0))
    image.SetDirection((affine[:3, :3] / spacing).ravel()), image.SetOrigin(affine[:3, 3])
    SimpleITK.WriteImage(image, path := tmp_path_factory.mktemp("itk") / f"a.{suffix}", is_compressed)
    volume = data.read_volume(path)
    np.testing.assert_array_equal(volume.voxels.numpy(), voxels, strict=True)
    in_lps = image.TransformIndexToPhysicalPoint([1, 2, 3])
    np.testing.assert_allclose((volume.affine @ [1, 2, 3, 1])[:3] * [-1, -1, 1], in_lps, atol=1e-6)


def test_big_endian_scans_in_other_spaces_and_units(tmp_path):
    body = VOXELS.astype(">i2").tobytes("F")
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nspace: RAS\nsizes: 4 5 6\nendian: big\nencoding: raw\n"
    nrrd += 'space directions: (1,0,0) (0,2,0) (0,0,3)\nspace units: "cm" "cm" "cm"\nspace origin: (1,2,3)\n\n'
    mha = "NDims = 3\nDimSize = 4 5 6\nElementType = MET_SHORT\nElementByteOrderMSB = True\nOffset = -10 -20 30\n"
    mha += "ElementSpacing = 10 20 30\nTransformMatrix = -1 0 0 0 -1 0 0 0 1\nElementDataFile = LOCAL\n"
    for name, header in {"a.nrrd": nrrd, "a.mha": mha}.items():
        (tmp_path / name).write_bytes(header.encode() + body)
        volume = data.read_volume(tmp_path / name)
        assert (volume.voxels.tolist(), (volume.affine @ np.ones(4)).tolist()) == (VOXELS.tolist(), [20, 40, 60, 1])
        (tmp_path / name).write_bytes(header.encode() + body[:-9])
        with pytest.raises(DataError, match=f"{name} cannot be read"):
            data.read_volume(tmp_path / name)


@pytest.mark.parametrize(("dtype", "most"), [("int16", 4), ("uint8", 4), ("uint8", 117)])
def test_a_mask_that_was_saved_with_a_scale_has_whole_labels(tmp_path, dtype, most):
    save(tmp_path / "images/a.nii")
    (tmp_path / "masks").mkdir()
    for labels, kind in [((VOXELS % (most + 1)).astype("f4"), torch.int64), (VOXELS / 119, torch.float32)]:
        nibabel.Nifti1Image(labels, np.eye(4), dtype=dtype).to_filename(tmp_path / "masks/a.nii")
        assert nibabel.load(tmp_path / "masks/a.nii").dataobj.slope != 1
        torch.testing.assert_close(data.open(tmp_path)[0]["target"], torch.tensor(labels).to(kind), atol=0.01, rtol=0)


def dicom_file(path, pixels, kind="MONOCHROME2", bits=16, **tags):
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, kind, bits)
    file.update({"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage, "SeriesInstanceUID": "1.2.3"} | tags)
    file.save_as(path, enforce_file_format=True)
    return path


@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2"]),
    spare_bits=st.integers(0, 1),
    kind=st.sampled_from(["MONOCHROME1", "MONOCHROME2"]),
    syntax=st.sampled_from(["ImplicitVRLittleEndian", "DeflatedExplicitVRLittleEndian", "RLELossless"]),
)
@settings(max_examples=24)
def test_a_dicom_image_has_the_values_that_itk_reads(tmp_path_factory, dtype, spare_bits, kind, syntax):
    bits = 8 if dtype[1] == "1" else 16 - 4 * spare_bits * (dtype == "u2")  # ITK cannot invert fewer signed bits.
    file = pydicom.dcmread(
        path := dicom_file(tmp_path_factory.mktemp("dcm") / "a.dcm", noise((4, 6), dtype), kind, bits)
    )
    truth = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))
    if syntax == "RLELossless":
        file.compress(pydicom.uid.RLELossless)
    file.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    file.save_as(path, enforce_file_format=True)
    np.testing.assert_array_equal(data.read_volume(path).voxels.numpy().T, truth)


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("name", ["rtdose.dcm", "rtdose_expb.dcm", "examples_palette.dcm"])
def test_pydicoms_own_samples(name):
    file = pydicom.dcmread(path := Path(pydicom.__file__).parent / "data/test_files" / name)
    volume = data.read_volume(path)
    if "dose" in name:
        np.testing.assert_allclose(volume.voxels.numpy().T, file.pixel_array * float(file.DoseGridScaling), rtol=1e-6)
        assert volume.spacing == (10, 10, 5)
    else:
        colours = pydicom.pixels.apply_color_lut(file.pixel_array, file)
        np.testing.assert_array_equal(volume.voxels[:, :, 0].transpose(0, 1), colours)


@pytest.mark.parametrize("offsets", [[0, 3, 6, 9], [7, 10, 13, 16], [0, -3, -6, -9]])
def test_the_frames_of_doses_and_of_nuclear_medicine_lie_at_their_offsets(tmp_path, offsets):
    place = {"ImagePositionPatient": [5, 6, 7], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    for name in ("dose", "beam"):
        dicom_file(tmp_path / f"{name}.dcm", VOXELS, GridFrameOffsetVector=offsets, DoseGridScaling=0.5, **place)
    (detector := pydicom.Dataset()).update(place)
    tags = {"DetectorInformationSequence": [detector], "SliceVector": [1, 2, 3, 4]}
    dicom_file(tmp_path / "spect.dcm", VOXELS, SpacingBetweenSlices=offsets[1] - offsets[0], **tags)
    assert len(data.open(tmp_path)) == 3
    for name, scale in (("dose", 0.5), ("spect", 1)):
        volume = data.read_volume(tmp_path / f"{name}.dcm")
        for frame, offset in enumerate(offsets):
            index = np.linalg.solve(volume.affine, [-5, -6, 7 + offset - offsets[0], 1])
            assert volume.voxels[:, :, round(index[2])].T.tolist() == (VOXELS[frame] * scale).tolist()


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd"])
def test_compressed_voxels_that_are_damaged_are_refused(tmp_path, name):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(noise((12, 12, 20), "i2")), tmp_path / name, True)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[:-2000] + bytes(200) + whole[-1800:])
    with pytest.raises(DataError, match=f"{name} cannot be read"):
        data.read_volume(tmp_path / name)
