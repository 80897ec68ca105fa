"""Runs on two machines, one of which loses its worker. The machines are network namespaces, which needs root."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import models
import numpy as np
import psutil
import pytest

import outsize

pytestmark = pytest.mark.slow
ADDRESSES = ["10.213.0.1", "10.213.0.2"]
JOB = """
import json, os, pathlib, sys, time
import torch, models, outsize

def slowly(output, target):
    time.sleep(0.2)
    return torch.nn.functional.cross_entropy(output, target)

def noting_the_process(sample):
    pathlib.Path(FOLDER, f"pid-{os.getpid()}").touch()
    return {"input": torch.as_tensor(sample["input"]).double(), "target": sample["target"]}

FOLDER, (inputs, targets) = os.getcwd(), models.cnn().data
# No batch of two and a low rate, so that the training does not amplify rounding.
gently = lambda parameters: torch.optim.SGD(parameters, 0.005, momentum=0.9)
make = lambda data: models.cnn(data=data, loss=slowly, transform=noting_the_process, optimizer=gently, batch_size=8)
own = {"input": inputs.float(), "target": targets}
options = {"steps": 30, "save_every": 2, "run_dir": "run"}
"""
REPORT = """
with open(f"result-{os.getpid()}", "w") as file:
    json.dump({"losses": run.losses.tolist(), "notes": run.notes, "ranks": len(run.ranks)}, file)
"""


@pytest.fixture
def machines():
    """Two that reach each other and nothing else."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root, and iproute2")
    names = [f"outsize-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        link = f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"
        subprocess.run(["ip", *link.split()], check=True)
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *command.split()], check=True)
        yield names


@contextmanager
def running(machine, command, folder, name, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(models.__file__).parent), "OMP_NUM_THREADS": "1"} | variables
    with (folder / f"{name}.log").open("w") as log:
        process = psutil.Popen(
            ["ip", "netns", "exec", machine, *command], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()
        process.wait()


def wait_for(condition, folder):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline, "\n".join(log.read_text()[-3000:] for log in folder.glob("*.log"))
        time.sleep(0.2)
    return found


def is_under_way(folder):
    return any(int(each.name[5:14]) >= 6 for each in folder.glob("run/checkpoints/step-*"))


def assert_it_went_on_as_if_nothing_had_happened(folder, monkeypatch):
    result = json.loads(next(folder.glob("result-*")).read_text())
    assert (result["notes"][0].startswith("Going on after step"), result["ranks"]) == (True, 2)
    pids = [int(each.name[4:]) for each in folder.glob("pid-*")]
    wait_for(
        lambda: not [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"], folder
    )
    monkeypatch.chdir(folder)
    exec(JOB, names := {})
    alone = outsize.fit(names["make"](names["own"]), steps=30).losses
    np.testing.assert_allclose(result["losses"], alone, rtol=0, atol=1e-9)


def test_torchrun_goes_on_after_a_worker_is_killed(machines, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(f"{JOB}\nrun = outsize.fit(make(own), **options)\n{REPORT}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    with ExitStack() as stack:
        agents = []
        for number, (machine, address) in enumerate(zip(machines, ADDRESSES, strict=True)):
            meeting = [
                f"--rdzv-endpoint={ADDRESSES[0]}:29400",
                f"--rdzv-conf=is_host={not number}",
                f"--local-addr={address}",
            ]
            agents.append(stack.enter_context(running(machine, [*torchrun, *meeting, "train.py"], tmp_path, machine)))
        wait_for(lambda: is_under_way(tmp_path), tmp_path)
        agents[1].children()[0].send_signal(signal.SIGKILL)
        wait_for(lambda: all(agent.poll() is not None for agent in agents), tmp_path)
        assert [agent.returncode for agent in agents] == [0, 0]
    assert_it_went_on_as_if_nothing_had_happened(tmp_path, monkeypatch)


@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java: apt install default-jre-headless")
def test_a_standalone_spark_cluster_goes_on_after_an_executor_is_killed(machines, tmp_path, monkeypatch):
    import pyspark

    master, home = f"spark://{ADDRESSES[0]}:7077", Path(pyspark.__file__).parent
    driver = f"""
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("{master}").config("spark.executor.memory", "600m").getOrCreate()
frame = spark.createDataFrame(list(zip(range(16), inputs.float().tolist(), targets.tolist())), ["id", "x", "y"])
run = outsize.spark.fit(make(None), frame, input="x", target="y", order_by="id", workers=2, **options)
"""
    (tmp_path / "train.py").write_text(JOB + driver + REPORT)

    def start(number, command, name):
        places = {
            "SPARK_LOCAL_IP": ADDRESSES[number],
            "SPARK_LOCAL_HOSTNAME": ADDRESSES[number],
            "SPARK_HOME": str(home),
        }
        return stack.enter_context(
            running(machines[number], command, tmp_path, name, PYSPARK_PYTHON=sys.executable, **places)
        )

    with ExitStack() as stack:
        start(0, [home / "bin/spark-class", "org.apache.spark.deploy.master.Master", "--host", ADDRESSES[0]], "master")
        worker = [
            home / "bin/spark-class",
            "org.apache.spark.deploy.worker.Worker",
            master,
            "--cores",
            "1",
            "--memory",
            "1g",
        ]
        workers = [
            start(number, [*worker, "--work-dir", tmp_path / f"work-{number}"], f"worker-{number}")
            for number in range(2)
        ]
        training = start(0, [sys.executable, "train.py"], "driver")
        wait_for(lambda: is_under_way(tmp_path) or training.poll() is not None, tmp_path)
        next(each for each in workers[1].children() if each.name() == "java").kill()
        wait_for(lambda: training.poll() is not None, tmp_path)
        assert training.returncode == 0, (tmp_path / "driver.log").read_text()[-5000:]
    assert "A worker was lost" in (tmp_path / "driver.log").read_text()
    assert_it_went_on_as_if_nothing_had_happened(tmp_path, monkeypatch)
