"""A choice of experts is observed or found by trial. It never excuses a token."""

import copy

import pytest
import torch
from benchmarks.models.families import on_output
from torch import nn

import logitcheck as lc
from support.live_models import plain_pair


class Mixture(nn.Module):
    """With `is_hidden`, it picks as a fused kernel does: by no operation that could be watched."""

    def __init__(self, experts=12):
        super().__init__()
        self.scores, self.is_hidden, self.drops_ties = nn.Linear(16, experts), False, False
        self.weights = nn.Parameter(torch.randn(experts, 16, 16) / 4)
        self.scores.weight.data *= 0.1
        self.scores.bias.data.fill_(1)

    def forward(self, hidden):
        scores = nn.functional.linear(hidden, self.scores.weight, self.scores.bias).float()
        if self.is_hidden:
            chosen = torch.from_numpy((-scores.detach().numpy()).argsort(-1, "stable")[..., :2].copy())
        else:
            chosen = scores.topk(2).indices
        shares = scores.gather(-1, chosen).softmax(-1).to(hidden.dtype)
        mixed = torch.einsum("btd,btkdh,btk->bth", hidden, self.weights[chosen], shares)
        if self.drops_ties and hidden.dtype == torch.bfloat16:
            best = scores.detach().sort().values
            return mixed * (best[..., -2] - best[..., -3] > 0.005)[..., None]
        return mixed


def mixtures(**options):
    _, expected = plain_pair()
    expected.body = Mixture()
    actual = copy.deepcopy(expected).bfloat16()
    vars(actual.body).update(options)
    return actual, expected


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_tie_that_rounding_tips_passes_and_is_counted(is_hidden):
    result = lc.check_model(*mixtures(is_hidden=is_hidden), probes="short")
    assert result.passed, str(result)
    assert "rounding tipped a near tie" in result.details[0]


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_tie_does_not_excuse_a_dropped_token(is_hidden):
    result = lc.check_model(*mixtures(is_hidden=is_hidden, drops_ties=True), probes="short")
    assert (result.passed, result.module) == (False, "body")


def test_a_maximum_does_not_make_a_router():
    class Scaled(nn.GELU):
        def forward(self, hidden):
            peak = hidden.detach().abs().unflatten(-1, (-1, 4)).max(-1).values.repeat_interleave(4, -1)
            return super().forward(hidden) / peak * peak

    actual, expected = plain_pair(torch.bfloat16)
    actual.body[1], expected.body[1] = Scaled(), Scaled()
    assert lc.check_model(actual, expected)
    kept = lambda y: torch.arange(y.shape[1])[:, None] % 4 > 0  # noqa: E731
    on_output(actual.body[1], lambda y: y * kept(y) if y.dtype == torch.bfloat16 else y)
    assert lc.check_model(actual, expected).module == "body.1"


def test_a_mixture_gets_no_allowance_for_its_gradients():
    actual, expected = mixtures()
    assert lc.check_convergence(actual, expected, steps=2)
    on_output(actual.head, lambda y: 1.5 * y - 0.5 * y.detach())
    assert "gradient_gap" in {gate.name for gate in lc.check_convergence(actual, expected, steps=2).failures}
