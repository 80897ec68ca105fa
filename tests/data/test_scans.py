import json

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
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
