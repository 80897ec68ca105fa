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


def test_a_nested_region_that_runs_eagerly_has_its_gradient():
    block = torch.compiler.nested_compile_region(lambda x, weight: (x @ weight).relu() + x)

    def loss(x, weight):
        return block(block(x, weight), weight).square().mean()

    x, weight = torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)
    with pytest.warns(UserWarning, match="runs eagerly"), outsize.budget("+8GiB"):
        found = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(x, weight), weight)
    torch.testing.assert_close(found, torch.autograd.grad(loss(x, weight), weight))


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


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Those that Inductor is given. It is left out, for speed."""
    graphs = []
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, g, *a, **k: graphs.append(g) or g)
    torch.compiler.reset()
    return graphs


def test_what_a_composite_function_makes_inside_counts_for_a_region(compiled_graphs):
    def attend(p):
        torch.compile(nn.functional.scaled_dot_product_attention, dynamic=False)(x, x, x, dropout_p=p)

    x = torch.ones(1, 4, 3300, 8, requires_grad=True)  # Its scores take 166 MiB.
    with outsize.budget("+1025MiB"):
        attend(0.0)
        with pytest.warns(UserWarning, match="does not fit whole"):
            attend(0.1)
    assert len(compiled_graphs) == 1


@pytest.mark.filterwarnings("ignore:.*does not fit whole")
def test_a_region_whose_batches_fit_only_now_and_then_is_compiled_once(compiled_graphs):
    function, large = torch.compile(lambda x: x[:2].sum(), dynamic=True), torch.empty(300_000, 1024)
    with outsize.budget("+1025MiB"):
        for batch in [large, torch.ones(3, 1024)] * 2:
            function(batch)
    assert len(compiled_graphs) == 1


def test_a_foreach_write_between_forward_and_backward_is_autograds_error():
    with outsize.budget():
        weight = torch.ones(3, requires_grad=True)
        loss = (weight * weight).sum()
        torch._foreach_add_([weight.detach()], torch._foreach_pow(2.0, [torch.ones(3)]))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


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
