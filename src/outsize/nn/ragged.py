"""`ragged`: a recurrent layer on sequences of any lengths, with next to no padding.

On a CPU, a packed sequence does not reach the fused kernel, and a padded batch is half padding. So the sequences
are sorted by length and time is cut into a few spans. Each span is one dense call, on those that have not yet ended.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from outsize.nn import recurrent
from outsize.runtime.frameworks import framework_of

State = Tensor | tuple[Tensor, Tensor]
# A call costs about as much as this many steps of one sequence. The LSTM's kernel rearranges its weights in each.
_LSTM_CALL_STEPS, _CALL_STEPS = 160, 40
_MOST_CUTS = 32
# A sigmoid of this is exactly 1, in half precision too.
_SHUT = 1e4


def ragged(rnn: nn.Module, sequences: Sequence[Tensor], state: State | None = None) -> tuple[list[Tensor], State]:
    """Run a recurrent layer on a batch of sequences, each as if it were alone.

    ```python
    outputs, (hidden, cell) = outsize.ragged(lstm, [embedding(words) for words in sentences])
    ```

    Args:
        rnn: An LSTM, GRU or RNN, of torch or of Keras, stacked and bidirectional too.
        sequences: Each `[length, features]`.
        state: To start from, in the form of the result. By default zeros.

    Returns:
        Each sequence's `[length, outputs]`, and the final states as torch has them:
        `[layers * directions, sequences, size]`, or two of those for an LSTM.
    """
    sequences = _checked(sequences)
    features = sequences[0].shape[1]
    layer = (
        recurrent.of_torch(rnn) if isinstance(rnn, nn.RNNBase) else framework_of(rnn).recurrent_weights(rnn, features)
    )
    if layer is None:
        raise TypeError(
            "`ragged` takes torch's LSTM, GRU or RNN, or on the torch backend Keras's LSTM, GRU, SimpleRNN or "
            f"Bidirectional, not an object of type {type(rnn).__name__}."
        )
    if features != (wanted := layer.layers[0][0][0].shape[1]):
        raise ValueError(f"The sequences have {features} features, and the layer takes {wanted}.")
    if isinstance(rnn, nn.RNNBase) and (sequences[0].is_cuda or not _is_plain(rnn, layer)):
        packed, final = rnn(pack_sequence(sequences, enforce_sorted=False), state)  # cuDNN takes these as they are.
        return unpack_sequence(packed), final

    lengths = [len(sequence) for sequence in sequences]
    rows = torch.cat(sequences)
    layout = _Slots.of(lengths, _LSTM_CALL_STEPS if layer.kernel == "lstm" else _CALL_STEPS, rows.device)
    first = [] if state is None else [state] if isinstance(state, Tensor) else list(state)
    finals: list[list[Tensor]] = []
    for depth, directions in enumerate(layer.layers):
        rows, outputs = dropout(rows, layer.dropout) if depth and layer.dropout else rows, []
        for direction, weights in enumerate(directions):
            start = [each[len(finals)][layout.order] for each in first]
            output, final = _run(layer, weights, rows, layout, direction, start)
            outputs.append(output)
            finals.append(final)
        rows = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    hidden, *cell = map(torch.stack, zip(*finals, strict=True))
    return list(rows.split(lengths)), (hidden, cell[0]) if cell else hidden


class _Slots(NamedTuple):
    """Where the rows of all sequences, end to end, lie among the slots of the spans. Lists have each direction.

    Attributes:
        spans: The steps and the sequences of each.
        order: The sequences, longest first.
        rank: The reverse of that.
        rows: For each slot. Padding takes the row after the last.
        slots: For each row.
        last_rows: For each sequence.
    """

    spans: list[tuple[int, int]]
    order: Tensor
    rank: Tensor
    rows: list[Tensor]
    slots: list[Tensor]
    last_rows: list[Tensor]

    @staticmethod
    def of(lengths: list[int], call_steps: int, device: torch.device) -> "_Slots":
        sizes = np.array(lengths)
        order, starts, total = np.argsort(-sizes, kind="stable"), sizes.cumsum() - sizes, sum(lengths)
        spans, steps, owners = [], [], []
        for start, stop in _cuts(sizes, call_steps):
            spans.append((stop - start, alive := int((sizes > start).sum())))
            steps.append(np.arange(start, stop).repeat(alive))
            owners.append(np.tile(order[:alive], stop - start))
        step, owner = np.concatenate(steps), np.concatenate(owners)
        rows = [np.where(step < sizes[owner], starts[owner] + at, total) for at in (step, sizes[owner] - 1 - step)]
        slots = [np.argsort(each, kind="stable")[:total] for each in rows]
        groups = ([order, np.argsort(order)], rows, slots, [starts + sizes - 1, starts])
        sorting, *rest = ([torch.from_numpy(each).to(device) for each in group] for group in groups)
        return _Slots(spans, sorting[0], sorting[1], *rest)


def _cuts(sizes: Any, call_steps: int) -> list[tuple[int, int]]:
    """The spans of time with the least padding and calls together."""
    distinct = np.unique(sizes).tolist()
    times = [0, *distinct[:: -(len(distinct) // _MOST_CUTS + 1)][::-1]]
    alive = [int((sizes > time).sum()) for time in times]
    best: list[tuple[int, list[tuple[int, int]]]] = [(0, [])]
    for stop in times[1:]:
        cost, at = min((cost + call_steps + (stop - times[at]) * alive[at], at) for at, (cost, _) in enumerate(best))
        best.append((cost, [*best[at][1], (times[at], stop)]))
    return best[-1][1]


def _run(
    layer: recurrent.Recurrent,
    weights: list[Tensor],
    rows: Tensor,
    layout: _Slots,
    direction: int,
    state: list[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction: an output for each row, and the final states."""
    is_lstm, is_padded = layer.kernel == "lstm", len(layout.rows[0]) > len(rows)
    if is_padded and is_lstm:
        rows, weights = _with_a_brake(rows, weights)
    elif is_padded:
        rows = pad(rows, (0, 0, 0, 1))
    kernel, (gates, hidden_size) = getattr(torch, layer.kernel), weights[1].shape
    state = state or [rows.new_zeros(len(layout.order), size) for size in (hidden_size, gates // 4)[: 1 + is_lstm]]
    inputs = rows.index_select(0, layout.rows[direction]).split([steps * count for steps, count in layout.spans])
    outputs, ended_cells, is_training = [], [], torch.is_grad_enabled()
    for input, (steps, count) in zip(inputs, layout.spans, strict=True):
        ended_cells += [cell[count:] for cell in state[1:]]
        start = [each[None, :count].contiguous() for each in state]
        options = layer.has_biases, 1, 0.0, is_training, False, False  # One layer, one direction, time first.
        output, *final = kernel(input.view(steps, count, -1), start if is_lstm else start[0], weights, *options)
        outputs.append(output.flatten(0, 1))
        state = [each[0] for each in final]
    output = torch.cat(outputs).index_select(0, layout.slots[direction])
    cells = [torch.cat([cell, *reversed(ended_cells)]).index_select(0, layout.rank) for cell in state[1:]]
    return output, [output.index_select(0, layout.last_rows[direction]), *cells]


def _with_a_brake(rows: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The kernel gives an LSTM's cell only at a span's end. One more feature, 1 in the padding, keeps it until then:
    it shuts the input gate and opens the forget gate.
    """
    padding = pad(rows.new_ones(1, 1), (rows.shape[1], 0))
    brake = weights[0].new_tensor([-_SHUT, _SHUT, 0, 0]).repeat_interleave(len(weights[0]) // 4)
    return torch.cat([pad(rows, (0, 1)), padding]), [torch.cat([weights[0], brake[:, None]], 1), *weights[1:]]


def _is_plain(rnn: nn.RNNBase, layer: recurrent.Recurrent) -> bool:
    """Not a subclass, and with no weight that a hook computes."""
    weights = [weight for directions in layer.layers for each in directions for weight in each]
    return type(rnn) in (nn.LSTM, nn.GRU, nn.RNN) and all(isinstance(weight, nn.Parameter) for weight in weights)


def _checked(sequences: Sequence[Tensor]) -> list[Tensor]:
    if not (found := list(sequences)):
        raise ValueError("`ragged` needs at least one sequence.")
    for at, sequence in enumerate(found):
        if (
            not isinstance(sequence, Tensor)
            or sequence.dim() != 2
            or not len(sequence)
            or sequence.shape[1] != found[0].shape[1]
        ):
            got = f"of shape {list(sequence.shape)}" if isinstance(sequence, Tensor) else f"a {type(sequence).__name__}"
            raise ValueError(
                f"Sequence {at} is {got}. Each has to be a tensor [length, features] of at least one step."
            )
    return found
