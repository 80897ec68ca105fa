import gzip
import io
import pickle
import zlib

import h5py
import hdf5storage
import numpy as np
import pytest
import tfrecord
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from PIL import Image

from outsize import Loader, data
from outsize.data import DataError


@given(
    shape=array_shapes(max_dims=3) | st.just((3, 300, 300)),
    dtype=st.sampled_from(["<f4", ">f8", ">i2", "u1", "?"]),
    order=st.sampled_from("CF"),
)
def test_numpy_files_as_numpy_reads_them(tmp_path_factory, shape, dtype, order):
    folder = tmp_path_factory.mktemp("arrays")
    array = np.random.default_rng(0).integers(0, 9, shape).astype(dtype, order=order)
    np.save(folder / "a.npy", array)
    np.savez(folder / "b.npz", input=array), np.savez_compressed(folder / "c.npz", input=array)
    assert next(iter(Loader(data.open(folder), 3)))["input"].tolist() == [array.tolist()] * 3
    for name in ("a.npy", "b.npz", "c.npz"):
        assert next(iter(Loader(data.open(folder / name), 9)))["input"].tolist() == array.tolist()


def test_arrays_that_are_pickles_or_cut_short_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    np.save(tmp_path / "b.npy", np.ones(10**5))
    (tmp_path / "b.npy").write_bytes((tmp_path / "b.npy").read_bytes()[:-1])
    for index, message in enumerate(["Python objects", "cut short"]):
        with pytest.raises(DataError, match=message):
            data.open(tmp_path)[index]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_hdf5_by_rows(tmp_path, options):
    images = np.random.default_rng(0).random((9, 4, 4)).astype(">f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/x", data=images, **options)
        file["train/y"], file["names"] = np.arange(9), ["é", "b"]
    with pytest.raises(DataError, match=r"names.*train/x.*`input` and `target`"):
        data.open(tmp_path / "a.h5")
    batch = next(iter(Loader(data.open(tmp_path / "a.h5", input="train/x", target="train/y"), 9, shuffle=True)))
    assert batch["input"].tolist() == images[batch["target"]].tolist()
    assert data.open(tmp_path / "a.h5", input="names")[0] == {"input": "é"}


def test_hdf5_with_a_group_for_each_sample(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(3):
            file[f"case{n}/scan"], file[f"case{n}"].attrs["label"] = np.ones(n + 1), n
    cases = data.open(tmp_path / "a.h5", input="scan", target="label")
    assert [(len(case["input"]), case["target"]) for case in cases] == [(1, 0), (2, 1), (3, 2)]


def png(value):
    Image.new("RGB", (4, 3), (value,) * 3).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_webdataset_shards_as_its_own_writer_makes_them(tmp_path, suffix):
    for shard in range(2):
        with (
            (tmp_path / f"{shard:02}.{suffix}").open("wb") as file,
            webdataset.TarWriter(file, compress=suffix != "tar") as sink,
        ):
            for n in range(3 * shard, 3 * shard + 3):
                fields = {"png": png(n), "cls": n, "meta.json": {"n": n}, "txt.gz": "hi", "pyd": [n]}
                sink.write({"__key__": f"v1.0/{n}", **fields})
    record = data.open(tmp_path)[4]
    assert record.pop("png").unique().tolist() == [4]
    assert pickle.loads(record.pop("pyd")) == [4]
    assert record == {"__key__": "v1.0/4", "cls": 4, "meta.json": {"n": 4}, "txt.gz": "hi"}
    batch = next(iter(Loader(data.open(tmp_path / f"{{00..01}}.{suffix}", input="png", target="cls", size=2), 9)))
    assert (batch["input"][:, 0, 0, 0] * 255).round().tolist() == batch["target"].tolist() == list(range(6))
    path = tmp_path / f"00.{suffix}"
    path.write_bytes(path.read_bytes()[: 3072 if suffix == "tar" else 200])
    with pytest.raises(DataError, match=rf"00\.{suffix} cannot be read"):
        data.open(path)


def write_records(path, padding=0):
    writer = tfrecord.TFRecordWriter(str(path))
    for n in range(4):
        context = {"image": (png(n), "byte"), "label": (n, "int"), "b": (b"a\0" + bytes(padding), "byte")}
        writer.write(context, {"steps": ([[0.5], [1.5, n]], "float")} if n == 3 else None)
    writer.close()
    return path.read_bytes()


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, zlib.compress, lambda b: gzip.compress(b[:50]) + gzip.compress(b[50:])]
)
def test_tfrecord_as_another_library_writes_it(tmp_path, compress):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(compress(write_records(path)))
    record = data.open(path)[3]
    assert (record["b"], record["label"].tolist()) == ([b"a\0"], [3])
    assert [step.tolist() for step in record["steps"]] == [[0.5], [1.5, 3]]
    batch = next(iter(Loader(data.open(path, input="image", target="label", raw=True), 9)))
    assert batch["input"][:, 0, 0, 0].tolist() == batch["target"].tolist() == [0, 1, 2, 3]


def test_a_plain_tfrecord_that_begins_like_gzip(tmp_path):
    path = tmp_path / "a.tfrecord"
    excess = int.from_bytes(write_records(path, 30_000)[:8], "little") - 30_000
    assert write_records(path, 0x8B1F - excess).startswith(b"\x1f\x8b")
    assert [record["label"].item() for record in data.open(path)] == [0, 1, 2, 3]


def test_a_damaged_tfrecord_is_good_up_to_the_damage(tmp_path):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(write_records(path)[:-9].replace(b"a\0", b"b\0", 1))
    records = data.open(path)
    assert records[2]["label"] == 2
    for index, message in ((0, "record 0 at offset 0 fails its data checksum"), (3, "record 3 .* is truncated")):
        with pytest.raises(DataError, match=message):
            records[index]


@given(shape=array_shapes(min_dims=2, max_dims=4, min_side=2), dtype=st.sampled_from(["<f8", ">f4", "u1", "<i2"]))
def test_matlabs_arrays_are_not_transposed(tmp_path_factory, shape, dtype):
    x, path = np.arange(np.prod(shape)).astype(dtype).reshape(shape), tmp_path_factory.mktemp("matlab") / "a.mat"
    column, row = np.arange(len(x))[:, None], np.arange(len(x))[None]
    hdf5storage.savemat(path, {"x": x, "column": column, "row": row, "note": "text"}, store_python_metadata=False)
    found = [{name: value.tolist() for name, value in each.items()} for each in data.open(path)]
    assert found == [{"column": [at], "row": [at], "x": each.tolist()} for at, each in enumerate(x)]
