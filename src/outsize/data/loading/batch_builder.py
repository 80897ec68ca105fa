"""What has to be done for a batch, wherever it is done."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from outsize.data.affines import ahead_of
from outsize.data.arrays import read_in
from outsize.data.buffers import Buffers
from outsize.data.collating import Collation, Mismatch, unstacked
from outsize.data.errors import DataError
from outsize.data.loading.sample_cache import SampleCache, SharedSample
from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard
from outsize.data.loading.steps import Failure, SeedKeys, Step, StepTime
from outsize.data.monai_masks import require_moved_alike
from outsize.data.order import Indices
from outsize.data.padding import why_not_padded
from outsize.data.samples import copied

Runner = Callable[[list[Step], list[Any], SeedKeys], tuple[list[Any], list[StepTime]]]


@dataclass
class BatchRequest:
    """One batch to be made.

    Attributes:
        indices: Its samples' places in the source.
        positions: Their places in the epoch.
        given: The samples, if they come from a stream.
        slots: Where the samples are shared with other batches, if they are echoed.
        seconds: What the stream took to give them.
    """

    epoch_key: str
    number: int
    indices: Indices
    positions: Sequence[int]
    given: list[Any] | None = None
    slots: list[SharedSample] | None = None
    seconds: float = 0.0
    is_stand_in: bool = False

    def sharded(self, data_shard: DataShard) -> "BatchRequest":
        offsets = data_shard.offsets(self.number, self.indices)
        taken = offsets.tolist() or [0]
        return replace(
            self,
            indices=self.indices[offsets] if len(offsets) else data_shard.stand_in(self.indices),
            positions=[self.positions[at] for at in taken],
            given=self.given and [self.given[at] for at in taken],
            slots=[self.slots[at] for at in taken] if self.slots and len(offsets) else None,
            is_stand_in=not len(offsets),
        )


@dataclass
class SampleGroup:
    """Some of a batch's samples, after the first `done` steps."""

    keys: SeedKeys
    values: list[Any]
    slots: list[SharedSample] | None
    done: int = 0
    spent: list[StepTime] = field(default_factory=list)


@dataclass
class BuiltBatch:
    """A batch. It has no `content` if all its samples were skipped.

    Attributes:
        seconds: What each stage spent on it, in any worker.
        own_seconds: What `batch_transform` did.
    """

    samples: int
    content: list[Any] = field(default_factory=list)
    copies: list[Callable[[], None]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    own_seconds: float = 0.0
    stage_of_copies: str = "collating"
    number: int = 0
    is_stand_in: bool = False
    is_fed: bool = False
    indices: Sequence[int] | Indices = ()


class BatchBuilder:
    """The steps from indices to a batch, for one loader's settings.

    Attributes:
        steps: For each sample. The first reads it.
        collate: The user's `collate_fn`.
        take: Makes a whole batch in one call, in place of all steps.
    """

    def __init__(self, settings: Settings, kept: SampleCache) -> None:
        # Never `if transform`: that takes the length of MONAI's `Compose`, which then replaces its generators.
        samples, transform = settings.samples, settings.transform
        self.settings, self._kept, self._padding = settings, kept, samples.padding
        is_for_gpu = settings.device is not None and settings.device.type == "cuda"
        self.buffers = Buffers(pinned=is_for_gpu and torch.backends.cuda.is_built())
        read: Callable[[Any], Any] = samples.read or _itself
        if transform is not None and not samples.is_foreign:
            read = functools.partial(_then, read, read_in if samples.records else copied)
        self.steps = [Step("reading", read, is_foreign=samples.is_foreign)]
        if (records := samples.records) and records.is_random:
            self.steps.append(Step("decoding", records.shaped, takes_seed=not settings.is_evaluating))
        if transform is not None:
            self.steps.append(Step("transforming", ahead_of(settings.batch_transform, transform), is_foreign=True))
        self.collate = None if settings.collate_fn is None else Step("collating", settings.collate_fn, is_foreign=True)
        is_plain = transform is None and not (self.collate or settings.are_batches or settings.echo > 1)
        self.take = samples.take if is_plain else None

    def split(self, request: BatchRequest, start: int, size: int, stop: int | None = None) -> list[SampleGroup]:
        indices, positions = request.indices.tolist()[:stop], request.positions
        values = indices if request.given is None else request.given[:stop]
        spans = [slice(at, min(at + size, len(indices))) for at in range(start, len(indices), size)]
        return [
            SampleGroup(
                SeedKeys(request.epoch_key, indices[s], positions[s]), values[s], request.slots and request.slots[s]
            )
            for s in spans
        ]

    def advance(self, part: SampleGroup, count: int, run: Runner) -> None:
        """Take the part through some of the next `count` steps."""
        if part.done == 0 and (part.slots or self._kept.most_bytes):
            part.values, part.done = [self._read_once(part, at, run) for at in range(len(part.values))], 1
            return
        part.values, spent = run(self.steps[part.done : part.done + count], part.values, part.keys)
        part.done += count
        part.spent += spent

    def _read_once(self, part: SampleGroup, at: int, run: Runner) -> Any:
        index = part.keys.indices[at]

        def read() -> Any:
            (sample,), spent = run(self.steps[:1], [index], SeedKeys(part.keys.epoch_key, [index], [index]))
            part.spent += spent
            return sample

        if (sample := self._kept.samples.get(index)) is None:
            sample = part.slots[at].get(read) if part.slots else read_in(read())
            if self._kept.most_bytes:
                self._kept.offer(index, sample)
        may_be_changed = self.settings.transform is not None or self.collate or self.settings.are_batches
        return copied(sample) if may_be_changed and type(sample) is not Failure else sample

    def take_whole(self, request: BatchRequest) -> BuiltBatch | None:
        """`None` if a sample is amiss. Going through them one by one then tells which."""
        assert self.take
        started = time.perf_counter()
        try:
            batch = self.take(request.indices)
        except DataError:
            return None
        return BuiltBatch(
            len(request.indices), [batch], seconds={"reading": time.perf_counter() - started}, indices=request.indices
        )

    def put_together(self, request: BatchRequest, parts: list[SampleGroup], run: Runner) -> BuiltBatch:
        made, samples, indices = BuiltBatch(len(request.indices)), [], []
        made.seconds["reading"] = request.seconds
        for part in parts:
            for stage, seconds, _ in part.spent:
                made.seconds[stage] += seconds
            for index, value in zip(part.keys.indices, part.values, strict=True):
                if type(value) is Failure:
                    made.skipped.append(self._skip_or_raise(index, value))
                else:
                    samples.append(value)
                    indices.append(index)
        if samples and self.settings.transform is not None:
            require_moved_alike(samples[0])
        made.indices, started = indices, time.perf_counter()
        if samples and self.collate:
            keys = SeedKeys(request.epoch_key, indices[:1], [request.number])
            samples = read_in(samples) if self.settings.samples.records else samples
            # `list` and `unstacked` ask for the samples as they are.
            if self._padding and self.settings.collate_fn not in (list, unstacked) and not why_not_padded(samples[0]):
                samples = self._padding.applied(samples)
            made.content, _ = run([self.collate], [samples], keys)
            if type(failure := made.content[0]) is Failure:
                raise failure.error
        elif samples:
            collation = self._collation(samples, indices)
            made.content, made.copies = [collation.batch], collation.copies
            made.stage_of_copies = "reading" if collation.reads else "collating"
        made.seconds["collating"] += time.perf_counter() - started
        return made

    def _collation(self, samples: list[Any], indices: Sequence[int]) -> Collation:
        source = self.settings.samples
        try:
            return Collation(samples, self.buffers, self._padding, are_batches=self.settings.are_batches)
        except Mismatch as mismatch:
            names = " and ".join(dict.fromkeys(source.name(indices[at]) for at in (0, mismatch.other)))
            fix = "Give `data.open` a `size` to resize them, or `pad`" if source.records else "Give them one shape"
            raise DataError(
                f"The samples {names} cannot be stacked into a batch: {mismatch.reason}. {fix}, use batch_size=1, "
                "or give a `collate_fn`, such as `outsize.data.unstacked`."
            ) from None

    def _skip_or_raise(self, index: int, failure: Failure) -> str:
        error, sample = failure.error, f"sample {self.settings.samples.name(index)}"
        if self.settings.on_error == "skip" and not isinstance(error, MemoryError | ImportError):
            return str(error) if isinstance(error, DataError) else f"{sample}: {type(error).__name__}: {error}"
        error.add_note(f"This happened while {failure.stage} {sample}.")
        if isinstance(error, DataError):
            error.add_note(
                'To go on without such samples, give a Loader on_error="skip", or `outsize pack` --skip-bad.'
            )
        raise error


def _itself(sample: Any) -> Any:
    return sample


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any], value: Any) -> Any:
    return second(first(value))
