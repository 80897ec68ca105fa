"""Recomputing is bit-exact, and no one ever sees a missing tensor."""

import copy
import queue
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cases import seeds
from forcing import ROOMY, evict_all, is_missing, slow_disk
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import outsize
from outsize.memory.policy.eviction import Throughput
from outsize.runtime import private

SHAPE = (4, 8, 48, 48)
LAYERS = [
    lambda: nn.Conv2d(8, 8, 3, padding=1),
    lambda: nn.BatchNorm2d(8),
    lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    lambda: nn.GroupNorm(2, 8),
    lambda: nn.LayerNorm(48),
    lambda: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
    lambda: nn.GELU(),
    lambda: nn.Dropout(0.2),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.Softmax(1),
]


@pytest.fixture
def budget():
    with slow_disk(), outsize.budget(ROOMY, exact=True) as entered:
        yield entered


def two_steps(model, x, residuals, seed, squeeze, *, second_order):
    torch.manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        y = x = x.detach().requires_grad_()
        for layer, residual in zip(model, residuals, strict=True):
            y = y + layer(y) if residual else layer(y)
            squeeze(y)
        loss = y.sin().mean()
        if second_order:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            squeeze(loss)
        loss.backward()
        optimizer.step()
    return [loss, x.grad, *model.state_dict().values(), torch.get_rng_state()]


@given(st.lists(st.tuples(st.sampled_from(LAYERS), st.booleans()), min_size=1, max_size=6), st.booleans(), seeds)
def test_random_models_train_bit_for_bit(layers, second_order, seed):
    model = nn.ModuleList([nn.Conv2d(8, 8, 1), nn.GELU(), nn.Conv2d(8, 8, 1), *(make() for make, _ in layers)])
    residuals, x = [False] * 3 + [residual for _, residual in layers], torch.randn(SHAPE)
    plain = two_steps(copy.deepcopy(model), x, residuals, seed, lambda y: None, second_order=second_order)
    with slow_disk(), outsize.budget(ROOMY, exact=True) as budget:
        ours = two_steps(model, x, residuals, seed, evict_all, second_order=second_order)
    assert budget.report().recomputed_ops > 0
    assert budget.report().spilled_bytes > 0
    assert all(map(torch.equal, ours, plain))


@pytest.mark.slow
def test_a_tiled_result_is_recomputed_with_the_same_slabs():
    def gradients(squeeze):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 3))
        with slow_disk(), outsize.budget("+1GiB") as budget:
            loss = model(torch.randn(1, 1, 2000, 2000)).sum()
            squeeze(loss)
        loss.backward()
        return budget, [*(parameter.grad for parameter in model.parameters()), *model.buffers()]

    (budget, dropped), (_, kept) = gradients(evict_all), gradients(lambda loss: None)
    assert budget.report().tiled_ops > 0
    assert budget.report().spilled_bytes < 1.5 * 8 * 2000 * 2000 * 4
    assert all(map(torch.equal, dropped, kept))


def graph(meddle=lambda hidden: None):
    """A loss whose graph holds `hidden`, which can be made again from the tensor before it."""
    weight = torch.linspace(0, 1, 2**17, requires_grad=True)
    hidden = (weight + 1).sin()
    kept = meddle(hidden)
    return weight, hidden.cos().sum(), kept


def plain_gradient(meddle=lambda hidden: None):
    with private.without_modes():
        return torch.autograd.grad(*graph(meddle)[1::-1])[0]


def test_a_dropped_result_comes_back_once_for_several_backward_passes(budget):
    weight, loss, _ = graph()
    evict_all()
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, weight, retain_graph=True)[0], plain_gradient())
    assert budget.report().recomputed_ops == 2


def past_the_mode(hidden):
    with private.without_modes():
        hidden.data.mul_(2)


@pytest.mark.parametrize("meddle", [lambda x: x.detach().numpy().fill(3), past_the_mode], ids=["numpy", "no mode"])
def test_what_others_have_changed_is_never_dropped(budget, meddle):
    weight, loss, hidden = graph(lambda x: (meddle(x), x)[1])
    evict_all()
    assert not is_missing(hidden)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], plain_gradient(meddle))


def test_a_source_that_was_reached_past_the_engine_is_an_error_and_not_a_wrong_gradient(budget):
    weight = torch.ones(2**17, requires_grad=True)
    hidden = (weight * 2).detach()
    evict_all()
    past_the_mode(weight)
    with pytest.raises(RuntimeError, match="may have changed it"):
        hidden.sum()
    del hidden


def test_a_small_argument_that_changes_later_is_remembered(budget):
    weight, offset = torch.linspace(0, 1, 2**17, requires_grad=True), torch.tensor([1.0])
    source = weight * 2
    loss = source.sin().sum() + (source + offset).cos().sum()
    del source
    offset += 5
    evict_all()
    loss.backward()
    assert budget.report().recomputed_ops == 2
    torch.testing.assert_close(weight.grad, 2 * (2 * weight).cos() - 2 * (2 * weight + 1).sin())


def test_a_chain_of_any_length_is_recomputed_from_the_weights_through_random_draws():
    def run(squeeze):
        torch.manual_seed(0)
        hidden = weight = torch.linspace(0, 1, 2**15 + 5, requires_grad=True)
        for _ in range(400):
            hidden = F.dropout(hidden, 0.001).relu_() + 1
        squeeze()
        return hidden.sum(), torch.autograd.grad(hidden.sum(), weight)[0], torch.get_rng_state()

    plain = run(lambda: None)
    with slow_disk(), outsize.budget(ROOMY, exact=True) as budget:
        evict_all()
        before = budget.report().spilled_bytes
        with mock.patch.object(Throughput, "seconds_for", lambda self, nbytes: nbytes * 1e9):
            ours = run(evict_all)
    assert all(map(torch.equal, ours, plain))
    assert budget.report().recomputed_ops >= 4 * 400
    assert budget.report().spilled_bytes - before < 2 * 2**17


def test_nothing_is_dropped_while_an_older_thread_could_read_it():
    handed, seen = queue.Queue(), []
    (reader := threading.Thread(target=lambda: seen.append(handed.get().sum()), name="reader")).start()
    with slow_disk(), outsize.budget(ROOMY, exact=True) as budget:
        _, _, hidden = graph(lambda x: x)
        evict_all()
        handed.put(hidden.detach())
        reader.join()
        assert seen == [hidden.sum()]
    assert "'reader' began before the budget" in str(budget.report())


@pytest.mark.parametrize("changed_first", [True, False])
def test_autograds_error_for_an_in_place_change_survives(budget, changed_first):
    _, loss, hidden = graph(lambda x: x)
    for action in [lambda: hidden.mul_(2), lambda: evict_all(loss)][:: 1 if changed_first else -1]:
        action()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_checkpoint_and_torch_func_still_work(budget):
    x = torch.randn(2**17, requires_grad=True)

    def function(x):
        y = F.gelu(x * 2).sin()
        evict_all(y)
        return y.sum()

    expected = torch.autograd.grad(F.gelu(x * 2).sin().sum(), x)[0]
    assert torch.equal(torch.autograd.grad(checkpoint(function, x, use_reentrant=False), x)[0], expected)
    assert torch.equal(torch.func.grad(lambda x: F.gelu(x * 2).sin().sum())(x), expected)
