"""Torch's own operator samples, with every input spilled and tiling forced, against plain PyTorch.

Run it as a script: importing the samples changes torch's global state.
"""

import argparse
import faulthandler
import random
import sys
import warnings

import torch
from forcing import evict_all, in_large_storage, is_spilled, tiling_everything
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

EXCLUDED = {
    **dict.fromkeys(
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_".split(),
        "the result is uninitialised",
    ),
    **dict.fromkeys(
        ["as_strided", "as_strided_copy", "as_strided_scatter"], "the samples name places in their storage"
    ),
}
EXCLUDED |= {op.name: "it runs on CUDA only" for op in op_db if op.name.startswith("jiterator")}
OPERATORS = {op.full_name: op for op in op_db if op.name not in EXCLUDED}


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta


def evaluate(op, sample, prepare):
    """The results and the gradients, from copies of the sample that are large enough to be spilled."""

    def place(value):
        if not is_dense(value) or value.is_conj():
            return value
        return in_large_storage(value.detach(), offset=1024).requires_grad_(value.requires_grad)

    input, args, kwargs = tree_map(place, (sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in tree_leaves((input, args, kwargs)) if is_dense(leaf)]

    def compute():
        torch.manual_seed(0)
        results = op(input, *args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(sample.output_process_fn_grad(results)) if is_dense(leaf)]
        outputs, leaves = ([tensor for tensor in group if tensor.requires_grad] for group in (outputs, tensors))
        weights = [torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype) for y in outputs]
        gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True) if outputs and leaves else ()
        return tree_leaves((results, gradients))

    return prepare(tensors, compute)


def check(name, most_samples, device):
    """Raises if any sample differs. Returns whether anything was spilled, and the operators that were tiled."""
    op, spilled, tiled = OPERATORS[name], [], set()
    supported = op.supported_dtypes(device)
    dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if d in supported), min(supported, key=str))
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)

    def forced(tensors, compute):
        with tiling_everything(len(spilled), device=device) as seen:
            for tensor in tensors:
                tensor.detach().clone()  # The engine learns of a storage when an operation touches it.
            evict_all()
            spilled.append(all(map(is_spilled, tensors)) and bool(tensors))
            seen.clear()
            results = compute()
        tiled.update(seen)
        return results

    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs(device, dtype, requires_grad=differentiable))
        for sample in random.Random(0).sample(samples, min(most_samples, len(samples))):
            plain, ours = evaluate(op, sample, lambda _, compute: compute()), evaluate(op, sample, forced)
            for got, want in zip(ours, plain, strict=True):
                if isinstance(want, torch.Tensor | float | complex):
                    torch.testing.assert_close(
                        got, want, equal_nan=True, msg=lambda text, s=sample: f"{text}\n{s.summary()}"
                    )
                else:
                    assert str(got) == str(want)
    return any(spilled), tiled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="all operators by default")
    parser.add_argument("--slice", type=int, help="take this many operators, drawn with a fixed seed")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="for each operator, at most; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--part", type=int, nargs=2, default=[0, 1], metavar=("I", "N"), help="the Ith of every N")
    options = parser.parse_args()
    supported = [name for name, op in OPERATORS.items() if op.supported_dtypes(options.device)]
    names = options.names or random.Random(0).sample(supported, options.slice or len(supported))
    names = names[options.part[0] :: options.part[1]]
    failed, spilled, tiled = [], 0, 0
    for name in names:
        faulthandler.dump_traceback_later(600, exit=True)
        try:
            did_spill, did_tile = check(name, options.samples, options.device)
            spilled, tiled = spilled + did_spill, tiled + bool(did_tile)
        except Exception as error:
            failed.append(name)
            print(f"{name}: {type(error).__name__}: {str(error)[:600]}", flush=True)
    excluded = sum(op.name in EXCLUDED for op in op_db)
    print(f"{len(names)} operators: {spilled} spilled, {tiled} tiled, {len(failed)} failed; {excluded} excluded")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
