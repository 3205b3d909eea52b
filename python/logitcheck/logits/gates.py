"""Turning limits and measured errors into gates."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from logitcheck.logits.edges import edge_bias
from logitcheck.logits.measure import Setting
from logitcheck.logits.noise import noise_limits
from logitcheck.logits.rows import Edges, Errors, Rows
from logitcheck.logits.terms import ENTROPY_ACCURACY, Scale, Terms, rounding_kl, summed_terms
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import PROFILES, STATISTICS, USELESS_FLOOR, Limits, least_precise
from logitcheck.verdict.noise import NOISE_FACTOR, allowance

MOST_EDGE_BIAS = 0.25
# Rounding a constant or two, such as a head's scale, moves every logit by up to this share of itself.
_SCALE_LIMITS = {"float16": 2**-9, "bfloat16": 2**-7}
_FLAT_SHARE = 0.1  # of expected's KL from uniform: an error a third as large as the logits' spread
_LEAST_COVERAGE = 0.02  # of expected's mass on known tokens; below it, the ranges' own noise takes over
_LOGPROB_ACCURACY = 1e-5  # a relative tolerance alone would allow nothing for a logprob near 0


@dataclass(frozen=True)
class ChosenLimits:
    """The limit on each statistic, and where the limits came from."""

    limits: Mapping[str, float]
    profile: str | None
    noise_factor: float | None
    warnings: Sequence[str] = ()
    excused: Sequence[int] = ()  # the outliers that were allowed, as indices into the usable rows


def choose_limits(
    limits: Limits, setting: Setting, usable: Rows, sums: Terms, has_other_gates: bool
) -> ChosenLimits:
    fixed, profile = given_limits(limits), limits.profile
    if profile is None and not fixed and usable.baseline is None and not has_other_gates:
        profile = least_precise(setting.dtypes.values())
    if profile is not None:
        raw = [dtype for side, dtype in setting.dtypes.items() if side not in (*setting.lists, "baseline")]
        fitted = profile_limits(profile, sums, raw, usable.covered_mass)
        if setting.lists and sums.rows:  # a server's reply often has a handful of rows, whose mean is luck
            fitted["mean_kl"] *= allowance("bulk", int(sums.rows), "kl")
        fixed = fitted | fixed
    if usable.baseline is not None:
        fixed = _scale_limit_of_baseline(limits, setting, usable) | fixed
    fixed = {name: limit for name, limit in fixed.items() if limit < math.inf}
    if usable.baseline is None:
        # Limits taken from a result have baseline_mean_kl, and already hold its baseline's error as numbers.
        if limits.noise_factor is not None and limits.baseline_mean_kl is None:
            raise ValueError("noise_factor multiplies the error of a baseline, but no baseline was given")
        if limits.outlier_rows is not None and limits.baseline_mean_kl is None:
            raise ValueError("outlier_rows counts rows above a baseline's noise, but no baseline was given")
        if not any(name in fixed for name in STATISTICS) and not (has_other_gates or limits.scale_error):
            raise ValueError("every limit is infinite, so nothing would be checked")
        return ChosenLimits(fixed, profile, None)
    noise, factor, warnings, excused = noise_limits(usable.errors, usable.baseline, limits)
    stricter = {name: limit for name, limit in fixed.items() if not limit > noise.get(name, math.inf)}
    return ChosenLimits(noise | stricter, profile, factor, warnings, excused)


def given_limits(limits: Limits) -> dict[str, float]:
    """Those that the caller gave as numbers."""
    fixed = {name: limits[name] for name in (*STATISTICS, "scale_error") if name in limits}
    if limits.logprob_rtol is not None and limits.profile is None:
        fixed.setdefault("logprob_gap", _LOGPROB_ACCURACY)
    return fixed


def profile_limits(
    profile: str, sums: Terms, dtypes: Collection[str] = (), covered_mass: Tensor | None = None
) -> dict[str, float]:
    """A profile's limits, fitted to these logits. `dtypes` are those of the sides that hold raw logits."""
    limits = dict(PROFILES[profile])
    if not sums.rows:
        return limits
    if not math.isnan(sharpness := sums.sharpness / sums.rows):
        limits["mean_kl"] = min(limits["mean_kl"], max(_FLAT_SHARE * sharpness, ENTROPY_ACCURACY))
    share = 1.0 if covered_mass is None else max(float(covered_mass.mean()), _LEAST_COVERAGE)
    if profile in _SCALE_LIMITS:
        limits["scale_error"] = _SCALE_LIMITS[profile]
        if dtypes and least_precise(dtypes) == profile:
            needed = NOISE_FACTOR * min(rounding_kl(sums, profile), USELESS_FLOOR)
            limits["mean_kl"] = max(limits["mean_kl"], needed)
            limits["max_kl"] = max(limits["max_kl"], needed * allowance("worst", int(sums.rows), "kl"))
    # A bound sees noise and bugs alike only on the mass it covers, so the limit shrinks with it.
    return limits | {"mean_kl": share * limits["mean_kl"]}


def _scale_limit_of_baseline(limits: Limits, setting: Setting, usable: Rows) -> dict[str, float]:
    """Only where the baseline's noise is rounding: runs that were trained apart differ in scale as well."""
    dtype = setting.dtypes["baseline"]
    if dtype not in _SCALE_LIMITS or setting.dtypes["expected"] != "float32":
        return {}
    assert usable.against_baseline is not None
    assert usable.baseline is not None
    kl = None if setting.is_lower_bound else usable.baseline.kl
    own = Scale.of(summed_terms(usable.against_baseline, kl, setting.vocab_size)).least_error
    return {"scale_error": _SCALE_LIMITS[dtype] + math.sqrt(limits.get("noise_factor", NOISE_FACTOR)) * own}


def error_gates(errors: Errors, limits: Mapping[str, float]) -> list[Gate]:
    return [Gate(name, value, limits[name]) for name, value in errors.statistics.items() if name in limits]


def scale_gates(sums: Terms, limits: Mapping[str, float]) -> list[Gate]:
    """A temperature moves every row the same way, so it shows far below the noise of one row."""
    if "scale_error" not in limits:
        return []
    return [Gate("scale_error", Scale.of(sums).least_error, limits["scale_error"])]


def edge_gates(edges: Edges | None, limits: Limits) -> list[Gate]:
    """The share of the rows in which one side's filter is the wider, beyond what chance gives."""
    if edges is None or not edges.is_moved.any():
        return []
    return [Gate("edge_bias", edge_bias(edges)[1], limits.get("edge_bias", MOST_EDGE_BIAS))]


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
