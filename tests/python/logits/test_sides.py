"""Anything that answers a side's questions is a side, without the checks knowing its class."""

import math

import pytest
import torch

import logitcheck as lc
from logitcheck.formats.side import Sketch
from support.model_like import kinds, model_like, noisy, true_kl

EXPECTED = model_like(3, 40, 400) * 1.5


class ServedList:
    """As a server reports logits: a few logprobs for each row, fewer for some, and nothing else."""

    vocab_size = whole = tokens = targets = None
    notes = ()
    dtype = torch.bfloat16

    def __init__(self, logits, k=5):
        self.leading, self.top_k = logits.shape[:-1], k
        self.logprobs, self.ids = logits.float().log_softmax(-1).flatten(0, -2).topk(k)
        self.ceiling = self.logprobs[:, -2].clone()
        self.logprobs[::3, -1], self.ids[::3, -1] = -math.inf, -1

    def sketch(self, top_k, targets, like=None):
        zeros = torch.zeros(len(self.ids))
        return Sketch(self.ids, self.logprobs, self.ceiling, zeros[:, None], zeros)


FORMS = {"logits": lambda x: x, "fingerprint": lc.fingerprint, "list": lambda x: ServedList(x, 8)}


@pytest.mark.parametrize("other", FORMS.values(), ids=FORMS)
def test_a_list_of_top_tokens_is_a_side(other):
    faulty = noisy(EXPECTED, 0.5)
    for result in (
        lc.compare(ServedList(faulty), other(EXPECTED)),
        lc.compare(other(faulty), ServedList(EXPECTED)),
    ):
        assert result.is_lower_bound
        assert not result.passed
        assert (result.kl <= true_kl(EXPECTED, faulty) + 1e-5).all()
        assert "a lower bound" in str(result)
    assert lc.compare(
        ServedList(noisy(EXPECTED, 0.01)), other(EXPECTED), baseline=ServedList(noisy(EXPECTED, 0.01, 2))
    )
    assert kinds(lc.compare(ServedList(EXPECTED.roll(1, 1)), other(EXPECTED))) == ["shift"]
    assert kinds(lc.compare(ServedList(EXPECTED / 0.7), other(EXPECTED))) == ["scale"]
