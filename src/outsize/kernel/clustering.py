"""Lloyd's algorithm in a kernel's feature space, where a centre is a weighted sum of some rows' features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outsize.kernel.kernels import Against, Kernel, checked_finite, root_of
from outsize.kernel.rows import Array, Rows
from outsize.kernel.workspace import Workspace

_MOST_SEED_CANDIDATES, _CANDIDATES_PER_SEED = 5000, 5


@dataclass
class Centres:
    """The centres of a clustering, as weights on a basis of rows.

    Attributes:
        weights: For the exact algorithm, each basis row's cluster. Otherwise a matrix, with a column for each centre.
        lengths: The centres' own, squared.
    """

    against: Against
    weights: Tensor
    lengths: Tensor

    def nearest(self, rows: Rows, work: Workspace) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For each block: its kernel, its labels, and its squared distances less the rows' own lengths."""
        lengths = self.lengths.to(self.against.dtype)
        for span, block in work.blocks(rows, self.against, len(lengths)):
            distances, labels = self.products(block).mul_(-2).add_(lengths).min(1)
            yield span, block, labels, distances

    def products(self, block: Tensor) -> Tensor:
        if self.weights.dim() == 2:
            return block @ self.weights.to(block.dtype)
        sums = block.new_zeros(len(block), len(self.lengths)).index_add_(1, self.weights, block)
        return sums.div_(self.weights.bincount(minlength=len(self.lengths)))


@dataclass
class Clustering:
    """The result of one run of Lloyd's algorithm."""

    centres: Centres
    labels: Tensor
    distances: Tensor
    iterations: int

    def medoids(self) -> Array:
        """The row of each cluster that is nearest to its centre."""
        order = self.distances.argsort(stable=True).cpu().numpy()
        return order[np.unique(self.labels.cpu().numpy()[order], return_index=True)[1]]


class Lloyd:
    """Lloyd's algorithm on rows that are read in blocks.

    With no `basis`, it is exact. Otherwise the centres lie in the span of those rows, which is Nystroem's way.
    """

    def __init__(self, kernel: Kernel, points: Array, basis: Array | None, count: int, work: Workspace) -> None:
        self._kernel, self._points, self._rows, self._count, self._work = kernel, points, Rows(points), count, work
        size = 0 if basis is None else len(basis)
        work.require(8 * (3 * size**2 + 5 * size * count + 8 * len(points) + 4 * points.size), "Kernel k-means")
        self._against = kernel.against(points if basis is None else basis, work.device, points.dtype)
        self._own_lengths = kernel.diagonal(points, work.device)
        rounding = torch.finfo(self._against.dtype).eps
        self._root = None if basis is None else root_of(kernel.against(basis, work.device)(basis), rounding)

    def run(self, labels: Tensor, most_iterations: int, tolerance: float) -> Clustering:
        before, centres = math.inf, self._centres(labels, None)
        for iteration in range(1, most_iterations + 1):
            found, distances, sums = self._assign(centres)
            is_refilled, inertia = fill_empty_clusters(found, distances, self._count), float(distances.sum())
            self._work.tell(f"k-means iteration {iteration}  inertia {inertia:.6g}")
            if torch.equal(found, labels) or before - inertia <= tolerance * inertia or iteration == most_iterations:
                break
            before, labels, centres = inertia, found, self._centres(found, None if is_refilled else sums)
        return Clustering(centres, found, distances, iteration)

    def first_labels(self, seeds: Array) -> Tensor:
        against = self._kernel.against(seeds, self._work.device, self._points.dtype)
        own = torch.arange(len(seeds), device=self._work.device)
        centres = Centres(against, own, self._kernel.diagonal(seeds, self._work.device))
        labels, distances, _ = self._assign(centres, with_sums=False)
        fill_empty_clusters(labels, distances, self._count)
        return labels

    def seeds(self, generator: np.random.RandomState) -> Array:
        """Greedy k-means++, among a sample: the best of a few rows that are drawn by their squared distance."""
        most = max(_MOST_SEED_CANDIDATES, _CANDIDATES_PER_SEED * self._count)
        indices, points = self._rows.sample(most, generator)
        against, lengths = self._kernel.against(points, self._work.device, points.dtype), self._own_lengths[indices]
        nearest, chosen = torch.full_like(lengths, math.inf), list[int]()
        for _ in range(self._count):
            shares = (nearest if chosen else torch.ones_like(nearest)).cumsum(0).cpu().numpy()
            draws = generator.uniform(0, shares[-1], 2 + int(math.log(self._count)))
            tried = np.searchsorted(shares, draws).clip(max=len(points) - 1)
            distances = (lengths[tried, None] + lengths - 2 * against(points[tried])).clamp_(min=0).minimum(nearest)
            chosen.append(tried[best := int(distances.sum(1).argmin())])
            nearest = checked_finite(distances[best])
        return points[chosen]

    def _assign(self, centres: Centres, *, with_sums: bool = True) -> tuple[Tensor, Tensor, Tensor | None]:
        labels = torch.empty(len(self._rows), dtype=torch.int64, device=self._work.device)
        sums = self._work.zeros(self._count, len(self._against)) if with_sums and self._root is not None else None
        distances = self._own_lengths.clone()
        for span, block, nearest, partial in centres.nearest(self._rows, self._work):
            labels[span] = nearest
            distances[span] += partial
            if sums is not None:
                sums.index_add_(0, nearest, block.double())
        return labels, checked_finite(distances).clamp_(min=0), sums

    def _centres(self, labels: Tensor, sums: Tensor | None) -> Centres:
        sizes = labels.bincount(minlength=self._count)
        if self._root is None:
            centres = Centres(self._against, labels, self._work.zeros(self._count))
            for span, block in self._work.blocks(self._rows, self._against):
                centres.lengths.index_add_(
                    0, labels[span], centres.products(block).gather(1, labels[span, None])[:, 0].double()
                )
            centres.lengths /= sizes
            return centres
        if sums is None:
            sums = self._work.zeros(self._count, len(self._against))
            for span, block in self._work.blocks(self._rows, self._against):
                sums.index_add_(0, labels[span], block.double())
        features = torch.linalg.solve_triangular(self._root, sums.T / sizes, upper=False)
        weights = torch.linalg.solve_triangular(self._root.T, features, upper=True)
        return Centres(self._against, weights.to(self._against.dtype), features.square().sum(0))


def fill_empty_clusters(labels: Tensor, distances: Tensor, count: int) -> bool:
    """Each gets the row that is furthest from its centre, and not alone there. Tells whether there was one."""
    sizes = labels.bincount(minlength=count)
    empty = (sizes == 0).nonzero()[:, 0].tolist()
    furthest = iter(distances.argsort(descending=True, stable=True) if empty else ())
    for cluster in empty:
        row = next(each for each in furthest if sizes[labels[each]] > 1)
        sizes[labels[row]] -= 1
        labels[row], distances[row] = cluster, 0
    return bool(empty)
