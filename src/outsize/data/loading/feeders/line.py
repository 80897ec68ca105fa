"""One connection to one feeder. It follows no redirect and uses no proxy, so the token goes nowhere else."""

import http.client
import json
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from outsize.data.loading.dealing import Hand
from outsize.data.loading.feeders import bodies, contract
from outsize.data.loading.recipe import Made
from outsize.files.urls import shown

_SECONDS_TO_CONNECT, _LARGEST_BATCH, _LARGEST_ERROR = 5, 2**34, 2**16


class Lost(Exception):
    """The feeder does not answer, or not with a batch. It may come back."""


class Refused(Exception):
    """It has another job, or wants another token."""


class Failed(Exception):
    """It could not make that batch."""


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
                f"A token goes in the variable {contract.TOKEN_VARIABLE}."
            )
    return found


class Line:
    def __init__(self, url: str, facts: dict[str, Any], hand: Hand | None, timeout: float) -> None:
        parts, self._facts, self._timeout = urlsplit(url), facts, timeout
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(parts.hostname or "", parts.port, timeout=_SECONDS_TO_CONNECT)
        self._root, self._query = parts.path.rstrip("/"), f"?rank={hand.rank}&size={hand.size}" if hand else ""
        self._headers = {contract.JOB_HEADER: contract.name_of(facts)}
        if token := contract.token():
            self._headers["Authorization"] = f"Bearer {token}"

    def fetch(self, epoch: int, number: int) -> Made:
        try:
            status, body = self._get(f"{self._root}/batches/{epoch}/{number}{self._query}")
            if status != http.HTTPStatus.OK:
                raise self._complaint(status, body)
            made = bodies.decode(body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise Lost(getattr(error, "strerror", None) or f"{error!s:.100}" or type(error).__name__) from None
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
            return Refused(f"it has another job: {contract.differences(self._facts, said)}")
        if status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
            return Refused(f"it wants another token. Set {contract.TOKEN_VARIABLE} as it is set there")
        if status == http.HTTPStatus.UNPROCESSABLE_ENTITY:
            return Failed(f"{said!a:.400}")
        return Lost(f"it answers with status {status}")
