"""What datasets inside other datasets keep: their classes, their padding, and the middle crop of a validation."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from outsize.data.classes import Renumbering, declared_classes
from outsize.data.errors import DataError, some
from outsize.data.formats.boxes import Annotated
from outsize.data.padding import Padding
from outsize.data.records import Records
from outsize.runtime.reachable import objects_in


def classes_of(dataset: Any) -> list[str] | None:
    """The names of its targets 0, 1, 2 and so on, also through torch's `Subset` and `ConcatDataset`."""
    if own := declared_classes(dataset):
        return own
    return max(filter(None, map(classes_of, _parts(dataset))), key=len, default=None)


def classes_within(dataset: Any) -> list[list[str]]:
    """Its own, or else those of each dataset that it holds."""
    if own := classes_of(dataset):
        return [own]
    held = (each.value for each in objects_in(dataset) if hasattr(type(each.value), "__getitem__"))
    return [list(names) for names in dict.fromkeys(map(tuple, filter(None, map(declared_classes, held))))]


def records_of(dataset: Any) -> Records | None:
    """The first that it takes samples from unchanged."""
    return dataset if isinstance(dataset, Records) else next(filter(None, map(records_of, _parts(dataset))), None)


def has_boxes(dataset: Any) -> bool:
    return isinstance(getattr(records_of(dataset), "reader", None), Annotated)


def padding_of(dataset: Any) -> Padding | None:
    """That which any `Records` in it were opened with."""
    found = [each.value.padding for each in objects_in(dataset) if isinstance(each.value, Records)]
    if not (paddings := list(filter(None, found))):
        return None
    return paddings[0]._replace(multiple=math.lcm(*(each.multiple for each in paddings)))


def with_one_numbering(dataset: Any) -> Any:
    """The parts of a `ConcatDataset` may each have numbered their own classes."""
    if not (parts := _parts(dataset)) or declared_classes(dataset):
        return dataset
    if len(parts) == 1 or not (classes := classes_of(dataset)):
        return _rebuilt(dataset, with_one_numbering)
    try:
        return numbered_as(dataset, classes)
    except DataError:
        lists = " and ".join(dict.fromkeys(f"[{some(each)}]" for part in parts for each in classes_within(part)))
        raise DataError(
            f"The parts of the ConcatDataset have the classes {lists}, so one number would mean several. "
            "Give them all the same list, as in `data.open(path, classes=...)`."
        ) from None


def numbered_as(dataset: Any, classes: list[str], *, is_whole: bool = True) -> Any:
    """The dataset with those classes: itself if it has them, and otherwise a view. It is never changed.

    Args:
        is_whole: All its samples are used. Otherwise an unknown class is an error only once it is read.
    """
    if isinstance(dataset, Records):
        return dataset.numbered_as(classes, is_whole=is_whole)
    own = declared_classes(dataset)
    if not own and _parts(dataset):
        is_whole = is_whole and type(dataset) is not Subset
        return _rebuilt(dataset, lambda part: numbered_as(part, classes, is_whole=is_whole))
    for names in classes_within(dataset):
        renumbering = Renumbering(dict(enumerate(names)), classes)
        if renumbering.changes_nothing:
            continue
        if own and is_whole:
            renumbering.require_known(own)
        if cause := _why_not_renumbered(dataset, is_declared=bool(own)):
            raise renumbering.refusal(cause)
        return _Renumbered(dataset, renumbering)
    return dataset


def cropped_in_the_middle(dataset: Any) -> Any:
    """A loader sees to that itself for `Records` that it is given directly."""
    if isinstance(dataset, Records):
        return dataset.cropped_in_the_middle()
    return _rebuilt(dataset, cropped_in_the_middle)


def _why_not_renumbered(dataset: Any, *, is_declared: bool) -> str | None:
    if not is_declared:
        return f"those classes are of a dataset inside a {type(dataset).__name__}"
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return "it is a stream"
    if hasattr(dataset, "on_epoch_end"):
        return "it gives whole batches"
    return None if getattr(dataset, "target_transform", None) is None else "it has a `target_transform`"


def _parts(dataset: Any) -> list[Any]:
    """A subclass may do anything to its samples, so only torch's own two are seen through."""
    return [dataset.dataset] if type(dataset) is Subset else dataset.datasets if type(dataset) is ConcatDataset else []


def _rebuilt(dataset: Any, change: Callable[[Any], Any]) -> Any:
    changed = list(map(change, parts := _parts(dataset)))
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return dataset
    rebuilt = copy.copy(dataset)
    vars(rebuilt).update({"dataset": changed[0]} if type(dataset) is Subset else {"datasets": changed})
    return rebuilt


class _Renumbered:
    """Another library's dataset, with its targets numbered anew."""

    def __init__(self, dataset: Any, renumbering: Renumbering) -> None:
        self.dataset, self.classes, self._renumbering = dataset, renumbering.wanted, renumbering

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._renumbering(self.dataset[index])
