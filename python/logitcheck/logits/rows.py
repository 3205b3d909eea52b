"""Tables with one entry per row of logits: all that a comparison keeps once the logits are gone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from logitcheck.formats.table import RowTable
from logitcheck.verdict.limits import STATISTICS

RowReader = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class TopTokens(RowTable):
    """What is kept of one side of a pair. The last four fields are `[rows, k]`, likeliest token first."""

    logsumexp: Tensor
    entropy: Tensor  # NaN where the side does not know it
    target_logprob: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    # The other side's logprobs at these ids. Where it does not hold one, `other_known` is
    # False and the value is the nearest to ours that it could be.
    other_logprobs: Tensor
    other_known: Tensor


@dataclass(frozen=True)
class Errors(RowTable):
    """How far each row is from the expected one."""

    kl: Tensor  # NaN where either side is not finite
    logprob_gap: Tensor  # the largest over both sides' top tokens, less the relative tolerance
    gap_token: Tensor
    logsumexp: Tensor  # of the side that is measured against expected
    target_gap: Tensor | None = None  # only with lists; NaN where a side lacks the target

    @cached_property
    def statistics(self) -> dict[str, float]:
        """Quantiles are by nearest rank, which takes infinities."""
        if not len(self.kl):
            return dict.fromkeys(STATISTICS, math.nan)
        kl = self.kl.numpy()
        ordered = np.sort(kl)  # np.quantile takes longer than a small comparison's kernels
        ranks = (
            -1 if math.isnan(ordered[-1]) else math.ceil(share * len(kl)) - 1 for share in (0.5, 0.99, 1)
        )
        mean = kl.sum(dtype=np.float64) / len(kl)
        values = mean, *(ordered[rank] for rank in ranks), self.logprob_gap.numpy().max()
        return dict(zip(STATISTICS, map(float, values), strict=True))


@dataclass(frozen=True)
class Edges(RowTable):
    """Where two filters end at different tokens, and the row's errors are those of the tokens in both."""

    is_moved: Tensor
    # `[rows, 2, 2]`: how many tokens expected and actual keep, without their last ties and with them
    counts: Tensor
    is_unsure: Tensor  # the edge lies beyond the tokens that a side lists


@dataclass(frozen=True)
class Rows(RowTable):
    counted: Tensor
    has_target: Tensor
    expected: TopTokens
    actual: TopTokens
    errors: Errors
    baseline: Errors | None
    covered_mass: Tensor | None  # only for a bound: expected's mass on ids that both sides know
    is_blank: Tensor | None = None  # only with lists: the row would count, but a side has no logprob for it
    left_out: Tensor | None = None  # and how many entries the lists lost
    edges: Edges | None = None
    against_baseline: TopTokens | None = None  # expected's top tokens, with the baseline as the other side

    @property
    def usable(self) -> Tensor:
        """The rows that count and are finite on every side."""
        usable = self.counted.numpy() & ~np.isnan(self.errors.kl.numpy())
        if self.baseline is not None:
            usable &= ~np.isnan(self.baseline.kl.numpy())
        return torch.from_numpy(usable)


@dataclass(frozen=True)
class Sample(RowTable):
    """A few whole rows, on the CPU: logits, or with fingerprints the logprob of each range of ids."""

    row: Tensor
    kl: Tensor
    expected: Tensor
    actual: Tensor
