"""When a run's monitor is worth a `check_rollout`: once for each new alarm."""

import math
from collections.abc import Mapping
from typing import Any

from logitcheck.checks.rollout.result import RolloutResult
from logitcheck.logits.monitor import MismatchMonitor
from logitcheck.logits.monitor.result import LIMITS, MonitorResult, metric_limits
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.result import Result

_QUIET_STEPS = 20  # after which an alarm is a new one
_GROWTH = 1.5  # of a gap that was found to be rounding, before it is looked at again
_STALE_LIMITS = {"floor_ratio": math.inf, "rollout_probs_diff_mean": 0.5}


class Alarms:
    def __init__(self, limits: Mapping[str, Any]) -> None:
        self.monitor = MismatchMonitor()
        self._limits = Limits.given(LIMITS, None, **limits)
        self._stale_limits = Limits.given(LIMITS, None, **_STALE_LIMITS | dict(limits))
        metric_limits(self._limits)  # refused now, and not at the first step
        self._raised: set[str] = set()
        self._gap, self._quiet, self._was_rounding = 0.0, 0, False

    def end_step(
        self, group: Any, *, is_out_of_sync: bool, is_stale: bool
    ) -> tuple[MonitorResult | None, bool]:
        """The step's verdict, if it had tokens, and whether it is a new alarm."""
        result = self.monitor.step_result(group, self._stale_limits if is_stale else self._limits)
        if result is None:
            return None, False
        raised = {gate.name for gate in result.failures} | set(result.unseen[:1])
        if is_out_of_sync:
            raised.add("weights")
        self._quiet = 0 if raised else self._quiet + 1
        if self._quiet >= _QUIET_STEPS:
            self._raised = set()
        gap = result.metrics["logprob_abs_diff_mean"]
        has_grown = self._was_rounding and (gap > _GROWTH * self._gap or not raised <= self._raised)
        if is_new := bool(raised) and (not self._raised or has_grown):
            self._raised, self._gap = self._raised | raised, gap
        return result, is_new

    def note_report(self, report: Result) -> None:
        """An alarm that was only rounding is raised again if it grows."""
        self._was_rounding = report.status != "failed"


def summary(result: Result) -> str:
    headline = result.headline
    if isinstance(result, RolloutResult) and result.status != "incomplete":
        headline = result.finding
    lines = [f"{cause.kind}: {cause.message}" for cause in result.causes] or result.hints
    return "\n  ".join([headline, *lines])
