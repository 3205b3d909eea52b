"""Watching the gap between a trainer's and a rollout engine's logprobs for the sampled tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from logitcheck.report.blocks import Block, Fields, Text, Verbosity, section
from logitcheck.report.text import counted, number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import MONITOR_DEFAULTS, MONITOR_LIMITS, PROFILES, Limits
from logitcheck.verdict.result import Result

# The limits on logits that a metric estimates.
_METRIC_OF = {"mean_kl": "k3_kl", "logprob_gap": "logprob_abs_diff_max"}
_LIMITS = (*MONITOR_LIMITS, "profile", *_METRIC_OF, "logprob_atol")
_HIGHER_IS_BETTER = "rollout_is_eff_sample_size"
_SHIFTS = (-2, -1, 1, 2)
_MOST_LEFT_BY_SHIFT = 0.2
_ONE_SIDED = 0.9
_TOKENS_FOR_A_CAUSE = 8


@dataclass(frozen=True, eq=False, repr=False)
class MonitorResult(Result):
    """The verdict on all the tokens that a monitor has seen. `metrics` are those of `compute`."""

    gates: list[Gate]
    causes: list[Cause]
    warnings: list[str]
    hints: list[str]
    metrics: dict[str, float]

    @property
    def coverage(self) -> Coverage:
        return Coverage(int(self.metrics["token_count"]), sum(gate.limit < math.inf for gate in self.gates))

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        tokens = counted(int(self.metrics["token_count"] + self.metrics["non_finite_count"]), "token")
        title = f"trainer and rollout logprobs {'agree' if self.passed else 'differ'}, over {tokens}"
        checked = section((Text(_in_words(gate), depth=1) for gate in self.gates), title)
        rest = [*self._cause_blocks(), *self._warning_blocks(), Fields({"metrics": self.metrics})]
        return [*self._verdict_blocks(), *checked, *rest]


class MismatchMonitor:
    """Accumulates how far a trainer's logprobs are from the rollout engine's. See docs/monitor.md.

    It keeps float64 sums and counts on the inputs' device, so the metrics do not depend on how the
    sequences are split into micro-batches or over ranks.
    """

    def __init__(self) -> None:
        self._totals: tuple[Tensor, Tensor] | None = None  # sums and maxima

    def reset(self) -> None:
        """Forget everything seen so far."""
        self._totals = None

    @torch.no_grad()
    def update(self, trainer_logprobs: Tensor, rollout_logprobs: Tensor, mask: Tensor | None = None) -> None:
        """Add whole sequences `[..., positions]`, without waiting for the device.

        `mask` is True (or 1) for the tokens that count, and may select none.
        """
        mask = torch.ones_like(trainer_logprobs, dtype=torch.bool) if mask is None else mask
        _check_batch(trainer_logprobs, rollout_logprobs, mask)
        if not mask.numel():
            return
        sums, maxima = (
            torch.stack(list(totals.values())) for totals in _totals(trainer_logprobs, rollout_logprobs, mask)
        )
        if self._totals is not None:
            sums, maxima = self._totals[0] + sums, torch.maximum(self._totals[1], maxima)
        self._totals = sums, maxima

    def compute(self, group: "dist.ProcessGroup | None" = None) -> dict[str, float]:
        """The metrics as plain floats, for any logger. Means over no tokens are NaN.

        With a `group`, every rank in it must call this, and all get the metrics of all their tokens.
        Tokens with a non-finite logprob are left out of the means and counted in `non_finite_count`.
        """
        return _metrics(self._gathered(group))

    def result(
        self, group: "dist.ProcessGroup | None" = None, *, limits: Limits | None = None, **named_limits: Any
    ) -> MonitorResult:
        """The verdict: no metric is past its limit, and every logprob was finite.

        Limits take the metrics' names and bound their size, except that `rollout_is_eff_sample_size` is a
        least value. With none given, the defaults in docs/monitor.md apply.
        """
        given = Limits.given(_LIMITS, limits, **named_limits)
        bounds = {"k3_kl": PROFILES[given.profile]["mean_kl"]} if given.profile else {}
        bounds |= {metric: given[name] for name, metric in _METRIC_OF.items() if name in given}
        bounds |= {name: limit for name, limit in given.items() if name in MONITOR_LIMITS}
        totals = self._gathered(group)
        metrics = _metrics(totals)
        if not totals["tokens"] + totals["non_finite"]:
            raise ValueError("the monitor has seen no tokens, so there is nothing to check")
        gates = [
            Gate(name, metrics[name], limit, at_least=name == _HIGHER_IS_BETTER)
            for name, limit in (bounds or MONITOR_DEFAULTS).items()
            if totals["tokens"]
        ]
        causes, hints = ([], []) if all(gate.passed for gate in gates) else _diagnose(totals)
        if totals["non_finite"]:
            gates.insert(0, Gate("non_finite_count", int(totals["non_finite"]), 0))
        return MonitorResult(gates, causes, given.unmeasured(_LIMITS), hints, metrics)

    def check(self, group: "dist.ProcessGroup | None" = None, **limits: Any) -> dict[str, float]:
        """Raise an AssertionError with the report unless `result` passes. Returns the metrics."""
        __tracebackhide__ = True
        result = self.result(group, **limits)
        if not result.passed:
            raise AssertionError(str(result))
        return result.metrics

    def _gathered(self, group: "dist.ProcessGroup | None") -> dict[str, float]:
        names = list(_zeros())
        state = torch.cat(self._totals) if self._totals else torch.zeros(len(names), dtype=torch.float64)
        states = [state]
        if group is not None:
            # A rank that saw no tokens has no device of its own, and NCCL takes no CPU tensors.
            state = state.cuda() if dist.get_backend(group) == "nccl" else state.cpu()
            states = [torch.empty_like(state) for _ in range(dist.get_world_size(group))]
            dist.all_gather(states, state, group=group)
        by_name = zip(names, torch.stack(states, 1).tolist(), strict=True)
        totals = {name: max(values) if name.startswith("max_") else sum(values) for name, values in by_name}
        if totals["stray_mask"]:
            raise ValueError("a mask given to update held values other than 0 and 1")
        return totals


def _check_batch(trainer: Tensor, rollout: Tensor, mask: Tensor) -> None:
    for name, tensor in (("trainer_logprobs", trainer), ("rollout_logprobs", rollout), ("mask", mask)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if name != "mask" and not tensor.is_floating_point():
            raise TypeError(f"{name} must hold floats, not {tensor.dtype}")
        if tensor.shape != trainer.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but trainer_logprobs has {list(trainer.shape)}"
            )
        if tensor.device != trainer.device:
            raise ValueError(f"{name} is on {tensor.device}, but trainer_logprobs is on {trainer.device}")


def _k3(log_ratio: Tensor) -> Tensor:
    return (log_ratio.expm1() - log_ratio).clamp(min=0)


def _totals(trainer: Tensor, rollout: Tensor, mask: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """One batch's sums and maxima. Dead tokens get a log-ratio of 0, which adds nothing to any of them."""
    trainer, rollout, mask = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (trainer, rollout, mask))
    chosen = mask != 0
    live = chosen & trainer.isfinite() & rollout.isfinite()
    trainer, rollout = trainer.double().where(live, 0), rollout.double().where(live, 0)
    log_ratio = trainer - rollout
    gap, k3, prob_gap = log_ratio.abs(), _k3(log_ratio), (trainer.exp() - rollout.exp()).abs()
    lengths = live.sum(-1, keepdim=True)
    share = lengths.clamp(min=1).double().reciprocal()
    terms = {
        "tokens": live,
        "sequences": lengths > 0,
        "non_finite": chosen & ~live,
        "stray_mask": chosen & (mask != 1),
        "log_ratio": log_ratio,
        "gap": gap,
        "prob_gap": prob_gap,
        "k3": k3,
        "reverse_k3": _k3(-log_ratio),
        "excess_error": gap.expm1(),
        "excess_square": (2 * log_ratio).expm1(),
        "weight": log_ratio.exp() * live,
        "square_weight": (2 * log_ratio).exp() * live,
        "sequence_log_ratio": log_ratio * share,
        "sequence_gap": gap * share,
        "sequence_k3": k3 * share,
        "above": log_ratio > 0,
        "below": log_ratio < 0,
    }
    for by in _SHIFTS:
        mine, theirs = slice(abs(by), None), slice(None, -abs(by))
        if by < 0:
            mine, theirs = theirs, mine
        both = live[:, mine] & live[:, theirs]
        terms[f"pairs {by}"] = both
        terms[f"gap {by}"] = (trainer[:, mine] - rollout[:, theirs]).abs() * both
    sums = {name: term.sum(dtype=torch.float64) for name, term in terms.items()}
    return sums, {"max_gap": gap.amax(), "max_prob_gap": prob_gap.amax()}


def _zeros() -> dict[str, float]:
    """The totals of no tokens, in the order in which they are kept."""
    nothing = torch.zeros(1, device="cpu")
    sums, maxima = _totals(nothing, nothing, nothing)
    return dict.fromkeys([*sums, *maxima], 0.0)


def _metrics(totals: Mapping[str, float]) -> dict[str, float]:
    def mean(name: str, over: str = "tokens") -> float:
        return totals[name] / totals[over] if totals[over] else math.nan

    return {
        "token_count": totals["tokens"],
        "sequence_count": totals["sequences"],
        "non_finite_count": totals["non_finite"],
        "kl": -mean("log_ratio"),
        "k3_kl": mean("k3"),
        "chi2_token": mean("excess_square"),
        "rollout_probs_diff_mean": mean("prob_gap"),
        "rollout_probs_diff_max": totals["max_prob_gap"] if totals["tokens"] else math.nan,
        "rollout_is_eff_sample_size": mean("weight") * mean("weight", "square_weight"),
        "token_mult_prob_error": 1 + mean("excess_error"),
        "gen_kl_error": mean("k3"),
        "policy_kl_error": mean("reverse_k3"),
        "logprob_abs_diff_mean": mean("gap"),
        "logprob_abs_diff_max": totals["max_gap"] if totals["tokens"] else math.nan,
        "train_rollout_logprob_abs_diff": mean("sequence_gap", "sequences"),
        "sequence_kl": -mean("sequence_log_ratio", "sequences"),
        "sequence_k3_kl": mean("sequence_k3", "sequences"),
    }


def _in_words(gate: Gate) -> str:
    if gate.name == "non_finite_count":
        return f"{counted(int(gate.value), 'token')} with a NaN or infinite logprob"
    bound = "least" if gate.at_least else "most"
    return f"{gate.name} is {gate.value:.4g}; the {bound} allowed is {gate.limit:g}"


def _diagnose(totals: Mapping[str, float]) -> tuple[list[Cause], list[str]]:
    gap = totals["gap"] / totals["tokens"]
    enough = max(_TOKENS_FOR_A_CAUSE, totals["tokens"] / 4)
    shifted = {
        by: totals[f"gap {by}"] / totals[f"pairs {by}"] for by in _SHIFTS if totals[f"pairs {by}"] >= enough
    }
    by = min(shifted, key=shifted.__getitem__, default=0)
    if by and shifted[by] < _MOST_LEFT_BY_SHIFT * gap:
        message = (
            f"the trainer's logprobs are {counted(abs(by), 'position')} {'late' if by > 0 else 'early'}; "
            f"undoing that takes the mean gap from {number(gap)} to {number(shifted[by])}. Check the labels."
        )
        return [Cause("shift", message, {"shift": by, "gap_before": gap, "gap_after": shifted[by]})], []
    lower = totals["log_ratio"] < 0
    agreeing, differing = totals["below" if lower else "above"], totals["below"] + totals["above"]
    if abs(totals["log_ratio"]) >= _ONE_SIDED * totals["gap"] and agreeing >= max(
        _TOKENS_FOR_A_CAUSE, _ONE_SIDED**2 * differing
    ):
        message = (
            f"the {'rollout' if lower else 'trainer'}'s logprob is the higher one for "
            f"{agreeing / differing:.0%} of the tokens that differ. Top-p or top-k renormalisation on that "
            "side alone does this, as does a lower temperature with greedy sampling."
        )
        return [Cause("one-sided bias", message, {"share": agreeing / differing})], []
    return [], [
        "This is neither a shift nor a one-sided bias. Check that both sides apply the same temperature, "
        "scale and softcap, and compare their logits on one batch with logitcheck.compare."
    ]
