"""Directory pairs judged by SGLang's own comparator. They are kept beside the repository, not in it."""

import json
from pathlib import Path

import pytest

from support.commands import run

CASES = sorted((Path(__file__).parents[4] / "shared/data/sglang-cases").glob("*/case.json"))


@pytest.mark.skipif(not CASES, reason="the recorded cases are not beside this checkout")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_gives_the_recorded_verdict(path, monkeypatch):
    case = json.loads(path.read_text())
    monkeypatch.chdir(path.parent)
    sides = ["--baseline-path", "baseline", "--target-path", "target"]
    outcome = run("dumps", *sides, "--output-format", "json", "--report-path", "", *case["args"])
    records = [json.loads(line) for line in outcome.out.splitlines()]
    assert outcome.status == case["exit_code"]
    assert {key: records[-1][key] for key in case["summary"]} == case["summary"]
    found = {record["name"]: record["diff"]["rel_diff"] for record in records if record.get("diff")}
    # The recorded 1 - 2xy / (x^2 + y^2) carries a rounding error of its own.
    assert {name: found[name] for name in case["rel_diff"]} == pytest.approx(
        case["rel_diff"], rel=1e-9, abs=1e-14
    )
