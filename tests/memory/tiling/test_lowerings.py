"""The algorithms for what has no free dimension, in chunks of a few elements, against torch's kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import seeds
from forcing import check_tiled, tiling_everything
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile

chunks = st.sampled_from([200, 700, 3000])


class Lowering(TorchDispatchMode):
    def __init__(self, nbytes):
        super().__init__()
        self.nbytes, self.lowered = nbytes, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (op := describe(func)).lowering and "decompositions" not in op.lowering.__module__:
            try:
                results = op.lowering(Call(op, args, kwargs or {}), self.nbytes)
                self.lowered.add(op.name)
                return results
            except CannotTile:
                pass
        return func(*args, **kwargs or {})


def check(function, inputs, operators, nbytes, **tolerances):
    def run():
        leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        outputs = function(*leaves)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        if outputs[0].requires_grad:
            weight = torch.arange(outputs[0].numel()).view(outputs[0].shape).cos()
            outputs += torch.autograd.grad((outputs[0] * weight).sum().real, [x for x in leaves if x.requires_grad])
        return outputs

    with Lowering(nbytes) as mode:
        ours = run()
    assert set(operators.split()) <= mode.lowered
    torch.testing.assert_close(ours, run(), equal_nan=True, **tolerances)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


lines = st.lists(st.sampled_from([0.0, 1.0, math.nan, math.inf]) | st.floats(-9, 9, width=32), min_size=1, max_size=150)


@given(lines, st.booleans(), st.booleans(), chunks)
def test_sorting_is_stable_with_ties_and_nan(values, descending, is_presorted, nbytes):
    line = torch.tensor(values).sort().values if is_presorted else torch.tensor(values)
    check(lambda x: x.sort(stable=True, dim=0, descending=descending), [torch.stack([line, -line], 1)], "sort", nbytes)


@given(lines, st.data(), chunks)
def test_ranks(values, data, nbytes):
    k, inputs = data.draw(st.integers(1, len(values))), [torch.tensor(values)]
    check(lambda x: x[x.topk(k, largest=k % 2 == 0).indices], inputs, "topk", nbytes)
    check(lambda x: (x.kthvalue(k).values, x.median(), x.nanmedian()), inputs, "kthvalue median nanmedian", nbytes)
    check(lambda x: x.median(0, keepdim=True), inputs, "median", nbytes)


@given(lines, chunks)
def test_unique_and_scans(values, nbytes):
    inputs, options = [torch.tensor(values).nan_to_num(2, 3)], {"return_inverse": True, "return_counts": True}
    check(lambda x: x.unique(**options), inputs, "_unique2", nbytes)
    check(lambda x: x.unique_consecutive(**options), inputs, "unique_consecutive", nbytes)
    check(lambda x: (x.cumsum(0), (x > 0).cumsum(0), x.cos().cumprod(0), x.logcumsumexp(0)), inputs, "cumsum", nbytes)


LOOKUPS = {
    "index_select index_add": lambda t, s, i: t.index_select(1, i[0]),
    "gather scatter_add": lambda t, s, i: t.gather(1, i[:2]),
    "gather": lambda t, s, i: t.gather(1, i[0].expand(3, -1)),
    "scatter_add_": lambda t, s, i: t.clone().scatter_add_(1, i[0].expand(3, -1), s),
    "scatter": lambda t, s, i: t.scatter(1, i[:2, :9], 7.0),
    "index_fill": lambda t, s, i: t.index_fill(1, i[0, :9] - 40, 7.0),
    "index_copy": lambda t, s, i: t.index_copy(1, i[0].argsort(stable=True)[:9], s[:, :9]).detach(),
    "scatter_reduce": lambda t, s, i: t.scatter_reduce(1, i, s, "mean", include_self=False),
    "index_reduce": lambda t, s, i: t.index_reduce(1, i[0], s, "amax", include_self=False),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("operators", LOOKUPS)
@pytest.mark.parametrize("seed", range(3))
def test_lookups_lowered_and_tiled(operators, seed):
    inputs = [leaf(3, 40), leaf(3, 37), torch.randint(40, (3, 37))]

    def function(table, source, index):
        return LOOKUPS[operators](table, source, index) + 0 * source.sum()

    check(lambda t, s, i: function(t, s, i) + 0 * t.sum(), inputs, operators.split()[0], 200 * 3**seed)
    check_tiled(lambda t, s, i: function(t, s, i) + 0 * t.sum(), inputs, operators.split()[0], seed)


@given(st.lists(st.sampled_from([":", "index", "column", "mask"]), min_size=1, max_size=4), seeds, chunks)
def test_indexing(kinds, seed, nbytes):
    torch.manual_seed(seed)
    mask = torch.tensor([True, False, True, True])
    made = {":": slice(None), "index": torch.randperm(4)[:3] - 2, "column": torch.tensor([[3], [0]]), "mask": mask}
    where = (*map(made.get, kinds[:-1]), made["index"])
    check(lambda x: x[where], [leaf(4, 4, 4, 4)], "index", nbytes)

    def put(x, y):
        (x := x.clone())[where] = y[where]
        return x

    check(put, [leaf(4, 4, 4, 4), leaf(4, 4, 4, 4)], "index_put_", nbytes)


@given(chunks)
def test_masks_and_unpooling(nbytes):
    inputs = [leaf(2, 3, 8, 8)]
    check(lambda x: (x[x > 0], x[:, x[0] > 9], (x > 0).nonzero()), inputs, "index nonzero", nbytes)
    counts = torch.tensor([0, 5, 0, 0, 1, 9, 2, 0])
    check(lambda x: x.repeat_interleave(counts, 2), inputs, "repeat_interleave", nbytes)
    check(lambda x: x.repeat_interleave(counts.int(), 3, output_size=17), inputs, "repeat_interleave", nbytes)
    check(lambda x: x.masked_select(x[0] > 0), inputs, "masked_select masked_scatter", nbytes)
    check(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), inputs, "max_unpool2d", nbytes)


def test_an_index_out_of_range_writes_nothing():
    table = torch.zeros(40)
    with Lowering(200), pytest.raises(IndexError, match="index 40 is out of bounds"):
        table.index_add_(0, torch.arange(41), torch.ones(41))
    assert not table.any()


@given(st.sampled_from(["sum", "mean", "max", "weighted"]), st.sampled_from([None, 2]), st.booleans(), chunks)
def test_embedding_bag(mode, padding, has_last, nbytes):
    def bags(table, weights, indices):
        offsets = torch.tensor([0, 3, 3, 4, 17] + [30] * has_last)
        options = {"mode": "sum", "per_sample_weights": weights} if mode == "weighted" else {"mode": mode}
        found = F.embedding_bag(indices, table, offsets, padding_idx=padding, include_last_offset=has_last, **options)
        return found + 0 * weights.sum()

    check(bags, [leaf(6, 4), leaf(30), torch.randint(6, (30,))], "_embedding_bag _embedding_bag_backward", nbytes)


@given(st.sampled_from([None, "ortho", "forward"]), st.integers(4, 5))
def test_ffts(norm, width):
    def there_and_back(x):
        return torch.fft.irfftn(torch.fft.ifftn(torch.fft.rfftn(x, norm=norm), norm=norm), x.shape, norm=norm)

    check(there_and_back, [leaf(3, 4, width)], "_fft_r2c _fft_c2c _fft_c2r", 200)


@given(
    st.sampled_from([(2, "bilinear"), (2, "nearest"), (3, "bilinear"), (3, "nearest"), (2, "bicubic")]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.booleans(),
    st.booleans(),
)
def test_grid_sample_also_exactly_on_voxels(kind, padding, aligned, is_identity):
    rank, mode = kind
    source = leaf(2, 2, *[9, 5, 3][:rank] if aligned else [8, 4, 2][:rank]).detach().float().requires_grad_()
    grid = F.affine_grid(torch.eye(rank, rank + 1).expand(2, -1, -1), source.shape, aligned)
    grid = (grid if is_identity else torch.randn_like(grid) * 1.5).requires_grad_()
    operators = f"grid_sampler_{rank}d grid_sampler_{rank}d_backward" * (mode != "bicubic" or padding == "zeros")
    check(lambda *x: F.grid_sample(*x, mode, padding, aligned), [source, grid], operators, 3000, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("masking", ["none", "matrix", "padding", "nested"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_evaluation(masking, norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first and masking != "nested")
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=masking == "nested").eval()
    x, padding = torch.randn(3, 900, 16), torch.arange(900) >= torch.tensor([[900], [5], [70]])
    masks = {"none": (None, None), "matrix": (torch.ones(900, 900, dtype=torch.bool).triu(1), None)}
    mask, padding = masks.get(masking, (None, padding))

    @torch.no_grad()
    def run():
        return encoder(x, mask, padding), layer.eval().self_attn(x, x, x, padding, attn_mask=mask)

    with tiling_everything(spilled=False) as tiled:
        ours = run()
    assert {"_transformer_encoder_layer_fwd", "_native_multi_head_attention"} <= tiled
    torch.testing.assert_close(ours, run())
