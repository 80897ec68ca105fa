"""Getting the job from a user's Python file."""

import contextvars
import sys
import types
from pathlib import Path

import cloudpickle

from outsize.training.job import Job

_is_only_looking = contextvars.ContextVar("is_only_looking", default=False)


class _Found(BaseException):
    """Stops a script at its `fit`, with the job."""

    pass


def run_as_module(file: Path) -> dict[str, object]:
    """With its neighbours importable. Gives its variables."""
    module = sys.modules["__job__"] = types.ModuleType("__job__")
    module.__file__ = str(file.resolve())
    cloudpickle.register_pickle_by_value(module)  # A loader's worker process could not import it.
    sys.path.insert(0, str(file.resolve().parent))
    exec(compile(file.read_bytes(), module.__file__, "exec"), vars(module))
    return vars(module)


def job_without_training(file: Path) -> Job | None:
    """A script that trains as it is imported is stopped at its `fit`."""
    before = _is_only_looking.set(True)
    try:
        variables = run_as_module(file)
    except _Found as found:
        return found.args[0]
    finally:
        _is_only_looking.reset(before)
    jobs = {name: each for name, each in variables.items() if isinstance(each, Job)}
    return jobs.get("job", next(iter(jobs.values())) if len(jobs) == 1 else None)


def stop_if_only_looking(job: Job) -> None:
    if _is_only_looking.get():
        raise _Found(job)
