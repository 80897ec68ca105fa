"""The limit against the allocator's ways, and the order of kernels and copies."""

import random

import pytest
import torch
import torch.nn.functional as F
from forcing import is_spilled, never_dropping, spill
from limits import MIB, peak, room
from torch import nn

import outsize
from outsize.memory.dispatch import foreach, optimizer_steps
from outsize.memory.dispatch.engine import engine
from outsize.memory.tiers import cuda, streams

pytestmark = pytest.mark.filterwarnings("ignore:The budget has ended")


@pytest.fixture
def simulated(stand_in):
    return stand_in or pytest.skip("only the stand-in can be told to do this")


def train(gpu, build, x, steps=1, optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.9, foreach=True), each=lambda: None):
    torch.manual_seed(0)
    model, x = build().to(gpu), x.to(gpu)
    optimizer = optimizer(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        each()
    return [tensor.cpu() for tensor in model.state_dict().values()]


def normed():
    layers = [nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(inplace=True), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Conv2d(16, 2, 1))


def deep():
    return nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(256, 256), nn.Tanh())))


@pytest.mark.parametrize("seed", range(3))
def test_a_refusal_at_any_allocation_changes_nothing(gpu, simulated, monkeypatch, seed):
    x, chance, refusals = torch.randn(4, 2, 400, 400), random.Random(seed), []

    def refuses():
        """Once for each tiled operation at most. One that is refused each time that it begins does not fit."""
        if (at := engine().runner.tiled_ops) in refusals or chance.random() >= 0.02:
            return False
        refusals.append(at)
        return True

    with outsize.budget(room(gpu, 64 * MIB), device=gpu) as budget, monkeypatch.context() as patch:
        patch.setattr(simulated.allocator, "refuses", refuses)
        ours = train(gpu, normed, x)
    assert (len(refusals) > 2, budget.report().tiled_ops > 5) == (True, True)
    torch.testing.assert_close(ours, train(gpu, normed, x), rtol=1e-4, atol=1e-5)


def test_a_tiled_norm_that_is_refused_updates_its_running_statistics_once(gpu, simulated, monkeypatch):
    def run(refused):
        count, norm = iter(range(10**6)), nn.BatchNorm1d(8).to(gpu)
        with outsize.budget(room(gpu, 32 * MIB), device=gpu), torch.no_grad(), monkeypatch.context() as patch:
            patch.setattr(simulated.allocator, "refuses", lambda: next(count) == refused)
            norm(x)
        return next(count), norm.running_var.cpu()

    x = torch.randn(4, 8, 2**18).mul(3).to(gpu)
    allocations, truth = run(-1)
    for refused in range(allocations - 1, 0, -(allocations // 8)):
        torch.testing.assert_close(run(refused)[1], truth)


WHOLE_KERNELS = {
    "attention with dropout": lambda x, rnn: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
    "a recurrent layer's backward": lambda x, rnn: torch.autograd.grad(rnn(x)[0].sum(), rnn.weight_hh_l0)[0],
    "a copy of a spilled tensor to the host": lambda x, rnn: spill(x.repeat(64, 1, 1))[:, 1:].cpu(),
}


@pytest.mark.parametrize("name", WHOLE_KERNELS)
def test_a_whole_kernel_that_is_refused_halfway_changes_nothing(gpu, simulated, monkeypatch, name):
    def run(refused):
        torch.manual_seed(0)
        count = iter(range(10**6))
        with monkeypatch.context() as patch:
            patch.setattr(simulated.allocator, "refuses", lambda: next(count) == refused)
            found = WHOLE_KERNELS[name](x, rnn).cpu()
        return next(count), (found, cuda.default_generator(gpu).get_state())

    x, rnn = torch.randn(4, 32, 64).to(gpu), nn.GRU(64, 8).to(gpu)
    with outsize.budget(room(gpu, 512 * MIB), device=gpu):
        allocations, truth = run(-1)
        for refused in range(allocations):
            torch.testing.assert_close(run(refused)[1], truth, rtol=0, atol=0)


def test_another_allocator_is_refused(gpu, simulated, monkeypatch):
    monkeypatch.setattr(torch.get_device_module(gpu), "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(ValueError, match="uses the cudaMallocAsync one"):
        cuda.Device(gpu)


@pytest.mark.parametrize("expands", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_tensors_of_all_sizes_stay_under_the_limit_with_pages_or_with_fixed_segments(gpu, monkeypatch, expands, seed):
    monkeypatch.setattr(cuda, "has_expandable_segments", (expands and cuda.has_expandable_segments()).__bool__)
    draw, live, limit = random.Random(seed), {}, room(gpu, (107 + 7 * seed) * MIB)
    with outsize.budget(limit, device=gpu, exact=True):
        for value in range(60):
            live[value] = torch.full([draw.choice([2, 3, 11, 23, 45]) * MIB], value, dtype=torch.uint8, device=gpu)
            live[other] = live[other := draw.choice(list(live))] + 0
            if len(live) > 12:
                del live[draw.choice(list(live))]
        assert [int(each.max()) for each in live.values()] == list(live)
        live.clear()
    assert peak(gpu) <= limit


@pytest.mark.parametrize("limit", ["100%", "600GiB"])
def test_the_whole_card_leaves_room_for_cudas_libraries(gpu, simulated, monkeypatch, limit):
    monkeypatch.setattr(simulated.allocator, "outside_bytes", 0)
    monkeypatch.setattr(simulated.allocator, "capacity", 3072 * MIB)
    monkeypatch.setattr(simulated.state, "computes", False)
    with outsize.budget(limit, device=gpu), never_dropping():
        kept = [torch.empty(32 * MIB, device=gpu) for _ in range(24)]
        assert (torch.ones(4, 4, device=gpu) @ torch.ones(4, device=gpu)).sum() == 16
        kept.clear()


@pytest.mark.parametrize(("share", "is_slow"), [(12, False), (60, True)])
def test_cudnn_keeps_its_fast_algorithm_unless_that_can_never_fit(gpu, simulated, monkeypatch, share, is_slow):
    monkeypatch.setattr(simulated.state, "workspace_share", share)
    monkeypatch.setattr(simulated.state, "slow_convolutions", set())
    x, weight = torch.randn(1, 4, 512, 1024 + share).to(gpu), torch.randn(1, 4, 1, 1).to(gpu)
    with outsize.budget(room(gpu, 200 * MIB), device=gpu):
        kept = [torch.ones(2 * MIB, device=gpu) for _ in range(22)]
        found = F.conv2d(x, weight).cpu()
        kept.clear()
    assert bool(simulated.state.slow_convolutions) is is_slow
    torch.testing.assert_close(found, F.conv2d(x.cpu(), weight.cpu()))


def test_the_host_does_not_wait_in_a_steady_step(gpu, simulated):
    waits, moved = [], []

    def note():
        waits.append(simulated.clock.waits - simulated.allocator.flushes)
        moved.append(budget.report().read_bytes)

    with outsize.budget(room(gpu, 60 * MIB), device=gpu) as budget:
        train(gpu, deep, torch.randn(4096, 256), steps=4, each=note)
    assert (waits[-1] - waits[-2], moved[-1] - moved[-2] > 20 * MIB) == (0, True)


def test_work_on_a_stream_of_the_users_own(gpu):
    def run():
        torch.manual_seed(0)
        module = torch.get_device_module(gpu)
        hidden, stream = torch.randn(MIB).to(gpu), module.Stream()
        kept = [hidden := hidden.sin() for _ in range(12)]
        stream.wait_stream(module.current_stream())
        with module.stream(stream):
            kept += [each.cos() for each in kept]
        module.current_stream().wait_stream(stream)
        found = [each.mul(2).sum().item() for each in kept]
        module.synchronize()
        return found

    with outsize.budget(room(gpu, 32 * MIB), device=gpu, exact=True) as budget:
        ours = run()
    assert (ours, budget.report().spilled_bytes > 0) == (run(), True)


@pytest.mark.parametrize("missing", ["the copy's wait", "the kernel's wait"])
def test_the_stand_in_notices_a_missing_wait(gpu, simulated, monkeypatch, missing):
    def evict(tensor):
        with engine().exclusively():
            engine().pagers[gpu].evict(engine().pagers[gpu].use(tensor))

    with outsize.budget("+1GiB", device=gpu), monkeypatch.context() as patch:
        evict(torch.ones(MIB, device=gpu))  # The first transfer waits for the whole device.
        if missing == "the kernel's wait":
            patch.setattr(streams.LaunchedCopy, "result", lambda self: None)
            evict(torch.ones(MIB, device=gpu))
            assert "memory was freed without waiting" in str(simulated.state.hazards.pop())
        else:
            for name in ("wait_event", "wait_stream"):
                patch.setattr(torch.get_device_module(gpu).Stream, name, lambda *_: None)
            with pytest.raises(simulated.Hazard, match="without waiting for another stream's write"):
                evict(torch.ones(MIB, device=gpu))
        torch.get_device_module(gpu).synchronize()


def test_a_constant_address_holds_too(gpu):
    if not hasattr(torch.Tensor, "const_data_ptr"):
        pytest.skip("this torch has none")
    with outsize.budget(room(gpu, 32 * MIB), device=gpu):
        address = (tensor := torch.ones(MIB, device=gpu)).const_data_ptr()
        others = [torch.ones(MIB, device=gpu) for _ in range(16)]
        assert (is_spilled(others[0]), is_spilled(tensor), tensor.const_data_ptr()) == (True, False, address)


def wide():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(10)))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_an_optimizer_that_fits_is_not_split(gpu, monkeypatch, kind):
    monkeypatch.setattr(foreach, "run_one_by_one", lambda call, run: pytest.fail(f"{call.op.name} was split"))

    def run():
        return train(gpu, wide, torch.ones(2, 1024), 2, lambda p: torch.optim.AdamW(p, **{kind: True}))

    with outsize.budget("+1GiB", device=gpu):
        ours = run()
    torch.testing.assert_close(ours, run(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("AdamW", {"foreach": True}), ("AdamW", {"fused": True}), ("SGD", {"foreach": True, "momentum": 0.9, "lr": 0.1})],
)
def test_state_that_lives_on_the_host_is_updated_there(gpu, monkeypatch, optimizer, options):
    monkeypatch.setattr(optimizer_steps, "LEAST_HOST_THREADS", 1)
    x, read = torch.randn(2, 1024), []

    def run(each=lambda: None):
        return train(gpu, wide, x, 4, lambda p: getattr(torch.optim, optimizer)(p, **options), each)

    limit = room(gpu, 40 * MIB)
    with outsize.budget(limit, device=gpu) as budget:
        ours = run(lambda: read.append(budget.report().read_bytes))
    assert peak(gpu) <= limit
    assert read[-1] - read[-2] <= 2 * 40 * MIB  # The weights, for forward and for backward.
    torch.testing.assert_close(ours, run(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", ["fused SGD in half precision", "a rate on the GPU"])
def test_an_update_that_the_host_would_get_wrong_stays_on_the_gpu(gpu, monkeypatch, case):
    monkeypatch.setattr(optimizer_steps, "LEAST_HOST_THREADS", 1)
    monkeypatch.setattr(optimizer_steps.OptimizerSteps, "_on_the_host", lambda *_: pytest.fail("It went to the host."))
    dtype = torch.bfloat16 if "half" in case else torch.float32
    with outsize.budget(room(gpu, 40 * MIB), device=gpu):
        weights = [torch.ones(2 * MIB // dtype.itemsize, dtype=dtype, device=gpu).requires_grad_() for _ in range(12)]
        for each in weights:
            each.grad = torch.ones_like(each)
        if "half" in case:
            optimizer = torch.optim.SGD(weights, 0.1, 0.9, fused=True)
        else:
            optimizer = torch.optim.Adam(weights, torch.tensor(0.1).to(gpu), fused=True)
        for _ in range(2):
            optimizer.step()
