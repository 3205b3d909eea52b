"""How much error rounding may cause, at the least."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

import numpy as np
import torch

from logitcheck.errors import InputError
from logitcheck.traces.facts import name_of
from logitcheck.traces.names import outwards, owner_of
from logitcheck.traces.recording import Call, Entry, Recording, Site, Value

# A little over the relative error of rounding once; for float32, of a long sum. From fine to coarse.
LEAST_FLOORS = {torch.float32: 2e-6, torch.float16: 2.5e-4, torch.bfloat16: 2e-3}

LARGEST_FLOOR = 0.25  # a few times this is the distance of unrelated values


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    least_floor: float
    # The floors of the modules that hold these tensors. A quantised weight's is measured. Infinity leaves a
    # module out of the float32 run, since its 16-bit tensor was not rounded as the reference's was.
    tensor_floors: Mapping[str, float] = field(default_factory=dict)
    skipped: Set[str] = frozenset()  # actual's modules that are not to be judged
    usual_gains: Mapping[str, np.ndarray] = field(default_factory=dict)  # of quantised modules, by `gains`

    @property
    def name(self) -> str:
        return name_of(self.dtype)

    @property
    def coarsest_floor(self) -> float:
        return max([self.least_floor, *filter(math.isfinite, self.tensor_floors.values())])

    def coarse_calls(self, recording: Recording) -> dict[Call, float]:
        """The calls whose own arithmetic is coarser than the rest, each with its floor."""
        unjudged = (call for call in recording.calls if call.is_rounding or call.module in self.skipped)
        floors = dict.fromkeys(unjudged, math.inf)
        called, by_module = {call.module for call in recording.calls}, dict[str, float]()
        for name, floor in self.tensor_floors.items():
            module = next(outer for outer in outwards(owner_of(name)) if outer in called)
            by_module[module] = max(floor, by_module.get(module, 0))
        return {call: by_module[call.module] for call in recording.calls if call.module in by_module} | floors

    def raised_floors(self, recording: Recording, patched: Set[Value]) -> dict[Site, float | np.ndarray]:
        """The sites that a coarse call's rounding reaches. It spreads until the reference is patched."""
        coarse, raised = self.coarse_calls(recording), dict[Site, float | np.ndarray]()
        by_module = {call.module: call for call in recording.calls}
        spreading: dict[Call, float] = {}  # within each of these calls
        for site, entry in recording.entries.items() if coarse else ():
            is_weight = site.edge == "weight"
            owners = (by_module[name] for name in outwards(owner_of(site.module)) if name in by_module)
            maker = next(owners) if is_weight else entry.maker
            # The gradient of a 16-bit tensor is rounded, whoever computes it.
            own = math.inf if entry.value.dtype.itemsize == 2 < self.dtype.itemsize else coarse.get(maker, 0)
            if floor := max(own, *(spreading.get(call, 0) for call in maker.outwards())):
                raised[site] = floor
                if entry.value not in patched and entry.value.dtype.is_floating_point and not is_weight:
                    scope = entry.call.caller or entry.call
                    spreading[scope] = max(floor, spreading.get(scope, 0))
        return raised | self._row_floors(recording, coarse)

    def _row_floors(self, recording: Recording, coarse: Mapping[Call, float]) -> dict[Site, np.ndarray]:
        given: dict[Call, Entry] = {}
        by_value: dict[Value, np.ndarray] = {}
        for site, entry in recording.entries.items() if self.usual_gains else ():
            if site.edge == "input":
                given.setdefault(entry.call, entry)
            elif (
                site.module in self.usual_gains and (found := gains(given.get(entry.call), entry)) is not None
            ):
                floor, growth = coarse[entry.call], (found / self.usual_gains[site.module]).max(1)
                by_value[entry.value] = (floor * growth).clip(floor, max(floor, LARGEST_FLOOR))
        return {site: by_value[one.value] for site, one in recording.entries.items() if one.value in by_value}


def gains(given: Entry | None, made: Entry | None) -> np.ndarray | None:
    """Each input row's norm and peak over its output's norm: what cancels an input keeps its error."""
    if not (
        given and made and given.value.dtype.is_floating_point and given.value.shape[0] == made.value.shape[0]
    ):
        return None
    rows, outputs = given.value.load().float(), made.value.load().float()
    sizes = torch.stack([rows.norm(dim=1), rows.abs().amax(1)], 1).cpu().clamp(min=1e-30)
    return (sizes / outputs.norm(dim=1, keepdim=True).cpu().clamp(min=1e-30)).nan_to_num(1).double().numpy()


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """float64 counts as float32."""
    return max(LEAST_FLOORS.keys() & {torch.float32, *dtypes}, key=LEAST_FLOORS.__getitem__)


def parsed_dtype(given: torch.dtype | str) -> torch.dtype:
    for dtype in LEAST_FLOORS:
        if given in (dtype, name_of(dtype)):
            return dtype
    raise InputError(f"precision must be float32, float16 or bfloat16, not {given!r}")
