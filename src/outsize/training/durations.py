"""Lengths of time, as people write them."""

import math
import re
from datetime import timedelta

Duration = float | str | timedelta
_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_PART = r"(\d+(?:\.\d+)?|\.\d+) *([a-z]+) *"
_LONGEST_TEXT = 100


def seconds_of(name: str, duration: Duration) -> float:
    seconds = math.nan
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str) and len(duration) <= _LONGEST_TEXT:
        if re.fullmatch(f"({_PART})+", text := duration.strip().lower()):
            seconds = sum(float(amount) * _SECONDS.get(unit, math.nan) for amount, unit in re.findall(_PART, text))
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    if not 0 < seconds < math.inf:
        raise ValueError(f'`{name}` is a time with its unit, such as "90s", "45min" or "1h30m", not {duration!r:.60}.')
    return seconds


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(max(seconds, 0), 10**10))))
