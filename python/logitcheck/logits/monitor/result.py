"""The verdict on a monitor's sums."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from logitcheck.logits.monitor.causes import diagnose, other_tokens, trainers_filter, wrong_values
from logitcheck.logits.monitor.history import FLOOR_RATIO, TOKENS_FOR_A_FLOOR, WorstSequence
from logitcheck.logits.monitor.totals import Totals, metrics_of
from logitcheck.report.blocks import Block, Fields, Text, Verbosity, section
from logitcheck.report.text import counted, number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import (
    MONITOR_DEFAULTS,
    MONITOR_LIMITS,
    MONITOR_SHARES,
    MONITOR_TESTS,
    PROFILES,
    Limits,
)
from logitcheck.verdict.result import Result

# The limits on logits that a metric estimates.
_METRIC_OF = {"mean_kl": "k3_kl", "logprob_gap": "logprob_abs_diff_max"}
LIMITS = (
    *MONITOR_LIMITS,
    *MONITOR_SHARES,
    *MONITOR_TESTS,
    "compared_values",
    "profile",
    *_METRIC_OF,
    "logprob_atol",
)
_HIGHER_IS_BETTER = "rollout_is_eff_sample_size"
# A limit from here on holds for any logprobs.
_NO_LIMIT = {"rollout_probs_diff_mean": 1.0, "rollout_probs_diff_max": 1.0, _HIGHER_IS_BETTER: 0.0}
_FROM_ONE = ("token_mult_prob_error", _HIGHER_IS_BETTER)
_SIGMAS, _LEAST_BIAS = 5, 2e-3
_COUNTED = {
    "non_finite_count": "with a NaN or infinite logprob",
    "sentinel_share": "with a sentinel such as -9999 for a logprob",
    "outside_support_share": "outside the trainer's support",
}


class Gathered(NamedTuple):
    """Of all ranks."""

    totals: Totals
    worst: list[WorstSequence]
    floor: float | None  # the mean gap of the run's first steps
    ranks: int


@dataclass(frozen=True, eq=False, repr=False)
class MonitorResult(Result):
    """The verdict on all the tokens that a monitor has seen. `metrics` are those of `compute`."""

    gates: list[Gate]
    causes: list[Cause]
    warnings: list[str]
    hints: list[str]
    metrics: dict[str, float]
    seen: int  # the tokens that the masks chose
    given: Limits = field(default_factory=Limits)
    gaps: list[str] = field(default_factory=list)
    resolution: list[str] = field(default_factory=list)
    worst: list[WorstSequence] = field(default_factory=list)

    @property
    def coverage(self) -> Coverage:
        tokens = int(self.metrics["token_count"])
        return Coverage(tokens, sum(gate.name in MONITOR_LIMITS for gate in self.gates), tokens / self.seen)

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        scope = counted(self.seen, "token")
        title = f"trainer and rollout logprobs {'differ' if self.failures else 'agree'}, over {scope}"
        checked = section((Text(self._in_words(gate), depth=1) for gate in self.gates), title)
        rest = [
            *self._cause_blocks(),
            *self._warning_blocks(),
            Fields({"metrics": self.metrics, "worst": [one._asdict() for one in self.worst]}),
        ]
        return [*self._verdict_blocks(), *checked, *rest]

    def _in_words(self, gate: Gate) -> str:
        bound = "least" if gate.at_least else "most"
        words = f"{gate.name} is {gate.value:.4g}; the {bound} allowed is {gate.limit:.4g}"
        if gate.name not in _COUNTED:
            return words
        count = int(self.metrics[gate.name.replace("_share", "_count")])
        return f"{counted(count, 'token')} {_COUNTED[gate.name]}: {words}"


def given_metric_limits(given: Limits) -> dict[str, float]:
    limits = {"k3_kl": PROFILES[given.profile]["mean_kl"]} if given.profile else {}
    limits |= {metric: given[name] for name, metric in _METRIC_OF.items() if name in given}
    return limits | {name: limit for name, limit in given.items() if name in MONITOR_LIMITS}


def metric_limits(given: Limits) -> dict[str, float]:
    """The limit on each metric, or the defaults."""
    limits = given_metric_limits(given)
    binding = {name: limit for name, limit in (limits or MONITOR_DEFAULTS).items() if _can_fail(name, limit)}
    if not binding:
        raise ValueError(
            f"no logprobs could break the limits on {', '.join(limits)}, so nothing would be checked"
        )
    return binding


def judge(
    gathered: Gathered, limits: dict[str, float], given: Limits, *, with_default_tests: bool
) -> MonitorResult:
    """With `with_default_tests`, weight_bias and floor_ratio apply even if `given` does not name them."""
    totals, worst, floor, ranks = gathered
    if not totals["chosen"]:
        raise ValueError("the monitor has seen no tokens, so there is nothing to check")
    metrics, causes, hints = metrics_of(totals), wrong_values(totals), list[str]()
    gates = [
        Gate(name, metrics[name], limit, at_least=name == _HIGHER_IS_BETTER, ideal=float(name in _FROM_ONE))
        for name, limit in limits.items()
        if totals["tokens"]
    ]
    counts = {"non_finite_count": int(totals["non_finite"]), "kinds_of_wrong_value": len(causes)}
    counts["other_tokens"] = int(totals["other_tokens"])
    tests = _tests(totals, metrics, floor, given)
    gates += [gate for gate in tests if gate.limit < math.inf and (with_default_tests or gate.name in given)]
    failed = {gate.name for gate in gates if not gate.passed}
    if counts["other_tokens"]:
        causes.append(other_tokens(totals))
    if failed and not causes:
        causes, hints = diagnose(totals, is_biased="weight_bias" in failed)
    if floor and "floor_ratio" in failed:
        hints.append(
            f"The run's first steps give a noise floor of {number(floor)} for the mean gap, which is now "
            f"{number(metrics['logprob_abs_diff_mean'])}. "
            "If the rollouts are stale on purpose, give floor_ratio=math.inf."
        )
    if failed or counts["other_tokens"]:
        places = (
            f"{one.sequence}{f' of rank {one.rank}' * (ranks > 1)} ({number(one.gap)})" for one in worst
        )
        hints += [f"The sequences of the largest mean gap are {', '.join(places)}."] if worst else []
    gates[:0] = [Gate(name, count, 0) for name, count in counts.items() if count]
    gates += [
        Gate(name, metrics[name], given.get(name, most))
        for name, most in MONITOR_SHARES.items()
        if metrics[name]
    ]
    # A wild gap, such as a shift, also throws tokens out of a filter.
    is_explained = any(cause.kind != "one-sided bias" for cause in causes)
    if not is_explained and any(gate.name == "outside_support_share" and not gate.passed for gate in gates):
        causes, hints = [trainers_filter(totals), *causes], []
    gaps = []
    if totals["tokens"] and not totals["rollout^2"] + totals["log_ratio^2"]:
        gaps.append(
            "Every logprob is 0 on both sides, as if never written. Give those of the model, from before any "
            "sampler that keeps one token."
        )
    resolution = [*_resolution(metrics, limits), *given.unmeasured(LIMITS)]
    return MonitorResult(
        gates, causes, [], hints, metrics, int(totals["chosen"]), given, gaps, resolution, worst
    )


def _tests(totals: Totals, metrics: dict[str, float], floor: float | None, given: Limits) -> Iterator[Gate]:
    """If the engine samples from the logprobs that it reports, the importance weights' mean is 1."""
    if (count := totals["tokens"]) >= TOKENS_FOR_A_FLOOR:
        bias = metrics["weight_bias"]
        error = math.sqrt(max(totals["square_weight"] / count - (1 + bias) * (1 + bias), 0) / count)
        # Where tokens are picked and not sampled, noise alone moves the mean by about its variance.
        limit = _SIGMAS * error + max(_LEAST_BIAS, 2 * metrics["k3_kl"])
        yield Gate("weight_bias", bias, given.get("weight_bias", 0 if math.isnan(limit) else limit))
        if floor:
            yield Gate(
                "floor_ratio",
                metrics["logprob_abs_diff_mean"] / floor,
                given.get("floor_ratio", FLOOR_RATIO),
            )


def _resolution(metrics: dict[str, float], limits: dict[str, float]) -> Iterator[str]:
    sizes = ", or ".join(f"{name} {limit:g}" for name, limit in limits.items())
    yield f"Only the sampled tokens are seen, and a fault shows from {sizes}."
    for name, words in _COUNTED.items():
        if count := int(metrics[name.replace("_share", "_count")]):
            yield f"The means leave out {counted(count, 'token')} {words}."


def _can_fail(name: str, limit: float) -> bool:
    return limit > _NO_LIMIT[name] if name == _HIGHER_IS_BETTER else limit < _NO_LIMIT.get(name, math.inf)
