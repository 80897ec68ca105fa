"""`Job`: what to train, as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from outsize.data.batches import Source

Loss = Tensor | tuple[Tensor, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """What to train.

    ```python
    job = outsize.Job(make_model, samples, loss=F.cross_entropy, optimizer=lambda p: torch.optim.AdamW(p, 1e-3))
    ```

    Attributes:
        model: A module, or a function that builds one. The function is called under the seed and the budget.
        data: Anything with a length that can be indexed. For `loss`, a sample is `(input, target)`,
            `(input, target, weight)`, or a dict with those keys.
        optimizer: Takes the parameters. Returns an optimizer, or it and a scheduler to step after each step.
        loss: `loss(output, target)`, with `weight` third where there is one. Returns a mean, or `(mean, count)`.
        step: In place of `loss`: `step(model, batch)`, which runs the model itself and returns the same.
        batch_size: The samples in one step.
        collate_fn: Makes a batch of a list of samples. By default they are stacked, as in a `DataLoader`.
        shuffle: Take the samples in another order in each epoch.
        seed: Fixes the order, and the random numbers of torch, NumPy and `random`.
    """

    model: nn.Module | Callable[[], nn.Module]
    data: Source
    _: KW_ONLY
    optimizer: Callable[[Iterable[nn.Parameter]], Optimizer | tuple[Optimizer, LRScheduler]]
    loss: Callable[..., Loss] | None = None
    step: Callable[[nn.Module, Any], Loss] | None = None
    batch_size: int = 1
    collate_fn: Callable[[list[Any]], Any] | None = None
    shuffle: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError(f"`model` is a torch module or a function that builds one, not {_kind(self.model)}.")
        if isinstance(self.data, str | bytes) or not all(hasattr(self.data, m) for m in ("__len__", "__getitem__")):
            raise TypeError(
                f"`data` needs a length and indexing, as a list or a torch Dataset has, and {_kind(self.data)} "
                "will not do. For a DataLoader, pass its `.dataset`."
            )
        if not len(self.data):
            raise ValueError("`data` has no samples. Check the path or the filter that made it.")
        if (self.loss is None) == (self.step is None):
            raise TypeError("Give a job either `loss(output, target)` or `step(model, batch)`, and not both.")
        if not callable(self.optimizer):
            raise TypeError(
                f"`optimizer` is a function of the parameters, not {_kind(self.optimizer)}. "
                "Write: optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)"
            )
        check_count("batch_size", self.batch_size, least=1)
        check_count("seed", self.seed, least=0)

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
        if self.step:
            loss = self.step(model, batch)
        else:
            assert self.loss
            input, *rest = _parts(batch)
            loss = self.loss(model(input), *rest)
        mean = loss[0] if isinstance(loss, tuple) else loss
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            got = f"a tensor of shape {list(mean.shape)}" if isinstance(mean, Tensor) else _kind(mean)
            raise TypeError(f"The loss is {got}. It has to be a tensor with one number in it, such as `losses.mean()`.")
        return mean


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"`{name}` has to be a whole number of at least {least}, not {value!r}.")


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
