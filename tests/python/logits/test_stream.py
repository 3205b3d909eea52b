import gc
import weakref

import pytest
import torch

import logitcheck as lc
from logitcheck.verdict.gate import Gate
from support.model_like import kinds, model_like

EXPECTED = model_like(5, 40, 256)
ROWS = EXPECTED.flatten(0, 1)


@pytest.mark.parametrize("form", [lambda x: x, lc.fingerprint], ids=["logits", "fingerprints"])
@pytest.mark.parametrize("sizes", [[200], [1, 0, 9, 77, 113], [25] * 8], ids=str)
@pytest.mark.parametrize(
    "actual", [EXPECTED.bfloat16(), EXPECTED / 1.3, EXPECTED.roll(2, 1)], ids=["ok", "scale", "shift"]
)
def test_chunks_give_the_report_of_the_whole(actual, sizes, form):
    mask, baseline = torch.arange(200) >= 10, ROWS.bfloat16()
    stream = lc.ComparisonStream()
    for rows in torch.arange(200).split(sizes):
        stream.add(actual.flatten(0, 1)[rows], form(ROWS[rows]), baseline=baseline[rows], mask=mask[rows])
    whole = lc.compare(actual, form(EXPECTED), baseline=baseline.view(5, 40, -1), mask=mask.view(5, 40))
    joined = stream.finish((5, 40))
    assert str(joined) == str(whole)
    assert torch.equal(joined.kl, whole.kl)


def test_sequences_of_different_lengths_keep_their_names_and_positions():
    actual = ROWS.clone()
    actual[37] = 0
    stream = lc.ComparisonStream()
    stream.add(actual, ROWS)
    result = stream.finish(lengths=[30, 0, 170], sequence_names=["a", "b", "c"])
    assert result.worst[0].label == 'sequence 2 "c", position 7'
    assert kinds(result) == ["localized"]


def test_no_chunk_is_kept_alive():
    chunk, stream = ROWS.clone(), lc.ComparisonStream()
    alive = weakref.ref(chunk)
    stream.add(chunk, ROWS * 2)
    del chunk
    gc.collect()
    assert alive() is None
    assert kinds(stream.finish()) == ["scale"]


def test_the_callers_gates_replace_the_profile_and_trigger_diagnosis():
    stream = lc.ComparisonStream()
    stream.add(ROWS / 2, ROWS)
    assert stream.finish(extra_gates=[Gate("misses", 0, 0)]).passed
    assert kinds(stream.finish(extra_gates=[Gate("misses", 3, 0)])) == ["scale"]


def test_the_least_precise_chunk_picks_the_profile():
    stream = lc.ComparisonStream()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        stream.add(ROWS.to(dtype), ROWS)
    assert stream.finish().profile == "bfloat16"


def test_chunks_that_do_not_fit_together_are_refused():
    stream = lc.ComparisonStream()
    with pytest.raises(ValueError, match="no rows"):
        stream.finish()
    stream.add(ROWS, ROWS)
    with pytest.raises(ValueError, match="256 to 9"):
        stream.add(ROWS[:, :9], ROWS[:, :9])
    with pytest.raises(ValueError, match="baseline for every chunk"):
        stream.add(ROWS, ROWS, baseline=ROWS)
    with pytest.raises(ValueError, match="fingerprints for every chunk"):
        stream.add(ROWS, lc.fingerprint(ROWS))
    with pytest.raises(ValueError, match="add up to 199"):
        stream.finish(lengths=[100, 99])
