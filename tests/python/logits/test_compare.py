import json
import math
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import logitcheck as lc
from support.model_like import failed_gates, kinds, model_like, noisy, true_kl


@pytest.fixture
def expected(device):
    return model_like(4, 16, 512).to(device)


def test_equal_logits_pass_with_no_error(expected):
    result = lc.compare(expected.clone(), expected)
    assert result.passed
    assert (result.mean_kl, result.max_kl, result.top1_agreement) == (0, 0, 1)
    assert result.causes == result.warnings == []


def test_the_numbers_match_float64(device):
    expected = model_like(3, 70, 300)
    actual = noisy(expected, 0.3)
    targets = torch.randint(300, (3, 70), generator=torch.Generator().manual_seed(0))
    targets[0, :5] = -100
    mask = torch.arange(70) < torch.tensor([[70], [61], [9]])
    result = lc.compare(
        actual.to(device), expected.to(device), mask=mask.to(device), targets=targets.to(device)
    )

    truth = true_kl(expected, actual)
    torch.testing.assert_close(result.kl.double(), truth * mask, rtol=1e-4, atol=0)
    assert result.mean_kl == pytest.approx(truth[mask].mean().item(), rel=1e-4)
    assert result.max_kl == pytest.approx(truth[mask].max().item(), rel=1e-4)
    assert result.p99_kl == pytest.approx(truth[mask].quantile(0.99, interpolation="higher").item(), rel=1e-4)
    assert result.top1_agreement == (actual.argmax(-1) == expected.argmax(-1))[mask].double().mean()
    assert result.worst[0].row == (truth * mask).argmax()

    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    top = torch.cat([p.topk(20).indices, q.topk(20).indices], -1)
    gap = (p - q).gather(-1, top).abs().amax(-1)
    torch.testing.assert_close(result.logprob_gap.double(), gap * mask, rtol=0, atol=3e-5)
    live = mask & (targets >= 0)
    at_p, at_q = (side.gather(-1, targets.clamp(min=0)[..., None])[live] for side in (p, q))
    assert result.targets.count == live.sum()
    assert result.targets.expected_perplexity == pytest.approx(math.exp(-at_p.mean()), rel=1e-4)
    assert result.targets.actual_perplexity == pytest.approx(math.exp(-at_q.mean()), rel=1e-4)
    assert result.targets.max_logprob_gap == pytest.approx((at_p - at_q).abs().max().item(), abs=3e-5)


def test_equal_sorted_values_at_other_ids_fail():
    result = lc.compare(torch.tensor([5.0, 1, 0]), torch.tensor([0.0, 1, 5]))
    assert not result.passed
    assert result.max_kl == pytest.approx(4.84, abs=0.01)
    assert result.causes == []


def test_near_ties_may_swap():
    ties = torch.linspace(0, 0.001, 8)
    result = lc.compare(ties.flip(0), ties, top_k=5, profile="bfloat16")
    assert result.passed
    assert result.top1_agreement == 0


def test_one_bad_row_in_a_thousand_fails_at_its_position():
    expected = model_like(1000, 64)
    actual = expected.bfloat16()
    actual[617] = noisy(expected[617], 1.0)
    result = lc.compare(actual, expected)
    assert "max_kl" in failed_gates(result)
    assert "mean_kl" not in failed_gates(result)
    assert "position 617" in result.causes[0].message


def test_a_constant_offset_is_no_difference(expected):
    assert lc.compare(expected + 3, expected).passed


@pytest.mark.parametrize("form", [lambda x: x, lc.fingerprint], ids=["logits", "fingerprints"])
class TestNoFalsePass:
    @pytest.mark.parametrize("sides", ["a", "e", "b", "ae", "aeb"])
    @pytest.mark.parametrize(
        ("columns", "value"), [(400, math.nan), (400, math.inf), (slice(None), -math.inf)], ids=str
    )
    def test_a_non_finite_row_fails_unless_masked(self, expected, form, sides, columns, value):
        logits = {"a": expected.bfloat16(), "e": expected, "b": expected.bfloat16()}
        for side in sides:
            logits[side][2, 5, columns] = value
        actual, expected, baseline = map(form, logits.values())
        result = lc.compare(actual, expected, baseline=baseline, noise_factor=1e9)
        assert failed_gates(result) == {"non_finite_rows"}
        assert kinds(result) == ["non_finite"]
        assert "sequence 2, position 5" in str(result)
        assert math.isnan(result.mean_kl) == (sides != "b")

        mask = torch.ones(4, 16, dtype=torch.bool)
        mask[2, 5] = False
        masked = lc.compare(actual, expected, baseline=baseline, mask=mask)
        assert masked.passed
        assert masked.kl.isfinite().all()

    @pytest.mark.parametrize("with_baseline", [False, True])
    def test_nothing_but_nan(self, form, with_baseline):
        broken = form(torch.full((3, 32), math.nan))
        result = lc.compare(broken, broken, baseline=broken if with_baseline else None)
        assert not result.passed
        assert result.top1_agreement == 0
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["mean_kl"] == "NaN"

    def test_infinite_kl_fails_whatever_the_limits(self, expected, form):
        actual = expected.clone()
        actual[0, 0, expected[0, 0].argmax()] = -math.inf
        result = lc.compare(actual, form(expected), p99_kl=1e9, mean_kl=math.inf)
        assert "infinite_kl_rows" in failed_gates(result)
        assert kinds(result) == ["non_finite"]

    def test_mass_where_expected_has_none(self, expected, form):
        """Too little for the mean KL limit, but enough for one such token to be sampled now and then."""
        expected = expected * 2
        expected[..., 500:] = -math.inf
        actual = expected.clone()
        actual[..., 505] = expected.logsumexp(-1) + math.log(1e-3)
        result = lc.compare(form(actual), form(expected), profile="bfloat16")
        assert failed_gates(result) == {"logprob_gap"}

    def test_a_baseline_that_would_excuse_anything(self, form):
        expected = model_like(32, 256)
        result = lc.compare(form(expected / 1.3), form(expected), baseline=form(expected.roll(1, 0)))
        assert "baseline_mean_kl" in failed_gates(result)
        assert "excuse" in result.hints[-1]

    def test_one_wild_row_in_the_baseline_excuses_nothing(self, form):
        expected = model_like(400, 128)
        baseline = expected.bfloat16()
        baseline[7] = baseline[8]
        everywhere, one_row = (expected / 1.03).bfloat16(), expected.bfloat16()
        one_row[100] = one_row[101]
        for actual, gate in ((everywhere, "median_kl"), (one_row, "max_kl")):
            assert {gate, "mean_kl"} <= failed_gates(
                lc.compare(form(actual), form(expected), baseline=form(baseline))
            )

    def test_nothing_to_compare(self, expected, form):
        with pytest.raises(ValueError, match="mask selects no rows"):
            lc.compare(form(expected), form(expected), mask=torch.zeros(4, 16, dtype=torch.bool))
        with pytest.raises(ValueError, match="no rows"):
            lc.compare(form(expected[:, :0]), form(expected[:, :0]))

    def test_different_ways_to_mask_a_column_agree(self, expected, form):
        sides = [expected.clone() for _ in range(2)]
        sides[0][..., 10:], sides[1][..., 10:] = torch.finfo(torch.float32).min, -1e4
        assert lc.compare(form(sides[0]), form(sides[1])).passed

    def test_unequal_widths_name_the_way_out(self, form):
        wide = model_like(2, 152064)
        narrow = wide[:, :151936].clone()
        narrow[:, 151665:] = 0
        with pytest.raises(ValueError, match=r"152064.*151936.*vocab_size"):
            lc.compare(form(wide), form(narrow))
        assert lc.compare(*(form(lc.Logits(x, vocab_size=151665)) for x in (wide, narrow))).max_kl == 0


def test_a_failure_is_falsy(expected):
    assert lc.compare(expected, expected)
    assert not lc.compare(expected / 8, expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
def test_an_attention_mask_selects_rows_and_is_not_an_index(expected, dtype):
    actual = expected.clone()
    actual[3, 10:] = 0
    mask = torch.ones(4, 16, dtype=dtype)
    assert not lc.compare(actual, expected, mask=mask).passed
    mask[3, 10:] = 0
    result = lc.compare(actual, expected, mask=mask)
    assert result.passed
    assert result.tokens == 58


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"maxkl": 1}, TypeError, "did you mean 'max_kl'"),
        ({"compared": 1}, TypeError, "did you mean 'compared_values'[?]$"),
        ({"top1": 1}, TypeError, r"the nearest names are \w+, \w+, \w+, and"),
        ({"atol": None}, TypeError, "unknown limit 'atol'"),
        ({"max_kl": math.nan}, ValueError, "max_kl must be 0 or more"),
        ({"mean_kl": -1}, ValueError, "mean_kl must be 0 or more"),
        ({"mean_kl": "1e-3"}, TypeError, "must be a number"),
        ({"mean_kl": math.inf}, ValueError, "nothing would be checked"),
        ({"logprob_rtol": math.inf}, ValueError, "must be finite"),
        ({"profile": "bf16"}, ValueError, "bfloat16, relaxed"),
        ({"noise_factor": 2}, ValueError, "no baseline"),
        ({"top_k": 0}, ValueError, "at least 1"),
        ({"mask": torch.ones(16)}, ValueError, r"mask has shape \[16\]"),
        ({"mask": torch.full((4, 16), -math.inf)}, ValueError, "holds -inf"),
        ({"mask": torch.full((4, 16), -100)}, ValueError, "holds -100"),
        ({"targets": torch.zeros(4, 15, dtype=torch.long)}, ValueError, "targets has shape"),
        ({"targets": torch.zeros(4, 16)}, TypeError, "integer"),
        ({"targets": torch.full((4, 16), 512)}, IndexError, "512"),
        ({"baseline": torch.zeros(1, 16, 512)}, ValueError, "baseline has shape"),
        ({"sequence_names": ["one"]}, ValueError, "1 sequence names for 4"),
    ],
)
def test_bad_arguments_are_refused(expected, options, error, message):
    with pytest.raises(error, match=message):
        lc.compare(expected, expected, **options)


@pytest.mark.parametrize(
    ("actual", "reference", "profile"),
    [
        (torch.float32, torch.float32, "float32"),
        (torch.float16, torch.float32, "float16"),
        (torch.float32, torch.bfloat16, "bfloat16"),
        (torch.bfloat16, torch.float16, "bfloat16"),
    ],
)
def test_the_less_precise_dtype_picks_the_profile(expected, actual, reference, profile):
    result = lc.compare(expected.to(actual), expected.to(reference))
    assert result.passed
    assert result.profile == profile


def test_numbers_stand_alone_but_override_a_profile(expected):
    assert lc.compare(expected, expected, max_kl=0.5, mean_kl=None).limits == {"max_kl": 0.5}
    limits = lc.compare(expected, expected, profile="float32", max_kl=0.5, logprob_atol=math.inf).limits
    assert limits == {"mean_kl": 1e-8, "max_kl": 0.5}


@pytest.mark.parametrize("name", ["mean_kl", "p99_kl", "max_kl"])
def test_each_kl_limit_cuts_at_its_statistic(name):
    expected = model_like(300, 64)
    actual = noisy(expected, 0.1)
    value = getattr(lc.compare(actual, expected), name)
    assert lc.compare(actual, expected, **{name: value}).passed
    assert failed_gates(lc.compare(actual, expected, **{name: value * 0.999})) == {name}


def test_the_relative_tolerance_scales_with_expected():
    expected, actual = torch.tensor([0.0, -20]), torch.tensor([0.0, -21])
    assert lc.compare(actual, expected, logprob_rtol=0.051).passed
    assert not lc.compare(actual, expected, logprob_rtol=0.049).passed
    assert lc.compare(actual, expected, logprob_rtol=0.04, logprob_atol=0.21).passed
    assert not lc.compare(actual, expected, logprob_atol=0.99).passed


def test_a_baseline_sets_limits_from_its_own_error():
    expected = model_like(256, 256)
    baseline, harmless, faulty = noisy(expected, 0.01, 1), noisy(expected, 0.01, 2), noisy(expected, 0.03, 3)
    result = lc.compare(harmless, expected, baseline=baseline)
    assert result.passed
    assert result.limits["mean_kl"] == pytest.approx(3 * true_kl(expected, baseline).mean().item(), rel=1e-4)
    doubled = lc.compare(harmless, expected, baseline=baseline, noise_factor=6)
    assert doubled.limits["mean_kl"] == pytest.approx(2 * result.limits["mean_kl"])
    few = lc.compare(harmless[:8], expected[:8], baseline=baseline[:8])
    assert few.noise_factor == 3
    assert few.limits["mean_kl"] == pytest.approx(6 * true_kl(expected, baseline)[:8].mean().item(), rel=1e-4)
    assert not lc.compare(faulty, expected, baseline=baseline).passed
    assert lc.compare(faulty, expected, baseline=baseline, noise_factor=20).passed
    assert not lc.compare(harmless, expected, baseline=baseline, max_kl=1e-9).passed
    assert not lc.compare(faulty, expected, baseline=baseline, mean_kl=1).passed


def test_a_baseline_equal_to_expected_still_admits_float32_rounding():
    expected = model_like(64, 256)
    result = lc.compare(noisy(expected, 1e-6), expected, baseline=expected)
    assert result.passed
    assert "measures no noise" in result.warnings[0]
    assert not lc.compare(noisy(expected, 1e-3), expected, baseline=expected).passed


@pytest.mark.parametrize(
    ("logits", "baseline_noise", "message"),
    [
        (model_like(64, 256) / 10, None, "nearly flat"),
        (model_like(3, 256), None, "On 3 rows"),
        (model_like(64, 256), 0.2, "mean KL of 5"),
    ],
)
def test_a_pass_that_could_see_little_states_its_resolution(logits, baseline_noise, message):
    baseline = baseline_noise and noisy(logits, baseline_noise)
    result = lc.compare(logits.half(), logits, baseline=baseline)
    assert (result.passed, result.warnings) == (True, [])
    assert message in " ".join(result.resolution)


def test_the_assertion_raises_the_report(expected):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lc.assert_logits_close(expected.bfloat16(), expected)
    with pytest.raises(AssertionError) as caught:
        lc.assert_logits_close(expected / 8, expected, max_kl=0.1)
    assert str(caught.value) == str(lc.compare(expected / 8, expected, max_kl=0.1))


def test_a_pass_and_a_fingerprint_read_the_logits_once(expected):
    actual, targets, readers = expected.bfloat16(), expected.argmax(-1), []

    class Readers(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if any(isinstance(each, torch.Tensor) and each.shape == expected.shape for each in args):
                readers.append(operator.name())
            return operator(*args, **(kwargs or {}))

    with Readers():
        assert lc.compare(actual, expected, targets=targets).passed
        lc.fingerprint(actual, targets=targets)
    assert readers == ["logitcheck::compare_pair", "logitcheck::scan_ranges"]


@pytest.mark.parametrize("form", [lambda x: x, lc.fingerprint], ids=["logits", "fingerprints"])
def test_shards_and_the_lm_head_give_the_verdict_of_whole_logits(device, form):
    hidden = model_like(2, 16, 24).to(device).requires_grad_()
    weight = (model_like(300, 24, seed=1) - 4.4).to(device) / 10
    whole = hidden @ weight.T
    for actual in (list(whole.split([7, 0, 200, 93], -1)), lc.Logits.from_hidden(hidden, weight)):
        assert lc.compare(form(actual), whole).passed
        result = lc.compare(form(actual), lc.Logits(whole, temperature=2))
        assert kinds(result) == ["scale"]
        assert not result.kl.requires_grad
