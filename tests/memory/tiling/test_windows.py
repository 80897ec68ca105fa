"""Operations with a halo, against fp64."""

import pytest
import torch
import torch.nn.functional as F
from cases import images, per_dim, seeds, shapes, tensors
from forcing import check_tiled
from hypothesis import assume, given
from hypothesis import strategies as st

import outsize

ranks = pytest.mark.parametrize("rank", [1, 2, 3])


def accepted(function, *inputs):
    """Random arguments are often invalid. Plain PyTorch is the judge of that."""
    try:
        return function(*inputs)[0].numel() > 0
    except (RuntimeError, ValueError):
        return False


@st.composite
def volumes(draw, rank, least=1):
    return draw(images([*draw(shapes(2, 2, most=3)), *draw(shapes(rank, rank, least, 40 // rank))]))


@ranks
@pytest.mark.parametrize("transposed", [False, True])
@given(st.data(), seeds)
def test_convolution(rank, transposed, data, seed):
    groups = data.draw(st.sampled_from([1, 1, 2, 18]))
    channels = st.sampled_from([1, 3, 20] if groups == 1 else [1, 2])
    inner, outer = data.draw(channels), data.draw(channels)
    x = data.draw(images([data.draw(st.integers(1, 2)), inner * groups, *data.draw(shapes(rank, rank, 1, 30 // rank))]))
    kernel = data.draw(per_dim(rank, 1, 4))
    weight_shape = [inner * groups, outer, *kernel] if transposed else [outer * groups, inner, *kernel]
    weight = data.draw(tensors(weight_shape, layouts=("contiguous", "channels last"), grad=data.draw(st.booleans())))
    bias = [data.draw(tensors([outer * groups]))] * data.draw(st.booleans())
    options = {name: data.draw(per_dim(rank, *span)) for name, span in [("stride", (1, 3)), ("padding", (0, 4))]}
    options["dilation"] = data.draw(per_dim(rank, 1, 2))
    if transposed:
        options["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in options["stride"]]

    def convolve(*inputs):
        return getattr(F, f"conv{'_transpose' * transposed}{rank}d")(*inputs, groups=groups, **options)

    assume(accepted(convolve, x.double(), weight.double(), *(each.double() for each in bias)))
    check_tiled(convolve, [x, weight, *bias], "convolution convolution_backward", seed)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
@given(seeds)
def test_convolution_in_other_precisions(dtype, tolerance, seed):
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(2, 3, 11, 9), (4, 3, 3, 2), (4,)]]
    check_tiled(
        lambda *x: F.conv2d(*x, (2, 1), 1), inputs, "convolution convolution_backward", seed, tolerance=tolerance
    )


@ranks
@given(st.data(), seeds)
def test_max_pooling_with_indices_into_the_whole_input(rank, data, seed):
    x, kernel = data.draw(volumes(rank, least=4)), data.draw(per_dim(rank, 1, 4))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    options = (data.draw(per_dim(rank, 1, 3)), padding, data.draw(per_dim(rank, 1, 2)), data.draw(st.booleans()))

    def pool(x):
        return getattr(F, f"max_pool{rank}d")(x, kernel, *options, return_indices=True)

    assume(accepted(pool, x) and pool(x)[0].isfinite().all())
    name = f"max_pool{max(rank, 2)}d_with_indices"
    check_tiled(pool, [x], f"{name} {name}_backward", seed)


@ranks
@given(st.data(), seeds)
def test_average_pooling(rank, data, seed):
    x, kernel = data.draw(volumes(rank, least=4)), data.draw(per_dim(rank, 1, 4))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    options = [data.draw(per_dim(rank, 1, 3)), padding, data.draw(st.booleans()), data.draw(st.booleans())]
    options += [data.draw(st.sampled_from([None, None, 5]))] * (rank > 1)
    name = f"avg_pool{max(rank, 2)}d"
    check_tiled(lambda x: getattr(F, f"avg_pool{rank}d")(x, kernel, *options), [x], f"{name} {name}_backward", seed)


@ranks
@pytest.mark.parametrize("kind", ["avg", "max"])
@given(st.data(), seeds)
def test_adaptive_pooling(rank, kind, data, seed):
    x, size = data.draw(volumes(rank)), data.draw(per_dim(rank, 2, 9))
    name = f"{'_' * (kind == 'avg')}adaptive_{kind}_pool{max(rank, 2)}d"
    check_tiled(lambda x: getattr(F, f"adaptive_{kind}_pool{rank}d")(x, size), [x], f"{name} {name}_backward", seed)


@pytest.mark.parametrize(
    ("mode", "rank", "name"),
    [
        *[("nearest", rank, f"upsample_nearest{rank}d") for rank in (1, 2, 3)],
        *[("nearest-exact", rank, f"_upsample_nearest_exact{rank}d") for rank in (1, 2, 3)],
        ("linear", 1, "upsample_linear1d"),
        ("bilinear", 2, "upsample_bilinear2d"),
        ("bilinear", 2, "_upsample_bilinear2d_aa"),
        ("bicubic", 2, "upsample_bicubic2d"),
        ("bicubic", 2, "_upsample_bicubic2d_aa"),
        ("trilinear", 3, "upsample_trilinear3d"),
    ],
)
@given(st.data(), seeds)
def test_interpolation(mode, rank, name, data, seed):
    x, options = data.draw(volumes(rank, least=3)), {"mode": mode, "antialias": name.endswith("_aa")}
    if data.draw(st.booleans()):
        options["size"] = data.draw(per_dim(rank, 1, 50 // rank))
    else:
        options["scale_factor"] = data.draw(st.tuples(*[st.sampled_from([0.4, 0.5, 1.0, 1.7, 2.0, 3.0])] * rank))
    if "nearest" not in mode:
        options["align_corners"] = data.draw(st.booleans())
    assume(
        not options["antialias"] or F.interpolate(x, **options).shape[-1] > 1
    )  # There, torch fails its own gradcheck.
    check_tiled(lambda x: F.interpolate(x, **options), [x], f"{name} {name}_backward", seed)


@ranks
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@given(st.data(), seeds)
def test_padding(rank, mode, data, seed):
    x, widths = data.draw(volumes(rank, least=5)), data.draw(per_dim(2 * rank, -2 * (mode != "circular"), 4))
    value = 1.5 if mode == "constant" else None
    name = {"reflect": f"reflection_pad{rank}d", "replicate": f"replication_pad{rank}d"}.get(mode)
    operators = f"{name} {name}_backward" if name else "constant_pad_nd" if value else "copy_"
    check_tiled(lambda x: F.pad(x, widths, mode, value), [x], operators, seed)


def test_a_bias_gradient_over_millions_of_voxels_keeps_its_digits():
    """Plain PyTorch sums it in fp32, one voxel after another on some processors, and is then off by percents."""
    convolution = torch.nn.Conv3d(8, 3, 1)
    with outsize.budget("+256MiB"):
        output = convolution(torch.zeros(1, 8, 160, 160, 160))
        output.backward(torch.full_like(output, 1e-7))
    torch.testing.assert_close(convolution.bias.grad, torch.full([3], 160**3 * 1e-7), rtol=1e-5, atol=0)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_a_scale_that_leaves_a_size_unchanged(mode):
    x = torch.randn(1, 1, 12, 30, requires_grad=True)
    check_tiled(lambda x: F.interpolate(x, scale_factor=1.05, mode=mode), [x], "", seed=0)
