"""A spilled tensor is the same tensor, to everyone who can reach it."""

import ctypes
import gc
import os
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from cases import seeds, shapes, tensors
from forcing import (
    ROOMY,
    evict_all,
    in_large_storage,
    is_spilled,
    mapped_only,
    spill,
    spill_if_possible,
    tiling_everything,
)
from hypothesis import given
from hypothesis import strategies as st

import outsize
from outsize.memory.dispatch.engine import engine
from outsize.memory.ops.runs import PAGE
from outsize.memory.policy.eviction import Link
from outsize.memory.tiers.spill_file import SpillFile
from outsize.runtime import private


@pytest.fixture
def budget():
    with outsize.budget(ROOMY, exact=True) as entered:
        yield entered


@given(st.data(), st.integers(0, 5000))
def test_any_view_comes_back_bit_for_bit_with_its_strides(data, offset):
    original = data.draw(tensors(data.draw(shapes(most=30)), grad=False))
    view = in_large_storage(original, offset)
    with outsize.budget(ROOMY, exact=True):
        result = spill(view).exp()
    assert torch.equal(result, original.exp())
    assert torch.equal(view, original)
    assert view.stride() == original.stride()


@given(st.data(), seeds)
def test_slabs_of_any_view_are_written_without_touching_the_rest(data, seed):
    dtype = data.draw(st.sampled_from([torch.uint8, torch.int16, torch.int64]))
    plain = torch.randint(100, (3, data.draw(st.integers(2, 9)), data.draw(st.integers(1000, 40_000))), dtype=dtype)
    index = tuple(
        slice(data.draw(st.integers(0, size // 2)), None, data.draw(st.integers(1, 2))) for size in plain.shape
    )
    ours = in_large_storage(plain, data.draw(st.integers(0, 5000)))
    with tiling_everything(seed):
        ours[index].add_(1)
    plain[index].add_(1)
    assert torch.equal(ours, plain)


def test_numpy_aliases_see_writes_both_ways(budget):
    tensor = torch.zeros(2**18)
    array = tensor.numpy()
    spill_if_possible(tensor)
    array[100_000] = 5
    assert tensor.sum() == 5
    spill_if_possible(tensor).add_(1)
    evict_all()
    assert array.sum() == 2**18 + 5


@pytest.mark.parametrize("has_room", [True, False])
@mapped_only
def test_an_array_outlives_the_spilled_tensor_that_borrowed_it(budget, monkeypatch, has_room):
    array = np.arange(2**18)
    tensor = spill(torch.from_numpy(array))
    with monkeypatch.context() as patch:
        patch.setattr(engine().host, "limit_bytes", 2**60 * has_room)
        del tensor
    others = [spill(torch.ones(2**19)) for _ in range(3)]
    assert (array == np.arange(2**18)).all()
    assert all(other.sum() == 2**19 for other in others)


def test_two_storages_on_one_array_stay_one(budget):
    array = np.zeros(2**18)
    first, second = spill_if_possible(torch.from_numpy(array)), torch.from_numpy(array[1000:])
    second.add_(1)
    evict_all()
    first.add_(1)
    assert (array[:1000].sum(), second.sum()) == (1000, 2 * len(second))


def test_a_writable_memmap_keeps_its_writes(budget, tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=2**18)
    tensor = torch.from_numpy(mapped).add_(1)
    evict_all()
    tensor.add_(1)
    mapped.flush()
    assert (np.fromfile(tmp_path / "data", np.float32) == 2).all()


def test_weights_mapped_from_a_file_never_write_through_to_it(budget, tmp_path):
    torch.save(torch.ones(2**18), tmp_path / "weights.pt")
    before = (tmp_path / "weights.pt").read_bytes()
    weights = spill_if_possible(torch.load(tmp_path / "weights.pt", mmap=True))
    spill_if_possible(weights.mul_(3))
    assert (tmp_path / "weights.pt").read_bytes() == before
    assert weights.sum() == 3 * 2**18


def test_printing_saving_and_other_threads_read_a_spilled_tensor(budget, tmp_path):
    tensor, seen = torch.arange(2.0**18), []
    text = repr(tensor)
    assert repr(spill(tensor)) == text
    assert spill(tensor).tolist() == list(range(2**18))
    torch.save(spill(tensor), tmp_path / "a.pt")
    safetensors.torch.save_file({"x": spill(tensor)}, tmp_path / "b.safetensors")
    reader = threading.Thread(target=lambda x: seen.append(x.clone()), args=[spill(tensor)])
    reader.start()
    reader.join()
    for copy in (seen[0], torch.load(tmp_path / "a.pt"), safetensors.torch.load_file(tmp_path / "b.safetensors")["x"]):
        assert torch.equal(copy, tensor)


def test_tensors_and_backward_outlive_the_block():
    weight = torch.randn(2**18, requires_grad=True)
    with outsize.budget(ROOMY):
        hidden = weight.sin()
        loss = hidden.square().sum()
        spill(hidden)
    assert is_spilled(hidden)
    (gradient,) = torch.autograd.grad(loss, weight)
    assert torch.equal(gradient, torch.autograd.grad(weight.sin().square().sum(), weight)[0])


@pytest.mark.parametrize("reallocate", [torch.Tensor.share_memory_, lambda x: x.resize_(2**19)])
def test_a_storage_that_gets_other_memory_unseen_harms_no_one(reallocate):
    with outsize.budget(ROOMY):
        tensor = spill(torch.ones(2**18))
    reallocate(tensor)
    heirs = [torch.full([2**18], 7.0) for _ in range(8)]
    assert tensor[: 2**18].sum() == 2**18
    del tensor
    with outsize.budget(ROOMY):
        spill(torch.zeros(2**18))
    assert all((heir == 7).all() for heir in heirs)


@pytest.mark.parametrize("numel", [2**16, 2**24])
def test_a_spilled_storage_that_is_freed_and_filled_again_as_sharding_does(numel):
    with outsize.budget(ROOMY, exact=True):
        tensor = spill(torch.ones(numel))
    storage = tensor.untyped_storage()
    storage.resize_(0).resize_(numel * 4)
    tensor.fill_(3)
    with outsize.budget(ROOMY, exact=True):
        assert not is_spilled(tensor)
        assert tensor.mean() == 3
        spill(tensor).untyped_storage().resize_(numel * 8)
        assert tensor.mean() == 3


def test_an_address_from_data_ptr_holds_while_its_tensor_lives(budget):
    tensor = torch.ones(2**18)
    address = tensor.data_ptr()
    evict_all()
    tensor.mul_(2)
    assert ctypes.c_float.from_address(address + 4 * 2**17).value == 2


def test_an_array_made_of_a_spilled_tensor_stays_its_alias(budget):
    tensor = spill(torch.zeros(2**18))
    array = tensor.numpy()
    tensor.add_(1)
    array += 1
    evict_all()
    assert tensor.sum() == array.sum() == 2**19


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_and_its_parent_do_not_see_each_others_writes():
    with tiling_everything():
        tensor = spill(torch.ones(2**18))
        go, set_go = os.pipe()
        if not (child := os.fork()):
            os.read(go, 1)
            unchanged = (tensor.numpy() == 1).all()
            tensor.numpy()[:] = 9
            os._exit(0 if unchanged else 1)
        tensor.add_(1)
        os.write(set_go, b"!")
        assert os.waitpid(child, 0)[1] == 0
        assert (tensor == 2).all()


@mapped_only
def test_the_disk_is_given_back(tmp_path):
    with outsize.budget(ROOMY, spill_dir=tmp_path):
        tensor = spill(torch.ones(2**20))
        descriptor = engine().pagers.find(tensor).state.slot.file.descriptor
        assert os.fstat(descriptor).st_size >= tensor.nbytes - 2 * PAGE
        del tensor
        gc.collect()
    assert os.fstat(descriptor).st_size == 0


@given(st.lists(st.integers(-20, 9), max_size=60))
def test_extents_never_overlap_and_all_merge_again(tmp_path_factory, actions):
    file, live = SpillFile(tmp_path_factory.getbasetemp(), Link()), []
    for action in actions:
        if action > 0:
            live.append(file.reserve(action * PAGE))
        elif live:
            file.release(live.pop(action % len(live)))
        pages = [page for extent in live for page in range(extent.offset, extent.offset + extent.length, PAGE)]
        assert len(set(pages)) == len(pages)
        assert all(page < file.size for page in pages)
    for extent in live:
        file.release(extent)
    file.shrink()
    assert file.size == 0


def test_a_shared_tensor_stays_shared(budget):
    tensor = torch.zeros(2**18).share_memory_().add_(1)
    evict_all()
    assert not is_spilled(tensor)
    assert tensor.sum() == 2**18


def test_a_dlpack_alias_that_is_seen_first_does_not_zero_its_owner():
    owner = torch.ones(2**18)
    alias = torch.from_dlpack(owner)
    with outsize.budget(ROOMY, exact=True):
        for tensor in (alias, owner, owner, alias):
            assert tensor.roll(1).sum() == 2**18
            evict_all()
            engine().host.release_unused()


@mapped_only
def test_slices_of_an_array_that_was_left_on_the_spill_file(budget, monkeypatch):
    array = np.ones((8, 2**18), np.float32)
    whole = spill(torch.from_numpy(array))
    with monkeypatch.context() as patch:
        patch.setattr(engine().host, "limit_bytes", 0)
        del whole
    row = spill(torch.from_numpy(array[3])).mul_(2)
    assert array[5].sum() == 2**18
    engine().host.release_unused()
    assert row.sum() == array[3].sum() == 2**19


@pytest.mark.filterwarnings("ignore:.*fork")
@mapped_only
def test_a_child_cannot_write_to_memory_that_was_left_on_the_spill_file(budget, monkeypatch):
    array = np.ones(2**18)
    tensor = spill(torch.from_numpy(array))
    with monkeypatch.context() as patch:
        patch.setattr(engine().host, "limit_bytes", 0)
        del tensor
    if not (child := os.fork()):
        array *= 5
        os._exit(0)
    os.waitpid(child, 0)
    assert (array == 1).all()


@pytest.mark.parametrize("offset", [1, 2, 3])
@mapped_only
def test_weights_at_an_odd_address_as_in_older_safetensors_files(offset):
    values = torch.randn(2**17)
    memory = bytearray(offset) + values.numpy().tobytes()
    weights = torch.frombuffer(memory, dtype=torch.float32, offset=offset)
    with tiling_everything():
        doubled = spill(weights).mul_(2) + 0
    assert torch.equal(doubled, values * 2)
    assert torch.equal(weights, doubled)


def test_storages_swap_their_memory_without_torchs_help():
    """This is how torch 2.11 spills on a GPU, and CI has a newer one."""
    array = np.full(3, 7, np.uint8)
    own, borrowed = torch.ones(5, dtype=torch.uint8).untyped_storage(), torch.from_numpy(array).untyped_storage()
    private.swap_fields(own, borrowed)
    assert (own.tolist(), own.resizable(), own.data_ptr()) == ([7] * 3, False, array.ctypes.data)
    assert borrowed.resize_(9).tolist()[:5] == [1] * 5
