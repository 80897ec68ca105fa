"""Torch's own samples of its operators, dealt along each dimension, against the same on whole tensors.

torchrun --nproc-per-node 3 tests/parallel/dealt_operators.py [samples of each] [a pattern for their names]
"""

import itertools
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.rendezvous import joined
from outsize.parallel.spatial.dealer import Dealer
from outsize.runtime import trees

# Their values are undefined or random, or they are about storages or other layouts.
LEFT_OUT = re.compile(
    "empty|rand|normal$|dropout|bernoulli|uniform|cauchy|exponential|geometric|multinomial|rrelu|fractional|lowrank|"
    "resize|sparse|as_strided|jiterator|scaled_dot|multi_head"
)


def outcome(op, sample, prepare, whole):
    leaf = sample.input.detach().contiguous().clone()
    given = prepare(leaf).requires_grad_(op.supports_autograd)
    results = trees.tensors(op(given, *sample.args, **sample.kwargs))
    terms = [each.real.sin().sum() for each in results if each.requires_grad]
    gradients = torch.autograd.grad(sum(terms), given, allow_unused=True) if terms else []
    return [None if each is None else whole(each.detach()) for each in (*results, *gradients)]


def differences(group, most, pattern):
    """How many cases were compared, and those that differ."""
    dealer, count, wrong = Dealer(group, torch.device("cpu"), lambda _: None), 0, []
    for op in op_db:
        if not re.search(pattern, op.name) or LEFT_OUT.search(op.name) or not op.supports_dtype(torch.float64, "cpu"):
            continue
        torch.manual_seed(0)
        samples = [each for each in op.sample_inputs("cpu", torch.float64) if isinstance(each.input, torch.Tensor)]
        samples = sorted(
            (each for each in samples if each.input.is_floating_point()), key=lambda each: -each.input.numel()
        )
        for sample, dim in itertools.product(samples[:most], range(5)):
            if dim >= sample.input.dim() or sample.input.shape[dim] < 2 or not sample.input.numel():
                continue
            try:
                expected = outcome(op, sample, lambda each: each, lambda each: each)
            except (RuntimeError, TypeError):
                continue
            count += 1
            try:
                found = outcome(op, sample, lambda each, dim=dim: dealer.cut(each, dim), dealer.whole)
                torch.testing.assert_close(found, expected, equal_nan=True)
            except Exception as error:
                wrong.append(f"{op.name} {list(sample.input.shape)} along {dim}: {error!r:.200}")
    return count, wrong


if __name__ == "__main__":
    with joined(RankInfo.from_environment(), 20) as group, warnings.catch_warnings(action="ignore"):
        count, wrong = differences(group, int(sys.argv[1]) if sys.argv[1:] else 2, sys.argv[2] if sys.argv[2:] else "")
    if not group.rank:
        print(*wrong, f"{len(wrong)} of {count} differ", sep="\n")
    sys.exit(bool(wrong))
