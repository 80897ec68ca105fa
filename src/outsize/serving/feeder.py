"""A feeder's routes."""

import asyncio
import queue
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Path, Query, Request, Response

from outsize.data.loading.feeders import protocol
from outsize.data.loading.sharding import DataShard
from outsize.runtime.log import logger
from outsize.serving import listening
from outsize.serving.batch_server import BatchServer

_LAST_EPOCH, _MOST_RANKS = 10**6, 2**16


def feeder_app(batch_server: BatchServer, token: str) -> FastAPI:
    async def admit(request: Request) -> None:
        listening.admit(request, token)

    app, own_job = FastAPI(dependencies=[Depends(admit)], openapi_url=None), protocol.name_of(batch_server.facts)

    @app.get("/job")
    async def job() -> dict[str, Any]:
        return {"job": own_job, "batches": batch_server.batches, "facts": batch_server.facts}

    @app.get("/batches/{epoch}/{number}")
    async def batch(
        epoch: Annotated[int, Path(ge=0, le=_LAST_EPOCH)],
        number: Annotated[int, Path(ge=0)],
        rank: Annotated[int, Query(ge=0)] = 0,
        size: Annotated[int | None, Query(ge=1, le=_MOST_RANKS)] = None,
        wanted_job: Annotated[str | None, Header(alias=protocol.JOB_HEADER)] = None,
    ) -> Response:
        if wanted_job not in (None, own_job):
            raise HTTPException(409, batch_server.facts)
        if number >= batch_server.batches or rank >= (size or 1):
            raise HTTPException(404, f"An epoch has {batch_server.batches} batches, and `rank` is below `size`.")
        try:
            made = batch_server.ask(epoch, number, DataShard(rank, size) if size else None)
        except queue.Full:
            raise HTTPException(429, "Too many requests are waiting.", {"Retry-After": "1"}) from None
        try:
            return Response(await asyncio.wrap_future(made), media_type="application/octet-stream")
        except Exception as error:
            cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            logger.warning(f"Batch {number} of epoch {epoch} failed. {cause!a}")
            raise HTTPException(422, cause[:2000]) from None

    return app
