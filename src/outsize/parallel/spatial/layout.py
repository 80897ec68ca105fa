"""Which elements of a storage each rank holds, and where a view of it lies among them. It is arithmetic alone."""

from collections.abc import Sequence
from typing import NamedTuple

from outsize.memory.ops.geometry import Geometry

# A dimension that runs through the rows more often than this is not worth a slab for each time.
_MOST_TURNS = 512


class Layout(NamedTuple):
    """A storage seen as `[outer, rows, inner]`. Each rank holds a run of the rows, which may be empty.

    Views need no rule of their own, since it is the storage that is dealt.
    """

    outer: int
    rows: int
    inner: int
    ranks: int

    @staticmethod
    def along(view: Geometry, dim: int, numel: int, ranks: int, unit: tuple[int, int] | None = None) -> "Layout | None":
        """For a dense storage of so many elements, with its rows along a view's dimension.

        Args:
            unit: A number of rows, and how many steps along the dimension make one, as after `flatten`.
        """
        size, stride = view.shape[dim], view.strides[dim]
        if size < 2 or not stride or 0 in view.shape:
            return None
        if unit and numel % (period := unit[0] * unit[1] * stride) == 0:
            return Layout(numel // period, unit[0], unit[1] * stride, ranks)
        period = min([numel, *(each for each in view.strides if each > stride * (size - 1) and not numel % each)])
        return None if period % stride else Layout(numel // period, period // stride, stride, ranks)

    @property
    def period(self) -> int:
        return self.rows * self.inner

    def rows_of(self, rank: int) -> range:
        return share_of(self.rows, rank, self.ranks)

    def rows_under(self, view: Geometry) -> range:
        if 0 in view.shape:
            return range(0)
        first = view.offset % self.period
        last = first + sum(
            (n - 1) * step for n, step in zip(view.shape, view.strides, strict=True) if step % self.period
        )
        return range(self.rows) if last >= self.period else range(first // self.inner, last // self.inner + 1)

    def within(self, view: Geometry, rows: range) -> Geometry:
        """The view, on a storage that has only these rows."""
        period, (turns, first) = len(rows) * self.inner, divmod(view.offset, self.period)
        strides = [step if step % self.period else step // self.period * period for step in view.strides]
        return Geometry(view.dtype, turns * period + first - rows.start * self.inner, view.shape, strides)

    def dim_of(self, view: Geometry) -> int | None:
        """The dimension that leads from one rank's rows to the next."""
        dims = [dim for dim, step in enumerate(view.strides) if view.shape[dim] > 1 and step % self.period]
        if not dims or len(self.rows_under(view)) < 2:
            return None
        dim = max(dims, key=view.strides.__getitem__)
        return dim if view.shape[dim] * view.strides[dim] <= _MOST_TURNS * self.period else None

    def unit_of(self, view: Geometry, dim: int) -> tuple[int, int] | None:
        """For `along`, if that dimension goes through all rows."""
        step = view.strides[dim]
        is_whole = not (self.inner % step or view.shape[dim] * step % self.period) and view.offset % self.period < step
        return (self.rows, self.inner // step) if is_whole else None

    def stretches(self, view: Geometry, dim: int, rank: int) -> list[range]:
        """The positions along that dimension which begin in a rank's rows."""
        size, step, first, own = view.shape[dim], view.strides[dim], view.offset % self.period, self.rows_of(rank)

        def position(turn: int, row: int) -> int:
            return min(size, max(0, -((first - turn * self.period - row * self.inner) // step)))

        turns = range((first + (size - 1) * step) // self.period + 1)
        return [each for turn in turns if (each := range(position(turn, own.start), position(turn, own.stop)))]


def share_of(size: int, rank: int, ranks: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def hull(spans: Sequence[range]) -> range:
    spans = [each for each in spans if each]
    return range(min(each.start for each in spans), max(each.stop for each in spans)) if spans else range(0)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def covers(outer: range, inner: range) -> bool:
    return not inner or (outer.start <= inner.start and inner.stop <= outer.stop)
