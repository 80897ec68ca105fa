"""Noticing that a spatial transform of MONAI has moved a mask in another way than its input."""

from collections.abc import Mapping
from typing import Any

from outsize.data.errors import DataError

GIVE_A_CHANNEL = 'Put `EnsureChannelFirstd("target", channel_dim="no_channel")` before it.'


def require_moved_alike(sample: Any) -> None:
    """MONAI takes the first axis for channels, which a mask of class numbers lacks. Its trace tells what it saw."""
    for each in sample[:1] if isinstance(sample, list) else [sample]:  # A list has several patches.
        if isinstance(each, Mapping) and (mask_sizes := _sizes_seen(each.get("target"))):
            for name, size in _sizes_seen(each.get("input")).items():
                if mask_sizes.get(name) == size[1:]:
                    raise DataError(
                        f"MONAI's {name} has taken the mask's first axis for channels, so the mask no longer lies on "
                        f"the input. {GIVE_A_CHANNEL}"
                    )


def _sizes_seen(grid: Any) -> dict[str, tuple[int, ...]]:
    steps = getattr(grid, "applied_operations", ())
    return {step["class"]: tuple(step["orig_size"]) for step in steps if "orig_size" in step}
