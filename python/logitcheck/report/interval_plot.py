"""Estimates with their intervals, one under another."""

import os

import numpy as np

from logitcheck.report.blocks import Intervals
from logitcheck.report.figures import figure_text, saved_figure

_BLUE, _ORANGE, _GREY = "#2a6fb0", "#e58a1f", "#9aa0a6"


def plot_intervals(block: Intervals, path: str | os.PathLike[str], title: str) -> None:
    figures = np.array([[row.mean, row.low, row.high, row.p99] for row in block.rows])
    shown = figures[np.isfinite(figures) & (figures > 0)]
    span = (shown.min() / 2, shown.max() * 2) if len(shown) else (1e-12, 1.0)
    # Zero and infinity sit on the ends of the axis.
    mean, low, high, p99 = np.clip(figures, *span).T
    places = np.arange(len(block.rows))
    with saved_figure(path, (10, 1.9 + 0.5 * len(places))) as figure:
        axes = figure.subplots()
        figure.suptitle(figure_text(title, 100), weight="bold")
        errors = [mean - low, high - mean]
        axes.errorbar(mean, places, xerr=errors, fmt="o", color=_BLUE, capsize=4, label="mean, 95% interval")
        axes.plot(p99, places, "d", color=_ORANGE, label="99th percentile")
        for order, place in enumerate(np.flatnonzero([row.ties_next for row in block.rows])):
            label = None if order else "cannot be told apart"
            axes.axhspan(place - 0.3, place + 1.3, color=_GREY, alpha=0.2, linewidth=0, label=label)
        axes.set(xscale="log", xlim=span, ylim=(len(places) - 0.5, -0.5), xlabel=f"{block.name} (nats)")
        axes.set_yticks(places, [figure_text(row.name, 40) for row in block.rows])
        remarks = axes.secondary_yaxis("right")
        remarks.set_yticks(places, [figure_text(row.remark) for row in block.rows], fontsize=9)
        remarks.tick_params(length=0)
        axes.grid(axis="x", alpha=0.3)
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
