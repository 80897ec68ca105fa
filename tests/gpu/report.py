"""Check outsize on this machine's GPU in under ten minutes, and write one report to attach to a bug.

The most telling checks come first. Each runs in a process of its own, so a failure or a crash stops no other.
"""

import argparse
import contextlib
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_LINES_KEPT = 300
_ABOUT = """
import torch
from outsize.memory.tiers import cuda
print("torch", torch.__version__, "CUDA", torch.version.cuda, "cuDNN", torch.backends.cudnn.version())
print("expandable segments:", cuda.has_expandable_segments())
for index in range(torch.cuda.device_count()):
    card = torch.cuda.get_device_properties(index)
    print(card.name, f"{card.major}.{card.minor}, {card.total_memory >> 20} MiB, {card.multi_processor_count} SMs")
raise SystemExit(not torch.cuda.is_available() and "torch finds no GPU")
"""


def checks(*, stand_in):
    """Each one's name, its arguments for Python, and the most seconds that it may take."""

    def tests(name):
        options = ["--confcutdir=tests/gpu", "-p", "no:cacheprovider", "-v", "--tb=short", "-rs", "--no-header"]
        return ["-m", "pytest", f"tests/gpu/test_{name}.py", *options, *["--stand-in"] * stand_in]

    yield "The limit, spilling and tiling", tests("on_a_gpu"), 90
    yield "The allocator and the streams", tests("allocator_and_streams"), 50
    yield "Dropout, attention, norms and recurrent layers", tests("tiling_cudas_kernels"), 70
    yield "cuDNN, mixed precision, Triton and Keras", tests("with_cudas_libraries"), 130
    for workload, needs in {"dynamic": "torch", "brain": "nilearn", "resnet50": "transformers"}.items():
        if importlib.util.find_spec(needs) and not stand_in:
            options = ["--device", "cuda", "--workloads", workload, "--peers"]
            yield f"The speed of {workload}", ["benchmarks/against_peers.py", *options], 60
    yield "Whole jobs", tests("jobs_on_a_gpu"), 90
    yield "Runs across devices", tests("runs_across_devices"), 20


def run(arguments, seconds):
    """The verdict and the output, without the name of the home folder."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, stdout=output, stderr=output)
        try:
            verdict = f"FAILED (exit code {code})" if (code := process.wait(seconds)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"STOPPED after {seconds:.0f} s"
            end(process)
        output.seek(0)
        lines = [line for line in output.read().splitlines() if " PASSED " not in line]
    return verdict, "\n".join(lines[-_LINES_KEPT:]).replace(str(ROOT), ".").replace(str(Path.home()), "~")


def end(process):
    import psutil

    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_report.md"))
    parser.add_argument("--seconds", type=float, default=570, help="for all checks together")
    parser.add_argument("--stand-in", action="store_true", help="try this script without a GPU")
    options, started = parser.parse_args(), time.monotonic()
    verdict, about = run(["-c", _ABOUT], 60)
    if not importlib.util.find_spec("pytest") or (verdict != "passed" and not options.stand_in):
        sys.exit(f"{about}\nThis needs a GPU, and in {sys.executable}: pip install . pytest safetensors")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    head = f"# outsize on a GPU\n\n```\n{platform.platform()}, Python {platform.python_version()}\n{about}\n```\n"
    verdicts, details = {}, []
    for name, arguments, most in checks(stand_in=options.stand_in):
        left = options.seconds - (time.monotonic() - started)
        verdicts[name], output = run(arguments, min(most, left)) if left > 1 else ("NOT RUN, for lack of time", "")
        print(f"{name}: {verdicts[name]}", file=sys.stderr, flush=True)
        details.append(f"## {name}\n\n```\n{output}\n```\n")
        summary = "".join(f"- {each}: {outcome}\n" for each, outcome in verdicts.items())
        options.out.write_text("\n".join([head, summary, *details]), encoding="utf-8")
    print(options.out)
    sys.exit(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    main()
