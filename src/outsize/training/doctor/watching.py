"""Seeing each torch function that a job calls, with its arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from outsize.training.doctor.experiment import Experiment

Look = Callable[[str, list[Any], dict[str, Any]], None]


@contextmanager
def watching(
    experiment: Experiment, before: Look, after_layer: Callable[..., None] = lambda *_: None
) -> Iterator[None]:
    """`before` gets the function's name, and meanwhile `experiment.layers` tells which layers are running."""

    class Watching(TorchFunctionMode):
        """Shows each function call to the watcher."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch.no_grad():
                before(getattr(func, "__name__", "").strip("_"), list(args), kwargs or {})
            return func(*args, **kwargs or {})

    with experiment.layers.watched(after_layer), Watching():
        yield
