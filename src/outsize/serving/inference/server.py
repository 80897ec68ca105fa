"""Putting a server together, and running it until it is told to stop."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from outsize.memory import room
from outsize.memory.budget import Budget
from outsize.memory.sizes import GIB
from outsize.memory.tenants import Tenant, tenants
from outsize.serving import listening
from outsize.serving.inference.batching import Batcher
from outsize.serving.inference.following import Follower, FromEither, FromExchange, Origin
from outsize.serving.inference.metrics import Metrics
from outsize.serving.inference.routes import Routes
from outsize.serving.inference.signature import Signature
from outsize.serving.learning.teacher import Lessons, Teacher
from outsize.serving.predicting.sizing import Sizer
from outsize.serving.predictor import Predictor
from outsize.weights.exchange import owners

# Two bodies may wait, and each is held as bytes, as arrays and as a batch.
_BYTES_PER_BYTE_OF_BODY, _SHARE_OF_THE_ROOM = 6, 4


@dataclass(frozen=True)
class Options:
    name: str
    token: str
    follow: str | None = None
    lessons: Lessons | None = None
    max_body: int | None = None
    max_queue: int = 1024
    max_batch: int | None = None


def serve(predictor: Predictor, example: Any, options: Options, listener: socket.socket, scope: Budget) -> None:
    """In the main thread, inside the budget. After Ctrl-C or SIGTERM, the requests under way are still answered."""
    metrics, sizer = Metrics(), Sizer(scope, options.max_batch)
    predictor.check_prepared()
    if predictor.preprocessing and predictor.preprocessing.takes_paths:
        raise ValueError(
            "The job's transform loads its input from a path, and a request must not name files of this machine. "
            "Let `data.open` read the job's files."
        )
    max_body = _reserve_for_bodies(options.max_body)
    with predictor.evaluating():
        batcher = Batcher(predictor, Signature.of(predictor, example, sizer), sizer, metrics)
    metrics.version.set(int(predictor.version) if predictor.version.isdecimal() else 0)
    metrics.memory.labels("held").set_function(scope.held_bytes)
    metrics.memory.labels("limit").set(scope.limit_bytes)
    with ExitStack() as stack:
        teacher = Teacher(options.lessons, batcher, metrics, scope) if options.lessons else None
        if teacher:
            stack.enter_context(teacher.claimed())
        if origin := _origin(teacher, options.follow):
            follower = Follower(origin, batcher, metrics, stack.enter_context(owners.own_folder()))
            follower.catch_up(is_serving=False)
            _in_background(follower.run)
            if teacher:
                teacher.go_live = follower.catch_up
                _in_background(teacher.run)
        app = Routes(options.name, batcher, metrics, teacher, options.token, max_body, options.max_queue).app()
        with listening.serving(app, listener) as wind_down:
            print(listening.url_of(listener), flush=True)
            print(f"Serving {options.name!r}, version {predictor.version}. Ctrl-C stops.", file=sys.stderr)
            _stop_on_signals(wind_down, batcher)
            gc.freeze()  # Or each full collection would walk through all of torch, while requests wait.
            batcher.run()


def _origin(teacher: Teacher | None, follow: str | None) -> Origin | None:
    if teacher:
        return FromExchange(teacher.weights)
    return FromEither(follow) if follow else None


def _reserve_for_bodies(stated: int | None) -> int:
    max_body = stated or min(GIB // 4, room.room_bytes() // (_SHARE_OF_THE_ROOM * _BYTES_PER_BYTE_OF_BODY))
    room.require_room(promised := _BYTES_PER_BYTE_OF_BODY * max_body, "Taking in requests", ", or lower --max-body")
    tenants.append(tenant := Tenant(lambda: None, lambda: setattr(tenant, "promised_bytes", 0), promised))
    return max_body


def _stop_on_signals(wind_down: Callable[[], None], batcher: Batcher) -> None:
    def stop() -> None:
        wind_down()
        batcher.stop()

    def on_signal(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one does not wait.
        _in_background(stop)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()
