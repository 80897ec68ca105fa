"""`Population`: what came of a search, as data, text and a picture."""

import os
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from outsize.runtime.notebooks import ShownAsPrinted
from outsize.weights.exchange.versions import Version
from outsize.workflows.population.rounds import Round
from outsize.workflows.population.space import Range, Settings, Space

_COLUMNS = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class Population(ShownAsPrinted):
    """The result of `population`.

    Attributes:
        model: The one with the best validation of all rounds.
        score: That validation's `metric`.
        metric: The name of what the members were compared by.
        settings: Of the model's last round.
        lineage: The rounds that made it, whichever members ran them. Their settings are the schedule that was found.
        rounds: Of all members.
        version: The model in the exchange.
        is_complete: False after Ctrl-C.
    """

    model: nn.Module = field(repr=False)
    score: float
    metric: str
    settings: Settings
    lineage: list[Round] = field(repr=False)
    rounds: list[Round] = field(repr=False)
    version: Version = field(repr=False)
    is_complete: bool
    _space: Space = field(repr=False)

    def __str__(self) -> str:
        start = f"The best {self.metric} of {len(self.rounds):,} rounds is {self.score:.4g}. Its lineage:"
        return "\n".join([start, *(f"  {each.line(self.metric)}" for each in self.lineage)])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the score and each setting by step, with the best model's lineage. The suffix gives the format."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError('Drawing a population needs matplotlib: pip install "outsize[plot]"') from None
        names = [None, *self._space.axes]
        columns, rows = min(_COLUMNS, len(names)), -(-len(names) // _COLUMNS)
        figure = Figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
        for at, name in enumerate(names, 1):
            self._draw(figure.add_subplot(rows, columns, at), name)
        figure.axes[0].legend()
        figure.savefig(path, dpi=130)

    def _draw(self, axes: Any, name: str | None) -> None:
        axis = self._space.axes[name] if name else None

        def line(rounds: list[Round], **style: Any) -> None:
            values = [each.settings[name] if name else each.score for each in rounds]
            shown = [_plain(str(value)) for value in values] if axis and not isinstance(axis, Range) else values
            axes.plot([each.step for each in rounds], shown, marker=".", **style)

        by_place = {(each.member, each.number): each for each in self.rounds}
        for each in (each for each in self.rounds if each.score is not None):
            parent = by_place.get(each.parent) if each.parent else None
            line([parent, each] if parent else [each], color="0.75", linewidth=0.8)
        line(self.lineage, color="C1", linewidth=2, label="the best model's lineage")
        axes.set(xlabel="step", title=_plain(name or self.metric))
        if isinstance(axis, Range) and axis.is_logarithmic and axis.high > 10 * axis.low:
            axes.set_yscale("log")


def _plain(text: str) -> str:
    return text.replace("$", r"\$")
