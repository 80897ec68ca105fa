"""Putting a server together, and running it until it is told to stop."""

import gc
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from outsize.memory import room
from outsize.memory.budget import Budget
from outsize.memory.offload.reservations import Reservation, reservations
from outsize.memory.sizes import GIB
from outsize.runtime.log import logger
from outsize.serving import listening
from outsize.serving.inference.batching import Batcher
from outsize.serving.inference.following import Follower, FromEither, FromExchange, WeightSource
from outsize.serving.inference.learning.online_trainer import LearningOptions, OnlineTrainer
from outsize.serving.inference.metrics import Metrics
from outsize.serving.inference.routes import Routes
from outsize.serving.inference.signature import Signature
from outsize.serving.loaded_model import LoadedModel
from outsize.serving.predicting.sizing import Sizer
from outsize.weights.exchange import owners

# Two bodies may wait, and each is held as bytes, as arrays and as a batch.
_BYTES_PER_BYTE_OF_BODY, _SHARE_OF_THE_ROOM = 6, 4


@dataclass(frozen=True)
class Options:
    """The options of `outsize serve`."""

    name: str
    token: str
    follow: str | None = None
    learning_options: LearningOptions | None = None
    max_body: int | None = None
    max_queue: int = 1024
    max_batch: int | None = None


def serve(predictor: LoadedModel, example: Any, options: Options, listener: socket.socket, scope: Budget) -> None:
    """In the main thread, inside the budget. After Ctrl-C or SIGTERM, the requests under way are still answered."""
    metrics, sizer = Metrics(), Sizer(scope, options.max_batch)
    predictor.check_prepared()
    if predictor.preprocessing and predictor.preprocessing.takes_paths:
        raise ValueError(
            "The job's transform loads its input from a path, and a request must not name files of this machine. "
            "Let `data.open` read the job's files."
        )
    max_body, parse_bytes = _reserve_for_bodies(options.max_body)
    with predictor.evaluating():
        batcher = Batcher(predictor, Signature.of(predictor, example, sizer), sizer, metrics)
    metrics.version.set(int(predictor.version) if predictor.version.isdecimal() else 0)
    metrics.memory.labels("held").set_function(scope.held_bytes)
    metrics.memory.labels("limit").set(scope.limit_bytes)
    with ExitStack() as stack:
        trainer = OnlineTrainer(options.learning_options, batcher, metrics, scope) if options.learning_options else None
        if trainer:
            stack.enter_context(trainer.claimed())
        if origin := _origin(trainer, options.follow):
            follower = Follower(origin, batcher, metrics, stack.enter_context(owners.own_folder()))
            follower.catch_up(is_serving=False)
            _in_background(follower.run)
            if trainer:
                trainer.go_live = follower.catch_up
                _in_background(trainer.run)
        app = Routes(
            options.name, batcher, metrics, trainer, options.token, max_body, options.max_queue, parse_bytes
        ).app()
        with listening.serving(app, listener) as wind_down:
            print(listening.url_of(listener), flush=True)
            logger.info(f"Serving {options.name!r}, version {predictor.version}. Ctrl-C stops.")
            _stop_on_signals(wind_down, batcher)
            gc.freeze()  # Or each full collection would walk through all of torch, while requests wait.
            batcher.run()


def _origin(trainer: OnlineTrainer | None, follow: str | None) -> WeightSource | None:
    if trainer:
        return FromExchange(trainer.weights)
    return FromEither(follow) if follow else None


def _reserve_for_bodies(stated: int | None) -> tuple[int, int]:
    """The largest body, and the room for parsing one."""
    parse_bytes = min(GIB, room.room_bytes() // _SHARE_OF_THE_ROOM)
    max_body = stated or min(GIB // 4, room.room_bytes() // (_SHARE_OF_THE_ROOM * _BYTES_PER_BYTE_OF_BODY))
    room.require_room(promised := _BYTES_PER_BYTE_OF_BODY * max_body, "Taking in requests", ", or lower --max-body")
    promised += parse_bytes
    reservations.append(
        reservation := Reservation(lambda: None, lambda: setattr(reservation, "promised_bytes", 0), promised)
    )
    return max_body, parse_bytes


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
