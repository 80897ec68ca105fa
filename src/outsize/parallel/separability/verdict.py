"""Whether the loss of a batch can be had from those of its parts, and how, as trials have shown."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.errors import RankError
from outsize.parallel.separability import counting
from outsize.parallel.separability.counting import SAMPLES, STATED, SUM
from outsize.parallel.separability.trial import NOT_PLAIN, Gradient, Record, Trial, corner

_MIXING = "the model's first outputs change with the batch's other samples"
_STATE = "the model or the loss keeps state that follows the data"
_EMBEDDING = "an embedding has `max_norm` or `scale_grad_by_freq`"
_NOT_A_MEAN = "the loss is not one mean or sum over the samples"
_UNSEEN = "autograd does not show how the loss comes from the model's outputs"
# Two counts whose shares differ by less give the same gradient, to the rounding of single precision.
_SAME_SHARE = 1e-5


@dataclass(frozen=True)
class Separability:
    """What trials have shown. It is plain data.

    Attributes:
        counts: Those by which the parts' losses add up to the whole's, the best first. `None` if no trial could tell.
        model_fault: Why the model cannot run on a part, if it cannot.
        loss_fault: Why there are no `counts`.
        dims: For each argument of the loss, the dimension of its samples. `None` if they cannot be gathered.
        divisors: The counts that the loss works out itself, and may keep from falling below 1.
        constants: What a `SUM` is divided by.
        seen: The names of all counts that were there.
        sites: The places in the code that the trials have tried.
    """

    counts: list[str] | None = None
    model_fault: str | None = None
    loss_fault: str | None = None
    dims: list[int | None] | None = None
    divisors: list[str] = field(default_factory=list)
    constants: dict[str, float] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)
    sites: list[int] = field(default_factory=list)

    @property
    def fault(self) -> str | None:
        return self.model_fault or (self.loss_fault if self.counts == [] else None)

    @property
    def wanted(self) -> list[str]:
        """The counts that `shares` needs of each part."""
        return [SAMPLES, *(self.counts or ()), *(self.constants if SUM in (self.counts or ()) else ())]

    def merged(self, other: "Separability") -> "Separability":
        """What holds in the light of both. Each of the two has to have come from a trial."""
        counts = self.counts if other.counts is None else other.counts
        if self.counts is not None and other.counts is not None:
            counts = [name for name in dict.fromkeys(self.counts + other.counts) if self._allows(name)]
            counts = [name for name in counts if other._allows(name)]
            counts *= bool(self.counts and other.counts)
        return Separability(
            counts=counts,
            model_fault=self.model_fault or other.model_fault,
            loss_fault=self.loss_fault or other.loss_fault or _NOT_A_MEAN * (counts == []) or None,
            dims=self.dims if self.dims == other.dims else None,
            divisors=sorted({*self.divisors, *other.divisors}),
            constants=self.constants | other.constants,
            seen=sorted({*self.seen, *other.seen}),
            sites=sorted({*self.sites, *other.sites}),
        )

    def _allows(self, name: str) -> bool:
        return name in (self.counts or ()) or name not in self.seen

    def settled(self) -> "Separability":
        """For a step that cannot be taken again. Beside a count that is stated or seen, the samples match by chance."""
        counts = self.counts or []
        surest = [STATED] if STATED in counts else [name for name in counts if name != SAMPLES]
        return replace(self, counts=surest or self.counts)

    def shares(self, parts: Sequence[Mapping[str, float]], sites: set[int]) -> list[float] | None:
        """Of each part in the whole. `None` where the trials leave that in doubt for this batch."""
        real = [part for part in parts if part[SAMPLES]]
        counts = [name for name in self.counts or () if any(name in part for part in real)]
        if not counts or not all(name in part for name in counts for part in real):
            return None
        if counts != [STATED] and not sites.issubset(self.sites):
            return None
        if any(part[name] == 1 for name in counts if name in self.divisors for part in real):
            return None
        if SUM in counts and any(part.get(n, v) != v for n, v in self.constants.items() for part in real):
            return None
        best, *others = [counting.shares_by(name, parts) for name in counts]
        agree = all(
            abs(a - b) <= _SAME_SHARE * max(a, b) + 1e-7 for each in others for a, b in zip(best, each, strict=True)
        )
        return best if agree else None


def agreed(group: Communicator, own: Separability | None, before: Separability | None = None) -> Separability | None:
    """What holds by every process's trial, and by the earlier ones. All call it together."""
    said = group.gather(own and asdict(own), "comparing trials")
    trials = [each for each in (before, *(Separability(**each) for each in said if each)) if each]
    return functools.reduce(Separability.merged, trials) if trials else None


Forward = Callable[[Any, Trial], tuple[Tensor, Any]]


def tried(
    forward: Forward,
    models: Sequence[nn.Module],
    batches: Sequence[tuple[Any, int]],
    leaving_no_trace: Callable[[], AbstractContextManager[Callable[[], object]]],
) -> Separability | None:
    """Run both passes of a trial here. `None` if there are too few rows to tell.

    Args:
        forward: Gives a batch's loss and its stated count.
        batches: Some rows and the first of those, each with their number.
        leaving_no_trace: Gives a function that seeds the random numbers.
    """
    records: list[Record] = []
    losses_after: list[float | None] = []
    for batch, samples in batches:
        try:
            with leaving_no_trace() as reseed:
                with Trial(models, next(iter(records), None)).running() as trial:
                    records.append(trial.record(*_with_samples(forward(batch, trial), samples)))
                if trial.has_counted_rows:
                    return Separability(model_fault=_EMBEDDING)
                del trial
                reseed()
                losses_after.append(_loss_or_none(forward, models, batches[0][0]))
        except (MemoryError, RankError):
            raise
        except Exception as error:  # If the whole batch fails too, the step itself says so.
            return Separability(model_fault=f"{samples} of the samples alone give {error!r:.120}")
    found = judged(*records)
    if found and not _is_same_loss(*losses_after):
        return replace(found, model_fault=_STATE)
    return found


def _with_samples(result: tuple[Tensor, Any], samples: int) -> tuple[Tensor, int, Any]:
    return result[0], samples, result[1]


def _loss_or_none(forward: Forward, models: Sequence[nn.Module], batch: Any) -> float | None:
    """Of a further pass, which shows whether the one before has left something in a queue or a recurrent state."""
    try:
        return float(forward(batch, Trial(models))[0].detach())
    except RankError:
        raise
    except (RuntimeError, ValueError, IndexError):
        return None


def _is_same_loss(a: float | None, b: float | None) -> bool:
    return a == b if a is None or b is None else math.isclose(a, b, rel_tol=1e-5) or not math.isfinite(a + b)


def judged(whole: Record, part: Record) -> Separability | None:
    """`None` if the part is not smaller than the whole."""
    if not 0 < part["counts"][SAMPLES] < whole["counts"][SAMPLES]:
        return None
    both = {name: (count, whole["counts"][name]) for name, count in part["counts"].items() if name in whole["counts"]}
    if whole["gradients"] is None or part["gradients"] is None:
        counts: list[str] | None = [STATED] * (STATED in both)
    else:
        counts = _matching_counts(whole["gradients"], part["gradients"], both)
    if counts and whole["balanced"] and part["balanced"]:
        balanced = _matching_counts(whole["balanced"], part["balanced"], both)
        counts = counts if balanced is None else [name for name in counts if name in balanced]
    if not all(_are_close(sums, whole["statistics"].get(name, sums)) for name, sums in part["statistics"].items()):
        counts = []
    # Of those that are taken for each sample, the whole has more.
    selects = len(part["selections"]) == len(whole["selections"]) and part["selections"] != whole["selections"]
    if selects or 0 < part["kinks"] == whole["kinks"]:
        counts = []
    return Separability(
        counts=counts,
        model_fault=_model_fault(whole, part),
        loss_fault=(_UNSEEN if part["gradients"] is None else _NOT_A_MEAN) if counts == [] else None,
        dims=_sample_dims(whole, part),
        divisors=[name for name in both if counting.is_a_division(name) and both[name] != both[SAMPLES]],
        constants={name: a for name, (a, b) in both.items() if a == b and counting.is_a_division(name)},
        seen=sorted(both) if counts is not None else [],
        sites=part["sites"] if counts else [],
    )


def _model_fault(whole: Record, part: Record) -> str | None:
    for large, small in zip(whole["outputs"], part["outputs"], strict=False):
        if large.shape != small.shape and (values := corner(large, small)) is not None and not _is_close(values, small):
            return _MIXING
    for sums, own in zip(whole["buffers"], part["buffers"], strict=False):
        if sums[0] == own[0] and not _are_close(sums, own, 1e-6):
            return _STATE
    return None


def _matching_counts(
    whole: list[Gradient], part: list[Gradient], both: dict[str, tuple[float, float]]
) -> list[str] | None:
    """Those whose ratio is the factor between the two passes' gradients."""
    pairs = [(large["values"], small["values"], small["is_penalty"]) for large, small in zip(whole, part, strict=False)]
    has_penalty = any(is_penalty for *_, is_penalty in pairs)
    if any(corner(large, small) is None for large, small, _ in pairs) or (has_penalty and len(whole) != len(part)):
        return []
    own, rest = (sum(_size(each["values"]) for each in one if not each["is_penalty"]) for one in (part, whole))
    inside = sum(_size(corner(large, small)) for large, small, is_penalty in pairs if not is_penalty)
    if inside and own == 0:
        return []
    if not (math.isfinite(own + rest) and own and rest > inside * (1 + 1e-6)):  # Only some of the rows count at all.
        return None
    ratios = {name: a / b for name, (a, b) in both.items() if b and a != b} | ({} if has_penalty else {SUM: 1.0})
    if 1.0 not in ratios.values() and STATED in both and both[STATED][0] == both[STATED][1]:
        return None
    errors = {
        ratio: max(
            _error(corner(large, small), small * (1 if is_penalty else ratio)) for large, small, is_penalty in pairs
        )
        for ratio in set(ratios.values())
        if math.isclose(ratio, inside / own, rel_tol=0.1)
    }
    return sorted((name for name in ratios if errors.get(ratios[name], 2) <= 1), key=lambda name: errors[ratios[name]])


def _sample_dims(whole: Record, part: Record) -> list[int | None] | None:
    if whole["arguments"] is None or part["arguments"] is None or len(whole["arguments"]) != len(part["arguments"]):
        return None
    # What reaches the loss past its arguments, such as an auxiliary loss that the model keeps, cannot be gathered.
    if not all(each["is_argument"] or each["is_penalty"] for each in part["gradients"] or ()):
        return None
    dims: list[int | None] = []
    for large, small in zip(whole["arguments"], part["arguments"], strict=True):
        if not (isinstance(large, Tensor) and isinstance(small, Tensor)):
            if type(large) is not type(small) or large != small or small == NOT_PLAIN:
                return None
            dims.append(None)
            continue
        if (values := corner(large, small)) is None or not _is_close(values, small):
            return None
        dims += [at for at, size in enumerate(small.shape) if size != large.shape[at]] or [None]
    return dims if len(dims) == len(part["arguments"]) else None


def _are_close(sums: list[float], others: list[float], tolerance: float = 1e-2) -> bool:
    return all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(sums, others, strict=True))


def _is_close(a: Tensor, b: Tensor) -> bool:
    if not b.is_floating_point():
        return torch.equal(a, b)
    return _error(*(each.nan_to_num(0, 0, 0) for each in (a, b))) <= 1


def _error(a: Tensor | None, b: Tensor) -> float:
    """As a multiple of what rounding may cause. Summed, so that a few flips at a kink of the loss do not count."""
    assert a is not None
    allowed = {torch.float64: 1e-6, torch.float32: 1e-4 if b.is_cpu else 2e-3}.get(b.dtype, 3e-2)
    return _size(a - b) / (allowed * max(_size(a), _size(b)) or 1)


def _size(tensor: Tensor | None) -> float:
    assert tensor is not None
    return float(tensor.abs().sum(dtype=torch.promote_types(tensor.real.dtype, torch.float32)))
