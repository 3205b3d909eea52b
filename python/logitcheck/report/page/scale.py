"""A logarithmic axis that also has a place for 0, NaN and infinity."""

import math
from collections.abc import Iterable

_MOST_DECADES = 16
_MOST_TICKS = 7
_APART = 0.09  # of the axis, for each end's values that have no logarithm


class LogScale:
    """Maps the values that it was made from to the range from 0 to 1."""

    def __init__(self, values: Iterable[float | None]) -> None:
        known = [value for value in values if value is not None]
        logs = [math.log10(value) for value in known if 0 < value < math.inf] or [0.0]
        self._high = math.floor(max(logs)) + 1
        self._low = max(math.floor(min(logs)), self._high - _MOST_DECADES)
        self._start = _APART * any(value < 10.0**self._low for value in known)
        self._lowest = "≈ 0" if min(logs) < self._low else "0"
        self._end = 1 - _APART * any(not value < math.inf for value in known)

    def __call__(self, value: float) -> float:
        if not value < math.inf:
            return 1.0
        return self._at(math.log10(value)) if value >= 10.0**self._low else 0.0

    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self._high - self._low + 1) / _MOST_TICKS)
        ticks = [(self._at(power), power_of_ten(power)) for power in range(self._high, self._low - 1, -step)]
        return ticks + [(0.0, self._lowest)] * (self._start > 0) + [(1.0, "NaN, ∞")] * (self._end < 1)

    def _at(self, power: float) -> float:
        return self._start + (self._end - self._start) * (power - self._low) / (self._high - self._low)


def power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if -1 <= power <= 2 else f"1e{power}"
