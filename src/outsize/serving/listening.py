"""What every server has: a socket on loopback unless told otherwise, a token for any other, and a thread to run in."""

import functools
import hmac
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from outsize.data.loading.feeders.protocol import TOKEN_VARIABLE

try:
    import uvicorn
    from fastapi import HTTPException, Request
except ImportError as error:
    raise ImportError(f'Serving needs {error.name}: pip install "outsize[feed]"') from None

_SHORTEST_TOKEN, _MOST_CONNECTIONS, _IDLE_SECONDS, _SECONDS_TO_WIND_DOWN = 16, 4096, 120, 25


def listener(host: str, port: int, token: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not _is_loopback(str(address[0])) and len(token) < _SHORTEST_TOKEN:
            raise ValueError(
                f"Others can reach {host}, so it needs a token. Set {TOKEN_VARIABLE} to the same {_SHORTEST_TOKEN} or "
                "more random characters here and where it is used."
            )
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(
            f"Cannot listen on {host!r:.80}, port {port}: {cause}. Give another `host` or `port`."
        ) from None


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def admit(request: Request, token: str) -> None:
    """Without a token, the name that it is called by has to be loopback's, or a web page could reach it."""
    if token:
        if not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})
    elif not _is_loopback_header(request.headers.get("host", "")) or "origin" in request.headers:
        raise HTTPException(403, f"Call it by localhost and not from a web page, or start it with {TOKEN_VARIABLE}.")


@contextmanager
def serving(app: Any, listening: socket.socket) -> Iterator[Callable[[], None]]:
    """Gives what stops it from taking requests, and waits for those under way."""
    limits: dict[str, Any] = {"limit_concurrency": _MOST_CONNECTIONS, "timeout_keep_alive": _IDLE_SECONDS}
    unused: dict[str, Any] = dict.fromkeys(["access_log", "proxy_headers", "server_header"], False)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none", **limits | unused))
    thread = threading.Thread(target=server.run, args=[[listening]], name="outsize-server", daemon=True)
    thread.start()

    def wind_down() -> None:
        server.should_exit = True
        thread.join(_SECONDS_TO_WIND_DOWN)

    try:
        yield wind_down
    finally:
        server.should_exit = server.force_exit = True


@functools.lru_cache(maxsize=16)
def _is_loopback_header(header: str) -> bool:
    try:
        return _is_loopback(urlsplit(f"//{header}").hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
