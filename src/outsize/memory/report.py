"""What a budget did."""

from dataclasses import dataclass

from outsize.memory.sizes import format_size


@dataclass(frozen=True, kw_only=True)
class Report:
    """The totals of a budget, over every time that it was entered.

    Attributes:
        limit_bytes: The limit.
        peak_bytes: The most memory held at once.
        spilled_bytes: The bytes written out to make room.
        recomputed_ops: The operations that ran again because their result had been dropped.
        tiled_ops: The operations that ran slab by slab.
        spill_dir: The folder that holds the spill file.
    """

    limit_bytes: int
    peak_bytes: int
    spilled_bytes: int
    recomputed_ops: int
    tiled_ops: int
    spill_dir: str

    def __str__(self) -> str:
        peak = f"{format_size(self.peak_bytes)} of {format_size(self.limit_bytes)}"
        if self.peak_bytes > self.limit_bytes:
            peak += f", over by {format_size(self.peak_bytes - self.limit_bytes)}"
            peak += " (memory was taken where the budget could not foresee it)"
        rows = {
            "peak memory": peak,
            "spilled": f"{format_size(self.spilled_bytes)} to {self.spill_dir}" if self.spilled_bytes else "nothing",
            "recomputed": _operations(self.recomputed_ops),
            "tiled": _operations(self.tiled_ops),
        }
        return "\n".join(f"{name:<12} {value}" for name, value in rows.items())


def _operations(count: int) -> str:
    return f"{count:,} operation{'s' * (count != 1)}" if count else "nothing"
