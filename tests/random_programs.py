"""Seeded programs of views, writes, aliases, deletions and backward passes."""

import hashlib
import random

import torch

MOVES = [
    lambda a, b: a.sin(),
    lambda a, b: a * b,
    lambda a, b: (a @ b) / len(a),
    lambda a, b: a.softmax(0),
    lambda a, b: a.T,
    lambda a, b: a.detach(),
    lambda a, b: a[1].expand_as(b),
    lambda a, b: a.clone().relu_(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.detach().sin()),
    lambda a, b: torch.cat([a[:50], b[50:]]).flatten().view_as(a),
    lambda a, b: a[:, :8] @ b[:8] / 8,
    lambda a, b: a - a.mean(0),
    lambda a, b: a[::2].add_(b[1::2].clone()).repeat(2, 1),
    lambda a, b: torch.dropout(a, 0.1, True),
    lambda a, b: torch.from_numpy(a.detach().numpy()),
    lambda a, b: a.detach().numpy().fill(0.25) or a,
    lambda a, b: torch.autograd.grad(a.square().sum(), b, retain_graph=True)[0],
]


def run_program(seed, length, side, squeeze=lambda *live: None, ballast=0, dtype=None):
    """An error is a result like any other. `ballast` more tensors are kept in use, and press the others out."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(side, side, dtype=dtype, requires_grad=True) for _ in range(2)]
    live, errors, weights = [leaf * 1 for leaf in leaves], [], [torch.ones(2, side, side) for _ in range(ballast)]
    for position in range(length):
        try:
            live.append(draw.choice(MOVES)(draw.choice(live), draw.choice(live)))
            if draw.random() < 0.2:
                live[-1].sum().backward(retain_graph=True)
        except RuntimeError:
            errors.append(position)
        while len(live) > 2 and draw.random() < 0.5:
            del live[draw.randrange(len(live) - 1)]
        if draw.random() < 0.5:
            squeeze(*live)
            for weight in weights:
                weight.neg_()
    return errors, live, [leaf.grad for leaf in leaves], torch.get_rng_state()


def digest(results):
    errors, live, gradients, random_state = results
    tensors = [tensor for tensor in (*live, *gradients, random_state) if tensor is not None]
    return errors, [hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest() for tensor in tensors]
