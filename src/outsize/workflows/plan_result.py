"""`Plan`: what `plan` found, as numbers, as a table and as a picture."""

import math
import os
from dataclasses import dataclass, field

from outsize.memory.report import traffic
from outsize.memory.sizes import GIB, MIB, format_size
from outsize.parallel.scaling import Scaling
from outsize.runtime.notebooks import ShownAsPrinted

_WORTH_PACKING = 0.85


@dataclass(frozen=True, kw_only=True)
class Plan(ShownAsPrinted):
    """The result of `plan`. Sizes are the whole process's, or on a GPU the device's.

    Attributes:
        device: Where the job would train.
        limit_bytes: The limit that was planned for.
        plain_bytes: The peak with no budget.
        plain_parts: What that is made of: `base` (what is held before the model), `weights`, `gradients`,
            `optimizer`, `activations`, `workspace` and `fragmentation` (what the allocator holds unused).
        largest_operation: The one whose arguments, results and workspace take the most.
        largest_operation_bytes: What those take.
        least_bytes: The lowest limit that works.
        least_operation: The one that needs it.
        fits: The job runs in `limit_bytes`, and its spill file fits on the disk.
        seconds_per_step: In `limit_bytes`, or in `least_bytes` if that is more. Loading the data is left out.
        disk_bytes: The size of the spill file. On a GPU, what goes to the host and the disk together.
        written_bytes: To the spill file, in a step.
        read_bytes: From it.
        free_disk_bytes: In the spill folder.
        largest_batch: The largest that runs in the limit and on the disk. 0 if none does. For a script, whose
            batch size is not known, it and the next are multiples of that.
        largest_unspilled_batch: The largest that needs no spilling.
        curve: Pairs of a limit and the seconds for a step in it.
        samples_seen: Among how many of the `samples` the largest was looked for.
        samples: In the data. For a stream, those that were seen. 0 for a script.
        real_step_reason: Why fake tensors would not do and one real step was run, or `None`.
        epoch_seconds: With the loading. `None` for a stream.
        packed_epoch_seconds: The same if the data were packed on a local disk. `None` if it is in memory, or cannot be.
        pack_bytes: The disk that the pack would take.
        is_modelled: `device` is a card that is not here, and the figures follow from its maker's.
        scaling: What more workers would gain, if `workers` was given and the job fits.
    """

    device: str
    limit_bytes: int
    plain_bytes: int
    plain_parts: dict[str, int]
    largest_operation: str
    largest_operation_bytes: int
    least_bytes: int
    least_operation: str
    fits: bool
    seconds_per_step: float
    disk_bytes: int
    free_disk_bytes: int
    largest_batch: int
    largest_unspilled_batch: int
    curve: list[tuple[int, float]] = field(repr=False)
    samples_seen: int
    samples: int
    real_step_reason: str | None
    written_bytes: int = 0
    read_bytes: int = 0
    epoch_seconds: float | None = None
    packed_epoch_seconds: float | None = None
    pack_bytes: int | None = None
    scaling: Scaling | None = None
    is_modelled: bool = False

    @property
    def packing_pays(self) -> bool:
        """Whether `data.pack` would take more than 15% off the time of an epoch."""
        return (self.packed_epoch_seconds or math.inf) < _WORTH_PACKING * (self.epoch_seconds or 0)

    def __str__(self) -> str:
        limit, disk = format_size(self.limit_bytes), f"{format_size(self.disk_bytes)} of disk"
        verdict = f"yes, in {limit}" + f" on {self.device}" * (self.device != "cpu")
        if self.least_bytes > self.limit_bytes:
            verdict = f'no, not in {limit}. Raise the limit to "{self.least_bytes // MIB}MiB" or more.'
        elif not self.fits:
            verdict = (
                f"no: it needs {disk}, and {format_size(self.free_disk_bytes)} are free. Choose another spill folder."
            )
        moved = traffic(self.written_bytes, self.read_bytes, self.seconds_per_step)
        unit = "" if self.samples else " times the script's"
        rows = [
            ("fits", verdict),
            ("a step", _about(self.seconds_per_step) + ", modelled" * self.is_modelled),
            ("spills", f"to {disk}" + " or host memory" * (self.device != "cpu") if self.disk_bytes else "nothing"),
            *[("traffic", moved.partition(", ")[0] if self.device != "cpu" else moved)] * bool(self.disk_bytes),
            ("plain PyTorch", format_size(self.plain_bytes)),
            *((f"  {name}", format_size(nbytes)) for name, nbytes in self.plain_parts.items()),
            ("largest operation", f"{format_size(self.largest_operation_bytes)}: {self.largest_operation}"),
            ("least limit", f"{format_size(self.least_bytes)}, for {self.least_operation}"),
            ("largest batch", f"{self.largest_batch:,}{unit}, or {self.largest_unspilled_batch:,} without spilling"),
        ]
        if self.epoch_seconds is not None:
            rows.append(("an epoch", _about(self.epoch_seconds)))
        if self.packed_epoch_seconds is not None:
            cost = f"an epoch in {_about(self.packed_epoch_seconds)}, for {format_size(self.pack_bytes or 0)} of disk"
            rows.append(("packing", f"{'pays' if self.packing_pays else 'does not pay'}: {cost}"))
        rows += self.scaling.rows() if self.scaling else []
        if self.samples_seen < self.samples:
            rows.append(("note", f"planned for the largest of {self.samples_seen:,} samples, out of {self.samples:,}"))
        if self.is_modelled:
            rows.append(("note", f"modelled from the {self.device}'s published figures; nothing has run on one"))
        if self.real_step_reason:
            rows.append(("note", f"planned from one real step ({self.real_step_reason})"))
        return "\n".join(f"{name:<18} {value}" for name, value in rows)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the time of a step against the limit. The file's suffix gives the format."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError('Drawing a plan needs matplotlib: pip install "outsize[plot]"') from None
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot([limit / GIB for limit, _ in self.curve], [seconds for _, seconds in self.curve], marker=".")
        marks = {"least limit": (self.least_bytes, "C3"), "plain PyTorch": (self.plain_bytes, "grey")}
        for name, (nbytes, colour) in marks.items():
            axes.axvline(nbytes / GIB, color=colour, linestyle="--", label=f"{name}: {format_size(nbytes)}")
        if self.least_bytes <= self.limit_bytes <= self.curve[-1][0]:
            label = f"your limit: {format_size(self.limit_bytes)}"
            axes.plot(self.limit_bytes / GIB, self.seconds_per_step, "o", color="C1", label=label)
        axes.set(
            xlabel="Memory limit (GiB)",
            ylabel=f"Seconds a step, {'modelled' if self.is_modelled else 'predicted'}",
            xlim=(0, None),
        )
        axes.set_ylim(0, 1.15 * max(seconds for _, seconds in self.curve))
        axes.legend(loc="lower center")
        figure.savefig(path, dpi=150)


def _about(seconds: float) -> str:
    return f"about {seconds:.2g} s" if seconds < 10 else f"about {seconds:,.0f} s"
