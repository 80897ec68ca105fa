"""Getting the job from a user's Python file."""

import importlib.util
import symtable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from outsize.training.job import Job


def may_define_a_job(file: Path) -> bool:
    """Judged without running it."""
    try:
        top = symtable.symtable(source := importlib.util.decode_source(file.read_bytes()), str(file), "exec")
    except (SyntaxError, ValueError):  # Running it gives the better error.
        return True
    return "job" in top.get_identifiers() or ("import *" in source and "outsize" in source)


def load_job(file: Path) -> "Job":
    """Run the file as a module, with its neighbours importable, and take the `job` that it defines."""
    from outsize.training.job import Job
    from outsize.training.job_file import run_as_module

    if file.suffix != ".py":
        raise typer.BadParameter(f"{file} is not a Python file. Give a .py file that defines `job`.", param_hint="FILE")
    job = run_as_module(file).get("job")
    if not isinstance(job, Job):
        found = "defines no `job`" if job is None else f"defines `job` as an object of type {type(job).__name__}"
        advice = 'Write `job = outsize.Job(...)` at its top level, outside `if __name__ == "__main__"`.'
        raise typer.BadParameter(f"{file} {found}. {advice}", param_hint="FILE")
    return job
