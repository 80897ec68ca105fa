"""`replicas`: a loop of the user's, on copies of the model that stay equal."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.loading.dealing import Hand, Portion
from outsize.data.loading.generators import Generators
from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.nn.keras_models import is_keras, seeds_of
from outsize.parallel import counting, sharing
from outsize.parallel.portions import can_be_dealt, portion_of
from outsize.parallel.replicas.replica import Replica
from outsize.parallel.replicas.team import draw_apart
from outsize.parallel.spread import USUAL_TIMEOUT
from outsize.parallel.talking.group import Group
from outsize.parallel.talking.joining import joined
from outsize.parallel.talking.seat import Seat
from outsize.parallel.together import distinct, make_equal, weights_and_buffers
from outsize.training.durations import Duration, seconds_of
from outsize.training.losses import Outcome

_END = object()


@contextmanager
def replicas(model: nn.Module, *others: nn.Module | Tensor, timeout: Duration = USUAL_TIMEOUT) -> Iterator["Alone"]:
    """Share each batch of your own loop among the processes of `outsize run --processes` or `torchrun`.

    ```python
    with outsize.replicas(model) as team:
        for inputs, targets in team.parts(loader):
            optimizer.zero_grad()
            loss = team.backward(loss_fn(model(inputs), targets))
            optimizer.step()
    ```

    In a process that is alone, it is the plain loop.

    Args:
        model: Every process gets the first one's weights. If it is on a GPU, it moves to this process's own.
        others: Whatever else is trained, such as a second network or a loss's own parameter.
        timeout: A process that keeps the others waiting this long counts as hung.

    Yields:
        The team. `parts(batches)` gives this process's part of each batch, and `backward(loss)` adds the whole
        batch's gradients and gives its loss. `rank` and `size` tell which process this is, and of how many.

    Raises:
        RankError: Another process has died, hangs or has failed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`replicas` takes a model, not an object of type {type(model).__name__}.")
    seconds = seconds_of("timeout", timeout)
    if (seat := Seat.from_environment()) is None:
        yield Alone()
        return
    with joined(seat, seconds) as group, sharing.own_threads(seat, take_turns=False), ExitStack() as loaders:
        modules = nn.ModuleList([model, *(each for each in others if isinstance(each, nn.Module))])
        if gpu := sharing.own_gpu(sharing.first_gpu(model), seat):
            modules.to(gpu)
            group.use_gpu(gpu)
        loose = [each for each in others if isinstance(each, Tensor)]
        tensors = distinct([*(each for module in modules for each in weights_and_buffers(module)), *loose])
        make_equal(group, tensors)
        parameters = [each for each in tensors if isinstance(each, nn.Parameter) or each.requires_grad]
        yield OneOfSeveral(group, modules, parameters, loaders)


class Alone:
    """The team that `replicas` gives to a process that is alone. `OneOfSeveral` has the same face.

    Attributes:
        rank: This process's number, from 0.
        size: How many processes there are.
    """

    rank, size = 0, 1

    def parts(self, batches: Iterable[Any]) -> Iterator[Any]:
        """This process's part of each batch. An `outsize.Loader` makes only that, and any other batch is cut."""
        return iter(batches)

    def backward(self, loss: Tensor, count: float | Tensor | None = None) -> float:
        """Add the whole batch's gradients to the model's, and give its loss.

        Args:
            loss: The mean over this process's part.
            count: What that is a mean over, if it is neither the samples nor what torch's own loss has counted.
        """
        loss.backward()
        return float(loss.detach())


class OneOfSeveral(Alone):
    def __init__(self, group: Group, models: nn.ModuleList, parameters: list[Tensor], loaders: ExitStack) -> None:
        self.rank, self.size, self._hand = group.rank, group.size, Hand(group.rank, group.size)
        self._replica = Replica(group, models, parameters)
        self._seeds = [seed for model in models if is_keras(model) for seed in seeds_of(model)]
        self._key, self._draws = group.announce(torch.initial_seed() + int(torch.randint(2**31, ())), 0), 0
        self._stack, self._dealt = loaders, dict[Loader, Loader]()
        self._samples: int | None = None
        loaders.enter_context(self._replica.stepping(1))

    def parts(self, batches: Iterable[Any]) -> Iterator[Any]:
        for portion in self._portions(batches):
            self._samples, self._replica.norm.counts = portion.samples, portion.samples > 0
            gpus = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
            draw_apart(f"{self._next_key()},rank {self.rank}", [torch.default_generator, *gpus], self._seeds)
            yield portion.batch

    def _portions(self, batches: Iterable[Any]) -> Iterator[Portion]:
        if isinstance(batches, Loader) and can_be_dealt(settings_of(batches)):
            if batches not in self._dealt:
                self._dealt[batches] = self._stack.enter_context(loader_with(settings_of(batches), hand=self._hand))
                self._dealt[batches].load_state_dict(batches.state_dict())
            for portion in (own := self._dealt[batches]):
                batches.load_state_dict(own.state_dict())
                yield portion
            batches.load_state_dict(own.state_dict())
            return
        generators = Generators()  # Seeded alike, so that a shuffle is the same in every process.
        with generators.seeded(self._next_key()):
            remaining = iter(batches)
        while True:
            with generators.seeded(self._next_key()):
                batch = next(remaining, _END)
            if batch is _END:
                return
            yield portion_of(batch, self._hand)

    def _next_key(self) -> str:
        self._draws += 1
        return f"{self._key},{self._draws}"

    def backward(self, loss: Tensor, count: float | Tensor | None = None) -> float:
        samples = 1 if self._samples is None else self._samples
        return self._replica.backward(loss, counting.count_of(Outcome(loss, count), samples), {}).loss
