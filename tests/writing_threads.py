"""Threads that count in tensors while the engine moves those about. A lost write leaves a count too low."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from forcing import evict_all

import outsize

SIZE = 2**19


def by_method(tensor):
    tensor.add_(1)


def by_operator(tensor):
    tensor[: SIZE // 2] += 1
    tensor[SIZE // 2 :] += 1


def by_foreach(tensor):
    torch._foreach_add_([tensor.data], 1)


def by_numpy(tensor):
    array = tensor.numpy()
    array += 1


def check_no_write_is_lost(seed, device, ways):
    """Each way of writing has a thread that is older than the budget, and one that starts inside it."""
    choices, stop = random.Random(seed), threading.Event()

    def count(write, tensor, pause):
        writes = 0
        while not stop.is_set():
            write(tensor)
            writes += 1
            time.sleep(pause)
        return writes

    with ThreadPoolExecutor(len(ways)) as older, ThreadPoolExecutor(len(ways)) as younger:
        started = threading.Barrier(len(ways))
        list(older.map(lambda _: started.wait(), ways))
        made_before = [torch.zeros(SIZE, device=device) for _ in range(2 * len(ways))]
        with outsize.budget("+1GiB", exact=True, device=device) as budget:
            totals = [choices.choice([each, torch.zeros_like(each)]) for each in made_before]
            writers = [(pool, way) for pool in (older, younger) for way in ways]
            counts = [
                pool.submit(count, way, total, choices.choice([0, 1e-4, 2e-3]))
                for (pool, way), total in zip(writers, totals, strict=True)
            ]
            try:
                for _ in range(12):
                    for total in choices.sample(totals, len(totals)):
                        total.roll(1)
                    evict_all()
            finally:
                stop.set()
            writes = [each.result() for each in counts]
            found = [[int(each) for each in total.aminmax()] for total in totals]
    assert found == [[each, each] for each in writes]
    assert min(writes) > 1
    assert budget.report().spilled_bytes > 12 * len(ways) * totals[0].nbytes
