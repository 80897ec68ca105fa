"""A real server, and NVIDIA's own client."""

import gzip
import http.client
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from torch import nn
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from outsize import Exchange, fit, predict
from outsize.cli.job_file import load_job
from outsize.serving.inference import protocol
from outsize.serving.inference.learning.examples import Examples
from outsize.serving.inference.learning.online_trainer import read_progress

JOB = """
import os, time, torch, outsize
from torch import nn

class Model(nn.Sequential):
    def forward(self, x):
        if x.max() > 2000:
            raise ZeroDivisionError
        while x.max() > 1000 and not os.path.exists(__file__ + ".go"):
            time.sleep(0.01)
        return super().forward(x)

points = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1, 0, 0])
job = outsize.Job(
    lambda: Model(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2)),
    (points, (points[:, 0] > 0.5).long() ^ (torch.arange(2000) % 20 == 0)),
    batch_size=32,
    validation=0.25,
    loss=nn.functional.cross_entropy,
    optimizer=lambda parameters: torch.optim.Adam(parameters, 0.02),
)
"""
TEXT_JOB = """
import torch, outsize
from torch import nn

def collate(samples):
    ids = [torch.tensor(list(text.encode())) for text, _ in samples]
    return nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.tensor([label for _, label in samples])

texts = [("très bien", 1), ("bad", 0)]
job = outsize.Job(
    lambda: nn.EmbeddingBag(256, 2, padding_idx=0), texts, collate_fn=collate, batch_size=2,
    loss=nn.functional.cross_entropy, optimizer=torch.optim.Adam,
)
"""
INFER, DEEP = "/v2/models/model/infer", "[" * 1000 + "]" * 1000


class Server:
    def __init__(self, process):
        self.process, self.address = process, process.stdout.readline().strip().removeprefix("http://")

    def call(self, path, body=None, **headers):
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(
                "GET" if body is None else "POST", path, data, {k.replace("_", "-"): v for k, v in headers.items()}
            )
            text = (response := connection.getresponse()).read().decode()
            return response.status, json.loads(text) if text.startswith("{") else text

    def until(self, path, condition):
        deadline = time.monotonic() + 120
        while not condition(found := self.call(path)[1]):
            assert time.monotonic() < deadline, found
            time.sleep(0.02)
        return found


def body_of(points, targets=None, **changes):
    inputs = [
        {"name": "input", "datatype": "FP32", "shape": list(np.shape(points)), "data": np.asarray(points).tolist()}
        | changes
    ]
    if targets is not None:
        inputs.append(
            {"name": "target", "datatype": "INT64", "shape": [len(targets)], "data": np.asarray(targets, int).tolist()}
        )
    return {"inputs": inputs}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    (file := tmp_path_factory.mktemp("served") / "job.py").write_text(JOB)
    return fit(load_job(file), epochs=4, run_dir=file.with_name("run"))


@contextmanager
def served(run, *options, **environment):
    command = [sys.executable, "-m", "outsize", "serve", run.weights_path.parent, "--trust-code", "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(run):
    with served(run, "--follow", run.weights_path.with_name("new"), "--max-body=1MiB", "--max-queue=20") as found:
        yield found


def test_tritonclient_works_unchanged(server):
    points = np.random.randn(5, 4).astype("float32")
    with triton.InferenceServerClient(server.address) as client:
        assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("model")) == (True,) * 3
        assert (client.is_model_ready("other"), client.get_server_metadata()["name"]) == (False, "outsize")
        assert client.get_model_metadata("model")["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 4]}]
        assert client.get_model_config("model")["output"][0]["dims"] == [2]
        truth = np.reshape(server.call(INFER, body_of(points))[1]["outputs"][0]["data"], (5, 2))
        for is_binary, compression in [(True, None), (False, None), (True, "gzip"), (False, "deflate")]:
            given = triton.InferInput("input", [5, 4], "FP32").set_data_from_numpy(points, is_binary)
            options = {"outputs": [triton.InferRequestedOutput("output", is_binary)], "request_id": "é"}
            result = client.infer("model", [given], request_compression_algorithm=compression, **options)
            np.testing.assert_allclose(result.as_numpy("output"), truth)
            assert result.get_response()["id"] == "é"
        top = client.infer("model", [given], outputs=[triton.InferRequestedOutput("output", class_count=1)])
        assert [int(each.split(b":")[1]) for each in top.as_numpy("output")[:, 0]] == truth.argmax(1).tolist()
        with pytest.raises(InferenceServerException, match="Expected 'input' of FP32"):
            client.infer(
                "model", [triton.InferInput("input", [5, 4], "FP64").set_data_from_numpy(points.astype(float))]
            )
    assert [
        each.laddr.ip for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"
    ] == ["127.0.0.1"]


def test_the_health_routes_answer_as_the_protocol_says(server):
    assert [server.call(f"/v2/{route}") for route in ("health/live", "health/ready", "models/model/ready")] == [
        (200, {"live": True}),
        (200, {"ready": True}),
        (200, {"name": "model", "ready": True}),
    ]


def test_a_text_model_takes_bytes(tmp_path):
    (tmp_path / "job.py").write_text(TEXT_JOB, "utf-8")
    run, texts = fit(load_job(tmp_path / "job.py"), steps=2, run_dir=tmp_path / "run"), ["é", "a longer one\n", "=1"]
    truth = [run.model(torch.tensor([list(text.encode())]))[0].tolist() for text in texts]
    np.testing.assert_allclose(predict(tmp_path / "run", texts, trust_code=True), truth, atol=1e-6)
    with served(run) as server, triton.InferenceServerClient(server.address) as client:
        assert client.get_model_metadata("model")["inputs"] == [{"name": "input", "datatype": "BYTES", "shape": [-1]}]
        for is_binary in (True, False):
            given = triton.InferInput("input", [3], "BYTES")
            given.set_data_from_numpy(np.array([text.encode() for text in texts], object), is_binary)
            np.testing.assert_allclose(client.infer("model", [given]).as_numpy("output"), truth, atol=1e-6)
        entry = {"name": "input", "datatype": "BYTES", "shape": [1]}
        assert server.call(INFER, {"inputs": [entry | {"data": [1]}]})[0] == 400
        for data in (b"\x01\0\0\0\xff", b"\x09\0\0\0a", b"\0\0\0\0a", b""):
            header = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(data)}}]}).encode()
            assert server.call(INFER, header + data, Inference_Header_Content_Length=str(len(header)))[0] == 400


def test_each_reply_is_of_the_version_that_it_names(server, run):
    exchange, model = (
        Exchange(run.weights_path.with_name("new")),
        nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2)),
    )
    truths, point, replies = {str(run.best_step): None}, torch.ones(1, 4), []

    def ask():
        while len(truths) < 5:
            replies.append(server.call(INFER, body_of(point)))

    with ThreadPoolExecutor(6) as pool:
        asking = [pool.submit(ask) for _ in range(6)]
        for _ in range(4):
            [layer.reset_parameters() for layer in model[::2]]
            number = str(exchange.publish(model).number)
            server.until("/v2/models/model", lambda found, number=number: found["versions"] == [number])
            truths[number] = model(point)[0].tolist()
        [each.result() for each in asking]
    assert ({status for status, _ in replies}, {"1", "2", "3"} <= {each["model_version"] for _, each in replies}) == (
        {200},
        True,
    )
    for _, reply in (each for each in replies if truths[each[1]["model_version"]]):
        assert reply["outputs"][0]["data"] == pytest.approx(truths[reply["model_version"]], abs=1e-5)
    model[0].bias.detach().fill_(torch.nan)
    for bad in (model, nn.Linear(2, 2)):
        exchange.publish(bad)
        time.sleep(0.6)
        assert server.call(INFER, body_of(point))[1]["outputs"][0]["data"] == pytest.approx(truths["4"], abs=1e-5)
    metrics = {
        s.name: s.value for each in text_string_to_metric_families(server.call("/metrics")[1]) for s in each.samples
    }
    assert (
        metrics["outsize_model_version"],
        metrics["outsize_batch_samples_count"] < metrics["outsize_request_seconds_count"],
    ) == (4, True)


def test_bad_requests_are_told_what_was_expected(server, run):
    point = [[1.0, 2, 3, 4]]
    for body, headers, status, message in [
        (body_of([[1.0, 2]]), {}, 400, "shape [-1, 4], and got 'FP32' and [1, 2]"),
        (body_of(point, name="x\x1b"), {}, 400, "It has 'input' of FP32"),
        (body_of(point, data=["1", 2, 3, 4]), {}, 400, "values of FP32"),
        (body_of(point, shape=[10**18, 4]), {}, 400, "as many values"),
        *((json.dumps(body_of(point, **{key: "@"})).replace('"@"', DEEP), {}, 400, "[[[") for key in ("shape", "name")),
        (body_of([[3000.0] * 4]), {}, 400, "ZeroDivisionError"),
        ("[" * 100_000, {}, 400, "nested over 1,024"),
        ("{", {}, 400, "not JSON"),
        ("", {"Content_Length": str(2**40)}, 413, "1,048,576 bytes"),
        (gzip.compress(b" " * 2**26), {"Content_Encoding": "gzip"}, 413, "1,048,576 bytes"),
        (body_of(point), {"Host": "example.com"}, 403, "localhost"),
        (body_of(point), {"Origin": "http://example.com"}, 403, "web page"),
    ]:
        found, reply = server.call(INFER, body, **headers)
        assert (found, message in reply["error"], "\x1b" in reply["error"]) == (status, True, False), reply
    with ThreadPoolExecutor(20) as pool:
        waiting = []
        for value in [1500.0, 3000.0, *[0.0] * 18]:  # The first holds the model up, and the second fails in a batch.
            waiting.append(pool.submit(server.call, INFER, body_of([[value] * 4])))
            server.until("/metrics", lambda text: f"outsize_waiting_requests {len(waiting)}.0" in text)
        refused = server.call(INFER, body_of(point))[0]
        run.weights_path.parent.with_name("job.py.go").touch()
    assert (refused, [each.result()[0] for each in waiting]) == (429, [200, 400, *[200] * 18])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["input", "INT8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "binary_data_size"]), inner),
)


@given(st.lists(st.tuples(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), JSON), min_size=20))
def test_any_json_is_read_right_or_refused(changes):
    sound = {"name": "input", "datatype": "INT8", "shape": [1, 2], "data": [1, 2]}
    for entry in [sound, *(sound | dict([change]) for change in changes)]:
        try:
            asked = protocol.parse(
                json.dumps({"inputs": [entry]}).encode(), None, [protocol.Spec("input", "INT8", [-1, 2])], []
            )
        except protocol.Refusal:
            assert entry != sound
        else:
            assert asked.arrays["input"].ravel().tolist() == np.ravel(entry["data"]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "folder"])
def test_it_learns_a_shift_refuses_wrong_labels_survives_a_kill_and_rolls_back(run, tmp_path, store, request):
    url, access = request.getfixturevalue("s3") if store == "s3" else (tmp_path, {})
    environment = {"FSSPEC_S3": json.dumps(access)}

    def accuracy(points, targets):
        return np.mean(
            np.reshape(server.call(INFER, body_of(points))[1]["outputs"][0]["data"], (-1, 2)).argmax(1) == targets
        )

    def teach(points, targets, rounds):
        assert server.call(f"{model}/examples", body_of(points, targets)) == (200, {"stored": len(points)})
        return server.until(f"{model}/learning", lambda found: len(found["rounds"]) == rounds)["rounds"][-1]["verdict"]

    model, options = "/v2/models/model", ["--learn", f"{url}/state", "--learn-steps=100"]
    old = np.random.randn(1000, 4) * [1, 1, 0, 0]
    shifted, labels = old + np.array([2, 0, 3, 0]), old[:, 0] > 0.5
    with served(run, *options, **environment) as server:
        before = accuracy(shifted[600:], labels[600:])
        assert teach(shifted[:600], labels[:600], 1) == "live"
        assert before < 0.7 < 0.9 < min(accuracy(shifted[600:], labels[600:]), accuracy(old, labels))
        assert [teach(each[:600] + 0.01, ~labels[:600], 2 + at) for at, each in enumerate([old, shifted])] == [
            "set aside"
        ] * 2
        assert server.call(f"{model}/examples", body_of(old[:1], [2]))[0] == 400
        assert server.call(f"{model}/examples", body_of(old[:7], labels[:7]))[0] == 200
    with served(run, *options, **environment) as server:
        status = server.call(f"{model}/learning")[1]
        assert (status["examples"], status["waiting"], status["model_version"]) == (1807, 7, "2")
        assert server.call(f"{model}/rollback", "") == (200, {"model_version": "3"})
        assert accuracy(shifted[600:], labels[600:]) == before
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_state_of_version_1_is_read(tmp_path):
    place = Exchange(
        shutil.copytree(Path(__file__).parents[1] / "frozen/learning-v1", tmp_path / "state")
    ).catalog.place
    found = [
        (each["target"].item(), each["input"].tolist()) for part in Examples(place).read([1], 2**20) for each in part
    ]
    assert sorted(found) == [(0, [1.0, 2.0]), (1, [3.0, 4.0])]
    assert read_progress(place)["waiting"] == [[1, 1]]
