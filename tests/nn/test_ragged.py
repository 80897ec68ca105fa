import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import outsize


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


@given(
    kind=st.sampled_from([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN]),
    options=st.fixed_dictionaries(
        {
            "num_layers": st.integers(1, 3),
            "bidirectional": st.booleans(),
            "bias": st.booleans(),
            "batch_first": st.booleans(),
        }
    ),
    variant=st.booleans(),
    lengths=st.lists(st.integers(1, 9) | st.integers(90, 120), min_size=1, max_size=9),
    has_state=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_each_sequence_has_the_results_and_gradients_it_would_have_alone(
    kind, options, variant, lengths, has_state, dtype
):
    warnings.filterwarnings("ignore", "LSTM with projections")
    options |= {nn.LSTM: {"proj_size": 2}, nn.GRU: {}, nn.RNN: {"nonlinearity": "relu"}}[kind] if variant else {}
    rnn = kind(3, 4, **options, dtype=dtype)
    sequences = [torch.randn(length, 3, dtype=dtype, requires_grad=True) for length in lengths]
    start = [
        torch.stack([torch.randn_like(each) for _ in lengths], 1) * has_state for each in as_tuple(rnn(sequences[0])[1])
    ]

    def state(parts):
        return tuple(parts) if kind is nn.LSTM else parts[0]

    def with_gradients(outputs, finals):
        loss = sum(each.sin().mean() for each in (*outputs, *finals))
        return outputs, finals, torch.autograd.grad(loss, [*sequences, *rnn.parameters()])

    outputs, final = outsize.ragged(rnn, sequences, state(start) if has_state else None)
    alone = [rnn(sequence, state([each[:, at] for each in start])) for at, sequence in enumerate(sequences)]
    finals = tuple(torch.stack(each, 1) for each in zip(*(as_tuple(final) for _, final in alone), strict=True))
    truth = with_gradients([output for output, _ in alone], finals)
    torch.testing.assert_close(with_gradients(outputs, as_tuple(final)), truth)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_a_keras_layer_gives_what_it_gives_itself(kind, keras):
    options = {"return_sequences": True, "bias_initializer": "random_normal"}
    layer = keras.layers.Bidirectional(getattr(keras.layers, kind)(4, **options))
    sequences = [torch.randn(length, 3) for length in (2, 7, 4)]
    ours, theirs = outsize.ragged(layer, sequences)[0], [layer(sequence[None])[0] for sequence in sequences]
    weights = [weight.value for weight in layer.trainable_weights]
    gradients = [torch.autograd.grad(torch.cat(each).sin().sum(), weights) for each in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]))
    with pytest.raises(ValueError, match="activation='tanh'"):
        outsize.ragged(getattr(keras.layers, kind)(4, activation="elu"), sequences)
    other = getattr(keras.layers, kind)(4, activation="elu", go_backwards=True)
    with pytest.raises(ValueError, match="backward_layer"):
        outsize.ragged(keras.layers.Bidirectional(getattr(keras.layers, kind)(4), backward_layer=other), sequences)


def test_a_subclass_keeps_its_own_forward():
    class Doubling(nn.GRU):
        def forward(self, packed, state):
            return super().forward(packed._replace(data=2 * packed.data), state)

    rnn, sequences = Doubling(3, 4), [torch.randn(2, 3), torch.randn(5, 3)]
    torch.testing.assert_close(outsize.ragged(rnn, sequences)[0], [nn.GRU.forward(rnn, 2 * s)[0] for s in sequences])


def test_dropout_is_between_layers_and_only_in_training():
    rnn, sequences = nn.LSTM(3, 4, 2, dropout=0.5), [torch.randn(9, 3)]
    (dropped,), (hidden, _) = outsize.ragged(rnn, sequences)
    (whole,), (truth, _) = outsize.ragged(rnn.eval(), sequences)
    torch.testing.assert_close((hidden[0], whole), (truth[0], rnn(sequences[0])[0]))
    assert not torch.allclose(dropped, whole)


@pytest.mark.parametrize(
    ("sequences", "message"),
    [([], "at least one"), ([torch.ones(2, 3), torch.ones(0, 3)], "Sequence 1"), ([torch.ones(2, 5)], "5 features")],
)
def test_bad_sequences_are_named(sequences, message):
    with pytest.raises(ValueError, match=message):
        outsize.ragged(nn.GRU(3, 4), sequences)
