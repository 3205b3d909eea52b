"""Whether the tokens were drawn from the logprobs that the engine reports.

An engine may report them from before its sampler. They are then right, and the importance weights biased.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.clean_pass import CleanPass
from logitcheck.checks.rollout.prediction import NO_FILTER, in_words, kept_mass
from logitcheck.checks.rollout.sampler import USUAL_FILTERS
from logitcheck.checks.rollout.scoring import TokenScores
from logitcheck.verdict.gate import Cause, Gate

# A log-likelihood ratio. Chance alone gives so much once in 1e8 times, for each sampler that is tried.
_NATS = 20.0
_CLEARLY_BETTER, _LEFT_OUT = 8.0, -15.0  # nats; the second is for a token that a filter would have dropped
# What multiplies the logits: the declared temperature over the sampler's.
_SHARPNESSES = (0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.4, 1.65, 2, 2.5, 3.3, 5)
_LEAST_SHARPNESS = 0.5  # tokens that are flatter still were not sampled from this model at all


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
    tempered, sharpness = max(
        (float(_tempered(scores, one, declared_count) + declared_mass.log().sum()), one)
        for one in _SHARPNESSES
    )
    if sharpness < _LEAST_SHARPNESS and tempered > _NATS:
        gap = (
            "The tokens are too unlikely to have been sampled from these logprobs, so the sampler could not "
            "be checked. Give its temperature. If they were not sampled, give skip='sampling'."
        )
        return SamplingTest(gaps=[gap])
    gates = [Gate("sampler_evidence", max(filtered, tempered, 0), _NATS)]
    if gates[0].passed:
        share = -math.expm1(-_NATS / len(scores.logprob))
        size = (
            "If the engine applies a filter that its logprobs leave out, that shows only if it drops over "
            f"{share:.1%} of the probability."
        )
        return SamplingTest(gates, resolution=[size])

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


def _tempered(scores: TokenScores, sharpness: float, count: Tensor) -> Tensor:
    """The tokens' gain in logprob if each row's first `count` logits are multiplied by `sharpness`."""
    top = scores.top.double()
    # The tokens past the listed ones count as equally likely.
    tail = (1 - top.exp().sum(1)).clamp(min=0)
    tail_logprob = (-scores.entropy - (top.exp() * top).nan_to_num().sum(1)) / tail
    rest = tail.log() + (sharpness - 1) * tail_logprob.clamp(top[:, -1] - 10, top[:, -1])
    rest = rest.where((tail > 1e-4) & count[:, 0].isinf(), -torch.inf)
    listed = top.where(torch.arange(top.shape[1]) < count, -torch.inf)
    total = (sharpness * listed).logsumexp(1).logaddexp(rest)
    return ((sharpness - 1) * scores.logprob - total).sum()
