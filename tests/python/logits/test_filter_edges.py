"""Both sides went through a sampler's filter, whose edge rounding moves."""

import math

import pytest
import torch

import logitcheck as lc
from support.model_like import failed_gates, kinds, model_like, noisy, top_k, top_p, true_kl

EXPECTED = model_like(256, 400)
ACTUAL = noisy(EXPECTED, 0.02).bfloat16()


@pytest.mark.parametrize("mask", [-math.inf, -1e4, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize(("keep", "setting"), [(top_p, 0.9), (top_p, 0.5), (top_k, 30)])
def test_one_filter_on_both_sides_passes_and_the_rows_are_counted(keep, setting, mask):
    actual, expected = keep(ACTUAL, setting), keep(EXPECTED, setting)
    shared = actual.isfinite() & expected.isfinite()
    moved = (actual.isfinite() != expected.isfinite()).any(-1).nonzero()[:, 0].tolist()
    result = lc.compare(actual.clamp(min=mask), expected.clamp(min=mask))
    assert result.passed, result
    assert result.edge_rows == moved != []
    truth = true_kl(*(side.where(shared, -math.inf) for side in (expected, actual)))
    torch.testing.assert_close(result.kl.double(), truth, rtol=1e-3, atol=1e-9)


def test_it_passes_with_a_baseline_with_targets_in_chunks_and_as_an_option_of_logits():
    actual, expected, baseline = (
        top_p(x, 0.9) for x in (ACTUAL, EXPECTED, noisy(EXPECTED, 0.02, 2).bfloat16())
    )
    targets = EXPECTED.argmax(-1)
    result = lc.compare(actual, expected, baseline=baseline, targets=targets)
    assert result.passed
    perplexity = torch.nn.functional.cross_entropy(expected.double(), targets).exp().item()
    assert result.targets.expected_perplexity == pytest.approx(perplexity, rel=1e-5)
    assert lc.compare(lc.Logits(ACTUAL, top_p=0.9), lc.Logits(EXPECTED, top_p=0.9))
    stream = lc.ComparisonStream()
    for chunks in zip(actual.split(3), expected.split(3), strict=True):
        stream.add(*chunks)
    assert stream.finish()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (top_p(ACTUAL, 0.9), EXPECTED),
        (ACTUAL, top_p(EXPECTED, 0.9)),
        (top_p(ACTUAL, 0.91), top_p(EXPECTED, 0.9)),
        (top_p(ACTUAL, 0.89), top_p(EXPECTED, 0.9)),
        (top_k(ACTUAL, 29), top_k(EXPECTED, 30)),
        (top_k(ACTUAL, 31), top_k(EXPECTED, 30)),
        (top_k(ACTUAL, 399), EXPECTED),
        (top_p(ACTUAL / 0.9, 0.9), top_p(EXPECTED, 0.9)),
    ],
    ids=["actual's", "expected's", "wider p", "narrower p", "k - 1", "k + 1", "the least", "temperature"],
)
def test_another_filter_fails(actual, expected):
    assert lc.compare(actual, expected).status == "failed"
    assert not lc.compare(actual[:4], expected[:4])
    assert not lc.compare(actual, lc.fingerprint(expected, top_k=400))


def test_a_one_sided_filter_keeps_its_cause():
    assert kinds(lc.compare(top_p(ACTUAL, 0.9), EXPECTED))[0] == "filter"


def test_a_lost_token_that_is_not_at_the_edge_fails():
    actual = top_k(ACTUAL, 30)
    actual[7, EXPECTED[7].topk(10).indices[-1]] = -math.inf
    result = lc.compare(actual, top_k(EXPECTED, 30))
    assert "infinite_kl_rows" in failed_gates(result)
    assert result.worst[0].row == 7


def test_float32_cannot_move_an_edge_past_a_likely_token():
    actual = top_k(EXPECTED, 3)
    actual[7] = top_k(EXPECTED[7], 2)
    assert not lc.compare(actual, top_k(EXPECTED, 3))


def test_a_fingerprint_judges_an_edge_only_among_the_tokens_that_it_lists():
    actual, expected = top_k(ACTUAL, 30), top_k(EXPECTED, 30)
    assert lc.compare(actual, lc.fingerprint(expected, top_k=48))
    result = lc.compare(actual, lc.fingerprint(expected))
    assert result.status == "incomplete"
    assert "raise top_k" in result.unseen[0]
    assert lc.compare(actual, lc.fingerprint(expected), skip="filters")
