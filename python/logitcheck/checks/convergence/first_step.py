"""Judging the first training step module by module, since Adam would hide a gradient that is only scaled."""

from collections.abc import Iterator

from logitcheck.checks.convergence.course import trained_weights
from logitcheck.checks.model.examination import Outcome
from logitcheck.checks.model.subjects import Subjects
from logitcheck.runners.module import ModuleRunner
from logitcheck.verdict.gate import Gate


def gradient_gate(outcome: Outcome, subjects: Subjects, actual: ModuleRunner) -> Gate | None:
    """For the gradient that is nearest to its limit, or furthest past it."""
    return max(
        [*_trained_on_one_side(subjects, actual), *_gaps(outcome)], key=lambda gate: gate.usage, default=None
    )


def _gaps(outcome: Outcome) -> Iterator[Gate]:
    for replay in outcome.replays:
        for (_, site), score in replay.scores.items():
            if site.is_gradient and (site.is_result or site.module) and score.floor < 1:
                is_usual = 0 < score.ratio < float("inf")
                limit = replay.noise.limit * (score.error / score.ratio if is_usual else score.floor)
                yield Gate("gradient_gap", score.error, limit, site.module)


def _trained_on_one_side(subjects: Subjects, actual: ModuleRunner) -> Iterator[Gate]:
    ours, theirs = trained_weights(actual), trained_weights(subjects.expected)
    for name, pair in subjects.pairing.pairs.items():
        # Weights of equal values, as fresh gains are, could be any of each other.
        readings = {origin[0].name in theirs for origin in pair.origins}
        if readings and (name in ours) not in readings and not subjects.skips.cover(name):
            yield Gate("gradient_gap", 1, 0, name)
