import math

import pytest
import torch

import logitcheck as lc
from support.model_like import kinds, model_like, noisy

V = 1024
EXPECTED = model_like(4, 32, V)
GARBLED = noisy(EXPECTED, 1.0)
PADDED = EXPECTED.index_fill(-1, torch.arange(1000, V), -math.inf)
ALL = slice(None)

both_forms = pytest.mark.parametrize("form", [lambda x: x, lc.fingerprint], ids=["logits", "fingerprints"])


def garbled_at(*index):
    actual = EXPECTED.clone()
    actual[index] = GARBLED[index]
    return actual


def capped(logits, cap):
    return cap * torch.tanh(logits / cap)


def reordered(logits, order):
    shards = logits.chunk(len(order), -1)
    return torch.cat([shards[index] for index in order], -1)


FAULTS = {
    "divided by 8": (EXPECTED / 8, EXPECTED, "scale", "temperature 8"),
    "sharper": (EXPECTED * 1.25, EXPECTED, "scale", "times 1.25"),
    "scaled with masks": (PADDED / 2, PADDED, "scale", "temperature 2"),
    "cap added": (capped(EXPECTED, 20), EXPECTED, "softcap", "has a softcap of 20"),
    "cap dropped": (EXPECTED, capped(EXPECTED, 20), "softcap", "lacks expected's softcap of 20"),
    "late": (EXPECTED.roll(1, 1), EXPECTED, "shift", "1 position late"),
    "early": (EXPECTED.roll(-3, 1), EXPECTED, "shift", "3 positions early"),
    "halves": (reordered(EXPECTED, [1, 0]), EXPECTED, "shard_order", "order [1, 0]"),
    "three of eight": (
        reordered(EXPECTED, [0, 3, 1, 2, 4, 5, 6, 7]),
        EXPECTED,
        "shard_order",
        "8 shards of 128 columns in the order [0, 3, 1, 2, 4, 5, 6, 7]",
    ),
    "uneven halves": (EXPECTED[..., 1:].roll(511, -1), EXPECTED[..., 1:], "shard_order", "rotated by 511"),
    "interleaved": (
        torch.stack(EXPECTED.chunk(4, -1), -1).flatten(-2),
        EXPECTED,
        "shard_order",
        "4 shards inter",
    ),
    "live padding": (PADDED.nan_to_num(neginf=6), PADDED, "padding", "1000"),
    "padding in expected": (PADDED, PADDED.nan_to_num(neginf=6), "padding", "1000"),
    "one row": (garbled_at(2, 7), EXPECTED, "localized", "to sequence 2, position 7:"),
    "three rows": (
        garbled_at([0, 1, 3], [4, 9, 30]),
        EXPECTED,
        "localized",
        "3 rows (sequence 0, position 4;",
    ),
    "one sequence": (garbled_at(1), EXPECTED, "localized", "to sequence 1:"),
    "a suffix": (garbled_at(ALL, slice(20, None)), EXPECTED, "localized", "position 20 and all after"),
    "a prefix": (garbled_at(ALL, slice(6)), EXPECTED, "localized", "positions before 6"),
    "one sequence's end": (garbled_at(1, slice(20, None)), EXPECTED, "localized", "20 to 31 of sequence 1:"),
    "two stretches": (
        garbled_at([[0], [2]], [range(3, 9), range(20, 26)]),
        EXPECTED,
        "localized",
        "2 stretches (positions 3 to 8 of sequence 0; positions 20 to 25 of sequence 2)",
    ),
    "one position": (garbled_at(ALL, 11), EXPECTED, "localized", "position 11 of 4 sequences"),
    "top-k filter": (EXPECTED.where(EXPECTED > 7, -math.inf), EXPECTED, "non_finite", "filter"),
}


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["exact", "under noise"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault, dtype, form, device):
    actual, expected, kind, words = FAULTS[fault]
    result = lc.compare(form(actual.to(device, dtype)), form(expected.to(device)))
    assert not result.passed
    assert kinds(result) == [kind]
    if dtype == torch.float32 or kind not in ("scale", "softcap"):  # noise blurs a fit's last digit
        assert words in result.causes[0].message


@both_forms
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 5), (4, 32)], ids=str)
@pytest.mark.parametrize("noise", [1e-3, 2e-2, 0.3, 3, None], ids=str)
def test_no_cause_is_invented(shape, noise, form):
    for seed in range(0, 6, 2):
        expected = model_like(*shape, 256, seed=seed)
        actual = model_like(*shape, 256, seed=seed + 1) if noise is None else noisy(expected, noise, seed + 1)
        result = lc.compare(form(actual), form(expected))
        assert not result.passed
        assert result.causes == []
        assert "No known cause" in str(result)


@both_forms
def test_a_scale_that_leaves_most_of_the_error_is_not_named(form):
    assert kinds(lc.compare(form(noisy(EXPECTED / 1.1, 0.3)), form(EXPECTED))) == []


def test_a_broken_last_shard_is_not_padding():
    actual = EXPECTED.clone()
    actual[..., 768:] = 4
    assert kinds(lc.compare(actual, EXPECTED)) == []


def test_logits_divided_by_eight_fail_though_top_1_agrees():
    result = lc.compare(EXPECTED / 8, EXPECTED)
    assert result.top1_agreement == 1
    assert kinds(result) == ["scale"]


@both_forms
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_upcast_logits_are_recognised_and_the_profile_named_fits(dtype, form):
    actual = form(EXPECTED.to(getattr(torch, dtype)).float())
    result = lc.compare(actual, EXPECTED)
    assert kinds(result) == ["precision"]
    assert f'profile="{dtype}"' in result.causes[0].message
    assert lc.compare(actual, EXPECTED, profile=dtype).passed


def test_large_logits_round_coarsely():
    result = lc.compare((EXPECTED - 100).bfloat16(), EXPECTED - 100)
    assert kinds(result) == ["precision"]
    assert 'profile="relaxed"' in result.causes[0].message


def test_a_bug_under_bfloat16_is_not_called_rounding():
    assert kinds(lc.compare(noisy(EXPECTED, 0.15).bfloat16(), EXPECTED)) == []
    faint = noisy(EXPECTED, 0.03).bfloat16()
    result = lc.compare(faint, EXPECTED, baseline=EXPECTED.bfloat16())
    assert not result.passed
    assert kinds(result) == []


def test_nan_does_not_hide_a_second_fault():
    actual = EXPECTED / 2
    actual[0, 0, 0] = math.nan
    assert kinds(lc.compare(actual, EXPECTED)) == ["non_finite", "scale"]


def test_masked_rows_play_no_part():
    actual, mask = EXPECTED.roll(1, 1), (torch.arange(32) < 20).expand(4, 32)
    actual[~mask] = math.nan
    assert kinds(lc.compare(actual, EXPECTED, mask=mask)) == ["shift"]


def test_only_a_bounded_sample_of_rows_is_read(monkeypatch):
    read, read_rows = [], lc.Logits.read_rows
    monkeypatch.setattr(
        lc.Logits, "read_rows", lambda self, rows: read.append(len(rows)) or read_rows(self, rows)
    )
    expected = model_like(5000, 64)
    assert kinds(lc.compare(expected * 2, expected)) == ["scale"]
    assert len(read) == 2
    assert max(read) <= 32


@both_forms
@pytest.mark.parametrize("vocab_size", [2, 3, 5, 17])
def test_tiny_vocabularies_are_diagnosed_without_error(vocab_size, form):
    expected = model_like(2, 9, vocab_size)
    assert not lc.compare(form(expected.flip(-1)), form(expected)).passed
