"""Weighing a hypothesis about a fault: does allowing for it take a side's error to the noise floor?"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import SideName
from logitcheck.checks.rollout.clean_pass import CleanPass
from logitcheck.checks.rollout.floors import ErrorRatio
from logitcheck.checks.rollout.prediction import Prediction
from logitcheck.verdict.gate import Cause

SIGMAS = 5.0  # standard errors, from which a bias is no chance
TITLES: dict[SideName, str] = {"trainer": "trainer", "rollout": "rollout engine"}

_CLEARLY_BETTER = 3.0  # standard errors
_SMALLEST, _LARGEST = 1e-4, 1e3
_RAISED = 1.3  # times the floor, from which experiments that take many passes are worth it
_LEAST_STRETCH = 1e-3
_AT_THE_FLOOR, _MOST_LEFT = 1.5, 0.25


class Hypothesis(NamedTuple):
    causes: list[Cause]
    prediction: Prediction
    # How far it changes the logits, as a share of them. Rounding the weights can do so by a last digit.
    stretch: float = math.inf
    at_fault: SideName | None = None  # if that is not the side whose logprobs it predicts


class HypothesisFit(NamedTuple):
    hypothesis: Hypothesis
    misfits: Tensor  # each token's, with the hypothesis applied to the sequences that it helps
    sigmas: float  # by how many standard errors it fits better than the clean pass
    left: float  # the share of the squared error that remains
    measured: ErrorRatio  # on what remains
    sequences: list[int]  # the sequences that it was applied to
    is_proven: bool


class SideErrors:
    """One side's logprobs, against what it should have given."""

    def __init__(self, clean: CleanPass, role: SideName, logprobs: Tensor, expected: Prediction) -> None:
        self.clean, self.role, self.logprobs, self.expected = clean, role, logprobs, expected
        self.title, self.errors = TITLES[role], expected.errors(logprobs)
        self.measured = clean.floors.judge(expected, logprobs, is_clean=expected is clean.prediction)
        self.is_wrong = self.measured.ratio > clean.floors.factor
        self.is_raised = self.measured.ratio > _RAISED

    @cached_property
    def suspects(self) -> list[int]:
        """The wrong sequences or, if none is wrong by itself, all. The worst come first."""
        sequences = self.clean.sample.sequences
        everyone = sorted(
            range(int(sequences[-1]) + 1), key=lambda one: -size_of(self.errors[sequences == one])
        )
        return self.wrong_sequences or everyone

    @cached_property
    def wrong_sequences(self) -> list[int]:
        """The sequences that are wrong by themselves, the worst first."""
        sample, floors = self.clean.sample, self.clean.floors
        floor = self.measured.floor
        if not self.is_wrong:
            return []
        parts = [sample.tokens_of([sequence]) for sequence in range(len(sample.rollouts))]
        wrong = [
            at for at, own in enumerate(parts) if floors.ratio(self.errors[own], own, floor) > floors.factor
        ]
        return sorted(wrong, key=lambda at: -size_of(self.errors[parts[at]]))

    def reaches_floor(self, prediction: Prediction) -> bool:
        floors = self.clean.floors
        return floors.judge(prediction, self.logprobs).ratio <= floors.factor

    def weigh(self, hypothesis: Hypothesis) -> HypothesisFit:
        new = hypothesis.prediction
        old, sequences = self.expected.at(new.tokens), self.clean.sample.sequences[new.tokens]
        before, after = (one.misfits(self.logprobs) / new.noise.maximum(old.noise) for one in (old, new))
        scale = _scale(before, after)
        gains = loss(before, scale) - loss(after, scale)
        # Only some sequences may have the fault, as when one replica of the engine has it.
        is_helped = torch.zeros_like(sequences, dtype=torch.bool)
        for sequence in sequences.unique().tolist():
            own = gains[sequences == sequence]
            is_helped[sequences == sequence] = sigmas_of(own) > (0 if sequence in self.wrong_sequences else 2)
        if gains[~is_helped].sum() > -_CLEARLY_BETTER * gains[~is_helped].norm():
            is_helped[:] = True
        misfits = after.where(is_helped, before)
        measured = self.clean.floors.judge(new.where(is_helped, old), self.logprobs)
        left = float(_squares(misfits) / _squares(before).clamp(min=1e-30))
        sigmas = sigmas_of(gains[is_helped])
        if sigmas_of(gains) > 1:  # the errors' correlation with the predicted change is the keener test
            change = (before - after).nan_to_num(0, 0, 0).clamp(-4 * scale, 4 * scale)
            sigmas = max(sigmas, sigmas_of(before.clamp(-2 * scale, 2 * scale) * change))
        is_relevant = hypothesis.causes[0].kind != "precision" or measured.floor.dtype == torch.float32
        is_over_rounding = hypothesis.stretch > max(2 * torch.finfo(measured.floor.dtype).eps, _LEAST_STRETCH)
        if not (is_relevant and is_over_rounding):
            sigmas = 0.0
        is_clear = (self.is_wrong and left < _MOST_LEFT) or (
            sigmas > SIGMAS and (measured.ratio < _AT_THE_FLOOR or left < _MOST_LEFT)
        )
        is_proven = is_relevant and is_clear and measured.ratio <= self.clean.floors.factor
        return HypothesisFit(
            hypothesis, misfits, sigmas, left, measured, sequences[is_helped].unique().tolist(), is_proven
        )


def size_of(errors: Tensor) -> float:
    """A mean that no single token can dominate."""
    return float(errors.abs().clamp(max=10).mean())


def loss(misfits: Tensor, scale: float) -> Tensor:
    """That of Student's t with three degrees of freedom, since rounding errors have long tails."""
    return 2 * ((misfits / scale).abs().clamp(max=_LARGEST).square() / 3).log1p()


def sigmas_of(terms: Tensor) -> float:
    """How many standard errors their sum lies above 0, whatever their distribution."""
    return float(terms.sum() / terms.norm().clamp(min=1e-30))


def likeliest(fits: Sequence[HypothesisFit]) -> list[HypothesisFit]:
    """Those that no other clearly beats. Of two that fit alike, one that claims less comes first."""
    left = [one for one in fits if not any(_beats(other, one) for other in fits)] or list(fits)
    return sorted(left, key=lambda one: (len(one.hypothesis.causes), one.left))


def _beats(one: HypothesisFit, other: HypothesisFit) -> bool:
    if torch.finfo(one.measured.floor.dtype).eps < torch.finfo(other.measured.floor.dtype).eps:
        return True
    ours, theirs = _shared_misfits(one, other), _shared_misfits(other, one)
    scale = _scale(ours, theirs) if len(ours) else 1
    return sigmas_of(loss(theirs, scale) - loss(ours, scale)) > _CLEARLY_BETTER


def _shared_misfits(fit: HypothesisFit, other: HypothesisFit) -> Tensor:
    """Those of `fit` on the tokens that both predict, in the sample's order."""
    tokens = fit.hypothesis.prediction.tokens
    is_shared = torch.isin(tokens, other.hypothesis.prediction.tokens)
    return fit.misfits[is_shared][tokens[is_shared].argsort()]


def _scale(one: Tensor, other: Tensor) -> float:
    return max(_SMALLEST, float(one.abs().minimum(other.abs()).clamp(max=_LARGEST).quantile(0.75)))


def _squares(errors: Tensor) -> Tensor:
    return errors.abs().clamp(max=3).square().sum()
