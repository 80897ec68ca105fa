"""From NIfTI files to a server under one limit, which the kernel's count for the whole process tree has to keep."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import nibabel
import numpy as np
import psutil
import pytest
import torch
from tritonclient import http as triton

import outsize
from outsize.cli.job_file import load_job

LIMIT, SIDE, STEPS = 1536 * 2**20, 96, 4
# One activation is 108 MiB a scan, and plain PyTorch keeps six of them for each of the two.
JOB = """
from pathlib import Path
import torch, outsize
from torch import nn

def block(inputs):
    return nn.Conv3d(inputs, 32, 3 if inputs == 1 else 1, padding="same"), nn.InstanceNorm3d(32), nn.ReLU()

job = outsize.Job(
    lambda: nn.Sequential(*block(1), *block(32), *block(32), nn.Conv3d(32, 2, 1)),
    outsize.data.open(Path(__file__).parent / "scans"),
    batch_transform=outsize.Augment(rotate=10, flip=True),
    loss=nn.functional.cross_entropy,
    optimizer=lambda parameters: torch.optim.Adam(parameters, 0.02),
    batch_size=2,
)
"""


def write_scans(folder):
    grid = np.indices((SIDE,) * 3)
    for number in range(4):
        ball = np.linalg.norm(grid - np.random.uniform(0.4, 0.6, (3, 1, 1, 1)) * SIDE, axis=0) < SIDE / 3
        scan = (ball + np.random.normal(0, 0.3, ball.shape)).astype("float32")
        for kind, voxels in {"images": scan, "masks": ball.astype("uint8")}.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / kind / f"{number}.nii.gz")


@contextmanager
def within_the_limit(arguments, folder):
    command = [sys.executable, "-m", "outsize", *arguments.split(), f"--memory={LIMIT}"]
    peaks = [0]

    def watch():
        while process.poll() is None:
            with suppress(psutil.Error):
                peaks.append(sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.02)

    with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        (watcher := threading.Thread(target=watch)).start()
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                process.kill()
            watcher.join()
    print(f"{arguments}: {max(peaks) // 2**20} MiB")
    assert LIMIT / 4 < max(peaks) <= LIMIT, arguments


def result_of(arguments, folder):
    with within_the_limit(f"{arguments} --json", folder) as process:
        output = process.communicate()[0]
        assert process.returncode == 0
    return json.loads(output)


@pytest.mark.slow
def test_train_in_two_processes_kill_resume_export_and_serve(tmp_path):
    write_scans(tmp_path / "scans")
    (tmp_path / "job.py").write_text(JOB)
    train = f"train job.py --processes 2 --steps {STEPS} --save-every 1"
    with within_the_limit(train, tmp_path) as process:
        while not (tmp_path / "runs/job/checkpoints/step-000000002").exists():
            assert process.is_running()
            time.sleep(0.05)
        ranks = process.children(recursive=True)
        process.send_signal(signal.SIGKILL)
    psutil.wait_procs(ranks, timeout=10)
    assert not (tmp_path / "runs/job/model.safetensors").exists()

    resumed, unbroken = result_of(train, tmp_path), result_of(f"{train} --run-dir unbroken", tmp_path)
    assert resumed["losses"] == unbroken["losses"]
    assert 0 < resumed["ranks"][0]["samples"] < STEPS
    assert resumed["losses"][-1] < resumed["losses"][0] / 2
    assert resumed["report"]["spilled_bytes"] > 0

    job = load_job(tmp_path / "job.py")
    outsize.load_weights(model := job.model(), tmp_path / "runs/job")
    scan = job.data[0]["input"][None]
    with torch.no_grad():
        truth = model.eval()(scan)
    assert result_of("export runs/job model.onnx --job job.py", tmp_path)["dynamic"] == [0, 2, 3, 4]
    torch.testing.assert_close(outsize.predict(tmp_path / "model.onnx", scan), truth, atol=1e-3, rtol=0)
    result_of("export runs/job model.pt2 --job job.py", tmp_path)

    with (
        within_the_limit("serve model.pt2 --trust-code --port 0", tmp_path) as server,
        triton.InferenceServerClient(server.stdout.readline().strip().removeprefix("http://")) as client,
    ):
        request = triton.InferInput("input", list(scan.shape), "FP32").set_data_from_numpy(scan.numpy())
        np.testing.assert_allclose(client.infer("model", [request]).as_numpy("output"), truth, atol=1e-3)
