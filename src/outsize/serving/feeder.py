"""A feeder's routes."""

import asyncio
import queue
import sys
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Path, Query, Request, Response

from outsize.data.loading.dealing import Hand
from outsize.data.loading.feeders import contract
from outsize.serving import listening
from outsize.serving.kitchen import Kitchen

_LAST_EPOCH, _MOST_RANKS = 10**6, 2**16


def feeder_app(kitchen: Kitchen, token: str) -> FastAPI:
    async def admit(request: Request) -> None:
        listening.admit(request, token)

    app, own_job = FastAPI(dependencies=[Depends(admit)], openapi_url=None), contract.name_of(kitchen.facts)

    @app.get("/job")
    async def job() -> dict[str, Any]:
        return {"job": own_job, "batches": kitchen.batches, "facts": kitchen.facts}

    @app.get("/batches/{epoch}/{number}")
    async def batch(
        epoch: Annotated[int, Path(ge=0, le=_LAST_EPOCH)],
        number: Annotated[int, Path(ge=0)],
        rank: Annotated[int, Query(ge=0)] = 0,
        size: Annotated[int | None, Query(ge=1, le=_MOST_RANKS)] = None,
        wanted_job: Annotated[str | None, Header(alias=contract.JOB_HEADER)] = None,
    ) -> Response:
        if wanted_job not in (None, own_job):
            raise HTTPException(409, kitchen.facts)
        if number >= kitchen.batches or rank >= (size or 1):
            raise HTTPException(404, f"An epoch has {kitchen.batches} batches, and `rank` is below `size`.")
        try:
            made = kitchen.ask(epoch, number, Hand(rank, size) if size else None)
        except queue.Full:
            raise HTTPException(429, "Too many requests are waiting.", {"Retry-After": "1"}) from None
        try:
            return Response(await asyncio.wrap_future(made), media_type="application/octet-stream")
        except Exception as error:
            cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            print(f"Batch {number} of epoch {epoch} failed. {cause!a}", file=sys.stderr)
            raise HTTPException(422, cause[:2000]) from None

    return app
