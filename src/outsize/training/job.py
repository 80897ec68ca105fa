"""`Job`: what to train, as plain data."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from outsize.data.errors import check_choice, check_count
from outsize.data.loading.loader import Loader
from outsize.data.loading.settings import Settings
from outsize.data.sources import Source, is_columns
from outsize.runtime.frameworks import framework_of
from outsize.runtime.optimizers import OptimizerAdapter
from outsize.runtime.reachable import is_users_file
from outsize.training.library_losses import is_pretrained
from outsize.training.loaders import training_settings, with_augment, with_validation
from outsize.training.losses import kind_of
from outsize.training.metrics import Metrics, named_metrics
from outsize.training.optimizing import Optimizing, Parameters

Loss = Tensor | tuple[Tensor, Any] | Mapping[str, Any]
_AN_OPTIMIZER = "Write: optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)"
FOR_THE_LOADER = ("batch_size", "collate_fn", "shuffle", "seed", "transform", "batch_transform")


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """What to train.

    ```python
    job = outsize.Job(make_model, samples, loss=F.cross_entropy, optimizer=lambda p: torch.optim.AdamW(p, 1e-3))
    ```

    Attributes:
        model: A module, or a function that builds one. The function is called under the seed and the budget.
            A compiled Keras model brings its own loss, optimizer and metrics, and one of Hugging Face its loss.
        data: A `Loader`, a `DataLoader`, or any source. For `loss`, a sample is `(input, target)`,
            `(input, target, weight)`, or a dict with those keys. `None` if `spark.fit` brings the data.
        optimizer: Takes the parameters. Returns an optimizer, or it and a scheduler to step after each step, or the
            dict of Lightning's `configure_optimizers`, whose scheduler steps after each epoch.
        loss: `loss(output, target)`, with `weight` third where there is one. Returns a mean, `(mean, count)`, or a
            dict of losses: its `"loss"` is the total, or else all are summed.
        step: In place of `loss`: `step(model, batch)`, which runs the model itself and returns the same. For
            `metrics`, it returns a dict that also has `"output"` and `"target"`.
        batch_size: The samples in one step.
        collate_fn: Makes a batch of a list of samples. By default they are stacked, as in a `DataLoader`.
        transform: Prepares a sample, in the loader's workers. It goes with the model into validation, `predict`,
            `serve` and `export`, where whatever is random in it is left out.
        batch_transform: Likewise for a batch, on the device. A module is in `eval()` mode outside of training.
        augment: Changes a prepared sample at random, in training alone. An `Augment` takes each batch, on the device.
        validation: Data to take the loss on after each epoch, or the share of `data` to hold out for that.
        metrics: For the validation, as a list or by name: functions of the output and the target that return a mean or
            `(mean, count)`, and objects of TorchMetrics, Keras or MONAI.
        clip_norm: Scale the gradients down to this total norm.
        precision: Run the model and the loss under autocast. For `"float16"`, the loss is scaled.
        shuffle: Take the samples in another order in each epoch.
        seed: Fixes the order, and the random numbers of torch, NumPy and `random`.
        gradient_accumulation_steps: Take this many batches for one step. Each counts by its stated `count`, or else by
            the labels of its cross-entropy, or else by its samples.
    """

    model: nn.Module | Callable[[], nn.Module]
    data: Source | Loader | None
    _: KW_ONLY
    optimizer: Callable[[Any], Optimizer | tuple[Optimizer, LRScheduler] | Mapping[str, Any]] | None = None
    loss: Callable[..., Loss] | None = None
    step: Callable[[nn.Module, Any], Loss] | None = None
    batch_size: int = 1
    collate_fn: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None
    augment: Callable[[Any], Any] | None = None
    validation: Source | Loader | float | None = None
    metrics: Metrics | None = None
    clip_norm: float | None = None
    precision: Literal["bfloat16", "float16"] | None = None
    shuffle: bool = True
    seed: int = 0
    gradient_accumulation_steps: int = 1

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError(f"`model` is a torch module or a function that builds one, not {kind_of(self.model)}.")
        may_be_compiled = not framework_of(self.model).is_plain_torch or not isinstance(self.model, nn.Module)
        may_have_a_loss = may_be_compiled or is_pretrained(self.model)
        if (self.loss is None) == (self.step is None) and (self.loss is not None or not may_have_a_loss):
            raise TypeError("Give a job either `loss(output, target)` or `step(model, batch)`, and not both.")
        is_an_object = framework_of(self.optimizer).kind_of(self.optimizer) == "optimizer"
        needs_no_function = is_an_object or (self.optimizer is None and may_be_compiled)
        if not callable(self.optimizer) and not needs_no_function:
            raise TypeError(
                f"`optimizer` is a function of the parameters, not {kind_of(self.optimizer)}. {_AN_OPTIMIZER}"
            )
        if named_metrics(self.metrics) and self.validation is None:
            raise ValueError("`metrics` are taken on the `validation`. Give that data, or a share such as 0.1.")
        if self.clip_norm is not None and not (isinstance(self.clip_norm, int | float) and self.clip_norm > 0):
            raise ValueError(f"`clip_norm` is a number above 0, not {self.clip_norm!r:.60}.")
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"`augment` has to be a function of a sample, not {kind_of(self.augment)}.")
        check_choice("precision", self.precision, [None, "bfloat16", "float16"])
        check_count("batch_size", self.batch_size, least=1)
        check_count("gradient_accumulation_steps", self.gradient_accumulation_steps, least=1)
        check_count("seed", self.seed, least=0)
        if self.data is not None:
            _ = self.loading  # A mistake in the data is raised where the job is made.
        _ = self.file  # It is read from the stack, so it cannot wait.

    @cached_property
    def file(self) -> str | None:
        """The script or the module whose top level was running when the job was made."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
        name = next((frame.f_globals.get("__file__") for frame in frames), None)
        return str(Path(name).resolve()) if name and is_users_file(name) else None

    @cached_property
    def loading(self) -> tuple[Settings, Settings | None]:
        """The settings of the loaders for training and for validation."""
        if self.data is None:
            raise TypeError("The job has no `data`. Give it some, or give it and a DataFrame to `outsize.spark.fit`.")
        options = {name: getattr(self, name) for name in FOR_THE_LOADER} | {"shuffle": bool(self.shuffle)}
        defaults = {name: getattr(Job, name) for name in FOR_THE_LOADER}
        training, validation = with_validation(
            training_settings(self._as_source(self.data), options, defaults), self._as_source(self.validation)
        )
        return with_augment(training, self.augment), validation

    def _as_source(self, data: Any) -> Any:
        """A `step` or a `collate_fn` may take a bare array for a sample, so a tuple of like arrays is samples."""
        are_lists = type(data) is tuple and len(data) in (2, 3) and all(type(each) is list for each in data)
        if are_lists and not framework_of(self.model).is_plain_torch and is_columns(own := (tuple(data[0]), *data[1:])):
            return own  # Keras's form for several inputs and several targets.
        may_be_samples = (self.step or self.collate_fn) and type(data) is tuple and is_columns(data)
        may_be_samples = may_be_samples and all(hasattr(each, "ndim") for each in data)
        if not may_be_samples or len({(each.ndim, each.dtype) for each in data}) > 1:
            return data
        if len(data) in (2, 3) and len(set(map(len, data))) == 1:
            raise ValueError(
                f"The data is a tuple of {len(data)} arrays of one type and length, which may be columns or samples. "
                'Give columns as a dict, such as {"input": x, "target": y}, or a TensorDataset, and samples as a list.'
            )
        return list(data)

    def build_model(self) -> nn.Module:
        """The job's own module, or a new one from its function. This sets no seed and no budget."""
        model = self.model if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"The `model` function returned {kind_of(model)}. It has to return a torch module.")
        return model

    def build_optimizer(self, model: nn.Module, *, apart: bool = False) -> tuple[Any, LRScheduler | None]:
        """The optimizer for a model, and its scheduler or `None`.

        Args:
            model: Its parameters that require gradients are trained.
            apart: Make a fresh optimizer like a compiled Keras model's own, and leave that one untouched.
        """
        adapter, scheduler = self.adapted_optimizer(model, apart=apart)
        return adapter.optimizer, scheduler

    def adapted_optimizer(self, model: nn.Module, *, apart: bool) -> tuple[OptimizerAdapter, LRScheduler | None]:
        framework = framework_of(model)
        if self.optimizer is None:
            if (own := getattr(framework.compiled(model), "optimizer", None)) is None:
                raise TypeError(f"Give the job an `optimizer`, or compile its Keras model with one. {_AN_OPTIMIZER}")
            return framework.adapter_for(own, model, fresh=apart), None
        made: Any = self.optimizer
        if callable(made):
            made = made(Parameters([each for each in framework.trainable(model) if each[1].requires_grad]))
        if framework.kind_of(made) == "optimizer":
            return framework.adapter_for(made, model, fresh=True), None
        optimizer, scheduler, is_by_epoch = Optimizing.of(made)
        (adapter := OptimizerAdapter(optimizer)).is_scheduled_by_epoch = is_by_epoch
        return adapter, scheduler
