"""What runs past the dispatch mode: compiled regions that fit, and backward passes of tiny operations."""

import fresh_process
import pytest
import torch
from forcing import evict_all, is_spilled, spill
from torch import nn

import outsize
from outsize.memory.dispatch import fast_path
from outsize.memory.operators import describe

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.fixture
def seen(monkeypatch):
    """The names of the operations that reach the mode."""
    names, key = [], fast_path._key
    monkeypatch.setattr(fast_path, "_key", lambda op, *rest: names.append(op.name) or key(op, *rest))
    return names


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(("limit", "reason"), [("+8GiB", "only Inductor's"), ("+300MiB", "the compiler needs")])
def test_a_function_that_cannot_stay_compiled_runs_eagerly_says_so_and_compiles_afterwards(fullgraph, limit, reason):
    torch.compiler.reset()
    x, graphs = torch.randn(300, 300), []
    function = torch.compile(lambda x: x.sin() * 2, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    with pytest.warns(UserWarning, match=f"runs eagerly.*{reason}") as warned, outsize.budget(limit):
        result = function(x)
    assert __file__ in [warning.filename for warning in warned]
    assert not graphs
    torch.testing.assert_close([result] * 2, [function(x), function(x)])
    assert graphs


def test_a_region_that_fits_stays_compiled_and_one_that_does_not_is_tiled(seen):
    def run(x):
        torch.manual_seed(0)
        loss = function(x, weight)
        evict_all()
        return loss.detach(), *torch.autograd.grad(loss, weight)

    function = torch.compile(lambda x, w: nn.functional.dropout((x * w).sin()).square().sum(), dynamic=True)
    weight, x = torch.randn(512, requires_grad=True), torch.randn(300, 512)
    with outsize.budget("+2GiB"):
        ours = run(spill(x))
        assert "sin" not in seen
        assert not is_spilled(x)
        with (
            pytest.warns(UserWarning, match="does not fit whole"),
            torch.no_grad(),
            outsize.budget("+1100MiB") as tight,
        ):
            function(torch.zeros(1, 512).expand(300_000, 512), weight)
        assert tight.report().tiled_ops
    torch.testing.assert_close(ours, run(x), rtol=0, atol=0)


TRAINING_A_CELL = """
from outsize.memory.dispatch import fast_path

seen, key = [], fast_path._key
fast_path._key = lambda op, *rest: seen.append(op) or key(op, *rest)

def train(hook=None):
    torch.manual_seed(0)
    cell, sequence, counts = nn.GRUCell(8, 16), torch.randn(30, 4, 8), []
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    if hook:
        cell.bias_hh.register_hook(hook)
    for _ in range(6):
        optimizer.zero_grad()
        state = None
        for item in sequence:
            state = cell(item, state)
        loss, before = state.square().mean(), len(seen)
        loss.backward()
        counts.append(len(seen) - before)
        optimizer.step()
    return dict(counts=counts, weights=nn.utils.parameters_to_vector(cell.parameters()).tolist())

plain = train()
with outsize.budget("+1GiB"):
    roomy, hooked = train(), train(lambda gradient: gradient * 2)
with outsize.budget("+100MiB"):
    held = [torch.ones(2**23) for _ in range(4)]
    tight = train()
answer(plain=plain, roomy=roomy, hooked=hooked, tight=tight)
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """In a process of its own, since one spilled tensor that another test has left keeps every pass under the mode."""
    return fresh_process.run(TRAINING_A_CELL, tmp_path_factory.mktemp("cell"))


def test_a_tiny_backward_pass_that_was_seen_before_passes_the_mode_by(cell):
    counts = cell["roomy"]["counts"]
    assert (counts[0] > 100, counts[-1]) == (True, 1)  # The seed of the gradient.
    assert cell["roomy"]["weights"] == cell["plain"]["weights"]


def test_one_with_a_hook_or_in_little_room_is_seen_every_time(cell):
    assert min(cell["hooked"]["counts"] + cell["tight"]["counts"]) > 100


@pytest.mark.parametrize("operator", ["prod", "cumprod", "linalg_pinv"])
def test_an_operator_whose_gradient_depends_on_the_mode_is_known(operator):
    packet = getattr(torch.ops.aten, operator)
    assert describe(getattr(packet, packet.overloads()[0])).differs_under_a_mode
    assert not describe(torch.ops.aten.mul.Tensor).differs_under_a_mode
