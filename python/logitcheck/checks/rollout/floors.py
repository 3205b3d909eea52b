"""How far rounding moves this model's logprobs: its own 16-bit pass against its float32 one."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import RolloutSample
from logitcheck.checks.rollout.prediction import Prediction, sensitivity, storage_errors
from logitcheck.checks.rollout.routers import NearTies
from logitcheck.checks.rollout.scoring import Scorer, TokenScores, alone
from logitcheck.verdict.noise import against_floor, allowance, rms

_LIKELIEST = 8
_LEAST = 1e-4
_OF_A_SUM = 1e-5  # what float32's rounding of a sum over the vocabulary does to any logprob
_FLOAT32_SHARE = 1 / 256  # it has 16 more bits than bfloat16, and long sums lose some
_WHOLE_SEQUENCE, _FOR_A_QUANTILE = 16, 48  # tokens
_UNCERTAIN = -0.1  # a logprob
_MOST_REROUTED = 0.2
_UNFORESEEN = 0.02  # of as many tokens, whose tie the measurement misses


class Rerouting(NamedTuple):
    """What rounding may do in a mixture of experts, by sending tokens elsewhere."""

    share: float  # of the tokens
    largest: float  # of their errors
    is_near_tie: Tensor | None  # for each token of the sample; None if other weights or ids decide that


class LogprobFloor(NamedTuple):
    dtype: torch.dtype
    errors: Tensor  # of each token of the sample, over its sensitivity
    least: float  # that any token's floor is taken to be
    typical: float
    rerouting: Rerouting | None = None

    def without_rerouted(self, sizes: Tensor, tokens: Tensor, factor: float) -> Tensor:
        """With the largest errors that rerouting can explain set to a typical one."""
        if self.rerouting is None:
            return sizes
        share, largest, is_near_tie = self.rerouting
        anywhere = torch.ones_like(sizes, dtype=torch.bool)
        allowances = (
            [(anywhere, share)]
            if is_near_tie is None
            else [(is_near_tie[tokens], share), (anywhere, share * _UNFORESEEN)]
        )
        for is_eligible, allowed in allowances:
            is_possible = (sizes > factor * self.typical) & (sizes <= largest) & is_eligible
            worst = (sizes * is_possible).argsort(descending=True)[: math.ceil(allowed * len(sizes))]
            sizes = sizes.index_fill(0, worst[is_possible[worst]], self.typical)
        return sizes


class ErrorRatio(NamedTuple):
    ratio: float  # of errors to the floor
    floor: LogprobFloor


class LogprobFloors:
    """Without a `precision`, a float32 model's engine may compute in 16 bits, if its errors bear that out."""

    def __init__(
        self,
        scorer: Scorer,
        sample: RolloutSample,
        clean: TokenScores,
        precision: torch.dtype | None,
        factor: float,
    ) -> None:
        self._scorer, self._sample, self._clean, self.factor = scorer, sample, clean, factor
        self._queries = [alone(one) for one in sample.rollouts]
        self._precision = precision or scorer.dtype
        self._may_be_coarser = precision is None and scorer.dtype == torch.float32
        self._measured: dict[torch.dtype, LogprobFloor] = {}
        self._rounded_weights: dict[torch.dtype, Tensor] = {}
        self.coarse = self.of(torch.float16 if self._precision == torch.float16 else torch.bfloat16)
        self.width = 1.5 * factor * self.coarse.typical  # how far an edge between two logits may move

    @cached_property
    def own(self) -> LogprobFloor:
        if self._precision != torch.float32:
            return self.coarse
        least = max(_LEAST, _FLOAT32_SHARE * self.coarse.typical)
        return LogprobFloor(torch.float32, _OF_A_SUM / sensitivity(self._clean.logprob), least, least)

    def of(self, dtype: torch.dtype) -> LogprobFloor:
        if dtype not in self._measured:
            self._measured[dtype] = self._measure(dtype)
        return self._measured[dtype]

    def judge(self, prediction: Prediction, logprobs: Tensor, *, is_clean: bool = False) -> ErrorRatio:
        """Against the finest floor that explains the errors, or else the coarsest that could."""
        errors, is_uncertain = prediction.errors(logprobs), prediction.logprob < _UNCERTAIN
        uncertain = prediction.at(is_uncertain)
        misfits = uncertain.misfits(logprobs) / uncertain.noise
        doubts = (uncertain.doubt + storage_errors(logprobs)[uncertain.tokens]) / uncertain.noise

        def against(floor: LogprobFloor) -> ErrorRatio:
            if floor.rerouting and not is_clean:
                floor = floor._replace(rerouting=floor.rerouting._replace(is_near_tie=None))
            ratio = self.ratio(errors, prediction.tokens, floor)
            # The range at a filter's edge would hide much, but in most rows the edge has not moved.
            if len(misfits) >= _FOR_A_QUANTILE and (uncertain.low < uncertain.high).any():
                ours, theirs = (misfits.abs() - doubts).clamp(max=1e3), floor.errors[uncertain.tokens]
                least = max(float(theirs.quantile(1 / 3)), floor.least) * allowance(
                    "median", len(ours), "distance"
                )
                ratio = max(ratio, float(ours.quantile(1 / 3)) / least)
            return ErrorRatio(ratio, floor)

        own = against(self.own)
        for measured in map(against, self._coarser() if own.ratio > self.factor else ()):
            if measured.ratio > self.factor or not self._is_refuted(
                misfits, uncertain.tokens, measured.floor
            ):
                return measured
        return own

    def ratio(self, errors: Tensor, tokens: Tensor, floor: LogprobFloor) -> float:
        sizes, floors = errors.abs(), floor.errors[tokens]
        if not sizes.isfinite().all():
            return torch.inf
        ours, theirs = (floor.without_rerouted(one, tokens, self.factor).numpy() for one in (sizes, floors))
        ratio = against_floor(ours, theirs, self.factor, least=floor.least).ratio
        # One sequence among many moves the bulk too little.
        sequences = self._sample.sequences[tokens]
        masks = [sequences == one for one in sequences.unique()]
        masks = [one for one in masks if one.sum() >= _WHOLE_SEQUENCE]
        if len(masks) > 1:
            ours, theirs = (
                torch.stack([one[mask].quantile(0.75) for mask in masks]).numpy() for one in (sizes, floors)
            )
            by_sequence = against_floor(ours, theirs, self.factor, least=floor.least)
            ratio = max(ratio, by_sequence.worst / by_sequence.worst_floor)
        return float(ratio)

    def _coarser(self) -> Iterator[LogprobFloor]:
        if self._may_be_coarser:
            yield self.coarse
            yield self.of(torch.float16)  # which has the digits of TF32

    def _is_refuted(self, errors: Tensor, tokens: Tensor, floor: LogprobFloor) -> bool:
        """Whether the errors lack the effect of rounding the weights, which a side in that dtype has."""
        if floor.dtype not in self._rounded_weights:
            rounded = self._scorer.score(self._queries, 1, through=floor.dtype)
            self._rounded_weights[floor.dtype] = self._errors(rounded)
        bound = 3 * floor.typical
        part, errors = (
            one.clamp(-bound, bound) for one in (self._rounded_weights[floor.dtype][tokens], errors)
        )
        size = part @ part
        doubt = (part * errors).norm()
        return bool(size > len(part) * _LEAST**2 / 100 and part @ errors + 4 * doubt < size / 2)

    def _measure(self, dtype: torch.dtype) -> LogprobFloor:
        held = None if dtype == self._scorer.dtype else dtype
        with NearTies(0) as routers:
            scores = self._scorer.score(self._queries, _LIKELIEST, dtype=held)
        errors, least = self._errors(scores).abs(), max(_LEAST, float(self._row_errors(scores).median()) / 2)
        floor = LogprobFloor(
            dtype,
            errors,
            least,
            rms(errors.clamp(least, max(least, 3 * float(errors.quantile(0.75)))).numpy()),
        )
        if routers.is_met:
            with NearTies(self.factor * torch.finfo(dtype).eps):
                tipped = self._scorer.score(self._queries, _LIKELIEST, dtype=held)
            moved = self._errors(tipped).abs().maximum(errors)
            rows = self._row_errors(tipped).amax(1).maximum(moved)
            share = min(
                max(float((moved > self.factor * floor.typical).double().mean()), 1 / len(moved)),
                _MOST_REROUTED,
            )
            is_near_tie = rows > self.factor * floor.typical
            floor = floor._replace(rerouting=Rerouting(share, self.factor * float(rows.max()), is_near_tie))
        return floor

    def _row_errors(self, scores: TokenScores) -> Tensor:
        top = self._clean.top[:, : scores.top.shape[1]]
        return ((scores.top - top).abs() / sensitivity(top)).nan_to_num(0, 0).double()

    def _errors(self, scores: TokenScores) -> Tensor:
        return ((scores.logprob - self._clean.logprob) / sensitivity(self._clean.logprob)).nan_to_num(0, 0, 0)
