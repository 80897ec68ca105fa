"""Operators that have no rule of their own: cut where torch or their author says that they may be."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cases import seeds, shapes, tensors
from forcing import check_tiled, in_large_storage, mapped_only, tiling_everything
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

import outsize
from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import forecast
from outsize.memory.tiers.spill_file import SpillFile
from outsize.memory.tiling import axes, blocking

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("func", "arguments", "dims"),
    [
        (aten.cummax.default, [torch.ones(3, 4, 5), 1], [0, 2]),
        (aten._fft_r2c.default, [torch.ones(3, 4, 5), [1, 2], 0, True], [0]),
        (aten.roll.default, [torch.ones(3, 4, 5), [4], [1]], [0, 2]),
        (aten.roll.default, [torch.ones(3, 4, 5), [20]], []),
        (aten._linalg_det.default, [torch.ones(3, 4, 4, 4)], [0, 1]),
        (aten.triu.default, [torch.ones(3, 4, 5), 1000], [0]),
        (aten.im2col.default, [torch.ones(3, 4, 5, 5), [2, 2], [1, 1], [0, 0], [1, 1]], [0]),
        (aten.log_sigmoid_forward.default, [torch.ones(3, 4)], [0, 1]),
        (aten.histc.default, [torch.ones(100)], []),
    ],
)
def test_the_dimensions_that_torch_knows_to_be_free(func, arguments, dims):
    call = Call(describe(func), arguments, {})
    assert sorted(axis.arguments[0] for axis in axes.candidates(call, forecast(call).results)) == dims


PROGRAMS = {
    "log_sigmoid_forward log_sigmoid_backward": F.logsigmoid,
    "sort": lambda x: x.sort(1),
    "topk": lambda x: x.topk(2, 2),
    "cummax": lambda x: x.cummax(0),
    "_fft_r2c _fft_c2r": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2),
    "glu": lambda x: F.glu(x.repeat(1, 1, 1, 2)),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x.repeat(1, 1, 2, 2), 2),
    "im2col col2im": lambda x: F.unfold(x, 2),
    "_cdist_forward": lambda x: torch.cdist(x, x + 1, 1),
    "roll": lambda x: x.roll((1, -7), (0, 3)),
    "tril triu": lambda x: x.tril(1) + x.triu(-1),
    "renorm": lambda x: x.renorm(2, 1, 3.0),
}


@pytest.mark.parametrize("operators", PROGRAMS)
@pytest.mark.parametrize("seed", range(3))
def test_values_gradients_and_strides(operators, seed):
    check_tiled(PROGRAMS[operators], [torch.randn(3, 4, 5, 6, requires_grad=True)], operators, seed)


@given(st.data(), seeds)
def test_operands_that_are_copied_into_bundles(data, seed):
    x = data.draw(tensors(data.draw(shapes(2, 3, least=2))))
    with mock.patch.object(blocking, "_is_scattered", lambda tensor, *_: tensor.dtype != torch.int64 or seed % 2):
        check_tiled(lambda x: x.cummax(0), [x], "cummax", seed)


@mapped_only
def test_columns_are_read_in_long_runs():
    with (
        outsize.budget("+100MiB"),
        mock.patch.object(SpillFile, "read", autospec=True, side_effect=SpillFile.read) as read,
    ):
        ours = torch.ones(8192, 4096).cumsum(0)
    assert 0 < read.call_count < 50_000  # A bundle at a time would take half a million.
    assert torch.equal(ours, torch.ones(8192, 4096).cumsum(0))


DRAWS = {
    "random_": lambda x: x.random_(3, 99),
    "cauchy_": lambda x: x.cauchy_(),
    "log_normal_": lambda x: x.log_normal_(),
    "geometric_": lambda x: x.geometric_(0.2),
    "randint": lambda x: torch.randint(9, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 9),
    "normal": lambda x: torch.normal(x, x),
    "bernoulli": torch.bernoulli,
    "poisson": lambda x: torch.poisson(x * 30),
    "_standard_gamma": torch._standard_gamma,
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_fills_draw_plain_pytorchs_numbers(name):
    def draw():
        torch.manual_seed(0)
        return DRAWS[name](in_large_storage(torch.linspace(0.1, 0.9, 21_777).view(7, 3111))), torch.rand(3)

    plain = draw()
    with tiling_everything() as tiled:
        ours = draw()
    assert name in tiled
    assert all(map(torch.equal, ours, plain))


def custom(name, function, fake, **options):
    calls = []

    def kernel(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        calls.append(x.shape)
        return function(x, weight)

    operator = torch.library.custom_op(f"outsize_tests::{name}", kernel, mutates_args=(), **options)
    operator.register_fake(fake)
    return operator, calls


def in_numpy(x, weight):
    return torch.from_numpy(x.numpy().cumsum(-1) * weight.numpy()[:, None]), torch.from_numpy(x.numpy().sum((0, 2)))


def like_arguments(x, weight):
    return x.new_empty(x.shape), torch.empty_like(weight)


@pytest.fixture
def arguments():
    return in_large_storage(torch.randn(4, 5, 6)), torch.randn(5)


def test_a_declared_operator_is_cut_and_its_partial_results_are_summed(arguments):
    operator, calls = custom("declared", in_numpy, like_arguments)
    outsize.register_tiling(operator, "... n _, n -> ... n _, n")
    with tiling_everything():
        ours = operator(*arguments)
    assert max(shape.numel() for shape in calls) < 120
    torch.testing.assert_close(ours, in_numpy(*arguments))


def test_a_wrong_declaration_is_refused(arguments):
    operator, _ = custom("wrong", in_numpy, like_arguments)
    outsize.register_tiling(operator, "b n m, n -> b n m, n")
    with tiling_everything(), pytest.raises(ValueError, match=r"dimensions \(2, None\)"):
        operator(*arguments)


@pytest.mark.parametrize("equation", ["a, b", "a ..., b -> a, b", "a -> a", "(a b), b -> a, b"])
def test_an_equation_that_cannot_be_read(equation):
    with pytest.raises(ValueError, match=r"Cannot read|takes 2 tensors"):
        outsize.register_tiling(custom("unread", in_numpy, like_arguments)[0], equation)


def test_an_undeclared_operator_is_called_once_and_its_own_operations_are_tiled(arguments):
    operator, calls = custom("undeclared", lambda x, weight: (x / x.amax(), weight * 2), like_arguments)
    with tiling_everything() as tiled:
        ours = operator(*arguments)
    assert calls == [(4, 5, 6)]
    assert "amax" in tiled
    torch.testing.assert_close(ours, operator(*arguments))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.cummin(-1).values, lambda x: x.long().cummax(-1).values.float(), lambda x: x + torch.rand_like(x)],
)
def test_a_vmap_rule_allows_no_wrong_cut_and_its_trial_draws_no_number(function, arguments):
    def kernel(x: Tensor) -> Tensor:
        return function(x)

    operator = torch.library.custom_op(f"outsize_tests::mapped{id(function)}", kernel, mutates_args=())
    operator.register_fake(torch.empty_like)
    operator.register_vmap(lambda info, dims, x: (operator(x.movedim(dims[0], 0)), 0))

    def run():
        torch.manual_seed(0)
        return operator(arguments[0]), torch.rand(3)

    with tiling_everything():
        ours = run()
    torch.testing.assert_close(ours, run())


def test_a_declaration_is_trusted_where_made_up_data_is_refused():
    operator, calls = custom("cholesky", lambda x, weight: (torch.linalg.cholesky(x), weight.clone()), like_arguments)
    outsize.register_tiling(operator, "n _ _, n -> n _ _, n")
    with tiling_everything():
        ours = operator(in_large_storage(4 * torch.eye(5).repeat(6, 1, 1)), torch.ones(6))[0]
    assert calls[-1][0] < 6
    assert torch.equal(ours, 2 * torch.eye(5).repeat(6, 1, 1))


def test_an_operator_that_changes_its_argument_gives_its_own_result(arguments):
    @torch.library.custom_op("outsize_tests::step", mutates_args=["state"])
    def step(state: Tensor) -> Tensor:
        return state.add_(1) * 10

    step.register_fake(torch.empty_like)
    outsize.register_tiling(step, "... -> ...")
    with tiling_everything():
        assert step(arguments[0].fill_(1)).eq(20).all()


@pytest.mark.parametrize("exact", [False, True])
def test_autocast_holds_inside_an_operator(arguments, exact):
    operator, _ = custom("cast", lambda x, weight: (x @ x.mT, weight.clone()), like_arguments)
    with outsize.budget("+1GiB", exact=exact), torch.autocast("cpu"):
        assert operator(*arguments)[0].dtype == torch.bfloat16
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn, torch.half])
def test_indexing_with_rare_types(dtype):
    def run():
        torch.manual_seed(0)
        table, mask = in_large_storage(torch.arange(60.0).view(20, 3).to(dtype)), torch.rand(20, 3) > 0.5
        found = table[mask], table[torch.randint(20, (40,))]
        if dtype == torch.half:
            table[mask] = torch.tensor(0)
        return [each.float() for each in (*found, table)]

    with tiling_everything():
        ours = run()
    torch.testing.assert_close(ours, run())
