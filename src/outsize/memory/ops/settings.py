"""The global settings of torch that change what a kernel computes. One that runs late needs those of its call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from outsize.runtime import private

Settings = tuple[Any, ...]

_ACCESSORS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    *private.backend_flags(),
]


def current() -> Settings:
    return tuple([get() for get, _ in _ACCESSORS])


@contextmanager
def restored(settings: Settings) -> Iterator[None]:
    pairs = zip(_ACCESSORS, settings, current(), strict=True)
    changed = [(put, then, now) for (_, put), then, now in pairs if then != now]
    for put, then, _ in changed:
        put(then)
    try:
        yield
    finally:
        for put, _, now in changed:
            put(now)


def pinned(kernel: Callable[..., object]) -> Callable[..., object]:
    """The kernel, under today's settings whenever it runs."""
    settings = current()

    def run(*arguments: Any) -> object:
        if current() == settings:
            return kernel(*arguments)
        with restored(settings):
            return kernel(*arguments)

    return run
