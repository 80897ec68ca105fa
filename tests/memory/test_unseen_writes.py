"""Other threads, extensions and forked children reach tensors past the engine, and nothing is lost."""

import _thread
import contextlib
import ctypes
import io
import os
import queue
import socket
import sys
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import fresh_process
import pytest
import torch
import writing_threads
from forcing import (
    ROOMY,
    evict_all,
    is_spilled,
    mapped_only,
    slow_disk,
    spill,
    tiling_everything,
    tracks_writes,
    with_an_extension,
)

import outsize
from outsize.memory.dispatch.engine import engine
from outsize.memory.dispatch.mode import DispatchMode
from outsize.memory.threads import membership, safepoint, states
from outsize.memory.tiers.spill_file import SpillFile
from outsize.runtime import private
from outsize.runtime.frames import of_other_threads

MIB = 2**20

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def older():
    """A thread that was there before any budget of the test."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


@pytest.mark.parametrize("seed", range(3))
def test_no_write_of_any_thread_is_lost(seed):
    ways = [writing_threads.by_method, writing_threads.by_operator, writing_threads.by_foreach]
    writing_threads.check_no_write_is_lost(seed, "cpu", [*ways, writing_threads.by_numpy])


def test_a_thread_that_starts_inside_is_bounded_and_may_outlive_the_budget(older):
    with ThreadPoolExecutor(1) as younger:
        with outsize.budget("+100MiB") as budget:
            assert not older.submit(private.is_active, DispatchMode).result()
            kept = younger.submit(lambda: [torch.ones(4 * MIB) for _ in range(12)]).result()
        assert budget.report().peak_bytes <= budget.limit_bytes
        assert younger.submit(lambda: sum(each.mean() for each in kept)).result() == 12


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the whole process is watched for a while")
def test_the_system_is_asked_about_a_thread_that_threading_did_not_start(older):
    def work():
        started.put(None)
        gate.acquire()
        started.put(None)

    started, gate = queue.SimpleQueue(), threading.Lock()
    with gate:
        ident = _thread.start_new_thread(work, ())
        started.get()
        with safepoint.paused():
            assert 0 < states.cpu_seconds(ident) < time.thread_time()
    started.get()
    while ident in of_other_threads():
        time.sleep(0.01)
    with safepoint.paused():
        assert states.cpu_seconds(ident) is None


def test_a_thread_may_write_beside_a_part_that_is_being_tiled(older):
    def count():
        writes = 0
        while not stop.is_set():
            table[:, 1].add_(1)
            writes += 1
        return writes

    table, stop = torch.zeros(2**16, 2), threading.Event()
    with tiling_everything():
        counted = older.submit(count)
        try:
            for _ in range(10):
                table[:, 0].add_(1)
        finally:
            stop.set()
    assert table.unique(dim=0).tolist() == [[10, counted.result()]]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("is_older", [True, False])
def test_a_save_in_the_background_is_whole(older, is_older, is_zip):
    class SlowFile(io.BytesIO):
        def write(self, data):
            time.sleep(0.02 * (len(data) > MIB))
            return super().write(data)

    file = SlowFile()
    with outsize.budget(ROOMY, exact=True), ThreadPoolExecutor(1) as younger:
        weights = [torch.full([MIB], float(number)) for number in range(1, 6)]
        saving = (older if is_older else younger).submit(
            torch.save, weights, file, _use_new_zipfile_serialization=is_zip
        )
        while not saving.done():
            for each in weights:
                each.roll(1)
            evict_all()
        saving.result()
        assert all(is_spilled(spill(each)) for each in weights)
    assert [each.unique().item() for each in torch.load(io.BytesIO(file.getvalue()))] == [1, 2, 3, 4, 5]


@mapped_only
def test_bytes_that_arrive_from_a_socket_during_the_copy_are_kept(older, monkeypatch):
    def write_and_send(file, offset, data):
        write(file, offset, data)
        if not received.done() and not sent:
            sent.append(sender.send(b"\x07"))
            while place[0] != 7:
                time.sleep(1e-3)

    tensor, (sender, receiver) = torch.zeros(MIB, dtype=torch.uint8), socket.socketpair()
    write, sent, place = SpillFile.write, [], tensor.numpy()[MIB // 2 :]
    with sender, receiver, outsize.budget(ROOMY, exact=True):
        evict_all()
        ident, received = older.submit(threading.get_ident).result(), older.submit(lambda: receiver.recv_into(place))
        while states.called_name(of_other_threads()[ident]) != "recv_into":
            time.sleep(1e-3)
        monkeypatch.setattr(SpillFile, "write", write_and_send)
        assert spill(tensor).sum() == 7


def test_a_safepoint_holds_every_thread_and_leaves_a_debugger_its_hook():
    def loop(at, work):
        sys.settrace(tracer)
        while not stop.is_set():
            work()
            counts[at] += 1
        kept.append(sys.gettrace() is tracer)

    def tracer(*_):
        return None

    noise, stop, kept = os.urandom(2**17), threading.Event(), []
    works = [int, lambda: time.sleep(1e-3), lambda: zlib.compress(noise)]
    counts, threads = [0] * 3, [threading.Thread(target=loop, args=each) for each in enumerate(works)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            time.sleep(0.005)
            with safepoint.paused():
                before = list(counts)
                time.sleep(0.01)
                assert counts == before
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert (min(counts) > 0, kept) == (True, [True] * 3)


def test_a_collection_that_falls_due_while_the_threads_are_listed_is_no_deadlock(tmp_path):
    code = """
        import faulthandler, gc
        from outsize.memory.threads import safepoint

        faulthandler.dump_traceback_later(20, exit=True)
        for allocations in range(1, 40):
            gc.collect(0)
            gc.set_threshold(allocations)
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            safepoint.is_alone()
        answer(is_collecting=gc.isenabled())
    """
    assert fresh_process.run(code, tmp_path) == {"is_collecting": True}


def test_a_thread_that_is_slow_to_leave_one_pause_does_not_write_in_the_next(monkeypatch):
    def stop_and_linger(pause):
        stop(pause)
        time.sleep(0.02)  # As when the system has no core for it.

    def write():
        while not done:
            counts[0] += 1

    stop, counts, done = safepoint._Pause.wait_for_the_end, [0], []
    monkeypatch.setattr(safepoint._Pause, "wait_for_the_end", stop_and_linger)
    (thread := threading.Thread(target=write)).start()
    try:
        for _ in range(16):  # The loop has fewer instructions.
            with safepoint.paused():
                before = counts[0]
                time.sleep(0.03)
                assert counts[0] == before
    finally:
        done.append(True)
        thread.join()


def test_a_transfers_thread_that_is_only_just_starting_is_not_paused():
    go, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=done.set, name=membership.TRANSFER_PREFIX)
    announce = thread._started.set
    thread._started.set = lambda: (announce(), go.wait())
    thread.start()
    with safepoint.paused():
        go.set()
        assert done.wait(5)


def test_two_threads_that_meet_new_operations_at_once_leave_warnings_on():
    @torch.library.custom_op("unseen::meet", mutates_args=())
    def meet(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @meet.register_fake
    def _(tensor):
        time.sleep(0.1 * len(tensor))  # The first to come is the first to go.
        return torch.empty_like(tensor)

    with outsize.budget(ROOMY), ThreadPoolExecutor(2) as pool:
        before = list(warnings.filters)
        list(pool.map(meet, [torch.ones(1), torch.ones(2)]))
        assert warnings.filters == before


ADDRESSES = {
    "of the tensor": lambda x: x.data_ptr(),
    "of a temporary": lambda x: x.data.data_ptr(),
    "of the storage": lambda x: x.untyped_storage().data_ptr(),
    "as C++ takes it": lambda x: torch._C.TensorBase.data_ptr(x),
}


@pytest.mark.parametrize("evicts_first", [False, True])
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("way", ADDRESSES)
def test_a_write_through_an_address_is_in_what_is_reread_or_recomputed(way, written, evicts_first, tmp_path):
    def gradient(squeeze):
        weight = torch.linspace(0, 1, MIB // 4, requires_grad=True)
        hidden = [first := weight * 2, first.sin()]
        loss = hidden[1].cos().sum()
        if evicts_first:  # So that it has a copy on disk.
            squeeze(loss)
            hidden[written].detach().roll(1)
        ctypes.memset(ADDRESSES[way](hidden[written]), 0, MIB // 2)
        del hidden, first
        squeeze(loss)
        return torch.autograd.grad(loss, weight)[0]

    loaded = with_an_extension(tmp_path) if "C++" in way else contextlib.nullcontext()
    with loaded, slow_disk(), outsize.budget(ROOMY, exact=True):
        ours = gradient(evict_all)
    assert torch.equal(ours, gradient(lambda _: None))


def test_a_storages_address_holds_however_much_later_it_is_used():
    with outsize.budget("+150MiB", exact=True):
        tensors = [torch.ones(2 * MIB) for _ in range(30)]
        addresses = [each.untyped_storage().data_ptr() for each in tensors]
        assert sum(each.roll(1).mean() for each in tensors) == 30
        for address in addresses:
            ctypes.memset(address, 0, 4 * MIB)
        assert [each.roll(1).mean() for each in tensors] == [0.5] * 30


@tracks_writes
def test_a_watched_storage_can_still_be_cloned_lazily():
    with outsize.budget(ROOMY, exact=True):
        evict_all()
        tensor = torch.ones(MIB)
        assert engine().pagers.find(tensor).state.is_watched
    clone = tensor._lazy_clone()
    assert (tensor.add_(1).mean(), clone.mean()) == (2, 1)


def spill_files_bytes():
    return sum(file.st_blocks * 512 for _, file in fresh_process.open_files("self") if not file.st_nlink)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_disk_that_a_forked_worker_has_read_is_used_again_once_it_has_ended():
    kept, sizes = [], []
    with outsize.budget(ROOMY, exact=True):
        for _ in range(8):
            passing = spill(torch.ones(16 * MIB))
            for _ in torch.utils.data.DataLoader(range(1), num_workers=1, multiprocessing_context="fork"):
                kept.append(spill(torch.ones(2**16)))
                spill(passing).add_(1)
            del passing
            sizes.append(spill_files_bytes())
    # Each epoch writes 128 MiB. A small tensor may split one free stretch of half that.
    assert sizes[-1] - sizes[0] < 70 * MIB


def in_a_child(check):
    """Forks now. Gives a function that has the child check, and gives its answer."""
    go, set_go = os.pipe()
    if not (child := os.fork()):
        try:
            os.closerange(go + 1, 4096)  # As a daemon does.
            os.closerange(3, go)
            os.read(go, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)

    def ask():
        os.write(set_go, b"!")
        status = os.waitpid(child, 0)[1]
        os.close(go), os.close(set_go)
        return status == 0

    return ask


def test_the_disk_is_not_used_again_while_a_child_reads_it():
    with outsize.budget(ROOMY, exact=True):
        tensors = [spill(torch.ones(MIB))]
        is_unchanged = in_a_child(lambda: (tensors[0].numpy() == 1).all())
        tensors.clear()
        time.sleep(0.1)
        tensors += [spill(torch.zeros(MIB)) for _ in range(20)]
        assert is_unchanged()


def test_a_child_and_its_parent_do_not_share_the_array_of_a_spilled_tensor():
    def look_and_write():
        is_unchanged = (array == 1).all()
        array[:] = 9
        return is_unchanged

    with outsize.budget(ROOMY, exact=True):
        array = (tensor := spill(torch.ones(MIB))).numpy()
        was_unchanged = in_a_child(look_and_write)
        array += 1
        assert was_unchanged()
        evict_all()
        assert tensor.roll(1).unique().tolist() == [2]
        evict_all()
        assert tensor.unique().tolist() == [2]
