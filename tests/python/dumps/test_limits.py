"""Logits, noise runs, and how much must be compared: nothing passes on evidence that it lacks or ignores."""

import math
import shutil

import pytest
import torch

import logitcheck as lc
from support.dump_runs import Run, said
from support.model_like import failed_gates, kinds, model_like, noise, noisy

LOGITS = model_like(32, 200)
HIDDEN = noise(32, 64)


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"diff_threshold": 1e-3}, {"diff_threshold": 1}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_logits_beyond_the_bfloat16_profile_fail(runs, options, dtype):
    x = 4 * noise(32, 500) - 100
    runs.both("head", x.to(dtype), noisy(x, 2).to(dtype), "t v")
    result = runs.compare(**options)
    assert result.bundles[0].rel_diff < 1e-3
    assert (result.passed, result.parts) == (False, [result.bundles[0].logits])
    assert "mean_kl" in failed_gates(result)


def test_stricter_limits_on_logits_must_be_asked_for(runs):
    runs.both("head", LOGITS, noisy(LOGITS, 0.01), "t v")
    result = runs.compare(strict=True, diff_threshold=1e-3)
    assert result.passed
    assert result.bundles[0].logits.passed
    assert result.limits == {"profile": "bfloat16", "rel_diff": 1e-3}
    assert not runs.compare(max_kl=1e-6)
    assert not runs.compare(limits=lc.Limits(profile="float32", rel_diff=1e-3))


def test_a_threshold_allows_a_scale_error_in_logits_too(runs):
    runs.both("head", LOGITS, 1.015 * LOGITS, "t v")
    assert runs.compare(diff_threshold=1e-3)


def test_logits_that_are_allowed_to_fail_bind_nothing(runs):
    runs.both("h", HIDDEN)
    runs.both("head", LOGITS, noisy(LOGITS, 2), "t v")
    result = runs.compare(allow_failed_pattern="head")
    assert (result.passed, result.parts, result.causes, failed_gates(result)) == (True, [], [], set())


def test_rows_of_padding_that_both_sides_mask_are_left_out_of_the_kl(runs):
    runs.both("head", LOGITS.index_fill(0, torch.tensor([3]), -math.inf), dims="t v")
    assert runs.only().logits.tokens == 31
    assert runs.compare()


@pytest.mark.parametrize("dims", [None, "b s h"])
@pytest.mark.parametrize("threshold", [None, 1e-3, 1e-2, {".*": "rel <= 1e-3"}])
def test_one_massive_value_does_not_outweigh_the_other_tokens(runs, dims, threshold):
    x, y = noise(1, 32, 576), noise(1, 32, 576, seed=1)
    x[0, 0, 7] = 8000
    y[0, 0] = x[0, 0]
    runs.both("h", x, y, dims)
    result = runs.compare(diff_threshold=threshold, precision="bfloat16")
    assert "31 of 32 tokens differ too much" in said(result.first_divergence)
    assert result.status == "failed"


@pytest.mark.parametrize("side", ["baseline", "target"])
def test_a_part_that_is_left_out_must_leave_enough(runs, side):
    runs.both("embedding", HIDDEN)
    for layer in range(3):
        getattr(runs, side).dump(f"block{layer}", HIDDEN)
    assert runs.compare().status == "incomplete"
    for options in {"diff_threshold": 1e-3}, {"compared_values": 0.5}:
        result = runs.compare(**options)
        assert (result.coverage.values, failed_gates(result)) == (0.25, {"compared_values"})
        assert f"only 25.0% of the {side}'s values found a partner" in result.notes.errors[0].message
    assert runs.compare(allow_skipped_pattern="block.")
    assert runs.compare(limits=lc.Limits(compared_values=0.25))
    assert runs.command("--compared-values", "0.2").status == 0
    assert runs.compare(filter="embedding")


@pytest.mark.parametrize("side", ["baseline", "target"])
@pytest.mark.parametrize(
    ("name", "dims"),
    [("logits", None), ("scores", "t v"), ("non_intrusive__output", None), ("grad__h0", None)],
)
def test_the_outputs_and_the_gradients_must_find_a_partner(runs, side, name, dims):
    for layer in range(5):
        runs.both(f"h{layer}", HIDDEN)
    getattr(runs, side).dump(name, LOGITS, dims)
    assert runs.compare().coverage.values == 0
    assert runs.compare(allow_skipped_pattern=name)


def test_ids_and_settings_do_not_stand_in_for_tensors(runs):
    runs.both("input_ids", torch.arange(4))
    runs.both("mode", "decode")
    runs.target.dump("h", HIDDEN)
    assert runs.compare().coverage.values == 0


@pytest.mark.parametrize(("tokens", "passed"), [(4, False), (24, True)])
def test_cut_tokens_count_as_not_compared(runs, tokens, passed):
    runs.both("h", HIDDEN, HIDDEN[:tokens], "t h")
    result = runs.compare(diff_threshold=1e-3)
    assert (result.passed, result.coverage.values) == (passed, tokens / 32)
    assert runs.compare().status == "incomplete"


@pytest.mark.parametrize(
    "flags",
    [
        "--max-kl 0.1",
        "--max-kl inf",
        "--logits lgits",
        "--logits ids",
        "--noise-factor 2",
        "--compared-values 2",
    ],
)
def test_a_limit_that_reaches_nothing_is_refused(runs, flags):
    runs.both("logits", HIDDEN)
    runs.both("ids", torch.arange(4))
    assert flags.split()[0] in runs.command(*flags.split()).refusal


def test_a_run_without_a_finite_limit_does_not_pass(runs):
    runs.both("h", HIDDEN, -HIDDEN)
    assert failed_gates(runs.compare(diff_threshold=math.inf)) == {"applied_limits"}


def test_a_pattern_that_matches_no_name_warns_unless_it_only_allows(runs):
    runs.both("h", HIDDEN)
    assert "'typo' matches no name" in runs.compare(override_dims=["typo:t h"]).warnings[0]
    assert (
        "'typo' matches no whole name"
        in runs.compare(diff_threshold=["typo", "rel<0", ".*", "rel<1"]).warnings[0]
    )
    shadowed = {"override_dims": ["h:t h", "h:t d"], "diff_threshold": {"h": "rel < 1", ".*": "rel < 0"}}
    assert runs.compare(strict=True, allow_skipped_pattern="x", allow_failed_pattern="y", **shadowed)


@pytest.mark.parametrize("other", [1e-7 * noise(8, 8, seed=1), torch.zeros(8, 8), 1.1e-7 * noise(8, 8)])
@pytest.mark.parametrize("order", [1, -1])
def test_tiny_replicas_must_agree(runs, other, order):
    copies = [1e-7 * noise(8, 8), other][::order]
    runs.baseline.dump("h", copies[0], "t h")
    runs.target.spread("h", copies, "t h")
    assert "though its dims make them copies" in said(runs.only())


@pytest.mark.parametrize(("name", "dtype"), [("x", torch.int64), ("input_ids", torch.float64)])
def test_ids_that_are_kept_as_floats_must_be_equal(runs, name, dtype):
    ids = torch.arange(30_000, 34_096)
    runs.both(name, ids.to(dtype), ids.float() + 1)
    runs.both("same", ids, ids.float())
    assert [bundle.verdict for bundle in runs.compare().bundles] == ["failed", "passed"]


def test_the_gates_and_causes_are_the_runs_own(runs):
    runs.both("close", HIDDEN, noisy(HIDDEN, 1e-3))
    runs.both("scaled", HIDDEN, 1.5 * HIDDEN)
    runs.both("head", LOGITS, LOGITS.roll(1, 0), "t v")
    result = runs.compare(filter="close|scaled", diff_threshold=1e-3)
    [gate] = [gate for gate in result.gates if gate.name == "rel_diff"]
    assert (gate.where, gate.value, gate.limit) == ("scaled", pytest.approx(0.25 / 3.25), 1e-3)
    assert result.limits == {"rel_diff": 1e-3}
    assert kinds(runs.compare(precision="bfloat16")) == ["scale"]
    assert result.causes[0].evidence["scale"] == pytest.approx(1.5)


@pytest.fixture
def floor(tmp_path):
    return Run(tmp_path / "noise")


@pytest.mark.parametrize(("size", "times", "passed"), [(0.06, 1, True), (1e-4, 1, True), (1e-4, 10, False)])
def test_a_noise_run_takes_the_place_of_the_fixed_limit(runs, floor, size, times, passed):
    runs.both("h", HIDDEN, noisy(HIDDEN, times * size), "t h")
    floor.spread("h", noisy(HIDDEN, size, seed=2).chunk(2, 1), "t h[tp]")
    assert runs.compare(precision="bfloat16").passed == (size < 0.01)
    assert runs.compare(noise_path=floor.path, strict=True).passed == passed
    assert runs.command("--noise-path", floor.path, "--noise-factor", "20").status == 0


def test_the_noise_run_is_the_baseline_of_the_logits(runs, floor):
    runs.both("head", LOGITS, noisy(LOGITS, 0.025), "t v")
    floor.dump("head", noisy(LOGITS, 0.01, seed=2), "t v")
    result = runs.compare(noise_path=floor.path)
    alone = lc.compare(noisy(LOGITS, 0.025), LOGITS, baseline=noisy(LOGITS, 0.01, seed=2))
    assert (result.passed, result.bundles[0].logits.gates) == (False, alone.gates)


def test_the_target_cannot_be_its_own_noise_run(runs, tmp_path):
    runs.both("h", HIDDEN, noisy(HIDDEN, 0.05))
    assert "is the target itself" in runs.command("--noise-path", runs.target.path).refusal
    assert "is the baseline itself" in runs.command("--noise-path", runs.baseline.path).refusal
    copy = shutil.copytree(runs.target.path, tmp_path / "copy")
    assert "the target's own values" in runs.compare(noise_path=copy).unseen[0]
    assert runs.compare(noise_path=copy, strict=True).status == "failed"


def test_a_target_that_needs_no_floor_may_equal_the_noise_run(runs, floor):
    runs.both("head", LOGITS, LOGITS.bfloat16(), "t v")
    floor.dump("head", LOGITS.bfloat16(), "t v")
    assert runs.compare(noise_path=floor.path, strict=True)


@pytest.mark.parametrize(
    ("trusted", "words", "closing"),
    [
        (HIDDEN.bfloat16(), "the noise run is bfloat16 and the target float32", {"precision": "bfloat16"}),
        (
            noisy(HIDDEN, 0.2, seed=2),
            "a large fault would pass; give --diff-threshold",
            {"diff_threshold": 1e-5},
        ),
        (noise(32, 64, seed=2), "the same model on the same input", {"allow_skipped_pattern": "h"}),
        (HIDDEN / 0, "by NaN or infinity", {"allow_skipped_pattern": "h"}),
    ],
)
def test_a_floor_that_is_too_coarse_gives_no_pass(runs, floor, trusted, words, closing):
    runs.both("h", HIDDEN, noisy(HIDDEN, 1e-3))
    floor.dump("h", trusted)
    result = runs.compare(noise_path=floor.path)
    assert (result.status, words in result.unseen[0]) == ("incomplete", True)
    assert runs.compare(noise_path=floor.path, **closing)


@pytest.mark.parametrize(("lacking", "status"), [("early", "passed"), ("late", "incomplete")])
def test_a_missing_floor_is_a_gap_unless_what_follows_has_one(runs, floor, lacking, status):
    for name in "early", "late":
        runs.both(name, HIDDEN, noisy(HIDDEN, 1e-3).bfloat16())
        if name != lacking:
            floor.dump(name, noisy(HIDDEN, 1e-3, seed=2).bfloat16())
    assert runs.compare(noise_path=floor.path).status == status


@pytest.mark.parametrize(("loss", "passed"), [(2.002, True), (2.04, False)])
def test_a_loss_that_the_noise_run_hits_by_luck_may_still_round(runs, floor, loss, passed):
    runs.both("h", HIDDEN, HIDDEN.bfloat16())
    runs.both("loss", torch.tensor(2.0), torch.tensor(loss))
    floor.dump("h", noisy(HIDDEN, 1e-3).bfloat16())
    floor.dump("loss", torch.tensor(2.000001))
    assert runs.compare(noise_path=floor.path).passed == passed


def test_a_value_without_a_floor_gets_the_fixed_limit(runs, floor):
    floor.dump("other", HIDDEN)
    for name in "absent", "short":
        runs.both(name, HIDDEN, noisy(HIDDEN, 0.06))
    assert "none of the values" in runs.command("--noise-path", floor.path).refusal
    floor.dump("short", noisy(HIDDEN, 0.06, seed=2)[:5])
    for bundle in runs.compare(noise_path=floor.path).bundles:
        assert bundle.verdict == "failed"
        assert "no noise floor" in said(bundle)


def test_the_smart_aligner_lines_up_the_noise_run_too(runs, floor):
    ids, table = torch.arange(32).view(2, 16), noise(32, 64)
    for seed, (run, own) in enumerate([(runs.baseline, ids), (runs.target, ids), (floor, ids.flip(0))]):
        run.dump("input_ids", own)
        run.dump("h", noisy(table, 0.06 * bool(seed), seed=seed)[own], "b s h")
    assert runs.compare(token_aligner="smart", noise_path=floor.path, strict=True)
