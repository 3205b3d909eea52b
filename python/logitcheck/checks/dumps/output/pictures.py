"""The two kinds of picture: one bundle in detail, and every bundle token by token."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.dumps.layout.align import Aligned, extra_leading_axes
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.tensors.measure import as_real
from logitcheck.errors import InputError, reason
from logitcheck.report.figures import figure_text, require_matplotlib, saved_figure
from logitcheck.verdict.notes import Notes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Fewer cells than a panel has pixels, so that none is lost in drawing.
_CELLS = 256
_CHUNK = 1 << 21
_TOKEN_COLUMNS = 1200
_LABELLED_ROWS = 120
_NON_FINITE = "#00c000"
_FLOOR = 1e-12


class Pictures:
    """Draws what the options ask for. A picture that fails is a note: it never changes the verdict."""

    def __init__(self, options: Options, notes: Notes) -> None:
        self._options, self._notes = options, notes
        self._stems: set[str] = set()
        if options.viz_bundle_details or options.visualize_per_token:
            require_matplotlib(options.visualize_per_token)

    def draw_bundle(self, result: BundleResult, aligned: Aligned | None) -> None:
        if not (
            self._options.viz_bundle_details
            and aligned
            and aligned.expected.numel()
            and aligned.actual.numel()
        ):
            return
        if not self._stems:
            self._notes.info("pictures", f"pictures of the bundles are in {self._options.viz_output_dir}")
        path = Path(self._options.viz_output_dir) / f"{self._unused_stem(result.label)}.png"
        try:
            _draw_bundle(path, result, aligned)
        except (InputError, OSError, ValueError, OverflowError) as error:
            result.notes.info("pictures", f"no picture: {reason(error)}")

    def draw_tokens(self, results: list[BundleResult]) -> None:
        if not (path := self._options.visualize_per_token):
            return
        rows = {
            result: result.tensors.diff.per_token_rel_diff
            for result in results
            if result.tensors and result.tensors.diff and result.tensors.diff.per_token_rel_diff
        }
        if not rows:
            self._notes.info("pictures", f"{path} was not drawn: no compared tensor has the dim t or s")
            return
        try:
            _draw_tokens(Path(path), rows)
        except (InputError, OSError) as error:
            self._notes.info("pictures", f"no picture: {reason(error)}")

    def _unused_stem(self, label: str) -> str:
        stem = base = re.sub(r"[^A-Za-z0-9_=-]+", "_", label).strip("_-")[:180] or "bundle"
        copy = 1
        while stem.lower() in self._stems:
            copy += 1
            stem = f"{base}-{copy}"
        self._stems.add(stem.lower())
        return stem


def _draw_bundle(path: Path, result: BundleResult, aligned: Aligned) -> None:
    x = aligned.expected.squeeze(tuple(range(extra_leading_axes(aligned.expected, aligned.actual))))
    x, y = as_real(x, aligned.actual)
    comparable = x.shape == y.shape
    x, y = _folded(x), _folded(y)
    with saved_figure(path, (12, 4.5)) as figure, np.errstate(all="ignore"):
        panels = figure.subplots(1, 2 + comparable)
        rel_diff = "" if result.rel_diff is None else f", rel_diff {result.rel_diff:.3g}"
        figure.suptitle(
            f"{figure_text(result.label, 90)}\n{result.verdict}{rel_diff}; NaN and infinity in green"
        )
        thinned = [_thinned(side) for side in (x, y)]
        values = np.concatenate([side.ravel() for side in thinned])
        reach = np.percentile(np.abs(np.append(values[np.isfinite(values)], 0)), 99.9) or 1.0
        for panel, name, side, whole in zip(panels, ("baseline", "target"), thinned, (x, y), strict=False):
            _heatmap(panel, side, whole.shape, name, cmap="RdBu_r", vmin=-reach, vmax=reach)
        if comparable:
            gaps = _largest_gaps(x, y)
            _heatmap(panels[2], _log(gaps), x.shape, "log10 |difference|, worst ringed", cmap="magma")
            cell = np.unravel_index(gaps.argmax(), gaps.shape)
            row, column = (np.add(cell, 0.5) * x.shape) / gaps.shape - 0.5
            panels[2].scatter(column, row, s=120, facecolors="none", edgecolors="cyan")


def _draw_tokens(path: Path, rows: dict[BundleResult, list[float]]) -> None:
    tokens = max(map(len, rows.values()))
    per_cell = -(-tokens // _TOKEN_COLUMNS)
    columns = -(-tokens // per_cell)
    grid = np.full((len(rows), columns), -np.inf)
    for line, values in zip(grid, rows.values(), strict=True):
        worst = np.maximum.reduceat(_log(np.array(values)), np.arange(0, len(values), per_cell))
        line[: len(worst)] = worst
    every = -(-len(rows) // _LABELLED_ROWS)
    with saved_figure(path, (12, 1.8 + 0.16 * len(rows) / every)) as figure:
        axes = figure.subplots()
        title = "log10 rel_diff of each token, in execution order; NaN and infinity in green"
        image = _heatmap(
            axes, grid, (len(rows), columns * per_cell), title, cmap="magma", vmin=math.log10(_FLOOR), vmax=0
        )
        image.set_alpha((grid != -np.inf).astype(float))  # past the end of a shorter bundle
        axes.set_xlabel("token" if per_cell == 1 else f"token (the worst of each {per_cell})")
        labels = [figure_text(result.label, 70) for result in rows]
        axes.set_yticks(range(0, len(rows), every), labels[::every], fontsize=7)


def _heatmap(
    axes: "Axes", values: np.ndarray, shape: tuple[int, ...], title: str, cmap: str, **limits: Any
) -> Any:
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    image = axes.imshow(
        np.ma.masked_invalid(values),
        cmap=colormaps[cmap].with_extremes(bad=_NON_FINITE),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5),
        **limits,
    )
    axes.set_title(title, fontsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.figure.colorbar(image, ax=axes)
    return image


def _folded(tensor: Tensor) -> Tensor:
    tensor = torch.atleast_2d(tensor.squeeze())
    return tensor.reshape(-1, tensor.shape[-1])


def _cell_size(matrix: Tensor) -> tuple[int, int]:
    return -(-matrix.shape[0] // _CELLS), -(-matrix.shape[1] // _CELLS)


def _thinned(matrix: Tensor) -> np.ndarray:
    height, width = _cell_size(matrix)
    return matrix[::height, ::width].double().numpy()


def _largest_gaps(x: Tensor, y: Tensor) -> np.ndarray:
    """The worst of each cell, so that one wrong element shows in a picture of millions."""
    height, width = _cell_size(x)
    cells = np.zeros((-(-x.shape[0] // height), -(-x.shape[1] // width)))
    rows = max(1, _CHUNK // x.shape[1])
    for start in range(0, len(x), rows):
        a, b = (side[start : start + rows].double().numpy() for side in (x, y))
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(b - a))
        pooled = np.maximum.reduceat(gaps, np.arange(0, x.shape[1], width), axis=1)
        np.maximum.at(cells, np.arange(start, start + len(a)) // height, pooled)
    return cells


def _log(values: np.ndarray) -> np.ndarray:
    return np.log10(np.maximum(np.abs(values), _FLOOR))
