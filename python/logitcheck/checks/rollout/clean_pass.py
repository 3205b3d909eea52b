"""The clean pass, which both sides are judged by: each sequence alone, unpadded and in float32."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import RolloutSample
from logitcheck.checks.rollout.floors import LogprobFloors
from logitcheck.checks.rollout.prediction import NO_FILTER, Prediction, predicted
from logitcheck.checks.rollout.scoring import LISTED, Scorer, TokenScores, alone
from logitcheck.errors import InputError
from logitcheck.ops.filters import Filter

_MOST_LOGITS = 1 << 25  # that are stored, for the hypotheses that change them


class LogitRows(NamedTuple):
    """The clean logits of some of the sample's tokens."""

    logits: Tensor
    tokens: Tensor


@dataclass(frozen=True)
class CleanPass:
    scorer: Scorer
    sample: RolloutSample
    scores: TokenScores
    rows: LogitRows  # evenly spaced
    declared: Filter  # by the caller
    floors: LogprobFloors

    @cached_property
    def prediction(self) -> Prediction:
        return self.predict(self.scores, self.sample.tokens)

    @property
    def listed(self) -> int:
        """How many of each row's likeliest tokens a later pass needs, to apply the declared filter."""
        return _listed(self.declared) if self.declared != NO_FILTER else 1

    def predict(self, scores: TokenScores, tokens: Tensor) -> Prediction:
        return predicted(scores, tokens, self.declared, self.floors.width)


def run_clean_pass(
    scorer: Scorer, sample: RolloutSample, declared: Filter, precision: torch.dtype | None, factor: float
) -> CleanPass:
    parts, seen = list[LogitRows](), 0

    def store(logits: Tensor) -> None:
        nonlocal seen
        stride = math.ceil(len(sample.tokens) * logits.shape[-1] / _MOST_LOGITS)
        own = torch.arange(len(logits))[-seen % stride :: stride]
        parts.append(LogitRows(logits[own.to(logits.device)].float(), own + seen))
        seen += len(logits)

    scores = scorer.score([alone(one) for one in sample.rollouts], _listed(declared), on_logits=store)
    if scores.logprob.isnan().any():
        raise InputError("model gives NaN in a clean pass, so neither side can be judged")
    floors = LogprobFloors(scorer, sample, scores, precision, factor)
    rows = LogitRows(*(torch.cat(column) for column in zip(*parts, strict=True)))
    return CleanPass(scorer, sample, scores, rows, declared, floors)


def _listed(declared: Filter) -> int:
    return max(LISTED, 2 * declared.top_k)
