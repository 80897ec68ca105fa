"""How `foreach` and fused optimizers group their tensors."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

# A device and a type; the lists of parameters, of gradients and of each state; and the parameters' positions.
OptimizerGroup = tuple[tuple[torch.device, Any], tuple[list[list[Any]], list[int]]]


def regroup_optimizers(regroup: Callable[[OptimizerGroup, bool], Iterator[OptimizerGroup]]) -> None:
    """`foreach` and fused optimizers loop over groups of tensors. Have them loop over what `regroup` makes of each.

    It is also told whether the update has to stay on its device.
    """
    optimizer: Any = torch.optim.Optimizer
    usual = optimizer._group_tensors_by_device_and_dtype

    def grouped(lists: Any, with_indices: bool = False) -> Any:
        groups = usual(lists, with_indices)
        if torch.compiler.is_compiling():
            return groups
        caller = sys._getframe(1)
        is_torchs = str(caller.f_globals.get("__name__")).startswith("torch.optim.")
        must_stay = not is_torchs or caller.f_code.co_name.startswith("_group")  # Adafactor takes all groups first.
        must_stay |= bool(caller.f_locals.get("capturable")) and "fused" not in caller.f_code.co_name
        # Torch would copy these to the host without waiting for them.
        scalars = [caller.f_locals.get(name) for name in ("lr", "grad_scale", "found_inf")]
        must_stay |= any(isinstance(each, torch.Tensor) and not each.is_cpu for each in scalars)
        # Its kernel for the CPU leaves such weights as they are.
        must_stay |= caller.f_code.co_name == "_fused_sgd" and any(dtype.itemsize < 4 for _, dtype in groups)
        return _LazyGroups(groups, lambda: (each for group in groups.items() for each in regroup(group, must_stay)))

    optimizer._group_tensors_by_device_and_dtype = staticmethod(grouped)


class _LazyGroups(dict[Any, Any]):
    """Makes each group only once the loop has updated the one before."""

    def __init__(self, groups: dict[Any, Any], items: Callable[[], Iterator[OptimizerGroup]]) -> None:
        super().__init__(groups)
        vars(self).update(items=items, values=lambda: (value for _, value in items()))
