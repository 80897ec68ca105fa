"""The weights of a recurrent layer, in the one form that torch's kernels take."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Recurrent(NamedTuple):
    """A recurrent layer's kind and weights.

    Attributes:
        kernel: The name of torch's function.
        layers: For each layer and direction, the weights for the input and the state, any biases and any projection.
    """

    kernel: str
    layers: list[list[list[Tensor]]]
    has_biases: bool
    dropout: float = 0.0


def of_torch(rnn: nn.RNNBase) -> Recurrent:
    weights, directions = rnn.all_weights, 1 + rnn.bidirectional
    layers: Any = [weights[at : at + directions] for at in range(0, len(weights), directions)]
    return Recurrent(rnn.mode.lower(), layers, rnn.bias, rnn.dropout * rnn.training)
