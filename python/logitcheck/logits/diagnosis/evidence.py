"""What the hypotheses share: the data, and the standard of proof."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from logitcheck.logits.gates import ChosenLimits, error_gates
from logitcheck.logits.layout import RowLayout
from logitcheck.logits.losses import kl_divergence
from logitcheck.logits.measure import Setting
from logitcheck.logits.rows import Rows, Sample
from logitcheck.logits.sampling import sample_weights, spread
from logitcheck.logits.terms import Terms
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause

MOST_LEFT = 0.25  # of the error, after undoing a cause
_FEW_ROWS, _MOST_LEFT_ON_FEW_ROWS = 16, 0.05  # so few can be fitted by chance
_MOST_LEFT_WITHIN_LIMIT = 0.5  # enough when what is left is the noise that the limits allow
NEGLIGIBLE_KL = 1e-11
LIKE_THE_BASELINE = 2.0  # times its KL
_NEGLIGIBLE_GAP = 2e-5
_TOP_TOKEN_ROWS = 2048


class Finding(NamedTuple):
    cause: Cause
    left: float  # the share of the error that undoing the cause leaves


@dataclass(frozen=True)
class Evidence:
    setting: Setting
    rows: Rows
    layout: RowLayout
    chosen: ChosenLimits
    sums: Terms
    get_sample: Callable[[], Sample | None]

    @property
    def vocab_size(self) -> int:
        """0 where no side knows it."""
        return self.setting.vocab_size or 0

    @cached_property
    def usable_rows(self) -> Tensor:
        return self.rows.usable.nonzero()[:, 0]

    @cached_property
    def usable(self) -> Rows:
        return self.rows[self.usable_rows]

    @cached_property
    def sample(self) -> Sample:
        sample = self.get_sample()
        assert sample is not None  # there is one whenever a row is usable
        return sample

    @cached_property
    def some_rows(self) -> Tensor:
        """A bounded choice of the usable rows, for the hypotheses that need top tokens only."""
        return spread(self.usable_rows, _TOP_TOKEN_ROWS)

    @cached_property
    def gap(self) -> Tensor:
        """A steadier measure of a usable row's error than KL, which is tiny where one token is sure."""
        return self.usable.errors.logprob_gap.double() + _NEGLIGIBLE_GAP

    @cached_property
    def position(self) -> Tensor:
        return self.layout.position[self.usable_rows]

    @cached_property
    def sequence(self) -> Tensor:
        return self.layout.sequence[self.usable_rows]

    @cached_property
    def has_top_tokens(self) -> bool:
        """False for chosen tokens alone, whose error in a row depends on which token that was."""
        return all(side.top_ids[:, 0].max() >= 0 for side in (self.usable.actual, self.usable.expected))

    def holds_the_error(self, chosen: Tensor) -> bool:
        """Whether the other usable rows pass, are like the baseline's, or have little of the error."""
        kl, baseline = self.usable.errors.kl.double(), self.usable.baseline
        return (
            bool(chosen.all())
            or self.would_pass(~chosen)
            or bool(kl[~chosen].sum() < kl.sum() * MOST_LEFT / 5)
            # Too many outliers among the chosen cost the others their allowance.
            or (
                baseline is not None
                and bool(kl[~chosen].sum() <= LIKE_THE_BASELINE * baseline.kl[~chosen].sum())
            )
        )

    def sample_mean(self, values: Tensor) -> float:
        return float((values.double() * sample_weights(self.sample, len(self.usable_rows))).sum())

    def sample_kl(self, expected: Any, actual: Any) -> float:
        """The mean KL that all rows would have, going by these versions of the sampled ones."""
        return self.sample_mean(kl_divergence(expected, actual))

    def would_pass(self, chosen: Tensor) -> bool:
        """Whether these of the usable rows are within the limits."""
        return all(gate.passed for gate in error_gates(self.usable.errors[chosen], self.chosen.limits))

    def finding(
        self,
        kind: str,
        claim: str,
        before: float,
        after: float,
        *,
        on_top_tokens: bool = False,
        advice: str = "",
        **facts: Any,
    ) -> Finding | None:
        """A finding, if going from mean KL `before` to `after` is proof enough."""
        if not before > NEGLIGIBLE_KL:
            return None
        left = after / (1.0 if before == math.inf else before)
        is_noise = after <= self.chosen.limits.get("mean_kl", 0) and not on_top_tokens
        most_left = MOST_LEFT if len(self.usable_rows) >= _FEW_ROWS else _MOST_LEFT_ON_FEW_ROWS
        if not left <= (_MOST_LEFT_WITHIN_LIMIT if is_noise else most_left):
            return None
        measure = "mean KL over the top tokens" if on_top_tokens else "mean KL"
        message = f"{claim}; undoing that takes {measure} from {number(before)} to {number(after)}. {advice}"
        return Finding(Cause(kind, message.rstrip(), facts | {"kl_before": before, "kl_after": after}), left)
