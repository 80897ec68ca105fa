"""Trains in a third of the memory, and with `all` also reads files and starts processes. It prints JSON."""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import outsize

MIB = 2**20


def gradient():
    torch.manual_seed(0)
    layers = nn.Sequential(*(m for _ in range(40) for m in (nn.Linear(128, 128), nn.Tanh())))
    layers(torch.randn(16384, 128)).square().sum().backward()
    return layers[0].weight.grad


def watch(readings):
    while True:
        readings.append(psutil.Process().memory_info().rss)
        time.sleep(0.002)


def with_files_and_processes():
    np.save("rows.npy", rows := np.random.default_rng(0).random((64, 4), "float32"))
    Path("scans").mkdir()
    np.save("scans/scan.npy", np.ones((64, 256, 256), "float32"))
    Path("rows.csv").write_text("a,b\n" + "".join(f"{n},{2 * n}\n" for n in range(64)))
    assert outsize.data.open("rows.csv", input="a", target="b")[21]["target"] == 42
    assert next(iter(outsize.Loader(outsize.data.open("scans"), 1, num_workers=0)))["input"].sum() > 0
    with outsize.Loader(outsize.data.open("rows.npy"), 64, transform=lambda sample: sample, num_workers=1) as loader:
        assert np.array_equal(next(iter(loader))["input"], rows)
    job = outsize.Job(
        lambda: nn.Linear(4, 4), (rows, rows), loss=nn.MSELoss(), optimizer=torch.optim.Adam, batch_size=8
    )
    return [outsize.fit(job, steps=2, run_dir=f"run-{count}", processes=count).losses[-1] for count in (1, 2)]


if __name__ == "__main__":
    torch.ones(8, 8, requires_grad=True).mm(torch.ones(8, 8)).sum().backward()
    with outsize.budget("+130MiB", exact=True) as budget:
        threading.Thread(target=watch, args=[readings := []], daemon=True).start()
        ours = gradient()
    found = {"over": max(readings) - budget.limit_bytes, "same": ours.equal(gradient())}
    found["saved"] = max(readings) - budget.limit_bytes > 100 * MIB
    print(json.dumps(found | {"losses": list(map(float, with_files_and_processes())) if "all" in sys.argv else []}))
