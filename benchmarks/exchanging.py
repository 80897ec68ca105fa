"""Writers and readers of one exchange, killed at random, on a folder and on S3. It counts torn and lost versions.

Every number in a version is its stamp, so a reader can tell a mixture. Each writer logs what `publish` has confirmed.
"""

import argparse
import json
import multiprocessing
import random
import shutil
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import local_s3
import torch
from torch import nn

from outsize import Exchange


def _learner(stamp: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=stamp, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach().fill_(stamp).clone()
    return model, optimizer


def _is_whole(version: Any, model: nn.Module, optimizer: torch.optim.Optimizer) -> bool:
    tensors = [*model.parameters(), *(state["momentum_buffer"] for state in optimizer.state.values())]
    stamps = {float(value) for tensor in tensors for value in tensor.detach().aminmax()}
    return stamps | {optimizer.param_groups[0]["lr"], version.score} == {version.settings["stamp"]}


def _work(role: str, number: int, url: str, options: dict[str, Any], log: Path) -> None:
    def note(event: str, **facts: Any) -> None:
        with log.open("a") as file:
            file.write(json.dumps({"event": event, **facts}) + "\n")

    torch.set_num_threads(1)
    warnings.simplefilter("error")  # A version that is passed over as damaged counts as a failure.
    exchange, chance, version = Exchange(url, **options), random.SystemRandom(), None
    while True:
        try:
            if role == "writer":
                stamp = chance.randrange(1, 2**24)
                version = exchange.publish(*_learner(stamp), score=stamp, settings={"stamp": stamp}, name=str(number))
                note("published", name=version.name, number=version.number, token=version.token, score=stamp)
            else:
                learner, before, way = _learner(0), version, chance.choice(["latest", "best", "wait"])
                version = getattr(exchange, way)(*learner, **{"after": before} if way == "wait" else {})
                if version or before:
                    note("lost" if not version else "read" if _is_whole(version, *learner) else "torn")
        except Exception as error:
            note("failed", error=repr(error))


def _events(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]


def run(
    url: str, options: dict[str, Any], log: Path, *, each: int, exchanges: int, kills_a_second: float
) -> Counter[str]:
    """Until that many versions have been published, and as many read."""
    context, chance, counts = multiprocessing.get_context("forkserver"), random.Random(0), Counter[str]()
    context.set_forkserver_preload(["outsize.weights.exchange.exchange", "torch._dynamo", "s3fs"])
    log.touch()

    def start(role: str, number: int) -> Any:
        (process := context.Process(target=_work, args=(role, number, url, options, log), daemon=True)).start()
        return process

    processes = {(role, number): start(role, number) for role in ("writer", "reader") for number in range(each)}
    kills = 0
    while min(counts["published"], counts["read"]) < exchanges and not counts["failed"]:
        time.sleep(chance.expovariate(kills_a_second))
        processes[victim := chance.choice(list(processes))].kill()
        processes[victim].join()
        processes[victim], kills = start(*victim), kills + 1
        counts = Counter(event["event"] for event in _events(log))
    for process in processes.values():
        process.kill()
        process.join()
    events = _events(log)
    for event in (event for event in events if event["event"] == "failed"):
        print(event["error"])
    return Counter(event["event"] for event in events) + _audit(Exchange(url, **options), events) + Counter(kills=kills)


def _audit(exchange: Exchange, events: list[dict[str, Any]]) -> Counter[str]:
    """A confirmed version may be gone only if its writer has `keep` newer ones, and one that is at least as good."""
    counts, versions = Counter[str](), exchange.versions()
    for version in versions:
        exchange.load(version, *(learner := _learner(0)))
        counts["torn"] += not _is_whole(version, *learner)
    for event in (event for event in events if event["event"] == "published"):
        own = [each for each in versions if each.name == event["name"]]
        is_outdated = exchange.keep and sum(each.number > event["number"] for each in own) >= exchange.keep
        is_pruned = is_outdated and any(each.score >= event["score"] for each in own)
        counts["lost"] += not is_pruned and event["token"] not in [each.token for each in own]
    exchange.publish(_learner(1)[0], name="last")
    place = exchange.catalog.place
    counts["left behind"] = len(place.names("files")) + len(place.names("holds")) - len(place.names("versions"))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exchanges", type=int, default=1000)
    arguments = parser.parse_args()
    if not shutil.which("minio"):
        parser.error("it needs MinIO: micromamba install -c conda-forge minio-server")
    columns = ["published", "read", "kills", "torn", "lost", "failed", "left behind"]
    print(f"| store | keep | {' | '.join(columns)} | seconds |")
    with tempfile.TemporaryDirectory() as folder, local_s3.bucket(Path(folder)) as (bucket, credentials):
        cases = [("folder", folder, {}, None, 5), ("folder", folder, {}, 1, 5), ("S3", bucket, credentials, 1, 0.5)]
        for store, root, storage_options, keep, rate in cases:
            options, started = {"keep": keep, "storage_options": storage_options}, time.monotonic()
            log = Path(folder, f"{store}-{keep}.jsonl")
            counts = run(
                f"{root}/keep-{keep}", options, log, each=8, exchanges=arguments.exchanges, kills_a_second=rate
            )
            cells = [
                store,
                keep or "all",
                *(f"{counts[name]:,}" for name in columns),
                round(time.monotonic() - started),
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
