"""One step of one copy of the model, for `fit`, for Keras's `fit` and for a loop of the user's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outsize.parallel import counting
from outsize.parallel.replicas.batch_norm import WholeBatchNorm
from outsize.parallel.replicas.gradients import GradientSums
from outsize.parallel.talking.group import Group
from outsize.training.learner import Stepped


class Replica:
    def __init__(
        self, group: Group, model: nn.Module, parameters: list[Tensor], keeps: Callable[[Tensor], bool] = lambda _: True
    ) -> None:
        if any("BatchNorm" in getattr(module, "original_name", "") for module in model.modules()):
            raise TypeError(
                "A batch norm in TorchScript would see only a part of the batch. Train the model unscripted."
            )
        self.group, self._model = group, model
        self.norm, self._sums = WholeBatchNorm(group), GradientSums(group, parameters, keeps)

    @contextmanager
    def stepping(self, samples: int) -> Iterator[None]:
        """Around the forward and the backward pass."""
        with self.norm.installed(self._model, counts=samples > 0):
            yield

    def backward(
        self,
        loss: Tensor,
        count: float | None,
        parts: dict[str, Tensor],
        scaled: Callable[[Tensor], Tensor] = lambda loss: loss,
        *,
        runs_alike: bool = False,
        **options: Any,
    ) -> Stepped:
        """Gives the loss of the whole batch.

        Args:
            count: What this process's loss is a mean over.
            runs_alike: Every process runs the same operations. If not, sending gradients in between those of a batch
                norm could put the calls out of order.
            options: For `torch.autograd.backward`.
        """
        own = [count, float(loss.detach()), {name: float(part) for name, part in parts.items()}, loss.requires_grad]
        counts, losses, all_parts, have_graphs = map(list, zip(*self.group.gather(own, "in a step"), strict=True))
        shares = counting.shares_of(counts)
        if not (share := shares[self.group.rank]):
            counting.silence(loss)

        def run() -> None:
            if loss.requires_grad or not any(have_graphs):  # A model may have skipped all its parameters here.
                torch.autograd.backward(scaled(loss * share), **options)

        self._sums.backward(run, overlaps=runs_alike or not self.norm.was_used)
        whole = {name: counting.weighted([each.get(name, 0.0) for each in all_parts], shares) for name in parts}
        return Stepped.of_numbers(counting.weighted(losses, shares), whole)
