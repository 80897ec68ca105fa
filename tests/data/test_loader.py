import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import outsize
from outsize import Loader
from outsize.data import DataError, WorkerError
from outsize.data.loading import worker_pool
from outsize.data.loading.autotune import Autotuner, WorkerCounts

X, Y = torch.arange(40.0).view(10, 4), torch.arange(10)


def epochs(loader, count=2):
    with loader:
        return [[batch.tolist() for batch in loader] for _ in range(count)]


def drawing_dataset():
    """Defined inside a function, as in a notebook: no worker can import it."""

    class Drawing:
        def __init__(self):
            self.own, self.legacy = np.random.default_rng(), np.random.RandomState()

        def __len__(self):
            return 22

        def __getitem__(self, index):
            draws = [random.random(), np.random.rand(), torch.rand(()).item(), self.own.random(), self.legacy.rand()]
            return np.array([index, *draws])

    return Drawing()


@pytest.mark.parametrize(
    "source",
    [
        TensorDataset(X, Y),
        [(X[n], n, 0.5) for n in range(10)],
        [{"input": X[n].numpy(), "name": f"n{n}", "more": [n, np.float32(n)]} for n in range(10)],
        [np.full((600, 600), n, np.float32) for n in range(10)],
    ],
    ids=["tensors", "weights", "dicts", "large"],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_those_of_a_dataloader(source, workers):
    ours, theirs = list(Loader(source, 4, num_workers=workers)), list(DataLoader(source, 4))
    for batch in (*ours, *theirs):
        if isinstance(batch, dict):
            assert list(batch.pop("name")) == [f"n{n}" for n in batch["more"][0]]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_arrays_are_columns(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy().astype(">f4"))
    (inputs, targets), *_ = Loader((np.load(tmp_path / "x.npy", mmap_mode="r"), Y), 4, shuffle=True)
    assert torch.equal(inputs, X[targets])
    with pytest.raises(ValueError, match="10, 9 rows"):
        Loader((X, Y[1:]))


def test_the_seed_alone_fixes_every_random_number():
    def make(**options):
        options = {"seed": 3, "transform": lambda row: np.append(row, random.random())} | options
        return Loader(drawing_dataset(), 4, True, **options)

    before = random.getstate(), torch.get_rng_state()
    alone = epochs(make(num_workers=0))
    assert (random.getstate(), torch.get_rng_state().tolist()) == (before[0], before[1].tolist())
    assert epochs(in_processes := make(num_workers=2)) == alone == epochs(make())
    assert in_processes.report().processes == 2
    draws = np.concatenate([batch for epoch in alone for batch in epoch])[:, 1:]
    assert len(np.unique(draws)) == draws.size
    assert epochs(make(num_workers=0, seed=4)) != alone


def test_monai_transforms_draw_alike_with_any_workers():
    from monai.transforms import Compose, RandFlip, RandGaussianNoise

    def make(workers):
        augment = Compose([RandFlip(0.5), RandGaussianNoise(1.0)])
        return Loader([torch.ones(1, 3, 3)] * 6, 2, transform=lambda x: augment(x).as_tensor(), num_workers=workers)

    alone = epochs(make(0))
    assert alone == epochs(make(1))
    assert len(np.unique(alone)) == np.size(alone)


def test_it_resumes_without_reading_what_came_before():
    whole = epochs(Loader(drawing_dataset(), 4, True, num_workers=0))
    first = Loader(drawing_dataset(), 4, True)
    batches = iter(first)
    next(batches), next(batches)
    read = []
    second = Loader(drawing_dataset(), 4, True, num_workers=0, transform=lambda row: read.append(row) or row)
    second.load_state_dict(first.state_dict())
    assert epochs(second) == [whole[0][2:], whole[1]]
    assert len(read) == 22 - 8 + 22
    with pytest.raises(ValueError, match="batch_size was 4 and is 5"):
        Loader(drawing_dataset(), 5, True).load_state_dict(first.state_dict())


def test_slow_reads_of_one_batch_are_in_flight_together():
    threads = set()

    def slow(index):
        time.sleep(0.02)
        return index, threading.get_ident()

    with Loader(range(64), 32, transform=slow) as loader:
        for indices, idents in loader:
            threads.update(idents.tolist())
            assert indices.diff().eq(1).all()
        report = loader.report()
    assert len(threads) > 8
    assert max(report.waited, key=report.waited.get) == "transforming"
    assert "64 samples in 2 batches" in str(report)


class Clocks:
    """What the loader would measure if each sample took 10 ms of a core, with two cores and no other program."""

    def __init__(self, monkeypatch, *, holds_the_gil):
        observe = Autotuner.observe

        def as_if(tuner, samples, seconds, waited, cpu_seconds, depth):
            threads, processes = tuner.workers
            at_once = min(2, processes or (1 if holds_the_gil else threads))
            self.batches += 1
            observe(tuner, samples, samples / 100 / at_once, samples / 100 / at_once, samples / 100, depth)

        self.batches = 0
        monkeypatch.setattr(Autotuner, "observe", as_if)
        monkeypatch.setattr(Autotuner, "begin", lambda tuner, *_: setattr(tuner, "workers", WorkerCounts(2)))
        monkeypatch.setattr(worker_pool, "usable_cores", lambda: 2)


@pytest.mark.parametrize("holds_the_gil", [True, False])
def test_work_that_holds_the_gil_moves_to_processes_by_itself(holds_the_gil, monkeypatch):
    clocks = Clocks(monkeypatch, holds_the_gil=holds_the_gil)
    with Loader(range(10**7), 8, transform=lambda index: os.getpid()) as loader:
        # No batch is measured while processes start, so how long that takes changes nothing.
        has_moved = next(moved for batch in loader if (moved := os.getpid() not in batch) or clocks.batches > 200)
        assert (has_moved, bool(loader.report().processes)) == (holds_the_gil, holds_the_gil)


def test_a_dataset_with_an_open_file_is_not_shared_among_threads(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(40)))

    class Seeking:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            file.seek(index)
            time.sleep(0.002)
            return file.read(1)[0]

    with (tmp_path / "bytes").open("rb", buffering=0) as file, Loader(Seeking(), 8) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(40))


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(200))


@pytest.mark.parametrize("stream", [Counting(), lambda: (n + 0 * random.random() for n in range(200))])
def test_a_stream_is_shuffled_within_its_buffer_and_resumes(stream):
    loader = Loader(stream, 8, True, shuffle_buffer=20)
    first, second = epochs(loader)
    order = np.concatenate(first)
    assert sorted(order) == list(range(200)) != order.tolist()
    assert first != second
    assert (order - np.arange(200)).max() < 20
    resumed = Loader(stream, 8, True, shuffle_buffer=20, num_workers=0)
    resumed.load_state_dict(loader.state_dict() | {"epoch": 1, "batch": 5})
    assert epochs(resumed, 1) == [second[5:]]


def test_a_pydataset_gives_its_own_batches_and_gets_its_hooks():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    class Ready(keras.utils.PyDataset):
        epoch = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.full((3, 2), index + 10 * self.epoch), np.zeros(3), np.ones(3)

        def on_epoch_end(self):
            self.epoch += 1

    loader = Loader(Ready())
    assert [[x[0, 0].item() for x, _, _ in loader] for _ in range(2)] == [[0, 1, 2, 3], [10, 11, 12, 13]]
    assert next(iter(Loader(Ready(), 2)))[0].shape == (6, 2)


def test_a_pydataset_that_shuffles_itself_resumes_in_the_same_process(keras):
    class Shuffling(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order = np.arange(12)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.order[3 * index : 3 * index + 3].copy()

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    def resumed(dataset, epoch):
        (loader := Loader(dataset)).load_state_dict(loader.state_dict() | {"epoch": epoch, "batch": 1})
        return epochs(loader)

    whole = epochs(Loader(Shuffling()), 3)
    epochs(Loader(used := Shuffling()))
    assert resumed(used, 1) == resumed(Shuffling(), 1) == [whole[1][1:], whole[2]]
    with pytest.raises(DataError, match="Make the dataset anew"):
        resumed(used, 1)
    again = epochs(Loader(used))
    assert again[0] != again[1]


def test_echoed_samples_are_read_once_and_transformed_anew():
    class Reads:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            reads.append(index)
            return index

    reads = []
    loader = Loader(Reads(), 5, True, echo=3, num_workers=0, transform=lambda n: n + random.random())
    values = torch.cat(list(loader))
    assert sorted(reads) == list(range(30))
    assert values.long().bincount().tolist() == [3] * 30
    assert len(values.unique()) == 90


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_is_named_or_skipped(workers):
    def make(**options):
        return Loader(range(10), 4, transform=lambda n: n + 0 // (n - 6), num_workers=workers, **options)

    with pytest.raises(ZeroDivisionError, match="while transforming sample 6"):
        epochs(make())
    assert epochs(skipping := make(on_error="skip"), 1) == [[[0, 1, 2, 3], [4, 5, 7], [8, 9]]]
    assert skipping.report().skipped == 1


def test_samples_that_cannot_be_stacked_are_named():
    ragged = [(torch.ones(2), 0), (torch.ones(3), 1)]
    with pytest.raises(DataError, match=r"0 and 1 cannot be stacked.*\[2\].*\[3\].*unstacked"):
        list(Loader(ragged, 2))
    sequences, labels = next(iter(Loader(ragged, 2, collate_fn=outsize.data.unstacked)))
    assert ([len(each) for each in sequences], labels.tolist()) == ([2, 3], [0, 1])


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: os.kill(os.getpid(), 9), "processes", "ended by SIGKILL"),
        (lambda: os.abort(), "processes", r"(?s)SIGABRT.*test_loader\.py"),
        (lambda: time.sleep(30), "processes", r"(?s)hung for 1 s.*test_loader\.py"),
        (lambda: time.sleep(3), "threads", r"(?s)hung for 1 s.*test_loader\.py"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_an_error(fault, kind, message):
    loader = Loader(
        range(20), 4, transform=lambda n: fault() if n == 9 else n, num_workers=1, worker_kind=kind, timeout=1
    )
    with pytest.raises(WorkerError, match=message):
        list(loader)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Loader("pets/"), "data.open"),
        (lambda: Loader(n for n in range(3)), "generator function itself"),
        (lambda: Loader(DataLoader([1])), "its `.dataset`"),
        (lambda: Loader([1], 0), "batch_size"),
        (lambda: Loader([1], on_error="ignore"), "'raise', 'skip'"),
        (lambda: Loader(Counting(), echo=2), "can be indexed"),
    ],
)
def test_mistakes_get_a_fix(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_processes_see_what_the_program_changes_in_its_dataset_and_its_modules(tmp_path, monkeypatch):
    (tmp_path / "own_data.py").write_text(
        "OFFSET = 0\n"
        "class Labels:\n"
        "    factor, __len__ = 1, lambda self: 200\n"
        "    def __getitem__(self, index): return self.labels[index] * self.factor + OFFSET\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import own_data

    dataset, own_data.OFFSET = own_data.Labels(), 1
    dataset.labels = [0] * 200
    with Loader(dataset, 50, num_workers=1) as loader:
        first = sum(loader).sum().item()
        dataset.labels[100:], own_data.Labels.factor = [1] * 100, 3
        assert (first, sum(loader).sum().item(), loader.report().processes) == (200, 500, 1)


def test_an_epoch_that_another_has_ended_says_so():
    loader = Loader(range(9))
    with pytest.raises(RuntimeError, match="one epoch at a time"):
        list(zip(loader, loader, strict=False))


def test_a_stream_that_seeds_itself_gets_its_own_numbers():
    def stream():
        np.random.seed(5)
        yield from (np.random.rand() for _ in range(6))

    loader = Loader(stream, 2)
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(stream())] * 2


def test_lengths_are_measured_around_samples_that_are_skipped():
    class Sentences:
        __len__, __getitem__ = lambda self: 5, lambda self, index: "a" * (12 // index)

    loader = Loader(Sentences(), 2, lengths=len, on_error="skip", collate_fn=lambda each: list(map(len, each)))
    assert list(loader) == [[4], [6, 12], [3]]
