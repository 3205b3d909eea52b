"""Where the parts of a chart go, in the units of its SVG."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from logitcheck.report.blocks import Chart, ChartPoint, Intervals
from logitcheck.report.page.scale import LogScale
from logitcheck.report.text import number, printable

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 990, 26, 196
_MOST_POINTS = 600
_LABEL_WIDTH, _LABEL_HEIGHT = 100, 14
_FIGURES = ("value", "mean", "floor", "limit")


class Mark(NamedTuple):
    x: float
    y: float
    left: float  # of the strip that answers to the pointer
    width: float
    failed: bool
    words: str


class Drawing:
    left, top, bottom = _LEFT, _TOP, _BOTTOM

    def __init__(self, chart: Chart) -> None:
        self.chart, self._points = chart, _thinned(chart.points, chart.marked)
        self.right = _RIGHT - _LABEL_WIDTH * bool(chart.limits)
        self._first, self._last = chart.points[0].x, chart.points[-1].x
        figures = (getattr(point, name) for point in self._points for name in _FIGURES)
        self._scale = LogScale([*figures, *chart.limits.values()])
        middles = [(self._x(a.x) + self._x(b.x)) / 2 for a, b in pairwise(self._points)]
        self._strips = list(pairwise([_LEFT, *middles, self.right]))
        self.marks = [
            Mark(
                self._x(p.x),
                self._y(p.value),
                round(a, 1),
                round(b - a, 1),
                p.role == "failed",
                self._words(p),
            )
            for p, (a, b) in zip(self._points, self._strips, strict=True)
        ]
        self.is_thinned = len(self._points) < len(chart.points)
        chosen = chart.marked or max(self._points, key=_badness)
        self.chosen = next(m for m, p in zip(self.marks, self._points, strict=True) if p is chosen)

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(_height(share), label) for share, label in self._scale.ticks()]

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
        step = next(step for step in steps if 10 * step >= self._last - self._first)
        values = range(math.ceil(self._first / step) * step, int(self._last) + 1, step)
        return [(self._x(value), f"{value:,}") for value in values]

    @property
    def limits(self) -> Iterator[tuple[float, float, str]]:
        """The height of each line and of its label, which keeps clear of the one above."""
        label = -math.inf
        for name, limit in sorted(self.chart.limits.items(), key=lambda item: -item[1]):
            label = max(self._y(limit) + 4, label + _LABEL_HEIGHT)
            yield self._y(limit), label, f"{name} {number(limit)}"

    def line(self, name: str) -> str:
        known = ((point.x, getattr(point, name)) for point in self._points)
        return " ".join(f"{self._x(x)},{self._y(value)}" for x, value in known if value is not None)

    def steps(self, name: str, *, filled: bool = False) -> str:
        """A path with a level across each point's strip."""
        down = f"V{_BOTTOM}H{{0:.1f}}Z" if filled else ""
        return "".join(
            f"M{left:.1f},{self._y(value)}H{right:.1f}{down.format(left)}"
            for point, (left, right) in zip(self._points, self._strips, strict=True)
            if (value := getattr(point, name)) is not None
        )

    def _x(self, x: float) -> float:
        share = (x - self._first) / (self._last - self._first) if self._last > self._first else 0.5
        return round(_LEFT + 10 + share * (self.right - _LEFT - 20), 1)

    def _y(self, value: float) -> float:
        return _height(self._scale(value))

    def _words(self, point: ChartPoint) -> str:
        values = ((title, getattr(point, name)) for name, title in self.chart.names.items())
        parts = [f"{title} {number(value)}" for title, value in values if value is not None]
        parts += filter(None, [printable(point.remark, 120), "FAILS" * (point.role == "failed")])
        return f"{printable(point.label, 160)}: {', '.join(parts)}"


def interval_scale(block: Intervals) -> LogScale:
    return LogScale(value for row in block.rows for value in (row.low, row.mean, row.high, row.p99))


def _height(share: float) -> float:
    return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)


def _badness(point: ChartPoint) -> tuple[bool, float]:
    return point.role == "failed", math.inf if math.isnan(point.value) else point.value


def _thinned(points: Sequence[ChartPoint], marked: ChartPoint | None) -> list[ChartPoint]:
    """The worst of every few, so that no spike is lost."""
    step = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + step] for start in range(0, len(points), step))
    return [max(group, key=lambda point: (point is marked, _badness(point))) for group in groups]
