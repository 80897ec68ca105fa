"""Torch's own operator samples, each scaled until its arguments and results pass the room, forward and backward.

Each runs in a process of its own, in fp64, and makes its arguments inside the limit. Memory is the kernel's high-water
mark. A sample is scaled by repeating one dimension, so an operator whose sizes are fixed, whose tensors would grow
faster than that, or whose number of results would grow, has none.
It exits with 1 if any operator is wrong or overshoots.
"""

import argparse
import multiprocessing
import signal
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from measuring import MIB, high_water, start_measuring
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import outsize

_UNINITIALISED = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_".split()
OPERATORS = {op.full_name: op for op in op_db if op.name not in _UNINITIALISED and op.supported_dtypes("cpu")}
_SAMPLES_TRIED, _EXCESS = 40, 1.2


class Scaled(NamedTuple):
    """A sample, and which dimension to repeat: `dim` counts from the left, or from the right if it is negative."""

    op: Any
    sample: Any
    dim: int
    size: int
    times: int = 1

    def arguments(self) -> Any:
        def repeated(tensor: Tensor) -> Tensor:
            if not -tensor.dim() <= self.dim < tensor.dim() or tensor.shape[self.dim] != self.size:
                return tensor.detach().clone().requires_grad_(tensor.requires_grad)
            dim = self.dim % tensor.dim()
            shape = [*tensor.shape[:dim], self.times, *tensor.shape[dim:]]
            copies = torch.empty(shape, dtype=tensor.dtype).copy_(tensor.detach().unsqueeze(dim))
            if tensor.dtype == torch.float64:  # Or every value would have ties.
                steps = torch.arange(self.times, dtype=tensor.dtype).mul_(-0.01 / self.times).add_(1)
                copies *= steps.view(-1, *[1] * (tensor.dim() - dim))
            return copies.flatten(dim, dim + 1).requires_grad_(tensor.requires_grad)

        return tree_map_only(Tensor, repeated, (self.sample.input, self.sample.args, self.sample.kwargs))

    def run(self) -> tuple[list[Any], list[Tensor | None], int]:
        """The results, the gradients, and the bytes of the arguments and results."""
        input, args, kwargs = given = self.arguments()
        torch.manual_seed(0)
        results = self.op(input, *args, **kwargs)
        outputs = [each for each in _tensors(self.sample.output_process_fn_grad(results)) if each.requires_grad]
        leaves = [each for each in _tensors(given) if each.requires_grad]
        weights = [torch.rand(each.shape, dtype=torch.float64).to(each.dtype) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True) if outputs and leaves else ()
        storages = {id(storage): storage for storage in [each.untyped_storage() for each in _tensors((given, results))]}
        return tree_leaves(results), list(gradients), sum(each.nbytes() for each in storages.values())


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.layout == torch.strided]


def candidates(op: Any) -> Iterator[Scaled]:
    supported = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if d in supported), min(supported, key=str))
    is_differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad=is_differentiable), _SAMPLES_TRIED))
    firsts = [(tensors[0], sample) for sample in samples if (tensors := _tensors(sample.input)) and tensors[0].numel()]
    for first, sample in sorted(firsts, key=lambda each: (-min(each[0].dim(), 4), -each[0].numel())):
        for dim in [0, -first.dim(), -1] if first.dim() else []:
            yield Scaled(op, sample, dim, first.shape[dim])


def _sizes(sample: Scaled) -> tuple[int, int, int]:
    """The bytes of its arguments and results, those of all tensors on the way, and the number of results."""
    with _Counting() as counting:
        results, _, nbytes = sample.run()
    return nbytes, counting.nbytes, len(results)


class _Counting(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        self.nbytes += sum(each.nbytes for each in _tensors(results))
        return results


def scaled(op: Any, nbytes: float) -> Scaled | None:
    for each in candidates(op):
        with suppress(Exception):
            small, middle, large = (_sizes(each._replace(times=times)) for times in (4, 6, 8))
            is_linear = all(c - b <= b - a for a, b, c in zip(small, middle, large, strict=True))
            if is_linear and middle[0] > small[0] and small[2] == large[2]:
                return each._replace(times=int(nbytes / (middle[0] - small[0]) * 2) + 1)
    return None


def runs_plainly(name: str, room: int, seconds: int) -> None:
    """Or else the process dies."""
    sample = scaled(OPERATORS[name], _EXCESS * room)
    signal.alarm(seconds)
    sample.run()


def judge(name: str, room: int, seconds: int) -> tuple[str, str]:
    """The verdict, and a remark."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if not (sample := scaled(OPERATORS[name], _EXCESS * room)):
        return "cannot be scaled", ""
    outsize.budget()
    signal.alarm(seconds)
    base, started = start_measuring("cpu"), time.perf_counter()
    try:
        with outsize.budget(base + room) as budget:
            ours, failure = sample.run(), ""
    except Exception as error:
        failure = f"{type(error).__name__}: {str(error)[:200]!r}"
    peak, remark = high_water("cpu") - base, f"{time.perf_counter() - started:.0f} s"
    signal.alarm(0)
    try:
        plain = sample.run()
    except Exception:
        return "cannot be scaled", "plain PyTorch fails"
    if peak > room:
        return "overshoots", f"{peak // MIB} MiB {failure}"
    if failure:
        return "is refused" if failure.startswith("BudgetError") else "is wrong", failure
    if name == "argsort":  # Torch leaves the order of ties open, so the values that it picks are compared.
        source, args, _ = sample.arguments()
        ours, plain = (([source.gather(args[0] if args else -1, each[0][0])], []) for each in (ours, plain))
    try:
        for got, want in zip(ours[0] + ours[1], plain[0] + plain[1], strict=True):
            _compare(got, want)
    except AssertionError as error:
        return "is wrong", repr(str(error)[:300])
    paged = budget.report().paged_ops
    return "is paged" if paged else "fits", f"{remark} {' '.join(paged)}"


def _compare(got: Any, want: Any) -> None:
    if isinstance(want, Tensor) and want.dtype == got.dtype == torch.complex32:
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    if isinstance(want, Tensor) and want.layout == torch.strided and want.numel() and want.dtype.itemsize > 1:
        if got.dtype == want.dtype and torch.equal(got, want):
            return
        is_inexact = want.is_floating_point() or want.is_complex()
        tolerance = torch.finfo(want.dtype).eps ** 0.5 * 10 if is_inexact else 0
        scale = float(want.detach().abs().nan_to_num(0, 0).max())
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    elif isinstance(want, Tensor | float | complex):
        torch.testing.assert_close(got, want, equal_nan=True)
    else:
        assert str(got) == str(want)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="all operators by default")
    parser.add_argument("--room", type=int, default=100, help="in MiB")
    parser.add_argument("--seconds", type=int, default=60, help="for one operator, at most")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(
        [
            "torch.testing._internal.common_methods_invocations",
            "torch._dynamo",
            "outsize.memory.budget",
            "measuring",
            "__main__",
        ]
    )

    def in_a_process(task: Callable[[str, int, int], Any], name: str) -> Any:
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(task, name, options.room * MIB, options.seconds).result()

    def verdict_of(name: str) -> tuple[str, str]:
        started = time.perf_counter()
        with suppress(BrokenProcessPool):
            return in_a_process(judge, name)
        if time.perf_counter() - started < options.seconds:
            return "is wrong", "the process died"
        with suppress(BrokenProcessPool):
            in_a_process(runs_plainly, name)
            return "is too slow", ""
        return "cannot be scaled", "plain PyTorch is too slow as well"

    names, verdicts = options.names or list(OPERATORS), defaultdict(list)
    with ThreadPoolExecutor(options.jobs) as threads:
        for name, (verdict, remark) in zip(names, threads.map(verdict_of, names), strict=True):
            verdicts[verdict].append(name)
            print(f"{name} {verdict}: {remark}", flush=True)
    print(Counter({verdict: len(found) for verdict, found in verdicts.items()}))
    return "is wrong" in verdicts or "overshoots" in verdicts


if __name__ == "__main__":
    sys.exit(main())
