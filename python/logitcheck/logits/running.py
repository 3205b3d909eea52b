"""`compare` for a training loop: totals that stay on the device until a verdict is asked for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.formats.arrays import dtype_name
from logitcheck.logits.blind_spots import of_any_logits, smallest_fault
from logitcheck.logits.gates import given_limits, profile_limits, scale_gates
from logitcheck.logits.inputs import checked_top_k
from logitcheck.logits.terms import Terms, row_terms
from logitcheck.ops.comparing import Columns, comparison_table
from logitcheck.report.blocks import Block, Fields, Verbosity
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import STATISTICS, Limits, least_precise
from logitcheck.verdict.result import Result
from logitcheck.verdict.skip import Skip, checked_skip

_LIMITS = ("profile", *STATISTICS, "logprob_atol", "logprob_rtol", "scale_error")
_SUMS = ("steps", "tokens", "non_finite_rows", "infinite_kl_rows", "kl", "agreeing", *Terms._fields)
# A KL's bin is its float32 bits without these: 16 bins to a power of two.
_DROPPED_BITS = 19
_BINS = 1 << 31 - _DROPPED_BITS
_STORED_TOKENS = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RunningResult(Result):
    """The verdict on all steps so far. The statistics are over the finite rows that count."""

    gates: list[Gate]
    causes: list[Cause]
    warnings: list[str]
    hints: list[str]
    gaps: list[str]
    resolution: list[str]
    given: Limits = field(default_factory=Limits)
    steps: int
    tokens: int
    top1_agreement: float
    statistics: Mapping[str, float]  # the two quantiles are rounded up, by at most a sixteenth

    @property
    def coverage(self) -> Coverage:
        return Coverage(rows=self.tokens, limits=sum(gate.name in _LIMITS for gate in self.gates))

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        counts = {name: getattr(self, name) for name in ("steps", "tokens", "top1_agreement")}
        title = f"Limits (over {self.tokens} tokens in {self.steps} steps)"
        parts = self._verdict_blocks(), self._cause_blocks(), self._gate_blocks(title), self._warning_blocks()
        return [Fields({**counts, **self.statistics}), *(block for part in parts for block in part)]


class RunningComparison:
    """Judges the logits of many training steps together, from 33 kB of totals on their device.

    `add` never waits for the device, and can be captured in a CUDA graph. `result` waits once. No logits are
    kept, so a failure names a step and a row, but no cause.

    Args:
        top_k: Over how many of each side's likeliest tokens the logprob gap is measured.
        skip: "ids", to accept rows that look like sorted top-k values.
        limits: The limits of `compare`. There is no baseline here, so for limits from a noise floor, give the
            `limits` of a comparison that had one. By default the less precise dtype picks a profile.
        **named_limits: Limits by name, such as `profile="bfloat16"` or `mean_kl=1e-4`.

    Examples:
        >>> running = lc.RunningComparison(profile="bfloat16")
        >>> for reference in 3 * torch.randn(4, 32, 1000):
        ...     running.add(reference.bfloat16(), reference)
        >>> result = running.result()
        >>> result.passed, result.steps, result.tokens
        (True, 4, 128)
    """

    def __init__(
        self, *, top_k: int = 20, skip: Skip = None, limits: Limits | None = None, **named_limits: Any
    ) -> None:
        self._limits = Limits.given(_LIMITS, limits, **named_limits)
        self._top_k = checked_top_k(top_k)
        self._skip = checked_skip(skip, ["ids"])
        self._dtypes: set[str] = set()
        self._vocab_size = 0
        # The sums; the value, step and row of the worst KL, gap and non-finite row; the bins' counts.
        self._state: Tensor | None = None

    @torch.no_grad()
    def add(self, actual: ops.LogitsLike, expected: ops.LogitsLike, *, mask: Tensor | None = None) -> None:
        """Add one step's logits to the totals.

        Args:
            actual: The logits under test: a tensor, shards or a `Logits`.
            expected: The reference's logits, on the same device.
            mask: A tensor on that device, in the logits' leading shape. Rows where it is 0 do not count.
        """
        p, q = ops.as_logits(expected), ops.as_logits(actual)
        *leading, vocab_size = p.shape
        if mask is not None and (
            not isinstance(mask, Tensor) or list(mask.shape) != leading or mask.device != p.device
        ):
            raise ValueError(f"mask must be a tensor of shape {leading} on {p.device}")
        sums, worst, bins = _parts(self._state_on(p.device))
        rtol = self._limits.get("logprob_rtol", 0.0)
        top_k, self._vocab_size = min(self._top_k, vocab_size), vocab_size
        rows = Columns.of(comparison_table(p, q, None, top_k, min(top_k, _STORED_TOKENS), rtol))
        if not len(rows.kl):
            return
        self._dtypes |= {dtype_name(p.dtype), dtype_name(q.dtype)}
        counted = torch.ones_like(rows.kl, dtype=torch.bool) if mask is None else mask.reshape(-1) != 0
        broken = counted & rows.kl.isnan()
        usable = counted ^ broken
        agrees = rows.p.top_ids[:, 0].view(torch.int32) == rows.q.top_ids[:, 0].view(torch.int32)
        terms = row_terms(
            rows.p._replace(top_ids=rows.p.top_ids.view(torch.int32)), None, rows.kl, vocab_size
        )
        kl, gap, *others = torch.stack([rows.kl, rows.logprob_gap, agrees, *terms]).where(usable, 0)

        largest, row = torch.stack([kl, gap, broken]).max(-1)
        found = torch.stack([largest.double(), sums[0].expand(3), row.double()], -1)
        worst.copy_(found.where(found[:, :1] > worst[:, :1], worst))
        sums[1:] += torch.stack([counted, broken, kl.isinf(), kl, *others]).sum(-1, dtype=torch.float64)
        sums[0] += 1
        # Whole numbers add up alike in any order.
        bins.index_add_(0, kl.abs().view(torch.int32) >> _DROPPED_BITS, usable.double())

    def reset(self) -> None:
        """Forget every step, without waiting. An `add` in a captured CUDA graph still works afterwards."""
        if self._state is not None:
            self._state.zero_()

    def result(self) -> RunningResult:
        """Judge the steps since the start, or since `reset`.

        Returns:
            A `Result` that also has `steps`, `tokens`, `top1_agreement` and `statistics`. That is a dict of
            the KL's mean, median, 99th percentile and maximum, and of the logprob gap. The median and the
            percentile come from a histogram, and are rounded up by at most a sixteenth.

        Raises:
            ValueError: No rows were added.
        """
        if self._state is None or not (state := self._state.cpu())[1]:
            raise ValueError("no rows were added, so there is nothing to compare")
        sums, worst, bins = _parts(state)
        total = dict(zip(_SUMS, sums.tolist(), strict=True))
        finite = total["tokens"] - total["non_finite_rows"]
        max_kl, gap, _ = worst[:, 0].tolist()
        quantiles = (min(_quantile(bins, share), max_kl) for share in (0.5, 0.99))
        values = (total["kl"] / finite, *quantiles, max_kl, gap) if finite else [math.nan] * len(STATISTICS)
        statistics = dict(zip(STATISTICS, values, strict=True))
        places = {
            name: f"step {step:.0f}, row {row:.0f}"
            for name, (value, step, row) in zip(
                ("max_kl", "logprob_gap", "non_finite_rows"), worst.tolist(), strict=True
            )
            if value
        }
        terms = Terms(*(total[name] for name in Terms._fields))
        limits = self._applied_limits(terms) if finite else {}
        gates = [
            Gate(name, statistics[name], limit, where=places.get(name))
            for name, limit in limits.items()
            if name in STATISTICS
        ]
        gates += scale_gates(terms, limits)
        gates += [
            Gate(name, int(total[name]), 0, where=places.get(name)) for name in _SUMS[2:4] if total[name]
        ]
        passed = all(gate.passed for gate in gates)
        return RunningResult(
            gates=gates,
            causes=[],
            warnings=[],
            gaps=list(of_any_logits(terms, self._vocab_size, self._top_k, self._skip)),
            resolution=[*smallest_fault(limits, terms, self._vocab_size), *self._limits.unmeasured(_LIMITS)],
            hints=[] if passed else ["No logits were kept. For the cause, give one step's to compare()."],
            given=self._limits,
            steps=int(total["steps"]),
            tokens=int(total["tokens"]),
            top1_agreement=total["agreeing"] / total["tokens"],
            statistics=statistics,
        )

    def _state_on(self, device: torch.device) -> Tensor:
        if self._state is None:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "every replay would clear the totals: call add() once before the capture, then reset()"
                )
            with torch.inference_mode(False):
                self._state = torch.zeros(len(_SUMS) + 9 + _BINS, dtype=torch.float64, device=device)
        if self._state.device != device:
            raise ValueError(f"the logits are on {device}, but earlier ones were on {self._state.device}")
        return self._state

    def _applied_limits(self, terms: Terms) -> dict[str, float]:
        fixed, profile = given_limits(self._limits), self._limits.profile
        if profile is not None or not fixed:
            fixed = profile_limits(profile or least_precise(self._dtypes), terms, self._dtypes) | fixed
        return {name: limit for name, limit in fixed.items() if limit < math.inf}


def _parts(state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sums, worst, bins = state.split([len(_SUMS), 9, _BINS])
    return sums, worst.view(3, 3), bins


def _quantile(bins: Tensor, share: float) -> float:
    """The upper edge of the bin that holds the nearest rank."""
    counts = bins.cumsum(0)
    index = (counts < (share * counts[-1]).ceil()).sum(dtype=torch.int32)
    edge = float(((index + 1 << _DROPPED_BITS) - 1).view(torch.float32))
    return math.inf if math.isnan(edge) else edge if index else 0.0
