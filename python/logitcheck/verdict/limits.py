"""What a check may be asked to hold to. docs/limits.md has the measurements behind the defaults."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# From strictest to loosest.
PROFILES: Mapping[str, Mapping[str, float]] = {
    "float32": {"mean_kl": 1e-8, "max_kl": 1e-6, "logprob_gap": 5e-3},
    "float16": {"mean_kl": 1e-4, "max_kl": 5e-3, "logprob_gap": 0.3},
    "bfloat16": {"mean_kl": 5e-3, "max_kl": 0.25, "logprob_gap": 2.5},
    "relaxed": {"mean_kl": 3e-2, "max_kl": 1.0, "logprob_gap": 5.0},
}
USELESS_FLOOR = 5e-2  # a mean KL that would excuse almost anything
DEFAULT_REL_DIFF = 1e-3
MONITOR_DEFAULTS = {"k3_kl": 5e-3, "rollout_probs_diff_mean": 0.01, "token_mult_prob_error": 1.05}
MONITOR_SHARES = {"outside_support_share": 0.01, "sentinel_share": 0.0}  # these apply beside any others
MONITOR_TESTS = ("weight_bias", "floor_ratio")  # among the defaults, with limits that are measured
COVERAGE_DEFAULTS = {"compared_values": 0.5, "cut_mass": 1e-3}

# The names that each kind of check measures.
STATISTICS = ("mean_kl", "median_kl", "p99_kl", "max_kl", "logprob_gap")
LOGIT_LIMITS = (
    *("profile", *STATISTICS, "logprob_atol", "logprob_rtol", "noise_factor", "baseline_mean_kl"),
    *("outlier_rows", "mean_target_gap", "scale_error", "edge_bias", "compared_values"),
)
RAW_LOGIT_LIMITS = ("logit_atol", "logit_rtol")
MONITOR_LIMITS = (
    *("kl", "k3_kl", "chi2_token", "rollout_probs_diff_mean", "rollout_probs_diff_max"),
    *("rollout_is_eff_sample_size", "token_mult_prob_error", "gen_kl_error", "policy_kl_error"),
    *("logprob_abs_diff_mean", "logprob_abs_diff_max", "train_rollout_logprob_abs_diff"),
    *("sequence_kl", "sequence_k3_kl"),
)
_NAMES = (
    *LOGIT_LIMITS,
    *RAW_LOGIT_LIMITS,
    "rel_diff",
    *MONITOR_LIMITS,
    *MONITOR_SHARES,
    *MONITOR_TESTS,
    *COVERAGE_DEFAULTS,
)
# Gates whose limits cannot be changed. They are accepted at these values, so `result.limits` can be reused.
_FIXED = {"compared_rows": 1, "applied_limits": 1} | dict.fromkeys(
    ("non_finite_rows", "infinite_kl_rows", "non_finite_count", "kinds_of_wrong_value", "other_tokens"), 0
)


class Limits(dict[str, Any]):
    """Limits by name, for any check: `Limits(mean_kl=1e-4)`.

    A check applies those that it can measure, and its report lists the others. This is a dict, so
    `**limits` and `json.dumps(limits)` work.

    Args:
        **given: The limits, whose names are on the manual's page about limits. None means not given, and
            infinity turns one of a profile's limits off.

    Raises:
        TypeError: If a name is unknown, or a limit is not a number.
        ValueError: If a limit is negative, or the profile is unknown.

    Examples:
        >>> logits = torch.randn(32, 100)
        >>> lc.compare(logits.bfloat16(), logits, limits=lc.Limits(mean_kl=1e-4)).limits
        {'mean_kl': 0.0001}
    """

    def __init__(self, **given: Any) -> None:
        given = {name: value for name, value in given.items() if (name, value) not in _FIXED.items()}
        _refuse_unknown(given, _NAMES)
        self.update({_key(name): _checked(name, x) for name, x in given.items() if x is not None})

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(f"there is no limit called {name!r}")
        return self.get(_key(name))

    @classmethod
    def applied(cls, limits: Mapping[str, Any]) -> "Limits":
        """A result's limits, which may include those of gates that its caller added."""
        found = cls()
        found.update(limits)
        return found

    @classmethod
    def given(cls, known: Collection[str], limits: Mapping[str, Any] | None, **keywords: Any) -> "Limits":
        """A check's `limits=` argument and keywords as one value. The check measures the `known` names."""
        _refuse_unknown([name for name in keywords if name not in _FIXED], known)
        if not isinstance(limits, Mapping | None):
            raise TypeError(f"limits must be a logitcheck.Limits, not {type(limits).__name__}")
        if isinstance(limits, Limits):
            limits = {name: value for name, value in limits.items() if name in _NAMES}
        found = cls.applied(cls(**limits or {}) | cls(**keywords))
        if found and not any(name in known for name in found):
            raise ValueError(f"this check measures none of the limits given ({', '.join(found)})")
        return found

    def unmeasured(self, known: Collection[str]) -> list[str]:
        """A sentence, if a check that measures the `known` names leaves any of these out."""
        names = ", ".join(name for name in self if name not in known)
        return [f"This check cannot measure {names}, so no such limit was applied."] if names else []


def least_precise(dtype_names: Iterable[str]) -> str:
    """The one whose profile is loosest."""
    return max(dtype_names, key=list(PROFILES).index)


def _key(name: str) -> str:
    return "logprob_gap" if name == "logprob_atol" else name  # a limit is kept under its gate's name


def _refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    """A misspelt limit that was ignored would be a check that never runs."""
    for name in given:
        if name not in known:
            if close := difflib.get_close_matches(name, set(known)):
                raise TypeError(f"unknown limit {name!r}; did you mean {' or '.join(map(repr, close))}?")
            nearest = ", ".join(difflib.get_close_matches(name, set(known), cutoff=0))
            raise TypeError(
                f"unknown limit {name!r}; the nearest names are {nearest}, and the manual's page on limits "
                "has them all"
            )


def _checked(name: str, value: Any) -> Any:
    if name == "profile":
        if value not in list(PROFILES):
            raise ValueError(f"unknown profile {value!r}; the profiles are {', '.join(PROFILES)}")
        return value
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    if value == math.inf and name in ("logprob_rtol", "noise_factor"):
        raise ValueError(f"{name} must be finite")
    return float(value)
