"""Against a real HTTP server on loopback."""

import collections
import functools
import http.server
import threading
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from outsize import Loader, data
from outsize.data import DataError


@pytest.fixture
def server(tmp_path):
    """It ignores ranges, as simple servers do."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            served.requests[self.path] += 1
            if served.requests[self.path] <= served.failures.get(self.path, 0):
                return self.send_error(503)
            return super().do_GET()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as served:
        served.requests, served.failures = collections.Counter(), {}
        served.url, served.handle_error = f"http://127.0.0.1:{served.server_port}", lambda *arguments: None
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


@pytest.fixture
def arrays(tmp_path):
    for n in range(40):
        (folder := tmp_path / "set" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{n:02}.npy", np.full(2**18 - 128, n, np.uint8))


def test_a_cache_of_a_tenth_answers_a_tenth_of_each_later_epoch(server, arrays, tmp_path):
    loader = Loader(data.open(f"{server.url}/set/", cache="1MiB"), 8, shuffle=True, keep=False)
    local = Loader(data.open(tmp_path / "set"), 8, shuffle=True)
    for _ in range(3):
        torch.testing.assert_close(list(loader), list(local))
    assert (loader.report().cache_hits, loader.report().cache_reads) == (8, 120)
    assert sum(count for path, count in server.requests.items() if path.endswith(".npy")) == 112


def test_reads_are_tried_again_but_not_for_ever(server, arrays):
    server.failures = {"/set/a/00.npy": 2, "/set/a/02.npy": 99}
    remote = data.open(f"{server.url}/set/*/*.npy", retries=2)
    assert remote[0]["input"][0] == 0
    with pytest.raises(DataError, match=r"02\.npy could not be read in 3 tries"):
        remote[1]
    assert server.requests["/set/a/02.npy"] == 3


def test_tables_and_packs_at_a_url(server, arrays, tmp_path):
    pq.write_table(pa.table({"n": range(9)}), tmp_path / "a.parquet", row_group_size=2)
    (tmp_path / "a.csv").write_text("n\n7\n")
    data.pack([torch.tensor(n) for n in range(5)], tmp_path / "pack")
    assert data.open(f"{server.url}/a.parquet")[7] == data.open(f"{server.url}/a.csv")[0] == {"n": 7}
    assert list(data.open(f"{server.url}/pack")) == list(range(5))
    with pytest.raises(DataError, match="does not exist") as raised:
        data.open(server.url.replace("//", "//user:secret@") + "/b.csv?token=secret")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("scheme", "advice"), [("https", r"outsize\[http\]"), ("s3", r"outsize\[s3\]"), ("gs", "own")])
def test_a_missing_library_names_its_extra(scheme, advice):
    missing = mock.patch("fsspec.url_to_fs", side_effect=ImportError("fsspec's own advice"))
    with missing, pytest.raises(ImportError, match=advice):
        data.open(f"{scheme}://localhost/a.csv")
