"""Where an epoch gets the batches that it is to make."""

from collections.abc import Callable
from typing import Protocol

from outsize.data.loading.recipe import Ticket
from outsize.data.loading.slots import Echoes
from outsize.data.order import Order
from outsize.data.sources import Chooser


class Tickets(Protocol):
    def is_ready(self) -> bool:
        """Whether `next` would answer at once."""

    def next(self) -> Ticket | None:
        """`None` at the end."""

    def close(self) -> None: ...


class Indexed:
    """Those of one epoch of a source that can be indexed."""

    def __init__(self, order: Order, epoch: int, start: int) -> None:
        self._order, self._epoch_key = order, f"{order.seed},{epoch}"
        self._batches, self._echoes = enumerate(order.batches(epoch, start), start), Echoes(order.echo)

    def is_ready(self) -> bool:
        return True

    def next(self) -> Ticket | None:
        for number, indices in self._batches:
            slots = list(map(self._echoes.slot, indices.tolist())) if self._order.echo > 1 else None
            first = number * self._order.batch_size
            return Ticket(self._epoch_key, number, indices, range(first, first + len(indices)), slots=slots)
        return None

    def close(self) -> None:
        self._batches = enumerate([])


class Chosen(Indexed):
    """As many, but the source chooses their samples at the last moment.

    Args:
        due: Gives the number of the batch that the loader's caller takes next.
    """

    def __init__(self, order: Order, epoch: int, start: int, chooser: Chooser, due: Callable[[], int]) -> None:
        super().__init__(order, epoch, start)
        self._chooser, self._due = chooser, due

    def next(self) -> Ticket | None:
        if ticket := super().next():
            ticket.indices = self._chooser.choose(len(ticket.indices), ticket.number - self._due())
        return ticket
