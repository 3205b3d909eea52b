"""What a comparison may be asked to hold to. docs/limits.md has the measurements behind the numbers."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

# From strictest to loosest.
PROFILES: Mapping[str, Mapping[str, float]] = {
    "float32": {"mean_kl": 1e-8, "max_kl": 1e-6, "logprob_atol": 5e-3},
    "float16": {"mean_kl": 1e-4, "max_kl": 5e-3, "logprob_atol": 0.3},
    "bfloat16": {"mean_kl": 5e-3, "max_kl": 0.25, "logprob_atol": 2.5},
    "relaxed": {"mean_kl": 3e-2, "max_kl": 1.0, "logprob_atol": 5.0},
}
_LOGPROB_ACCURACY = 1e-5  # a relative tolerance alone would allow nothing for a logprob near 0


@dataclass(frozen=True)
class Limits:
    """The caller's limits. None means not given."""

    profile: str | None = None
    mean_kl: float | None = None
    p99_kl: float | None = None
    max_kl: float | None = None
    logprob_atol: float | None = None
    logprob_rtol: float | None = None
    noise_factor: float | None = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Limits":
        refuse_unknown_limits(given, [field.name for field in fields(Limits)])
        profile = given.get("profile")
        if profile is not None and profile not in list(PROFILES):
            raise ValueError(f"unknown profile {profile!r}; the profiles are {', '.join(PROFILES)}")
        numbers = {
            name: checked_limit(name, value)
            for name, value in given.items()
            if name != "profile" and value is not None
        }
        for name in ("logprob_rtol", "noise_factor"):
            if numbers.get(name) == math.inf:
                raise ValueError(f"{name} must be finite")
        return Limits(profile, **numbers)

    def numbers(self) -> dict[str, float]:
        """The fixed limits that were given as numbers, under the names that profiles use."""
        names = ("mean_kl", "p99_kl", "max_kl", "logprob_atol")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.logprob_rtol is not None and self.profile is None:
            given.setdefault("logprob_atol", _LOGPROB_ACCURACY)
        return given


def least_precise(dtype_names: Iterable[str]) -> str:
    """The one whose profile is loosest."""
    return max(dtype_names, key=list(PROFILES).index)


def refuse_unknown_limits(given: Collection[str], known: Collection[str]) -> None:
    """A misspelt limit that was ignored would be a check that never runs."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise TypeError(f"unknown limit {name!r}{hint}; the limits are {', '.join(known)}")


def checked_limit(name: str, value: Any) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return float(value)
