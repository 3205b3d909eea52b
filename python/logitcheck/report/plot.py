"""Blocks as one figure, which shows where the error lies."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from logitcheck.report.blocks import Block, Intervals, Series, Text, Tokens
from logitcheck.report.figures import figure_text, saved_figure
from logitcheck.report.interval_plot import plot_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _RED, _GREY = "#2a6fb0", "#e58a1f", "#c0262d", "#9aa0a6"
_CURVE_COLOURS = (_BLUE, _ORANGE, "#2f9e83", "#8a5fbf", "#8c6d46", "#d16ba5")
_VERDICT_COLOURS = {"PASSED": "#1d7a46", "INCOMPLETE": "#855400"}
_LIMIT_DASHES = {"max": "-", "p99": "--", "mean": ":"}
_BACKGROUND_CURVES = 50
_POINTS_PER_CURVE = 2000
# Decades of KL shown below the largest value; smaller values, and zeros, sit on the floor.
_DECADES = 14


def plot_blocks(blocks: Sequence[Block], path: str | os.PathLike[str], title: str | None = None) -> None:
    """Draw a report's first series, its distribution and the first tokens, under `title` or the verdict."""
    texts = {block.role: block.text for block in reversed(blocks) if isinstance(block, Text)}
    title = title or texts.get("failed") or texts.get("incomplete") or texts["passed"]
    series = next(block for block in blocks if isinstance(block, Series | Intervals))
    if isinstance(series, Intervals):
        plot_intervals(series, path, title)
        return
    kl, label = series.values.astype(float), f"{series.name} (nats)"
    span = _span(kl[series.counted], list(series.limits.values()))
    with saved_figure(path, (11, 7.5)) as figure:
        axes = figure.subplot_mosaic([["curves", "curves"], ["histogram", "token"]])
        colour = _VERDICT_COLOURS.get(title.partition(":")[0], _RED)
        figure.suptitle(figure_text(title, 120), color=colour, weight="bold")
        figure.supxlabel(figure_text(texts.get("cause", "")), fontsize=10, wrap=True)
        _draw_curves(axes["curves"], kl, series.counted, series.lengths, span)
        _draw_histogram(axes["histogram"], series, span)
        _draw_tokens(axes["token"], next(block for block in blocks if isinstance(block, Tokens)))
        for name, limit in series.limits.items():
            style: dict[str, Any] = {"color": _RED, "linestyle": _LIMIT_DASHES[name], "linewidth": 1.1}
            axes["curves"].axhline(limit, label=f"limit on {name}: {limit:.2g}", **style)
            axes["histogram"].axvline(limit, **style)
        axes["curves"].set_ylabel(label)
        axes["histogram"].set_xlabel(label)
        axes["curves"].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
        for panel in axes.values():
            panel.spines[["top", "right"]].set_visible(False)


def _span(kl: np.ndarray, limits: list[float]) -> tuple[float, float]:
    """The range of the logarithmic KL axes."""
    values = np.concatenate([kl[np.isfinite(kl) & (kl > 0)], limits])
    if not len(values):
        return 1e-12, 1.0
    return max(values.min(), values.max() / 10**_DECADES) / 3, values.max() * 3


def _draw_curves(
    axes: "Axes", kl: np.ndarray, mask: np.ndarray, lengths: list[int], span: tuple[float, float]
) -> None:
    ends = np.cumsum(lengths)
    starts = ends - lengths
    is_broken = mask & ~np.isfinite(kl)
    height = np.where(mask, np.where(is_broken, span[1], np.maximum(kl, span[0])), np.nan)
    present = np.flatnonzero(lengths)
    peaks = np.maximum.reduceat(np.nan_to_num(height), starts[present])
    worst_first = present[np.argsort(-peaks, kind="stable")]
    coloured = sorted(worst_first[: len(_CURVE_COLOURS)])
    background = worst_first[len(coloured) :][:_BACKGROUND_CURVES]

    def curve(sequence: int) -> tuple[np.ndarray, np.ndarray]:
        # A long sequence is thinned to the largest of every few positions, so that no spike is lost.
        positions = np.arange(0, lengths[sequence], -(-lengths[sequence] // _POINTS_PER_CURVE))
        return positions, np.fmax.reduceat(height[starts[sequence] : ends[sequence]], positions)

    for sequence, colour in zip(coloured, _CURVE_COLOURS, strict=False):
        axes.plot(*curve(sequence), ".-", color=colour, lw=0.8, ms=3, label=f"sequence {sequence}")
    for order, sequence in enumerate(background):
        label = None if order else f"next {len(background)} of {len(lengths):,}"
        axes.plot(*curve(sequence), ".-", color=_GREY, alpha=0.4, lw=0.5, ms=1, zorder=1, label=label)
    if is_broken.any():
        positions = np.unique((np.arange(len(kl)) - np.repeat(starts, lengths))[is_broken])
        axes.plot(positions, np.full(len(positions), span[1]), "x", color=_RED, label="NaN or infinite")
    axes.set(yscale="log", ylim=(span[0] / 1.5, span[1] * 1.5), xlabel="position")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set_title("By position", loc="left")
    if (kl[mask] < span[0]).any():
        axes.set_title("the lowest points stand for 0 or nearly 0", loc="right", fontsize=9, color="dimgrey")


def _draw_histogram(axes: "Axes", series: Series, span: tuple[float, float]) -> None:
    edges, kl = np.geomspace(*span, 50), series.values[series.counted].astype(float)

    def counts(values: np.ndarray) -> np.ndarray:
        return np.histogram(np.clip(np.nan_to_num(values, nan=np.inf), edges[0], edges[-1]), edges)[0]

    axes.stairs(counts(kl), edges, fill=True, color=_ORANGE, alpha=0.85, label="actual")
    if series.floor is not None:
        baseline = series.floor[series.counted].astype(float)
        axes.stairs(counts(baseline), edges, color="dimgrey", linewidth=1.3, label="baseline")
        axes.legend(frameon=False, fontsize=9)
    axes.set(xscale="log", yscale="log", ylim=(0.7, None), ylabel="positions")
    axes.set_title(f"Distribution: mean {kl.mean():.2g}, max {kl.max():.2g}", loc="left")


def _draw_tokens(axes: "Axes", worst: Tokens) -> None:
    tokens = worst.tokens
    axes.set_title(f"Worst: {figure_text(worst.place, 56)}", loc="left")
    if not tokens:
        axes.text(0.5, 0.5, "No distribution here:\nthe logits are not finite", ha="center", va="center")
        axes.set_axis_off()
        return
    rows = np.arange(len(tokens))
    for side, offset, colour in (("expected", -0.2, _BLUE), ("actual", 0.2, _ORANGE)):
        probabilities = np.exp(np.array([getattr(token, side) for token in tokens], dtype=float))
        bars = axes.barh(rows + offset, np.nan_to_num(probabilities), 0.4, color=colour, label=side)
        numbers = [
            f"{'at most ' if token.at_most == side else ''}{value:.3g}"
            for token, value in zip(tokens, probabilities, strict=True)
        ]
        axes.bar_label(bars, numbers, padding=2, fontsize=8)
    labels = [
        f"{'' if token.text is None else figure_text(repr(token.text), 18)}  {token.id}" for token in tokens
    ]
    axes.set_yticks(rows, labels, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel="probability", ylabel="token id")
    axes.legend(frameon=False, fontsize=9)
