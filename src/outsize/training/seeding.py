"""Running under a seed, and leaving the caller's random numbers as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from outsize.runtime import frameworks


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A GPU that has not started has no state to keep, and is seeded when it does.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus), frameworks.in_all(lambda each: each.new_global_seeds()):
            random.seed(int(seed))
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(int(seed) % 2**64)
            torch.cuda.manual_seed_all(int(seed) % 2**64)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
