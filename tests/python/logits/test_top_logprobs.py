"""Lists of logprobs as a side of a comparison."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import logitcheck as lc
from support.model_like import failed_gates, kinds, model_like, noisy, top_k, true_kl

EXPECTED = model_like(4, 40, 500)
TARGETS = torch.multinomial(EXPECTED.softmax(-1).flatten(0, 1), 1, generator=torch.Generator().manual_seed(0))
TARGETS = TARGETS.reshape(4, 40)


def listed(logits, count, targets=None, **options):
    logprobs = logits.double().log_softmax(-1).float()
    values, ids = logprobs.topk(count)
    chosen = None if targets is None else logprobs.gather(-1, targets[..., None])[..., 0]
    return lc.TopLogprobs(ids, values, targets=targets, target_logprobs=chosen, **options)


FORMS = {
    "logits": lambda logits: logits,
    "fingerprint": lambda logits: lc.fingerprint(logits, targets=TARGETS),
    "top-20": lambda logits: listed(logits, 20, TARGETS),
    "top-5": lambda logits: listed(logits, 5, TARGETS),
    "chosen": lambda logits: listed(logits, 0, TARGETS),
}
LISTS = list(FORMS)[2:]
PAIRS = [pair for pair in itertools.product(FORMS, FORMS) if set(pair) & set(LISTS)]


@settings(max_examples=400)
@given(
    seed=st.integers(0, 2**31),
    vocabulary=st.sampled_from([2, 3, 7, 30, 400]),
    sharpness=st.sampled_from([0.1, 1, 3, 12]),
    damage=st.sampled_from([0, 1e-3, 0.05, 0.5, 3, 20]),
    forms=st.tuples(*[st.sampled_from(["logits", "fingerprint", "list", "holes", "added", "masked"])] * 2),
    sizes=st.tuples(*[st.sampled_from([0, 1, 2, 5, 20, 400])] * 2),
)
def test_the_bound_never_exceeds_the_true_kl(seed, vocabulary, sharpness, damage, forms, sizes):
    generator = torch.Generator().manual_seed(seed)
    expected = sharpness * torch.randn(24, vocabulary, generator=generator)
    both = [noisy(expected, damage, seed + 1), expected]
    targets = torch.randint(vocabulary, (24,), generator=generator)

    def side(index, form, top_k):
        if form == "masked":
            both[index] = both[index].masked_fill(
                both[index] < both[index].median(-1, True).values, -math.inf
            )
        if form in ("logits", "fingerprint"):
            return (
                both[index]
                if form == "logits"
                else lc.fingerprint(both[index], top_k=top_k or 1, targets=targets)
            )
        top = listed(both[index], min(top_k, vocabulary), targets)
        ids, logprobs = top.ids, top.logprobs
        if form == "holes":
            ids = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.3, -1)
        if form == "added" and top_k:  # as vLLM's chat does: the chosen token displaces the last
            is_outsider = (ids != targets[:, None]).all(-1)
            ids[is_outsider, -1], logprobs[is_outsider, -1] = (
                targets[is_outsider],
                top.target_logprobs[is_outsider],
            )
        order = torch.randperm(ids.shape[-1], generator=generator)
        return lc.TopLogprobs(
            ids[:, order], logprobs[:, order], targets=targets, target_logprobs=top.target_logprobs
        )

    sides = [side(index, *choice) for index, choice in enumerate(zip(forms, sizes, strict=True))]
    result, truth = lc.compare(*sides, mean_kl=1e30), true_kl(both[1], both[0])
    assert (result.kl <= truth * (1 + 1e-4) + 1e-9).all()
    assert result.is_lower_bound == (forms != ("logits", "logits"))


def test_an_id_that_one_list_lacks_tightens_the_bound():
    p = lc.TopLogprobs([[1, 2]], torch.tensor([[0.5, 0.3]]).log())
    q = lc.TopLogprobs([[1, 3]], torch.tensor([[0.6, 0.15]]).log())
    result = lc.compare(q, p)
    # The least KL of any two distributions with these lists. The shared id and the rest give only 0.0204.
    assert result.mean_kl == pytest.approx(0.072155, abs=2e-5)
    assert float(result.logprob_gap) == pytest.approx(math.log(2))
    assert (result.covered_mass, result.vocab_size) == (pytest.approx(0.5), None)
    assert "a lower bound; the ids both sides know hold 50.0% of the mass" in str(result)


def test_a_list_of_every_token_gives_the_kl():
    actual = noisy(EXPECTED, 0.3)
    result = lc.compare(listed(actual, 500), EXPECTED)
    torch.testing.assert_close(result.kl.double(), true_kl(EXPECTED, actual), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("actual", "expected"), PAIRS)
def test_any_pair_passes_rounding_and_fails_damage(actual, expected):
    result = lc.compare(FORMS[actual](EXPECTED + 100), FORMS[expected](EXPECTED))
    assert (result.passed, result.is_lower_bound, result.tokens, result.targets.count) == (
        True,
        True,
        160,
        160,
    )
    assert math.isnan(result.top1_agreement) if "chosen" in (actual, expected) else result.top1_agreement == 1
    result = lc.compare(FORMS[actual](noisy(EXPECTED, 0.01)), FORMS[expected](EXPECTED))
    assert (result.passed, result.causes) == (False, [])
    assert "nan" not in str(result)


@pytest.mark.parametrize(("actual", "baseline"), PAIRS)
@pytest.mark.parametrize("expected", ["logits", "top-20"])
def test_a_baseline_of_any_form_sets_a_fair_floor(actual, baseline, expected):
    def check(size):
        floor = FORMS[baseline](noisy(EXPECTED, 0.02, seed=2))
        return lc.compare(FORMS[actual](noisy(EXPECTED, size)), FORMS[expected](EXPECTED), baseline=floor)

    assert check(0.02)
    assert not check(0.06)


@pytest.mark.parametrize("forms", [("top-20", "logits"), ("logits", "top-5"), ("top-5", "top-20")])
def test_causes_are_found_from_lists(forms):
    def check(actual):
        sides = [
            x if form == "logits" else listed(x, int(form[4:]))
            for x, form in zip((actual, EXPECTED), forms, strict=True)
        ]
        return lc.compare(*sides)

    scaled = check(EXPECTED / 0.8)
    assert (kinds(scaled), scaled.causes[0].evidence["temperature"]) == (
        ["scale"],
        pytest.approx(0.8, rel=1e-3),
    )
    assert kinds(check(EXPECTED.roll(1, 1))) == ["shift"]
    late = torch.cat([EXPECTED[:, :25], noisy(EXPECTED, 0.5)[:, 25:]], 1)
    assert "position 25" in check(late).causes[0].message


def test_wrong_values_for_unlikely_targets_fail_under_the_widest_default():
    unlikely = EXPECTED.argmin(-1)
    result = lc.compare(listed(noisy(EXPECTED, 0.5), 0, unlikely, dtype=torch.bfloat16), EXPECTED)
    assert failed_gates(result) == {"mean_target_gap"}
    assert lc.compare(listed(EXPECTED.bfloat16(), 0, unlikely, dtype=torch.bfloat16), EXPECTED)


def test_right_lists_do_not_excuse_wrong_targets():
    top = listed(EXPECTED, 20, EXPECTED.argmax(-1))
    wrong = lc.TopLogprobs(
        top.ids, top.logprobs, targets=top.targets, target_logprobs=top.target_logprobs - 0.1
    )
    assert not lc.compare(wrong, EXPECTED)


def test_a_sum_that_is_a_little_off_is_not_taken_for_missing_mass():
    """llama.cpp's probabilities add up to 1.0002, which leaves a peaked list no room for the rest."""
    peaked = 4 * EXPECTED
    top = listed(peaked, 3)
    assert (
        lc.compare(lc.TopLogprobs(top.ids, top.logprobs + 2.5e-4, dtype=torch.float16), peaked).mean_kl < 1e-7
    )


def test_rows_without_entries_are_not_counted_as_agreeing():
    top = listed(EXPECTED, 5)

    def with_only(rows):
        return lc.TopLogprobs(top.ids.masked_fill(torch.arange(40)[:, None] >= rows, -1), top.logprobs)

    result = lc.compare(with_only(30), EXPECTED)
    assert (result.status, result.tokens) == ("incomplete", 120)
    assert "40 of 160 rows" in result.unseen[0]
    assert result.unseen[0].endswith("compared_values=0.75.")
    assert lc.compare(with_only(30), EXPECTED, compared_values=0.75)
    assert lc.compare(with_only(10), EXPECTED, compared_values=0.75).status == "incomplete"
    assert lc.compare(with_only(10), EXPECTED, mask=with_only(10).known)
    with pytest.raises(ValueError, match="no logprob for any row"):
        lc.compare(with_only(0), EXPECTED)


@pytest.mark.parametrize("form", LISTS)
@pytest.mark.parametrize("role", ["actual", "expected", "baseline"])
def test_nan_fails(form, role):
    sides = dict.fromkeys(("actual", "expected", "baseline"), EXPECTED)
    sides[role] = FORMS[form](EXPECTED.index_fill(1, torch.tensor(3), math.nan))
    assert lc.compare(**sides).tightest.name == "non_finite_rows"


def test_a_stream_takes_lists_of_unequal_lengths():
    stream, actual = lc.ComparisonStream(), noisy(EXPECTED, 0.1)
    parts = [listed(actual[index], top_k, TARGETS[index]) for index, top_k in enumerate([5, 0, 30, 5])]
    for part, expected in zip(parts, EXPECTED, strict=True):
        stream.add(part, expected)
    one_by_one = [lc.compare(part, expected).kl for part, expected in zip(parts, EXPECTED, strict=True)]
    assert stream.finish().kl.equal(torch.cat(one_by_one))
    assert lc.TopLogprobs.concat(parts)[80:120].ids.equal(parts[2].ids)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lc.TopLogprobs(None, None), "give ids and logprobs"),
        (lambda: lc.TopLogprobs([[1]], [[-1.0]], targets=[1]), "targets with target_logprobs"),
        (lambda: lc.TopLogprobs([[-1.0]], [[1]]), "must be integer token ids"),
        (lambda: lc.TopLogprobs([[1, 2]], [[-1.0]]), r"shape \[1, 2\], but their logprobs \[1, 1\]"),
        (lambda: lc.TopLogprobs([[1, 1]], [[-1.0, -2.0]]), "lists the id 1 twice"),
        (lambda: lc.TopLogprobs([[1, 2]], [[0.6, 0.3]]), "logits, not logprobs"),
        (lambda: lc.TopLogprobs(None, None, targets=[1], target_logprobs=[9.0]), "logits, not logprobs"),
        (lambda: lc.compare(listed(EXPECTED, 5), EXPECTED[..., :100]), "outside the other side's vocabulary"),
        (lambda: lc.compare(listed(EXPECTED[:, :-1], 5), EXPECTED), "has shape"),
        (lambda: lc.compare(listed(EXPECTED, 0, TARGETS), listed(EXPECTED, 0, TARGETS.flip(0))), "same data"),
    ],
)
def test_bad_lists_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("is_listed_capped", [True, False])
def test_a_softcap_is_not_taken_for_a_temperature_from_a_list(is_listed_capped):
    sides = [10 * torch.tanh(EXPECTED / 10), EXPECTED][:: 1 if is_listed_capped else -1]
    result = lc.compare(listed(sides[0], 20), sides[1])
    assert kinds(result) == ["softcap"]
    assert result.causes[0].evidence["softcap"] == pytest.approx(10, rel=1e-2)


def test_a_filter_shows_in_a_list_that_is_shorter_than_it():
    targets = EXPECTED.topk(60).indices.gather(-1, TARGETS[..., None] % 60)[..., 0]
    assert kinds(lc.compare(listed(top_k(EXPECTED, 30), 5, targets), EXPECTED))[0] == "filter"


def test_chosen_tokens_alone_say_where_and_do_not_guess_why():
    is_padding = torch.arange(40) >= torch.tensor([[30], [18], [23], [20]])
    result = lc.compare(FORMS["chosen"](noisy(EXPECTED, 2).where(is_padding[..., None], EXPECTED)), EXPECTED)
    assert not result.passed
    assert set(kinds(result)) <= {"localized"}


def test_a_list_rules_no_cause_out():
    result = lc.compare(FORMS["chosen"](EXPECTED.roll(1, 0)), EXPECTED)
    assert result.causes == []
    assert "cannot rule one out" in result.hints[0]


@pytest.mark.parametrize(("dtype", "is_guessed"), [(torch.bfloat16, True), (torch.float16, False)])
def test_a_pass_that_rests_on_a_guessed_precision_says_so(dtype, is_guessed):
    result = lc.compare(listed(noisy(EXPECTED, 0.002), 20, dtype=dtype), EXPECTED)
    assert result.passed
    assert any("taken to come from bfloat16" in line for line in result.resolution) == is_guessed
