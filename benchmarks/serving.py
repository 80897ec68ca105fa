"""`outsize serve` against a plain FastAPI handler with 32 clients, and replies across swaps of the weights.

Both get the same JSON, on the same uvicorn. Each server has one core and one thread of torch, and the clients another.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import outsize
from outsize.cli.job_file import load_job

CLIENTS, ROUTE = 32, "/v2/models/model/infer"
JOB = """
import torch, outsize
from torch import nn
def block(a, b):
    return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
job = outsize.Job(lambda: {model}, (torch.rand(2, *{shape}), torch.zeros(2)), loss=print, optimizer=torch.optim.SGD)
"""
MODELS = {
    "MLP, 32 to 64 to 2": ("nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))", (32,)),
    "MLP, 64 to 1,024 to 1,024 to 10": (
        "nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))",
        (64,),
    ),
    "CNN of 16 and 32 channels, 28 x 28": (
        "nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(1568, 10))",
        (1, 28, 28),
    ),
}
PLAIN = """
import socket, fastapi, pydantic, torch, uvicorn
from job import job

class Tensor(pydantic.BaseModel):
    shape: list[int]
    data: list[float]

class Request(pydantic.BaseModel):
    inputs: list[Tensor]

app, model = fastapi.FastAPI(), job.model().eval()

@app.post("/v2/models/model/infer")
def infer(request: Request):
    with torch.inference_mode():
        output = model(torch.tensor(request.inputs[0].data).view(request.inputs[0].shape))
    return {"outputs": [{"shape": list(output.shape), "data": output.flatten().tolist()}]}

listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


@contextmanager
def _server(folder: Path, core: int, *arguments: str) -> Iterator[int]:
    options: dict[str, Any] = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(["taskset", "-c", str(core), sys.executable, *arguments], **options) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.kill()


async def _ask(port: int, sample: torch.Tensor, goes_on: Callable[[int], bool]) -> list[tuple[bytes, bytes]]:
    """The head and the body of each reply. The clients are bare, so that they are not what is measured."""
    tensor = {"name": "input", "datatype": "FP32", "shape": list(sample.shape), "data": sample.flatten().tolist()}
    body, replies = json.dumps({"inputs": [tensor]}), []
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while goes_on(len(replies)):
            writer.write(f"{head}\r\n\r\n{body}".encode())
            start = await reader.readuntil(b"\r\n\r\n")
            replies.append((start, await reader.readexactly(int(re.search(rb"content-length: (\d+)", start)[1]))))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return replies


def _rate(port: int, sample: torch.Tensor, seconds: float = 3) -> float:
    started = time.perf_counter()
    replies = asyncio.run(_ask(port, sample, lambda _: time.perf_counter() < started + seconds))
    assert all(head.startswith(b"HTTP/1.1 200") for head, _ in replies), replies[0]
    return len(replies) / (time.perf_counter() - started)


async def _across_swaps(port: int, folder: Path, sample: torch.Tensor) -> str:
    exchange, job, truths = outsize.Exchange(folder / "new"), load_job(folder / "job.py"), {}

    def publish() -> None:
        for _ in range(21):
            model = job.model().eval()
            truths[str(exchange.publish(model).number)] = model(sample).detach()[0]
            time.sleep(0.6)

    publishing = asyncio.ensure_future(asyncio.to_thread(publish))
    await asyncio.sleep(0.5)
    replies = await _ask(port, sample, lambda count: count < 10_000 or not publishing.done())
    sound = [json.loads(body) for head, body in replies if head.startswith(b"HTTP/1.1 200")]
    mixed = sum(
        not torch.tensor(each["outputs"][0]["data"]).allclose(truths[each["model_version"]], atol=1e-5)
        for each in sound
    )
    swaps = len({each["model_version"] for each in sound}) - 1
    failed = len(replies) - len(sound)
    return f"{len(replies):,} requests across {swaps} swaps: {failed} failed, {mixed} of another version"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, (own_core, core, *_) = parser.parse_args().repeats, sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own_core])
    print("| model | FastAPI, requests a second | --max-batch 1 | outsize serve | over FastAPI |")
    for name, (model, shape) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder_name:
            (folder := Path(folder_name)).joinpath("job.py").write_text(JOB.format(model=model, shape=shape))
            (folder / "plain.py").write_text(PLAIN)
            torch.save(load_job(folder / "job.py").model().state_dict(), folder / "weights.pt")
            ours, sample = (
                "-m outsize serve weights.pt --job job.py --port 0 --follow new".split(),
                torch.rand(1, *shape),
            )
            with (
                _server(folder, core, "plain.py") as plain,
                _server(folder, core, *ours, "--max-batch=1") as one_by_one,
                _server(folder, core, *ours) as batching,
            ):
                rates = [[_rate(port, sample) for port in (plain, one_by_one, batching)] for _ in range(repeats + 1)]
                theirs, single, own = map(statistics.median, zip(*rates[1:], strict=True))
                print(f"| {name} | {theirs:,.0f} | {single:,.0f} | {own:,.0f} | {own / theirs:.1f} |", flush=True)
                if name == list(MODELS)[-1]:
                    print(asyncio.run(_across_swaps(batching, folder, sample)))


if __name__ == "__main__":
    main()
