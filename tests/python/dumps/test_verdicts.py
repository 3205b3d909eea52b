"""The figures, and what passes."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from logitcheck.checks.dumps.thresholds import parse_rules
from support.dump_runs import is_exact, rel_diff, said
from support.model_like import noise, peaked_logits, true_kl


def test_figures_match_float64(runs, device):
    x = noise(30, 50) + 0.5
    y = (x + 0.01 * noise(30, 50, seed=1)).bfloat16()
    runs.both("h", x, y, "t h")
    tensors = runs.only(device=str(device)).tensors
    diff, gaps = tensors.diff, (y.double() - x.double()).abs()
    place = np.unravel_index(gaps.argmax().item(), gaps.shape)
    assert (diff.rel_diff, diff.max_abs_diff, diff.mean_abs_diff) == pytest.approx(
        (rel_diff(x, y), gaps.max().item(), gaps.mean().item()), rel=1e-12
    )
    assert (diff.max_diff_coord, diff.baseline_at_max, diff.target_at_max) == (
        list(place),
        x[place],
        y[place],
    )
    assert list(diff.abs_diff_percentiles.values()) == pytest.approx(
        np.percentile(gaps.numpy(), [1, 5, 50, 95, 99])
    )
    assert diff.percentiles_exact
    assert tensors.diff_downcast.rel_diff == pytest.approx(rel_diff(x.bfloat16(), y), rel=1e-12)
    for info, side in (tensors.baseline, x.double()), (tensors.target, y.double()):
        stats = info.stats
        truth = [side.mean(), side.abs().mean(), side.std(), side.min(), side.max(), side.quantile(0.95)]
        found = [stats.mean, stats.abs_mean, stats.std, stats.min, stats.max, stats.percentiles[95]]
        assert found == pytest.approx([value.item() for value in truth], rel=1e-12)
        assert np.loadtxt(info.sample.splitlines()) == pytest.approx(side[:5, :5].numpy())


def test_percentiles_of_a_large_tensor_are_sampled_from_every_column(runs):
    runs.both("h", torch.arange(16.0).repeat(1 << 16, 1) + torch.rand(1 << 16, 16))
    tensors = runs.only().tensors
    assert not tensors.diff.percentiles_exact
    assert tensors.target.stats.percentiles == pytest.approx(
        {p: 0.16 * p for p in (1, 5, 50, 95, 99)}, abs=0.16
    )


def with_value(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


def test_identical_tensors_pass_with_masks_or_zeros_and_nan_is_a_gap(runs):
    runs.both("zeros", torch.zeros(4, 4))
    runs.both("masked", with_value(noise(4, 4), 1, -math.inf))
    runs.both("nan", with_value(noise(4, 4), (1, 2), math.nan))
    zeros, masked, nan = runs.compare().bundles
    assert is_exact(zeros)
    assert is_exact(masked)
    assert masked.tensors.target.stats.num_neginf == 4
    assert (nan.verdict, runs.compare().status) == ("passed", "incomplete")
    assert "both sides hold 1 NaN in the same places" in runs.compare().unseen[0]
    assert runs.compare(allow_skipped_pattern="nan")
    assert runs.named("nan", strict=True).verdict == "failed"


def test_nothing_but_nan_is_no_pass(runs):
    runs.both("h", torch.full((4, 4), math.nan))
    assert runs.only().verdict == "failed"


def test_a_shared_mask_does_not_hide_the_rest(runs):
    runs.both("h", *(with_value(noise(8, 8, seed=seed), 0, -math.inf) for seed in (0, 1)))
    assert runs.only().rel_diff == pytest.approx(rel_diff(noise(8, 8)[1:], noise(8, 8, seed=1)[1:]))


@pytest.mark.parametrize("threshold", [None, math.inf, {".*": "not rel > 0.001"}, {".*": "max_abs != 0"}])
@pytest.mark.parametrize(
    ("x", "y"),
    [(1, math.nan), (math.nan, 1), (math.inf, -math.inf), (-math.inf, math.nan), (-3e38, -math.inf)],
)
def test_unlike_non_finite_values_fail_under_any_rule(runs, threshold, x, y):
    runs.both("h", with_value(noise(4, 4), (2, 3), x), with_value(noise(4, 4), (2, 3), y))
    bundle = runs.only(diff_threshold=threshold)
    assert (bundle.verdict, bundle.tensors.diff.max_diff_coord) == ("failed", [2, 3])
    assert math.isnan(bundle.rel_diff)


def test_equal_counts_of_nan_in_different_places_fail(runs):
    runs.both("h", with_value(torch.ones(4), 0, math.nan), with_value(torch.ones(4), 1, math.nan))
    assert runs.only().tensors.diff.num_non_finite_mismatches == 2


@pytest.mark.parametrize("start", [1000, 2**24, 2**62])
def test_one_wrong_integer_fails_unless_a_predicate_allows_it(runs, start):
    ids = torch.arange(4096) + start
    runs.both("ids", ids, with_value(ids, 0, start + 1))
    diff = runs.only().tensors.diff
    assert (diff.max_abs_diff, diff.baseline_at_max, diff.target_at_max) == (1, start, start + 1)
    assert runs.only(diff_threshold=0.1).verdict == "failed"
    allowed = runs.only(diff_threshold={"ids": "max_abs <= 1"})
    assert (allowed.verdict, said(allowed)) == ("passed", "1 of 4,096 integers differ")


def test_small_float64_differences_show(runs):
    runs.both("h", torch.ones(4).double(), torch.ones(4).double() + 2**-50)
    assert runs.only().tensors.diff.max_abs_diff == 2**-50
    assert runs.only(diff_threshold=0).verdict == "failed"


def test_imaginary_parts_count(runs):
    z = torch.complex(noise(4, 4), noise(4, 4, seed=1))
    runs.both("same", z)
    runs.both("conjugate", z, z.conj())
    runs.both("real", z, z.real)
    assert [bundle.verdict for bundle in runs.compare().bundles] == ["passed", "failed", "failed"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.float8_e5m2),
        lambda x: x > 0,
        lambda x: x.abs().to(torch.uint16),
        lambda x: x.numpy(),
        lambda x: x.to_sparse(),
        lambda x: x.T,
        torch.nn.Parameter,
    ],
)
def test_every_kind_of_tensor_is_compared(runs, convert):
    x = 9 * noise(260, 260)  # large enough to be sampled
    x[2, 2] = 20
    runs.both("same", convert(x))
    runs.both("other", convert(x), convert(with_value(x, (2, 2), -5 * x[2, 2])))
    assert is_exact(runs.named("same"))
    assert runs.named("other").tensors.diff.num_different == 1
    assert runs.named("other", diff_threshold=0).verdict == "failed"


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        (noise(64, 64), 1.04 * noise(64, 64), "the target is the baseline times 1.04"),
        (30 + 0.5 * noise(64, 64), 30 + 0.5 * noise(64, 64, seed=1), "without their shared offset of"),
        (
            *(with_value(noise(64, 64, seed=seed), 0, -3e38) for seed in (0, 1)),
            "without the mask value -3e+38",
        ),
    ],
)
def test_what_the_average_hides_fails_by_default_and_is_stated_under_a_given_threshold(runs, x, y, words):
    runs.both("h", x, y)
    assert runs.only().rel_diff < 1e-3
    for options, verdict in ({"precision": "bfloat16"}, "failed"), ({"diff_threshold": 1e-3}, "passed"):
        assert runs.only(**options).verdict == verdict
        assert words in said(runs.only(**options))
    assert words in runs.compare(diff_threshold=1e-3).resolution[-1]


@pytest.mark.parametrize("offset", [0, 1, 30])
@pytest.mark.parametrize("spread", [1e-4, 1e-2, 1])
def test_rounding_to_bfloat16_raises_no_alarm(runs, offset, spread):
    x = with_value(offset + spread * noise(64, 64), (3, 3), -2e4 * spread)
    runs.both("massive", x, x.bfloat16(), "t h")
    runs.both("plain", x[4:], x[4:].bfloat16(), "t h")
    assert runs.compare(strict=True)


def test_one_massive_activation_is_not_a_scale_error(runs):
    runs.both("h", with_value(noise(64, 64), (0, 5), 3e4), with_value(noise(64, 64), (0, 5), 3.1e4))
    assert runs.compare(strict=True, precision="bfloat16")


def test_one_wrong_token_in_thousands_fails(runs):
    x = noise(4096, 32)
    runs.both("h", x, with_value(x, 77, noise(32, seed=1)).bfloat16(), "t h")
    assert runs.only().verdict == "failed"
    assert "1 of 4,096 tokens differ too much; the worst is [77, :]" in said(runs.only())


@pytest.mark.parametrize(
    ("predicate", "holds"),
    [
        ("rel <= 0.01", True),
        ("rel < 0.01", False),
        ("rel <= 1e-4 or max_abs <= 2", True),
        ("rel <= 1 and not (mean_abs > 0.1)", False),
        ("0 < rel < max_abs / 100 + 2 ** -3", True),
        ("-rel >= 0", False),
        ("not 1 / (max_abs - 2) > 0", False),
        ("not 1e999 - 1e999 > rel", False),
    ],
)
def test_predicates(predicate, holds):
    [(_, rule)] = parse_rules([".*", predicate])
    assert rule.holds(SimpleNamespace(rel_diff=0.01, max_abs_diff=2.0, mean_abs_diff=0.5)) == holds


@pytest.mark.parametrize(
    "words",
    [["x"], ["nan"], ["-1"], ["a", "rel < 1", "b"], ["(", "rel < 1"]]
    + [
        [".*", text]
        for text in ("", "rel", "rel <", "abs(rel) < 1", "rel.real < 1", "kl < 1", "rel < 1 or 1")
    ],
)
def test_a_bad_threshold_stops_the_run(runs, words):
    assert "--diff-threshold" in runs.command("--diff-threshold", *words).refusal


def test_the_first_pattern_to_match_the_whole_name_decides(runs):
    for name in ("moe_out", "moe", "attn"):
        runs.both(name, noise(8, 8), noise(8, 8) + 0.1)
    result = runs.compare(diff_threshold={"moe": "rel < 1e-9", "moe.*": "max_abs < 0.2"})
    assert [bundle.verdict for bundle in result.bundles] == ["passed", "failed", "errored"]


@pytest.mark.parametrize(("dims", "order"), [("t v", (0, 1)), ("v t", (1, 0)), (None, (0, 1))])
def test_logits_get_kl_and_a_diagnosis(runs, dims, order):
    x = peaked_logits(32, 200)
    runs.both("head", x.permute(order), x.permute(order) / 1.2, dims)
    logits = runs.only(logits=None if dims else "head").logits
    assert logits.max_kl == pytest.approx(true_kl(x, x / 1.2).max().item(), rel=1e-4)
    assert (logits.top1_agreement, logits.causes[0].kind) == (1, "scale")
    assert "top-1 agreement 100.0%" in runs.command("--logits", "head").words


def test_max_kl_decides_for_logits_alone(runs):
    x = peaked_logits(32, 200)
    runs.both("offset", x, x + 5, "t v")
    runs.both("one_row", x + 100, with_value(x, 3, x[4]) + 100, "t v")
    runs.both("nan", with_value(x, (0, 0), math.nan), dims="t v")
    runs.both("embedding", x.T / 1e3, x.T / 1e3 + 1, "v h")
    runs.both("grad__logits", x / 1e6, -x / 1e6, "t v")
    by_kl = [bundle.verdict for bundle in runs.compare(max_kl=1e-4).bundles]
    assert by_kl == ["passed", "failed", "failed", "failed", "failed"]
    assert runs.named("offset").verdict == "failed"


@pytest.mark.parametrize(
    ("x", "y", "equal"),
    [
        (2, 2.0, True),
        (math.nan, math.nan, True),
        (np.float32(0.5), 0.5, True),
        (torch.tensor(2), 2, True),
        ([noise(3), {"k": noise(2)}], [noise(3), {"k": noise(2)}], True),
        ([noise(3)], [noise(3) + 1e-6], False),
        ([torch.ones(3)], [torch.ones(1)], False),
        ([torch.tensor(math.nan)], [torch.tensor(1.0)], False),
        ([1, 2], [1, 2, 3], False),
        ({"a": 1}, {"a": 1, "b": 2}, False),
        (torch.ones(3), 1, False),
        ("thd", "bshd", False),
    ],
)
def test_values_that_are_not_tensors(runs, x, y, equal):
    runs.both("value", x, y)
    bundle = runs.only()
    assert (bundle.kind, bundle.fields["values_equal"]) == ("non_tensor", equal)
    assert bundle.verdict == ("passed" if equal else "failed")


@pytest.mark.parametrize("baseline", [["flash"], ["flash", "flash"]])
def test_a_value_that_differs_only_on_rank_1_fails(runs, baseline):
    runs.baseline.spread("backend", baseline)
    runs.target.spread("backend", ["flash", "triton"])
    assert "the target 'triton' (step 0, rank 1)" in said(runs.only())
    assert runs.only().verdict == "failed"


def test_values_in_later_steps(runs):
    runs.both("both", 1)
    runs.both("both", 2, 3, step=1)
    runs.both("longer", 1)
    runs.target.dump("longer", 2, step=1)
    assert runs.named("both").verdict == "failed"
    assert runs.named("longer").verdict == "passed"
    assert "only the first step was compared" in said(runs.named("longer"))
