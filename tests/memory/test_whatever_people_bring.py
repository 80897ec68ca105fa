"""Code that is not a plain feed-forward network gives plain PyTorch's results."""

import random
import sys
import types

import fresh_process
import pytest
import torch
from cases import seeds
from forcing import ROOMY, evict_all, slow_disk, tiling_everything
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import outsize

MIB = 2**20
SIDE = 192

MOVES = [
    lambda a, b: a.sin(),
    lambda a, b: a * b,
    lambda a, b: (a @ b) / SIDE,
    lambda a, b: a.softmax(0),
    lambda a, b: a.T,
    lambda a, b: a.detach(),
    lambda a, b: a[1].expand(SIDE, SIDE),
    lambda a, b: a.clone().relu_(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[::2].add_(b[1::2].clone()).repeat(2, 1),
    lambda a, b: torch.dropout(a, 0.1, True),
    lambda a, b: torch.from_numpy(a.detach().numpy()),
    lambda a, b: a.detach().numpy().fill(0.25) or a,
    lambda a, b: torch.autograd.grad(a.square().sum(), b, retain_graph=True)[0],
]


def run_program(seed, length, squeeze):
    """Random views, writes, aliases, deletions and backward passes. An error is a result like any other."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(SIDE, SIDE, requires_grad=True) for _ in range(2)]
    live, errors = [leaf * 1 for leaf in leaves], []
    for position in range(length):
        try:
            live.append(draw.choice(MOVES)(draw.choice(live), draw.choice(live)))
            if draw.random() < 0.2:
                live[-1].sum().backward(retain_graph=True)
        except RuntimeError:
            errors.append(position)
        while len(live) > 2 and draw.random() < 0.5:
            del live[draw.randrange(len(live) - 1)]
        if draw.random() < 0.5:
            squeeze(*live)
    return errors, live, [leaf.grad for leaf in leaves], torch.get_rng_state()


@given(seeds, st.integers(10, 60))
def test_random_programs_equal_plain_pytorch(seed, length):
    plain = run_program(seed, length, lambda *live: None)
    with slow_disk(), outsize.budget(ROOMY, exact=True):
        ours = run_program(seed, length, evict_all)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


class NumpySquare(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        result = x.clone()
        result.numpy()[:] **= 2
        return result

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(2 * context.saved_tensors[0].detach().numpy()) * gradient


def with_a_hook(x):
    (y := x * 2).register_hook(lambda gradient: gradient.flip(0))
    return y.sin()


def in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x).float() / SIDE


def in_inference_mode(x):
    with torch.inference_mode():
        y = nn.functional.linear(x.T.reshape(2, -1, SIDE), x).softmax(-1)
    return x * y.view_as(x).clone()


FEATURES = {
    "custom function": lambda x: NumpySquare.apply(x.sin()),
    "hook": with_a_hook,
    "autocast": in_autocast,
    "inference mode": in_inference_mode,
    "double backward": lambda x: torch.autograd.grad(x.tanh().sum(), x, create_graph=True)[0],
    "complex": lambda x: (torch.fft.fft(x) * torch.complex(x, x).conj()).real / SIDE,
    "sparse": lambda x: torch.sparse.mm(torch.eye(SIDE).to_sparse(), x),
    "mask": lambda x: x[x > 0].sum() / SIDE + x.masked_select(x < 0).mean() + len(x.nonzero()),
}


@pytest.mark.filterwarnings("ignore:.*(non-leaf|deprecated)")
@pytest.mark.parametrize("name", FEATURES)
def test_values_and_gradients(name):
    def run(x):
        y = FEATURES[name](x)
        return y, torch.autograd.grad(y.sum(), x)

    x = torch.randn(SIDE, SIDE, requires_grad=True)
    with tiling_everything():
        ours = run(x)
    tolerance = 2e-2 if name == "autocast" else 1e-5
    torch.testing.assert_close(ours, run(x), rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_compiled_function_runs_eagerly_under_the_budget():
    x = torch.randn(SIDE, SIDE)
    with tiling_everything() as tiled:
        result = torch.compile(lambda x: x.sin() * 2)(x)
    assert "sin" in tiled
    torch.testing.assert_close(result, x.sin() * 2)


@pytest.mark.parametrize(
    "operation", ["x[x > 0]", "(x > 0).nonzero()", "torch.ones(4).repeat_interleave(torch.full([4], 10**7))"]
)
def test_a_result_whose_size_depends_on_the_data_is_refused_beforehand(operation, tmp_path):
    code = f"""
        base = start_measuring()
        try:
            with outsize.budget(base + 100 * MIB):
                x = torch.ones(200, 200, 200)
                few = x[x < 0]
                {operation}
        except outsize.BudgetError as error:
            answer(peak=status("VmHWM") - base, few=len(few))
        """
    found = fresh_process.run(code, tmp_path)
    assert found["peak"] <= 100 * MIB
    assert found["few"] == 0


@pytest.mark.parametrize("flavour", ["foreach", "fused"])
def test_a_model_whose_state_alone_exceeds_the_limit(flavour, tmp_path):
    found = fresh_process.run(
        f"""
        def train():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(50_000, 512), nn.Linear(512, 20_000))
            optimizer, tokens = torch.optim.AdamW(model.parameters(), {flavour}=True), torch.arange(64) * 300
            for _ in range(2):
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(tokens), tokens)).backward()
                optimizer.step()
            return loss.item()
        base = start_measuring()
        with outsize.budget(base + 90 * MIB):
            ours = train()
        answer(peak=status("VmHWM") - base, ours=ours, plain=train())
        """,
        tmp_path,
    )
    assert found["peak"] <= 90 * MIB
    assert found["ours"] == pytest.approx(found["plain"], rel=1e-5)


def test_keras_fit_inside_a_budget(tmp_path):
    found = fresh_process.run(
        """
        with outsize.budget():
            import keras
        def train():
            keras.utils.set_random_seed(0)
            layers = [keras.layers.Conv3D(8, 3), keras.layers.BatchNormalization(), keras.layers.ReLU()]
            model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling3D(), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model.fit(x, np.ones(2), batch_size=1, verbose=0).history["loss"]
        x = np.random.default_rng(0).random((2, 112, 112, 112, 1), np.float32)
        base = start_measuring()
        with outsize.budget(base + 110 * MIB):
            ours = train()
        peak, plain = status("VmHWM") - base, train()
        answer(peak=peak, plain_peak=status("VmHWM") - base, ours=ours, plain=plain, backend=keras.backend.backend())
        """,
        tmp_path,
    )
    assert found["backend"] == "torch"
    assert found["peak"] <= 110 * MIB < found["plain_peak"] / 3
    assert found["ours"] == pytest.approx(found["plain"], rel=1e-3)


def test_keras_on_another_backend_is_refused(monkeypatch):
    keras = types.SimpleNamespace(backend=types.SimpleNamespace(backend=lambda: "tensorflow"))
    monkeypatch.setitem(sys.modules, "keras", keras)
    with pytest.raises(RuntimeError, match=r"tensorflow backend.*KERAS_BACKEND"), outsize.budget(ROOMY):
        pass
