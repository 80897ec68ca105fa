"""`outsize feed`."""

import signal
from contextlib import suppress
from pathlib import Path

import typer

from outsize.cli.job_file import load_job
from outsize.cli.options import as_wrong_call
from outsize.data.loading.feeders import protocol
from outsize.data.loading.settings import Settings
from outsize.runtime.log import logger


def feed_from(file: Path, host: str, port: int) -> None:
    """Until Ctrl-C or SIGTERM."""
    try:
        protocol.library()
        from outsize.serving import listening  # It names the extra, so it comes first.
        from outsize.serving.batch_server import BatchServer

        # isort: split
        from outsize.serving.feeder import feeder_app
    except ImportError as error:
        raise typer.BadParameter(str(error)) from None

    def load() -> Settings:
        settings = load_job(file).loading[0]
        with as_wrong_call():
            settings.require_feedable()
        return settings

    with as_wrong_call():
        socket = listening.listener(host, port, token := protocol.token())
    batch_server = BatchServer(load)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listening.serving(feeder_app(batch_server, token), socket):
        print(listening.url_of(socket), flush=True)
        logger.info(f"Feeding {batch_server.batches:,} batches an epoch. Ctrl-C stops.")
        batch_server.run()
