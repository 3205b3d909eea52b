"""Judging the first training step module by module, since Adam would hide a gradient that is only scaled."""

from collections.abc import Iterator

from logitcheck.checks.model.judging import ProbeOutcome
from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.unprobed import trained_on_one_side
from logitcheck.verdict.gate import Gate


def gradient_gate(outcome: ProbeOutcome, models: ModelPair) -> Gate | None:
    """The gate of the gradient that is nearest to its limit, or furthest past it."""
    frozen = [Gate("gradient_gap", 1, 0, name) for name in trained_on_one_side(models)]
    return max([*frozen, *_gaps(outcome)], key=lambda gate: gate.usage, default=None)


def _gaps(outcome: ProbeOutcome) -> Iterator[Gate]:
    for replay in outcome.replays:
        for (_, site), score in replay.scores.items():
            if site.is_gradient and (site.is_result or site.module) and score.floor < 1:
                is_usual = 0 < score.ratio < float("inf")
                limit = replay.noise.limit * (score.error / score.ratio if is_usual else score.floor)
                yield Gate("gradient_gap", score.error, limit, site.module)
