"""A run's loss, metrics and memory as SVG. Importing matplotlib would take a second, and memory from the limit."""

import html
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outsize.memory.sizes import MIB
from outsize.runtime.durable import whole_file
from outsize.training.history import History

_WIDTH, _HEIGHT, _COLUMNS = 460, 280, 2
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 24, 52, 42
_MOST_POINTS, _MOST_METRICS, _MOST_DOTS = 400, 8, 40
_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#718096"


class _Curve(NamedTuple):
    """One curve of a chart."""

    name: str
    color: str
    points: list[tuple[float, float]]


def draw(history: History, limit_bytes: int, path: Path) -> None:
    def validated(name: str) -> _Curve:
        return _Curve(
            "validation", _ORANGE, [(step, each.get(name, math.nan)) for step, each in history.validations.items()]
        )

    panels = {"loss": [_Curve("training", _BLUE, _smoothed(history)), validated("loss")]}
    names = [name for name in next(iter(history.validations.values()), {}) if name != "loss"]
    panels |= {name: [validated(name)] for name in names[:_MOST_METRICS]}
    panels["memory, MiB"] = memory = [
        _Curve("between steps", _BLUE, [(step, held / MIB) for step, held, _ in history.memory]),
        _Curve("peak", _ORANGE, [(step, peak / MIB) for step, _, peak in history.memory]),
    ]
    if history.memory and limit_bytes < 3 * history.memory[-1][2]:  # Any further off, it would flatten the rest.
        memory.append(_Curve("limit", _GREY, [(0, limit_bytes / MIB), (history.step, limit_bytes / MIB)]))
    shapes = [
        f'<g transform="translate({at % _COLUMNS * _WIDTH},{at // _COLUMNS * _HEIGHT})">'
        f"{_panel(title, lines, history.step, from_zero=lines is memory)}</g>"
        for at, (title, lines) in enumerate(panels.items())
    ]
    size = f'width="{_COLUMNS * _WIDTH}" height="{-(-len(panels) // _COLUMNS) * _HEIGHT}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    with whole_file(path) as file:
        file.write("\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>"]).encode())


def _smoothed(history: History) -> list[tuple[float, float]]:
    losses, size = np.array(history.losses), -(-history.step // _MOST_POINTS) or 1
    return [(min(at + size, history.step), float(losses[at : at + size].mean())) for at in range(0, history.step, size)]


def _panel(title: str, lines: list[_Curve], last_step: int, *, from_zero: bool) -> str:
    lines = [line._replace(points=[point for point in line.points if abs(point[1]) < 1e300]) for line in lines]
    lines = [line for line in lines if line.points]
    values = [value for line in lines for _, value in line.points] + [0.0] * (from_zero or not lines)
    is_log = min(values) > 0 and max(values) > 100 * min(values)
    scaled = math.log10 if is_log else float
    ticks = _ticks(scaled(min(values)), scaled(max(values)), whole=is_log)

    def x(step: float) -> float:
        return round(_LEFT + step / max(last_step, 1) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(level: float) -> float:
        return round(_TOP + (ticks[-1] - level) / (ticks[-1] - ticks[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    shapes = [_text(_LEFT, 22, title, 'font-weight="bold" font-size="14"')]
    for tick in ticks:
        shapes.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}" stroke="#e2e8f0"/>')
        shapes.append(_text(_LEFT - 6, y(tick) + 4, f"1e{tick:g}" if is_log else f"{tick:g}", 'text-anchor="end"'))
    for tick in _ticks(0, last_step, whole=True):
        shapes += [_text(x(tick), _HEIGHT - _BOTTOM + 16, f"{tick:,.0f}", 'text-anchor="middle"')] * (tick <= last_step)
    shapes.append(_text(x(last_step / 2), _HEIGHT - 8, "step", 'text-anchor="middle"'))
    for at, (name, color, points) in enumerate(lines):
        placed = [(x(step), y(scaled(value))) for step, value in points]
        shapes.append(_text(_LEFT + 110 * at, 41, name, f'fill="{color}"'))
        shapes.append(f'<polyline points="{" ".join(f"{a},{b}" for a, b in placed)}" fill="none" stroke="{color}"/>')
        shapes += [
            f'<circle cx="{a}" cy="{b}" r="2.5" fill="{color}"/>' for a, b in placed if len(placed) <= _MOST_DOTS
        ]
    return "".join(shapes)


def _ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """A few round numbers that enclose the range."""
    span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    stride = max(whole, next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 5))
    first = math.floor(low / stride)
    return [number * stride for number in range(first, max(math.ceil(high / stride), first + 1) + 1)]


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape("".join(filter(str.isprintable, text))[:60])}</text>'
