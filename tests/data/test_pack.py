import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from fresh_process import command, run
from PIL import Image

from outsize import data
from outsize.data import DataError
from outsize.data.fingerprint import fingerprint

SAMPLE = {
    "image": (torch.arange(1024) % 256 / 255).view(1, 32, 32),
    "mask": torch.arange(1024) % 3,
    "noise": np.linspace(-1, 1, 5).astype(">f8"),
    "half": torch.tensor([0.1], dtype=torch.bfloat16),
    "rest": (3, 0.5, "é", b"\0", None, [np.float32(2)], {1: True}),
}


def assert_is_the_sample(found):
    assert list(found) == list(SAMPLE)
    assert repr(found["rest"]) + repr(found["noise"]) == repr(SAMPLE["rest"]) + repr(SAMPLE["noise"])
    for key in ("image", "mask", "half"):
        torch.testing.assert_close(found[key], SAMPLE[key], rtol=0, atol=0)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_samples_come_back_exactly_and_webdataset_reads_them(tmp_path, compression):
    assert_is_the_sample(data.pack([SAMPLE] * 2, tmp_path, compression=compression)[1])
    with (tmp_path / "shard-00000.tar").open("rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        theirs = list(map(webdataset.Decoder([]), webdataset.tariterators.group_by_keys(members)))
    assert [each["mask.npy" + ".gz" * bool(compression)].tolist() for each in theirs] == [SAMPLE["mask"].tolist()] * 2


def test_a_pack_of_version_1_opens_whole():
    assert_is_the_sample(data.open(Path(__file__).parents[1] / "frozen/pack-v1")[0])


def test_damage_is_noticed(tmp_path):
    packed = data.pack(["first", "second"], tmp_path)
    shard = tmp_path / "shard-00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"second", b"secont"))
    assert packed[0] == "first"
    with pytest.raises(DataError, match=r"shard-00000\.tar, key 0+1 fails its checksum"):
        packed[1]


@pytest.mark.slow
def test_it_goes_on_after_a_kill(tmp_path):
    code = """
        def noisy(n):
            if n == int(os.environ.get("DIE_AT", -1)):
                os.kill(os.getpid(), signal.SIGKILL)
            print(n, file=open("made", "a"))
            return torch.rand(2**18) + n
        folder = os.environ.get("INTO", "whole")
        packed = outsize.data.pack(range(9), folder, transform=noisy, shard_size="2MiB", num_workers=0)
        answer(sums=[each.sum().item() for each in packed])
    """
    whole = run(code, tmp_path)
    assert subprocess.run(command(code, tmp_path), cwd=tmp_path, env={"DIE_AT": "5", "INTO": "cut"}).returncode == -9
    with pytest.raises(DataError, match="not finished"):
        data.open(tmp_path / "cut")
    (tmp_path / "made").unlink()
    done = subprocess.run(command(code, tmp_path), cwd=tmp_path, env={"INTO": "cut"}, capture_output=True)
    assert json.loads(done.stdout) == whole
    assert (tmp_path / "made").read_text().split() == list("045678")


def test_it_knows_when_its_source_or_transform_has_changed(tmp_path):
    for name in ("cat/a.png", "dog/b.png"):
        (tmp_path / "pets" / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / "pets" / name)

    def pack(size=2, offset=0, **options):
        pets = data.open(tmp_path / "pets", size=size)
        return data.pack(pets, tmp_path / "pack", transform=lambda s: s["input"] + offset * s["target"], **options)

    assert pack().classes == ["cat", "dog"]
    written = (tmp_path / "pack/shard-00000.tar").stat().st_mtime_ns
    assert len(pack()) == 2
    for change, message in (({"size": 3}, "source"), ({"offset": 1}, "transform")):
        with pytest.raises(DataError, match=f"The {message} has changed.*overwrite"):
            pack(**change)
    Image.new("L", (4, 4), 255).save(tmp_path / "pets/dog/b.png")
    with pytest.raises(DataError, match="The source has changed"):
        pack()
    assert (tmp_path / "pack/shard-00000.tar").stat().st_mtime_ns == written
    assert pack(overwrite=True)[1].min() == 1
    with pytest.raises(DataError, match="holds other files"):
        data.pack([1], tmp_path / "pets", overwrite=True)


@pytest.mark.parametrize("reader", ["dataset", "stream", "transform"])
def test_it_knows_when_a_file_that_the_users_code_reads_has_changed(reader, tmp_path):
    def load(index):
        return np.load(tmp_path / f"{index}.npy")

    class Own:
        __len__, __getitem__ = lambda self: 4, lambda self, index: load(index)

    def pack():
        source = {"dataset": Own(), "stream": lambda: map(load, range(4)), "transform": range(4)}[reader]
        return data.pack(source, tmp_path / "pack", transform=load if reader == "transform" else None)

    for index in range(4):
        np.save(tmp_path / f"{index}.npy", np.zeros(2))
    assert len(pack()) == len(pack()) == 4
    np.save(tmp_path / "2.npy", np.ones(3))
    with pytest.raises(DataError, match=r"2\.npy has changed.*overwrite"):
        pack()


@pytest.mark.slow
def test_the_command_packs_a_path_and_counts_what_it_skips(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "b.png").touch()
    call = [sys.executable, "-m", "outsize", "pack", "*.png", "pack", "--size", "2", "--json"]
    failed = subprocess.run(call, cwd=tmp_path, capture_output=True, text=True)
    assert (failed.returncode, "b.png" in failed.stderr, "Traceback" in failed.stderr) == (1, True, False)
    done = subprocess.run([*call, "--skip-bad"], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout).items() >= {"samples": 1, "skipped": 1}.items()
    assert data.open(tmp_path / "pack")[0]["input"].shape == (3, 2, 2)


def test_a_source_has_the_fingerprint_that_packs_of_version_1_have_stored(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "a/1.png")
    source = data.open(tmp_path, size=3, target="target")
    assert fingerprint(source, is_portable=True) == "05af7460c235c4a8dfbef0c180619f53"
