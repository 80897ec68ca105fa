"""The names, signatures, flags and routes that users' programs rely on. As a script, it records them."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import typer

import outsize
from outsize.cli.app import app
from outsize.data.loading.report import LoaderReport
from outsize.memory.budget import Budget
from outsize.memory.report import Report
from outsize.parallel.data_parallel.custom_loop import SingleRank
from outsize.parallel.scaling import Scaling
from outsize.serving.feeder import feeder_app
from outsize.serving.inference.routes import Routes
from outsize.training.doctor.findings import CODES, Finding, Findings
from outsize.training.strategy import Rank

FROZEN = Path(__file__).parent / "frozen/surface.txt"
# Users get these from public calls, and never name them.
RETURNED = [Budget, Report, LoaderReport, Finding, Findings, Rank, SingleRank, Scaling]
# Members that only the library itself uses.
INTERNAL = """
    is_idle_in_evaluation build_model build_optimizer file evaluating example forward prepared
    check_prepared cache_counts can_be_sent can_take shaped is_random most_decoded_bytes read_stable take
    cropped_in_the_middle numbered_as run with_origins opening only
    disagreement bound_on of rows
    leave_others_to_a_supervisor
    store_everything amended adapted_optimizer reduce_for_shipping cache_hits cache_reads kept_bytes waited_seconds
""".split()
CONSTRUCTED = ("Augment", "Exchange", "Job", "Loader", "KernelKMeans", "KernelRegressor", "Nystroem")


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def described(name, thing):
    if isinstance(thing, ModuleType):
        for member in thing.__all__:
            yield from described(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        yield from members(name, thing)
    else:
        yield name + signature(thing)


def members(name, kind):
    own = [each for each in kind.__mro__ if each.__module__.startswith("outsize")]
    if issubclass(kind, BaseException):
        yield f"{name} is a {next(each for each in kind.__mro__ if each not in own).__name__}"
    else:
        yield name + (signature(kind) if kind.__name__ in CONSTRUCTED else "")
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*fields, *(member for each in own for member in vars(each))}):
        is_method = member not in fields and inspect.isfunction(found := getattr(kind, member, None))
        is_internal = member in INTERNAL or (kind is outsize.Job and member == "loading")
        if not is_internal and not member.startswith(("_", "set_")):  # scikit-learn adds set_fit_request.
            yield f"{name}.{member}" + (signature(found) if is_method else "")


def flags():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        for each in command.params:
            default = "" if each.default in (None, False) else f" = {each.default}"
            yield " ".join(filter(None, ["outsize", name, "|".join(each.opts)])) + default


def routes():
    feeder = feeder_app(SimpleNamespace(facts={}), "").routes
    server = Routes("model", None, SimpleNamespace(requests=SimpleNamespace(labels=print)), object(), "", 1, 1).table()
    for name, table in {"feed": feeder, "serve": server}.items():
        yield from sorted(f"{name}: {min(each.methods)} {each.path}" for each in table)


def surface():
    lines = [*described("outsize", outsize)]
    lines += [line for name in ("kernel", "spark") for line in described(f"outsize.{name}", getattr(outsize, name))]
    lines += [line for kind in RETURNED for line in members(kind.__name__, kind)]
    return [*lines, *(f"finding: {code}" for code in CODES), *flags(), *routes()]


def test_the_public_surface_is_the_recorded_one():
    assert surface() == FROZEN.read_text().splitlines()


def test_every_public_name_is_in_the_reference():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text().splitlines()
    modules = [outsize, outsize.data, outsize.kernel, outsize.spark]
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert [name for name in names if f"::: {name}" not in page] == ["outsize.data"]


def test_fit_and_predict_import_no_extra_and_no_large_decoder():
    code = "import sys, outsize; outsize.fit, outsize.predict, outsize.data.open; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"SimpleITK", "h5py", "imagecodecs", "nibabel", "pyarrow", "pydicom", "tifffile"} & set(imported)


if __name__ == "__main__":
    FROZEN.write_text("\n".join(surface()) + "\n")
