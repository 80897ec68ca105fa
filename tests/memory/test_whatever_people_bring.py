"""Code that is not a plain feed-forward network gives plain PyTorch's results."""

import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fresh_process
import pytest
import safetensors.torch
import torch
from cases import seeds
from forcing import ROOMY, evict_all, is_spilled, slow_disk, spill, tiling_everything
from hypothesis import given
from hypothesis import strategies as st
from random_programs import run_program
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import outsize
from outsize.memory.dispatch.engine import engine

MIB = 2**20
SIDE = 192


@given(seeds, st.integers(10, 60))
def test_random_programs_equal_plain_pytorch(seed, length):
    plain = run_program(seed, length, SIDE)
    with slow_disk(), outsize.budget(ROOMY, exact=True):
        ours = run_program(seed, length, SIDE, squeeze=evict_all)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


def test_random_programs_under_random_limits(tmp_path):
    found = fresh_process.run(
        f"""
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import random
        from random_programs import digest, run_program
        rows = []
        for seed in range(8):
            plain = digest(run_program(seed, 60, 512))
            room = random.Random(seed).randrange(36, 48) * MIB
            with outsize.budget(f"+{{room}}", exact=True) as budget:
                results = run_program(seed, 60, 512, ballast=12)
            rows.append([digest(results) == plain, budget.report().spilled_bytes > 0])
            del results
        answer(rows=rows)
        """,
        tmp_path,
    )
    assert found["rows"] == [[True, True]] * 8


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
    "checkpoint": lambda x: checkpoint(lambda y: (y @ y).tanh().cos(), x / 16, use_reentrant=False),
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


def with_flex_attention(x):
    heads = x.view(2, 3, SIDE, -1)
    return flex_attention(heads, heads.cos(), heads, score_mod=lambda score, b, h, q, k: score - (q - k).abs())


@pytest.mark.filterwarnings("ignore:.*(non-leaf|deprecated|without torch.compile)")
@pytest.mark.parametrize(
    ("function", "needs_grad", "inner"),
    [
        (lambda x: torch.cond(x.sum() < 1e9, lambda y: y.sin(), lambda y: y.tanh(), [x]), True, {"sin", "cos"}),
        (with_flex_attention, False, {"bmm"}),
    ],
    ids=["cond", "flex attention"],
)
def test_the_operations_inside_a_higher_order_operator_are_bounded_too(function, needs_grad, inner):
    def run():
        y = function(x)
        return y, torch.autograd.grad(y.sum(), x) if needs_grad else None

    x = torch.randn(SIDE, SIDE, requires_grad=needs_grad)
    with tiling_everything() as tiled:
        ours = run()
    assert inner <= tiled
    torch.testing.assert_close(ours, run(), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_read_a_spilled_dataset_while_the_parent_spills_more():
    with outsize.budget(ROOMY, exact=True):
        dataset = torch.utils.data.TensorDataset(spill(torch.arange(16.0)[:, None].repeat(1, 2**16)))
        seen = []
        for (batch,) in torch.utils.data.DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork"):
            seen += batch.mean(1).tolist()
            dataset.tensors[0].add_(100)
            spill(torch.full([2**20], -1.0))
    assert seen == list(range(16))


LATE_PEER = """
import sys, time, torch
torch.distributed.init_process_group("gloo", sys.argv[1], rank=1, world_size=2)
sys.stdin.read()
time.sleep(0.3)
for _ in range(2):
    torch.distributed.all_reduce(torch.ones(2**20))
torch.distributed.destroy_process_group()
"""


def test_memory_that_a_collective_works_on_stays_in_place_until_it_has_ended(tmp_path, monkeypatch):
    from torch.distributed._functional_collectives import all_reduce

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = f"file://{tmp_path}/store"
    with subprocess.Popen([sys.executable, "-c", LATE_PEER, store], stdin=subprocess.PIPE) as peer:
        torch.distributed.init_process_group("gloo", store, rank=0, world_size=2)
        try:
            with outsize.budget(ROOMY, exact=True):
                work = torch.distributed.all_reduce(bucket := spill(torch.ones(2**20)), async_op=True)
                evict_all()  # For spare room, which is not worth a wait.
                has_stayed = not is_spilled(bucket) and not work.is_completed()
                peer.stdin.close()
                with engine().exclusively():
                    assert not engine().pagers[bucket.device].can_fit(2**62)
                has_waited = work.is_completed()
                work.wait()
                total = all_reduce(bucket, "sum", torch.distributed.group.WORLD).wait()
                evict_all()
                assert (has_stayed, has_waited, is_spilled(bucket), is_spilled(total)) == (True, True, True, True)
                assert total.unique().tolist() == [3]
        finally:
            torch.distributed.destroy_process_group()


def test_saving_with_safetensors_leaves_the_weights_movable(tmp_path):
    with outsize.budget("+160MiB", exact=True):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(20)))
        safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
        assert torch.ones(24 * MIB).mean() == 1


def test_a_gradient_scaler_unscales_one_gradient_at_a_time():
    with outsize.budget("+100MiB"):
        gradients, found = [torch.full([4 * MIB], 8.0) for _ in range(10)], torch.zeros(1)
        gradients[6][5] = torch.inf
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor(0.25))
        assert (found.item(), [gradient.min().item() for gradient in gradients]) == (1, [2] * 10)


def test_threads_that_each_enter_the_budget():
    def work(seed):
        with budget:
            x = torch.full([2**18], float(seed))
            for _ in range(20):
                x = x + 1
                evict_all()
            return x.mean().item()

    budget = outsize.budget(ROOMY)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(3))) == [20, 21, 22]


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation", ["x[x > 0]", "(x > 0).nonzero()", "torch.ones(4).repeat_interleave(torch.full([4], 10**7))"]
)
def test_a_result_whose_size_depends_on_the_data_stays_inside_the_limit(operation, tmp_path):
    code = f"""
        base = start_measuring()
        with outsize.budget(base + 100 * MIB):
            x = torch.ones(200, 200, 200)
            few, many = x[x < 0], {operation}
        peak = status("VmHWM") - base
        answer(peak=peak, few=len(few), is_right=torch.equal(many, {operation}))
        """
    found = fresh_process.run(code, tmp_path)
    assert found["peak"] <= 100 * MIB
    assert found["few"] == 0
    assert found["is_right"]


@pytest.mark.slow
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
    assert found["peak"] <= 110 * MIB < found["plain_peak"] / 2
    assert found["ours"] == pytest.approx(found["plain"], rel=1e-3)


@pytest.mark.slow
def test_models_that_tensorflow_saved_come_over_as_the_docs_say(tmp_path):
    found = fresh_process.run(
        f"""
        with outsize.budget("+1GiB"):
            import keras
            from keras.layers import LSTM, Conv2DTranspose, DepthwiseConv2D, SeparableConv2D
            stacks = dict(
                lstm=[keras.Input((5, 2)), LSTM(3)],
                convolutions=[keras.Input((6, 6, 2)), DepthwiseConv2D(3), Conv2DTranspose(2, 2), SeparableConv2D(2, 2)],
            )
            sums = []
            for name, stack in stacks.items():
                model = keras.Sequential(stack)
                model.load_weights({str(Path(__file__).parents[1] / "frozen")!r} + f"/tensorflow-2.15-{{name}}.h5")
                sums.append(float(model.predict(np.ones((1, *model.input_shape[1:])), verbose=0).sum()))
        answer(sums=sums)
        """,
        tmp_path,
    )
    assert found["sums"] == pytest.approx([0.150169045, -6.40808201], rel=1e-5)  # As TensorFlow gave them.


def test_keras_on_another_backend_is_refused(monkeypatch):
    keras = types.SimpleNamespace(backend=types.SimpleNamespace(backend=lambda: "tensorflow"))
    monkeypatch.setitem(sys.modules, "keras", keras)
    with pytest.raises(RuntimeError, match=r"tensorflow backend.*KERAS_BACKEND"), outsize.budget(ROOMY):
        pass
