"""What the supervisor and its members tell each other. It travels as JSON, over a socket in a private folder."""

import json
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

VARIABLE = "OUTSIZE_JOB"
NO_CAP = 2**62


class Settings(NamedTuple):
    """The job's, as `budget` takes them. Members find them in their environment.

    Attributes:
        folder: The job's own, which is removed however it ends.
    """

    memory: str = "auto"
    device: str | None = None
    host_limit: str = "auto"
    spill_dir: str | None = None
    exact: bool = False
    folder: str = ""
    address: str = ""


class Status(NamedTuple):
    """From a member, whenever any of it changes.

    Attributes:
        accepted: The number of the last offer that it keeps to.
        stage: It is `"starting"` while it imports torch.
        margin_bytes: What it keeps free under its cap.
        forked_bytes: The tensors that were resident when it last forked.
        fixed_bytes: Just now, it could not get its resident memory below this.
        asks_for: It waits for an answer about this cap.
        is_needed: It cannot do without that by evicting.
        report: The fields of its `Report`, as it ends.
        error: Why the job cannot go on.
    """

    pid: int
    accepted: int = 0
    stage: Literal["starting", "running", "forked"] = "starting"
    is_on_gpu: bool = False
    margin_bytes: int = 0
    forked_bytes: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    fixed_bytes: int | None = None
    asks_for: int | None = None
    is_needed: bool = False
    report: dict[str, Any] | None = None
    error: str | None = None


class Offer(NamedTuple):
    """To a member. All sizes are of its resident memory.

    Attributes:
        spare_bytes: The cap that it could have without any other evicting.
        most_bytes: The cap that it could have if all others did.
    """

    number: int
    cap_bytes: int
    spare_bytes: int
    most_bytes: int
    is_answer: bool = False
    members: int = 1


class Connection(Protocol):
    """That of `multiprocessing`, less the methods that pickle."""

    def send_bytes(self, data: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...

    def poll(self, timeout: float = 0, /) -> bool: ...

    def close(self) -> None: ...


Message = TypeVar("Message", Status, Offer)


def send(connection: Connection, message: Status | Offer) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection, kind: type[Message]) -> Message:
    return kind(*json.loads(connection.recv_bytes()))
