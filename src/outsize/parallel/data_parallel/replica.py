"""One step of one copy of the model, for `fit`, for Keras's `fit` and for a loop of the user's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.reducer import GradientReducer
from outsize.parallel.data_parallel.sync_batch_norm import SyncBatchNorm
from outsize.parallel.separability import counting
from outsize.parallel.separability.counting import SAMPLES, Counts
from outsize.parallel.separability.verdict import Separability
from outsize.training.strategy import StepResult


class InDoubt(Exception):
    """The trials do not tell how this batch's parts add up. Every process raises it, before any gradient is taken."""


class Replica:
    """Runs the backward pass of one process, and leaves the whole batch's gradients on the parameters.

    Attributes:
        share: What this process's last loss counted for.
        note: Gives plain data that is to travel with a step's numbers. `notes` has each process's, of the last step.
        poll: Is asked at the end of a backward pass. `was_raised` tells whether it was true in any process.
    """

    def __init__(
        self,
        group: Communicator,
        model: nn.Module,
        parameters: list[Tensor],
        keeps: Callable[[Tensor], bool] = lambda _: True,
    ) -> None:
        self.group, self._model = group, model
        self.share, self.notes, self.was_raised = 1.0, list[Any](), False
        self.note: Callable[[], Any] = lambda: None
        self.poll: Callable[[], bool] = lambda: False
        self.norm, self._sums = SyncBatchNorm(group), GradientReducer(group, parameters, keeps)

    @contextmanager
    def stepping(self, samples: int | None) -> Iterator[Counts]:
        """Around the forward and the backward pass, on a part of so many samples or with `None` on the whole batch."""
        self.norm.begin(samples)
        with self.norm.installed(self._model):
            yield self.norm

    def backward(
        self,
        loss: Tensor,
        rule: Separability | list[float],
        *,
        samples: int = 1,
        count: Any = None,
        parts: dict[str, Tensor] | None = None,
        scaled: Callable[[Tensor], Tensor] = lambda loss: loss,
        runs_alike: bool = False,
        **options: Any,
    ) -> StepResult:
        """Gives the loss of the whole batch.

        Args:
            rule: What each process's loss counts for: by the trials, or outright.
            count: What this process's loss is a mean over, if the job tells.
            runs_alike: Every process runs the same operations. If not, sending gradients in between those of a batch
                norm could put the calls out of order.
            options: For `torch.autograd.backward`.

        Raises:
            InDoubt: The rule does not reach to this batch.
        """
        rule = rule if self.group.size > 1 else [1.0]
        parts, is_tried = parts or {}, isinstance(rule, Separability)
        counts = self.norm.values(samples, count, rule.wanted if isinstance(rule, Separability) else [SAMPLES])
        new_sites = list(self.norm.sites().difference(rule.sites)) if isinstance(rule, Separability) and samples else []
        own = [counts, new_sites, float(loss.detach()), {name: float(part) for name, part in parts.items()}]
        said = self.group.gather([*own, loss.requires_grad, self.note()], "in a step")
        all_counts, sites, losses, all_parts, have_graphs, notes = zip(*said, strict=True)
        shares = rule.shares(all_counts, set().union(*sites)) if isinstance(rule, Separability) else rule
        if shares is None:
            raise InDoubt
        share, is_needed = shares[self.group.rank], is_tried or runs_alike or self.norm.was_used
        self.share = share
        if not share:
            counting.silence(loss)

        def run() -> None:
            # A model may have skipped all its parameters here.
            if (share or is_needed) and (loss.requires_grad or not any(have_graphs)):
                torch.autograd.backward(scaled(loss * share), **options)

        self.was_raised = self._sums.backward(run, self.poll, overlaps=runs_alike or not self.norm.was_used)
        self.notes = list(notes)
        self.norm.clear()
        whole = {name: counting.weighted([each.get(name, 0.0) for each in all_parts], shares) for name in parts}
        return StepResult.of_numbers(counting.weighted(losses, shares), whole, None if any(shares) else 0)

    @property
    def even_shares(self) -> list[float]:
        """Where every process has the loss of the whole batch."""
        return [1 / self.group.size] * self.group.size
