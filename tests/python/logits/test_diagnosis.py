import math
import re

import pytest
import torch
import transformers

import logitcheck as lc
from logitcheck.runners.models.prompts import LONG_PROMPT
from support.model_like import kinds, model_like, noisy, top_k, top_p, true_kl
from support.slow import mostly_slow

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


def penalised(change):
    """As if each sequence were sampled greedily."""
    counts = torch.nn.functional.one_hot(EXPECTED.argmax(-1), V).cumsum(1).roll(1, 1) * (
        POSITIONS[:, None] > 0
    )
    return change(EXPECTED, counts).where(counts > 0, EXPECTED)


POSITIONS, LENGTHS = torch.arange(32), torch.tensor([[32], [18], [23], [20]])
CODEBOOKS = EXPECTED.view(8, 4, 4, V)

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
    "a suffix": (garbled_at(ALL, slice(20, None)), EXPECTED, "position localized", "starts at position 20"),
    "a prefix": (garbled_at(ALL, slice(6)), EXPECTED, "localized", "positions before 6"),
    "one sequence's end": (garbled_at(1, slice(20, None)), EXPECTED, "localized", "20 to 31 of sequence 1:"),
    "two stretches": (
        garbled_at([[0], [2]], [range(3, 9), range(20, 26)]),
        EXPECTED,
        "localized",
        "2 stretches (positions 3 to 8 of sequence 0; positions 20 to 25 of sequence 2)",
    ),
    "one position": (garbled_at(ALL, 11), EXPECTED, "localized", "position 11 of 4 sequences"),
    "a threshold": (EXPECTED.where(EXPECTED > 7, -math.inf), EXPECTED, "filter non_finite", "likeliest"),
    "top-k": (top_k(EXPECTED, 10), EXPECTED, "filter non_finite", "k = 10"),
    "top-k in expected": (EXPECTED, top_k(EXPECTED, 10), "filter", "expected keeps only"),
    "wide top-k": (top_k(EXPECTED, 50), EXPECTED, "filter non_finite", "top-k with"),
    "top-k by finfo.min": (top_k(EXPECTED, 10).clamp(min=-1e30), EXPECTED, "filter", "k = 10"),
    "top-k and a temperature": (top_k(EXPECTED / 0.7, 10), EXPECTED, "filter scale non_finite", "k = 10"),
    "top-p": (top_p(EXPECTED, 0.9), EXPECTED, "filter non_finite", "p = 0.9"),
    "top-p in expected": (EXPECTED, top_p(EXPECTED, 0.8), "filter", "p = 0.8"),
    "repetition": (
        penalised(lambda x, _: x.where(x < 0, x / 1.44) * 1.2),
        EXPECTED,
        "penalty",
        "penalty of 1.2",
    ),
    "presence": (EXPECTED, penalised(lambda x, _: x - 1), "penalty", "expected lowers"),
    "frequency": (penalised(lambda x, count: x - 0.8 * count), EXPECTED, "penalty", "actual lowers"),
    "sequences": (EXPECTED[[2, 0, 1, 3]], EXPECTED, "sequence_order", "[2, 0, 1, 3]"),
    "last tokens": (EXPECTED[[1, 0, 3, 2], -1], EXPECTED[:, -1], "sequence_order", "[1, 0, 3, 2]"),
    "codebooks": (CODEBOOKS.transpose(1, 2), CODEBOOKS, "axis", "axes 1 and 2"),
    "batch and position": (EXPECTED.transpose(0, 1).reshape(4, 32, V), EXPECTED, "axis", "axes 0 and 1"),
    "zeros": (
        EXPECTED.index_fill(0, torch.tensor([1, 2]), 0),
        EXPECTED,
        "fill localized",
        "sequence 1, sequence 2",
    ),
    "zeros in expected": (
        EXPECTED,
        EXPECTED.index_fill(0, torch.tensor(3), 0),
        "fill localized",
        "expected has",
    ),
    "right padding": (
        garbled_at(POSITIONS >= LENGTHS),
        EXPECTED,
        "input_padding",
        "last ones (0, 14, 9, 12)",
    ),
    "left padding": (
        garbled_at(POSITIONS < 32 - LENGTHS),
        EXPECTED,
        "input_padding",
        "first ones (0, 14, 9, 12)",
    ),
    "a rotary base": (EXPECTED.lerp(GARBLED, POSITIONS[:, None] / 32), EXPECTED, "position", "grows"),
}


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["exact", "under noise"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault, dtype, form, device):
    actual, expected, kind, words = FAULTS[fault]
    result = lc.compare(form(actual.to(device, dtype)), form(expected.to(device)))
    assert not result.passed
    if kind == "input_padding":  # the places may be listed as well
        assert set(kinds(result)[1:]) <= {"localized"}
    assert kinds(result)[: 1 if kind == "input_padding" else None] == kind.split()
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
    result = lc.compare((EXPECTED - 100).bfloat16().float(), EXPECTED - 100)
    assert kinds(result) == ["precision"]
    assert "profile=" not in str(result)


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


@both_forms
@pytest.mark.parametrize("fault", mostly_slow(FAULTS))
def test_the_report_does_not_depend_on_the_default_dtype_or_device(fault, form):
    actual, expected, *_ = FAULTS[fault]
    usual = str(lc.compare(form(actual), form(expected), baseline=form(expected.half())))
    baseline = expected.half()
    try:
        torch.set_default_dtype(torch.bfloat16)
        torch.set_default_device("meta")
        assert str(lc.compare(form(actual), form(expected), baseline=form(baseline))) == usual
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_wide_vocabulary_under_a_16_bit_default(dtype):
    expected = model_like(20, 32000)
    actual = reordered(expected, [1, 0])
    try:
        torch.set_default_dtype(dtype)
        assert kinds(lc.compare(actual, expected)) == ["shard_order"]
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_failing_report_shows_kl_by_position():
    lines = str(lc.compare(garbled_at(ALL, slice(20, None)), EXPECTED)).splitlines()
    table = [line.split() for line in lines[lines.index("Mean KL by position (log scale)") + 1 :][:8]]
    assert [row[:4] for row in table[3:5]] == [["12", "to", "15", "0"], ["16", "to", "19", "0"]]
    assert float(table[5][3]) == pytest.approx(true_kl(EXPECTED, GARBLED)[:, 20:24].mean().item(), rel=0.01)


def test_one_row_gives_a_hint_at_the_scale():
    result = lc.compare(torch.tensor([1.0, 0]), torch.tensor([2.0, 0]))
    assert result.causes == []
    assert "temperature of 2" in result.hints[-1]


@both_forms
def test_a_temperature_under_noise_is_not_called_rounding(form):
    expected = EXPECTED + 40
    result = lc.compare(form(noisy(expected / 0.97, 0.08).bfloat16()), form(expected), mean_kl=1e-3)
    assert "precision" not in kinds(result)
    assert re.search(r"temperature (of )?0\.9[67]", " ".join(str(result).split()))
    assert "profile=" not in str(result)


@both_forms
@pytest.mark.parametrize(
    "columns", [[3], [3, 5, 8, 13, 21], list(range(100))], ids=["one", "five", "a block"]
)
def test_a_bias_on_fixed_ids_is_no_penalty(columns, form):
    actual = EXPECTED.clone()
    actual[..., columns] -= 2
    assert kinds(lc.compare(form(actual), form(EXPECTED))) == []


def test_banned_tokens_are_no_filter():
    assert kinds(lc.compare(EXPECTED.index_fill(-1, torch.arange(0, 9, 2), -math.inf), EXPECTED)) == [
        "non_finite"
    ]


def test_padding_that_is_nan_is_named():
    actual = EXPECTED.masked_fill((POSITIONS < 32 - LENGTHS)[..., None], math.nan)
    assert kinds(lc.compare(actual, EXPECTED)) == ["non_finite", "input_padding"]


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_real_model_at_a_temperature_near_1():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(LONG_PROMPT, return_tensors="pt").input_ids[
        :, :128
    ]
    with torch.no_grad():
        expected, rounded = (
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)(ids).logits
            for dtype in (torch.float32, torch.bfloat16)
        )
    report = " ".join(str(lc.compare(rounded / 0.97, expected, mean_kl=2e-3)).split())
    assert re.search(r"temperature (of )?0\.9[67]", report)
    assert "(precision)" not in report


@both_forms
def test_a_window_that_spares_one_sequence_is_no_padding(form):
    is_late = torch.tensor([[32], [20], [21], [20]]) <= POSITIONS
    result = lc.compare(form(noisy(EXPECTED, 0.2).where(is_late[..., None], EXPECTED)), form(EXPECTED))
    assert not result.passed
    assert "input_padding" not in kinds(result)
