"""What a replay finds at each of the reference's sites."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from logitcheck.replay.links import Counterpart, Link
from logitcheck.replay.routing import Selection
from logitcheck.traces.recording import Call, Entry, Site

Key = tuple[int, Site]  # with the number of the step
# A "pooled" row counts as no smaller than the mean row. Indices are equal or not, and are never scored.
Kind = Literal["tokens", "pooled", "logits", "indices", "choice"]


@dataclass(eq=False)
class Point:
    """One of the reference's tensors at one site."""

    step: int
    site: Site
    call: Call
    shape: tuple[int, int]
    kind: Kind
    is_per_token: bool
    counterpart: Counterpart | None = None
    entry: Entry | None = None  # of the counterpart's, the one that answers for the error
    errors: np.ndarray | None = None  # for each row, if it was compared
    patch: Callable[[], Tensor] | None = None  # gives the rows that the reference went on with
    own: Callable[[], Tensor] | None = None  # gives the reference's own, if they were kept
    first: "Point | None" = None  # where this very tensor was seen before
    # An output, or the gradient of an input or a weight: it is judged whatever it holds.
    is_final: bool = False
    origin: int = 0  # for a weight, which of the equal ones in expected it was compared with
    sample: np.ndarray | None = None  # of a tensor without a counterpart
    guess: Link | None = None  # at such a tensor's counterpart
    selection: Selection | None = None
    remark: str = ""  # on a difference that is not one of values
    key: Key = field(init=False)

    def __post_init__(self) -> None:
        self.key = self.step, self.site

    def again_at(self, site: Site, call: Call) -> "Point":
        """For the same tensor, unchanged, at a later site."""
        point = object.__new__(Point)  # `replace` takes six times as long
        vars(point).update(vars(self), site=site, call=call, first=self, key=(self.step, site))
        return point

    @property
    def maker(self) -> Call:
        return self.site.maker(self.call)


@dataclass(frozen=True)
class Plan:
    """How a replay departs from the plain rule, which patches whatever is near."""

    always_patched: Mapping[Site, Link] = field(default_factory=dict)  # however far off they are
    never_patched: Set[Site] = frozenset()
    overwritten: Mapping[Site, Site] = field(default_factory=dict)  # arguments, with what actual left in them
    choices: Mapping[Key, Tensor] = field(default_factory=dict)  # that actual made, and does not show
    substitutes: Mapping[str, Tensor] = field(default_factory=dict)  # for the reference's weights
    may_patch: Callable[[Point], bool] | None = None
    stored_stride: int = 1  # between the columns of the reference's values that are kept
    stop_at: Key | None = None
    stop_after: int = 0  # so many points later
