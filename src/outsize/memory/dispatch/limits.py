"""A limit once it is resolved for one device, and the tiling that follows from it."""

from dataclasses import dataclass
from typing import NamedTuple

from outsize.memory.ops.forecast import Forecast
from outsize.memory.sizes import MIB, Limit
from outsize.memory.tiers.tier import Tier

_SMALLEST_SLAB, _LARGEST_HOST_SLAB = 4 * MIB, 256 * MIB
# What Python, torch and a library of models take.
_USUAL_BASE = 400 * MIB


class Tiling(NamedTuple):
    """The sizes by which operations are tiled.

    These alone decide the rounding. Timings and readings of memory steer only exact choices.

    Attributes:
        slab_bytes: The most that one slab takes.
        whole_bytes: A larger operation is tiled even if it would fit.
    """

    slab_bytes: int
    whole_bytes: int

    def is_large(self, expected: Forecast) -> bool:
        """Whether the result may be deferred, whatever the arguments are."""
        return expected.total_bytes > self.whole_bytes or 2 * expected.new_bytes > self.whole_bytes


@dataclass(frozen=True)
class Bound:
    """The limit on one device, in bytes, with its tiling and the room that it is taken to leave for tensors."""

    limit_bytes: int
    tiling: Tiling | None
    room_bytes: int

    @classmethod
    def resolve(cls, limit: Limit, tier: Tier, *, exact: bool, others_bytes: int = 0) -> "Bound":
        held, available = tier.held_and_available_bytes()
        limit_bytes = limit.resolve(held + others_bytes, available)
        base_bytes = _USUAL_BASE if tier.device.type == "cpu" else tier.largest_margin
        room = int(limit.amount) if limit.kind == "extra" else limit_bytes - base_bytes
        room -= base_bytes * (limit.kind == "extra" and tier.device.type != "cpu")
        if exact:
            return cls(limit_bytes, None, room)
        # The size follows from the limit as it was stated, and not from what happened to be held.
        if tier.device.type != "cpu":  # A GPU gains nothing from small pieces, and each costs its launches.
            rough = max(room, 0) >> (shift := max(0, room.bit_length() - 4)) << shift
            return cls(limit_bytes, Tiling(max(rough // 4, _SMALLEST_SLAB), max(rough * 5 // 8, _SMALLEST_SLAB)), room)
        scale = int(limit.amount) // 4 if limit.kind == "extra" else limit_bytes // 8
        slab_bytes = min(max(2 ** scale.bit_length() // 2, _SMALLEST_SLAB), _LARGEST_HOST_SLAB)
        return cls(limit_bytes, Tiling(slab_bytes, whole_bytes=max(slab_bytes, room // 3)), room)

    def stricter(self, other: "Bound") -> "Bound":
        tiling = min(self.tiling, other.tiling) if self.tiling and other.tiling else None
        return Bound(min(self.limit_bytes, other.limit_bytes), tiling, min(self.room_bytes, other.room_bytes))
