"""Whether the tokens were drawn from the logprobs that the engine reports.

An engine may report them from before its sampler. They are then right, and the importance weights biased.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.hypotheses import CleanPass
from logitcheck.checks.rollout.prediction import in_words, kept_mass
from logitcheck.checks.rollout.sampler import USUAL_FILTERS
from logitcheck.checks.rollout.scoring import TokenScores
from logitcheck.verdict.gate import Cause, Gate

_NATS = 20.0  # chance alone gives so much once in 1e8 times for each sampler that is tried
_CLEARLY_BETTER, _LEFT_OUT = 8.0, -15.0
_SHARPNESSES = torch.tensor(
    [0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.4, 1.65, 2, 2.5, 3.3, 5], dtype=torch.float64
)
_LEAST_SHARPNESS = 0.5  # tokens that are flatter still were not sampled from this model at all


class SamplingTest(NamedTuple):
    gates: list[Gate]
    causes: list[Cause]
    hints: list[str]
    gaps: list[str]


def check_sampling(clean: CleanPass) -> SamplingTest:
    # Copies of one sequence are one piece of evidence.
    distinct = {tuple(one.ids.tolist()): at for at, one in enumerate(clean.sample.rollouts)}
    scores = clean.scores.at(clean.sample.tokens_of(list(distinct.values())))
    mass, count = kept_mass(scores, USUAL_FILTERS, clean.floors.width)
    by_filter = (
        (-mass.log()).where(count < torch.inf, 0).where(scores.rank[:, None] <= count, _LEFT_OUT).sum(0)
    )
    by_sharpness = torch.stack([_tempered(scores, float(one)) for one in _SHARPNESSES])
    chosen, sharpness = USUAL_FILTERS[int(by_filter.argmax())], float(_SHARPNESSES[by_sharpness.argmax()])
    filtered, tempered = float(by_filter.max()), float(by_sharpness.max())
    if sharpness < _LEAST_SHARPNESS and tempered > _NATS:
        gap = (
            "The tokens are too unlikely to have been sampled from these logprobs, so the sampler could not "
            "be checked. Give its temperature. If they were not sampled, give skip='sampling'."
        )
        return SamplingTest([], [], [], [gap])
    gate = Gate("sampler_evidence", max(filtered, tempered, 0), _NATS)
    if gate.passed:
        return SamplingTest([gate], [], [], [])
    temperature = f"a temperature of about {clean.scorer.temperature / sharpness:.2g}"
    sampler = "greedy decoding" if chosen.top_k == 1 else f"about {in_words(chosen)}"
    before = (
        "the rollout engine's logprobs are right, but from before its sampler: the tokens were drawn with"
    )
    mend = "Have both sides apply it, or turn it off. If that is meant, give skip='sampling'."
    if filtered > tempered + _CLEARLY_BETTER or (chosen.top_k == 1 and filtered > _NATS):
        return SamplingTest(
            [gate], [Cause("filter", f"{before} {sampler}. {mend}", {"nats": filtered})], [], []
        )
    if tempered > filtered + _CLEARLY_BETTER and sharpness > 1 and filtered < tempered / 2:
        return SamplingTest(
            [gate], [Cause("scale", f"{before} {temperature}. {mend}", {"nats": tempered})], [], []
        )
    other = sampler if sharpness > 1 else "mask marks tokens that were not sampled"
    return SamplingTest(
        [gate],
        [],
        [f"The tokens were not drawn from these logprobs. Two readings fit: {temperature}, or {other}."],
        [],
    )


def _tempered(scores: TokenScores, sharpness: float) -> Tensor:
    """How much likelier the tokens are with the logits times `sharpness`. The unlisted count as all alike."""
    top = scores.top.double()
    tail = (1 - top.exp().sum(1)).clamp(min=0)
    tail_logprob = (-scores.entropy - (top.exp() * top).nan_to_num().sum(1)) / tail
    rest = tail.log() + (sharpness - 1) * tail_logprob.clamp(top[:, -1] - 10, top[:, -1])
    total = (sharpness * top).logsumexp(1).logaddexp(rest.where(tail > 1e-4, -torch.inf))
    return ((sharpness - 1) * scores.logprob - total).sum()
