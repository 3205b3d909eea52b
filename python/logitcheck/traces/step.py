"""What one rank did in a training step: plain data."""

from dataclasses import dataclass, field
from typing import Literal

from logitcheck.traces.facts import Facts
from logitcheck.traces.ranks import Cut, Held
from logitcheck.traces.recording import Recording

# What was wrong with a gradient when a backward pass began. "stale": it was there before the first pass.
Mishap = Literal["stale", "dropped", "clipped"]


@dataclass(eq=False)
class WeightHistory:
    """A rank's piece of one weight, and of its gradient, through the step."""

    before: Held
    shape: tuple[int, ...]  # of the whole, if it is a DTensor
    names: list[str]  # several if it is tied
    is_trained: bool
    cuts_in_use: tuple[Cut, ...] = ()  # fewer than it is stored with, if FSDP gathers it
    computed: Held | None = None  # a sketch of the sum of what the backward passes gave it here
    computed_squares: float = 0.0  # the sum of the squares of each pass's own sketch
    unclipped: Held | None = None  # the gradient, if it was written to after a norm was taken
    gradient: Held | None = None  # as the update found it, or as the step left it
    after: Held | None = None  # None if it is unchanged
    mishaps: list[Mishap] = field(default_factory=list)
    state: dict[str, Held] = field(default_factory=dict)  # what the optimizer kept from earlier steps


@dataclass(eq=False)
class RankStep:
    rank: int
    facts: Facts
    recordings: list[Recording] = field(default_factory=list)
    weights: dict[str, WeightHistory] = field(default_factory=dict)
    buffers: dict[str, Held] = field(default_factory=dict)  # as the step found them
    buffers_after: dict[str, Held] = field(default_factory=dict)  # those that it changed
    backward_passes: int = 0
    differentiated: list[float] = field(default_factory=list)  # the scalars that those began at
    loss: float | None = None  # that the step returned
    has_updated: bool = False
    optimizer: str = ""  # its class
    has_later_steps: bool = False  # which were not recorded
    is_longer: bool = False  # those belong to the step that is to be judged, and not to a loop around it
    clips_elsewhere: bool = False  # it takes a norm, and steps an optimizer on copies that were not watched
