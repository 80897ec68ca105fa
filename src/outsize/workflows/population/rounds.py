"""What the members have done, as their versions tell it, and who takes over from whom."""

import math
import random
from dataclasses import asdict, dataclass
from typing import Any

from outsize.training.history import Monitor
from outsize.weights.errors import ExchangeError
from outsize.weights.exchange.versions import Version
from outsize.workflows.population.space import Settings

FORMAT_VERSION, _KEY = 1, "outsize.population"
_NAME = "member-"


@dataclass(frozen=True)
class Round:
    """One member's training from one validation to the next.

    Attributes:
        member: Its number, from 0.
        number: Among that member's rounds, from 1.
        step: That it ended at.
        cost: The steps that it took, or was meant to if it diverged.
        score: The metric of its validation. `None` if it diverged.
        settings: That it trained with.
        parent: The member and the number of the round whose weights it began with. `None` for new weights.
    """

    member: int
    number: int
    step: int
    cost: int
    score: float | None
    settings: Settings
    parent: tuple[int, int] | None

    def line(self, metric: str) -> str:
        score = "diverged" if self.score is None else f"{metric} {self.score:.4g}"
        settings = (
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in self.settings.items()
        )
        origin = f"  from member {self.parent[0]}" if self.parent and self.parent[0] != self.member else ""
        return f"member {self.member}  step {self.step}  {score}  {' '.join(settings)}{origin}"


def name_of(member: int) -> str:
    return f"{_NAME}{member}"


def details_of(rounds: list[Round], watched: Monitor) -> dict[str, Any]:
    """Each version has all rounds of its member, since the earlier versions are pruned."""
    return {_KEY: FORMAT_VERSION, "metric": watched.name, "rounds": list(map(asdict, rounds))}


class Standings:
    """The state of a search, as read from the exchange at one moment.

    Attributes:
        rounds: Of each member that has ended one.
        versions: Those that are still there, by their member and round.
    """

    def __init__(self, versions: list[Version], watched: Monitor, settings: set[str]) -> None:
        self._sign, newest = -1 if watched.is_maximized else 1, dict[int, Version]()
        self.versions: dict[tuple[int, int], Version] = {}
        for version in (each for each in versions if _KEY in each.details):
            _require_same_search(version, watched, settings)
            member, count = int(version.name.removeprefix(_NAME)), len(version.details["rounds"])
            self.versions[member, count] = version
            if member not in newest or count >= len(newest[member].details["rounds"]):
                newest[member] = version
        self.rounds = {member: _rounds_in(version) for member, version in sorted(newest.items())}

    def count(self, member: int) -> int:
        return len(self.rounds.get(member, ()))

    def cost(self, member: int) -> int:
        return sum(each.cost for each in self.rounds.get(member, ()))

    def version_of(self, round_: Round) -> Version:
        return self.versions[round_.member, round_.number]

    def best(self) -> Round | None:
        kept = [self.rounds[member][number - 1] for member, number in self.versions]
        return min((each for each in kept if each.score is not None), key=self._badness, default=None)

    def lineage(self, last: Round) -> list[Round]:
        found = [last]
        while (parent := found[-1].parent) and self.count(parent[0]) >= parent[1]:
            if (earlier := self.rounds[parent[0]][parent[1] - 1]).step >= found[-1].step:
                break  # Two workers ran that round, and the other one's is on record.
            found.append(earlier)
        return found[::-1]

    def donor_for(self, own: Round, share: float, generator: random.Random) -> Round | None:
        """One of the strongest, if this one is among the weakest. None is judged against a longer training."""
        peers = [
            next((each for each in reversed(rounds) if each.step <= own.step), None) for rounds in self.rounds.values()
        ]
        ranked = sorted(filter(None, peers), key=self._badness)
        count = min(math.ceil(share * len(ranked)), len(ranked) // 2)
        if not count or (own.score is not None and self._badness(own) < self._badness(ranked[-count])):
            return None
        strong = [each for each in ranked[:count] if self._badness(each) < self._badness(own)]
        # One who is far ahead has had that version pruned, and hands on its newest.
        kept = [
            each if (each.member, each.number) in self.versions else self.rounds[each.member][-1] for each in strong
        ]
        sound = [each for each in kept if each.score is not None]
        return generator.choice(sound) if sound else None

    def _badness(self, round_: Round) -> float:
        return math.inf if round_.score is None else self._sign * round_.score


def _rounds_in(version: Version) -> list[Round]:
    return [Round(**each | {"parent": each["parent"] and tuple(each["parent"])}) for each in version.details["rounds"]]


def _require_same_search(version: Version, watched: Monitor, settings: set[str]) -> None:
    if version.details[_KEY] != FORMAT_VERSION:
        raise ExchangeError(f"The population is in format {version.details[_KEY]!r:.20}. Upgrade outsize to join it.")
    found = Monitor(version.details["metric"], version.higher_is_better)
    if (found, set(version.settings)) != (watched, settings):
        raise ValueError(
            f"The exchange holds another population, which varies {sorted(version.settings)!r:.200} for the "
            f"{'highest' if found.is_maximized else 'lowest'} {found.name!r:.60}. Give this one an exchange of its own."
        )
