"""Two tensors, by a rule and by a noise floor."""

import pytest
import torch

from logitcheck.checks.dumps.tensors.judge import judge
from logitcheck.checks.dumps.tensors.rule import Rule
from support.dump_runs import rel_diff
from support.model_like import noise, noisy

X = noise(2, 64, 96)


def changed(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


def said(verdict):
    return " ".join(note.message for note in verdict.notes.errors + verdict.notes.reservations)


def test_a_token_is_named_with_its_own_rel_diff(device):
    x = noise(8, 200, 512)
    y = changed(x, (5, 77), noise(512, seed=1))
    verdict = judge(y.to(device), x.to(device))
    [gate] = [gate for gate in verdict.gates if gate.name == "token_rel_diff"]
    assert rel_diff(x, y) < 1e-3
    assert (verdict.passed, gate.where) == (False, "[5, 77, :]")
    assert gate.value == pytest.approx(rel_diff(x[5, 77], y[5, 77]), rel=0.02)


def test_a_channel_is_named(device):
    x = noise(100, 4096)
    verdict = judge(changed(x, (slice(None), 9), 0).to(device), x.to(device))
    assert "1 of 4,096 channels differ too much; the worst is [:, 9]" in said(verdict)


@pytest.mark.parametrize("massive", [(0, 0, 5), (0, 0), (..., 5)], ids=["value", "token", "channel"])
@pytest.mark.parametrize("size", [8000, -8000, 3e30])
def test_nothing_massive_hides_errors_of_a_fifth(massive, size):
    x = changed(X, massive, size)
    assert not judge(changed(noisy(X, 0.2), massive, size), x).passed
    assert judge(x.bfloat16(), x).passed


@pytest.mark.parametrize("rule", [Rule.at_most(1e-2), Rule("", lambda figures: figures["rel"] < 1e-2)])
def test_the_limits_on_tokens_follow_the_rule(rule):
    assert not judge(changed(X, (0, 0), X[0, 0] + 0.5 * X[0, 1]), X).passed
    assert judge(changed(X, (0, 0), X[0, 0] + 0.5 * X[0, 1]), X, rule=rule).passed
    assert not judge(changed(X, (0, 0), X[0, 1]), X, rule=rule).passed


def test_a_rule_without_a_limit_on_rel_states_that_tokens_are_unrelated():
    verdict = judge(changed(X, (0, 3), X[0, 1]), X, rule=Rule("", lambda figures: figures["max_abs"] < 99))
    assert verdict.passed
    assert "1 of 128 tokens are unrelated; the first is [0, 3, :]" in verdict.notes.resolutions[0].message


@pytest.mark.parametrize("shape", [(), (1,), (3,), (40,), (5, 1), (0, 4), (4, 0), (2, 3, 2, 2)])
def test_small_tensors_may_round(shape):
    x = torch.as_tensor(noise(*shape)) + 3
    assert judge(x.bfloat16(), x).passed
    assert judge(x.bfloat16(), x, baseline=(x * 1.001).bfloat16()).passed
    assert judge(-x, x).passed == (0 in shape)


def test_rows_that_are_zero_on_one_side_may_hold_residue_on_the_other():
    x = changed(X, (slice(None), slice(4, None)), 0)
    assert judge(noisy(x, 1e-8), x).passed


@pytest.mark.parametrize("size", [1e-4, 1e-2, 6e-2])
def test_a_floor_allows_errors_up_to_its_factor(size):
    baseline = noisy(X, size, seed=2)
    assert judge(noisy(X, 2 * size), X, baseline=baseline).passed
    assert not judge(noisy(X, 4 * size), X, baseline=baseline).passed
    assert judge(noisy(X, 4 * size), X, baseline=baseline, noise_factor=5).passed


def test_a_rule_and_a_floor_both_bind():
    baseline = noisy(X, 0.01, seed=2)
    assert not judge(noisy(X, 0.01), X, baseline=baseline, rule=Rule.at_most(1e-5)).passed
    assert not judge(noisy(X, 0.04), X, baseline=baseline, rule=Rule.at_most(1)).passed


@pytest.mark.parametrize("bad", [(0, 0), (0, 0, 5), (..., 5)], ids=["token", "value", "channel"])
def test_a_bad_place_in_the_baseline_gives_no_silent_pass(bad):
    baseline = changed(noisy(X, 1e-3, seed=2), bad, 50)
    for actual in changed(X, (1, slice(32)), noisy(X, 0.02)[1, :32]), changed(X, (1, 1), 0), baseline:
        verdict = judge(actual, X, baseline=baseline)
        is_bad_throughout = bad == (..., 5)  # then there is no floor to judge by
        assert verdict.notes.gaps if is_bad_throughout else not verdict.passed


def test_far_tokens_in_the_baseline_are_no_excuse_for_others():
    def with_far(tokens, seed):
        return changed(noisy(X, 0.01, seed=seed), (0, tokens), X[1, tokens])

    assert "2 of 128 tokens differ too much" in said(
        judge(with_far([7, 8], 1), X, baseline=with_far([1, 2, 3], 2))
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "passed"), [(6, 3, True), (12, 3, False), (2, 1, False), (1, 0, False)]
)
def test_about_as_many_integers_may_differ_as_in_the_baseline(ours, theirs, passed):
    ids = torch.arange(256)
    verdict = judge(changed(ids, slice(ours), -1), ids, baseline=changed(ids, slice(99, 99 + theirs), -1))
    assert verdict.passed == passed


def test_a_floor_tells_a_scale_from_the_noise():
    actual, baseline = 1.025 * noisy(X, 0.016), noisy(X, 0.014, seed=2)
    assert judge(actual, X).passed
    verdict = judge(actual, X, baseline=baseline)
    assert (verdict.passed, verdict.causes[0].evidence["scale"]) == (False, pytest.approx(1.025, abs=1e-3))
    assert not judge(actual, X, baseline=changed(baseline, (0, 0), 9 * X[0, 0])).passed
    assert judge(1.025 * X, X, baseline=noisy(X, 0.03)).passed


@pytest.mark.parametrize("column", range(4))
def test_masks_in_regular_columns_hide_no_token(column):
    x = changed(noise(96, 64), (..., slice(column, None, 4)), -1e30)
    assert not judge(x.where(x < -1e9, changed(x, 7, -x[7])), x).passed
