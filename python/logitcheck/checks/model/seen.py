"""What the probes have shown of the two models so far."""

import math
from dataclasses import dataclass, field

from logitcheck.checks.model.probes.probe import Probe
from logitcheck.replay.outcome import Replay
from logitcheck.traces.recording import Step


@dataclass
class Seen:
    probes: set[str] = field(default_factory=set)  # by name
    first_step: Step | None = None
    actual_modules: set[str] = field(default_factory=set)  # that ran
    expected_modules: set[str] = field(default_factory=set)
    unused: set[str] | None = None  # actual's weights that no probe has used
    departed: set[str] = field(default_factory=set)  # actual's modules whose output is not their namesake's
    rounding: dict[str, None] = field(default_factory=dict)  # modules that round to 16 bits in any case
    unpaired_outputs: dict[str, None] = field(default_factory=dict)  # expected's
    finest_floors: dict[str, float] = field(default_factory=dict)  # of each of actual's modules
    other_choices: int = 0  # near ties at which actual chose otherwise than the reference
    longest: int = 0  # in tokens
    furthest: int = 0  # the highest position

    def add(self, probe: Probe, replay: Replay) -> None:
        self.probes.add(probe.name)
        self.first_step = self.first_step or probe.reference_steps[0]
        self.unpaired_outputs |= dict.fromkeys(replay.run.unpaired_outputs)
        for recording in (search.recording for search in replay.run.searches):
            self.actual_modules |= {call.module for call in recording.calls}
            self.rounding |= dict.fromkeys(call.module for call in recording.calls if call.is_rounding)
            self.unused = set(recording.unused).intersection(
                recording.unused if self.unused is None else self.unused
            )
            if grid := recording.step.grid:
                self.longest = max(self.longest, grid.past + grid.places.shape[1])
                self.furthest = max(self.furthest, int(grid.positions.max()))
        for point in replay.points:
            self.expected_modules.add(point.site.module)
            is_output = point.site.edge == "output" and not point.site.is_gradient
            namesake = (
                replay.run.searches[point.step].namesake(point.site, point.shape) if is_output else None
            )
            if namesake and namesake.values[0] not in replay.verified:
                self.departed.add(namesake.entries[0].site.module)
            if point.selection and point.patch and point.errors is not None:
                self.other_choices += int((point.errors > 0).sum())
            if point.entry and point.key in replay.scores and not point.site.is_gradient:
                name, floor = point.entry.maker.module, replay.scores[point.key].shares[1]
                self.finest_floors[name] = min(floor or math.inf, self.finest_floors.get(name, math.inf))
