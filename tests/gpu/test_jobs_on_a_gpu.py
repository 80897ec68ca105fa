import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import outsize


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_arrive_on_the_device_and_are_augmented_as_on_the_cpu(gpu, num_workers):
    def batches(device):
        augment = outsize.Augment(rotate=20, scale=0.1, flip=True, crop=90)
        options = {"batch_transform": augment, "device": device, "num_workers": num_workers}
        with outsize.Loader(scans, 2, shuffle=True, **options) as loader:
            return list(loader)

    scans = [(torch.rand(1, 96, 96, 96), torch.randint(3, (96, 96, 96))) for _ in range(4)]
    with outsize.budget("+1GiB", device=gpu):
        found = batches(gpu)
    for (input, mask), (true_input, true_mask) in zip(found, batches(None), strict=True):
        assert (input.device, mask.device) == (gpu, gpu)
        torch.testing.assert_close(input.cpu(), true_input, atol=1e-3, rtol=0)
        assert (mask.cpu() == true_mask).float().mean() > 0.999


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_ragged_gives_what_each_sequence_gives_alone(gpu, kind):
    if gpu.type != "cuda" and kind is not nn.RNN:
        pytest.skip("the stand-in has no cells for packed sequences")
    rnn, sequences = kind(3, 4, 2, bidirectional=True), [torch.randn(length, 3) for length in (5, 1, 9)]
    outputs, _ = outsize.ragged(copy.deepcopy(rnn).to(gpu), [each.to(gpu) for each in sequences])
    torch.testing.assert_close([each.cpu() for each in outputs], [rnn(s)[0] for s in sequences], atol=1e-3, rtol=0)


def test_a_run_on_the_device_validates_resumes_and_is_examined(gpu, tmp_path):
    job = outsize.Job(
        lambda: nn.Sequential(nn.Linear(8, 400), nn.BatchNorm1d(400), nn.ReLU(), nn.Linear(400, 3)),
        (points := torch.randn(200, 8), points[:, :3].argmax(1)),
        batch_size=20,
        validation=0.1,
        metrics={"accuracy": lambda output, target: output.argmax(1) == target},
        loss=nn.CrossEntropyLoss(torch.ones(3)),
        optimizer=torch.optim.AdamW,
        clip_norm=1.0,
    )
    options = {"device": gpu, "memory": "+300MiB"}
    outsize.fit(job, steps=4, run_dir=tmp_path, **options)
    resumed, whole = (outsize.fit(job, steps=12, run_dir=folder, **options) for folder in (tmp_path, None))
    assert (resumed.losses.tolist(), resumed.metrics) == (whole.losses.tolist(), whole.metrics)
    outsize.load_weights(on_cpu := job.model(), tmp_path)
    assert on_cpu[0].weight.equal(whole.model[0].weight.cpu())
    assert outsize.doctor(job, max_time=5, **options) == []


def test_two_processes_give_what_one_gives_on_the_cpu(gpu):
    if gpu.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("on_two_gpus.py"), *["--stand-in"] * (gpu.type != "cuda")]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", *script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    assert (len(errors), max(errors.values()) < 1e-8) == (4, True), errors


def test_planning_for_workers_times_a_group_of_one(gpu):
    """On a machine with one GPU, this is all that NCCL gets to do."""
    if gpu.type != "cuda":
        pytest.skip("needs NCCL")
    data = torch.randn(32, 4), torch.randn(32, 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    job = outsize.Job(model, data, loss=nn.MSELoss(), optimizer=torch.optim.Adam, batch_size=16)
    assert outsize.plan(job, device=gpu, workers=2).scaling.exchanged_bytes == 4 * 28


def test_weights_from_the_device_are_exchanged_loaded_and_predict_on_either(gpu, tmp_path):
    points = torch.randn(60, 8)
    job = outsize.Job(
        lambda: nn.Sequential(nn.Linear(8, 400), nn.BatchNorm1d(400), nn.ReLU(), nn.Linear(400, 3)),
        (points, points[:, :3].argmax(1)),
        batch_size=20,
        transform=lambda sample: (2 * sample[0], sample[1]),
        loss=nn.CrossEntropyLoss(),
        optimizer=torch.optim.AdamW,
    )
    run = outsize.fit(
        job, steps=3, run_dir=tmp_path / "run", publish_to=tmp_path / "shared", device=gpu, memory="+300MiB"
    )
    outsize.Exchange(tmp_path / "shared").latest(on_cpu := job.model().eval())
    truth = on_cpu(2 * points).detach()
    for device in (gpu, "cpu"):
        found = outsize.load(tmp_path / "run", job=job, device=device, memory="+300MiB")(points, memory="+300MiB")
        torch.testing.assert_close(found, truth, atol=1e-3, rtol=0)
    assert outsize.compare(run.model.eval(), on_cpu, points, tolerance=1e-2, memory="+300MiB").matches
    on_cpu[1].eps = 0.1
    assert outsize.compare(run.model, on_cpu, points, tolerance=1e-3, memory="+300MiB").first_difference == "1"


def test_a_population_trains_on_the_device(gpu, tmp_path):
    def make_job(settings):
        options = {"loss": nn.MSELoss(), "optimizer": lambda parameters: torch.optim.Adam(parameters, settings["lr"])}
        return outsize.Job(lambda: nn.Linear(4, 4), (points, points), batch_size=8, validation=0.5, **options)

    def search(device):
        options = {"members": 2, "steps": 6, "interval": 2, "replace": 0.5, "device": device, "memory": "+300MiB"}
        return outsize.population(make_job, {"lr": (1e-3, 0.1)}, exchange=tmp_path / str(device), **options)

    points = torch.randn(32, 4)
    found = search(gpu)
    assert (found.model.weight.device, found.score) == (gpu, pytest.approx(search("cpu").score, rel=1e-3))


def test_kernel_methods_give_on_the_device_what_they_give_on_the_cpu(gpu):
    points = torch.randn(300, 4, dtype=torch.float64).numpy()

    def results(device):
        options = {"n_components": 20, "random_state": 0, "device": str(device), "memory": "+300MiB"}
        losses = ("squared_error", "epsilon_insensitive")
        fits = [outsize.kernel.KernelRegressor(loss=each, **options).fit(points, points[:, 0]) for each in losses]
        features = outsize.kernel.Nystroem(landmarks="kernel_kmeans", **options).fit_transform(points)
        return [features, *(each.predict(points) for each in fits)]

    torch.testing.assert_close(results(gpu), results("cpu"), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:The `transform` both")
def test_a_mask_from_the_device_lies_on_its_input(gpu, tmp_path):
    def patch(sample):
        at = random.randrange(4)
        return 2 * sample[0][..., at : at + 8], sample[1][..., at : at + 8]

    images, masks = torch.rand(4, 1, 10, 12), torch.randint(2, (4, 10, 12))
    job = outsize.Job(
        lambda: nn.Conv2d(1, 2, 1),
        (images, masks),
        transform=patch,
        batch_transform=lambda batch: [each.flip(-2) for each in batch],
        augment=outsize.Augment(rotate=20),
        validation=0.5,
        loss=nn.CrossEntropyLoss(),
        optimizer=torch.optim.AdamW,
    )
    run = outsize.fit(job, steps=1, run_dir=tmp_path, device=gpu, memory="+300MiB")
    found = outsize.load(tmp_path, job=job, device=gpu, memory="+300MiB")(images, memory="+300MiB")
    torch.testing.assert_close(found, run.model(2 * images.to(gpu)).detach().cpu(), atol=1e-3, rtol=0)
