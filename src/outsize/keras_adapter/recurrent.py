"""The weights of Keras's recurrent layers, in the form that torch's fused kernels take."""

from typing import Any

import torch
from torch import Tensor, nn

from outsize.nn.recurrent import Recurrent

_KERNELS = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn_tanh"}


def weights_of(layer: Any, features: int) -> Recurrent | None:
    is_both_ways = type(layer).__name__ == "Bidirectional"
    parts = [layer.forward_layer, layer.backward_layer] if is_both_ways else [layer]
    if not isinstance(layer, nn.Module) or type(parts[0]).__name__ not in _KERNELS:
        return None
    if not layer.built:
        layer.build((None, None, features))  # type: ignore[operator]
    usual = {"activation": "tanh", "recurrent_activation": "sigmoid", "reset_after": True, "go_backwards": False}
    usual |= {"dropout": 0, "recurrent_dropout": 0, "stateful": False, "merge_mode": "concat"}
    config = parts[0].get_config() | {"merge_mode": getattr(layer, "merge_mode", "concat")}
    if unusual := [f"{key}={value!r}" for key, value in usual.items() if config.get(key, value) != value]:
        raise ValueError(f"The fused kernels need a layer with {', '.join(unusual)}.")
    backward = config | parts[-1].get_config() | {"go_backwards": False}
    shared = [*usual, "units", "use_bias"]
    if type(parts[-1]) is not type(parts[0]) or any(backward.get(key) != config.get(key) for key in shared):
        raise ValueError("The fused kernels need a `backward_layer` of the forward layer's kind and settings.")
    kernel = _KERNELS[type(parts[0]).__name__]
    return Recurrent(kernel, [[_cell_weights(part.cell, kernel) for part in parts]], parts[0].use_bias)


def _cell_weights(cell: Any, kernel: str) -> list[Tensor]:
    weights = [cell.kernel.value.T, cell.recurrent_kernel.value.T]
    if cell.use_bias:
        bias = cell.bias.value
        weights += list(bias) if kernel == "gru" else [bias, torch.zeros_like(bias)]
    if kernel == "gru":  # Keras has the update gate first, and torch the reset gate.
        weights = [torch.cat([each.chunk(3)[at] for at in (1, 0, 2)]) for each in weights]
    return [each.contiguous() for each in weights]
