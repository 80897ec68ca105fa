"""Bits as the values that they stand for, and back."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

# Multiplying eight bytes of 0 or 1 by this gathers them in the top byte, the first one lowest.
_GATHER = 0x0102040810204080


def pack_bits(flags: Tensor) -> Tensor:
    """Eight to a byte along the last dimension."""
    padded = F.pad(flags, (0, -flags.shape[-1] % 8)).contiguous()
    return ((padded.view(torch.int64) * _GATHER) >> 56).to(torch.uint8)


def unpack_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """As zeros and ones."""
    return _table(dtype, bits.device).index_select(0, bits.int().flatten()).view(*bits.shape[:-1], -1)


@functools.cache
def _table(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1).to(dtype)
