import json
import math
import unicodedata

import pytest
import torch

import logitcheck as lc
from support.model_like import model_like, noisy

EXPECTED = model_like(2, 16, 256)


def test_a_failure_says_which_limit_by_how_much_and_where():
    expected = torch.tensor([0.7, 0.2, 0.1]).log().repeat(2, 20, 1)
    actual = expected.clone()
    actual[1, 3] = torch.tensor([0.1, 0.2, 0.7]).log()
    report = str(lc.compare(actual, expected, max_kl=0.5, decode=["yes", "no", "maybe"].__getitem__))
    lines = [line.split() for line in report.splitlines()]
    assert report.startswith("FAILED: max KL 1.17 is 2.34x its limit 0.5\n")  # 0.6 log 7
    assert "at sequence 1, position 3" in report
    assert "mean 2.9e-2, median 0, p99 1.17, max 1.17" in report
    assert "agrees on 97.5%" in report
    assert ["0", "-0.3567", "-2.3026", "-1.9459", '"yes"'] in lines


@pytest.mark.parametrize(
    "text", ["\x1b[2J\r\n\u202e" * 30, "漢字" * 50, "x" * 500], ids=["escapes", "wide", "long"]
)
@pytest.mark.parametrize("form", [lambda x: x, lc.fingerprint], ids=["logits", "fingerprints"])
def test_users_text_stays_text_within_80_columns(text, form):
    actual = EXPECTED.clone()
    actual[1] = noisy(EXPECTED[1], 4)
    result = lc.compare(
        form(actual), EXPECTED, baseline=EXPECTED.half(), decode=lambda _: text, sequence_names=[text] * 2
    )
    for line in str(result).split("\n"):
        assert line.isprintable()
        assert len(line) + sum(unicodedata.east_asian_width(char) == "W" for char in line) <= 76
    assert result.worst[0].tokens[0].text == text


def test_an_id_that_the_tokenizer_lacks_has_no_text():
    result = lc.compare(EXPECTED / 2, EXPECTED, decode={}.__getitem__)
    assert result.worst[0].tokens[0].text is None


def test_further_leading_axes_make_up_the_sequence():
    expected = model_like(2, 3, 8, 64)
    actual = expected.clone()
    actual[1, 2, 5] = 0
    assert lc.compare(actual, expected).worst[0].label == "sequence [1, 2], position 5"


def test_the_dict_is_strict_json_whatever_the_numbers():
    actual = EXPECTED.clone()
    actual[0, 1, 0], actual[1, 2, :200] = math.nan, -math.inf
    result = lc.compare(actual, EXPECTED, targets=EXPECTED.argmax(-1))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["passed"] is False
    assert [(worst["sequence"], worst["position"], worst["kl"]) for worst in data["worst"][:2]] == [
        (0, 1, "NaN"),
        (1, 2, "Infinity"),
    ]
    assert {gate["name"] for gate in data["gates"] if not gate["passed"]} >= {"non_finite_rows", "max_kl"}
    assert data["causes"][0]["kind"] == "non_finite"
