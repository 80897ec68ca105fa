"""`ragged` against the usual ways to run a recurrent layer on sequences of mixed lengths, forward and backward."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import outsize

SEQUENCES, ROUNDS = 512, 5
LAYERS = {
    "LSTM 128, batches of 32": (lambda: nn.LSTM(128, 128), 32),
    "LSTM 256, 2 layers, both ways, batches of 64": (lambda: nn.LSTM(128, 256, 2, bidirectional=True), 64),
    "GRU 256, batches of 64": (lambda: nn.GRU(128, 256), 64),
    "RNN 256, both ways, batches of 32": (lambda: nn.RNN(128, 256, bidirectional=True), 32),
}
# Padding gives the wrong final states, and wrong outputs on the way back. It is here for its speed alone.
WAYS: dict[str, Callable[[nn.Module, list[Tensor]], Tensor]] = {
    "padded": lambda rnn, batch: rnn(pad_sequence(batch))[0],
    "packed": lambda rnn, batch: rnn(pack_sequence(batch, enforce_sorted=False))[0].data,
    "one at a time": lambda rnn, batch: torch.cat([rnn(sequence[:, None])[0] for sequence in batch]),
    "ragged": lambda rnn, batch: torch.cat(outsize.ragged(rnn, batch)[0]),
    "ragged, grouped": lambda rnn, batch: torch.cat(outsize.ragged(rnn, batch)[0]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    lengths = np.random.default_rng(0).lognormal(3, 0.6, SEQUENCES).clip(2, 150).astype(int)  # As sentences are.
    sequences = [torch.randn(length, 128, device=device, requires_grad=True) for length in lengths]
    print(f"| Layer | {' | '.join(WAYS)} | Over the better of the first two | Grouped, over one at a time |")
    print("|---" * (len(WAYS) + 3) + "|")
    for name, (make, batch_size) in LAYERS.items():
        rnn, taken = make().to(device), {way: [] for way in WAYS}
        for seed in range(ROUNDS):
            for way, run in WAYS.items():
                loader = outsize.Loader(
                    range(SEQUENCES), batch_size, True, seed=seed, lengths=lengths if "grouped" in way else None
                )
                batches = [[sequences[index] for index in indices] for indices in loader]
                started = time.perf_counter()
                for batch in batches:
                    loss = run(rnn, batch).square().mean()
                    torch.autograd.grad(loss, [*rnn.parameters(), *batch])[0].sum().item()
                taken[way].append(SEQUENCES / (time.perf_counter() - started))
        padded, packed, alone, ragged, grouped = rates = list(map(statistics.median, taken.values()))
        ratios = f"{ragged / max(padded, packed):.2f} | {grouped / alone:.1f}"
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
