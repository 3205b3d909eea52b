"""What a page shows of a comparison: the text shaded by KL, and KL by position."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from logitcheck.logits.excerpt import Excerpt
from logitcheck.logits.layout import RowLayout
from logitcheck.report.blocks import Block, Chart, ChartPoint, Passage, Passages, Series
from logitcheck.report.text import counted, number

_BINS = 256
_CAPTIONS = {
    True: "A token's shade says how far the sides differ on what comes after it.",
    False: "No input ids were given, so this is expected's likeliest next token at each position.",
}


def figures(series: Series, layout: RowLayout, excerpt: Excerpt, subject: str = "") -> list[Block]:
    """`subject` says which logits these are, where a result has several."""
    series = series._replace(limits={name: x for name, x in series.limits.items() if x < math.inf})
    chart = _by_position(series, layout)
    return [_passages(series, layout, excerpt, subject), *([chart] if len(chart.points) > 1 else [])]


def _passages(series: Series, layout: RowLayout, excerpt: Excerpt, subject: str) -> Passages:
    ends = np.cumsum(layout.lengths)
    passages = []
    for sequence, words in excerpt.sequences():
        rows = slice(ends[sequence] - layout.lengths[sequence], ends[sequence])
        kl, positions = series.values[rows][series.counted[rows]].astype(float), layout.positions_of(sequence)
        summary = f"{counted(len(kl), 'token')}, mean {number(kl.mean())}, max {number(kl.max())}"
        first, last = (positions[row] for row in np.flatnonzero(series.counted[rows])[[0, -1]])
        span = range(0 if excerpt.has_inputs and positions.start else first, last + 1)
        passages.append(Passage(layout.sequence_label(sequence), summary, span, words))
    return Passages(
        series.name,
        f"{subject} {_CAPTIONS[excerpt.has_inputs]}".strip(),
        passages,
        sequences=len(np.unique(layout.sequence.numpy()[series.counted])),
        tokens=int(series.counted.sum()),
        limit=series.limits.get("max"),
        level=_level(series.limits),
    )


def _level(limits: Mapping[str, float]) -> float | None:
    """A KL that would be a concern in one token. The profiles allow one 50 times the mean."""
    return limits.get("max") or 50 * max(limits.values(), default=0.0) or None


def _by_position(series: Series, layout: RowLayout) -> Chart:
    points = list(_points(series, layout))
    is_pooled = any(point.mean is not None for point in points)
    names = {"value": f"largest {series.name}" if is_pooled else series.name, "mean": "mean"}
    limits = {f"{name} limit": limit for name, limit in series.limits.items()}
    return Chart(
        f"{series.name} by position", "position", names | {"floor": "baseline's mean"}, points, limits
    )


def _points(series: Series, layout: RowLayout) -> Iterator[ChartPoint]:
    rows, position = np.flatnonzero(series.counted), layout.position.numpy()
    first, last = int(position[rows].min()), int(position[rows].max())
    width = (last - first) // _BINS + 1
    rows = rows[np.argsort(position[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff((position[rows] - first) // width)) + 1)
    for group in groups:
        kl, (start, end) = series.values[group].astype(float), position[group[[0, -1]]].tolist()
        yield ChartPoint(
            f"position {start}" if start == end else f"positions {start} to {end}",
            (start + end) / 2,
            float(kl.max()),
            mean=float(kl.mean()) if len(groups) < len(rows) else None,
            floor=None if series.floor is None else float(series.floor[group].mean(dtype=float)),
            role="" if kl.max() <= series.limits.get("max", np.finfo(float).max) else "failed",
            remark=f"worst at {layout.label(int(group[kl.argmax()]))}" if len(group) > 1 else "",
        )
