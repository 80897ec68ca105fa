"""What a budget did."""

import os
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field

from outsize.memory.sizes import format_size
from outsize.memory.timeline import Event, write_trace
from outsize.runtime.notebooks import ShownAsPrinted

_SECONDS_A_DAY = 86_400


@dataclass(frozen=True, kw_only=True)
class Report(ShownAsPrinted):
    """The totals of a budget, over every time that it was entered.

    Attributes:
        device: Whose memory the limit bounds.
        limit_bytes: The limit.
        peak_bytes: The most memory held at once.
        host_limit_bytes: The limit on the process. On the CPU it is `limit_bytes`.
        host_peak_bytes: The most that the process held at once.
        spilled_bytes: The bytes written out to make room.
        read_bytes: The bytes read back.
        steps: The backward passes that needed the engine.
        recomputed_ops: The operations that ran again because their result had been dropped.
        tiled_ops: The operations that ran slab by slab.
        deferred_ops: Those of them whose result was never stored.
        paged_ops: The operators that had to run whole on mapped files, which is slow, and how often.
        obstacle: Why nothing could be dropped or deferred, if so.
        spill_dir: The folder that holds the spill file.
        seconds: Where the time went: `"computing"`, waiting for `"writing"` and `"reading"`, and `"recomputing"`.
    """

    limit_bytes: int
    peak_bytes: int
    spilled_bytes: int
    recomputed_ops: int
    tiled_ops: int
    spill_dir: str
    device: str = "cpu"
    host_limit_bytes: int = 0
    host_peak_bytes: int = 0
    read_bytes: int = 0
    steps: int = 0
    deferred_ops: int = 0
    paged_ops: dict[str, int] = field(default_factory=dict, hash=False)
    obstacle: str | None = None
    seconds: dict[str, float] = field(default_factory=dict, hash=False)
    events: InitVar[Sequence[Event]] = ()

    def __post_init__(self, events: Sequence[Event]) -> None:
        object.__setattr__(self, "events", events)  # Not a field, so that `asdict` stays short.

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the latest operations, transfers and readings of memory as JSON, for https://ui.perfetto.dev."""
        write_trace(vars(self)["events"], path)

    def __str__(self) -> str:
        rows, place = {"peak memory": _peak(self.peak_bytes, self.limit_bytes)}, self.spill_dir
        if self.device != "cpu":
            rows["peak memory"] += f" on {self.device}"
            rows["on the host"] = _peak(self.host_peak_bytes, self.host_limit_bytes)
            place = f"host memory, and past that to {place}"
        step_seconds = sum(self.seconds.values()) / max(self.steps, 1)
        rows |= {
            "spilled": f"{format_size(self.spilled_bytes)} to {place}" if self.spilled_bytes else "nothing",
            **(
                {"traffic": traffic(self.spilled_bytes // self.steps, self.read_bytes // self.steps, step_seconds)}
                if self.spilled_bytes and self.steps
                else {}
            ),
            "recomputed": _operations(self.recomputed_ops) + f", since {self.obstacle}" * bool(self.obstacle),
            "tiled": _operations(self.tiled_ops)
            + f", {self.deferred_ops:,} of them deferred" * bool(self.deferred_ops),
            **({"paged": ", ".join(f"{name} ({n:,})" for name, n in self.paged_ops.items())} if self.paged_ops else {}),
            "time": _time(self.seconds),
        }
        return "\n".join(f"{name:<12} {value}" for name, value in rows.items())


def traffic(written_bytes: int, read_bytes: int, seconds: float) -> str:
    """Of one step that takes that long."""
    a_day = written_bytes / max(seconds, 1e-6) * _SECONDS_A_DAY / 1e12
    return (
        f"{format_size(written_bytes)} written and {format_size(read_bytes)} read a step, {a_day:.2f} TB written a day"
    )


def _peak(peak_bytes: int, limit_bytes: int) -> str:
    text = f"{format_size(peak_bytes)} of {format_size(limit_bytes)}"
    if peak_bytes <= limit_bytes:
        return text
    excess = format_size(peak_bytes - limit_bytes)
    return f"{text}, over by {excess} (memory was taken where the budget could not foresee it)"


def _time(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    names = {"writing": "waiting to write", "reading": "waiting to read"}
    shares = [f"{part / total:.0%} {names.get(name, name)}" for name, part in seconds.items() if part > total / 200]
    return f"{total:.1f} s" + f": {', '.join(shares)}" * (len(shares) > 1)


def _operations(count: int) -> str:
    return f"{count:,} operation{'s' * (count != 1)}" if count else "nothing"
