import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import logitcheck as lc
from logitcheck.report.plot import plot_blocks
from support.model_like import peaked_logits


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Plots a comparison and returns its three panels."""
    figures, save = [], Figure.savefig

    def keep(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    def draw(comparison):
        plot_blocks(comparison.blocks("verbose"), tmp_path / "plot.PNG")
        assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")
        return figures[-1].axes

    monkeypatch.setattr(Figure, "savefig", keep)
    return draw


def test_one_bad_position_among_many_stands_out_and_tokens_stay_text(drawn):
    expected = peaked_logits(8, 4500, 16)
    actual = expected.clone()
    actual[7, 4321] = actual[7, 4321].flip(0)
    comparison = lc.compare(actual, expected, max_kl=0.01, decode=lambda _: "$\\frac{$ \x1b 東")
    curves, histogram, token = drawn(comparison)
    lines = {line.get_label(): line for line in curves.lines}
    positions, heights = lines["sequence 7"].get_data()
    assert heights.max() == pytest.approx(comparison.max_kl)
    assert abs(positions[np.argmax(heights)] - 4321) < 3
    assert lines["limit on max: 0.01"].get_ydata()[0] == histogram.lines[0].get_xdata()[0] == 0.01
    assert histogram.patches[0].get_data().values.sum() == 8 * 4500
    assert "position 4321" in token.get_title("left")


def test_nan_is_marked(drawn):
    expected = peaked_logits(20, 16)
    actual = expected.clone()
    actual[[3, 5], 0] = math.nan
    curves, _, _ = drawn(lc.compare(actual, expected, mask=torch.arange(20) != 5))
    (marks,) = (line for line in curves.lines if line.get_label() == "NaN or infinite")
    assert marks.get_xdata().tolist() == [3]
