"""What `outsize pack` does."""

import json
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from outsize import data
from outsize.cli.job_file import load_job
from outsize.data.formats.packed import MANIFEST
from outsize.data.sources import samples_of


def pack_source(
    source: str, folder: Path, size: int | None, *, compress: bool, overwrite: bool, skip_bad: bool
) -> dict[str, Any]:
    """A job's data is packed without its transform, which may be random and still runs in each epoch."""
    if source.endswith(".py") and not Path(source).is_file():
        raise typer.BadParameter(f"{source} does not exist.", param_hint="SOURCE")
    samples = load_job(Path(source)).loading[0].samples if source.endswith(".py") else samples_of(_opened(source, size))
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("packing", total=None if samples.stream else len(samples))
        packed = data.pack(
            samples.source,
            folder,
            compression="gzip" if compress else None,
            overwrite=overwrite,
            on_error="skip" if skip_bad else "raise",
            progress=lambda done: bar.update(task, completed=done),
        )
    manifest = json.loads((folder.expanduser() / MANIFEST).read_bytes())
    nbytes = sum(file.stat().st_size for file in folder.expanduser().glob("shard-*"))
    counts = {
        "samples": len(packed),
        "skipped": manifest["skipped"],
        "shards": len(manifest["shards"]),
        "bytes": nbytes,
    }
    return {"folder": str(folder)} | counts


def _opened(path: str, size: int | None) -> Any:
    try:
        return data.open(path, size=size)
    except data.DataError as error:
        if "`" in str(error):
            error.add_note(
                "To give options to `data.open`, call it in a Python file that defines `job`, and pack that."
            )
        raise
