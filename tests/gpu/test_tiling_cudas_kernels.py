"""The kernels that only a GPU has, in slabs, against the same kernels whole."""

import pytest
import torch
import torch.nn.functional as F
from forcing import tiling_everything
from limits import MIB, peak, room
from torch import nn

import outsize
from outsize.memory.tiers import cuda
from outsize.memory.tiling import philox

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:The budget has ended")


def tiled_and_whole(gpu, run, operators, seed=0):
    """Each with the generator's state afterwards."""

    def seeded():
        torch.manual_seed(seed)
        return [each.detach().cpu() for each in run()] + [cuda.default_generator(gpu).get_state()]

    with tiling_everything(seed, device=gpu) as tiled:
        ours = seeded()
    assert set(operators.split()) <= tiled
    return ours, seeded()


def with_gradients(outputs, leaves):
    total = sum((each * torch.arange(each.shape[-1], device=each.device).cos()).sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(total, leaves)]


DRAWS = {
    "uniform_": lambda x: [torch.empty_like(x).uniform_(-1, 2)],
    "normal_": lambda x: [torch.empty_like(x).normal_()],
    "bernoulli_": lambda x: [torch.empty_like(x).bernoulli_(0.3)],
    "randn_like": lambda x: [torch.randn_like(x)],
    "randint": lambda x: [torch.randint(1000, x.shape, device=x.device)],
    "native_dropout": lambda x: with_gradients([F.dropout(x.requires_grad_(), 0.3)], [x]),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize(
    ("dtype", "extra"),
    [(torch.float32, 0), (torch.float32, 2), (torch.float32, 13), (torch.bfloat16, 8), (torch.float64, 4)],
)
def test_slabs_draw_the_very_numbers_of_the_whole(gpu, name, dtype, extra):
    x = torch.ones(max(2**17, 19 * cuda.resident_threads(gpu)) + 768 + extra, dtype=dtype, device=gpu)
    torch.testing.assert_close(*tiled_and_whole(gpu, lambda: DRAWS[name](x.detach()), name, extra), rtol=0, atol=0)


def test_dropout_follows_the_order_of_memory(gpu):
    x = torch.ones(2, 6, 3, max(2**12, cuda.resident_threads(gpu)), device=gpu).contiguous(
        memory_format=torch.channels_last
    )
    torch.testing.assert_close(*tiled_and_whole(gpu, lambda: [F.dropout(x)], "native_dropout"), rtol=0, atol=0)


def test_a_fill_that_torch_launches_in_halves(gpu, stand_in, monkeypatch):
    if stand_in:
        monkeypatch.setattr(philox, "MOST_INDEXED", 2**21)
    count = philox.MOST_INDEXED * 5 // 8 + 7
    if 12 * count > torch.get_device_module(gpu).mem_get_info()[0]:
        pytest.skip("needs 16 GiB")

    def run():
        torch.manual_seed(0)
        return torch.rand(count, device=gpu)[::997].cpu(), cuda.default_generator(gpu).get_state()

    with outsize.budget(f"+{count * 3}", device=gpu) if not stand_in else tiling_everything(device=gpu) as tiled:
        ours = run()
    assert "rand" in tiled if stand_in else tiled.report().tiled_ops
    torch.testing.assert_close(ours, run(), rtol=0, atol=0)


def test_dropout_on_a_tensor_larger_than_the_limit(gpu):
    def run():
        torch.manual_seed(0)
        return F.dropout(torch.ones(30 * MIB, device=gpu), 0.25).view(30, -1).sum(1).cpu()

    limit = room(gpu, 32 * MIB + 160 * cuda.resident_threads(gpu))
    with outsize.budget(limit, device=gpu):
        ours = run()
    assert peak(gpu) <= limit
    torch.testing.assert_close(ours, run(), rtol=1e-6, atol=0)


ATTENTION = {
    "flash": lambda q, k, v, bias, **options: aten._scaled_dot_product_flash_attention(q, k, v, **options),
    "efficient": lambda *given, **options: aten._scaled_dot_product_efficient_attention(*given, True, **options),
    "cudnn": lambda *given, **options: aten._scaled_dot_product_cudnn_attention(*given, True, **options),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "option"),
    [(kind, option) for kind in ATTENTION for option in ("plain", "causal")]
    + [("flash", "grouped"), ("flash", "dropout"), ("efficient", "dropout"), ("efficient", "bias")],
)
def test_fused_attention(gpu, stand_in, kind, option, seed):
    if kind != "efficient" and not stand_in and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or newer")
    dtype, heads = torch.float32 if kind == "efficient" else torch.float16, 2 if option == "grouped" else 4
    leaves = [
        torch.randn(3, 72, n, 16, dtype=dtype).to(gpu).transpose(1, 2).requires_grad_() for n in (4, heads, heads)
    ]
    bias = torch.randn(3, 4, 72, 72).to(gpu).requires_grad_() if option == "bias" else None
    options = {"dropout_p": 0.3 * (option == "dropout"), "is_causal": option in ("causal", "dropout")}

    def run():
        return with_gradients(ATTENTION[kind](*leaves, bias, **options)[:1], leaves + [bias] * (bias is not None))

    name, tolerance = f"_scaled_dot_product_{kind}_attention", 1e-4 if kind == "efficient" else 1e-2
    torch.testing.assert_close(*tiled_and_whole(gpu, run, f"{name} {name}_backward", seed), rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_causal", [True, False])
def test_cudnns_attention_in_blocks_of_one_key(gpu, stand_in, is_causal, seed):
    if not stand_in and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or newer")
    leaves = [torch.randn(1, 1, 2**14, 16).half().to(gpu)[:, :, :3].requires_grad_() for _ in range(3)]

    def run():
        return with_gradients(ATTENTION["cudnn"](*leaves, None, is_causal=is_causal)[:1], leaves)

    found = tiled_and_whole(gpu, run, "_scaled_dot_product_cudnn_attention_backward", seed)
    torch.testing.assert_close(*found, rtol=0, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_weight", [True, False])
def test_rms_norm(gpu, dtype, has_weight):
    leaves = [torch.randn(shape, dtype=dtype).to(gpu).requires_grad_() for shape in ([50, 9, 6, 40], [6, 40])]
    leaves = leaves[: 1 + has_weight]

    def run():
        return with_gradients([F.rms_norm(leaves[0], [6, 40], *leaves[1:])], leaves)

    tolerance = 1e-5 if dtype is torch.float32 else 2e-2
    found = tiled_and_whole(gpu, run, "_fused_rms_norm _fused_rms_norm_backward")
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


def test_group_norm_in_half_precision_leaves_statistics_that_the_whole_kernel_takes(gpu):
    norm, x = nn.GroupNorm(2, 8).to(gpu, torch.float16), torch.randn(2, 8, 90, 50).to(gpu, torch.float16)
    with tiling_everything(device=gpu) as tiled:
        ours = norm(x)
    assert "native_group_norm" in tiled
    torch.testing.assert_close(*(with_gradients([y], [norm.weight]) for y in (ours, norm(x))), rtol=1e-2, atol=5e-2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [True, False])
def test_cudnns_recurrent_layers(gpu, kind, batch_first):
    rnn = kind(6, 8, 2, bidirectional=True, batch_first=batch_first).to(gpu)
    x = torch.randn(40, 30, 6).to(gpu).requires_grad_()

    def run():
        output, state = rnn(x)
        return with_gradients([output, state[1] if kind is nn.LSTM else state], [x, *rnn.parameters()])

    torch.testing.assert_close(*tiled_and_whole(gpu, run, "_cudnn_rnn _cudnn_rnn_backward"), rtol=1e-3, atol=1e-3)
    with tiling_everything(device=gpu):
        output = rnn(x)[0]
    torch.testing.assert_close(*(with_gradients([y], [x]) for y in (output, rnn(x)[0])), rtol=1e-3, atol=1e-4)


def test_a_recurrent_layer_whose_reserve_exceeds_the_limit(gpu):
    def run():
        return torch.autograd.grad(rnn(x)[0].square().mean(), rnn.weight_hh_l0)[0].cpu()

    rnn, x = nn.LSTM(8, 32).to(gpu), torch.randn(16, 16_000, 8).to(gpu)
    limit = room(gpu, 64 * MIB)
    with outsize.budget(limit, device=gpu):
        ours = run()
    assert peak(gpu) <= limit
    torch.testing.assert_close(ours, run(), rtol=1e-3, atol=1e-6)
    assert peak(gpu) > limit
