"""The logprobs that a side should give, under a sampler's filters.

Rounding moves a filter's edge, and with it the mass that is kept. So a prediction is a value and a range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.scoring import TokenScores
from logitcheck.ops.filters import Filter

NO_FILTER: Filter = Filter(0, 1.0, 0.0, "transformers")

_CERTAIN = 0.02


def sensitivity(logprob: Tensor) -> Tensor:
    """Noise in the logits moves a logprob in proportion to the probability that the other tokens have."""
    return _CERTAIN - logprob.clamp(max=0).expm1().nan_to_num(-1)


def storage_errors(logprobs: Tensor) -> Tensor:
    """How far each may be off because the side keeps its logprobs in 16 bits, if their digits show that."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(logprobs.to(dtype).double(), logprobs):
            return (logprobs.abs() * torch.finfo(dtype).eps / 2).nan_to_num(0, 0)
    return torch.zeros_like(logprobs)


class Prediction(NamedTuple):
    tokens: Tensor  # of the sample
    logprob: Tensor  # if the filter keeps the token
    low: Tensor
    high: Tensor
    doubt: Tensor  # of the value, if the filter's edge lies past the listed tokens
    may_keep: Tensor
    may_drop: Tensor
    margin: Tensor  # between the token's logit and the filter's edge
    noise: Tensor  # how far rounding moves each, in units of the floor

    def at(self, which: Tensor) -> "Prediction":
        return Prediction(*(one[which] for one in self))

    def where(self, is_own: Tensor, other: "Prediction") -> "Prediction":
        return Prediction(*(ours.where(is_own, theirs) for ours, theirs in zip(self, other, strict=True)))

    def misfits(self, logprobs: Tensor) -> Tensor:
        """From the value. `logprobs` are those of the whole sample."""
        return self._from(logprobs[self.tokens], self.logprob)

    def errors(self, logprobs: Tensor) -> Tensor:
        """From the range, in units of each token's noise."""
        own, slack = logprobs[self.tokens], storage_errors(logprobs)[self.tokens]
        errors = self._from(own, own.clamp(self.low - slack, self.high + slack)) / self.noise
        return errors.where(errors.isfinite() | own.isnan(), self.margin)

    def _from(self, own: Tensor, predicted: Tensor) -> Tensor:
        is_dropped = own == -torch.inf
        distance = (own - predicted).where(~is_dropped, 0).nan_to_num(torch.inf, torch.inf, -torch.inf)
        return distance.where(torch.where(is_dropped, self.may_drop, self.may_keep), torch.inf)


def predicted(
    scores: TokenScores, tokens: Tensor, chosen: Filter, width: float, gain: Tensor | float = 1
) -> Prediction:
    """`width` is how far rounding may move a logit, and `gain` what multiplies that here."""
    (mass, edge), (least, fewest), (most, count) = (
        kept_mass(scores, [chosen], by * width) for by in (0, -1, 1)
    )
    logprob, low, high = (scores.logprob - one[:, 0].log() for one in (mass, most, least))
    is_possible = scores.logprob > -torch.inf
    may_keep = is_possible & (scores.rank <= count[:, 0])
    may_drop = ~is_possible | (scores.rank > fewest[:, 0])
    noise = sensitivity(low) * gain
    last = scores.top.gather(1, edge.clamp(max=scores.top.shape[1]).long() - 1)[:, 0]
    margin = (
        (scores.logprob - last).abs().nan_to_num(torch.inf, torch.inf).where(edge[:, 0].isfinite(), torch.inf)
    )
    doubt = (scores.top[:, -1].exp() / mass[:, 0]).where(count[:, 0].isinf() & (chosen != NO_FILTER), 0)
    return Prediction(
        tokens,
        logprob.clamp(max=0),
        low.clamp(max=0),
        high.clamp(max=0),
        doubt,
        may_keep,
        may_drop,
        margin,
        noise,
    )


def kept_mass(scores: TokenScores, filters: Sequence[Filter], width: float) -> tuple[Tensor, Tensor]:
    """The mass that each filter keeps of each row, and how many tokens, with its edge moved out by `width`.

    A count past the listed tokens is given as infinite, or for a narrower edge as the list's length.
    """
    top, (rows, listed) = scores.top.double(), scores.top.shape
    top_k, top_p, min_p = (
        torch.tensor([one[at] for one in filters], dtype=torch.float64).expand(rows, -1) for at in range(3)
    )
    masses, rising = top.exp().cumsum(1), -top

    def down_to(logprob: Tensor) -> Tensor:
        return torch.searchsorted(rising, (width - logprob).contiguous(), right=True).clamp(min=1)

    def of_rank(values: Tensor, rank: Tensor) -> Tensor:
        return values.gather(1, rank.long().clamp(1, listed) - 1)

    def mass_of(count: Tensor) -> Tensor:
        return of_rank(masses, count).where(count <= listed, 1)

    by_k = down_to(of_rank(top, top_k)).where(top_k > 0, listed + 1)
    by_min = down_to(top[:, :1] + min_p.log()).where(min_p > 0, listed + 1)
    before = {"transformers": by_k, "vllm": by_k.minimum(by_min)}.get(filters[0].order)
    wanted = (1 - (1 - top_p) * torch.tensor(-width).exp()).clamp(min=0) * (
        1 if before is None else mass_of(before)
    )
    reached = torch.searchsorted(masses, wanted.contiguous()) + 1
    by_p = down_to(of_rank(top, reached)).where((reached <= listed) & (top_p < 1), listed + 1)
    count = by_k.minimum(by_min).minimum(by_p)
    overshoot = top[:, -1:].exp() * (1 if width > 0 else 0.25 if width == 0 else 0)
    mass = mass_of(count).where((count <= listed) | (top_p == 1), (wanted + overshoot).clamp(max=1))
    is_open = (top_p == 1) | (width >= 0)
    return mass, count.double().where(count <= listed, torch.where(is_open, torch.inf, listed))


def in_words(chosen: Filter) -> str:
    parts = [f"top-k {chosen.top_k}"] * bool(chosen.top_k) + [f"top-p {chosen.top_p:g}"] * (chosen.top_p < 1)
    return " and ".join(parts + [f"min-p {chosen.min_p:g}"] * bool(chosen.min_p)) or "no filter"
