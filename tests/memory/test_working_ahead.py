"""Transfers in the background, and copies that are kept, never bring back stale bytes."""

import ctypes
import threading

import pytest
import torch
from forcing import ROOMY, evict_all, is_spilled, never_dropping, spill, tracks_writes

import outsize
from outsize.memory.dispatch.engine import CPU, engine
from outsize.memory.threads import membership
from outsize.memory.timeline import timeline

MIB = 2**20


@pytest.fixture(params=["made directly", "reshaped by matmul"])
def copied(request):
    """A resident activation of twos, which has a copy on disk."""
    with never_dropping(), outsize.budget(ROOMY, exact=True):
        evict_all()
        if request.param == "made directly":
            activation = spill(torch.ones(MIB, requires_grad=True) * 2)
        else:  # Its result has another version counter than the kernel's.
            activation = spill(torch.ones(4, 512, 2, requires_grad=True) @ torch.ones(2, 512))
        activation.detach().roll(1)
        assert engine().pagers[CPU].transfers.is_copied(engine().pagers.find(activation))
        yield activation


def test_a_clean_activation_is_not_written_twice(copied):
    evict_all()
    before = engine().host.link.writes.nbytes
    assert copied.detach().mean() == 2
    assert not is_spilled(copied)
    evict_all()
    assert is_spilled(copied)
    assert engine().host.link.writes.nbytes == before


class AddOneUnseen(torch.autograd.Function):
    """As an extension's kernel would."""

    @staticmethod
    def forward(context, x):
        with torch.utils._python_dispatch._disable_current_modes():
            x.data.add_(1)
        context.mark_dirty(x)
        return x


def in_another_thread(x):
    (thread := threading.Thread(target=x.detach().add_, args=[1])).start()
    thread.join()


def through_its_address(x):
    memory = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
    memory[:] = [3.0] * x.numel()


WRITES = {
    "an operation": lambda x: x.add_(1),
    "data": lambda x: x.data.add_(1),
    "numpy": lambda x: x.detach().numpy().fill(3),
    "a custom function": AddOneUnseen.apply,
    "another thread": in_another_thread,
    "its address": through_its_address,
}


@pytest.mark.parametrize("way", WRITES)
def test_any_write_makes_the_copy_stale(copied, way):
    WRITES[way](copied)
    evict_all()
    assert copied.detach().mean() == 3


@tracks_writes
def test_an_unchanged_weight_is_written_once():
    with outsize.budget(ROOMY, exact=True):
        evict_all()
        weight = spill(torch.nn.Parameter(torch.ones(MIB)))
        before = engine().host.link.writes.nbytes
        for _ in range(3):
            assert weight.detach().roll(1).mean() == 1
            assert not is_spilled(weight)
            spill(weight)
        assert engine().host.link.writes.nbytes == before
        weight.detach().add_(1)
        assert spill(weight).mean() == 2


@tracks_writes
@pytest.mark.parametrize(
    "kind", [{"foreach": False}, *(pytest.param({n: True}, marks=pytest.mark.slow) for n in ("foreach", "fused"))]
)
def test_weights_and_optimizer_state_cross_once_each_way_in_a_step(kind):
    def train(count, squeeze=lambda: None):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(MIB)) for _ in range(16)]
        optimizer = torch.optim.AdamW(weights, **kind)
        for weight in weights:
            weight.grad = torch.randn(MIB)
        optimizer.step()
        # Nothing is resident at either end, or one step's writes would be counted in the next.
        squeeze()
        before = count()
        for _ in range(2):
            optimizer.step()
        squeeze()
        return weights, [(now - then) / 2 for now, then in zip(count(), before, strict=True)]

    plain, _ = train(list)
    with outsize.budget("+100MiB", exact=True) as budget:
        ours, (written, read) = train(lambda: [budget.report().spilled_bytes, budget.report().read_bytes], evict_all)
    assert all(map(torch.equal, ours, plain))
    assert 0 < written <= 3 * 64 * MIB * 1.05
    assert read <= 4 * 64 * MIB * 1.05


def test_a_deep_model_writes_behind_and_reads_ahead_with_the_same_bits():
    def gradient():
        hidden = weight
        for _ in range(60):
            hidden = (hidden * 1.01).sin()
        return torch.autograd.grad(hidden.sum(), weight)[0]

    weight = torch.randn(MIB, requires_grad=True)
    timeline.events.clear()
    with never_dropping(), outsize.budget("+150MiB", exact=True):
        ours = [gradient() for _ in range(2)]
    assert {event.name for event in timeline.events if "queue" in event.thread} == {"write", "read"}
    assert [t.name for t in membership.by_ident().values() if "outsize" in t.name] == ["outsize-transfer-monitor"]
    assert all(torch.equal(each, gradient()) for each in ours)


def test_a_storage_that_backward_changes_on_disk_is_not_read_ahead_meanwhile():
    def change(gradient):
        pager = engine().pagers[CPU]
        pager.lookahead.recent_needs.extend([0] * 100)
        spill(activation).detach()[0].add_(1)
        reading.append(engine().pagers.find(activation) in pager.transfers._incoming)

    with outsize.budget(ROOMY, exact=True):
        evict_all()
        weight, reading = torch.ones(64, MIB // 16, requires_grad=True), []
        loss, activation = weight.sum(), weight * 2
        loss.register_hook(change)
        loss.backward()
        assert activation.detach().roll(1, 0).mean(1)[:3].tolist() == [2, 3, 2]
    assert reading == [False]


def test_with_room_to_spare_operations_take_the_fast_path_and_their_results_can_still_be_evicted(monkeypatch):
    with outsize.budget(ROOMY):
        pager, x = engine().pagers[CPU], torch.ones(MIB)
        monkeypatch.setattr(pager, "is_all_resident", True)  # Earlier tests may have left tensors on disk.
        kept, clock = [x + 1], pager._policy.clock
        kept += [x + 1 for _ in range(20)]
        assert pager._policy.clock == clock
        evict_all()
        assert all(is_spilled(tensor) and tensor.mean() == 2 for tensor in kept)
