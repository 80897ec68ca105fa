"""`Job`: what to train, as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from outsize.data.errors import check_count
from outsize.data.loading.loader import Loader
from outsize.data.loading.settings import Settings
from outsize.data.sources import Source
from outsize.memory import private
from outsize.nn.extents import loss_without_padding
from outsize.training.feeding import training_settings, with_validation

Loss = Tensor | tuple[Tensor, Any]
_FOR_THE_LOADER = ("batch_size", "collate_fn", "shuffle", "seed", "transform", "batch_transform")


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """What to train.

    ```python
    job = outsize.Job(make_model, samples, loss=F.cross_entropy, optimizer=lambda p: torch.optim.AdamW(p, 1e-3))
    ```

    Attributes:
        model: A module, or a function that builds one. The function is called under the seed and the budget.
        data: A `Loader`, or any source that one takes. For `loss`, a sample is `(input, target)`,
            `(input, target, weight)`, or a dict with those keys.
        optimizer: Takes the parameters. Returns an optimizer, or it and a scheduler to step after each step.
        loss: `loss(output, target)`, with `weight` third where there is one. Returns a mean, or `(mean, count)`.
        step: In place of `loss`: `step(model, batch)`, which runs the model itself and returns the same.
        batch_size: The samples in one step.
        collate_fn: Makes a batch of a list of samples. By default they are stacked, as in a `DataLoader`.
        transform: Makes a sample of a sample, in the loader's workers. It also runs on those for validation.
        batch_transform: Makes a batch of a batch, on the device. A module is in `eval()` mode for validation.
        validation: Data to take the loss on after each epoch, or the share of `data` to hold out for that.
        shuffle: Take the samples in another order in each epoch.
        seed: Fixes the order, and the random numbers of torch, NumPy and `random`.
    """

    model: nn.Module | Callable[[], nn.Module]
    data: Source | Loader
    _: KW_ONLY
    optimizer: Callable[[Iterable[nn.Parameter]], Optimizer | tuple[Optimizer, LRScheduler]]
    loss: Callable[..., Loss] | None = None
    step: Callable[[nn.Module, Any], Loss] | None = None
    batch_size: int = 1
    collate_fn: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None
    validation: Source | Loader | float | None = None
    shuffle: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError(f"`model` is a torch module or a function that builds one, not {_kind(self.model)}.")
        if (self.loss is None) == (self.step is None):
            raise TypeError("Give a job either `loss(output, target)` or `step(model, batch)`, and not both.")
        if not callable(self.optimizer):
            raise TypeError(
                f"`optimizer` is a function of the parameters, not {_kind(self.optimizer)}. "
                "Write: optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)"
            )
        check_count("batch_size", self.batch_size, least=1)
        check_count("seed", self.seed, least=0)
        _ = self.loading

    @cached_property
    def loading(self) -> tuple[Settings, Settings | None]:
        """Of the loaders for training and for validation."""
        # A `step` or a `collate_fn` may take a bare array for a sample, so for those a tuple is one of samples.
        data = list(self.data) if type(self.data) is tuple and (self.step or self.collate_fn) else self.data
        options = {name: getattr(self, name) for name in _FOR_THE_LOADER} | {"shuffle": bool(self.shuffle)}
        defaults = {name: getattr(Job, name) for name in _FOR_THE_LOADER}
        return with_validation(training_settings(data, options, defaults), self.validation)

    def build_model(self) -> nn.Module:
        model = self.model if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"The `model` function returned {_kind(model)}. It has to return a torch module.")
        return model

    def build_optimizer(self, model: nn.Module) -> tuple[Optimizer, LRScheduler | None]:
        made = self.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
        optimizer, scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"`optimizer` returned {_kind(made)}. It has to return an optimizer, or it and a scheduler."
            )
        return optimizer, scheduler

    def mean_loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss_and_count(model, batch)[0]

    def loss_and_count(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        if self.step:
            loss = self.step(model, batch)
        else:
            input, *rest = _parts(batch)
            loss = self._loss_of(model(input), *rest)
        mean = loss[0] if isinstance(loss, tuple) else loss
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            got = f"a tensor of shape {list(mean.shape)}" if isinstance(mean, Tensor) else _kind(mean)
            raise TypeError(f"The loss is {got}. It has to be a tensor with one number in it, such as `losses.mean()`.")
        return mean, loss[1] if isinstance(loss, tuple) and len(loss) > 1 else None

    def _loss_of(self, output: Any, target: Any, *weight: Any) -> Loss:
        assert self.loss
        paddings = [each.samples.records.padding for each in self.loading if each and each.samples.records]
        are_grids = all(isinstance(each, Tensor) and each.dim() > 2 for each in (output, target))
        if (padding := next(filter(None, paddings), None)) and are_grids and not private.is_fake(output):
            return loss_without_padding(self.loss, output, target, *weight, channels_last=padding.channels_last)
        return self.loss(output, target, *weight)


def _parts(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping) and {"input", "target"} <= batch.keys():
        return [batch[key] for key in ("input", "target", "weight") if key in batch]
    if isinstance(batch, list | tuple) and len(batch) in (2, 3):
        return list(batch)
    got = f"a dict with the keys {list(batch)}" if isinstance(batch, Mapping) else _kind(batch)
    raise TypeError(
        f"A sample has to be (input, target), (input, target, weight) or a dict with those keys, but a batch is {got}. "
        "For any other form, give the job `step(model, batch)` in place of `loss`."
    )


def _kind(value: object) -> str:
    return "None" if value is None else f"an object of type {type(value).__name__}"
