"""The server's routes, and its limits."""

import asyncio
import dataclasses
import functools
import importlib.metadata
import time
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from outsize.serving import listening
from outsize.serving.inference import protocol
from outsize.serving.inference.batching import Batcher, Task
from outsize.serving.inference.learning.online_trainer import OnlineTrainer
from outsize.serving.inference.metrics import Metrics
from outsize.serving.inference.protocol import Refusal

_SECONDS_FOR_A_BODY, _BODIES_AT_ONCE = 300, 2
_PIECE = 2**18
Handler = Callable[[Request], Awaitable[Response]]


@dataclasses.dataclass
class Routes:
    """The handlers for one model.

    Attributes:
        max_body: In bytes, also once unpacked. All bodies and replies together may take twice that.
        max_queue: The requests that may be under way.
        parse_bytes: What the objects of one request's JSON may take.
    """

    name: str
    batcher: Batcher
    metrics: Metrics
    trainer: OnlineTrainer | None
    token: str
    max_body: int
    max_queue: int
    parse_bytes: int = 2**40
    _requests: int = 0
    _bytes: int = 0
    _outputs_per_input: float = 0

    def table(self) -> list[Route]:
        models = ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"]
        posts = {f"{model}/infer": self._infer for model in models} | {"/v2/repository/index": self._index}
        gets: dict[str, Handler] = {"/v2": self._about, "/metrics": self._prometheus}
        for model in models:
            gets |= {model: self._metadata, f"{model}/ready": self._ready, f"{model}/config": self._config}
        if self.trainer:
            posts |= {f"{models[0]}/examples": self._examples, f"{models[0]}/rollback": self._roll_back}
            gets |= {f"{models[0]}/learning": self._learning}
        routes = [
            Route(path, self._counted(self._guarded(each), each.__name__[1:]), methods=["POST"])
            for path, each in posts.items()
        ]
        routes += [Route(path, self._guarded(each)) for path, each in gets.items()]
        routes += [Route(f"/v2/health/{kind}", _health) for kind in ("live", "ready")]  # Probes carry no token.
        return routes

    def app(self) -> ASGIApp:
        self.metrics.waiting.set_function(lambda: self._requests)
        self.batcher.on_done = lambda tasks: tasks[0].waiter.get_loop().call_soon_threadsafe(_wake, tasks)
        others = Starlette(routes=self.table(), exception_handlers={HTTPException: _http_error})
        usual, infer = f"/v2/models/{self.name}/infer", self._counted(self._guarded(self._infer), "infer")

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            """The usual request goes past the routing and the middleware, which take longer than a small model."""
            is_usual = scope["path"] == usual and scope["method"] == "POST"
            await (await infer(Request(scope, receive)) if is_usual else others)(scope, receive, send)

        return app

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            try:
                listening.admit(request, self.token)
                self._check_model(request)
                return await handler(request)
            except HTTPException as error:
                return await _http_error(request, error)
            except Refusal as refusal:
                headers = {"Retry-After": "1"} if refusal.status == 429 else None
                return JSONResponse({"error": ascii(str(refusal))[1:-1].replace("\\'", "'")}, refusal.status, headers)

        return guarded

    def _counted(self, handler: Handler, route: str) -> Handler:
        counter_for = functools.cache(functools.partial(self.metrics.requests.labels, route))

        async def counted(request: Request) -> Response:
            self._requests, request.state.nbytes = self._requests + 1, 0
            try:
                response = await handler(request)
            finally:
                self._requests, self._bytes = self._requests - 1, self._bytes - request.state.nbytes
            counter_for(response.status_code).inc()
            return response

        return counted

    def _check_model(self, request: Request) -> None:
        if request.path_params.get("name", self.name) != self.name:
            raise Refusal(f"There is no such model. This server has {self.name!r}.", 404)
        if request.path_params.get("version", live := self.batcher.predictor.version) != live:
            raise Refusal(f"That version is not live. Leave it out, or ask for {live}.", 404)

    async def _body(self, request: Request) -> bytes:
        if self._requests > self.max_queue:
            raise Refusal(f"{self.max_queue:,} requests are waiting. Try again soon.", 429)
        stated, parts = request.headers.get("content-length", ""), []
        self._take(request, int(stated) if stated.isdecimal() else 0)
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for part in request.stream():
                    parts.append(part)
                    self._take(request, 0 if stated else len(part))
        except (TimeoutError, ClientDisconnect):
            raise Refusal(f"The body did not come within {_SECONDS_FOR_A_BODY} s.", 408) from None
        if (encoding := request.headers.get("content-encoding", "identity")) == "identity":
            return b"".join(parts)
        try:  # Both gzip and deflate, which zlib tells apart.
            body = zlib.decompressobj(wbits=47).decompress(b"".join(parts), self.max_body + 1)
        except zlib.error:
            raise Refusal(
                f"The body is not sound {encoding!r:.20}. Send it as it is, or with gzip or deflate."
            ) from None
        self._take(request, max(0, len(body) - request.state.nbytes))
        return body

    async def _parsable(self, request: Request) -> bytes:
        body = await self._body(request)
        if protocol.bytes_to_parse(body, request.headers.get(protocol.HEADER_LENGTH)) > self.parse_bytes:
            raise Refusal("The JSON has too many values for the limit. Send the tensors as binary data.", 413)
        return body

    def _take_for_the_reply(self, request: Request, nbytes: int) -> None:
        if nbytes <= _PIECE:
            return
        if self._bytes > request.state.nbytes and self._bytes + nbytes > _BODIES_AT_ONCE * self.max_body:
            raise Refusal("The replies that are waiting fill the memory for them. Try again soon.", 429)
        self._bytes, request.state.nbytes = self._bytes + nbytes, request.state.nbytes + nbytes

    def _count(self, nbytes: int) -> None:
        self._bytes += nbytes

    def _take(self, request: Request, nbytes: int) -> None:
        if request.state.nbytes + nbytes > self.max_body:
            raise Refusal(f"The body is over {self.max_body:,} bytes. Send fewer samples, or raise --max-body.", 413)
        if self._bytes + nbytes > _BODIES_AT_ONCE * self.max_body:
            raise Refusal("The requests that are waiting fill the memory for them. Try again soon.", 429)
        self._bytes, request.state.nbytes = self._bytes + nbytes, request.state.nbytes + nbytes

    async def _infer(self, request: Request) -> Response:
        started, signature = time.perf_counter(), self.batcher.signature
        length = request.headers.get(protocol.HEADER_LENGTH)
        asked = protocol.parse(await self._parsable(request), length, signature.inputs, signature.outputs)
        given = sum(each.nbytes for each in asked.arrays.values())
        self._take_for_the_reply(request, int(given * self._outputs_per_input))
        self.batcher.submit(task := Task(asked.arrays, asyncio.get_running_loop().create_future()))
        await task.waiter
        if not isinstance(task.result, tuple):
            raise task.result or RuntimeError("The task has no result.")
        version, outputs = task.result
        if request.path_params.get("version", version) != version:
            raise Refusal(f"That version is not live. Leave it out, or ask for {version}.", 404)
        self._outputs_per_input = sum(each.nbytes for each in outputs.values()) / max(1, given)
        about = {"model_name": self.name, "model_version": version}
        body, headers = protocol.reply(about, asked, outputs, self.batcher.predictor.classes)
        self.metrics.seconds.observe(time.perf_counter() - started)
        if len(body) <= _PIECE:
            return Response(body, headers=headers)
        return _LargeReply(body, headers, self._count)

    async def _examples(self, request: Request) -> Response:
        assert self.trainer
        length = request.headers.get(protocol.HEADER_LENGTH)
        asked = protocol.parse(await self._parsable(request), length, self.trainer.specs, [])
        count = await asyncio.to_thread(self.trainer.store, asked.arrays)
        return JSONResponse({"stored": count})

    async def _roll_back(self, request: Request) -> Response:
        assert self.trainer
        wanted = protocol.parse_json(await self._parsable(request) or b"{}").get("version")
        return JSONResponse({"model_version": await asyncio.to_thread(self.trainer.roll_back, wanted)})

    async def _learning(self, request: Request) -> Response:
        assert self.trainer
        return JSONResponse(self.trainer.status())

    async def _about(self, request: Request) -> Response:
        version = importlib.metadata.version("outsize")
        return JSONResponse(
            {"name": "outsize", "version": version, "extensions": ["binary_tensor_data", "classification"]}
        )

    async def _index(self, request: Request) -> Response:
        return JSONResponse([{"name": self.name, "version": self.batcher.predictor.version, "state": "READY"}])

    async def _ready(self, request: Request) -> Response:
        return JSONResponse({"name": self.name, "ready": True})

    async def _metadata(self, request: Request) -> Response:
        signature, predictor = self.batcher.signature, self.batcher.predictor
        specs: dict[str, Any] = {
            kind: list(map(dataclasses.asdict, getattr(signature, kind))) for kind in ("inputs", "outputs")
        }
        about = {"name": self.name, "versions": [predictor.version], "platform": "outsize"}
        return JSONResponse(
            about | specs | ({"parameters": {"classes": predictor.classes}} if predictor.classes else {})
        )

    async def _config(self, request: Request) -> Response:
        """Triton's own route, which its clients' examples call."""
        signature = self.batcher.signature
        specs = {
            kind: [
                {
                    "name": each.name,
                    "data_type": f"TYPE_{each.datatype}".replace("BYTES", "STRING"),
                    "format": "FORMAT_NONE",
                    "dims": each.shape[1:],
                }
                for each in own
            ]
            for kind, own in {"input": signature.inputs, "output": signature.outputs}.items()
        }
        return JSONResponse({"name": self.name, "platform": "outsize", "max_batch_size": 2**31 - 1, **specs})

    async def _prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)


class _LargeReply(Response):
    """A reply that is sent a piece at a time, and counts as waiting until the client has taken it."""

    def __init__(self, body: bytes, headers: dict[str, str], count: Callable[[int], None]) -> None:
        super().__init__(body, headers=headers)
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._count(len(self.body))
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                for start in range(0, len(self.body), _PIECE):
                    piece, is_last = self.body[start : start + _PIECE], start + _PIECE >= len(self.body)
                    await send({"type": "http.response.body", "body": piece, "more_body": not is_last})
        finally:
            self._count(-len(self.body))


def _wake(tasks: list[Task]) -> None:
    for task in tasks:
        if not task.waiter.done():
            task.waiter.set_result(None)


async def _health(request: Request) -> Response:
    return JSONResponse({request.url.path.rpartition("/")[2]: True})


async def _http_error(request: Request, error: Any) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
