"""A real S3 server on loopback: MinIO, which conda-forge has as minio-server."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec


@contextmanager
def bucket(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Its URL and its `storage_options`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, secret = f"127.0.0.1:{probe.getsockname()[1]}", secrets.token_hex(16)
    settings = {
        "MINIO_ROOT_USER": "outsize",
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]
    options = {"key": "outsize", "secret": secret, "endpoint_url": f"http://{address}"}
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            _make_bucket(options)
            yield "s3://weights", options
        finally:
            server.kill()


def _make_bucket(options: dict[str, Any]) -> None:
    deadline = time.monotonic() + 60
    while True:
        try:
            return fsspec.filesystem("s3", **options).mkdir("weights")
        except Exception:  # It is still starting.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
