"""Photos behind a server with 50 ms of delay and capped bandwidth, ten times as many as the cache holds.

The trainer sleeps through each step, as a host does while a GPU works. Figures are those of the second epoch.
"""

import functools
import http.server
import io
import itertools
import multiprocessing
import re
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import made_up_data
import peer_loaders

import outsize

DELAY_SECONDS, BYTES_A_SECOND = 0.05, 20e6
PHOTOS, PHOTO_SIZE, BATCH_SIZE, STEP_SECONDS = 1024, (1024, 768), 32, 0.1


def serve(folder: str, port: Any, sent: Any) -> None:
    link, free_at = threading.Lock(), [0.0]

    class Handler(http.server.SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            time.sleep(DELAY_SECONDS)
            if not (path := Path(self.translate_path(self.path))).is_file():
                return super().do_GET()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            with path.open("rb") as file:
                file.seek(int(span[1]) if span else 0)
                data = file.read(int(span[2]) - int(span[1]) + 1 if span else -1)
            with link:  # One reply at a time, and time that was idle is lost.
                free_at[0] = done_at = max(free_at[0], time.monotonic()) + len(data) / BYTES_A_SECOND
            time.sleep(max(0.0, done_at - time.monotonic()))
            with sent.get_lock():
                sent.value += len(data)
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments: Any) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *arguments: Any) -> None:
            """A loader that is closed hangs up."""

    server = Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    port.put(server.server_port)
    server.serve_forever()


def train(batches: Iterable[Any], sent: Any) -> str:
    started, sent_before, steps = time.monotonic(), sent.value, 0
    for _ in batches:
        time.sleep(STEP_SECONDS)
        steps += 1
    seconds = time.monotonic() - started
    return f"{(sent.value - sent_before) / seconds / BYTES_A_SECOND:.0%} | {1 - steps * STEP_SECONDS / seconds:.0%}"


def fetched(url: str, index: int) -> Any:
    with urllib.request.urlopen(f"{url}/photos/{index:05}.jpg") as reply:
        return made_up_data.random_resized_crop(io.BytesIO(reply.read()))


def peer_row(url: str, name: str, options: dict[str, Any], sent: Any) -> None:
    data = peer_loaders.Indexed(functools.partial(fetched, url), PHOTOS, BATCH_SIZE)
    batches = getattr(peer_loaders, name)(data, **options)
    rows = [train(itertools.islice(batches, PHOTOS // BATCH_SIZE), sent) for _ in range(2)]
    print(f"| {name}, {options} | {rows[1]} | |", flush=True)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    port, sent = context.Queue(), context.Value("q")
    with tempfile.TemporaryDirectory() as folder:
        (photos := Path(folder, "photos")).mkdir()
        cache_bytes = sum(path.stat().st_size for path in made_up_data.write_photos(photos, PHOTOS, PHOTO_SIZE)) // 10
        outsize.data.pack(outsize.data.open(photos, size=made_up_data.CROP), Path(folder, "pack"), compression="gzip")
        context.Process(target=serve, args=(folder, port, sent), daemon=True).start()
        url = f"http://127.0.0.1:{port.get()}"
        print("| Loader | Bandwidth used | Trainer idle | Cache hits |\n|---|---|---|---|")
        for name, echo in itertools.product(("photos", "pack"), (1, 3)):
            options = {"size": made_up_data.CROP, "random_crop": True} if name == "photos" else {}
            source = outsize.data.open(f"{url}/{name}/", cache=cache_bytes, **options)
            with outsize.Loader(source, BATCH_SIZE, shuffle=True, echo=echo, keep=False) as loader:
                train(loader, sent)
                first, row, second = loader.report(), train(loader, sent), loader.report()
            hits = (second.cache_hits - first.cache_hits) / (second.cache_reads - first.cache_reads)
            print(f"| outsize, {name}, echo={echo} | {row} | {hits:.1%} |", flush=True)
        for name, options in peer_loaders.settings(None, waits=True):
            peer = context.Process(target=peer_row, args=(url, name, options, sent))
            peer.start()
            peer.join()


if __name__ == "__main__":
    main()
