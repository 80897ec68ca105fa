"""A transformer on two ranks, with torch alone: DDP under `torchrun`, and otherwise FSDP2 under `mp.spawn`."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH, TOKENS = (int(each) for each in sys.argv[1:] or (18, 768, 512))


def train(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(1000, WIDTH), *layers, nn.Linear(WIDTH, 1000))
    if store:
        mesh = dist.init_device_mesh("cpu", (2,))
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(1000, (2, 1, TOKENS))[rank]
    for _ in range(3):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())).backward()
        optimizer.step()
        if not rank:
            print("loss", loss.item(), flush=True)
    del model, optimizer  # Or DDP may abort as the process ends.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), None)
    else:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(train, (f"file://{folder}/store",), nprocs=2)
