"""What each of two processes runs. On the stand-in, gloo takes NCCL's place."""

import json
import os
import sys
import types
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "parallel"))
import models

import outsize
from outsize.parallel import resources
from outsize.parallel.comm.communicator import Communicator
from outsize.runtime import private


def use_the_stand_in():
    import stand_in

    def use_gpu(group, gpu):
        gloo, on_host = group._backends["cpu"], stand_in.as_cpu
        group._backends[gpu.type] = types.SimpleNamespace(
            allreduce=lambda tensors: gloo.allreduce([on_host(tensors[0])]),
            broadcast=lambda tensor, source: gloo.broadcast(on_host(tensor), source),
            send=lambda tensors, *to: gloo.send([on_host(tensors[0])], *to),
            recv=lambda tensors, *source: gloo.recv([on_host(tensors[0])], *source),
            abort=lambda: None,
            shutdown=lambda: None,
        )

    def start_all_reduce(group, tensor):
        with private.bare_kernels():
            return group._backends[tensor.device.type].allreduce([tensor])

    gpu, Communicator.start_all_reduce = stand_in.install(), start_all_reduce
    Communicator.use_gpu, resources.own_gpu = use_gpu, lambda first, seat: gpu
    return gpu


device = use_the_stand_in() if "--stand-in" in sys.argv else "cuda"
size = os.environ.pop("WORLD_SIZE")
jobs = {"cnn": lambda: models.cnn(validation=0.2), "unet": models.unet}
alone = {name: outsize.fit(make(), steps=3) for name, make in jobs.items()}
os.environ["WORLD_SIZE"] = size

errors = {}
cases = [("cnn", {}), ("cnn", {"shard": "optimizer"}), ("cnn", {"stages": 2}), ("unet", {"stages": 2})]
if device == "cuda":  # FSDP and DTensor do not take the stand-in.
    cases += [("cnn", {"shard": "weights"}), ("unet", {"spatial": 2})]
for name, options in cases:
    run = outsize.fit(jobs[name](), steps=3, device=device, timeout=60, **options)
    assert all(each.device != "cpu" for each in run.ranks)
    pairs = zip(run.model.state_dict().values(), alone[name].model.state_dict().values(), strict=True)
    errors[f"{name} {options}"] = max(float((own.cpu() - other).abs().max()) for own, other in pairs)
if os.environ["RANK"] == "0":
    print(json.dumps(errors))
