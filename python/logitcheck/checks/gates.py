"""Turning limits and measured errors into gates, and noticing when a pass would mean little."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from logitcheck.checks.measure import Setting
from logitcheck.checks.rows import Errors, Rows
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import PROFILES, STATISTICS, Limits, least_precise

_ENOUGH_ROWS, _MANY_ROWS = 16, 128
_NOISE_FACTOR, _NOISE_FACTOR_ON_FEW_ROWS = 3.0, 4.0
_FLAT_ENTROPY = 0.9  # of log(V)
_LOW_COVERAGE = 0.5
_LEAST_COVERAGE = 0.02  # the ranges' own noise sets in below this
_LARGE_FLOOR = 5e-3
_USELESS_FLOOR = 5e-2
# Two maxima over heavy-tailed noise differ far more than two means do.
_PER_TOKEN_HEADROOM = 4.0
# A baseline at expected's own precision repeats much of its rounding, which lowers the median most.
_MEDIAN_HEADROOM = 2.0
_MOST_PER_TOKEN_KL = 1.0
_LOGPROB_ACCURACY = 1e-5  # a relative tolerance alone would allow nothing for a logprob near 0
# A float32 baseline may happen to match expected far better than other correct runs do, or bit for bit.
_LEAST_NOISE_LIMITS = {"mean_kl": 1e-9, "median_kl": 1e-9, "max_kl": 1e-7, "logprob_gap": 1.5e-3}


@dataclass(frozen=True)
class Rule:
    """The limit on each statistic, and where the limits came from."""

    limits: Mapping[str, float]
    profile: str | None
    noise_factor: float | None


def statistics(errors: Errors) -> dict[str, float]:
    kl = errors.kl.numpy()
    if not len(kl):
        return dict.fromkeys(STATISTICS, math.nan)
    # By nearest rank, which takes infinities.
    quantiles = np.quantile(kl, (0.5, 0.99, 1), method="inverted_cdf")
    values = kl.mean(dtype=np.float64), *quantiles, errors.logprob_gap.max()
    return dict(zip(STATISTICS, map(float, values), strict=True))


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
        if not fixed and not has_other_gates:
            raise ValueError("every limit is infinite, so nothing would be checked")
        return Rule(fixed, profile, None)
    factor = limits.noise_factor
    if factor is None:
        factor = _NOISE_FACTOR if len(usable.counted) >= _MANY_ROWS else _NOISE_FACTOR_ON_FEW_ROWS
    noise = _noise_limits(usable.baseline, factor)
    stricter = {name: limit for name, limit in fixed.items() if not limit > noise.get(name, math.inf)}
    return Rule(noise | stricter, profile, factor)


def profile_limits(profile: str, usable: Rows) -> dict[str, float]:
    limits = dict(PROFILES[profile])
    if usable.covered_mass is not None and len(usable.covered_mass):
        # A bound sees noise and bugs alike only on the mass it covers, so the limit shrinks with it.
        limits["mean_kl"] *= max(float(usable.covered_mass.mean()), _LEAST_COVERAGE)
    return limits


def error_gates(errors: Errors, limits: Mapping[str, float]) -> list[Gate]:
    return [Gate(name, value, limits[name]) for name, value in statistics(errors).items() if name in limits]


def standing_gates(rows: Rows, usable: Rows, limits: Limits) -> list[Gate]:
    """The gates that apply whatever the other limits. The first two are listed only when they fail."""
    counts = {
        "non_finite_rows": int(rows.counted.sum()) - len(usable.counted),
        "infinite_kl_rows": int(usable.errors.kl.isinf().sum()),
    }
    gates = [Gate(name, count, 0) for name, count in counts.items() if count]
    if usable.baseline is not None and len(usable.counted):
        floor = float(usable.baseline.kl.double().mean())
        gates.append(Gate("baseline_mean_kl", floor, limits.get("baseline_mean_kl", _USELESS_FLOOR)))
    return gates


def blind_spots(setting: Setting, usable: Rows) -> list[str]:
    count = len(usable.counted)
    if not count:
        return []
    found = []
    if count < _ENOUGH_ROWS:
        found.append(f"A verdict on {counted(count, 'token')} is unsteady: use at least {_ENOUGH_ROWS}.")
    entropy, uniform = float(usable.expected.entropy.mean()), math.log(setting.vocab_size or math.inf)
    if entropy >= _FLAT_ENTROPY * uniform:
        found.append(
            f"Expected is nearly flat (entropy {entropy:.2f} of {uniform:.2f} nats), as an untrained model "
            "is. That hides most bugs: use trained weights or real text."
        )
    if usable.covered_mass is not None and (covered := float(usable.covered_mass.mean())) < _LOW_COVERAGE:
        found.append(
            f"The tokens that both sides know hold only {covered:.1%} of the mass, so the true KL may be "
            "far above this bound. A larger top_k sees more."
        )
    if usable.baseline is not None:
        floor = float(usable.baseline.kl.double().mean())
        if floor > _USELESS_FLOOR:
            found.append(
                f"The baseline is itself far from expected (mean KL {floor:.2g}) and would excuse almost "
                "anything, so it cannot give a pass. Check that it is the same model on the same input."
            )
        elif floor > _LARGE_FLOOR:
            found.append(f"The noise floor is large (mean KL {floor:.2g}): a bug of that size would pass.")
        elif floor == 0:
            found.append(
                "The baseline equals expected, so it measures no noise and only float32 rounding passes. "
                "Use a trusted run that rounds differently."
            )
    return found


def _noise_limits(baseline: Errors, factor: float) -> dict[str, float]:
    floor = statistics(baseline)
    limits = {
        "mean_kl": factor * floor["mean_kl"],
        "max_kl": min(factor * _PER_TOKEN_HEADROOM * floor["max_kl"], _MOST_PER_TOKEN_KL),
        "logprob_gap": factor * floor["logprob_gap"],
    }
    if len(baseline.kl) >= _ENOUGH_ROWS:
        # One wild row in the baseline lifts its mean, but not its median.
        limits["median_kl"] = factor * _MEDIAN_HEADROOM * floor["median_kl"]
    return {name: max(limit, _LEAST_NOISE_LIMITS[name]) for name, limit in limits.items()}
