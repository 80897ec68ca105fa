"""The peak memory of opening a dataset and taking shuffled batches from it, against its number of samples."""

import itertools
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

import outsize

COUNTS = (10**5, 10**6, 10**7)
BATCH_SIZE, BATCHES = 256, 40


def write(path: Path, count: int) -> None:
    if path.suffix == ".txt":
        line = "images/{0}_{1:08}.png {0}\n".format
        with path.open("w") as file:
            file.writelines(line(n * 1000 // count, n) for n in range(count))
        (path.parent / "images").mkdir(exist_ok=True)
        for batch in itertools.islice(outsize.Loader(range(count), BATCH_SIZE, shuffle=True), 2 * BATCHES):
            for n in batch.tolist():  # Only those that will be read.
                Image.new("RGB", (8, 8)).save(path.parent / line(n * 1000 // count, n).split()[0])
        return
    values = np.random.default_rng(0).integers(0, 10**6, (count, 8), np.int32)
    table = pa.table(dict(zip("abcdefgy", values.T, strict=True)))
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        (pa.csv.write_csv if path.suffix == ".csv" else pa.parquet.write_table)(table, path)


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def peak(path: Path) -> int:
    """In MiB above the imports."""
    open_data, make_loader = outsize.data.open, outsize.Loader
    Path("/proc/self/clear_refs").write_text("5")
    base = status("VmRSS")
    source = open_data(path, target="y" if path.suffix in (".csv", ".parquet") else None)
    with make_loader(source, BATCH_SIZE, shuffle=True, keep=False, worker_kind="threads") as loader:
        assert sum(len(batch["input"]) for batch in itertools.islice(loader, BATCHES)) == BATCHES * BATCH_SIZE
    return status("VmHWM") - base


def main() -> None:
    print(f"| Format | {' | '.join(f'{count:,}' for count in COUNTS)} |\n|---|---|---|---|")
    for name in ("list.txt", "rows.npy", "table.parquet", "table.csv"):
        peaks = []
        for count in COUNTS:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
            ):
                write(path := Path(folder, name), count)
                peaks.append(pool.submit(peak, path).result())
        print(f"| {name} | {' | '.join(map(str, peaks))} |", flush=True)


if __name__ == "__main__":
    main()
