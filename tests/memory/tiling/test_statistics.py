"""Norms, reductions, softmax and losses, against fp64."""

import pytest
import torch
import torch.nn.functional as F
from cases import images, seeds, shapes, tensors
from forcing import check_tiled, in_large_storage, tiling_everything
from hypothesis import given
from hypothesis import strategies as st

from outsize.memory.tiling import softmax


def affine(data, shape):
    return [data.draw(tensors(shape, layouts=["contiguous"])) for _ in range(data.draw(st.sampled_from([0, 1, 2, 2])))]


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
@pytest.mark.parametrize("live", [True, False])
@given(st.data(), seeds)
def test_batch_and_instance_norm_with_their_running_statistics(norm, live, data, seed):
    shape = [*data.draw(shapes(2, 2, most=4)), *data.draw(shapes(1, 3, least=3))]
    x, running = data.draw(images(shape)), [torch.randn(shape[1]), torch.rand(shape[1]) + 0.5]

    def normalise(x, mean, variance, weight=None, bias=None):
        return norm(x, mean, variance, weight, bias, live, 0.3)

    check_tiled(
        normalise, [x, *running, *affine(data, shape[1:2])], "native_batch_norm native_batch_norm_backward", seed
    )


@given(st.data(), seeds)
def test_group_norm(data, seed):
    batch, groups, per_group = data.draw(shapes(3, 3, most=3))
    x = data.draw(images([batch, groups * per_group, *data.draw(shapes(1, 3, least=3))]))
    inputs = [x, *affine(data, [groups * per_group])]
    check_tiled(lambda x, *p: F.group_norm(x, groups, *p), inputs, "native_group_norm native_group_norm_backward", seed)


@given(st.data(), seeds)
def test_layer_norm(data, seed):
    normalised = data.draw(shapes(1, 2, least=3))
    inputs = [data.draw(tensors([*data.draw(shapes(0, 2)), *normalised])), *affine(data, normalised)]
    operators = "native_layer_norm native_layer_norm_backward"
    check_tiled(lambda x, *p: F.layer_norm(x, normalised, *p), inputs, operators, seed)


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
@given(seeds)
def test_norms_in_half_precision(parameters, seed):
    x = torch.randn(3, 4, 9, 8, dtype=torch.bfloat16, requires_grad=True)
    inputs = [x, *(torch.randn(4, dtype=parameters, requires_grad=True) for _ in range(2))]

    def both(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, True), F.group_norm(x, 2, weight, bias)

    check_tiled(both, inputs, "native_batch_norm native_group_norm_backward", seed, tolerance=2e-2)


def test_statistics_lose_nothing_to_a_large_offset():
    x = torch.randn(1, 2, 500, 400) + 1e4
    with tiling_everything():
        variance = x.var((0, 2, 3))
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=1e-6, atol=0)


REDUCTIONS = {
    "sum": torch.sum,
    "nansum": torch.nansum,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
    "logsumexp": torch.logsumexp,
    "var": torch.var,
    "std": lambda x, dim, keepdim: torch.std(x, dim, correction=0, keepdim=keepdim),
    "var_mean": torch.var_mean,
    "std_mean": torch.std_mean,
    "any": lambda x, dim, keepdim: torch.any(x > 1, dim, keepdim),
    "all": lambda x, dim, keepdim: torch.all(x < 1, dim, keepdim),
    "count_nonzero": lambda x, dim, keepdim: torch.count_nonzero(x > 0, dim),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@given(st.data(), st.booleans(), seeds)
def test_reduction(name, data, keepdim, seed):
    x = data.draw(tensors(data.draw(shapes(least=2))))
    dims = data.draw(st.lists(st.integers(-x.dim(), -1), min_size=1, unique=True))
    check_tiled(lambda x: REDUCTIONS[name](x, dim=dims, keepdim=keepdim), [x], name, seed)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "prod", "aminmax"])
@given(st.data(), seeds)
def test_reduction_along_one_dimension_or_all(name, data, seed):
    dim = data.draw(st.none() | st.integers(-2, 1))
    layouts = ["contiguous"] if dim is None else ["contiguous", "permuted", "sliced"]
    # Under any dispatch mode, autograd takes another formula for `prod`, whose result has other strides.
    x = data.draw(tensors(data.draw(shapes(2, 3)), layouts=layouts, grad=name not in ("aminmax", "prod")))
    options = {} if dim is None else {"dim": dim, "keepdim": data.draw(st.booleans())}
    check_tiled(lambda x: getattr(torch, name)(x, **options), [x], name, seed)


@given(seeds)
def test_the_first_of_equal_maxima_wins_and_nan_beats_all(seed):
    x = torch.randint(3, (6, 20), generator=torch.Generator().manual_seed(seed)).float()
    x[0, [7, 15]] = torch.nan
    check_tiled(lambda x: (*x.max(1), *x.min(1)), [x], "max min", seed)


@pytest.mark.parametrize("order", [0, 1, 2, 3.5, -1, torch.inf, -torch.inf])
@given(st.data(), seeds)
def test_vector_norm(order, data, seed):
    x, dim = (
        data.draw(tensors(data.draw(shapes(2, 3)), grad=order in (1, 2))),
        data.draw(st.sampled_from([None, 0, -1])),
    )
    check_tiled(lambda x: torch.linalg.vector_norm(x, order, dim), [x], "linalg_vector_norm", seed)


def test_integer_sums_stay_exact():
    x = in_large_storage(torch.randint(2**40, (50, 7)))
    with tiling_everything() as tiled:
        total = x.sum(0)
    assert "sum" in tiled
    assert torch.equal(total, x.sum(0))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("line_fits", [True, False])
@given(st.data(), seeds)
def test_softmax(name, line_fits, data, seed):
    x = data.draw(tensors(data.draw(shapes())))
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(softmax, "_LINES_PER_SLAB", 0 if line_fits else 1)
        check_tiled(lambda x: getattr(x * 30, name)(dim), [x], f"_{name} _{name}_backward_data", seed, tolerance=1e-4)


reductions = st.sampled_from(["none", "mean", "sum"])


@given(st.data(), reductions, st.booleans(), st.sampled_from([0.0, 0.1]), seeds)
def test_cross_entropy_with_class_weights_and_an_ignored_class(data, reduction, weighted, smoothing, seed):
    batch, classes, *space = data.draw(shapes(2, 5, least=2, most=6))
    x, target = data.draw(images([batch, classes, *space])), torch.randint(classes, (batch, *space))
    target.view(-1)[0] = 0

    def loss(x, target, weight=None):
        return F.cross_entropy(x, target, weight, ignore_index=1, reduction=reduction, label_smoothing=smoothing)

    name = "nll_loss2d" if space else "nll_loss"
    check_tiled(loss, [x, target] + [torch.rand(classes) + 0.1] * weighted, f"{name}_forward {name}_backward", seed)


LOSSES = {
    "mse_loss mse_loss_backward": F.mse_loss,
    "abs": F.l1_loss,
    "smooth_l1_loss smooth_l1_loss_backward": F.smooth_l1_loss,
    "huber_loss huber_loss_backward": F.huber_loss,
    "soft_margin_loss soft_margin_loss_backward": F.soft_margin_loss,
    "binary_cross_entropy binary_cross_entropy_backward": lambda x, y, **k: F.binary_cross_entropy(
        x.sigmoid(), y, y, **k
    ),
    "binary_cross_entropy_with_logits": lambda x, y, **k: F.binary_cross_entropy_with_logits(
        x, y, pos_weight=y[0], **k
    ),
}


@pytest.mark.parametrize("operators", LOSSES)
@given(st.data(), reductions, seeds)
def test_elementwise_loss(operators, data, reduction, seed):
    x = data.draw(tensors(data.draw(shapes(2))))
    check_tiled(lambda x, y: LOSSES[operators](x, y, reduction=reduction), [x, torch.rand(x.shape)], operators, seed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(st.data(), seeds)
def test_monai_dice_with_cross_entropy(data, seed):
    from monai.losses import DiceCELoss

    batch, classes, *space = data.draw(shapes(4, 5, least=2, most=6))
    inputs = [data.draw(images([batch, classes, *space])), torch.randint(classes, (batch, 1, *space))]
    check_tiled(DiceCELoss(to_onehot_y=True, softmax=True), inputs, "_softmax mul sum nll_loss2d_forward", seed)
