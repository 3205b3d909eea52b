"""Weighing a guess: does undoing it take a side's error to the floor?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import Role, Sample
from logitcheck.checks.rollout.floors import Floors, Verdict
from logitcheck.checks.rollout.prediction import NO_FILTER, Prediction, predicted
from logitcheck.checks.rollout.scoring import LISTED, Scorer, Scores
from logitcheck.ops.filters import Filter
from logitcheck.verdict.gate import Cause

SIGMAS = 5.0
TITLES: dict[Role, str] = {"trainer": "trainer", "rollout": "rollout engine"}

_CLEARLY_BETTER = 3.0  # standard errors
_SMALLEST, _LARGEST = 1e-4, 1e3
_RAISED = 1.3  # times the floor, from which experiments that take many passes are worth it
_LEAST_STRETCH = 1e-3
_AT_THE_FLOOR, _MOST_LEFT = 1.5, 0.25


class Guess(NamedTuple):
    causes: list[Cause]
    prediction: Prediction
    # As a share of the logits. Rounding the weights can stretch those by about one unit in the last place.
    stretch: float = math.inf
    at_fault: Role | None = None  # if that is not the side whose logprobs it predicts


class Trial(NamedTuple):
    guess: Guess
    misfits: Tensor  # each token's, with the guess applied to the sequences that it helps
    sigmas: float  # by how many standard errors it fits better than the clean pass
    left: float  # the share of the squared error that remains
    verdict: Verdict  # on what remains
    owners: list[int]  # the sequences that it was applied to
    is_proven: bool


@dataclass(frozen=True)
class Bench:
    """All that is known before a side is looked at."""

    scorer: Scorer
    sample: Sample
    scores: Scores  # of the clean pass
    declared: Filter
    floors: Floors

    @cached_property
    def clean(self) -> Prediction:
        return self.predict(self.scores, self.sample.tokens)

    @property
    def listed(self) -> int:
        return max(LISTED, 2 * self.declared.top_k) if self.declared != NO_FILTER else 1

    def predict(self, scores: Scores, tokens: Tensor) -> Prediction:
        return predicted(scores, tokens, self.declared, self.floors.width)


class Witness:
    """One side's logprobs, against what it should have given."""

    def __init__(self, bench: Bench, role: Role, logprobs: Tensor, expected: Prediction) -> None:
        self.bench, self.role, self.logprobs, self.expected = bench, role, logprobs, expected
        self.title, self.errors = TITLES[role], expected.errors(logprobs)
        self.verdict = bench.floors.judge(expected, logprobs, is_clean=expected is bench.clean)
        self.is_wrong = self.verdict.ratio > bench.floors.factor
        self.is_raised = self.verdict.ratio > _RAISED

    @cached_property
    def suspects(self) -> list[int]:
        """The wrong sequences or, if none is wrong by itself, all. The worst come first."""
        owners = self.bench.sample.owners
        everyone = sorted(range(int(owners[-1]) + 1), key=lambda one: -size_of(self.errors[owners == one]))
        return self.wrong_owners or everyone

    @cached_property
    def wrong_owners(self) -> list[int]:
        """The sequences that are wrong by themselves, the worst first."""
        sample, floors = self.bench.sample, self.bench.floors
        floor = self.verdict.floor
        parts = [sample.tokens_of([owner]) for owner in range(len(sample.rollouts))] if self.is_wrong else []
        wrong = [
            at for at, own in enumerate(parts) if floors.ratio(self.errors[own], own, floor) > floors.factor
        ]
        return sorted(wrong, key=lambda at: -size_of(self.errors[parts[at]]))

    def reaches_floor(self, prediction: Prediction) -> bool:
        floors = self.bench.floors
        return floors.judge(prediction, self.logprobs).ratio <= floors.factor

    def weigh(self, guess: Guess) -> Trial:
        new = guess.prediction
        old, owners = self.expected.at(new.tokens), self.bench.sample.owners[new.tokens]
        before, after = (one.misfits(self.logprobs) / new.noise.maximum(old.noise) for one in (old, new))
        scale = _scale(before, after)
        gains = loss(before, scale) - loss(after, scale)
        # Only some sequences may have the fault, as when one replica of the engine has it.
        is_helped = torch.zeros_like(owners, dtype=torch.bool)
        for owner in owners.unique().tolist():
            own = gains[owners == owner]
            is_helped[owners == owner] = sigmas_of(own) > (0 if owner in self.wrong_owners else 2)
        if gains[~is_helped].sum() > -_CLEARLY_BETTER * gains[~is_helped].norm():
            is_helped[:] = True
        misfits = after.where(is_helped, before)
        verdict = self.bench.floors.judge(new.where(is_helped, old), self.logprobs)
        left = float(_squares(misfits) / _squares(before).clamp(min=1e-30))
        sigmas = sigmas_of(gains[is_helped])
        if sigmas_of(gains) > 1:  # the errors' lean towards the guess is the keener test
            lean = before.clamp(-2 * scale, 2 * scale) * (before - after).nan_to_num(0, 0, 0).clamp(
                -4 * scale, 4 * scale
            )
            sigmas = max(sigmas, sigmas_of(lean))
        sigmas *= guess.stretch > max(2 * torch.finfo(verdict.floor.dtype).eps, _LEAST_STRETCH)
        is_relevant = guess.causes[0].kind != "precision" or verdict.floor.dtype == torch.float32
        sigmas *= is_relevant
        is_clear = (self.is_wrong and left < _MOST_LEFT) or (
            sigmas > SIGMAS and (verdict.ratio < _AT_THE_FLOOR or left < _MOST_LEFT)
        )
        is_proven = is_relevant and is_clear and verdict.ratio <= self.bench.floors.factor
        return Trial(guess, misfits, sigmas, left, verdict, owners[is_helped].unique().tolist(), is_proven)


def size_of(errors: Tensor) -> float:
    return float(errors.abs().clamp(max=10).mean())


def loss(misfits: Tensor, scale: float) -> Tensor:
    """That of Student's t with three degrees of freedom, since rounding errors have long tails."""
    return 2 * ((misfits / scale).abs().clamp(max=_LARGEST).square() / 3).log1p()


def sigmas_of(terms: Tensor) -> float:
    """How many standard errors their sum lies above 0, whatever their distribution."""
    return float(terms.sum() / terms.norm().clamp(min=1e-30))


def likeliest(trials: Sequence[Trial]) -> list[Trial]:
    """Those that no other clearly beats. Of two that fit alike, one that claims less comes first."""
    left = [one for one in trials if not any(_beats(other, one) for other in trials)] or list(trials)
    return sorted(left, key=lambda one: (len(one.guess.causes), one.left))


def _beats(one: Trial, other: Trial) -> bool:
    if torch.finfo(one.verdict.floor.dtype).eps < torch.finfo(other.verdict.floor.dtype).eps:
        return True
    ours, theirs = one.guess.prediction.tokens, other.guess.prediction.tokens
    ours, theirs = (
        trial.misfits[torch.isin(own, others)][own[torch.isin(own, others)].argsort()]
        for trial, own, others in ((one, ours, theirs), (other, theirs, ours))
    )
    scale = _scale(ours, theirs) if len(ours) else 1
    return sigmas_of(loss(theirs, scale) - loss(ours, scale)) > _CLEARLY_BETTER


def _scale(one: Tensor, other: Tensor) -> float:
    return max(_SMALLEST, float(one.abs().minimum(other.abs()).clamp(max=_LARGEST).quantile(0.75)))


def _squares(errors: Tensor) -> Tensor:
    return errors.abs().clamp(max=3).square().sum()
