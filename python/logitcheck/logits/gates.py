"""Turning limits and measured errors into gates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from logitcheck.logits.measure import Setting
from logitcheck.logits.noise import USELESS_FLOOR, noise_limits
from logitcheck.logits.rows import Errors, Rows
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import PROFILES, STATISTICS, Limits, least_precise

_LEAST_COVERAGE = 0.02  # the ranges' own noise sets in below this
_LOGPROB_ACCURACY = 1e-5  # a relative tolerance alone would allow nothing for a logprob near 0


@dataclass(frozen=True)
class Rule:
    """The limit on each statistic, and where the limits came from."""

    limits: Mapping[str, float]
    profile: str | None
    noise_factor: float | None
    warnings: Sequence[str] = ()
    excused: Sequence[int] = ()  # of the usable rows


def choose_rule(limits: Limits, setting: Setting, usable: Rows, has_other_gates: bool) -> Rule:
    fixed, profile = {name: limits[name] for name in STATISTICS if name in limits}, limits.profile
    if limits.logprob_rtol is not None and profile is None:
        fixed.setdefault("logprob_gap", _LOGPROB_ACCURACY)
    if profile is None and not fixed and usable.baseline is None and not has_other_gates:
        profile = least_precise(setting.dtypes.values())
    if profile is not None:
        fixed = profile_limits(profile, usable) | fixed
    fixed = {name: limit for name, limit in fixed.items() if limit < math.inf}
    if usable.baseline is None:
        # A result's own limits name both, and hold its baseline's error as numbers.
        if limits.noise_factor is not None and limits.baseline_mean_kl is None:
            raise ValueError("noise_factor multiplies the error of a baseline, but no baseline was given")
        if limits.outlier_rows is not None and limits.baseline_mean_kl is None:
            raise ValueError("outlier_rows counts rows above a baseline's noise, but no baseline was given")
        if not fixed and not has_other_gates:
            raise ValueError("every limit is infinite, so nothing would be checked")
        return Rule(fixed, profile, None)
    noise, factor, warnings, excused = noise_limits(usable.errors, usable.baseline, limits)
    stricter = {name: limit for name, limit in fixed.items() if not limit > noise.get(name, math.inf)}
    return Rule(noise | stricter, profile, factor, warnings, excused)


def profile_limits(profile: str, usable: Rows) -> dict[str, float]:
    limits = dict(PROFILES[profile])
    if usable.covered_mass is not None and len(usable.covered_mass):
        # A bound sees noise and bugs alike only on the mass it covers, so the limit shrinks with it.
        limits["mean_kl"] *= max(float(usable.covered_mass.mean()), _LEAST_COVERAGE)
    return limits


def error_gates(errors: Errors, limits: Mapping[str, float]) -> list[Gate]:
    return [Gate(name, value, limits[name]) for name, value in errors.statistics.items() if name in limits]


def standing_gates(tokens: int, usable: Rows, limits: Limits) -> list[Gate]:
    """The gates that apply whatever the other limits. The first two are listed only when they fail."""
    counts = {
        "non_finite_rows": tokens - usable.counted.numel(),
        "infinite_kl_rows": int(np.count_nonzero(np.isinf(usable.errors.kl.numpy()))),
    }
    gates = [Gate(name, count, 0) for name, count in counts.items() if count]
    if usable.baseline is not None and len(usable.counted):
        floor = usable.baseline.statistics["mean_kl"]
        gates.append(Gate("baseline_mean_kl", floor, limits.get("baseline_mean_kl", USELESS_FLOOR)))
    return gates
