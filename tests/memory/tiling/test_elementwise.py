"""Pointwise operations, copies, fills, joins and products, against fp64."""

import pytest
import torch
import torch.nn.functional as F
from cases import images, seeds, shapes, tensors
from forcing import check_tiled, in_large_storage, tiling_everything
from hypothesis import given
from hypothesis import strategies as st

POINTWISE = {
    "add": lambda a, b: torch.add(a, b, alpha=2),
    "mul div": lambda a, b: a * b / (b * b + 1),
    "gt where": lambda a, b: torch.where(a > b, a, b),
    "masked_fill": lambda a, b: (a + b).masked_fill(b > 0, 3.0),
    "addcmul": lambda a, b: torch.addcmul(b, a, a, value=0.5),
    "pow clamp": lambda a, b: (a.clamp(-1, 1) + b) ** 2,
    "gelu gelu_backward": lambda a, b: F.gelu(a) + b,
    "relu threshold_backward": lambda a, b: F.relu(a) + b,
    "leaky_relu_ leaky_relu_backward": lambda a, b: F.leaky_relu_(a + b),
    "silu silu_backward elu_backward": lambda a, b: F.silu(a) + F.elu(b),
    "hardswish_backward softplus_backward mish_backward": lambda a, b: F.hardswish(a) + F.mish(F.softplus(b)),
    "sigmoid_backward tanh_backward hardtanh_backward": lambda a, b: F.relu6(a).sigmoid() + b.tanh(),
    "mul_ add_": lambda a, b: (a * 1).mul_(2).add_(b),
    "copy_": lambda a, b: (a * 1).copy_(b) * a,
    "fill_ zero_": lambda a, b: (a * 1).fill_(2) * b + (a * 1).zero_(),
    "clone _to_copy": lambda a, b: a.clone() * b.double().contiguous(),
    "ones_like full_like": lambda a, b: torch.ones_like(a) * b + torch.full_like(a, 3) * a,
    "new_zeros new_full": lambda a, b: a.new_zeros(a.shape) + a * a.new_full(b.shape, 2) * b,
}


@pytest.mark.parametrize("operators", POINTWISE)
@given(st.data(), seeds)
def test_pointwise_with_broadcasting(operators, data, seed):
    shape = data.draw(shapes())
    narrower = [data.draw(st.sampled_from([1, size])) for size in shape[data.draw(st.integers(0, len(shape))) :]]
    check_tiled(POINTWISE[operators], [data.draw(tensors(shape)), data.draw(tensors(narrower))], operators, seed)


@given(st.data(), seeds)
def test_prelu(data, seed):
    x = data.draw(images(data.draw(shapes(2, 5))))
    slopes = data.draw(tensors([data.draw(st.sampled_from([1, x.shape[1]]))]))
    check_tiled(F.prelu, [x, slopes], "_prelu_kernel _prelu_kernel_backward", seed)


@given(st.data(), seeds)
def test_an_in_place_activation_on_the_view_that_instance_norm_returns(data, seed):
    x = data.draw(images([2, 3, *data.draw(shapes(2, 3, least=3))]))
    check_tiled(lambda x: F.leaky_relu_(F.instance_norm(x)), [x], "new_empty_strided copy_ leaky_relu_backward", seed)


@given(seeds)
def test_writing_to_a_slice_leaves_its_neighbours_alone(seed):
    def write(x):
        x[1:-1, 3::2, 100:2900].mul_(2)
        x[:, 0, ::3].fill_(1)
        torch.add(x[0, 1], 1, out=x[2, 2])
        return x

    check_tiled(write, [torch.randn(4, 9, 7001)], "mul_ fill_ add", seed)


def test_an_operand_that_overlaps_the_target_is_not_tiled():
    x = in_large_storage(torch.randn(100))
    with tiling_everything() as tiled, pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    assert not tiled


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@given(st.data(), seeds)
def test_joining(join, data, seed):
    shape = data.draw(shapes(1, 5, most=5))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    parts = []
    for _ in range(data.draw(st.integers(1, 3))):
        shape[dim] = data.draw(st.integers(1, 5)) if join is torch.cat else shape[dim]
        parts.append(data.draw(images(shape)))
    check_tiled(lambda *parts: join(parts, dim), parts, join.__name__, seed)


@given(st.data(), seeds)
def test_slicing_and_flipping(data, seed):
    x = data.draw(tensors(data.draw(shapes(3, 4, least=3))))
    check_tiled(lambda x: x.flip(0, -1)[1:, -2, ::2], [x], "flip slice_backward select_backward", seed)


@given(st.data(), seeds)
def test_one_hot_scatter_and_gather(data, seed):
    x = data.draw(tensors(data.draw(shapes(2))))
    dim = data.draw(st.integers(0, x.dim() - 1))
    index = torch.randint(x.shape[dim], x.narrow(dim, 0, 1).shape)

    def pick(x, index):
        one_hot = torch.zeros_like(x).scatter_(dim, index, 1.0)
        return one_hot, F.one_hot(index, 9), x.gather(dim, index), x.detach().scatter(dim, index, 2.0), x.cumsum(dim)

    check_tiled(pick, [x, index], "scatter_ scatter gather scatter_add cumsum", seed)


@given(st.data(), st.booleans(), seeds)
def test_matrix_products(data, batched, seed):
    batch, rows, inner, columns = data.draw(shapes(4, 4))
    lead = [batch] * batched
    inputs = [data.draw(tensors(shape)) for shape in ([columns], [*lead, rows, inner], [*lead, inner, columns])]
    product, operators = (torch.baddbmm, "baddbmm bmm") if batched else (torch.addmm, "addmm mm")
    check_tiled(lambda *x: product(*x, alpha=2, beta=0.5), inputs, operators, seed)


@pytest.mark.parametrize("name", ["uniform_", "normal_", "rand", "randn", "rand_like", "randn_like"])
@given(st.integers(40_000, 41_000), seeds)
def test_random_numbers_are_those_of_a_plain_run(name, size, seed):
    def draw():
        torch.manual_seed(seed)
        if name.endswith("_"):
            return getattr(torch.empty(size), name)(), torch.get_rng_state()
        return getattr(torch, name)(torch.empty(size) if "like" in name else size), torch.get_rng_state()

    with tiling_everything(seed) as tiled:
        ours = draw()
    assert name in tiled
    assert all(map(torch.equal, ours, draw()))


@given(seeds)
def test_dropout_masks_are_those_of_a_plain_run(seed):
    x = torch.randn(3, 5, 61, 67).contiguous(memory_format=torch.channels_last)
    torch.manual_seed(seed)
    with tiling_everything(seed):
        ours = F.dropout(x, 0.3)
    torch.manual_seed(seed)
    assert torch.equal(ours, F.dropout(x, 0.3))


@given(seeds)
def test_no_bit_depends_on_what_was_spilled(seed):
    def run(spilled):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Conv3d(3, 4, 3), torch.nn.BatchNorm3d(4), torch.nn.GELU())
        x = torch.randn(2, 3, 11, 50, 61)
        with tiling_everything(seed, spilled=spilled):
            y = F.interpolate(model(x), scale_factor=0.7, mode="trilinear").softmax(1)
            y.square().mean().backward()
        return [y, *(parameter.grad for parameter in model.parameters())]

    assert all(map(torch.equal, run(spilled=True), run(spilled=False)))


def test_interleaved_slices_of_one_tensor_are_tiled():
    def add_channels(x):
        x[:, 0] += x[:, 1]
        return x

    check_tiled(add_channels, [torch.randn(3, 2, 9001)], "add_", seed=1)


def test_results_follow_the_default_dtype():
    with tiling_everything():
        assert torch.ones(2**16).dtype == torch.float32
        torch.set_default_dtype(torch.float64)
        try:
            assert torch.ones(2**16).dtype == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
