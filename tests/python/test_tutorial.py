"""The tutorial's steps, on the real model, lead to the lines that it mends."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import logitcheck as lc

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


def mended(source, diff):
    wrong, right = (line[1:] for line in diff.splitlines())
    assert wrong in source
    return source.replace(wrong, right)


@pytest.mark.slow
@pytest.mark.pretrained
def test_each_step_finds_what_the_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    names = {}
    exec("\n".join(blocks("python")), names)
    assert "No known cause" in capsys.readouterr().out
    assert names["result"].module == "blocks.0.ffn"

    source, results = (ROOT / "examples/gpt2_port.py").read_text(), []
    for diff in blocks("diff"):
        source = mended(source, diff)
        (tmp_path / "port.py").write_text(source)
        port = runpy.run_path(str(tmp_path / "port.py"))["build"]()
        assert lc.compare(port(names["ids"]), names["reference"](names["ids"])).passed
        results.append(lc.check_model(port, names["reference"], probes="padded"))
    assert "places" in str(results[0]).split("\n\n")[0]
    assert [result.passed for result in results] == [False, True]
    assert "only expected draws" in lc.check_model(port, names["reference"], probes="training").headline
