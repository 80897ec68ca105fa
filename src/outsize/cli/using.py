"""The commands for a model that has been trained."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outsize.cli.job_file import load_job
from outsize.cli.options import AsJson, Device, Host, HostLimit, Memory, SpillDir, as_wrong_call
from outsize.cli.running import budget_for, plain_failures
from outsize.memory.sizes import parse_limit

if TYPE_CHECKING:
    from outsize.memory.budget import Budget
    from outsize.serving.predictor import Predictor

Model = Annotated[Path, typer.Argument(exists=True, help="A run folder, weights, or a .keras, .onnx or .pt2 file.")]
JobOption = Annotated[
    Path | None, typer.Option("--job", exists=True, dir_okay=False, help="A Python file whose `job` has the model.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the file that the run names, or read a .pt2.")]
Example = Annotated[
    str | None, typer.Option(metavar="FILE|SHAPE", help="A batch in an .npy file, or a shape such as 1,3,224,224.")
]


def predict(
    model: Model,
    inputs: Annotated[str, typer.Argument(help="A path that data.open takes.")],
    out: Annotated[
        str | None,
        typer.Option(
            "--out", "-o", metavar="PATH", help="A .npy, .csv or .parquet file, or such as masks/{name}.nii.gz."
        ),
    ] = None,
    labels: Annotated[bool, typer.Option("--labels", help="The highest class, in place of the scores.")] = False,
    benchmark: Annotated[bool, typer.Option("--benchmark", help="Time the first input on each device.")] = False,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default from the limit.")] = None,
    spatial: Annotated[int, typer.Option(min=1, metavar="N", help="Deal each sample among this many processes.")] = 1,
    job: JobOption = None,
    trust_code: TrustCode = False,
    memory: Memory = "auto",
    device: Device = None,
    host_limit: HostLimit = "auto",
    spill_dir: SpillDir = None,
    as_json: AsJson = False,
) -> None:
    """Run a model over any amount of data, inside a memory limit. The results are written as they come."""
    if (out is None) != benchmark:
        raise typer.BadParameter("Give either --out or --benchmark.")
    import outsize
    from outsize.serving.predicting.destinations import checked_out
    from outsize.serving.predicting.timing import timings

    with as_wrong_call():
        _ = out is None or checked_out(out)
    with plain_failures(), redirect_stdout(sys.stderr):
        with budget_for(memory, device, host_limit, spill_dir) as scope:
            predictor = _loaded(model, job, trust_code, device, scope)
            options: dict[str, Any] = {"labels": labels, "batch_size": batch_size, "spatial": spatial, "device": device}
            count = out and outsize.predict(predictor, inputs, out=out, memory=scope, **options)
        found = timings(predictor, inputs, scope.options, batch_size) if benchmark else []
    if as_json:
        result = {"samples": count, "out": out, "report": dataclasses.asdict(scope.report())}
        print(json.dumps(list(map(dataclasses.asdict, found)) if benchmark else result))
    else:
        print(
            *found
            if benchmark
            else [f"{'predicted':<12} {count:,} sample{'s' * (count != 1)}, into {out}", scope.report()],
            sep="\n",
        )


def export(
    model: Model,
    path: Annotated[Path, typer.Argument(dir_okay=False, help="Ends in .onnx, or in .pt2 for torch.export.")],
    example: Example = None,
    dynamic: Annotated[str | None, typer.Option(metavar="0,2,3", help="The input's dimensions that may vary.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="SHARE", help="Of the largest output. 1e-4 for float32.")
    ] = None,
    job: JobOption = None,
    trust_code: TrustCode = False,
    memory: Memory = "auto",
    spill_dir: SpillDir = None,
    as_json: AsJson = False,
) -> None:
    """Export a model to ONNX or torch.export. The file is kept only if it gives the same at several shapes."""
    import outsize

    dims = None if dynamic is None else _numbers(dynamic, "--dynamic")
    with plain_failures(), redirect_stdout(sys.stderr), budget_for(memory, "cpu", spill_dir=spill_dir) as scope:
        predictor = _loaded(model, job, trust_code, "cpu", scope)
        with _as_wrong_call_unless_plain():
            inputs = _example(example)
            result = outsize.export(predictor, inputs, path, dynamic=dims, tolerance=tolerance, memory=scope)
    print(json.dumps(dataclasses.asdict(result), default=str) if as_json else result)


def compare(
    a: Annotated[Path, typer.Argument(exists=True, help="A model as for predict, or activations in an .npz file.")],
    b: Annotated[Path, typer.Argument(exists=True, help="The other one.")],
    inputs: Annotated[str | None, typer.Argument(help="An .npy file, or a path that data.open takes.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="SHARE", help="Of the largest value. 1e-4 for float32.")
    ] = None,
    job: JobOption = None,
    trust_code: TrustCode = False,
    memory: Memory = "auto",
    as_json: AsJson = False,
) -> None:
    """Tell where two models part, and why. It exits with 1 if they differ, or are both dead."""
    import outsize
    from outsize.training.run_log import without_nan

    with plain_failures(), redirect_stdout(sys.stderr), budget_for(memory) as scope:
        sides = [each if each.suffix == ".npz" else _loaded(each, job, trust_code, None, scope) for each in (a, b)]
        with _as_wrong_call_unless_plain():
            found = outsize.compare(sides[0], sides[1], inputs, tolerance=tolerance, memory=scope)
    print(json.dumps(without_nan(dataclasses.asdict(found))) if as_json else found)
    raise typer.Exit(int(not found.matches or found.is_constant))


def serve(
    model: Model,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The model's name in the routes.")] = "model",
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    follow: Annotated[
        str | None, typer.Option(metavar="URL", help="A run folder or an exchange with new weights.")
    ] = None,
    learn: Annotated[str | None, typer.Option(metavar="URL", help="Learn from posted examples, kept there.")] = None,
    learn_every: Annotated[int, typer.Option(min=1, metavar="N", help="New examples for a round.")] = 500,
    learn_steps: Annotated[int, typer.Option(min=1, metavar="N", help="The steps of a round.")] = 300,
    learn_rate: Annotated[float | None, typer.Option(min=0, metavar="RATE", help="By default the job's first.")] = None,
    learn_tolerance: Annotated[
        float, typer.Option(min=0, metavar="SHARE", help="By which old data may get worse.")
    ] = 0.15,
    example: Example = None,
    max_body: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of a request. By default from the limit.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, metavar="N", help="Requests that may wait.")] = 1024,
    max_batch: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default from the limit.")] = None,
    job: JobOption = None,
    trust_code: TrustCode = False,
    memory: Memory = "auto",
    device: Device = None,
    host_limit: HostLimit = "auto",
    spill_dir: SpillDir = None,
) -> None:
    """Serve a model over HTTP, inside a memory limit. It speaks the Open Inference Protocol (KServe V2)."""
    if follow and learn:
        raise typer.BadParameter("Give --follow or --learn, and not both.")
    if not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
        raise typer.BadParameter("It takes letters, digits, '.', '_' and '-'.", param_hint="--name")
    try:
        from outsize.data.loading.feeders.protocol import token
        from outsize.serving import listening
        from outsize.serving.inference import server
        from outsize.serving.inference.learning.online_trainer import LearningOptions
    except ImportError:
        raise typer.BadParameter('Serving needs: pip install "outsize[serve]"') from None
    with as_wrong_call():
        body_bytes = None if max_body is None else parse_limit(max_body).resolve(0, 0)
        learning_options = (
            LearningOptions(learn, learn_every, learn_steps, learn_rate, learn_tolerance) if learn else None
        )
        options = server.Options(name, token(), follow, learning_options, body_bytes, max_queue, max_batch)
        listener = listening.listener(host, port, options.token)
    with listener, plain_failures(), budget_for(memory, device, host_limit, spill_dir) as scope:
        with redirect_stdout(sys.stderr):
            predictor = _loaded(model, job, trust_code, device, scope)
        if (inputs := _example(example) if example else predictor.example()) is None:
            raise typer.BadParameter("The model does not tell what it takes. Give --example.")
        with _as_wrong_call_unless_plain():
            server.serve(predictor, inputs, options, listener, scope)


def _loaded(model: Path, job: Path | None, trust_code: bool, device: str | None, scope: "Budget") -> "Predictor":
    import outsize

    return outsize.load(model, job=load_job(job) if job else None, trust_code=trust_code, device=device, memory=scope)


def _example(given: str | None) -> Any:
    import torch

    from outsize.serving.comparing.sides import read_arrays

    if given is None or given.endswith((".npy", ".npz")):
        arrays = read_arrays(Path(given)) if given else {"input": None}
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    return torch.rand(_numbers(given, "--example"), generator=torch.Generator().manual_seed(0))


def _numbers(text: str, option: str) -> list[int]:
    if not re.fullmatch(r"\s*(\d{1,9}(\s*[,x]\s*\d{1,9}){0,15})?\s*", text, re.ASCII):
        raise typer.BadParameter("Write whole numbers with commas between.", param_hint=option)
    return list(map(int, re.findall(r"\d+", text)))


@contextmanager
def _as_wrong_call_unless_plain() -> Iterator[None]:
    with as_wrong_call(), plain_failures():
        yield
