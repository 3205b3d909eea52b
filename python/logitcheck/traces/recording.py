"""What a trace holds about one call of a model: plain data, which any runner can make."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from logitcheck.traces.layout import Grid
from logitcheck.traces.ranks import Held, Spread

# "choice": the indices that a top-k picked. "overwritten": an argument that the call wrote to.
Edge = Literal["input", "output", "choice", "overwritten", "weight"]


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a model, as it is asked for."""

    arguments: dict[str | int, Any]  # a number is a position
    grid: Grid | None = None
    use_cache: bool = False
    is_continued: bool = False  # from the cache that the step before left
    needs_loss: bool = False  # the next token's cross-entropy stands in if the model computes none
    needs_positions: bool = False  # its position ids are not those that a model would assume
    is_second: bool = False  # it is first made once unwatched, to show what one call leaves for the next
    order: Tensor | None = None  # in which the cache's sequences are put first, as beam search does


class Line(NamedTuple):
    file: str
    number: int
    function: int  # the line on which its function begins


@dataclass(eq=False)
class Call:
    """One call of a module. The model's own has the name "" and no caller."""

    module: str
    repeat: int = 0
    caller: "Call | None" = None
    lines: tuple[Line, ...] = ()  # from which it was called, innermost first
    body: Line | None = None  # the start of its `forward`
    is_rounding: bool = False  # its own code made a 16-bit tensor in a run that was widened to float32
    is_detaching: bool = False  # it was given a tensor with a gradient, and returned one without
    has_nan_in_padding: bool = False

    def outwards(self) -> Iterator["Call"]:
        """This call, its caller, and so on up to the model's."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.caller


class Site(NamedTuple):
    """A place at which a tensor is seen. Two runs of the same code pass the same sites."""

    module: str
    repeat: int
    edge: Edge
    slot: str  # which argument, output, choice or weight
    is_gradient: bool = False

    @property
    def is_result(self) -> bool:
        """Whether the module made this tensor, as opposed to being given it."""
        return self.edge not in ("input", "output") or (self.edge == "output") != self.is_gradient

    def maker(self, call: Call) -> Call:
        """A module answers for its results, and its caller for what it is given."""
        return call if self.is_result else call.caller or call

    @property
    def gradient(self) -> "Site":
        return Site(*self[:4], True)

    @property
    def forward(self) -> "Site":
        return Site(*self[:4], False)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor as a matrix. One value may pass several sites."""

    shape: tuple[int, int]
    dtype: torch.dtype
    is_per_token: bool
    load: Callable[[], Tensor]  # what it gives must not be written to
    piece: Held | None = None  # the tensor as it stood on this rank, where that was kept
    spread: Spread | None = None  # over the ranks, of a DTensor


@dataclass(eq=False, slots=True)
class Entry:
    """A value at one site."""

    site: Site
    call: Call
    value: Value
    shape: tuple[int, ...] = ()  # of the tensor, as it stood here
    operation: int | None = None  # the one that made the value

    @property
    def maker(self) -> Call:
        return self.site.maker(self.call)


class Operation(NamedTuple):
    call: Call
    lines: tuple[Line, ...]  # innermost first, up to the module's `forward`
    inputs: tuple[int, ...]  # the operations that made its arguments
    size: int  # of its result; 0 stands for the backward function of a custom kernel


@dataclass(eq=False)
class Recording:
    step: Step
    entries: dict[Site, Entry] = field(default_factory=dict)  # in the order in which they were computed
    calls: list[Call] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    samples: Tensor | None = None  # a few elements of each operation's result
    has_weight_gradients: bool = False
    frozen: Sequence[str] = ()  # the weights whose gradients were not asked for
    is_training: bool = False
    autocast: torch.dtype | None = None
    products: torch.dtype | None = None  # whose digits float32 products keep, as under TF32
    unused: Sequence[str] = ()  # the weights that neither this call nor an earlier one has used
    obstacle: str = ""  # why no reference can be run on this call
    is_partial: bool = False  # a submodule was called by itself, and the model's own call is made up
    is_graph: bool = False  # each call is one node of a graph, with its result alone
    is_random: bool = False  # random numbers were drawn in training mode

    def outputs(self) -> dict[str, Entry]:
        """What the model returned, by name."""
        found = self.entries.items()
        return {site.slot: one for site, one in found if site == Site("", 0, "output", site.slot)}

    @property
    def has_gradients(self) -> bool:
        return any(entry.site.gradient in self.entries for entry in self.outputs().values())
