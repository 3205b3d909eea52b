"""Every check that takes a model for its logits reads them from any usual form of output."""

from collections import namedtuple

import pytest
import torch
from torch import nn

import logitcheck as lc
from support.replies import TOKENIZER, TOKENS, model
from support.stand_ins import serving

CACHE = [(torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 4))]
FORMS = {
    "cache": lambda logits: (logits, CACHE),
    "tensor cache": lambda logits: [logits, -logits],
    "no cache": lambda logits: (logits, None),
    "loss first": lambda logits: (logits.mean(), logits, CACHE),
    "named": lambda logits: namedtuple("Output", "hidden logits")(-logits, logits),
    "arrays": lambda logits: (logits.numpy(), CACHE),
}


class Returning(nn.Module):
    def __init__(self, form, temperature=1.0):
        super().__init__()
        self.forward = lambda ids: form(model(ids[0].tolist())[None] / temperature)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_rank_and_goldens(form, tmp_path):
    result = lc.rank({"same": Returning(form), "warm": Returning(form, 1.5)}, model, [TOKENS])
    assert [(one.name, one.mean_kl == 0) for one in result.candidates] == [("same", True), ("warm", False)]
    lc.record_golden(tmp_path / "golden.safetensors", Returning(form), TOKENIZER, ["w3 w7 w11 w5"])
    assert lc.check_golden(tmp_path / "golden.safetensors", model)
    assert lc.check_golden(tmp_path / "golden.safetensors", lambda tokens: form(model(tokens)))
    assert not lc.check_golden(tmp_path / "golden.safetensors", Returning(form, 1.5))


def test_generation():
    pytest.importorskip("urllib3")
    with serving("sglang", model, choose=torch.argmax) as stand_in:
        for temperature in 1.0, 1.5:
            reference = Returning(FORMS["cache"], temperature)
            result = lc.check_generation(lc.Server(stand_in.url), reference, [TOKENS[:3]], max_tokens=8)
            assert result.passed == (temperature == 1)


def test_hidden_states_are_not_taken_for_logits():
    with pytest.raises(ValueError, match="returned a dict, not"):
        lc.rank({"body": Returning(lambda hidden: {"last_hidden_state": hidden})}, model, [TOKENS])
