"""Other inputs like an example, and which of its sizes a model lets vary."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.frameworks import framework_of
from outsize.serving import batch_trees


def resized(example: Any, sizes: dict[int, int]) -> Any:
    """Made of the example's own values, so that token ids stay valid. The dimensions are the first tensor's."""
    first, generator = batch_trees.tensors_of(example)[0], torch.Generator().manual_seed(0)
    picks = {dim: torch.randint(first.shape[dim], [size], generator=generator) for dim, size in sizes.items()}

    def resize(tensor: Tensor) -> Tensor:
        for dim in dims_shared_with(first, tensor, picks):
            tensor = tensor.index_select(dim, picks[dim].to(tensor.device))
        return tensor

    return batch_trees.map_tensors(resize, example)


def dims_shared_with(first: Tensor, tensor: Tensor, dims: Collection[int]) -> list[int]:
    return [dim for dim in dims if dim < tensor.dim() and tensor.shape[dim] == first.shape[dim]]


def varied(example: Any) -> Any:
    """With other values, so that a branch on one, or an example of zeros, hides nothing."""
    generator = torch.Generator().manual_seed(0)

    def vary(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or (tensor.any() and torch.equal(tensor, tensor.round())):
            return tensor  # Ids, counts or a mask.
        noise = torch.rand(tensor.shape, generator=generator).to(tensor)
        return tensor * (0.5 + noise) if tensor.any() else noise

    return batch_trees.map_tensors(vary, example)


def free_dims(forward: Callable[[Any], Any], example: Any, model: Any) -> list[int]:
    """Besides the batch's: those that the model also takes at twice their size, alone or with those of equal size."""
    shape = batch_trees.tensors_of(example)[0].shape

    def takes(dims: list[int]) -> bool:
        try:
            outputs = forward(resized(example, {dim: 2 * shape[dim] for dim in dims}))
        except MemoryError:
            raise
        except Exception:
            return False
        return all(each.shape[:1] == shape[:1] for each in batch_trees.tensors_of(outputs)[:1])

    declared = (framework_of(model).declared_input(model) or [None])[0]  # It may take others all the same.
    is_declared = isinstance(declared, tuple) and len(declared) == len(shape)
    dims = [dim for dim in range(1, len(shape)) if not (declared and is_declared and declared[dim])]
    alike = {dim: [other for other in dims if shape[other] == shape[dim]] for dim in dims}
    return [dim for dim in dims if takes([dim]) or (len(alike[dim]) > 1 and takes(alike[dim]))]
