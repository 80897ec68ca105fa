"""The `outsize` command. Results go to stdout and progress to stderr; it exits with 1 on failure, 2 on a wrong call."""

import dataclasses
import importlib.util
import json
import sys
import warnings
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from outsize.cli import scripts, using
from outsize.cli.job_file import load_job, may_define_a_job
from outsize.cli.options import (
    FLAGS,
    AsJson,
    Device,
    Exact,
    Host,
    HostLimit,
    JobFile,
    Memory,
    NetworkRate,
    Processes,
    SpillDir,
    Timeout,
    as_wrong_call,
    checked_picture,
    checked_shares,
    checked_time,
    steps_or_time,
)
from outsize.cli.running import budget_for, plain_failures
from outsize.runtime.log import logger
from outsize.runtime.startup import import_torch_for_good

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"outsize {version('outsize')}, torch {version('torch')}, Python {sys.version.split()[0]}")
        raise typer.Exit


@app.callback()
def _outsize(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train what doesn't fit: state a memory limit, and your unedited model trains inside it."""


@app.command()
def demo(
    memory: Memory = "2GiB",
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Training steps.")] = 12,
    picture: Annotated[Path, typer.Option(dir_okay=False, help="Where to draw.")] = Path("runs/brain_mri.png"),
    device: Device = None,
    spill_dir: SpillDir = None,
) -> None:
    """Train a 3D U-Net on a whole brain scan in 2 GiB. It takes a few minutes, and draws the result."""
    if missing := [name for name in ("matplotlib", "monai", "nilearn") if not importlib.util.find_spec(name)]:
        raise typer.BadParameter(f'The demo needs {", ".join(missing)}: pip install "outsize[demo]"')
    picture.parent.mkdir(parents=True, exist_ok=True)
    checked_picture(picture)
    from outsize.demo import brain

    with plain_failures():
        brain.run(budget_for(memory, device, spill_dir=spill_dir), steps, picture)


@app.command()
def train(
    file: JobFile,
    memory: Memory = "auto",
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many steps.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many epochs.")] = None,
    max_time: Annotated[
        str | None, typer.Option(callback=checked_time, metavar="TIME", help="Stop after this long, such as 1h30m.")
    ] = None,
    patience: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after this many validations with no improvement.")
    ] = None,
    validate_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In steps. By default, after each epoch.")
    ] = None,
    minimize: Annotated[
        str | None, typer.Option(metavar="METRIC", help="What to improve. By default the loss.")
    ] = None,
    maximize: Annotated[str | None, typer.Option(metavar="METRIC", help="In place of --minimize.")] = None,
    run_dir: Annotated[
        Path | None, typer.Option(help="Where to save, and to resume from. By default, runs/ and the file's name.")
    ] = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Go on from the run's checkpoint although the job has changed.")
    ] = False,
    save_every: Annotated[str, typer.Option(metavar="N|TIME", help="Steps, or a time such as 10min.")] = "auto",
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also log for TensorBoard.")] = False,
    publish_to: Annotated[
        str | None, typer.Option(metavar="URL", help="An exchange that gets the weights as they improve.")
    ] = None,
    publish_every: Annotated[str, typer.Option(metavar="N|TIME", help="Besides after each validation.")] = "auto",
    processes: Processes = 1,
    preview: Annotated[bool, typer.Option("--preview", help="Draw a predicted mask after each validation.")] = False,
    spatial: Annotated[int, typer.Option(min=1, metavar="N", help="Deal each sample among this many processes.")] = 1,
    stages: Annotated[int, typer.Option(min=1, metavar="N", help="Split the model over this many processes.")] = 1,
    micro_batches: Annotated[int, typer.Option(min=1, metavar="N", help="Let the stages work at the same time.")] = 1,
    branches: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Modules to run side by side in the processes.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="WHAT", help="For the processes to share: optimizer or weights.")
    ] = None,
    diloco: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Exchange weights only every N steps. It changes the results."),
    ] = None,
    timeout: Timeout = "10min",
    device: Device = None,
    host_limit: HostLimit = "auto",
    spill_dir: SpillDir = None,
    exact: Exact = False,
    as_json: AsJson = False,
) -> None:
    """Train the job that a file defines, inside a memory limit. The same call goes on from the last checkpoint."""
    if not (steps or epochs or max_time or patience):
        raise typer.BadParameter("Say when to stop: give --steps, --epochs, --max-time or --patience.")
    if minimize and maximize:
        raise typer.BadParameter("Give --minimize or --maximize, and not both.")
    if tensorboard and not importlib.util.find_spec("tensorboard"):
        raise typer.BadParameter('It needs: pip install "outsize[tensorboard]"', param_hint="--tensorboard")
    if publish_every != "auto" and not publish_to:
        raise typer.BadParameter("--publish-every needs --publish-to.")
    saving, publishing = steps_or_time(save_every), steps_or_time(publish_every)
    if branches and diloco:
        raise typer.BadParameter("Give --branches or --diloco, and not both.")
    import_torch_for_good()
    import outsize
    from outsize.cli.results import run_as_json
    from outsize.memory.budget import BudgetOptions, checked_device
    from outsize.parallel.options import ParallelOptions

    parallel = outsize.branches(*branches) if branches else outsize.diloco(diloco) if diloco else None
    with as_wrong_call():
        spread = ParallelOptions(processes, stages, parallel, shard, micro_batches, timeout, spatial)  # type: ignore[arg-type]
        rank_info, exchange = spread.rank_info(), outsize.Exchange(publish_to) if publish_to else None
        is_spread, is_on_gpu = rank_info or spread.count > 1, device and checked_device(device).type != "cpu"
    with plain_failures(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        if is_spread:  # Each process makes a budget of its share, and for its own GPU.
            scope = budget_for(host_limit if is_on_gpu else memory, "cpu", host_limit, spill_dir, exact=False)
        else:
            scope = budget_for(memory, device, host_limit, spill_dir, exact)
        with scope:  # What the file loads counts too.
            job = load_job(file)
            if job.validation is None and (patience or validate_every or minimize or maximize):
                raise typer.BadParameter(
                    "--patience, --validate-every, --minimize and --maximize need `validation` in the job."
                )
            run = outsize.fit(
                job,
                memory=BudgetOptions(memory, exact, device, host_limit, spill_dir) if is_spread else scope,
                steps=steps,
                epochs=epochs,
                max_time=max_time,
                patience=patience,
                run_dir=run_dir or Path("runs") / file.stem,
                allow_changes=allow_changes,
                device=device,
                validate_every=validate_every,
                minimize=minimize,
                maximize=maximize,
                save_every=saving,
                tensorboard=tensorboard,
                callbacks=[outsize.Preview()] * preview,
                publish_to=exchange,
                publish_every=publishing,
                **vars(spread),
            )
    if not (rank_info and rank_info.rank):
        print(run_as_json(run) if as_json else run)
    raise typer.Exit(int(run.stop_reason == "non-finite" or (run.weights_path is None and run.step > 0)))


@app.command()
def doctor(
    source: Annotated[Path, typer.Argument(exists=True, help="A Python file that defines `job`, or a run's folder.")],
    run_dir: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Also judge the job's run in this folder.")
    ] = None,
    memory: Memory = "auto",
    max_time: Annotated[str, typer.Option(callback=checked_time, metavar="TIME", help="About how long.")] = "1min",
    device: Device = None,
    host_limit: HostLimit = "auto",
    spill_dir: SpillDir = None,
    as_json: AsJson = False,
) -> None:
    """Find out why a job does not learn, or learns slowly. It takes about a minute of experiments."""
    import outsize

    with plain_failures(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        if source.is_dir():
            findings = outsize.doctor(source)
        else:
            with budget_for(memory, device, host_limit, spill_dir, False) as scope:
                job = load_job(source)
                findings = outsize.doctor(job, run_dir=run_dir, memory=scope, device=device, max_time=max_time)
    found = {"findings": list(map(dataclasses.asdict, findings)), "notes": findings.notes}
    print(json.dumps(found) if as_json else findings)


@app.command()
def plan(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A file with a `job`, or any script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="A script's own arguments, after --.")] = None,
    memory: Memory = "auto",
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="cpu, cuda, or a card to model, such as RTX3060 or H100.")
    ] = None,
    spill_dir: SpillDir = None,
    exact: Exact = False,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, callback=checked_picture, help="Draw time against memory there.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tell what this many machines would gain.")
    ] = None,
    network: NetworkRate = "1Gbit",
    as_json: AsJson = False,
) -> None:
    """Tell what a job or script needs, and its speed. A job is not trained, and a script for two steps."""
    import outsize
    from outsize.memory.budget import BudgetOptions
    from outsize.memory.cards import card_named
    from outsize.workflows.plan import plan_script

    is_script = bool(arguments) or not may_define_a_job(file)
    if workers and (is_script or card_named(device)):
        raise typer.BadParameter("It needs a file that defines `job`, and a real device.", param_hint="--workers")
    with plain_failures(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        budget_for(memory, None if card_named(device) else device, "auto", spill_dir, exact, for_any_machine=True)
        options: Any = BudgetOptions(memory, exact, device, "auto", spill_dir)
        if is_script:
            with redirect_stdout(sys.stderr):
                found = plan_script(file, arguments or [], options)
        else:
            with outsize.budget(device="cpu", spill_dir=spill_dir):  # As for training, Keras gets the torch backend.
                job = load_job(file)
            found = outsize.plan(job, memory=options, device=device, workers=workers, network=network)
        if found is None:
            raise typer.BadParameter(
                f"{file} defines no `job`, and has ended before its third training step in this process. "
                "Give it the arguments that make it train, after --.",
                param_hint="FILE",
            )
    print(json.dumps(dataclasses.asdict(found)) if as_json else found)
    if plot:
        found.plot(plot)


@app.command()
def pack(
    source: Annotated[str, typer.Argument(help="A Python file that defines `job`, or a path that data.open takes.")],
    folder: Annotated[Path, typer.Argument(file_okay=False, help="Where the pack goes.")],
    size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Resize the images or scans of a path.")] = None,
    compress: Annotated[bool, typer.Option("--compress", help="With gzip, each array by itself.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a pack that is there.")] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out samples that cannot be read.")] = False,
    memory: Memory = "auto",
    as_json: AsJson = False,
) -> None:
    """Preprocess data once, into a few large files. After a kill, the same call goes on."""
    if size and source.endswith(".py"):
        raise typer.BadParameter("It is for a path. In a job, give `size` to data.open.", param_hint="--size")
    from outsize.cli.packing import pack_source

    with plain_failures(), redirect_stdout(sys.stderr), budget_for(memory, "cpu", "auto", None, False):
        result = pack_source(source, folder, size, compress=compress, overwrite=overwrite, skip_bad=skip_bad)
    print(json.dumps(result) if as_json else "\n".join(f"{name:<12} {value}" for name, value in result.items()))


@app.command()
def average(
    paths: Annotated[list[Path], typer.Argument(exists=True, help="Files of weights, or run folders.")],
    out: Annotated[Path, typer.Option("--out", "-o", dir_okay=False, help="A .safetensors file, or one of Keras.")],
    weights: Annotated[str | None, typer.Option(metavar="A,B,...", help="How much each counts.")] = None,
    copy: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Tensors to take from the first, and not average.")
    ] = None,
    refresh: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Measure batch norms anew with this file's `job`.")
    ] = None,
    refresh_batches: Annotated[int, typer.Option(min=1, metavar="N", help="On this many batches at most.")] = 200,
    memory: Memory = "auto",
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Save the mean of any number of models, a piece at a time."""
    import outsize
    from outsize.cli.results import average_as_text

    shares = checked_shares(weights, len(paths))
    with plain_failures(), redirect_stdout(sys.stderr), ExitStack() as stack:
        scope = stack.enter_context(budget_for(memory, device, "auto", None, False)) if refresh else memory
        job = load_job(refresh) if refresh else None
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))  # The notes have them.
        result = outsize.average(
            paths,
            out,
            weights=shares,
            copy=copy or (),
            refresh=job,
            refresh_batches=refresh_batches,
            memory=scope,
            device=device,
        )
    for note in result.notes:
        logger.warning(f"Warning: {note}")
    print(json.dumps(dataclasses.asdict(result), default=str) if as_json else average_as_text(result))


@app.command()
def feed(
    file: JobFile,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8470,
    memory: Memory = "auto",
) -> None:
    """Make a job's batches for other machines. Their loaders have this address among their `feeders`."""
    from outsize.cli.feeding import feed_from

    with plain_failures(), budget_for(memory, "cpu", "auto", None, False):
        feed_from(file, host, port)


app.command(context_settings={"allow_interspersed_args": False})(scripts.run)
for command in (using.predict, using.export, using.compare, using.serve):
    app.command()(command)
FLAGS.update(flag for each in typer.main.get_group(app).commands.values() for p in each.params for flag in p.opts)


def main() -> None:
    app(prog_name="outsize")
