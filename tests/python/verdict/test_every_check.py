"""What all the checks share: one kind of result, and one value for limits."""

import json
import math
import pickle
from dataclasses import dataclass
from itertools import count

import pytest

import logitcheck as lc
from logitcheck.verdict.coverage import Coverage
from support.commands import write_json_lines
from support.dump_runs import Runs
from support.model_like import model_like, noisy

EXPECTED = model_like(64, 200)


@pytest.fixture(params=["compare", "stream", "golden", "dumps", "monitor"])
def check(request, tmp_path):
    """`check(actual, **options)` judges `actual` against EXPECTED."""
    folders = (tmp_path / str(index) for index in count())

    def stream(actual, **options):
        stream = lc.ComparisonStream(**options)
        stream.add(actual, EXPECTED)
        return stream.finish()

    def golden(actual, **options):
        path = write_json_lines(tmp_path / "golden.jsonl", [{"tokens": [1] * 64, "logits": EXPECTED}])
        return lc.check_golden(path, lambda _: actual, **options)

    def dumps(actual, **options):
        runs = Runs(next(folders))
        runs.both("logits", EXPECTED, actual, "t v")
        return runs.compare(**options)

    def monitor(actual, **options):
        monitor = lc.MismatchMonitor()
        monitor.update(*(lc.logprobs(side, EXPECTED.argmax(-1)) for side in (actual, EXPECTED)))
        return monitor.result(**options)

    def compare(actual, **options):
        return lc.compare(actual, EXPECTED, **options)

    return locals()[request.param]


@pytest.mark.parametrize("size", [0, 2])
def test_every_check_answers_with_a_result(check, size):
    result = check(noisy(EXPECTED, size))
    assert isinstance(result, lc.Result)
    assert result.passed == bool(result) == all(gate.passed for gate in result.gates) == (size == 0)
    assert all(isinstance(gate, lc.Gate) for gate in result.gates)
    assert result.headline.startswith("FAILED" if size else "PASSED")
    assert result.headline in " ".join(str(result).split())
    assert not str(result).startswith("\n")
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["passed"] == result.passed
    assert [gate["name"] for gate in data["gates"]] == [gate.name for gate in result.gates]
    assert (data["warnings"], data["hints"]) == (result.warnings, result.hints)


def test_the_same_limits_serve_every_check(check):
    actual = noisy(EXPECTED, 0.01)
    assert check(actual, limits=lc.Limits(mean_kl=1e-3))
    assert not check(actual, limits=lc.Limits(mean_kl=1e-6))


@pytest.mark.parametrize("size", [0.01, 2])
def test_the_limits_of_a_result_can_be_passed_back(check, size):
    actual = noisy(EXPECTED, size)
    first = check(actual, limits=lc.Limits(profile="bfloat16"))
    for limits in (
        first.limits,
        json.loads(json.dumps(first.limits)),
        pickle.loads(pickle.dumps(first.limits)),
    ):
        again = check(actual, limits=limits)
        assert (again.passed, again.limits) == (first.passed, first.limits)


@pytest.mark.parametrize("options", [{}, {"noise_factor": 20}, {"logprob_rtol": 0.1, "logprob_atol": 1e-3}])
def test_limits_from_a_baseline_serve_with_it_and_without(options):
    baseline = noisy(EXPECTED, 0.01, seed=2)
    for size in (0.01, 0.03, 0.3):
        actual = noisy(EXPECTED, size)
        first = lc.compare(actual, EXPECTED, baseline=baseline, **options)
        assert lc.compare(actual, EXPECTED, baseline=baseline, limits=first.limits).gates == first.gates
        assert lc.compare(actual, EXPECTED, **first.limits).passed == first.passed


def test_a_limit_that_a_check_cannot_measure_is_named():
    result = lc.compare(EXPECTED, EXPECTED, limits=lc.Limits(mean_kl=1e-4, rel_diff=1e-3))
    assert "cannot measure rel_diff" in result.resolution[-1]
    with pytest.raises(ValueError, match="none of the limits"):
        lc.compare(EXPECTED, EXPECTED, limits=lc.Limits(rel_diff=1e-3))
    with pytest.raises(TypeError, match="did you mean 'mean_kl'"):
        lc.Limits(meankl=1)
    assert lc.Limits(logprob_atol=1).logprob_atol == 1


def test_a_cause_carries_its_numbers():
    (scale,) = lc.compare(EXPECTED / 0.7, EXPECTED).causes
    assert scale.evidence["temperature"] == pytest.approx(0.7, rel=1e-4)
    assert scale.evidence["kl_after"] < 1e-6 < scale.evidence["kl_before"]
    assert lc.compare(EXPECTED.roll(2, 0), EXPECTED).to_dict()["causes"][0]["evidence"]["shift"] == 2


@dataclass
class Made(lc.Result):
    coverage: Coverage = None
    parts: tuple = ()
    gates: tuple = (lc.Gate("error", 0, 1),)
    gaps: tuple = ()

    def blocks(self, verbosity="normal"):
        return []


@pytest.mark.parametrize(
    ("coverage", "gate"),
    [
        (Coverage(0, 1), "compared_rows"),
        (Coverage(1, 0), "applied_limits"),
        (Coverage(1, 1, cut_mass=0.01), "cut_mass"),
        (Coverage(1, 1, cut_mass=math.nan), "cut_mass"),
    ],
)
def test_no_result_passes_on_too_little_nor_does_one_that_it_is_part_of(coverage, gate):
    assert Made(Coverage(1, 1))
    for result in (Made(coverage), Made(Coverage(1, 1), parts=(Made(coverage),))):
        assert not result
        assert result.tightest.name == gate


def test_a_gap_makes_a_result_incomplete_unless_it_failed():
    whole = Coverage(1, 1)
    for part in (Made(whole, gaps=("It did not run. Run it.",)), Made(Coverage(1, 1, values=0.4))):
        for result in (part, Made(whole, parts=(part,))):
            assert (result.status, result.passed, bool(result)) == ("incomplete", False, False)
            assert result.headline.removeprefix("INCOMPLETE: ") in result.unseen[0]
        assert Made(whole, parts=(part,), gates=(lc.Gate("error", 2, 1),)).status == "failed"
