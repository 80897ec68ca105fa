"""`fit`: train a job inside a memory limit."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget, budget, checked_device
from outsize.training.job import Job
from outsize.training.loop import train
from outsize.training.placing import place_on_gpu
from outsize.training.progress import show_progress
from outsize.training.run import Run
from outsize.training.seeding import seeded
from outsize.training.stopping import Stopping
from outsize.weights import safetensors_file
from outsize.weights.run_folder import claim_weights_path


def fit(
    job: Job,
    *,
    memory: int | str | Budget = "auto",
    steps: int | None = None,
    epochs: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
) -> Run:
    """Train a job inside a memory limit, with its progress on stderr.

    ```python
    run = outsize.fit(job, memory="8GiB", epochs=10, run_dir="runs/unet")
    ```

    Ctrl-C ends the run after the step that is under way, and the model is still saved.

    Args:
        job: What to train.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself.
        steps: Stop after this many steps.
        epochs: Stop after this many passes over the data. With both, the first to be met ends the run.
        run_dir: Save the trained model there, as `model.safetensors`. One that is there is never overwritten.
        device: Where to train, such as `"cuda"`. The model and each batch are moved there. By default,
            wherever the model is.
    """
    if not isinstance(job, Job):
        raise TypeError(f"`fit` takes an outsize.Job, not an object of type {type(job).__name__}.")
    training = job.loading[0]
    stopping = Stopping(steps, epochs, None if training.samples.stream else len(loader_with(training)))
    named = None if device is None else checked_device(device)
    scope = memory if isinstance(memory, Budget) else budget(memory, device=named)
    weights_path = None if run_dir is None else claim_weights_path(Path(run_dir).expanduser())

    with scope, seeded(job.seed):
        model = job.build_model()
        gpu = place_on_gpu(model, named, scope.device)
        if weights_path:
            safetensors_file.check_storable(model.state_dict())  # Now, and not after hours of training.
        with stopping.on_interrupt():
            with ExitStack() as stack:
                loaders = [stack.enter_context(loader_with(s, device=gpu or s.device)) for s in job.loading if s]
                show = stack.enter_context(show_progress(stopping.last_step, scope.report))
                held_out = loaders[1] if len(loaders) > 1 else None
                history, stop_reason = train(job, model, loaders[0], held_out, stopping, show)
                loading = loaders[0].report()
            if weights_path:
                safetensors_file.save(model.state_dict(), weights_path)
    return Run(
        model=model,
        losses=np.array(history.losses),
        step=len(history.losses),
        stop_reason=stop_reason,
        report=scope.report(),
        weights_path=weights_path,
        validation_losses=history.validation_losses,
        loading=loading,
    )
