"""A version, and its manifest: the small file whose presence says that all the others are there."""

import functools
import json
import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from outsize.runtime.durable import checked_json, json_with_checksum
from outsize.weights.errors import ExchangeError

FORMAT_VERSION = 1
TOKEN, LARGEST_MANIFEST = re.compile("[0-9a-f]{16}"), 16 * 2**20
MANIFEST = re.compile(rf"(\d{{9,18}})-({TOKEN.pattern})\.json")


@functools.total_ordering
@dataclass(frozen=True, kw_only=True, eq=False)
class Version:
    """What is known of one set of published weights. Of two versions, the greater is the newer.

    Attributes:
        number: One more than that of the newest before it. Writers that publish at the same moment may share one.
        token: No other version has it.
        name: Of the writer, or of its line of versions.
        step: How far the training had come.
        score: `None` if it has none, or one that is not finite.
        higher_is_better: Which way the score counts.
        settings: Plain data from the writer, such as the learning rate.
        time: When it was published, in seconds since 1970 by the writer's clock.
        details: Whatever else the writer had to say.
    """

    number: int
    token: str
    name: str = ""
    step: int = 0
    score: float | None = None
    higher_is_better: bool = True
    settings: dict[str, Any] = field(default_factory=dict)
    time: float = field(default=0.0, repr=False)
    details: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def id(self) -> str:
        """The number and the token, as in the name of its manifest."""
        return f"{self.number:09}-{self.token}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and self.token == other.token

    def __lt__(self, other: "Version") -> bool:
        return (self.number, self.token) < (other.number, other.token)

    def __hash__(self) -> int:
        return hash(self.token)


def best_first(versions: list[Version]) -> list[Version]:
    """Those with a score. Of equals, the newer comes first."""
    merits = {each: each.score * (1 if each.higher_is_better else -1) for each in versions if each.score is not None}
    return sorted(merits, key=lambda each: (merits[each], each), reverse=True)


def finite_score(score: Any) -> float | None:
    if score is not None and not hasattr(score, "__float__"):
        raise TypeError(f"`score` is a number, not an object of type {type(score).__name__}.")
    value = math.nan if score is None else float(score.detach() if hasattr(score, "detach") else score)
    return value if math.isfinite(value) else None


def as_json(what: str, values: Any) -> dict[str, Any]:
    """As readers will get them."""
    try:
        text = json.dumps(dict(values or {}), default=lambda value: value.tolist())
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise TypeError(f"`{what}` is a dict of numbers, text, lists and dicts, not {values!r:.100}.") from None
    if len(text) > LARGEST_MANIFEST // 4:
        raise ValueError(f"`{what}` takes over {LARGEST_MANIFEST // 2**22} MiB as JSON. Keep large things elsewhere.")
    return json.loads(text)


def manifest_of(version: Version) -> bytes:
    return json_with_checksum({"outsize.exchange": FORMAT_VERSION, **asdict(version)})


def version_in(manifest: bytes, name: str) -> Version | None:
    """`None` if it is damaged, or still being written on a store that shows half a file."""
    if (content := checked_json(manifest)) is None:
        return None
    try:
        if (found := content.pop("outsize.exchange")) != FORMAT_VERSION:
            raise ExchangeError(f"The exchange's {name} is in format {found!r:.20}. Upgrade outsize to read it.")
        version = Version(**content)
        return version if f"{version.id}.json" == name else None
    except (ValueError, KeyError, TypeError):
        return None
