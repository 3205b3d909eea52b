"""Names for the places in a run at which a tensor is seen."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

Edge = Literal["input", "output", "weight"]
Event = Literal["overwrites", "detaches", "nan_in_padding"]  # an argument; its result; in its result


class Call(NamedTuple):
    """One call of a module, within one call of the model."""

    module: str
    repeat: int = 0
    caller: "Call | None" = None

    def outwards(self) -> Iterator["Call"]:
        """This call, its caller, and so on up to the model's."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.caller


class Site(NamedTuple):
    """Two runs of the same code pass the same sites."""

    module: str
    repeat: int
    edge: Edge
    slot: str  # which argument, output or weight
    is_gradient: bool = False

    @property
    def is_result(self) -> bool:
        """Whether the module made this tensor, as opposed to being given it."""
        return self.edge == "weight" or (self.edge == "output") != self.is_gradient


ROOT = Call("")
LOGITS = Site("", 0, "output", "logits")
