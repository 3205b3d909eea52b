"""What a baseline may excuse, and what it may not."""

import pytest
import torch

import logitcheck as lc
from support.model_like import failed_gates, kinds, model_like, noisy

EXPECTED = model_like(8, 128, 128)

both_forms = pytest.mark.parametrize("form", [lambda x: x, lc.fingerprint], ids=["logits", "fingerprints"])


def run(seed, flips=0, size=0.3):
    """A bfloat16 run in which some scattered rows are further off."""
    logits = noisy(EXPECTED, 0.005, seed).flatten(0, 1)
    rows = torch.randperm(len(logits), generator=torch.Generator().manual_seed(seed))[:flips]
    logits[rows] = noisy(logits[rows], size, seed + 100)
    return logits.view_as(EXPECTED).bfloat16()


@both_forms
@pytest.mark.parametrize(("rows", "size"), [(1, 0.5), (1, 1), (1, 4), (5, 3)])
def test_wild_rows_in_the_baseline_do_not_hide_a_bug_in_a_quarter_of_the_positions(form, rows, size):
    actual, baseline = run(1), form(run(2, rows, size))
    assert lc.compare(form(actual), form(EXPECTED), baseline=baseline)
    actual[:, 96:] = noisy(EXPECTED[:, 96:], 0.1)
    assert "mean_kl" in failed_gates(lc.compare(form(actual), form(EXPECTED), baseline=baseline))


def test_a_gross_row_in_the_baseline_is_named_and_excuses_no_row():
    result = lc.compare(run(1, flips=1), EXPECTED, baseline=run(2, flips=1, size=4))
    assert not result.passed
    assert "far from expected in 1 row" in result.warnings[0]


@both_forms
def test_flips_pass_where_the_baseline_flips_as_often(form):
    result = lc.compare(form(run(1, flips=9)), form(EXPECTED), baseline=form(run(2, flips=4)))
    assert result.passed
    assert "9 outliers" in result.resolution[-1]
    far = (run(1, flips=9) != run(1)).any(-1).flatten().nonzero()[:, 0].tolist()
    assert result.excused_rows == result.to_dict()["excused_rows"] == far
    assert "9 outliers, held to wider limits" in str(result)
    assert lc.compare(form(run(1, flips=9)), form(EXPECTED), limits=result.limits)


@both_forms
@pytest.mark.parametrize(("own", "usual"), [(4, 1), (30, 3)])
def test_more_flips_are_routing(form, own, usual):
    sides = form(run(1, flips=own)), form(EXPECTED)
    result = lc.compare(*sides, baseline=form(run(2, flips=usual)))
    assert not result.passed
    assert kinds(result)[0] == "routing"
    assert lc.compare(*sides, baseline=form(run(2, flips=usual)), outlier_rows=own)


@both_forms
def test_without_outliers_in_the_baseline_none_is_excused_or_called_routing(form):
    sides = form(run(1, flips=1)), form(EXPECTED)
    result = lc.compare(*sides, baseline=form(run(2)))
    assert (result.passed, result.excused_rows, kinds(result)) == (False, [], ["localized"])
    allowed = lc.compare(*sides, baseline=form(run(2)), outlier_rows=1)
    assert (allowed.passed, allowed.excused_rows) == (True, [result.worst[0].row])


def test_a_row_beyond_the_baselines_outliers_is_not_excused_among_them():
    actual = run(1, flips=3)
    actual[2, 50] = actual[2, 49]
    result = lc.compare(actual, EXPECTED, baseline=run(2, flips=4))
    assert (result.passed, len(result.excused_rows), result.worst[0].row) == (False, 3, 2 * 128 + 50)


def test_a_garbled_row_is_neither_routing_nor_an_outlier_to_allow():
    result = lc.compare(run(1, flips=1, size=3), EXPECTED, baseline=run(2), outlier_rows=5)
    assert kinds(result) == ["localized"]


@both_forms
def test_a_baseline_that_equals_actual_vouches_for_nothing(form):
    actual = form(noisy(EXPECTED, 0.05))
    with pytest.raises(AssertionError, match="INCOMPLETE: The baseline equals actual"):
        lc.assert_logits_close(actual, EXPECTED, baseline=actual)
    assert lc.compare(actual, EXPECTED, baseline=actual, skip="baseline")
    rounded = form(EXPECTED.bfloat16())
    assert lc.compare(rounded, EXPECTED, baseline=rounded), "no bfloat16 run could be nearer"


@both_forms
def test_a_baseline_coarser_than_actual_leaves_a_gap(form):
    baseline = form(noisy(EXPECTED, 0.03).bfloat16())
    result = lc.compare(form(noisy(EXPECTED, 0.01, 3)), EXPECTED, baseline=baseline)
    assert result.status == "incomplete"
    assert "baseline is bfloat16" in result.unseen[0]
    assert lc.compare(form(run(1).float()), EXPECTED, baseline=baseline)
    assert lc.compare(form(noisy(EXPECTED, 1e-6)), EXPECTED, baseline=baseline)


def test_a_quantised_baseline_serves_on_request():
    baseline = noisy(EXPECTED, 0.75)
    actual = noisy(baseline, 0.02, seed=2)
    assert "baseline_mean_kl" in failed_gates(lc.compare(actual, EXPECTED, baseline=baseline))
    result = lc.compare(actual, EXPECTED, baseline=baseline, baseline_mean_kl=0.5)
    assert result.passed
    assert result.mean_kl > 0.2
    assert f"mean KL of {result.limits['mean_kl']:.3g}" in result.resolution[0]
    assert not lc.compare(actual.roll(1, 1), EXPECTED, baseline=baseline, baseline_mean_kl=0.5)


def test_flips_on_top_of_a_fault_in_every_row_are_not_routing():
    result = lc.compare(
        noisy(run(1, flips=30).float(), 0.025, 7).bfloat16(), EXPECTED, baseline=run(2, flips=3)
    )
    assert not result.passed
    assert "routing" not in kinds(result)


def test_one_outlier_in_the_baseline_shows_that_a_few_can_happen():
    assert lc.compare(run(1, flips=3), EXPECTED, baseline=run(2, flips=1))


@pytest.mark.slow
def test_tiny_mixtures_of_experts_pass_on_every_seed():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    for seed in range(50):
        torch.manual_seed(seed)
        config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
        model, ids, runs = transformers.MixtralForCausalLM(config).eval(), torch.randint(256, (2, 32)), []
        for dtype, attention in (("float32", "eager"), ("bfloat16", "eager"), ("bfloat16", "sdpa")):
            model.to(getattr(torch, dtype)).set_attn_implementation(attention)
            runs.append(model(ids).logits.detach())
        expected, baseline, actual = runs
        assert lc.compare(actual, expected), seed
        # So few tokens need not show a rerouted one in the baseline.
        assert lc.compare(actual, expected, baseline=baseline, outlier_rows=8), seed
