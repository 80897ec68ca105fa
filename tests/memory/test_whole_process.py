"""What a budget holds besides the tensors of its operations: arrays, stray tensors, files and children."""

import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import fresh_process
import h5py
import numpy as np
import pytest
import torch
from cases import seeds
from forcing import ROOMY, evict_all, mapped_only, spill, tracks_writes
from from_outside import watched
from hypothesis import given

import outsize
from outsize.memory.dispatch.engine import engine
from outsize.memory.tiers import heap, linux, machine
from outsize.memory.tiers.spill_file import SpillFile

MIB = 2**20


def evict_arrays():
    with engine().exclusively():
        engine().host_pager.mapped.arrays.reconsider()
        engine().host_pager.evict_arrays(2**62)
        engine().host.release_touched()


def in_a_child(check):
    if not (pid := os.fork()):
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


@mapped_only
@given(seeds)
def test_arrays_keep_their_values_through_evictions_tensors_forks_and_resizing(seed):
    choices, pairs, tensors = np.random.default_rng(seed), [], []
    with outsize.budget(ROOMY):
        for _ in range(30):
            action, value = choices.integers(8) if pairs else 0, int(choices.integers(1, 255))
            if action == 0:
                size = int(choices.integers(4 * MIB, 6 * MIB))
                pairs.append((np.zeros(size, np.uint8), bytearray(size)))
            ours, truth = pairs[at := choices.integers(len(pairs))]
            start, stop = sorted(choices.integers(len(truth), size=2).tolist())
            if action == 1:
                ours[start:stop], truth[start:stop] = value, bytes([value]) * (stop - start)
            elif action == 2:
                tensors.append(torch.from_numpy(ours[start:stop]).fill_(value))
                truth[start:stop] = bytes([value]) * (stop - start)
            elif action == 3:
                evict_arrays()
            elif action == 4:
                evict_all()
            elif action == 5:
                assert in_a_child(lambda: ours.tobytes() == truth and not ours.fill(0))  # noqa: B023
            elif action == 6:
                tensors.clear()
                ours.resize(size := int(choices.integers(MIB, 9 * MIB)), refcheck=False)
                truth[:] = truth[:size].ljust(size, b"\0")
            elif action == 7:
                del pairs[at]
            with engine().exclusively():
                engine().host.release_file_pages(0)
        evict_arrays()
    assert all(ours.tobytes() == truth for ours, truth in pairs)


@mapped_only
def test_a_dead_array_gives_back_its_memory_and_its_disk():
    with outsize.budget(ROOMY) as budget:
        arrays = engine().host.arrays
        gc.collect()
        engine().host_pager.catch_up()
        count, held = len(arrays), budget.held_bytes()
        for _ in range(6):
            array = np.ones(32 * MIB, np.uint8)
            evict_arrays()
            assert budget.held_bytes() < held + 16 * MIB
            del array
            engine().host_pager.catch_up()
        assert len(arrays) == count


@mapped_only
def test_an_array_that_a_native_read_is_filling_loses_nothing(tmp_path):
    values = np.arange(2**23)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("values", data=values, chunks=(2**14,), compression="gzip", compression_opts=1)
    with outsize.budget(ROOMY), h5py.File(tmp_path / "data.h5") as file, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [file["values"][:] for _ in range(3)])
        while not reading.done():
            evict_arrays()
        assert all(np.array_equal(each, values) for each in reading.result())


@contextmanager
def filled_by_a_native_thread(address, count, size=4096):
    """POSIX's asynchronous reads, which glibc carries out on a thread of its own, are fed by another process."""
    libc, places = ctypes.CDLL(None), np.random.permutation(count)
    feeding = f"import os, time\nfor n in range({count}): os.write(1, bytes([1 + n % 255]) * {size}); time.sleep(1e-4)"
    requests = np.zeros((count, 21), np.int64)  # Each is a `struct aiocb`.
    with subprocess.Popen([sys.executable, "-c", feeding], stdout=subprocess.PIPE) as feeder:
        requests[:, 0], requests[:, 3], requests[:, 5] = feeder.stdout.fileno(), size, 1 << 32
        requests[:, 2] = address + size * places
        assert not any(libc.aio_read(ctypes.c_void_p(each.ctypes.data)) for each in requests)

        def has_filled(share):
            time.sleep(0.001)
            return not libc.aio_error(ctypes.c_void_p(requests[int(share * (count - 1))].ctypes.data))

        yield has_filled
        while not has_filled(1):
            pass
    filled = np.frombuffer(ctypes.string_at(address, count * size), np.uint8).reshape(count, size)
    assert filled[places].min(1).tolist() == [1 + n % 255 for n in range(count)]


@mapped_only
def test_an_array_that_a_native_thread_fills_after_its_call_has_returned_loses_nothing():
    with outsize.budget(ROOMY):
        array = np.zeros((4096, 4096), np.uint8)
        with filled_by_a_native_thread(array.ctypes.data, 4096) as has_filled:
            while not has_filled(0.5):
                pass
            evict_arrays()
            assert engine().host.arrays.has_evicted


@mapped_only
@pytest.mark.parametrize("is_borrowed", [False, True])
def test_nor_does_a_tensor_on_its_way_out_or_in(is_borrowed):
    with outsize.budget(ROOMY):
        tensor = torch.from_numpy(np.zeros(2**24, np.uint8)) if is_borrowed else torch.zeros(2**24, dtype=torch.uint8)
        with filled_by_a_native_thread(tensor.data_ptr(), 4096) as has_filled:
            while not has_filled(0.9):
                spill(tensor)
                with engine().exclusively():
                    engine().host_pager.fetch(engine().pagers.find(tensor))


@mapped_only
@pytest.mark.parametrize("move", ["an array out", "a tensor out", "a tensor in"])
def test_a_counter_that_changes_at_every_stage_of_a_move_misses_no_count(move, monkeypatch):
    def between_counts(stage):
        def call(*args, **kwargs):
            count()
            stage(*args, **kwargs)
            count()

        return call

    def count():
        if threading.get_ident() == mover:
            counter.value += 1
            counts.append(None)

    counts, mover = [], threading.get_ident()
    with outsize.budget(ROOMY):
        data = np.ones(2**21, np.int64) if "array" in move else torch.ones(2**21, dtype=torch.int64)
        counter = ctypes.c_int64.from_address((data.ctypes.data if "array" in move else data.data_ptr()) + 9 * 2**20)
        if move == "a tensor in":
            spill(data)
        stages = {SpillFile: ["read", "write"], linux: ["map_file", "move_pages"], time: ["sleep"]}
        with monkeypatch.context() as patch, engine().exclusively():
            for owner, name in [(owner, name) for owner, names in stages.items() for name in names]:
                patch.setattr(owner, name, between_counts(getattr(owner, name)))
            if move == "a tensor in":
                engine().host_pager.fetch(engine().pagers.find(data))
            else:
                evict_arrays() if "array" in move else evict_all()
        assert counter.value == 1 + len(counts) > 2
        assert data.sum() == len(data) + len(counts)
        files, address = {file.inode for file in engine().host._files}, ctypes.addressof(counter) - 8 * 2**20
        del data
        engine().host_pager.catch_up()
        assert not [each for each in linux.mappings() if each.inode in files and address in each.addresses]


@mapped_only
@pytest.mark.skipif(heap.gets_huge_pages(asked=False), reason="the system uses them unasked")
def test_the_huge_pages_that_numpy_asked_for_do_not_swell_a_tight_budget(tmp_path):
    found = fresh_process.run(
        """
        sparse = np.zeros(256 * MIB, np.uint8)
        with outsize.budget(start_measuring() + 60 * MIB):
            before = status("VmRSS")
            sparse[:: 2 * MIB] = 1
            answer(grown=status("VmHWM") - before)
        """,
        tmp_path,
    )
    assert found["grown"] < 16 * MIB


@tracks_writes
@pytest.mark.parametrize(("name", "is_an_obstacle"), [("outsize-watchdog", False), ("stranger", True)])
def test_only_a_strangers_older_thread_keeps_tensors_from_being_dropped(name, is_an_obstacle, tmp_path):
    found = fresh_process.run(
        f"""
        from outsize.memory.recompute.readers import Readers
        threading.Thread(target=lambda: time.sleep(600), name={name!r}, daemon=True).start()
        with outsize.budget():
            answer(obstacle=Readers().unseen())
        """,
        tmp_path,
    )
    assert bool(found["obstacle"]) == is_an_obstacle


def test_what_has_just_fitted_is_not_refused_for_a_little_growth_meanwhile(tmp_path):
    found = fresh_process.run(
        """
        from outsize.memory import room
        from outsize.memory.dispatch.engine import engine
        from outsize.memory.errors import NoRoom
        with outsize.budget(start_measuring() + 60 * MIB), engine().exclusively():
            nbytes, grown, pager = room.room_bytes(), [], engine().host_pager
            try:
                while True:
                    grown.append(b"x" * MIB)
                    pager.make_room(nbytes)
            except NoRoom:
                answer(grown=len(grown))
        """,
        tmp_path,
    )
    assert 1 < found["grown"] <= 4


@mapped_only
def test_the_search_for_stray_tensors_takes_no_memory_among_millions_of_objects(tmp_path):
    found = fresh_process.run(
        """
        from outsize.memory.dispatch.engine import engine
        records, weight = [[] for _ in range(4_000_000)], nn.Parameter(torch.ones(2**22))
        held_by_autograd, before = weight * weight, start_measuring()
        with outsize.budget("+100MiB"), engine().exclusively():
            engine().strays._search()
            answer(grown=status("VmHWM") - before, is_found=bool(engine().pagers.find(weight)))
        """,
        tmp_path,
    )
    assert found["is_found"]
    assert found["grown"] < 12 * MIB


@mapped_only
def test_a_small_tensor_whose_address_was_taken_before_the_first_budget_keeps_it(tmp_path):
    found = fresh_process.run(
        """
        import ctypes
        small = [torch.full([8192], float(n)) for n in range(3000)]
        as_int, as_pointer = small[7].data_ptr(), ctypes.c_void_p(small[9][100:].data_ptr())
        before = np.fromiter((-each.data_ptr() for each in small), "int64")  # Negated, they point nowhere.
        with outsize.budget(start_measuring() + 5 * MIB):
            moved = [n for n, each in enumerate(small) if -each.data_ptr() != before[n]]
        answer(moved=moved, read=[ctypes.c_float.from_address(each).value for each in (as_int, as_pointer.value)])
        """,
        tmp_path,
    )
    assert found["read"] == [7, 9]
    assert not {7, 9} & set(found["moved"])
    assert len(found["moved"]) > 2900


@mapped_only
def test_ctrl_c_and_other_exceptions_pass_through_numpys_allocator():
    with outsize.budget(ROOMY):
        with pytest.raises(ZeroDivisionError):
            [np.ones(2**20), np.ones(2), 1 / 0]
        for _ in range(20):
            timer, deadline = threading.Timer(0.005, os.kill, [os.getpid(), signal.SIGINT]), time.monotonic() + 20

            def allocate():
                timer.start()  # noqa: B023
                while time.monotonic() < deadline:  # noqa: B023
                    np.empty(3)

            with pytest.raises(KeyboardInterrupt):
                allocate()
            timer.join()


@mapped_only
def test_what_no_operation_moves_stays_inside_the_limit(tmp_path):
    found = fresh_process.run(
        """
        import ctypes, nibabel, safetensors.torch
        scan = (np.arange(2**26) % 251).astype("int16").reshape(256, 512, 512)
        nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), "scan.nii")
        corner, scan = scan[3, 4, :9].tolist(), None
        from outsize.data import read_volume
        base, peaks, right = start_measuring(), {}, {}
        untouched = [torch.full([2**22], float(n)) for n in range(10)]

        def note(name, is_right):
            peaks[name], right[name] = (status("VmHWM") - base) // MIB, bool(is_right)
            open("/proc/self/clear_refs", "w").write("5")

        with outsize.budget(base + 120 * MIB):
            note("entering", True)
            small = [torch.full([8192], float(n)) for n in range(6000)]
            lent = torch.ones(8192)
            address = lent.data_ptr()
            small += [torch.full([4096], n) for n in range(3000)]
            note("small", all(each[-1] == n for n, each in enumerate(small[:6000])) and lent.data_ptr() == address)
            note("untouched", [int(each.max()) for each in untouched] == list(range(10)))
            del small, untouched
            cache = [np.full(2**22, n, "float32") for n in range(12)]
            note("arrays", [int((each + 1).mean()) for each in cache] == list(range(1, 13)))
            del cache
            state = {"large": torch.arange(2.0**25, dtype=torch.float64), "small": torch.ones(3)}
            torch.save(state, "state.pt")
            safetensors.torch.save_file(state, "state.safetensors")
            note("saving", True)
            for read in (torch.load("state.pt"), safetensors.torch.load_file("state.safetensors")):
                note("loading", (read["large"] != state["large"]).sum() == 0)
            mapped = np.memmap("state.pt", np.uint8, "r")
            note("mapped", sum(torch.tensor(mapped[at : at + MIB]).numel() for at in range(0, 256 * MIB, MIB)) == 2**28)
            note("nifti", read_volume("scan.nii").voxels[3, 4, :9].tolist() == corner)
        answer(peaks=peaks, right=right)
        """,
        tmp_path,
    )
    assert all(found["right"].values()), found
    assert {name: peak for name, peak in found["peaks"].items() if peak > 120}.keys() == {"entering"}, found
    with zipfile.ZipFile(tmp_path / "state.pt") as archive:
        assert archive.testzip() is None


@mapped_only
def test_children_count_against_the_limit_and_an_error_says_so(tmp_path):
    code = """
        import subprocess
        cache = []

        class Scans(torch.utils.data.Dataset):
            def __len__(self): return len(cache)
            def __getitem__(self, index): return cache[index].max() + len(self.kept)

        def start(worker):
            Scans.kept = []
            while len(Scans.kept) < 40:
                Scans.kept.append(b"x" * 2 * MIB)
                time.sleep(0.02)

        with outsize.budget("700MiB") as budget:
            cache += [np.full(2**22, n, "float32") for n in range(40)]
            values = [int(each) for each in torch.utils.data.DataLoader(Scans(), num_workers=2, worker_init_fn=start)]
        cache.clear()
        tight = outsize.budget("+100MiB")
        hog = "import sys; kept = b'x' * 200 * 2**20; print(flush=True); sys.stdin.read()"
        with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            try:
                tight.__enter__()
            except outsize.BudgetError as error:
                answer(values=values, error=str(error))
        """
    done = watched(*fresh_process.command(code, tmp_path))
    assert done.code == 0, done.err
    found = json.loads(done.out)
    assert (found["values"], "with its children, already holds" in found["error"]) == (list(range(40, 80)), True)
    assert done.peak_bytes <= 700 * MIB


@mapped_only
def test_room_above_what_is_held_does_not_count_dead_arrays(tmp_path):
    code = """
        base = start_measuring()
        with outsize.budget("+1GiB"):
            cache = [np.ones(8 * MIB, np.uint8) for _ in range(50)]
        cache.clear()
        answer(room=outsize.budget("+100MiB").limit_bytes - base)
        """
    assert fresh_process.run(code, tmp_path)["room"] < 150 * MIB


def test_a_limit_above_the_machine_is_refused_but_may_be_planned_for():
    with pytest.raises(ValueError, match=r"more than the .* has"):
        outsize.budget(machine.capacity().total_bytes + MIB, device="cpu")
    data = torch.ones(2, 2), torch.ones(2, 1)
    job = outsize.Job(torch.nn.Linear(2, 1), data, loss=torch.nn.MSELoss(), optimizer=torch.optim.Adam)
    assert outsize.plan(job, memory="900TiB").fits


def test_a_container_is_throttled_at_its_high_mark_and_its_unmapped_cache_is_available(tmp_path):
    files = {"max": 1000, "high": 800, "current": 700, "stat": "inactive_file 100\nactive_file 250\nfile_mapped 50"}
    for name, value in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text("0::/")
    assert list(machine.containers(tmp_path / "cgroup", tmp_path)) == [(800, 400)]


def test_exporting_inside_a_budget():
    model, example = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval(), torch.rand(2, 3, 256, 256)
    with outsize.budget("+500MiB"):
        model(example)
        exported = torch.export.export(model, (example,))
    torch.testing.assert_close(exported.module()(example), model(example))


def test_keras_that_is_imported_on_another_backend_is_refused_at_once(tmp_path, monkeypatch):
    (tmp_path / "keras.py").write_text("class backend:\n    backend = lambda: 'tensorflow'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "keras", None)
    del sys.modules["keras"]
    with outsize.budget(ROOMY), pytest.raises(RuntimeError, match=r"tensorflow backend.*KERAS_BACKEND"):
        __import__("keras")
