"""One connection to one feeder. It follows no redirect and uses no proxy, so the token goes nowhere else."""

import http.client
import json
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from outsize.data.loading.batch_builder import BuiltBatch
from outsize.data.loading.feeders import protocol
from outsize.data.loading.sharding import DataShard
from outsize.runtime.urls import shown

_SECONDS_TO_CONNECT, _LARGEST_BATCH, _LARGEST_ERROR = 5, 2**34, 2**16


class FeederLost(Exception):
    """The feeder does not answer, or not with a batch. It may come back."""


class FeederRefused(Exception):
    """The feeder has another job, or wants another token."""


class FeederFailed(Exception):
    """The feeder could not make that batch."""


def checked_urls(urls: Any) -> tuple[str, ...]:
    found = (urls,) if isinstance(urls, str) else tuple(urls)
    for url in found:
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except (ValueError, TypeError, AttributeError):
            is_sound = False
        if not is_sound or not url.isascii() or not url.isprintable() or " " in url:
            raise ValueError(
                f'Each of `feeders` is a URL such as "http://10.0.0.2:8470", not {shown(str(url))!r:.80}. '
                f"A token goes in the variable {protocol.TOKEN_VARIABLE}."
            )
    return found


class Connection:
    """An HTTP connection to one feeder."""

    def __init__(self, url: str, facts: dict[str, Any], data_shard: DataShard | None, timeout: float) -> None:
        parts, self._facts, self._timeout = urlsplit(url), facts, timeout
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(parts.hostname or "", parts.port, timeout=_SECONDS_TO_CONNECT)
        self._root, self._query = (
            parts.path.rstrip("/"),
            f"?rank={data_shard.rank}&size={data_shard.size}" if data_shard else "",
        )
        self._headers = {protocol.JOB_HEADER: protocol.name_of(facts)}
        if token := protocol.token():
            self._headers["Authorization"] = f"Bearer {token}"

    def fetch(self, epoch: int, number: int) -> BuiltBatch:
        try:
            status, body = self._get(f"{self._root}/batches/{epoch}/{number}{self._query}")
            if status != http.HTTPStatus.OK:
                raise self._complaint(status, body)
            made = protocol.decode(body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise FeederLost(getattr(error, "strerror", None) or f"{error!s:.100}" or type(error).__name__) from None
        made.number = number
        return made

    def close(self) -> None:
        self._connection.close()

    def interrupt(self) -> None:
        """From another thread."""
        with suppress(OSError, AttributeError):
            self._connection.sock.shutdown(socket.SHUT_RDWR)

    def _get(self, path: str) -> tuple[int, bytes]:
        if self._connection.sock:
            with suppress(ConnectionError):  # A server may close a connection that has been idle.
                return self._exchange(path)
            self.close()
        self._connection.connect()
        self._connection.sock.settimeout(self._timeout)
        return self._exchange(path)

    def _exchange(self, path: str) -> tuple[int, bytes]:
        self._connection.request("GET", path, headers=self._headers)
        with self._connection.getresponse() as response:
            most = _LARGEST_BATCH if response.status == http.HTTPStatus.OK else _LARGEST_ERROR
            if response.length is None or response.length > most:
                raise ValueError(f"its answer, with status {response.status}, has no length or is too long")
            return response.status, response.read()

    def _complaint(self, status: int, body: bytes) -> Exception:
        try:
            said = json.loads(body)["detail"]
        except (ValueError, KeyError, TypeError, RecursionError):
            said = None
        if status == http.HTTPStatus.CONFLICT and isinstance(said, dict):
            return FeederRefused(f"it has another job: {protocol.differences(self._facts, said)}")
        if status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
            return FeederRefused(f"it wants another token. Set {protocol.TOKEN_VARIABLE} as it is set there")
        if status == http.HTTPStatus.UNPROCESSABLE_ENTITY:
            return FeederFailed(f"{said!a:.400}")
        return FeederLost(f"it answers with status {status}")
