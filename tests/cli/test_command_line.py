import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import safetensors.torch
import typer
from typer.testing import CliRunner

from outsize.cli.app import app
from outsize.cli.options import as_wrong_call

JOB = """
import torch, outsize
from neighbour import WIDTH

print("loading")
job = outsize.Job(
    lambda: torch.nn.Linear(WIDTH, 1),
    [(torch.ones(WIDTH), torch.zeros(1))] * 3,
    loss=torch.nn.functional.mse_loss,
    optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01),
)
"""


@pytest.fixture
def call(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/tiny.py").write_text(JOB, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "jobs/neighbour.py").write_text("WIDTH = 4")
    (tmp_path / "jobs/broken.py").write_text("1 / 0")

    def run(arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [sys.executable, "-m", "outsize", *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, text=True, timeout=120, **options)

    return run


def test_train_logs_plain_lines_and_saves_the_model(call, tmp_path):
    done = call("train jobs/tiny.py --memory 2GiB --epochs 2")
    assert done.returncode == 0, done.stderr
    assert re.match(r"step 1/6  loss [\d.]+  peak \d+ MiB of 2.00 GiB  ends by epochs in 0:00:\d\d\n", done.stderr)
    assert re.search(r"after step 6 \(epochs\).*runs/tiny/model.safetensors.*peak memory", done.stdout, re.DOTALL)
    assert safetensors.torch.load_file(tmp_path / "runs/tiny/model.safetensors")["weight"].shape == (1, 4)


@pytest.mark.slow
def test_train_resumes_and_doctor_examines_a_job_and_its_run(call):
    call("train jobs/tiny.py --steps 2")
    done = call("train jobs/tiny.py --steps 4 --max-time 1h --save-every 1 --json")
    assert (len(json.loads(done.stdout)["losses"]), "Going on after step 2" in done.stderr) == (4, True)
    found = json.loads(call("doctor jobs/tiny.py --run-dir runs/tiny --json").stdout)
    assert (found["findings"], "needs 3 validations" in found["notes"][0]) == ([], True)


def test_json_is_alone_on_stdout_and_a_terminal_gets_a_bar(call):
    screen, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    done = call(
        "train jobs/tiny.py --steps 2 --json --run-dir [red]", stderr=terminal, env=environment | {"TERM": "xterm"}
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):
            shown += chunk
    result = json.loads(done.stdout)
    assert (result["step"], len(result["losses"]), result["weights_path"]) == (2, 2, "[red]/model.safetensors")
    assert re.search("━.*step 2/2  loss", shown.decode())


@pytest.mark.parametrize(
    ("arguments", "code", "message", "has_traceback"),
    [
        ("jobs/missing.py --steps 1", 2, "does not exist", False),
        ("jobs/tiny.py", 2, "give --steps", False),
        ("jobs/tiny.py --steps 1 --memory 8G", 2, "GB (powers of 1000) or GiB", False),
        ("jobs/tiny.py --max-time 90", 2, "with its unit", False),
        ("jobs/neighbour.py --steps 1", 2, "defines no `job`", False),
        ("jobs/tiny.py --steps 1 --memory 30MiB", 1, "already holds", False),
        ("jobs/tiny.py --steps 1 --spill-dir /proc", 1, "--spill-dir", False),
        ("jobs/broken.py --steps 1", 1, 'broken.py", line 1', True),
    ],
)
def test_errors(call, arguments, code, message, has_traceback):
    done = call(f"train {arguments}")
    assert (done.returncode, "Traceback" in done.stderr) == (code, has_traceback)
    assert message in done.stderr


def test_an_error_names_only_what_the_command_line_has(tmp_path):
    with pytest.raises(typer.BadParameter, match="`path` or --spill-dir"), as_wrong_call():
        raise ValueError("`path` or `spill_dir`")
    (table := tmp_path / "table.csv").write_text("a,b\n1,2\n3\n")
    done = CliRunner().invoke(app, ["pack", str(table), str(tmp_path / "pack")])
    assert (done.exit_code, "call it in a Python file" in done.output) == (1, True)


def test_no_commands_summary_is_cut_off(call):
    assert "..." not in call("--help", env=os.environ | {"COLUMNS": "80"}).stdout.partition("Commands:")[2]


def test_the_demo_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "nilearn", None)
    done = CliRunner().invoke(app, ["demo"])
    assert (done.exit_code, 'nilearn: pip install "outsize[demo]"' in done.output) == (2, True)


def test_a_missing_extra_needs_no_traceback(call, tmp_path):
    (tmp_path / "lacking.py").write_text("import sys, outsize; sys.modules['sklearn'] = None; outsize.kernel")
    done = call("train lacking.py --steps 1")
    assert done.stderr == 'Error: Kernel methods need scikit-learn: pip install "outsize[kernel]"\n'


def test_help_does_not_import_torch(call):
    done = call("train --help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--memory" in done.stdout
    assert "typer" in done.stderr
    assert "torch" not in done.stderr


SCRIPT = """
import sys, torch
from neighbour import WIDTH

print(__name__, sys.argv[1:], int(torch.ones(WIDTH, 2**26).sum()) if "--big" in sys.argv else "")
sys.exit(3 if "--big" in sys.argv else 0)
"""


def test_run_gives_a_script_its_arguments_and_exit_code_inside_the_limit(call, tmp_path):
    (tmp_path / "jobs/script.py").write_text(SCRIPT)
    done = call("run --memory +100MiB jobs/script.py --big --memory -m --help")
    assert (done.returncode, done.stdout) == (3, f"__main__ ['--big', '--memory', '-m', '--help'] {2**28}\n")
    assert re.match(r"peak memory +\d+ MiB of \d+ MiB\nspilled +1\.00 GiB", done.stderr)


def test_run_takes_a_module(call):
    done = call("run -m json.tool --compact", input='{"a": 1}')
    assert (done.returncode, done.stdout) == (0, '{"a":1}\n')


def test_run_shows_the_scripts_own_traceback(call):
    done = call("run jobs/broken.py")
    assert done.returncode == 1
    assert re.match(r'Traceback.*\n  File ".*jobs/broken.py", line 1', done.stderr)


def test_plan_prints_json_and_draws(call, tmp_path):
    done = call("plan jobs/tiny.py --memory 2GiB --json --plot plan.png")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["fits"]
    assert found["plain_parts"]["weights"] == 20
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "runs").exists()
    assert call("plan jobs/tiny.py --plot plan.txt").returncode == 2


LOOP = """
import sys, torch

if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024, bias=False), torch.nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        loss = model(torch.rand(int(sys.argv[1]), 1024)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("stepped")
"""


def test_plan_stops_an_unedited_script_after_two_steps(call, tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    done = call("plan --memory 2GiB --json loop.py -- 4096")
    assert (done.returncode, done.stderr.count("stepped")) == (0, 2), done.stderr
    parts = {name: nbytes / 2**20 for name, nbytes in json.loads(done.stdout)["plain_parts"].items()}
    assert (parts["weights"], round(parts["optimizer"]), 64 <= parts["activations"] <= 112) == (4, 8, True), parts
