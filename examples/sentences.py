"""Tell English sayings from German ones, letter by letter, with an LSTM on sequences of every length.

The text is that of the `fortune` program: apt install fortunes fortunes-de
"""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import outsize

SAYINGS = Path("/usr/share/games/fortunes")
FILES = {"English": ["wisdom", "people", "work", "science"], "German": ["de/sprueche", "de/witze", "de/zitate"]}


def read_sayings(per_language: int) -> list[tuple[Tensor, int]]:
    """In lower case and without umlauts, which would give the language away."""
    samples = []
    for label, names in enumerate(FILES.values()):
        entries = [entry for name in names for entry in (SAYINGS / name).read_text("utf-8").split("\n%\n")]
        texts = {" ".join(entry.partition("\t--")[0].lower().split()).encode("ascii", "ignore") for entry in entries}
        usable = sorted(text for text in texts if 0 < len(text) <= 300)
        samples += [(torch.tensor(list(text)), label) for text in random.Random(0).sample(usable, per_language)]
    return random.Random(0).sample(samples, len(samples))


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(128, 32), nn.LSTM(32, 64, bidirectional=True)
        self.head = nn.Linear(128, len(FILES))

    def forward(self, sayings: list[Tensor]) -> Tensor:
        letters = self.embedding(torch.cat(sayings)).split([len(saying) for saying in sayings])
        _, (hidden, _) = outsize.ragged(self.lstm, letters)
        return self.head(torch.cat(list(hidden), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sayings", type=int, default=2000, help="of each language")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    if not (SAYINGS / "de").exists():
        parser.error("the data is missing: apt install fortunes fortunes-de")
    samples = read_sayings(arguments.sayings)
    unseen, train = samples[: len(samples) // 10], samples[len(samples) // 10 :]

    batches = outsize.Loader(
        train, 32, shuffle=True, lengths=lambda sample: len(sample[0]), collate_fn=outsize.data.unstacked
    )
    job = outsize.Job(Reader, batches, loss=F.cross_entropy, optimizer=lambda p: torch.optim.AdamW(p, lr=5e-3))
    run = outsize.fit(job, memory="600MiB", epochs=arguments.epochs)

    sayings, languages = outsize.data.unstacked(unseen)
    with torch.no_grad():
        accuracy = (run.model(sayings).argmax(1) == languages).float().mean()
    print(f"accuracy     {accuracy:.1%} on {len(unseen):,} other sayings", run.report, run.loading, sep="\n")


if __name__ == "__main__":
    main()
