"""What a job's `optimizer` is given, and what it may give back."""

import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from outsize.data.errors import check_choice, some
from outsize.training.losses import kind_of


class Parameters(list[Tensor]):
    """The list of trainable parameters that a job's `optimizer` gets.

    Attributes:
        named: The same, by their names.
    """

    def __init__(self, named: list[tuple[str, Tensor]]) -> None:
        super().__init__(parameter for _, parameter in named)
        self.named, self._names = dict(named), [name for name, _ in named]

    def groups(self, settings: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Parameter groups for an optimizer of torch. Those that no pattern matches come first, with its defaults.

        ```python
        optimizer=lambda p: torch.optim.AdamW(p.groups({"*.bias": {"weight_decay": 0}, "head.*": {"lr": 1e-3}}), 1e-4)
        ```

        Args:
            settings: By a pattern of names, in which `*` is any text. A parameter gets those of all that match it, and
                where they disagree, of the last.
        """
        if idle := [each for each in settings if not any(fnmatch.fnmatchcase(name, each) for name in self._names)]:
            raise ValueError(f"No parameter is named {idle[0]!r:.80}. The model has {some(self._names)}.")
        groups: dict[tuple[str, ...], dict[str, Any]] = {(): {"params": []}}
        for name, parameter in zip(self._names, self, strict=True):
            patterns = tuple(each for each in settings if fnmatch.fnmatchcase(name, each))
            own = {key: value for each in patterns for key, value in settings[each].items()}
            groups.setdefault(patterns, own | {"params": []})["params"].append(parameter)
        return [group for group in groups.values() if group["params"]]


class Optimizing(NamedTuple):
    """An optimizer of torch, and its scheduler if it has one."""

    optimizer: Optimizer
    scheduler: LRScheduler | None
    is_by_epoch: bool

    @staticmethod
    def of(made: Any) -> "Optimizing":
        """From an optimizer, it and a scheduler, or the dict of Lightning's `configure_optimizers`."""
        interval: Any = "step"
        optimizer, scheduler = made, None
        if isinstance(made, tuple | list) and len(made) == 2:
            optimizer, scheduler = made
        elif isinstance(made, Mapping) and "optimizer" in made:
            optimizer, scheduler = made["optimizer"], made.get("lr_scheduler")
            own = scheduler if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
            if unknown := (made.keys() - {"optimizer", "lr_scheduler"}) | (own.keys() - {"scheduler", "interval"}):
                raise ValueError(
                    f"`optimizer` gives {some(sorted(unknown))}, which outsize does not take. Leave it out."
                )
            scheduler, interval = own.get("scheduler"), own.get("interval", "epoch")
            check_choice("interval", interval, ["step", "epoch"])
        if isinstance(scheduler, Optimizer):
            raise TypeError(
                "`optimizer` gives two optimizers, and a job takes one. Give one with `parameters.groups`, "
                "or step both in a loop of your own inside `outsize.budget`."
            )
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"`optimizer` gives {kind_of(made)}. It has to give an optimizer, or it and a scheduler. "
                "One of Keras needs a Keras model."
            )
        return Optimizing(optimizer, scheduler, interval == "epoch" and scheduler is not None)
