"""`outsize.plan` for a workload, in a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from measuring import Setup, start_measuring

import outsize


def plan_in_fresh_process(setup: Setup) -> tuple[outsize.Plan, int]:
    """The plan, and what the process held before it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_plan, setup).result()


def _plan(setup: Setup) -> tuple[outsize.Plan, int]:
    torch.manual_seed(0)
    workload = setup.workload()
    job = outsize.Job(
        workload.model,
        [workload.inputs],
        step=lambda model, inputs: workload.loss(model, *inputs),
        optimizer=workload.optimizer,
        collate_fn=lambda samples: samples[0],
    )
    base = start_measuring(setup.device)
    return outsize.plan(job, memory=base + setup.room_bytes, device=setup.device), base
