"""Making the engine spill, drop and tile tensors that are far too small to need it."""

import math
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import outsize
from outsize.memory.dispatch.engine import Engine, engine
from outsize.memory.dispatch.limits import Tiling
from outsize.memory.dispatch.runner import Runner
from outsize.memory.offload.pager import Pager
from outsize.memory.ops.geometry import Geometry
from outsize.memory.policy.eviction import Throughput
from outsize.memory.recompute import readers
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.memory.tiling import slabs
from outsize.memory.values import missing_value
from outsize.runtime import private

ROOMY = "+8GiB"
_MOST_SLABS = 12

mapped_only = pytest.mark.skipif(not engine().host.keeps_addresses, reason="the portable path cannot move it")
tracks_writes = pytest.mark.skipif(not private.can_watch_access(), reason="this torch does not tell of every write")


def evict_all(*_):
    """Evict every storage that the engine knows. Activations may be dropped."""
    with engine().exclusively():
        for pager in engine().pagers.values():  # The host's first, or it would send a GPU's storages on to disk.
            pager.make_room(0, spare_bytes=2**62)
            pager.lookahead.recent_needs[-1] = 0


def spill(tensor):
    with never_dropping():
        assert is_spilled(spill_if_possible(tensor))
    return tensor


def spill_if_possible(tensor):
    """Memory that is shared with NumPy or a file is spilled only where its address can stay."""
    with engine().exclusively():
        engine().pagers[tensor.device].use(tensor)
    evict_all()
    assert is_spilled(tensor) or not engine().host.keeps_addresses
    return tensor


def is_missing(tensor):
    return bool(missing_value(tensor.untyped_storage()))


def is_spilled(tensor):
    block = engine().pagers.find(tensor)
    return bool(block and block.is_offloaded)


@contextmanager
def slow_disk():
    """Make the policy believe that computing anything again is cheaper than writing it."""
    with (
        mock.patch.object(
            Pager, "note_if_all_resident", lambda self: setattr(self, "is_all_resident", False)
        ),  # Or no recipe is kept.
        mock.patch.object(Throughput, "seconds_for", return_value=1e9),
    ):
        yield


@contextmanager
def never_dropping():
    with engine().recomputer.paused():
        yield


@contextmanager
def with_an_extension(folder):
    """As if a library were loaded that takes tensors through pybind11."""
    (library := folder / "kernels.so").write_bytes(b"\0_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadE\0")
    with (
        mock.patch.object(readers, "_libraries", return_value={str(library)}),
        mock.patch.object(engine().recomputer, "_readers", readers.Readers()),
    ):
        yield


def in_large_storage(tensor, offset=1031):
    """An equal tensor with equal strides, in a storage that is large enough to be spilled."""
    span = tensor.untyped_storage().nbytes()
    storage = torch.UntypedStorage(max(SMALLEST_BLOCK, span + offset * tensor.itemsize), device=tensor.device)
    storage[offset * tensor.itemsize :][:span].copy_(tensor.untyped_storage())
    return Geometry.of(tensor)._replace(offset=tensor.storage_offset() + offset).on(storage)


@contextmanager
def tiling_everything(seed=0, *, spilled=True, deferring=True, device=None):
    """A budget that cuts each operation along random axes, over spilled storages. Gives the operators that it tiled."""
    choices, tiled = random.Random(seed), set()
    lower, defer, execute, allocate = Engine._lower, Engine._defer, Runner.run, Pager.allocate

    def random_grid(sizes, grains, *_):
        extents, count = list(sizes), 1
        for axis in choices.sample(range(len(sizes)), len(sizes)):
            most = min(math.ceil(sizes[axis] / grains[axis]), _MOST_SLABS // count)
            parts = choices.randint(min(2, most) if count == 1 else 1, most)
            extents[axis] = min(sizes[axis], math.ceil(sizes[axis] / parts / grains[axis]) * grains[axis])
            count *= parts
        return slabs.Grid(sizes, tuple(extents), 0, 0)

    def allocate_large(pager, nbytes, keep, spare_bytes):
        if nbytes <= 16 and pager.tier.device.type != "cpu":  # Rules read their own scalars directly.
            return allocate(pager, nbytes, keep, spare_bytes)
        return allocate(pager, max(nbytes, SMALLEST_BLOCK), keep, 2**62 if spilled else spare_bytes)

    def record(self, call, *arguments):
        if spilled:
            evict_all()
        results, slab_bytes = execute(self, call, *arguments)
        if slab_bytes:
            tiled.add(call.op.name)
        return results, slab_bytes

    def record_lowering(self, call, expected, tiling):
        results = lower(
            self, call, expected, tiling._replace(slab_bytes=max(256, expected.own_bytes * choices.choice([1, 9])))
        )
        tiled.add(call.op.name)
        return results

    def record_deferring(self, call, *arguments):
        if spilled:
            evict_all()
        results = defer(self, call, *arguments) if deferring else None
        if results is not None:
            tiled.add(call.op.name)
        return results

    with (
        outsize.budget(ROOMY, device=device),
        mock.patch.object(slabs, "choose_fused_grid", lambda key, *rest: random_grid(*rest)),
        mock.patch.object(Engine, "_defer", record_deferring),
        mock.patch.dict(engine().tilings, dict.fromkeys(engine().tilings, Tiling(1, 1))),
        mock.patch.object(slabs, "choose_grid", random_grid),
        mock.patch.object(Engine, "_lower", record_lowering),
        mock.patch.object(Pager, "allocate", allocate_large),
        mock.patch.object(Runner, "run", record),
    ):
        yield tiled
        engine().store_all()


def check_tiled(function, inputs, operators, seed, *, tolerance=2e-5):
    """Compare a function's tiled values and gradients with plain PyTorch in fp64, and its strides with plain fp32."""

    def run(convert):
        leaves = [convert(x).requires_grad_(x.requires_grad) for x in inputs]
        outputs = function(*leaves)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        differentiable = [output for output in outputs if output.requires_grad]
        weights = [convert(torch.randn(y.shape, generator=torch.Generator().manual_seed(seed))) for y in differentiable]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        weights = [weight.to(y.dtype) for weight, y in zip(weights, differentiable, strict=True)]
        gradients = torch.autograd.grad(differentiable, wanted, weights) if differentiable else []
        return [*outputs, *gradients, *leaves]  # The inputs too, for running statistics and in-place writes.

    true = run(lambda x: x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True))
    plain = run(lambda x: in_large_storage(x.detach()))
    with tiling_everything(seed, deferring=seed % 3 > 0) as tiled:
        ours = run(lambda x: in_large_storage(x.detach()))

    assert set(operators.split()) <= tiled
    for got, like, want in zip(ours, plain, true, strict=True):
        ours_is, plain_is = ((each.shape, each.dtype, _strides(each)) for each in (got, like))
        assert ours_is == plain_is
        finite = want.double().nan_to_num(0, 0, 0)
        scale = max(1.0, finite.abs().max().item()) if want.numel() else 1.0
        plain_error = (like.double() - want.double()).nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0.0
        allowed = max(tolerance * scale, 4 * plain_error)
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=allowed, equal_nan=True)


def _strides(tensor):
    """The stride of a dimension of size 1 leads nowhere, and torch's own kernels differ on it."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]
