import io
import json
import math
import sys

import numpy as np
import pytest
import torch

from logitcheck.errors import InputError
from logitcheck.report.blocks import Text
from logitcheck.report.figures import require_matplotlib
from logitcheck.report.strict_json import to_json
from logitcheck.report.terminal import print_report, progress_bar
from logitcheck.report.text import printable


def test_control_characters_are_spelled_out_and_other_text_is_kept():
    assert printable("\x1b[2J\x9b\n\u202e\udc80 café 東京") == r"\x1b[2J\x9b\n\u202e\udc80 café 東京"
    assert printable("abcdefgh", 8) == "abcdefgh"
    assert printable("abcdefghi", 8) == "abcde..."


def test_json_is_strict_and_keeps_the_non_finite_values_apart():
    value = {"a": (math.nan, np.float32("inf")), 1: torch.tensor([-math.inf, 2.0])}
    assert json.loads(to_json(value)) == {"a": ["NaN", "Infinity"], "1": ["-Infinity", 2.0]}


def test_a_report_is_not_markup(capsys):
    print_report([Text("[bold]x[/red] :smile: " + "long" * 30)])
    assert capsys.readouterr().out == "[bold]x[/red] :smile:\n  " + "long" * 30 + "\n"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress_bar("Comparing") as update:
        update(1, 2)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert "50%" in captured.err if is_terminal else captured.err == ""


def test_a_closed_pipe_is_an_error_and_not_an_exit_status(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Closed())
    with pytest.raises(BrokenPipeError):
        print_report([Text("PASSED")])


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match=r"logitcheck\[plot\]"):
        require_matplotlib()
