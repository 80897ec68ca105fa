"""The arithmetic of a window that slides along one dimension, as in convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType


@dataclass(frozen=True)
class Slide:
    """Position `i` of the narrow side sees `reach` positions of the wide side, from `i * stride - padding` on."""

    wide: int
    narrow: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def covered(self, narrow: range) -> range:
        """What these windows cover of the wide side, padding included."""
        return range(
            narrow.start * self.stride - self.padding, (narrow.stop - 1) * self.stride - self.padding + self.reach
        )

    def seen_by(self, narrow: range) -> range:
        """What these windows cover of the wide side, without the padding."""
        return clip(self.covered(narrow), range(self.wide))

    def seeing(self, wide: range) -> range:
        """The windows that cover any of these positions."""
        first = -((self.reach - 1 - wide.start - self.padding) // self.stride)
        return clip(range(first, (wide.stop - 1 + self.padding) // self.stride + 1), range(self.narrow))


def slides(wide: Sequence[int], narrow: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    """One for each dimension, from the kernel size, stride, padding and dilation. One number stands for all."""
    columns = [list(values) * len(wide) if len(values) == 1 else values for values in settings]
    return [Slide(*row) for row in zip(wide, narrow, *columns, strict=True)]


def clip(stretch: range, bounds: range) -> range:
    start = min(max(stretch.start, bounds.start), bounds.stop)
    return range(start, max(start, min(stretch.stop, bounds.stop)))


def within(stretches: Sequence[range], frames: Sequence[range]) -> tuple[EllipsisType | slice, ...]:
    """The index of a stretch of each trailing dimension, in a piece that holds `frames` of them."""
    pairs = zip(stretches, frames, strict=True)
    return (..., *(slice(stretch.start - frame.start, stretch.stop - frame.start) for stretch, frame in pairs))
