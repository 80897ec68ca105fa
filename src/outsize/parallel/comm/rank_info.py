"""A process's place among the others, and the addresses that it listens on."""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
# Torch's builds for Windows lack it, and its stores ask for it unless they are told.
HAS_LIBUV = sys.platform != "win32"


@dataclass(frozen=True)
class RankInfo:
    """What a process has to know to join the others.

    Attributes:
        local_size: How many processes share this machine's memory, this one included.
        address: Of the machine that has the store.
        connect: Gives the store in which the processes meet, within some time.
        gpu: If a scheduler has chosen one.
    """

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    connect: Callable[[timedelta], "dist.Store"]
    gpu: torch.device | None = None

    @staticmethod
    def from_environment() -> "RankInfo | None":
        """As `torchrun` describes it, if it has started this process and others."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return None
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))

        def connect(timeout: timedelta) -> "dist.Store":
            return next(dist.rendezvous("env://", timeout=timeout))[0]

        return RankInfo(rank, size, *local, os.environ["MASTER_ADDR"], connect) if size > 1 else None

    def interface(self) -> str | None:
        """Gloo would go by the host's name, which often stands for loopback, and listen openly on one machine."""
        own = LOOPBACK if self.local_size == self.size else _address_towards(self.address)
        if self.local_size < self.size and ipaddress.ip_address(own).is_loopback:
            return None
        return interface_with(own)


def interface_with(address: str) -> str | None:
    found = psutil.net_if_addrs().items()
    return next((name for name, addresses in found if address in [each.address for each in addresses]), None)


def host_store(address: str) -> "dist.TCPStore":
    """On a free port of that address alone. Left to itself, a store listens on all."""
    listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0], backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"master_listen_fd": listener.detach(), "use_libuv": HAS_LIBUV}
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, **options)


def _address_towards(host: str) -> str:
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # For a datagram socket this only looks up the route.
        return probe.getsockname()[0]
