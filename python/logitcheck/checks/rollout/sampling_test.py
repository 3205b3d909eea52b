"""Whether the tokens were drawn from the logprobs that the engine reports.

An engine may report them from before its sampler. They are then right, and the importance weights biased.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.clean_pass import CleanPass
from logitcheck.checks.rollout.prediction import NO_FILTER, in_words, kept_mass
from logitcheck.checks.rollout.sampler import USUAL_FILTERS
from logitcheck.checks.rollout.scoring import TokenScores
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Cause, Gate

# A log-likelihood ratio. Chance alone gives so much once in 1e8 times, for each sampler that is tried.
_NATS = 20.0
_CLEARLY_BETTER, _LEFT_OUT = 8.0, -15.0  # nats; the second is for a token that a filter would have dropped
# What multiplies the logits: the declared temperature over the sampler's.
_SHARPNESSES = (0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.4, 1.65, 2, 2.5, 3.3, 5)
_LEAST_SHARPNESS = 0.5  # tokens that are flatter still were not sampled from this model at all
_GREEDY = 100.0  # a sharpness that stands for a temperature of 0
_NINE_IN_TEN = 1.28  # standard deviations
_SEARCHED_TO = 0.005  # of the temperature


class SamplingTest(NamedTuple):
    gates: Sequence[Gate] = ()
    causes: Sequence[Cause] = ()
    hints: Sequence[str] = ()
    gaps: Sequence[str] = ()
    resolution: Sequence[str] = ()


def check_sampling(clean: CleanPass) -> SamplingTest:
    """It fails if some other sampler makes the tokens far likelier than the declared one does."""
    # Copies of one sequence are one piece of evidence.
    distinct = {tuple(one.ids.tolist()): at for at, one in enumerate(clean.sample.rollouts)}
    scores, width = clean.scores.at(clean.sample.tokens_of(list(distinct.values()))), clean.floors.width
    # Rounding moves a filter's edge. Each edge is taken where it speaks most for the declared sampler.
    declared_mass = kept_mass(scores, [clean.declared], -width)[0]
    declared_count = kept_mass(scores, [clean.declared], width)[1]
    mass, count = kept_mass(scores, USUAL_FILTERS, width)
    gains = (declared_mass / mass).log().clamp(min=0).where(count < torch.inf, 0)
    by_filter = gains.where(scores.rank[:, None] <= count, _LEFT_OUT).sum(0)
    chosen, filtered = USUAL_FILTERS[int(by_filter.argmax())], float(by_filter.max())
    temperatures = _Temperatures(scores, declared_count, declared_mass)
    tempered, sharpness = temperatures.evidence(float(scores.logprob.sum()))
    if sharpness < _LEAST_SHARPNESS and tempered > _NATS:
        gap = (
            "The tokens are too unlikely to have been sampled from these logprobs, so the sampler could not "
            "be checked. Give its temperature. If they were not sampled, give skip='sampling'."
        )
        return SamplingTest(gaps=[gap])
    gates = [Gate("sampler_evidence", max(filtered, tempered, 0), _NATS)]
    if gates[0].passed:
        resolution = _resolution(temperatures, clean.scorer.temperature, len(scores.logprob))
        return SamplingTest(gates, resolution=list(resolution))

    def proven(kind: str, sampler: str, nats: float) -> SamplingTest:
        message = (
            f"the rollout engine reports its logprobs from before its sampler, which uses {sampler}. "
            "Have both sides apply it, or turn it off. If that is meant, give skip='sampling'."
        )
        return SamplingTest(gates, [Cause(kind, message, {"nats": nats})])

    if chosen.top_k == 1 and filtered > _NATS:
        return proven("filter", "greedy decoding", filtered)
    temperature = f"a temperature of about {clean.scorer.temperature / sharpness:.2g}"
    narrower = f"about {in_words(chosen)}"
    # A temperature would move a declared filter's edge too, so under one the two cannot be told apart.
    if clean.declared == NO_FILTER:
        if filtered > tempered + _CLEARLY_BETTER:
            return proven("filter", narrower, filtered)
        if tempered > filtered + _CLEARLY_BETTER and sharpness > 1 and filtered < tempered / 2:
            return proven("scale", temperature, tempered)
    other = (
        narrower if sharpness > 1 or filtered > _NATS else "a mask that marks tokens that were not sampled"
    )
    return SamplingTest(gates, hints=[f"Two explanations fit: {temperature}, or {other}."])


class _Temperatures:
    """What other temperatures make of each row's first `count` tokens, which hold `mass` as declared."""

    def __init__(self, scores: TokenScores, count: Tensor, mass: Tensor) -> None:
        top = scores.top.double()
        # The tokens past the listed ones count as equally likely, and share the last column.
        tail = (1 - top.exp().sum(1)).clamp(min=0)
        tail_logprob = (-scores.entropy - (top.exp() * top).nan_to_num().sum(1)) / tail
        tail_logprob = tail_logprob.clamp(top[:, -1] - 10, top[:, -1])
        rest = tail.log().where((tail > 1e-4) & count[:, 0].isinf(), -torch.inf)
        listed = top.where(torch.arange(top.shape[1]) < count, -torch.inf)
        self._log_masses = torch.column_stack([listed, rest])
        self._logprobs = torch.column_stack([top, tail_logprob]).where(self._log_masses.isfinite(), 0)
        self._offsets = {
            one: float(mass.log().sum() - self._logits(one).logsumexp(1).sum()) for one in _SHARPNESSES
        }

    def evidence(self, logprob: float, spread: float = 0) -> tuple[float, float]:
        """The most nats that a sharpness gains on tokens of this total logprob, and that sharpness.

        The total is taken to be off by `spread`, in the direction that gains less.
        """
        return max(
            ((one - 1) * logprob - abs(one - 1) * spread + offset, one)
            for one, offset in self._offsets.items()
        )

    def nearest_that_shows(self, furthest: float) -> float | None:
        """The sharpness nearest to 1 on the way to `furthest`, whose tokens fail nine times in ten."""
        near, far = 1.0, furthest
        if not self._shows(far):
            return None
        while abs(math.log(far / near)) > _SEARCHED_TO:
            middle = math.sqrt(near * far)
            near, far = (near, middle) if self._shows(middle) else (middle, far)
        return far

    def _shows(self, sharpness: float) -> bool:
        probabilities = self._logits(sharpness).softmax(1)
        means = (probabilities * self._logprobs).sum(1, keepdim=True)
        deviation = float((probabilities * (self._logprobs - means).square()).sum().sqrt())
        return self.evidence(float(means.sum()), _NINE_IN_TEN * deviation)[0] > _NATS

    def _logits(self, sharpness: float) -> Tensor:
        return self._log_masses.add(self._logprobs, alpha=sharpness - 1)


def _resolution(temperatures: _Temperatures, declared: float, tokens: int) -> Iterator[str]:
    colder, hotter = (temperatures.nearest_that_shows(one) for one in (_GREEDY, min(_SHARPNESSES)))
    bounds = [f"{side} {declared / one:.3g}" for side, one in (("below", colder), ("above", hotter)) if one]
    yield (
        f"If the engine samples at another temperature than its logprobs' {declared:g}, that "
        + (f"shows reliably only {' or '.join(bounds)}" if bounds else "does not show")
        + f" in {counted(tokens, 'token')}."
    )
    yield (
        "If it applies a filter that its logprobs leave out, that shows only if it drops over "
        f"{-math.expm1(-_NATS / tokens):.1%} of the probability."
    )
