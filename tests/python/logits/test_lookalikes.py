"""Faults that resemble another one, which must not be named."""

import pytest
import torch

import logitcheck as lc
from logitcheck.logits.lists import as_list
from support import truth

EXPECTED = truth.model_like(32, 64, 300)


def noisy(size, seed, flips=0, within=slice(None)):
    """Noise everywhere, and twenty times as much in so many scattered rows of these positions."""
    generator = torch.Generator().manual_seed(seed)
    gains = torch.ones(32, 64)
    part = gains[:, within]
    chosen = torch.randperm(part.numel(), generator=generator)[:flips]
    part[torch.unravel_index(chosen, part.shape)] = 20
    return EXPECTED + size * gains[..., None] * torch.randn(EXPECTED.shape, generator=generator)


def kinds(actual, baseline):
    result = lc.compare(actual, EXPECTED, baseline=baseline)
    assert not result
    return [cause.kind for cause in result.causes]


@pytest.mark.parametrize(("within", "is_routing"), [(slice(None), True), (slice(56, None), False)])
def test_outliers_behind_a_window_are_not_routing(within, is_routing):
    assert ("routing" in kinds(noisy(0.01, 1, 30, within), noisy(0.01, 2, 3))) == is_routing


def test_a_stale_row_beside_an_outlier_is_not_routing():
    actual = noisy(0.01, 1, 1)
    actual[1, 40] = actual[1, 39]
    assert kinds(actual, noisy(0.01, 2, 1)) == ["localized"]


def test_a_fault_in_all_rows_is_not_blamed_on_the_row_that_it_reroutes():
    actual = noisy(3e-4, 1)
    actual[3, 16] = noisy(0.3, 3)[3, 16]
    assert kinds(actual, noisy(1e-6, 2)) == []


@pytest.mark.parametrize(("early_error", "causes"), [(1e-3, ["position", "localized"]), (0.05, [])])
def test_an_onset_among_the_first_positions_needs_those_before_it_to_pass(early_error, causes):
    actual = noisy(0.5, 1)
    actual[:, :5] = noisy(early_error, 3)[:, :5]
    assert kinds(actual, noisy(1e-3, 2)) == causes


def test_a_list_of_tied_padding_columns_is_not_a_fill():
    actual = EXPECTED.clone()
    actual[..., -30:] = 100
    result = lc.compare(as_list(actual, 20, None), EXPECTED)
    assert not result
    assert "fill" not in [cause.kind for cause in result.causes]


@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize("reduced", [lambda logits: logits, lc.fingerprint], ids=["whole", "fingerprint"])
def test_flattening_both_sides_proves_no_softcap_or_temperature(offset, reduced):
    torch.manual_seed(0)
    logits, untrained = 3 * torch.randn(32, 1000) + offset, 0.1 * torch.randn(32, 1000)

    def causes(actual, expected):
        return [(one.kind, one.evidence.get("side")) for one in lc.compare(actual, reduced(expected)).causes]

    assert causes(logits.softmax(-1), logits) == [("probabilities", "actual")]
    assert causes(logits, logits.softmax(-1)) == [("probabilities", "expected")]
    assert causes(untrained, logits) == causes(logits, untrained) == []


@pytest.mark.parametrize("vocab_size", [1000, 151936])
def test_probabilities_on_both_sides_do_not_pass(vocab_size):
    torch.manual_seed(0)
    logits = (3 * torch.randn(4, vocab_size)).bfloat16()
    actual, expected = (logits + 0.3 * torch.randn_like(logits)).softmax(-1), logits.softmax(-1)
    running = lc.RunningComparison()
    running.add(actual, expected)
    for result in (
        lc.compare(actual, expected),
        lc.compare(actual, lc.fingerprint(expected)),
        running.result(),
    ):
        assert not result.passed
        assert "holds probabilities" in result.unseen[0]
    assert lc.compare(logits / 1000, logits / 1000).passed
