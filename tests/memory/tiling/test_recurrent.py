import pytest
import torch
from cases import seeds
from forcing import tiling_everything
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the fused LSTM is oneDNN's")


@settings(max_examples=10)
@given(st.booleans(), st.booleans(), st.booleans(), st.booleans(), seeds)
def test_lstm_with_backward_inside_the_budget_or_after_it(bias, batch_first, bidirectional, backward_inside, seed):
    def forward(lstm, x):
        output, (hidden, cell) = lstm(x)
        return output.sin().sum() + hidden.sum() + cell.square().sum()

    torch.manual_seed(seed)
    lstm = nn.LSTM(40, 24, 2, bias=bias, batch_first=batch_first, bidirectional=bidirectional)
    x = torch.randn(31, 29, 40, requires_grad=True)
    with tiling_everything(seed) as tiled:
        loss = forward(lstm, x)
        ours = torch.autograd.grad(loss, [x, *lstm.parameters()]) if backward_inside else None
    ours = ours or torch.autograd.grad(loss, [x, *lstm.parameters()])
    assert {name for name in tiled if "rnn" in name} == {
        "mkldnn_rnn_layer",
        *["mkldnn_rnn_layer_backward"] * backward_inside,
    }
    true = torch.autograd.grad(forward(lstm.double(), x.double()), [x, *lstm.parameters()])
    torch.testing.assert_close(ours, true, rtol=1e-4, atol=1e-3, check_dtype=False)
