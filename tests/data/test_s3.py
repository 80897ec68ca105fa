"""Reading from a real S3 server gives what reading the same folder does."""

import io
import tarfile

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import SimpleITK
import tifffile
import torch
from PIL import Image

from outsize import Loader, data
from outsize.data import DataError


@pytest.fixture
def bucket(s3, tmp_path):
    """Uploads the test's folder, as another client would, and opens a path in it."""
    url, options = f"{s3[0]}/{tmp_path.name}", s3[1]

    def opened(path, **more):
        files = fsspec.filesystem("s3", skip_instance_cache=True, **options)
        for each in (each for each in tmp_path.rglob("*") if each.is_file()):
            files.pipe_file(f"{url}/{each.relative_to(tmp_path)}", each.read_bytes())
        return data.open(f"{url}/{path}", storage_options=options, **more)

    return opened


def test_every_format_is_read_in_ranges(bucket, tmp_path):
    rows = np.random.default_rng(0).random((300, 40), "f4")
    np.save(tmp_path / "a.npy", rows), np.savez(tmp_path / "a.npz", input=rows)
    pq.write_table(pa.table({"x": rows[:, 0]}), tmp_path / "a.parquet", row_group_size=100)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["input"] = rows
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number in range(3):
            (member := tarfile.TarInfo(f"{number}.cls")).size = 1
            archive.addfile(member, io.BytesIO(b"%d" % number))
    (tmp_path / "a.tsv").write_text("x\ty\n1\t2\n"), (tmp_path / "a.jsonl").write_text('{"x": 1}\n')
    tifffile.imwrite(tmp_path / "a.tif", rows)
    for name in ("a.mhd", "a.nrrd"):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(rows.reshape(3, 100, 40)), tmp_path / name)
    data.pack(data.open(tmp_path / "a.npy"), tmp_path / "a.pack")
    for suffix in "npy npz parquet h5 tar tsv jsonl tif mhd nrrd pack".split():
        remote, local = bucket(f"a.{suffix}"), data.open(tmp_path / f"a.{suffix}")
        assert (len(remote), repr([remote[0], remote[-1]])) == (len(local), repr([local[0], local[-1]])), suffix
    assert torch.equal(torch.cat([batch["input"] for batch in Loader(bucket("a.pack"), 64)]), torch.from_numpy(rows))


def test_a_listing_is_fresh_and_has_every_key(bucket, tmp_path):
    names = ["cat/a.png", "cat/why?.png", "dog/50% #1 +é.png", "what?/[b].png"]
    for count, name in enumerate(names, 1):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), count).save(path)
        for pattern in ("pets", "pets/*/*.png"):
            assert [each["input"].max() for each in bucket(pattern, raw=True)] == list(range(1, count + 1))
    with pytest.raises(DataError, match=r"gone\.npy does not exist"):
        bucket("gone.npy")
