"""What a loader did."""

from dataclasses import dataclass, field

from outsize.memory.sizes import format_size
from outsize.runtime.notebooks import ShownAsPrinted


@dataclass(frozen=True, kw_only=True)
class LoaderReport(ShownAsPrinted):
    """The totals of a loader, over all its epochs.

    Attributes:
        batches: How many it has given.
        samples: How many were in them.
        seconds: The time that its loops took, with what the caller did in them.
        waited: The seconds that the caller waited for batches, split by the stages that worked on those.
        threads: In use at the end. Those that only feed a process are among them.
        processes: In use at the end.
        kept_bytes: The samples that are kept in RAM.
        cache_hits: The reads that the source's disk cache answered, out of `cache_reads`.
        cache_reads: The reads that the cache was asked for.
        fed: How many of the batches came from feeders.
        skipped: How many bad samples were left out.
        errors: What was wrong with the first hundred of them.
        notes: Why work was not done in the background.
    """

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: dict[str, float] = field(default_factory=dict)
    threads: int = 0
    processes: int = 0
    kept_bytes: int = 0
    cache_hits: int = 0
    cache_reads: int = 0
    fed: int = 0
    skipped: int = 0
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def waited_seconds(self) -> float:
        """The sum of `waited`."""
        return sum(self.waited.values())

    def __str__(self) -> str:
        waited = self.waited_seconds
        stages = sorted(self.waited.items(), key=lambda item: -item[1])
        shares = ", ".join(f"{part / waited:.0%} {stage}" for stage, part in stages if part > waited / 50)
        counts = {"thread": self.threads, "process": self.processes}
        workers = [f"{n} {kind}{('s' if kind == 'thread' else 'es') * (n > 1)}" for kind, n in counts.items() if n]
        rows = [
            ("data", f"{self.samples:,} samples in {self.batches:,} batches"),
            ("waited", f"{waited:.1f} s of {self.seconds:.1f} s" + f": {shares}" * bool(shares)),
            ("workers", " and ".join(workers) or "none"),
        ]
        if self.fed:
            rows.append(("from feeders", f"{self.fed:,} batches"))
        if self.kept_bytes:
            rows.append(("kept in RAM", format_size(self.kept_bytes)))
        if self.cache_reads:
            rows.append(("disk cache", f"answered {self.cache_hits:,} of {self.cache_reads:,} reads"))
        if self.skipped:
            rows.append(("skipped", f"{self.skipped:,}, the first: {self.errors[0]!r}"))
        return "\n".join(f"{name:<12} {value}" for name, value in [*rows, *(("note", note) for note in self.notes)])
