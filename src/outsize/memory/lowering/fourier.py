"""An FFT over several dimensions, as one over each in turn."""

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile


def by_dimension(call: Call, nbytes: int) -> Tensor:
    """The real side belongs to the last dimension. Each way to normalise is a product over the dimensions."""
    *others, last = call["dim"]
    if not others:
        raise CannotTile
    is_to_real = call.op.name == "_fft_c2r"
    spectrum: Tensor = call["self"] if is_to_real else call.run(dim=[last])
    for dim in others:
        spectrum = torch.ops.aten._fft_c2c(spectrum, [dim], call["normalization"], call.get("forward", not is_to_real))
    return call.run(self=spectrum, dim=[last]) if is_to_real else spectrum
