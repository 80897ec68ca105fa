"""What CUDA's kernels do in their own way, on CPU tensors. Each follows torch's source and checks what it assumes."""

import math

import torch
import torch.nn.functional as F

from outsize.memory.tiling import philox

aten = torch.ops.aten
_UNROLL = 4


class Generator:
    """Counter-based, as Philox is: a number follows from the seed, a stream and a position in that."""

    seed = offset = 0
    threads = 256

    def manual_seed(self, seed):
        self.seed, self.offset = seed % 2**31, 0

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0, "offset must be a multiple of 4"
        self.offset = offset

    def get_state(self):
        return torch.tensor([self.seed, self.offset], device="cpu")

    def set_state(self, state):
        self.seed, self.offset = state.tolist()

    def take(self, count):
        self.offset += (count := count + -count % 4)
        return self.offset - count


generator = Generator()


def uniform(seed, streams, positions):
    def mixed(values):
        for factor in (0x2545F4914F6CDD1D, 0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35):
            values = (values ^ (values >> 29)) * factor
        return (values >> 32).int() | 1

    words = mixed(torch.as_tensor(streams) + 2**40) * mixed(positions + seed * 2**20 + 1)
    return words.float().mul_(2**-32 * (1 - 2**-20)).add_(0.5)


def grid_of(count, unroll):
    """The threads of a launch, and the offsets that it takes."""
    threads = min(generator.threads, count + -count % 256)
    return threads, -(-count // (threads * unroll)) * 4


def strided_draws(count, unroll):
    threads, taken = grid_of(count, unroll)
    positions = generator.take(taken) + torch.arange(taken).view(-1, 4)[:, :unroll, None]
    return uniform(generator.seed, torch.arange(threads), positions).flatten()[:count]


def draws_for(count, itemsize):
    unroll = 2 if itemsize == 8 else _UNROLL
    if (count - 1) * itemsize < philox.MOST_INDEXED:
        return strided_draws(count, unroll)
    generator.take(grid_of(count, unroll)[1])
    halves, pending = [], [count]
    while pending:
        if ((size := pending.pop()) - 1) * itemsize < philox.MOST_INDEXED:
            halves.append(strided_draws(size, unroll))
        else:
            pending += [size - size // 2, size // 2]
    return torch.cat(halves)


def in_order_of_memory(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim)))


def filling(transform):
    def fill(tensor, *args, generator=None):
        if tensor.numel():
            target = in_order_of_memory(tensor)
            target.copy_(transform(draws_for(tensor.numel(), tensor.itemsize), *args).view(target.shape))
        return tensor

    return fill


def native_dropout(source, p, train):
    count, width = source.numel(), min(16 // source.itemsize, 8)
    while count % width or source.storage_offset() % width:
        width //= 2
    mask = torch.empty_like(source, dtype=torch.bool)
    if width == 1 or not in_order_of_memory(source).is_contiguous():
        mask.copy_(strided_draws(count, _UNROLL).view(mask.shape) >= p)
    else:  # On pairs, half of each draw is thrown away.
        (threads, taken), target = grid_of(count, _UNROLL), in_order_of_memory(mask)
        rounds = torch.arange(-(-count // (threads * width)))[:, None, None]
        positions = generator.take(taken) + rounds * max(width, 4) + torch.arange(width)
        drawn = uniform(generator.seed, torch.arange(threads)[:, None], positions)
        target.copy_(drawn.flatten()[:count].view(target.shape) >= p)
    return source * mask * (1 / (1 - p)), mask


# Attention


def _attend(kind, query, key, value, bias, p, is_causal, scale, state):
    (batch, heads, rows, width), columns = query.shape, key.shape[2]
    key, value = (each.float().repeat_interleave(heads // key.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.mT * (scale or width**-0.5)
    if bias is not None:
        assert bias.shape == scores.shape, "attn_bias: wrong shape"
        assert all(each % 4 == 0 for each in (*bias.stride()[:3], bias.storage_offset())), "attn_bias is not aligned"
        scores = scores + bias
    if is_causal:
        later = torch.ones(rows, columns, dtype=torch.bool).triu(1 + (columns - rows) * (kind == "flash"))
        scores = scores.masked_fill(later, -math.inf)
    kept = torch.ones(())
    if p:
        head, within = torch.arange(batch * heads)[:, None], torch.arange(rows * columns)
        seed, offset = state
        place = (within, offset + 32 * head) if kind == "flash" else (0, offset + head * rows * columns + within)
        kept = (uniform(seed, *place).view(scores.shape) >= p) / (1 - p)
    return scores, kept, key, value


def attention(kind, query, key, value, bias, with_normalisers, p, is_causal, scale):
    batch, heads, rows, _ = query.shape
    taken = batch * heads * (32 if kind == "flash" else rows * key.shape[2])
    state = generator.seed, generator.take(taken if p else 0)
    scores, kept, _, value = _attend(kind, query, key, value, bias, p, is_causal, scale, state)
    normalisers = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0)
    out = ((scores - normalisers[..., None]).exp() * kept @ value).to(query.dtype)
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    if kind == "efficient":
        padded = F.pad(normalisers, [0, -rows % 32], value=math.inf)
        return out, padded if with_normalisers else padded[..., :0], *map(torch.tensor, state)
    lengths = None, None, rows, key.shape[2]
    if kind == "flash":
        state = torch.tensor(state).view(torch.uint64)
        return out, normalisers, *lengths, state, torch.zeros((), dtype=torch.uint64), query.new_empty(0)
    return out, normalisers[..., None], *lengths, *map(torch.tensor, state), None


def attention_backward(kind, gradient, query, key, value, bias, out, normalisers, state, p, is_causal, scale):
    rows, groups = query.shape[2], (key.shape[1], -1)
    assert normalisers.is_contiguous()
    assert normalisers.shape[2] == rows + -rows % 32 * (kind == "efficient"), "LSE is not aligned"
    assert kind != "efficient" or rows == 1 or out.stride(2) == out.shape[1] * out.shape[3], (
        "o_strideM is taken as this"
    )
    scores, kept, key, value = _attend(kind, query, key, value, bias, p, is_causal, scale, state)
    weights, gradient = (scores - normalisers.flatten(2)[..., :rows, None]).exp(), gradient.float()
    by_score = weights * (gradient @ value.mT * kept - (gradient * out).sum(-1, keepdim=True))
    scaled = by_score * (scale or query.shape[3] ** -0.5)
    by_key, by_value = scaled.mT @ query.float(), (weights * kept).mT @ gradient
    found = scaled @ key, by_key.unflatten(1, groups).sum(2), by_value.unflatten(1, groups).sum(2), by_score
    return tuple(each.to(query.dtype) for each in found)


def flash(query, key, value, p=0.0, is_causal=False, debug=False, *, scale=None):
    return attention("flash", query, key, value, None, True, p, is_causal, scale)


def efficient(query, key, value, bias, with_normalisers, p=0.0, is_causal=False, *, scale=None):
    return attention("efficient", query, key, value, bias, with_normalisers, p, is_causal, scale)


def cudnn_attention(query, key, value, bias, with_normalisers, p=0.0, is_causal=False, debug=False, *, scale=None):
    assert key.shape[2] > 1, "cudnn SDPA does not support key/value sequence length 1"
    return attention("cudnn", query, key, value, bias, with_normalisers, p, is_causal, scale)


def flash_backward(gradient, q, k, v, out, normalisers, _q, _k, rows, columns, p, is_causal, state, _, *, scale=None):
    assert (rows, columns) == (q.shape[2], k.shape[2])
    state = state.view(torch.int64).tolist()
    return attention_backward("flash", gradient, q, k, v, None, out, normalisers, state, p, is_causal, scale)[:3]


def efficient_backward(
    gradient, q, k, v, bias, out, normalisers, seed, offset, p, wanted, is_causal=False, *, scale=None
):
    state = int(seed), int(offset)
    found = attention_backward("efficient", gradient, q, k, v, bias, out, normalisers, state, p, is_causal, scale)
    return *found[:3], found[3] if wanted[3] else None


def cudnn_attention_backward(gradient, q, k, v, out, normalisers, seed, offset, bias, *rest, scale=None):
    assert (normalisers.dim(), *rest[2:4]) == (4, q.shape[2], k.shape[2])
    assert k.shape[2] > 1
    state = int(seed), int(offset)
    return attention_backward("cudnn", gradient, q, k, v, bias, out, normalisers, state, *rest[4:], scale)[:3]


# Norms


def cudnn_batch_norm(*args):
    return (*aten.native_batch_norm(*args), args[0].new_empty(0, dtype=torch.uint8))


def cudnn_batch_norm_backward(source, gradient, *args):
    return aten.native_batch_norm_backward(gradient, source, *args[:5], True, args[5], [True] * 3)


def group_norm_backward(gradient, source, mean, rstd, *rest):
    if mean.dtype != source.dtype:
        raise RuntimeError(f"expected scalar type {source.dtype} but found {mean.dtype}")
    return aten.native_group_norm_backward(gradient, source, mean, rstd, *rest)


# Recurrent layers


def _recur(source, shapes, buffer, hidden, cell, mode, layers, batch_first, is_bidirectional):
    weights = [
        each.view(shape)
        for each, shape in zip(buffer.flatten().split([s.numel() for s in shapes]), shapes, strict=True)
    ]
    kernel = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][mode]
    state = hidden if cell is None else (hidden, cell)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return kernel(source, state, weights, True, layers, 0.0, True, is_bidirectional, batch_first)


def _reserve_of(source, hidden, mode, layers):
    """Opaque, and of use only for this very batch."""
    size = source.nbytes // source.shape[-1] * hidden.shape[-1] * len(hidden) * [2, 2, 5, 5][mode]
    return torch.full([size], int(source.abs().sum()) % 251, dtype=torch.uint8)


def cudnn_rnn(
    source, weight, _, buffer, hidden, cell, mode, size, projected, layers, batch_first, p, train, both, *rest
):
    shapes = [each.shape for each in weight]
    output, *states = _recur(source, shapes, buffer, hidden, cell, mode, layers, batch_first, both)
    reserve = _reserve_of(source, hidden, mode, layers) if train else torch.empty(0, dtype=torch.uint8)
    output = output.transpose(0, int(batch_first)).contiguous().transpose(0, int(batch_first))
    return output, states[0], states[1] if cell is not None else hidden.new_empty(0), reserve, buffer


def cudnn_rnn_backward(source, weight, _, buffer, hidden, cell, output, *rest):
    gradients, (mode, _, _, layers, batch_first, _, _, both, _, _, reserve, wanted) = rest[:3], rest[3:]
    assert reserve.equal(_reserve_of(source, hidden, mode, layers)), "the reserve is not this batch's"
    assert output.transpose(0, int(batch_first)).is_contiguous(), "the output is read as time first"
    reserve.bitwise_not_()
    shapes = [each.shape for each in weight]
    leaves = [each.detach().requires_grad_() for each in (source, buffer, hidden, cell) if each is not None]
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        found = _recur(leaves[0], shapes, *[*leaves[1:], None][:3], mode, layers, batch_first, both)
        total = sum(
            (each * gradient).sum() for each, gradient in zip(found, gradients, strict=False) if gradient is not None
        )
        by_source, by_buffer, *by_state = torch.autograd.grad(total, leaves)
    pieces = by_buffer.flatten().split([each.numel() for each in shapes])
    by_weight = [each.view(shape).clone() for each, shape in zip(pieces, shapes, strict=True)]
    return by_source, *[*by_state, None][:2], by_weight * wanted[3]


def _decomposed(op):
    return torch._decomp.decomposition_table[op]


def kernels():
    return {
        aten.uniform_.default: filling(lambda drawn, low=0, high=1: low + drawn * (high - low)),
        aten.normal_.default: filling(lambda drawn, mean=0, std=1: mean + torch.special.ndtri(drawn) * std),
        aten.bernoulli_.float: filling(lambda drawn, p=0.5: drawn < p),
        getattr(aten.random_, "from"): filling(lambda drawn, low, high: low + (drawn * (high - low)).long()),
        aten.native_dropout.default: native_dropout,
        aten._scaled_dot_product_flash_attention.default: flash,
        aten._scaled_dot_product_flash_attention_backward.default: flash_backward,
        aten._scaled_dot_product_efficient_attention.default: efficient,
        aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
        aten._scaled_dot_product_cudnn_attention.default: cudnn_attention,
        aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_attention_backward,
        aten.cudnn_batch_norm.default: cudnn_batch_norm,
        aten.cudnn_batch_norm_backward.default: cudnn_batch_norm_backward,
        aten.native_group_norm_backward.default: group_norm_backward,
        aten._fused_rms_norm.default: _decomposed(aten._fused_rms_norm.default),
        aten._fused_rms_norm_backward.default: _decomposed(aten._fused_rms_norm_backward.default),
        aten._cudnn_rnn.default: cudnn_rnn,
        aten._cudnn_rnn_backward.default: cudnn_rnn_backward,
    }


# Which kernel torch picks on CUDA


def choose_attention(query, key, value, mask=None, p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if query.itemsize == 2 and mask is None and (not is_causal or query.shape[2] == key.shape[2]):
        return aten._scaled_dot_product_flash_attention(query, key, value, p, is_causal, scale=scale)[0]
    if query.dim() != 4 or query.itemsize == 8 or query.shape[1] != key.shape[1]:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, _added(mask, query), p, is_causal, **options)[
            0
        ]
    if mask is not None:
        columns = key.shape[2]
        mask = F.pad(_added(mask, query), [0, -columns % 8])[..., :columns].expand(*query.shape[:3], columns)
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, mask, needs_gradient, p, is_causal, scale=scale
    )[0]


def _added(mask, query):
    return (
        mask if mask is None or mask.is_floating_point() else query.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    )


def choose_rms_norm(source, shape, weight=None, eps=None):
    return aten._fused_rms_norm(source, shape, weight, eps)[0]


def choose_recurrent(mode):
    def run(source, state, weights, has_biases, layers, p, train, both, batch_first):
        hidden, cell = state if mode == 2 else (state, None)
        buffer = torch.cat([each.detach().flatten() for each in weights])
        settings = mode, hidden.shape[-1], 0, layers, batch_first, p, train, both, [], None
        return aten._cudnn_rnn(source, weights, 4, buffer, hidden, cell, *settings)[: 2 + (mode == 2)]

    return run


CHOICES = {
    "scaled_dot_product_attention": choose_attention,
    "rms_norm": choose_rms_norm,
    **{f"{name}.input": choose_recurrent(mode) for mode, name in enumerate(["rnn_relu", "rnn_tanh", "lstm", "gru"])},
}
