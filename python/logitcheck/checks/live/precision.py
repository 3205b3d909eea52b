"""How much error rounding may cause, at the least."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from logitcheck.errors import InputError
from logitcheck.runners.models.insides import is_within, outwards

# A little over the relative error of rounding once; for float32, of a long sum. From fine to coarse.
LEAST_FLOORS = {torch.float32: 2e-6, torch.float16: 2.5e-4, torch.bfloat16: 2e-3}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    least_floor: float
    # Least floors for the modules that hold these weights, as quantised ones need.
    weight_floors: Mapping[str, float] = field(default_factory=dict)
    # Modules whose outputs were replaced, so that those around them need no such floor.
    put_right: frozenset[str] = frozenset()

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        return cls(dtype, LEAST_FLOORS[dtype])

    @property
    def name(self) -> str:
        return name_of(self.dtype)

    @property
    def coarsest_floor(self) -> float:
        return max([self.least_floor, *self.weight_floors.values()])

    def floor_of(self, module: str) -> float:
        reached = (
            floor
            for name, floor in self.weight_floors.items()
            if is_within(name, module)
            and not any(inner in self.put_right for inner in outwards(name) if len(inner) > len(module))
        )
        return max([self.least_floor, *reached])


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """float64 counts as float32."""
    return max({torch.float32, *dtypes} & LEAST_FLOORS.keys(), key=LEAST_FLOORS.__getitem__)


def parsed_dtype(given: torch.dtype | str) -> torch.dtype:
    for dtype in LEAST_FLOORS:
        if given in (dtype, name_of(dtype)):
            return dtype
    raise InputError(f"precision must be float32, float16 or bfloat16, not {given!r}")
