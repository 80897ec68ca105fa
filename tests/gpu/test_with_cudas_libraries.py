"""What the stand-in cannot show: cuDNN, fused kernels, Triton, streams and Keras, each against a plain run."""

import copy
import json
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forcing import spill
from torch import nn

import outsize

MIB = 2**20

pytestmark = pytest.mark.filterwarnings("ignore:The budget has ended", "ignore:__array__ implementation")


@pytest.fixture(autouse=True)
def _real(gpu):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA")


def in_a_share(train, share, **options):
    """The results in that share of plain PyTorch's memory, those of the plain run, and the report."""

    def run():
        torch.manual_seed(0)
        return [tensor.detach().cpu() for tensor in train()] + [torch.cuda.get_rng_state()]

    base = torch.cuda.memory_reserved()
    plain = run()
    room = int(share * (torch.cuda.max_memory_reserved() - base))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit = torch.cuda.memory_reserved() + room
    with outsize.budget(limit, device="cuda", **options) as budget:
        ours = run()
    assert torch.cuda.max_memory_reserved() <= limit
    assert budget.report().spilled_bytes
    return ours, plain, budget.report()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_with_dropout_attention_and_a_fused_optimizer(dtype):
    def train():
        model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(12))).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.GradScaler()
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                loss = model(torch.randn(128, 64, 256, device="cuda"))[..., 0].square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.parameters()

    ours, plain, _ = in_a_share(train, 0.3, exact=True)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_stack_of_recurrent_layers_is_bit_exact(kind):
    def train():
        layers, x = nn.ModuleList(kind(256, 256) for _ in range(24)).cuda(), torch.randn(50, 64, 256, device="cuda")
        for layer in layers:
            x = x + layer(x)[0]
        return torch.autograd.grad(x.square().mean(), list(layers.parameters()))

    ours, plain, _ = in_a_share(train, 0.5, exact=True)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("half", [False, True])
def test_a_volume_is_tiled_while_cudnn_tries_its_algorithms(layout, half, monkeypatch):
    def train():
        layers = [nn.Conv3d(4, 16, 3, padding=1), nn.BatchNorm3d(16), nn.SiLU(), nn.Conv3d(16, 16, 3, padding=1)]
        model = nn.Sequential(*layers, nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv3d(16, 3, 1)).to(
            "cuda", memory_format=layout
        )
        x = torch.randn(1, 4, 160, 160, 160).cuda()
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
            F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        return [torch.cat([parameter.grad.flatten() for parameter in model.parameters()])]

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    ours, plain, report = in_a_share(train, 0.1)
    assert report.tiled_ops > 10
    assert (ours[0] - plain[0]).norm() < (3e-2 if half else 1e-3) * plain[0].norm()


def test_backward_on_a_stream_of_the_users_own():
    def train():
        weight, stream = torch.randn(2048, 2048, device="cuda").div_(40).requires_grad_(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            hidden = torch.randn(4096, 2048, device="cuda")
            for _ in range(40):
                hidden = (hidden @ weight).tanh()
            gradients = torch.autograd.grad(hidden.sum(), weight)
        stream.synchronize()
        return gradients

    ours, plain, _ = in_a_share(train, 0.35, exact=True)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_a_triton_kernel_reads_and_writes_tensors_that_were_spilled():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def double(source, target):
        at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(target + at, 2 * tl.load(source + at))

    with outsize.budget("+1GiB", device="cuda"):
        source, target = (spill(torch.randn(MIB, device="cuda")) for _ in range(2))
        double[(MIB // 1024,)](source, target)
        assert target.equal(2 * source)


def keras_model(keras):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    blocks = [
        m for _ in range(4) for m in (layers.Conv3D(16, 3, padding="same"), layers.BatchNormalization(), layers.ELU())
    ]
    model = keras.Sequential([keras.Input((96, 96, 96, 1)), *blocks, layers.GlobalMaxPooling3D(), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


@pytest.mark.parametrize("loop", ["keras", "outsize"])
def test_a_keras_model_trains_in_a_fifth_of_its_memory(keras, loop, tmp_path):
    x, y = np.random.rand(4, 96, 96, 96, 1).astype("float32"), np.random.rand(4, 2).astype("float32")
    (plain := keras_model(keras)).fit(x, y, batch_size=2, shuffle=False, verbose=0)
    limit = torch.cuda.max_memory_reserved() // 5
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    ours, budget = keras_model(keras), outsize.budget(limit, device="cuda")
    if loop == "keras":
        with budget:
            ours.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    else:
        outsize.fit(outsize.Job(ours, (x, y), batch_size=2, shuffle=False), memory=budget, epochs=1, run_dir=tmp_path)
        ours = keras.models.load_model(tmp_path / "model.keras")
    assert torch.cuda.max_memory_reserved() <= limit
    torch.testing.assert_close(ours.get_weights(), plain.get_weights(), rtol=1e-3, atol=1e-4)


def test_a_volume_is_predicted_in_less_than_one_activation():
    model = nn.Sequential(nn.Conv3d(1, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.ReLU(), nn.Conv3d(32, 2, 1)).cuda()
    scan, limit = torch.randn(1, 1, 160, 160, 160), torch.cuda.memory_reserved() + 300 * MIB
    found = outsize.predict(model, scan, memory=limit)
    assert torch.cuda.max_memory_reserved() <= limit
    torch.testing.assert_close(found.cpu(), model(scan.cuda()).detach().cpu(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_model_on_the_gpu_is_exported(suffix, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(5, 3, 21, 13)
    result = outsize.export(copy.deepcopy(model).cuda(), torch.randn(2, 3, 8, 8).cuda(), tmp_path / f"model{suffix}")
    found = outsize.load(result.path, trust_code=True)(x)
    torch.testing.assert_close(found.cpu(), model(x).detach(), rtol=0, atol=1e-3)


def test_hard_samples_are_mined_for_a_model_on_the_gpu():
    model, points = nn.Linear(1, 1).cuda(), torch.linspace(-1, 1, 1000)[:, None]
    nn.init.ones_(model.weight)
    source = outsize.mine(model, points, lambda model, batch: model(batch), batch_size=500, queue=500, device="cuda")
    with outsize.Loader(source, 10, num_workers=0) as loader:
        assert any(batch.min() > 0.7 for _ in range(100_000) for batch in loader)


JOB = """
import torch, outsize
from torch import nn
points = torch.randn(64, 4)
job = outsize.Job(lambda: nn.Linear(4, 2), (points, points[:, :2]), loss=nn.MSELoss(), optimizer=torch.optim.Adam)
"""


def test_the_command_line_trains_and_serves_on_the_gpu(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    command, on_gpu = [sys.executable, "-m", "outsize"], ["--device", "cuda", "--memory", "1GiB"]
    subprocess.run([*command, "train", "job.py", "--steps", "3", "--run-dir", "run", *on_gpu], cwd=tmp_path, check=True)
    outsize.load_weights(model := nn.Linear(4, 2), tmp_path / "run")
    body = {"inputs": [{"name": "input", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    serve = [*command, "serve", "run", "--job", "job.py", "--port", "0", *on_gpu]
    with subprocess.Popen(serve, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip() + "/v2/models/model/infer"
            request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=60) as response:
                found = json.load(response)["outputs"][0]["data"]
        finally:
            server.terminate()
    assert found == pytest.approx(model(torch.arange(1.0, 5)).tolist(), abs=1e-4)
