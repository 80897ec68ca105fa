"""Telling what kind of source a loader was given, and giving all kinds one face."""

import functools
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from outsize.data.arrays import as_tensor, is_numeric
from outsize.data.order import Indices
from outsize.data.padding import Padding
from outsize.data.records import Records
from outsize.data.samples import leaves, map_leaves
from outsize.data.wrappers import padding_of, with_one_numbering


class Indexable(Protocol):
    """A source with a length and indexing."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Chooser(ABC):
    """A source that decides which of its candidates come next."""

    candidates: "Source"

    @abstractmethod
    def choose(self, count: int, ahead: int) -> Indices:
        """For a batch before which the caller will take `ahead` others."""

    @abstractmethod
    def notes_for(self, model: Any) -> list[str]:
        """Be told which model is trained on it. Gives what the user should know of that."""

    @abstractmethod
    def close(self) -> None: ...


Source = Indexable | Iterable[Any] | Callable[[], Iterable[Any]] | Chooser


@dataclass(frozen=True, eq=False)
class Samples:
    """A source, as a loader sees it. It has either `read` or `stream`.

    Attributes:
        take: Makes the batch of some indices in one go.
        is_foreign: Reading runs the user's code.
        is_in_memory: Reading hands out the user's own objects, which may hold tensors that the engine moves.
        are_batches: Each sample is a batch already.
    """

    source: Any
    read: Callable[[int], Any] | None = None
    stream: Callable[[], Iterable[Any]] | None = None
    take: Callable[[Indices], Any] | None = None
    is_foreign: bool = False
    is_in_memory: bool = False
    are_batches: bool = False
    chooser: Chooser | None = None

    @property
    def records(self) -> Records | None:
        return self.source if isinstance(self.source, Records) else None

    @functools.cached_property
    def padding(self) -> Padding | None:
        """That of `data.open`, also behind any wrapper."""
        return padding_of(self.source) if self.records is not None or self.is_foreign or self.stream else None

    def __len__(self) -> int:
        if self.stream:
            raise TypeError("A stream has no length.")
        return len(self.source)

    def name(self, index: int) -> str:
        return f"{index} ({self.records.locate(index)})" if self.records else str(index)


def samples_of(source: Any) -> Samples:
    _refuse_mistakes(source)
    source = with_one_numbering(source)
    if isinstance(source, Chooser):
        return replace(samples_of(source.candidates), chooser=source)
    if _is_pandas(source) or (type(source) in (tuple, dict) and any(map(_is_pandas, _members(source)))):
        source = map_leaves(lambda each: each.to_numpy() if _is_pandas(each) else each, source)
    if isinstance(source, Records):
        return Samples(source, source.read_stable, take=source.take if source.can_take else None)
    if is_columns(source) or _is_array(source) or type(source) is TensorDataset:
        columns = _Columns(source.tensors if type(source) is TensorDataset else source)
        take = columns.take if all(type(a) is Tensor or _has_numbers(a) for a in columns.arrays) else None
        has_tensors = any(isinstance(array, Tensor) for array in columns.arrays)
        return Samples(columns, columns.__getitem__, take=take, is_in_memory=has_tensors)
    if type(source) in (list, tuple, range, dict):
        return Samples(source, source.__getitem__, is_in_memory=True)
    is_keras = any(kind.__name__ == "PyDataset" for kind in type(source).__mro__)
    if is_keras and source.num_batches is None:
        return Samples(source, stream=source.__iter__, are_batches=True)
    if is_keras:
        sized = source if hasattr(source, "__len__") else _Counted(source)
        return Samples(sized, functools.partial(operator.getitem, source), is_foreign=True, are_batches=True)
    has_own_indexing = not isinstance(source, IterableDataset) or type(source).__getitem__ is not _NO_INDEXING
    if hasattr(source, "__len__") and hasattr(source, "__getitem__") and has_own_indexing:
        return Samples(source, functools.partial(operator.getitem, source), is_foreign=True)
    if isinstance(source, Iterable) or callable(source):
        return Samples(source, stream=source.__iter__ if isinstance(source, Iterable) else source)
    raise TypeError(
        "The data needs a length and indexing, as a list or a torch Dataset has, or has to be a stream, such as a "
        f"generator function. An object of type {type(source).__name__} will not do."
    )


_NO_INDEXING = IterableDataset.__getitem__


def _refuse_mistakes(source: Any) -> None:
    if isinstance(source, str | bytes | os.PathLike):
        raise TypeError(f"The data is a path. Write outsize.data.open({os.fspath(source)!r:.80}).")
    if type(source).__module__.startswith("pyspark."):
        raise TypeError("The data is Spark's. Give the job None for it, and call outsize.spark.fit(job, dataframe).")
    if isinstance(source, DataLoader):
        raise TypeError("The data is a DataLoader. Pass its `.dataset`, or use an outsize.Loader.")
    if isinstance(source, Iterator) and not isinstance(source, IterableDataset) and not hasattr(source, "__getitem__"):
        raise TypeError(
            "The data is an iterator, which gives one epoch only. It needs a length and indexing, or has to start "
            "anew: pass the generator function itself, or `lambda: samples(...)`."
        )


def _is_pandas(value: Any) -> bool:
    """Its indexing goes by labels and columns, and not by rows."""
    return type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "to_numpy")


def _members(source: Any) -> Iterable[Any]:
    """And theirs, as Keras's several inputs are."""
    for member in source.values() if isinstance(source, dict) else source:
        yield from member.values() if type(member) is dict else member if type(member) in (list, tuple) else [member]


def is_columns(source: Any) -> bool:
    """A tuple of arrays, or a dict of them by name. One of them may be several, as Keras's inputs are."""
    if type(source) is dict and all(isinstance(key, str) for key in source):
        source = tuple(source.values())
    if type(source) is not tuple or not source:
        return False
    # Samples would all have one form.
    forms = {tuple(each) if type(each) is dict else _is_array(each) or type(each) for each in source}
    return all(map(_is_array, leaves(source) if len(source) in (2, 3) and len(forms) > 1 else source))


def _is_array(value: Any) -> bool:
    is_hdf5 = type(value).__module__.startswith("h5py") and hasattr(value, "shape")
    return (isinstance(value, np.ndarray | Tensor) or is_hdf5) and value.ndim > 0


def _has_numbers(array: Any) -> bool:
    return isinstance(array, np.ndarray) and is_numeric(array)


class _Columns:
    """Arrays whose rows are the samples."""

    def __init__(self, tree: Any) -> None:
        self._tree, self.arrays = tree, list(leaves(tree))
        if len({len(array) for array in self.arrays}) > 1:
            raise ValueError(
                f"The arrays have {', '.join(str(len(array)) for array in self.arrays)} rows. Each needs one row for "
                "each sample. If they are the samples themselves, put them in a list."
            )
        self._batch_tree = list(tree) if type(tree) is tuple else tree

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> Any:
        return map_leaves(lambda array: array[index], self._tree)

    def take(self, indices: Indices) -> Any:
        return map_leaves(lambda array: _rows(array, indices), self._batch_tree)


def _rows(array: Any, indices: Indices) -> Tensor:
    if isinstance(array, Tensor):
        return (
            array.index_select(0, torch.from_numpy(indices).to(array.device))
            if array.is_contiguous()
            else array[indices]
        )
    return as_tensor(array.take(indices, 0) if array.flags.c_contiguous else np.ascontiguousarray(array[indices]))


class _Counted:
    """A Keras `PyDataset` that states `num_batches` in place of a length."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.on_epoch_begin, self.on_epoch_end = dataset.on_epoch_begin, dataset.on_epoch_end

    def __len__(self) -> int:
        return int(self._dataset.num_batches)
