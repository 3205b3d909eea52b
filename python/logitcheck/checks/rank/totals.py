"""What a ranking keeps of each candidate: four bytes a token, and a few sums."""

import math
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.rank.intervals import positive_interval
from logitcheck.checks.rank.result import Standing
from logitcheck.logits.base_files import in_windows
from logitcheck.logits.measure import measure
from logitcheck.verdict.limits import Limits


class RowFigures(NamedTuple):
    """One candidate on one sequence, by row. What its logprobs do not give is NaN."""

    is_compared: Tensor
    kl: Tensor
    agrees: Tensor
    covered_mass: Tensor
    logprob: Tensor
    reference_logprob: Tensor


def score(sides: Mapping[str, Any], targets: Tensor) -> RowFigures:
    parts = []
    for window, cut in in_windows(sides):
        rows = measure(cut, None, None, targets[window], 1, Limits(), allows_edges=False).rows
        tops = rows.actual.top_ids[:, 0], rows.expected.top_ids[:, 0]
        unknown = torch.full_like(rows.errors.kl, math.nan)
        agrees = (tops[0] == tops[1]).float().where(torch.minimum(*tops) >= 0, unknown)
        covered_mass = unknown if rows.covered_mass is None else rows.covered_mass
        logprobs = rows.actual.target_logprob, rows.expected.target_logprob
        parts.append(RowFigures(rows.counted, rows.errors.kl, agrees, covered_mass, *logprobs))
    return RowFigures(*map(torch.cat, zip(*parts, strict=True)))


class CandidateTotals:
    def __init__(self, name: str) -> None:
        self.name = name
        self._kl = array("f")
        self._sums = dict.fromkeys(RowFigures._fields[2:], 0.0)
        self._counts = dict.fromkeys(self._sums, 0)

    @property
    def kl(self) -> np.ndarray:
        return np.frombuffer(self._kl, np.float32)

    def add(self, scores: RowFigures, chosen: Tensor) -> None:
        self._kl.extend(scores.kl[chosen].tolist())
        for name in self._sums:
            values = getattr(scores, name)[chosen].double()
            self._sums[name] += float(values.nansum())
            self._counts[name] += int((~values.isnan()).sum())

    def perplexity(self, name: str = "logprob") -> float | None:
        """None unless every target has a logprob: those that a list lacks are the unlikely ones."""
        is_whole = self._counts[name] == len(self._kl)
        return float(torch.tensor(-self._sums[name] / len(self._kl)).double().exp()) if is_whole else None

    def standing(self, group_starts: np.ndarray) -> Standing:
        kl = self.kl
        return Standing(
            name=self.name,
            mean_kl=float(kl.mean(dtype=np.float64)),
            interval=positive_interval(kl, group_starts),
            p99_kl=float(np.quantile(kl, 0.99, method="inverted_cdf")),
            max_kl=float(kl.max()),
            top1_agreement=self._mean("agrees"),
            perplexity=self.perplexity(),
            covered_mass=self._mean("covered_mass"),
        )

    def _mean(self, name: str) -> float | None:
        return self._sums[name] / self._counts[name] if self._counts[name] else None
