"""Hypotheses about what a side does to its logits: a temperature, a softcap, a filter or a penalty."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.rollout.clean_pass import LogitRows
from logitcheck.checks.rollout.hypotheses import SIGMAS, Hypothesis, SideErrors, sigmas_of
from logitcheck.checks.rollout.prediction import (
    NO_FILTER,
    Prediction,
    in_words,
    kept_mass,
    predicted,
)
from logitcheck.checks.rollout.scoring import LISTED, TokenScores, scores_of
from logitcheck.ops.filters import Filter
from logitcheck.traces.facts import name_of
from logitcheck.verdict.gate import Cause

_FITTED_LOGITS, _FITTED_ROWS = 1 << 22, 256
_LEAST_DROPPED = 1e-3  # of the mass, on average
_USUAL_KS = (5, 10, 20, 30, 40, 50, 64, 100)
_USUAL_PS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)
_USUAL_TEMPERATURES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2)
USUAL_FILTERS = [
    *(NO_FILTER._replace(top_k=k, top_p=p) for k, p in product((0, 1, 2, 3, *_USUAL_KS), (1.0, *_USUAL_PS))),
    *(NO_FILTER._replace(min_p=p) for p in (0.01, 0.02, 0.05, 0.1, 0.2)),
]
_FILTERS = [
    *USUAL_FILTERS,
    *(NO_FILTER._replace(top_k=k) for k in (*range(1, 65), 80, 128, 200, 256, 500, 1000)),
    *(NO_FILTER._replace(top_p=p) for p in (*(n / 100 for n in range(5, 100)), 0.975, 0.995, 0.998)),
    *(NO_FILTER._replace(min_p=n / 100) for n in range(1, 31)),
]


# From rows and a parameter: other logits, options for `Logits`, and what multiplies the noise.
Change = Callable[[LogitRows, float], tuple[Tensor, dict[str, Any], Tensor | float]]


class SamplerHypotheses:
    def __init__(self, side: SideErrors) -> None:
        self._side, self._clean = side, side.clean
        self._rows = rows = side.clean.rows
        self._targets, self._temperature = side.clean.sample.targets, side.clean.scorer.temperature
        # Parameters are fitted on a few rows, from the wrong sequences if there are any.
        is_wrong = torch.isin(side.clean.sample.sequences[rows.tokens], torch.tensor(side.wrong_sequences))
        pool = is_wrong.nonzero()[:, 0] if is_wrong.any() else torch.arange(len(rows.tokens))
        count = min(_FITTED_ROWS, max(_FITTED_LOGITS // rows.logits.shape[1], 32))
        pool = pool[:: math.ceil(len(pool) / count)]
        self._fitted = LogitRows(rows.logits[pool.to(rows.logits.device)], rows.tokens[pool])

    def single(self) -> Iterator[Hypothesis]:
        yield from self._filtered(self._clean.scores, self._clean.sample.tokens, self._temperature, _FILTERS)
        temperature = self._fit(self._tempered, self._temperature / 5, self._temperature * 5)
        yield self._hypothesis(self._tempered, temperature, [self._scale_cause(temperature)])
        peak = float(self._rows.logits.nan_to_num(0, 0, 0).abs().max())
        cap = self._fit(self._capped, max(peak / 10, 1e-3), 10 * peak + 1)
        yield self._hypothesis(
            self._capped,
            cap,
            [self._cause("softcap", f"caps its logits at {cap:g}, and the model does not", cap=cap)],
        )
        cap = self._fit(self._uncapped, 1e-6 * peak + 1e-9, 10 * peak + 1, origin=peak)
        yield self._hypothesis(
            self._uncapped, cap, [self._cause("softcap", f"lacks the model's softcap of {cap:g}", cap=cap)]
        )
        for dtype in (torch.bfloat16, torch.float16) if self._clean.floors.own.dtype == torch.float32 else ():
            cause = self._cause("precision", f"rounds its logits to {name_of(dtype)}")
            yield self._hypothesis(lambda rows, _, dtype=dtype: (rows.logits.to(dtype), {}, 1), 0, [cause])  # type: ignore[misc]

    def penalties(self) -> Iterator[Hypothesis]:
        for name, low, high in (("repetition", 0.5, 3), ("presence", 1e-3, 5), ("frequency", 1e-3, 5)):
            change = self._penalised(name)
            size = self._fit(change, low, high)
            yield self._hypothesis(
                change, size, [self._cause("penalty", f"applies a {name} penalty of {size:.3g}", size=size)]
            )

    def combined(self) -> Iterator[Hypothesis]:
        """A temperature and filters at once, as a checkpoint's generation config sets them."""
        for temperature in set(_USUAL_TEMPERATURES) - {self._temperature}:
            scores = scores_of(
                self._rows.logits, self._targets[self._rows.tokens], LISTED, temperature=temperature
            )
            yield from self._filtered(scores, self._rows.tokens, temperature, USUAL_FILTERS)

    def _filtered(
        self, scores: TokenScores, tokens: Tensor, temperature: float, filters: Sequence[Filter]
    ) -> Iterator[Hypothesis]:
        """The filter that fits best, unless that is the declared one or changes next to nothing."""
        own = self._side.logprobs[tokens, None]
        width, declared = self._clean.floors.width, self._clean.declared
        if not any(one[:3] == declared[:3] for one in filters):
            filters = [declared._replace(order=NO_FILTER.order), *filters]
        (mass, _), (_, most), (_, fewest) = (kept_mass(scores, filters, by * width) for by in (0, 1, -1))
        misfits = (own - scores.logprob[:, None] + mass.log()).abs() / self._side.expected.noise[tokens, None]
        rank = scores.rank[:, None]
        is_possible = torch.where(own == -torch.inf, rank > fewest, rank <= most)
        losses = misfits.where(own > -torch.inf, 0).nan_to_num(1).clamp(max=1).where(is_possible, 1)
        at, plain = int(losses.sum(0).argmin()), filters.index(NO_FILTER)
        if declared != NO_FILTER and sigmas_of(losses[:, plain] - losses[:, at]) < SIGMAS:
            at = plain
        expected_mass = kept_mass(scores, [declared], 0)[0][:, 0]
        # Noise alone lifts the logprobs of sampled tokens by half its variance.
        variance = (self._side.errors * self._side.expected.noise).square().mean()
        least_change = _LEAST_DROPPED if self._side.is_wrong else max(_LEAST_DROPPED, float(variance))
        chosen = filters[at]
        if chosen[:3] == declared[:3] or (mass[:, at] - expected_mass).abs().mean() < least_change:
            return
        words = f"applies {in_words(chosen)} to its logprobs, where {in_words(declared)} was declared"
        if chosen == NO_FILTER:
            words = f"gives its logprobs from before {in_words(declared)}"
        causes = [self._cause("filter", words, **dict(zip(chosen._fields[:3], chosen, strict=False)))]
        if temperature != self._temperature:
            causes.append(self._scale_cause(temperature))
        yield Hypothesis(
            causes, predicted(scores, tokens, chosen, width, max(self._temperature / temperature, 1))
        )

    def _tempered(self, rows: LogitRows, temperature: float) -> tuple[Tensor, dict[str, Any], float]:
        return rows.logits, {"temperature": temperature}, max(self._temperature / temperature, 1)

    def _capped(self, rows: LogitRows, cap: float) -> tuple[Tensor, dict[str, Any], float]:
        return rows.logits, {"softcap": cap}, 1

    def _uncapped(self, rows: LogitRows, cap: float) -> tuple[Tensor, dict[str, Any], Tensor]:
        shares = (rows.logits / cap).clamp_(-1 + 1e-7, 1 - 1e-7)
        slope = 1 / (1 - shares.amax(1).cpu().double().square())
        return shares.atanh_().mul_(cap), {}, slope.clamp(max=10)

    def _penalised(self, name: str) -> Change:
        """A repetition penalty counts the prompt's tokens too."""
        sample, seen = self._clean.sample, dict[int, Tensor]()

        def counts(rows: LogitRows) -> Tensor:
            found = []
            for at, token in enumerate(rows.tokens.tolist()):
                rollout = sample.rollouts[int(sample.sequences[token])]
                start = 0 if name == "repetition" else rollout.first
                ids, times = rollout.ids[start : int(sample.places[token])].unique(return_counts=True)
                is_known = ids < rows.logits.shape[1]
                found.append(torch.stack([torch.full_like(ids, at), ids, times])[:, is_known])
            return torch.cat(found, 1).to(rows.logits.device)

        def change(rows: LogitRows, size: float) -> tuple[Tensor, dict[str, Any], float]:
            if id(rows) not in seen:
                seen[id(rows)] = counts(rows)
            at, ids, times = seen[id(rows)]
            values = rows.logits[at, ids]
            if name == "repetition":
                values = torch.where(values > 0, values / size, values * size)
            else:
                values = values - size * (times if name == "frequency" else 1)
            return rows.logits.index_put((at, ids), values), {}, 1

        return change

    def _predict(self, change: Change, rows: LogitRows, parameter: float) -> Prediction:
        logits, options, gain = change(rows, parameter)
        scores = scores_of(
            logits,
            self._targets[rows.tokens],
            self._clean.listed,
            **{"temperature": self._temperature} | options,
        )
        return predicted(scores, rows.tokens, self._clean.declared, self._clean.floors.width, gain)

    def _hypothesis(self, change: Change, parameter: float, causes: list[Cause]) -> Hypothesis:
        prediction = self._predict(change, self._rows, parameter)
        scores = self._clean.scores.at(self._rows.tokens)
        moved = (prediction.logprob - self._clean.prediction.logprob[self._rows.tokens]).nan_to_num(0, 0, 0)
        stretch = moved.norm() / (scores.logprob + scores.entropy).nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
        return Hypothesis(causes, prediction, math.inf if causes[0].kind == "precision" else float(stretch))

    def _fit(self, change: Change, low: float, high: float, origin: float = 0) -> float:
        """The parameter that fits best, or a rounder number that fits nearly as well."""
        noise = self._side.expected.noise[self._fitted.tokens]

        def misfit(parameter: float) -> float:
            misfits = self._predict(change, self._fitted, parameter).misfits(self._side.logprobs)
            return float((misfits / noise).abs().clamp(max=30).mean())

        best = origin + math.exp(
            _minimiser(lambda log: misfit(origin + math.exp(log)), math.log(low), math.log(high))
        )
        enough = 1.02 * misfit(best) + 1e-6
        rounded = (float(f"{best:.{digits}g}") for digits in (1, 2, 3))
        return next((one for one in rounded if one >= origin and misfit(one) <= enough), best)

    def _scale_cause(self, temperature: float) -> Cause:
        return self._cause(
            "scale",
            f"gives logprobs at temperature {temperature:.3g}, and not {self._temperature:g}",
            temperature=temperature,
        )

    def _cause(self, kind: str, words: str, **evidence: Any) -> Cause:
        return Cause(kind, f"the {self._side.title} {words}.", evidence)


def _minimiser(function: Callable[[float], float], low: float, high: float) -> float:
    """Where a function with one minimum has it, by golden-section search."""
    share = (math.sqrt(5) - 1) / 2
    near, far = high - share * (high - low), low + share * (high - low)
    at_near, at_far = function(near), function(far)
    while high - low > 1e-5:
        if at_near <= at_far:
            high, far, at_far = far, near, at_near
            at_near = function(near := high - share * (high - low))
        else:
            low, near, at_near = near, far, at_far
            at_far = function(far := low + share * (high - low))
    return (low + high) / 2
