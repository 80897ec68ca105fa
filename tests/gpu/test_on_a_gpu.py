"""The same tests run on CUDA, and with `--stand-in` on a device that is as strict."""

import collections
import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
import writing_threads
from forcing import evict_all, is_spilled, never_dropping, slow_disk, spill, tiling_everything
from limits import MIB, peak, room
from torch import nn

import outsize
from outsize.memory.dispatch.engine import engine
from outsize.memory.tiers import machine
from outsize.memory.tiers.arenas import FileArena, PinnedArena
from outsize.runtime import private

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:The budget has ended")


def place_of(tensor):
    return type(engine().pagers.find(tensor).state.slot.arena)


@pytest.fixture(params=["pinned", "disk"])
def below(request, gpu, monkeypatch):
    """Where evicted storages go."""
    if request.param == "disk":
        tier = engine().tier(gpu)
        while tier.leave():
            pass
        monkeypatch.setattr(tier, "_take_slot", tier._files.take)
    return {"pinned": PinnedArena, "disk": FileArena}[request.param]


def step(build, x, gpu):
    torch.manual_seed(0)
    model = build().to(gpu)
    model(x.to(gpu)).square().mean().backward()
    return [tensor.cpu() for tensor in [*(parameter.grad for parameter in model.parameters()), *model.buffers()]]


def deep(dropout=0.1):
    return nn.Sequential(*(m for _ in range(40) for m in (nn.Linear(256, 256), nn.GELU(), nn.Dropout(dropout))))


def volumetric():
    down = [nn.Conv3d(1, 12, 3, padding=1), nn.BatchNorm3d(12), nn.SiLU(), nn.MaxPool3d(2)]
    return nn.Sequential(*down, nn.InstanceNorm3d(12), nn.ConvTranspose3d(12, 4, 2, 2), nn.Softmax(1))


def test_spilling_is_bit_exact_and_inside_the_limit(gpu, below):
    x, limit = torch.randn(4096, 256), room(gpu, 48 * MIB)
    with outsize.budget(limit, device=gpu, exact=True) as budget, never_dropping():
        ours = step(deep, x, gpu)
    assert peak(gpu) <= limit
    assert budget.report().spilled_bytes > 100 * MIB
    torch.testing.assert_close(ours, step(deep, x, gpu), rtol=0, atol=0)
    assert peak(gpu) > 2 * limit


def test_recomputing_is_bit_exact(gpu):
    x, limit = torch.randn(4096, 256), room(gpu, 48 * MIB)
    with slow_disk(), outsize.budget(limit, device=gpu, exact=True) as budget:
        ours = step(deep, x, gpu)
    assert peak(gpu) <= limit
    assert budget.report().recomputed_ops > 10
    torch.testing.assert_close(ours, step(deep, x, gpu), rtol=0, atol=0)


def test_a_volume_whose_one_activation_exceeds_the_limit(gpu, below):
    x, limit = torch.randn(1, 1, 150, 140, 144), room(gpu, 64 * MIB)
    with outsize.budget(limit, device=gpu) as budget:
        ours = step(volumetric, x, gpu)
    report = budget.report()
    assert report.peak_bytes <= peak(gpu) <= limit
    assert report.tiled_ops > 10
    assert f"on {gpu}\non the host" in str(report)
    torch.testing.assert_close(ours, step(volumetric, x, gpu), rtol=2e-3, atol=2e-5)


def test_the_process_keeps_its_own_limit_by_going_on_to_disk(gpu):
    torch.ones(8, device=gpu).mul(2).mean().item()  # The kernels' code takes host memory too.
    with outsize.budget(room(gpu, 64 * MIB), device=gpu, host_limit="+700MiB") as budget:
        kept = [torch.full([8 * MIB], float(n), device=gpu) for n in range(40)]
        assert {place_of(tensor) for tensor in kept if is_spilled(tensor)} == {PinnedArena, FileArena}
        pinned = engine().tier(gpu).upper_tier_bytes()
        host = engine().pagers[torch.device("cpu")]
        with engine().exclusively():
            host.make_room(host.free_bytes() + 100 * MIB)
        assert engine().tier(gpu).upper_tier_bytes() <= pinned - 100 * MIB
        assert [tensor.mean().item() for tensor in kept] == list(range(40))
        del kept
    assert budget.report().host_peak_bytes <= budget.report().host_limit_bytes


def test_a_tensor_larger_than_both_limits_crosses_the_bus_in_slabs(gpu):
    limit = room(gpu, 32 * MIB)
    torch.ones(8).to(gpu).add_(1).cpu()
    with outsize.budget(limit, device=gpu, host_limit="+150MiB") as budget:
        back = torch.ones(50 * MIB).to(gpu).add_(1).cpu()
        assert (back.min(), back.max()) == (2, 2)
    assert peak(gpu) <= limit
    assert budget.report().host_peak_bytes <= budget.report().host_limit_bytes


def test_without_a_device_the_limit_goes_to_the_gpu_that_is_used(gpu):
    with outsize.budget("+200MiB") as budget:
        limit = torch.get_device_module(gpu).memory_reserved() + 200 * MIB
        assert torch.ones(100 * MIB, device=gpu.type).sum() == 100 * MIB
    assert (budget.device, budget.report().device) == (gpu, str(gpu))
    assert peak(gpu) <= limit < budget.report().host_limit_bytes


def test_a_budget_for_the_cpu_leaves_the_gpu_alone(gpu):
    with outsize.budget("+8GiB", device="cpu") as budget:
        assert torch.ones(MIB, device=gpu).sum() == MIB
    assert (budget.report().device, budget.report().tiled_ops) == ("cpu", 0)


def test_the_allocators_cap_is_restored(gpu):
    module = torch.get_device_module(gpu)
    before = module.get_per_process_memory_fraction()
    with outsize.budget(room(gpu, 64 * MIB), device=gpu):
        assert module.get_per_process_memory_fraction() < before
    assert module.get_per_process_memory_fraction() == before


def test_tensors_and_backward_outlive_the_block(gpu, below):
    weight = torch.randn(2 * MIB, device=gpu, requires_grad=True)

    def forward():
        hidden = weight
        for _ in range(20):
            hidden = hidden.sin()
        return hidden.sum()

    limit = room(gpu, 48 * MIB)
    with pytest.warns(UserWarning, match="lie in host memory"), outsize.budget(limit, device=gpu, exact=True):
        loss = forward()
    assert peak(gpu) <= limit
    assert torch.equal(*(torch.autograd.grad(each, weight)[0] for each in (loss, forward())))


def test_what_the_host_cannot_take_at_the_end_is_an_error_and_not_garbage(gpu, below, monkeypatch):
    budget = outsize.budget(room(gpu, 32 * MIB), device=gpu)
    monkeypatch.setattr(machine, "available_bytes", lambda: 0)
    with budget:
        large = torch.ones(20 * MIB, device=gpu)
    if below is FileArena:
        with pytest.raises(RuntimeError, match=r"spilled to disk.*inside `with outsize.budget"):
            large[:4].sum()
    with budget:
        assert large.sum() == 20 * MIB


def test_a_glance_at_a_tensor_that_is_too_large_to_fetch(gpu, below, tmp_path):
    with outsize.budget(room(gpu, 32 * MIB), device=gpu):
        large = torch.zeros(5, 4 * MIB, device=gpu)
        assert place_of(large) is below
        large[2, 5:9].cumsum_(0).add_(torch.arange(4, device=gpu)).cumprod_(0)
        large[3, ::MIB].fill_(2).cumprod_(0)
        assert large[3, ::MIB].tolist() == [2, 4, 8, 16]
        assert large[3, MIB].item() == 4
        assert "0., 0., 0." in repr(large)
        safetensors.save_file({"large": large}, tmp_path / "large.safetensors")
    assert safetensors.load_file(tmp_path / "large.safetensors")["large"].sum() == 30


def test_an_address_that_was_handed_out_holds_while_its_tensor_lives(gpu, below):
    with outsize.budget("+1GiB", device=gpu):
        tensor = spill(torch.ones(MIB, device=gpu))
        alias = tensor.detach()
        address = alias.data_ptr()
        evict_all()
        assert not is_spilled(tensor)
        assert private.address_of(tensor.untyped_storage()) == address
        del alias
        assert spill(tensor).sum() == MIB


@pytest.mark.parametrize("seed", range(2))
def test_no_write_of_any_thread_is_lost(gpu, seed):
    writing_threads.check_no_write_is_lost(seed, gpu, [writing_threads.by_method, writing_threads.by_operator])


def test_a_deep_copy_and_a_checkpoint_find_room(gpu, below, tmp_path):
    limit = room(gpu, 32 * MIB)
    with outsize.budget(limit, device=gpu):
        twin = copy.deepcopy(torch.ones(30 * MIB, device=gpu))
        torch.save(twin.add_(1), tmp_path / "twin.pt")
    assert peak(gpu) <= limit
    assert torch.load(tmp_path / "twin.pt", map_location="cpu").mean() == 2


def test_plan_on_a_gpu(gpu):
    x = torch.randn(8192, 256)
    job = outsize.Job(lambda: deep(dropout=0.0), [(x, x)], loss=F.mse_loss, optimizer=lambda p: torch.optim.SGD(p, 0.1))
    limit = room(gpu, 150 * MIB)
    plan = outsize.plan(job, memory=limit, device=gpu)
    assert peak(gpu) <= limit
    assert (plan.device, plan.fits) == (str(gpu), True)
    torch.get_device_module(gpu).empty_cache()
    base = torch.get_device_module(gpu).memory_reserved()
    step(job.model, x, gpu)
    assert plan.plain_bytes - plan.plain_parts["base"] == pytest.approx(peak(gpu) - base, rel=0.1)


def test_an_unforeseen_workspace_is_made_room_for(gpu):
    limit = room(gpu, 400 * MIB)
    with outsize.budget(limit, device=gpu):
        kept = [torch.ones(4 * MIB, device=gpu) for _ in range(24)]
        x = torch.rand(64, 2**17, device=gpu)
        assert torch.equal(x.cummax(1).values[:, -1], x.sort(1).values[:, -1])
        assert all(tensor.sum() == 4 * MIB for tensor in kept)
    assert peak(gpu) <= limit


def test_what_cannot_fit_is_refused_and_fits_at_the_limit_named(gpu):
    def run(limit):
        with outsize.budget(limit, device=gpu):
            return torch.ones(2**23, device=gpu).cummax(0).values.max().item()

    with pytest.raises(outsize.BudgetError, match=r"(?s)cummax.*cannot be tiled") as caught:
        run(room(gpu, 64 * MIB))
    needed = caught.value.needed_bytes
    del caught
    gc.collect()
    assert run(needed) == 1


@pytest.mark.parametrize("training", [True, False])
def test_cudnns_batch_norm_is_tiled(gpu, training):
    def run():
        leaves = [each.clone().requires_grad_() for each in (x, weight, bias)]
        running = [torch.zeros(8, device=gpu), torch.ones(8, device=gpu)]
        y = torch.cudnn_batch_norm(*leaves, *running, training, 0.1, 1e-5)[0]
        return [each.cpu() for each in (y, *running, *torch.autograd.grad(y.sin().sum(), leaves))]

    x, weight, bias = (torch.randn(shape, device=gpu) for shape in ([3, 8, 50, 40], [8], [8]))
    with tiling_everything(device=gpu) as tiled:
        ours = run()
    assert {"cudnn_batch_norm", "cudnn_batch_norm_backward" if training else "native_batch_norm_backward"} <= tiled
    torch.testing.assert_close(ours, run(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_a_transformer_with_every_operation_tiled(gpu, below, seed):
    def run():
        torch.manual_seed(seed)
        layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, activation="gelu", batch_first=True)
        model = nn.Sequential(nn.Embedding(500, 128), layer, nn.Linear(128, 500)).to(gpu)
        tokens, optimizer = torch.randint(500, (4, 70)).to(gpu), torch.optim.SGD(model.parameters(), 0.1, foreach=True)
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    with tiling_everything(seed, device=gpu) as tiled:
        ours = run()
    assert {"embedding", "addmm", "native_layer_norm", "_log_softmax"} <= tiled
    torch.testing.assert_close(ours, run(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_random_views_and_writes_under_random_limits(gpu, seed):
    moves = [
        lambda a, b: a.sin() * b,
        lambda a, b: a.T,
        lambda a, b: a[1].expand_as(b).clone(),
        lambda a, b: a.mul_(0.5),
        lambda a, b: a[::2].add_(b[1::2].clone()).repeat(2, 1),
        lambda a, b: a[7:9].neg_().sum() + b,
        lambda a, b: a.cpu().to(gpu),
    ]

    def run():
        draw, live = random.Random(seed), [torch.manual_seed(seed) and torch.randn(1024, 1024).to(gpu)]
        for _ in range(60):
            live.append(draw.choice(moves)(draw.choice(live), draw.choice(live)))
            if draw.random() < 0.3:
                del live[draw.randrange(len(live))]
        return [tensor.cpu() for tensor in live]

    limit = room(gpu, random.Random(seed).randrange(24, 60) * MIB)
    with outsize.budget(limit, device=gpu, exact=True) as budget:
        ours = run()
    assert peak(gpu) <= limit
    assert budget.report().spilled_bytes
    torch.testing.assert_close(ours, run(), rtol=0, atol=0)


Sample = collections.namedtuple("Sample", "input target")


@pytest.mark.parametrize("told", [True, False])
def test_fit_moves_the_model_and_the_batches(gpu, told, tmp_path):
    def fit(device, model):
        job = outsize.Job(model, data, loss=F.mse_loss, optimizer=lambda p: torch.optim.SGD(p, 0.1), batch_size=2)
        return outsize.fit(job, memory="+300MiB", epochs=2, device=device, run_dir=tmp_path / str(device))

    data = [Sample(torch.randn(300), torch.randn(200)) for _ in range(4)]
    on_cpu = fit("cpu", lambda: nn.Linear(300, 200))
    run = fit(gpu.type, lambda: nn.Linear(300, 200)) if told else fit(None, lambda: nn.Linear(300, 200).to(gpu))
    assert (run.model.weight.device, run.report.device) == (gpu, str(gpu))
    assert run.losses == pytest.approx(on_cpu.losses, rel=1e-4)
    torch.testing.assert_close(*(safetensors.load_file(each.weights_path) for each in (run, on_cpu)))
