"""A loader with no feeders is the truth."""

import dataclasses
import http.client
import http.server
import itertools
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import outsize
from outsize import Loader
from outsize.cli.app import app
from outsize.cli.job_file import load_job
from outsize.data import DataError, WorkerError
from outsize.data.loading.batch_builder import BuiltBatch
from outsize.data.loading.feeders import client, protocol
from outsize.data.loading.loader import loader_with, settings_of
from outsize.data.loading.sharding import DataShard

TOKEN = "a-token-of-some-length"
JOB = """
import random, numpy as np, torch, outsize

def augment(sample):
    noise = torch.rand(3) + np.random.rand() + random.random()
    return {{"input": sample[0] + noise, "target": sample[1] % 2, "id": str(sample[1])}}

data = [(torch.full((3,), float(at)), at) for at in range(100)]
loader = outsize.Loader(data, 4, True, seed={seed}, transform=augment, echo=2, feeders={urls})
job = outsize.Job(lambda: torch.nn.Linear(3, 2), loader, validation=0.1, loss=torch.nn.functional.cross_entropy,
                  optimizer=torch.optim.Adam)
"""


def job_in(folder, urls=(), seed=0, text=JOB):
    (file := folder / "job.py").write_text(text.format(urls=list(urls), seed=seed))
    return load_job(file)


@contextmanager
def feeders(folder, count, **variables):
    command = [sys.executable, "-m", "outsize", "feed", folder / "job.py", "--port", "0"]
    with ExitStack() as stack:
        options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | variables}
        processes = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(count)]
        for process in processes:
            stack.callback(process.kill)
        yield {process.stdout.readline().strip(): process for process in processes}


def assert_same(found, truth):
    assert [each.pop("id") for each in found] == [each.pop("id") for each in truth]
    torch.testing.assert_close(found, truth, rtol=0, atol=0)


def get(url, path, **headers):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", path, headers=headers)
        return (response := connection.getresponse()).status, response.read()


@pytest.mark.slow
def test_batches_stay_the_same_as_feeders_hang_and_die(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_LEAST_PATIENCE_SECONDS", 60)
    monkeypatch.setenv("OUTSIZE_TOKEN", TOKEN)
    local = job_in(tmp_path)
    with feeders(tmp_path, 2) as running:
        (url, first), (_, second) = running.items()
        assert [each.laddr.ip for each in psutil.Process(first.pid).net_connections() if each.status == "LISTEN"] == [
            "127.0.0.1"
        ]
        job = job_in(tmp_path, running)

        run = outsize.fit(job, epochs=2)
        np.testing.assert_array_equal(run.losses, outsize.fit(local, epochs=2).losses)
        assert run.loading.fed == run.step - 2

        shares = [list(loader_with(each.loading[0], data_shard=DataShard(2, 3))) for each in (job, local)]
        assert [each.samples for each in shares[0]] == [each.samples for each in shares[1]]
        assert_same(*([each.batch for each in share] for share in shares))

        allowed = {"Authorization": f"Bearer {TOKEN}"}
        assert safetensors.torch.load(get(url, "/batches/5/0", **allowed)[1])["0"].shape == (4, 3)
        paths = ["/batches/0/45", "/batches/-1/0", "/batches/0/0?rank=2&size=2"]
        assert [get(url, path, **allowed)[0] for path in paths] == [404, 422, 404]
        assert [get(url, "/job", **each)[0] for each in ({}, {"Authorization": "Bearer é"}, allowed)] == [401, 401, 200]
        for other, message in [
            ({"seed": 1}, "seed is 0 there and 1 here"),
            ({"text": JOB.replace("% 2", "% 2 % 5")}, "transform differs"),
            ({"text": JOB.replace("float(at)", "float(at % 99)")}, "the data differs"),
        ]:
            with pytest.raises(DataError, match=f"is refused.*{message}"):
                next(iter(loader_with(job_in(tmp_path, [url], **other).loading[0])))
        with pytest.raises(DataError, match="its batch 0 of epoch 0 is not the one that is made here"):
            next(iter(loader_with(job.loading[0], transform=lambda sample: sample)))

        monkeypatch.setattr(client, "_LEAST_PATIENCE_SECONDS", 2)
        found, truth = [], loader_with(local.loading[0])
        with loader_with(job.loading[0]) as loader:
            for batch in itertools.chain(loader, loader, loader):
                found.append(batch)
                {10: psutil.Process(first.pid).suspend, 60: first.kill, 70: second.kill}.get(len(found), int)()
            assert_same(found, [*truth, *truth, *truth])
            assert (30 <= loader.report().fed < 90, "no feeder was left" in str(loader.report())) == (True, True)
    with pytest.raises(WorkerError, match=r"No feeder works.*refused"):
        outsize.fit(job, steps=1)


KERAS_JOB = """
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras, numpy as np, outsize

class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rows = np.arange(24.0)
    def __len__(self):
        return 6
    def __getitem__(self, index):
        if os.environ.get("BREAKS") and index == 4 and self.rows[0] == 0:
            raise OSError("The disk has failed.")
        return self.rows[4 * index : 4 * index + 4, None].copy(), np.zeros(4)
    def on_epoch_end(self):
        np.random.shuffle(self.rows)

job = outsize.Job(keras.Sequential, outsize.Loader(Shuffling(), feeders={urls}))
"""


@pytest.mark.slow
def test_a_keras_dataset_that_shuffles_itself_and_fails_only_on_the_feeder(keras, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_LEAST_PATIENCE_SECONDS", 60)
    local = job_in(tmp_path, text=KERAS_JOB).data
    truth = [list(local) for _ in range(3)]
    with feeders(tmp_path, 1, BREAKS="1") as running:
        assert get(*running, "/job", Host="example.com")[0] == 403
        for _ in range(2):  # The second time, the feeder has to go back.
            loader = job_in(tmp_path, running, text=KERAS_JOB).data
            torch.testing.assert_close([list(loader) for _ in range(3)], truth, rtol=0, atol=0)
            assert (10 <= loader.report().fed < 15, "The disk has failed" in str(loader.report())) == (True, True)


LEAVES = st.sampled_from(
    [
        None, True, -3, float("inf"), "é\x1b", b"\xff", np.float32(2), np.arange(6).reshape(2, 3).T, torch.tensor(1),
        torch.ones(0, 2), torch.arange(4.0).bfloat16(),
        torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    ]
)  # fmt: skip


@given(st.recursive(LEAVES, lambda s: st.lists(s) | st.tuples(s, s) | st.dictionaries(st.text() | st.integers(), s)))
def test_a_batch_arrives_as_it_was_sent(batch):
    def outline(value):
        if isinstance(value, dict | list | tuple):
            return type(value), list(map(outline, value.items() if isinstance(value, dict) else value))
        return type(value), repr(value), value.stride() if torch.is_tensor(value) else getattr(value, "strides", None)

    assert outline(protocol.decode(protocol.encode(BuiltBatch(1, [batch]))).content) == outline([batch])


def test_a_server_that_is_no_feeder_and_a_batch_that_cannot_travel():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\n\x80\x04N.")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            loader = Loader(range(9), feeders=f"http://127.0.0.1:{server.server_port}")
            with pytest.raises(WorkerError, match="its answer is not a batch"):
                list(loader)
            with pytest.raises(DataError, match="holds a set"):
                list(loader_with(dataclasses.replace(settings_of(loader), collate_fn=set)))
        finally:
            server.shutdown()


def test_mistakes(tmp_path):
    for urls in ("10.0.0.2:8470", ["http://user:secret@host"], ["http://host:port"], [3]):
        with pytest.raises(ValueError, match="Each of `feeders` is a URL") as caught:
            Loader(range(3), feeders=urls)
        assert "secret" not in str(caught.value)
    with pytest.raises(ValueError, match="a stream"):
        Loader(lambda: iter([]), feeders="http://127.0.0.1:1")
    job_in(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for option, message in [("--host=0.0.0.0", "needs a token"), (f"--port={taken.getsockname()[1]}", "in use")]:
            done = CliRunner().invoke(app, ["feed", str(tmp_path / "job.py"), option], env={"OUTSIZE_TOKEN": ""})
            assert (done.exit_code, message in done.stderr) == (2, True)
