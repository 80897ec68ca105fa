"""A tensor whose bytes are dropped or deferred is whole by every way that leads to them."""

import copy
import ctypes
import io
import math
import os
import pickle
import threading
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from cases import seeds
from forcing import ROOMY, evict_all, is_missing, slow_disk, tiling_everything, tracks_writes, with_an_extension
from hypothesis import given
from hypothesis import strategies as st
from random_programs import run_program
from torch import nn
from torch.backends import mkldnn

import outsize
from outsize.memory.ops.geometry import Geometry
from outsize.memory.policy.eviction import Policy
from outsize.memory.tiling.regions import Frame, boxes_of, locate
from outsize.memory.values import deferred_value

pytestmark = tracks_writes
SIDE = 192


@pytest.fixture(params=["dropped", "deferred"])
def missing(request):
    """A missing tensor, its source, and its true values."""
    source = torch.arange(SIDE * SIDE, dtype=torch.float32).view(SIDE, SIDE).requires_grad_()
    truth = source.detach().numpy() * 2 + 1
    source = source.detach().clone().requires_grad_()
    with slow_disk(), outsize.budget(ROOMY, exact=True) if request.param == "dropped" else tiling_everything():
        tensor = (source * 2).add_(1).detach()
        evict_all()
        assert is_missing(tensor)
        yield tensor, source, truth


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_a_thread(x):
    found = []
    (thread := threading.Thread(target=lambda: found.append(x + 0))).start()
    thread.join()
    return found[0]


def evicted(x):
    evict_all()
    return x


def at(address):
    return np.array((ctypes.c_float * SIDE * SIDE).from_address(address))


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(at(x.data_ptr()))


WAYS = {
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "tolist": lambda x: x.tolist(),
    "items": lambda x: (x - 1).numpy() + x[0, 0].item(),
    "a list": lambda x: torch.tensor([x[0, 0], x[0, 1]]).sum() * 0 + x,
    "a list of integers": lambda x: torch.tensor([evicted(x.int())[0, 0]]) * 0 + x,
    "split points": lambda x: torch.cat(x.tensor_split(evicted(x.long())[0, :2])),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "torch.save": saved_and_loaded,
    "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    "address": lambda x: at(x.data_ptr()),
    "storage's address": lambda x: at(x.untyped_storage().data_ptr()),
    "storage's slice": lambda x: torch.empty(0).set_(x.untyped_storage()[: x.nbytes], 0, x.shape),
    "storage's clone": lambda x: torch.empty(0).set_(x.untyped_storage().clone(), 0, x.shape),
    "set_": lambda x: torch.empty(0).set_(x),
    "dlpack": np.from_dlpack,
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "shared memory": lambda x: x.share_memory_(),
    "is_shared": lambda x: (x.is_shared(), x.is_pinned(), x)[-1],
    "apply_": lambda x: x.apply_(float),
    "custom function": Kernel.apply,
    "thread": in_a_thread,
    "no rule": lambda x: x.roll(1).roll(-1),
    "another type": lambda x: x.view(torch.int32).clone().view(torch.float32),
    "sparse": lambda x: torch.sparse_coo_tensor(torch.arange(SIDE)[None], x, check_invariants=True).to_dense(),
    "vmap": lambda x: torch.vmap(torch.clone)(x),
}


@pytest.mark.filterwarnings("ignore:__array_wrap__", "ignore:TypedStorage")
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_the_bytes_finds_them(missing, way):
    tensor, _, truth = missing
    np.testing.assert_array_equal(np.asarray(WAYS[way](tensor)), truth)


def test_printing(missing):
    assert repr(missing[0]) == repr(torch.from_numpy(missing[2]))


def through_a_sparse_tensor(x):
    rows = torch.arange(SIDE)[None]
    torch.sparse_coo_tensor(rows, x.detach(), is_coalesced=True, check_invariants=True).neg_()


@contextmanager
def default_type(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("settings", [lambda: default_type(torch.float64), lambda: mkldnn.flags(False, None, None)])
def test_it_is_computed_under_the_settings_of_its_call(settings, defers):
    def run(between):
        torch.manual_seed(0)
        x, weight = torch.randn(2, 4, 64, 64, requires_grad=True), torch.randn(32, 4, 3, 3)
        with slow_disk(), tiling_everything(spilled=False) if defers else outsize.budget(ROOMY, exact=True):
            results = F.conv2d(x, weight), (x * 99).int() / 7
            evict_all()
            assert all(map(is_missing, results))
            with between():
                return [each.detach().numpy() for each in results]

    for ours, usual in zip(run(settings), run(nullcontext), strict=True):
        np.testing.assert_array_equal(ours, usual, strict=True)


@pytest.mark.parametrize(
    "write", [lambda x: x.detach().zero_(), lambda x: x.detach().numpy().fill(0), through_a_sparse_tensor]
)
def test_a_write_to_the_source_leaves_it_as_it_was(missing, write):
    tensor, source, truth = missing
    write(source)
    np.testing.assert_array_equal(tensor.numpy(), truth)
    assert source.max() == 0


def test_a_forked_child_reads_it(missing):
    tensor, _, truth = missing
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(tensor.numpy(), truth)))
    assert os.waitpid(child, 0)[1] == 0


def test_a_loaders_threads_read_it(missing):
    tensor, _, truth = missing
    np.testing.assert_array_equal(torch.cat(list(outsize.Loader(tensor, batch_size=64, num_workers=2))), truth)


@pytest.mark.parametrize("defers", [False, True])
def test_after_the_budget_it_is_an_ordinary_tensor_that_holds_no_source(defers):
    source = torch.ones(SIDE, SIDE, requires_grad=True)
    reference = weakref.ref(source.untyped_storage())
    with slow_disk(), tiling_everything() if defers else outsize.budget(ROOMY, exact=True):
        tensor = (source * 2).detach()
        evict_all()
        del source
        assert is_missing(tensor)
        assert reference() is not None
    assert tensor.mean() == 2
    assert reference() is None


def test_a_graph_that_is_larger_than_the_limit_is_whole_after_the_budget():
    def forward():
        hidden = weight
        for _ in range(30):
            hidden = hidden.sin()
        return hidden.sum()

    weight = torch.randn(2**21, requires_grad=True)
    with outsize.budget("+100MiB", exact=True) as budget:
        loss = forward()
    assert budget.report().recomputed_ops
    assert torch.equal(*(torch.autograd.grad(each, weight)[0] for each in (loss, forward())))


def test_with_an_extension_loaded_no_bytes_are_missing(tmp_path):
    with with_an_extension(tmp_path), tiling_everything():
        tensor = torch.ones(SIDE, SIDE, requires_grad=True) * 2
        evict_all()
        assert not is_missing(tensor)


@given(seeds, st.integers(10, 30))
def test_random_programs_with_every_result_deferred_equal_plain_pytorch(seed, length):
    plain = run_program(seed, length, SIDE, dtype=torch.float64)
    with tiling_everything(seed, spilled=seed % 2):
        ours = run_program(seed, length, SIDE, dtype=torch.float64)
    torch.testing.assert_close(ours, plain, rtol=1e-6, atol=1e-6, equal_nan=True)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_a_region_holds_exactly_what_any_view_shows(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    sizes = data.draw(st.lists(st.integers(1, 4), max_size=3))
    strides = [data.draw(st.integers(0, (whole.numel() - 1) // max(1, size - 1) // len(sizes))) for size in sizes]
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    view = whole.as_strided(sizes, strides, data.draw(st.integers(0, whole.numel() - 1 - last)))
    frame = Frame.of(Geometry.of(whole))
    region, on_buffer = locate(frame, Geometry.of(view))
    buffer = torch.full([region.numel], -1)
    for box, offset, steps in boxes_of(frame, region):
        piece = whole.view(frame.sizes)[tuple(slice(each.start, each.stop) for each in box)]
        buffer.as_strided(piece.shape, steps, offset).copy_(piece)
    assert buffer.min() >= 0
    assert torch.equal(on_buffer.on(buffer.untyped_storage()), view)


def test_masks_and_pooling_indices_are_kept_packed():
    def run():
        torch.manual_seed(0)
        x = torch.randn(2, 3, 100, 101, requires_grad=True)
        return F.max_pool2d(x, 3, 2, 1, return_indices=True)[1], torch.empty_like(x).bernoulli_(0.3)

    plain = run()
    with tiling_everything():
        ours = run()
        for tensor, bits in zip(ours, (8, 1), strict=True):
            (source,) = deferred_value(tensor.untyped_storage()).sources
            assert math.prod(source.geometry.shape) * 8 * source.geometry.dtype.itemsize <= 1.05 * bits * tensor.numel()
    assert all(map(torch.equal, ours, plain))


@pytest.mark.slow
def test_a_chain_that_needs_whole_rows_and_then_whole_columns_is_stored_in_between():
    def run():
        torch.manual_seed(0)
        x = torch.randn(64, 2**18, requires_grad=True)
        return torch.autograd.grad(x.softmax(0).log().softmax(1).log().softmax(0).square().sum(), x)[0]

    plain = run()
    with outsize.budget("+100MiB") as budget:
        ours = run()
    assert budget.report().read_bytes < 100 * plain.nbytes
    torch.testing.assert_close(ours, plain)


def test_no_bit_depends_on_the_disks_speed_or_on_a_weight_having_been_saved():
    def train(between):
        torch.manual_seed(0)
        layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 16, 3, 2), nn.Dropout(0.1)]
        model = nn.Sequential(*layers, *(each for _ in range(4) for each in (nn.Conv2d(16, 16, 1), nn.SiLU())))
        optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(1, 1, 800, 800)
        with outsize.budget("+120MiB") as budget:
            for _ in range(2):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                between(model)
        assert budget.report().deferred_ops
        return list(model.state_dict().values()), budget.report().recomputed_ops

    with mock.patch.object(Policy, "seconds_to_offload", return_value=0.0):
        fast, never = train(lambda model: None)
    with slow_disk():
        slow, often = train(lambda model: [each.detach().numpy() for each in model.parameters()])
    assert never == 0 < often
    assert all(map(torch.equal, fast, slow))


def cross_entropy():
    head, x, target = nn.Linear(32, 16384), torch.randn(2, 1024, 32), torch.randint(16384, (2, 1023))
    return head, lambda: F.cross_entropy(head(x)[:, 1:].flatten(0, 1), target.flatten()), 2048 * 16384 * 4


def attention():
    qkv, x = nn.Linear(16, 48), torch.randn(1, 2, 4000, 16)
    return qkv, lambda: F.scaled_dot_product_attention(*qkv(x).chunk(3, -1), dropout_p=0.1).square().sum(), 128 * 10**6


def mlp():
    up, down, x = nn.Linear(32, 4096), nn.Linear(2048, 32), torch.randn(16384, 32)
    return nn.ModuleList([up, down]), lambda: down(F.silu((h := up(x))[:, :2048]) * h[:, 2048:]).square().mean(), 2**27


def convolution():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.LeakyReLU(inplace=True), nn.Conv2d(32, 1, 3))
    x = torch.randn(1, 1, 1000, 1000)
    return model, lambda: model(x).square().mean(), 127 * 10**6


@pytest.mark.parametrize("make", [cross_entropy, attention, mlp, convolution])
def test_what_people_fuse_by_hand_stores_no_large_tensor(make):
    def gradients():
        torch.manual_seed(0)
        model, loss, nbytes = make()
        return torch.autograd.grad(loss(), list(model.parameters())), nbytes

    plain, nbytes = gradients()
    with outsize.budget("+128MiB") as budget:
        evict_all()
        before = budget.report().spilled_bytes
        ours, _ = gradients()
    assert budget.report().spilled_bytes - before < nbytes / 3
    scale = max(each.abs().max() for each in plain)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-3 * float(scale))
