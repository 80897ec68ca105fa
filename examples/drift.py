"""A served classifier whose camera gets tilted. It learns from posted labels, and refuses a burst of wrong ones."""

import json
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import fashion
import torch
import torch.nn.functional as F
from copies import make_model
from torch import Tensor

import outsize

ROOT = Path("runs/drift")
images, labels = fashion.tensors("train")
job = outsize.Job(
    make_model,
    (images[:50_000], labels[:50_000]),
    batch_size=64,
    validation=0.1,
    loss=F.cross_entropy,
    optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-3),
)


def tilted(batch: Tensor) -> Tensor:
    turn = torch.tensor([[0.866, -0.5, 0], [0.5, 0.866, 0]]).expand(len(batch), 2, 3)  # By 30 degrees.
    return F.grid_sample(batch, F.affine_grid(turn, list(batch.shape), align_corners=False), align_corners=False)


def call(url: str, **tensors: Tensor) -> Any:
    """With the tensors as binary data after the JSON. Any client of the protocol would do."""
    inputs = [
        {
            "name": name,
            "shape": list(each.shape),
            "datatype": "FP32" if each.is_floating_point() else "INT64",
            "parameters": {"binary_data_size": each.nbytes},
        }
        for name, each in tensors.items()
    ]
    head = json.dumps({"inputs": inputs}).encode()
    body = b"".join([head, *(each.numpy().tobytes() for each in tensors.values())]) if tensors else None
    with urllib.request.urlopen(
        urllib.request.Request(url, body, {"Inference-Header-Content-Length": str(len(head))})
    ) as reply:
        return json.load(reply)


def main() -> None:
    outsize.fit(job, epochs=2, run_dir=ROOT / "run")
    shutil.rmtree(ROOT / "state", ignore_errors=True)
    (unseen, truth), new, right = fashion.tensors("t10k"), images[50_000:].split(1000), labels[50_000:].split(1000)
    lessons = [
        *((f"tilted, part {at + 1}", tilted(new[at]), right[at]) for at in range(4)),
        ("tilted, wrong labels", tilted(new[4]), (right[4] + 1) % 10),
        ("upright, wrong labels", new[5], (right[5] + 1) % 10),
        ("tilted, random labels", tilted(new[6]), torch.randint(10, (1000,))),
        ("tilted, part 5", tilted(new[7]), right[7]),
    ]
    command = [sys.executable, "-m", "outsize", "serve", ROOT / "run", "--trust-code", "--learn", ROOT / "state"]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        model = f"{server.stdout.readline().strip()}/v2/models/model"

        def show(what: str, verdict: str) -> None:
            replies = [call(f"{model}/infer", input=batch) for batch in (unseen, tilted(unseen))]
            upright, aslant = (
                fashion.accuracy(torch.tensor(r["outputs"][0]["data"]).view(-1, 10), truth) for r in replies
            )
            version = replies[0]["model_version"]
            print(f"{what:<22} {verdict:<10} version {version}  upright {upright:.1%}  tilted {aslant:.1%}", flush=True)

        try:
            show("at the start", "")
            for number, (what, inputs, targets) in enumerate(lessons, 1):
                call(f"{model}/examples", input=inputs, target=targets)
                while len(rounds := call(f"{model}/learning")["rounds"]) < number:
                    time.sleep(0.5)
                show(what, rounds[-1]["verdict"])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
