"""Whatever goes wrong, the error names the cause, tensors stay whole, and no file is left."""

import os
import signal
import subprocess

import fresh_process
import pytest
import torch
from forcing import ROOMY, in_large_storage, tiling_everything

import outsize
from outsize.memory.dispatch.engine import engine
from outsize.memory.tiers.staging import StagedFromFile
from outsize.memory.tiers.swapping import StagedFromSlot


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("file", "it is a file"),
        ("file/below", "Not a directory"),
        ("/proc", "Cannot write"),
        ("/dev/shm", "kept in RAM"),
    ],
)
def test_an_unusable_spill_folder(tmp_path, folder, cause):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=f"{cause}.*`spill_dir`"):
        outsize.budget(ROOMY, spill_dir=tmp_path / folder)


def test_a_temporary_folder_in_ram_is_passed_over(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    assert outsize.budget(ROOMY).report().spill_dir != "/dev/shm"


def test_a_full_disk_in_mid_step_leaves_every_tensor_whole(tmp_path):
    found = fresh_process.run(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (150 * MIB, -1))  # The kernel refuses as for a full disk.
        kept, message = [], None
        with outsize.budget("+80MiB"):
            try:
                while len(kept) < 100:
                    kept.append(torch.full([5 * MIB], float(len(kept))))
                    kept[-1].mul_(2)
            except OSError as error:
                message = str(error)
        values = [[float(tensor.min()), float(tensor.max())] for tensor in kept]
        answer(message=message, values=values)
        """,
        tmp_path,
    )
    assert "disk is full" in found["message"]
    assert "`spill_dir`" in found["message"]
    assert len(found["values"]) > 7
    assert found["values"][:-1] == [[2 * n, 2 * n] for n in range(len(found["values"]) - 1)]
    assert found["values"][-1][0] == found["values"][-1][1]


@pytest.fixture
def ctrl_c_in_the_first_slab(monkeypatch):
    staged = StagedFromFile if engine().host.keeps_addresses else StagedFromSlot
    load, loads = staged.load, []

    def interrupting_load(self):
        if not loads:
            os.kill(os.getpid(), signal.SIGINT)
        loads.append(self)
        load(self)

    monkeypatch.setattr(staged, "load", interrupting_load)
    return loads


def test_ctrl_c_waits_for_an_in_place_operation_to_end(ctrl_c_in_the_first_slab):
    tensor = in_large_storage(torch.zeros(64, 4096))
    with pytest.raises(KeyboardInterrupt), tiling_everything():
        tensor.add_(1)
    assert len(ctrl_c_in_the_first_slab) > 2
    assert (tensor == 1).all()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_stops_any_other_operation_between_slabs(ctrl_c_in_the_first_slab):
    tensor = in_large_storage(torch.zeros(64, 4096))
    with pytest.raises(KeyboardInterrupt), tiling_everything() as tiled:
        tensor.exp()
    assert not tiled
    assert (tensor == 0).all()


def test_torchs_own_errors_come_through():
    with tiling_everything(), pytest.raises(RuntimeError, match="must match the size"):
        in_large_storage(torch.ones(5, 3)) + torch.ones(4)
    with tiling_everything(), pytest.raises(IndexError, match="out of bounds"):
        torch.nn.functional.nll_loss(in_large_storage(torch.ones(5, 3)), torch.tensor([0, 1, 2, 7, 0]))


def test_kill_9_leaves_no_file(tmp_path):
    code = f"""
        with outsize.budget("+60MiB", spill_dir={str(tmp_path / "spill")!r}):
            tensor = torch.ones(50 * MIB)
            answer()
            time.sleep(60)
        """
    with subprocess.Popen(fresh_process.command(code, tmp_path), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        sizes = [
            file.st_size for path, file in fresh_process.open_files(process.pid) if path.parent == tmp_path / "spill"
        ]
        process.kill()
    assert sum(sizes) > 199 * 2**20
    assert not list((tmp_path / "spill").iterdir())
