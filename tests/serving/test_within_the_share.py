"""The server and ONNX Runtime stay inside the limit, by the kernel's count."""

import http.client
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import fresh_process
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

MIB = 2**20


def save_graph(path, nodes, inputs, outputs, **constants):
    described = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (inputs, outputs)]
    values = [onnx.numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "graph", *described, values)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path)


def test_onnx_runtime_is_held_to_its_share(tmp_path):
    """Each value of a sample takes 1 MiB on the way."""
    nodes = [helper.make_node("Tile", ["x", "times"], ["wide"]), helper.make_node("ReduceMax", ["wide", "axes"], ["y"])]
    save_graph(tmp_path / "wide.onnx", nodes, ("x", ["batch", "n"]), ("y", ["batch", 1]), times=[1, 2**18], axes=[1])
    found = fresh_process.run(
        """
        model, inputs = outsize.load("wide.onnx"), torch.rand(40, 16)
        base = start_measuring()
        is_right = torch.equal(model(inputs, memory="+150MiB", batch_size=40), inputs.amax(1, True))
        try:
            model(torch.rand(1, 300), memory="+150MiB")
        except outsize.BudgetError as error:
            answer(is_right=is_right, error=str(error), peak=status("VmHWM") - base)
        """,
        tmp_path,
    )
    assert (found["is_right"], found["peak"] <= 150 * MIB, "ONNX Runtime's share" in found["error"]) == (True,) * 3


@pytest.mark.slow
def test_a_flood_of_large_requests_and_replies(tmp_path):
    node = helper.make_node("Tile", ["input", "times"], ["y"])
    save_graph(tmp_path / "model.onnx", [node], ("input", ["batch", 256]), ("y", ["batch", 1024]), times=[1, 4])
    command = [sys.executable, "-m", "outsize", "serve", "model.onnx", "--memory=700MiB", "--port=0", "--name=m"]

    def request(rows, *, as_json):
        entry = {"name": "input", "datatype": "FP32", "shape": [rows, 256]}
        if as_json:
            return json.dumps({"inputs": [entry | {"data": [1] * (256 * rows)}]}, separators=(",", ":")).encode(), {}
        head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": 1024 * rows}}]}).encode()
        return head + bytes(1024 * rows), {"Inference-Header-Content-Length": len(head)}

    def post(body, headers):
        with closing(http.client.HTTPConnection(address, timeout=120)) as connection, suppress(ConnectionError):
            connection.request("POST", "/v2/models/m/infer", body, headers)
            (response := connection.getresponse()).read()
            return response.status

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip().removeprefix("http://")
            kinds = [request(rows, as_json=as_json) for rows in (2000, 8000, 30_000) for as_json in (False, True)]
            with ThreadPoolExecutor(600) as pool:
                statuses = set(pool.map(lambda each: post(*each), kinds * 200))
            assert post(*kinds[0]) == 200
            peak = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        finally:
            server.terminate()
    assert ({200, 413, 429} <= statuses <= {200, 413, 429, None}, peak <= 700 * MIB) == (True, True), (statuses, peak)
