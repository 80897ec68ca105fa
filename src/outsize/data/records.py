"""`Records`: what `data.open` gives."""

import copy
import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from outsize.data.arrays import as_tensor, read_in
from outsize.data.classes import Renumbering
from outsize.data.errors import DataError
from outsize.data.formats.boxes import Annotated
from outsize.data.formats.csv_layout import Style
from outsize.data.formats.files import Files
from outsize.data.formats.picking import Picker
from outsize.data.formats.reader import Reader
from outsize.data.order import Indices
from outsize.data.padding import Padding
from outsize.data.shaping import Shaping
from outsize.data.storage.store import Store

_SHAPING = ("size", "random_crop", "spacing", "channels", "channels_last", "raw")


class Records:
    """Samples that are read when they are asked for, as `open` and `pack` give them.

    It has a length and indexing, so it is also a torch dataset.

    Attributes:
        classes: The names of the targets 0, 1, 2 and so on, or `None` if the data does not tell.
    """

    def __init__(
        self,
        store: Store,
        reader: Reader,
        picker: Picker | None,
        shaping: Shaping | None,
        padding: Padding | None,
        classes: list[str] | None,
        style: Style | None = None,
    ) -> None:
        self.store, self.reader, self.padding, self.classes = store, reader, padding, classes
        self.picker, self.shaping, self.style = picker, shaping, style
        self._renumberings: list[Renumbering] = []
        self._crops_in_the_middle = False

    def __len__(self) -> int:
        return len(self.reader)

    def __getitem__(self, index: int) -> Any:
        """Read one sample. A random crop comes from torch's generator here, and in a `Loader` from its own seed."""
        sample = self.read_stable(self._checked(index))
        if self.is_random:
            sample = self.shaped(sample, None if self._crops_in_the_middle else int(torch.randint(2**62, ())))
        return read_in(sample)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} samples{f' of {len(self.classes):,} classes' if self.classes else ''}>"

    def locate(self, index: int) -> str:
        """The file that a sample comes from, and its place in it."""
        return self.reader.locate(self._checked(index))

    def _checked(self, index: int) -> int:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There is no sample {index}: the data has {len(self):,}.")
        return index % len(self)

    # For the loader

    @property
    def is_random(self) -> bool:
        """Whether a sample is cropped anew on each read."""
        return bool(self.shaping and self.shaping.random_crop)

    def read_stable(self, index: int) -> Any:
        """As much of the work as is the same in every epoch, and so can be kept."""
        record, where = self.reader.read(index), self.reader.locate(index)
        sample = (self.picker.pick(record, where) if self.picker else record), where
        return sample if self.is_random else self.shaped(sample)

    def shaped(self, sample: tuple[Any, str], seed: int | None = None) -> Any:
        """The rest of the work. With no seed, a random crop is the largest one in the middle."""
        shaped = self.shaping.shape(*sample, seed) if self.shaping else sample[0]
        for renumbering in self._renumberings:
            shaped = renumbering(shaped if renumbering.changes_nothing else read_in(shaped))
        return shaped

    @property
    def can_take(self) -> bool:
        """Whether `take` works."""
        return hasattr(self.reader, "take") and not (self.padding or (self.shaping and self.shaping.size))

    def take(self, indices: Indices) -> Any:
        """The batch of those samples, read in one go."""
        batch = self.reader.take(indices)  # type: ignore[attr-defined]
        for renumbering in self._renumberings:
            if not renumbering.changes_nothing:
                batch["target"] = renumbering.numbers(batch["target"])
        return {role: as_tensor(rows) for role, rows in batch.items()}

    @property
    def can_be_sent(self) -> bool:
        """Whether a copy of it works in a worker process."""
        return self.store.is_direct and self.reader.is_portable

    @property
    def most_decoded_bytes(self) -> int:
        """The largest that a sample has been before it was resized."""
        return self.shaping.most_bytes if self.shaping else 0

    @property
    def cache_counts(self) -> tuple[int, int]:
        """The reads that the disk cache has answered, and all that it was asked for."""
        return (self.store.cache.hits, self.store.cache.reads) if self.store.cache else (0, 0)

    # For a validation

    def numbered_as(self, classes: list[str], *, is_whole: bool) -> "Records":
        """A view whose targets have the numbers of those classes. With `is_whole`, an unknown class raises now."""
        if self.classes == classes:
            return self
        if isinstance(self.reader, Annotated):
            raise DataError("The boxes have other classes than the training's. Open both with one list of `classes`.")
        own = dict(enumerate(self.classes or ()))
        if not self._renumberings and (numbers := self._stored_numbers(classes)) is not None:
            own = {number: str(number) for number in numbers} if set(map(str, numbers)) <= set(classes) else {}
        elif isinstance(self.reader, Files) and len(self.reader.labels) and not self._renumberings:
            own = {number: own[number] for number in np.unique(self.reader.labels).tolist() if number in own}
        renumbering = Renumbering(own, classes, has_masks=isinstance(self.reader, Files) and self.reader.has_masks)
        if is_whole:
            renumbering.require_known(own.values())
        view = copy.copy(self)
        view.classes, view._renumberings = classes, [*self._renumberings, renumbering]
        return view

    def _stored_numbers(self, classes: list[str]) -> list[int] | None:
        """A label such as 2 is the class of that number, unless all are names of classes, as folders may have."""
        may_be_names = any(name.lstrip("-").isdigit() and name != str(at) for at, name in enumerate(classes))
        return self.reader.stored_numbers() if may_be_names or isinstance(self.reader, Files) else None

    @property
    def opening(self) -> dict[str, Any]:
        """The options of `open` that shape an input. A pack has those that its samples were read with."""
        options = {name: getattr(self.shaping, name) for name in _SHAPING} if self.shaping else {}
        roles = self.picker.roles if self.picker else getattr(self.reader, "roles", {})  # A table may pick itself.
        options |= {"format": "nnunet"} if isinstance(self.reader, Files) and self.reader.has_channel_files else {}
        own = options | ({"input": roles["input"]} if "input" in roles else {})
        return own or getattr(self.reader, "opening", {})

    def only(self, indices: Iterable[int]) -> "Records":
        """A view of some of its files."""
        assert isinstance(self.reader, Files)
        view = copy.copy(self)
        view.reader, view._renumberings = self.reader.inputs_at(map(self._checked, indices)), []
        return view

    def with_origins(self, *, may_crop: bool) -> "Records":
        """A view for predicting, whose images and scans each come with their `origin`."""
        view = copy.copy(self.cropped_in_the_middle())
        if shaping := self.shaping:
            crop = shaping.random_crop if may_crop else None
            view.shaping = dataclasses.replace(shaping, random_crop=crop, notes_origins=True)
        return view

    def cropped_in_the_middle(self) -> "Records":
        """A view whose `random_crop` is not random."""
        if not self.is_random:
            return self
        view = copy.copy(self)
        view._crops_in_the_middle = True
        return view
