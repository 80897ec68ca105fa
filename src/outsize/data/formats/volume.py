"""`Volume`: a scan, and where it lies in space."""

import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Two grids agree if no corner is further from its partner than this share of a voxel.
_TOLERANCE = 0.05
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# In each unit, by the names that the formats have for it.
MILLIMETRES = {
    **dict.fromkeys(["m", "meter"], 1e3),
    **dict.fromkeys(["um", "\u00b5m", "\u03bcm", r"\u00B5m", "micron", "microns"], 1e-3),
    "cm": 10.0,
    "nm": 1e-6,
    "inch": 25.4,
}


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan and where it lies in space, as `read_volume` gives it.

    Attributes:
        voxels: Three spatial dimensions, and a fourth for time or channels if there is one. Any rescaling is applied.
        affine: 4 x 4. Takes an index to millimetres towards the right, the front and the top (RAS).
        scale: The step between two values that the file can hold, if it stores them as scaled whole numbers.
    """

    voxels: Tensor
    affine: NDArray[np.float64]
    scale: float = 0.0

    @property
    def spacing(self) -> tuple[float, ...]:
        """The size of a voxel along each of the three axes, in millimetres."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def nbytes(self) -> int:
        """The memory that the voxels take."""
        return self.voxels.nbytes

    def in_ras(self) -> "Volume":
        """The same scan, with its axes swapped and flipped to run most nearly to the right, the front and the top."""
        directions = self.affine[:3, :3] / self.spacing
        order = max(itertools.permutations(range(3)), key=lambda order: np.abs(directions[range(3), order]).sum())
        array, affine = self.voxels.numpy().transpose(*order, *range(3, self.voxels.dim())), self.affine[:, [*order, 3]]
        flipped = tuple(axis for axis in range(3) if affine[axis, axis] < 0)
        for axis in flipped:
            affine[:, 3] += affine[:, axis] * (array.shape[axis] - 1)
            affine[:, axis] *= -1
        turned = Volume(torch.from_numpy(np.flip(array, flipped).copy() if flipped else array), affine, self.scale)
        if self in origins:
            origins[turned] = origins[self]
        return turned

    def disagreement(self, other: "Volume") -> str | None:
        """How its grid differs from the other's, in words. `None` if they agree to a twentieth of a voxel."""
        shape, other_shape = list(self.voxels.shape[:3]), list(other.voxels.shape[:3])
        if shape != other_shape:
            return f"their shapes are {shape} and {other_shape}"
        corners = np.array([[*corner, 1] for corner in itertools.product(*((0, size) for size in shape))])
        gap = np.linalg.norm(corners @ (self.affine - other.affine).T, axis=1).max()
        return None if gap <= _TOLERANCE * min(self.spacing) else f"their affines put them up to {gap:.3g} mm apart"


# The local file that `read_volume` has read each from, so that a prediction does not replace it.
origins: "weakref.WeakKeyDictionary[Volume, str]" = weakref.WeakKeyDictionary()
