"""`load`, and the predictor that it gives."""

import os
from typing import Any

import torch
from torch import nn

from outsize.memory.budget import Budget, resolve
from outsize.serving.loaded_model import LoadedModel
from outsize.serving.loading import open_model
from outsize.serving.predicting.predict import predict
from outsize.training.job import Job


class Predictor(LoadedModel):
    """A model that stays in memory, with its preprocessing. `load` makes one, and calling it is `predict`.

    Attributes:
        model: The module or the function, without the preprocessing.
        classes: Their names, if the data had any.
        version: The step of the weights, if they tell.
        device: Where the batches go. `None` leaves them where they are.
    """

    def __call__(
        self, inputs: Any, *, out: str | os.PathLike[str] | None = None, labels: bool = False, **options: Any
    ) -> Any:
        """Predict. The arguments and the result are those of `predict`."""
        return predict(self, inputs, out=out, labels=labels, **options)


def load(
    path: str | os.PathLike[str],
    *,
    job: Job | None = None,
    model: nn.Module | None = None,
    trust_code: bool = False,
    device: str | torch.device | None = None,
    memory: int | str | Budget = "auto",
) -> Predictor:
    """A predictor that stays in memory, with a run's best weights, its preprocessing and its class names.

    ```python
    predictor = outsize.load("runs/pets", trust_code=True)
    labels = predictor("new-photos/", labels=True)
    ```

    Args:
        path: A run folder, a file of weights, or a `.keras`, `.onnx` or `.pt2` file.
        job: Gives the model and the preprocessing.
        model: In place of `job`: a module, which gets the weights.
        trust_code: Run the Python file that the run names to get its job, or read a `.pt2` file, which has pickles.
        device: Where to run, whichever device the weights come from.
        memory: The limit while it is loaded.

    Raises:
        WeightsError: Something is missing or damaged, does not fit, or would need code that is not trusted.
    """
    scope, named = resolve(memory, device)
    with scope:
        return open_model(Predictor, path, scope, named, job=job, model=model, trust_code=trust_code)
