"""What `check_weights` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from logitcheck.report.blocks import Block, Fields, Text, Verbosity, section
from logitcheck.report.text import counted, printable
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.result import Result

Kind = Literal["missing", "stale", "misplaced", "different"]

_SHOWN = 12


class WeightFault(NamedTuple):
    name: str  # in actual; for a missing weight, in expected
    expected_name: str | None
    kind: Kind
    words: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WeightsResult(Result):
    """Whether two sides hold the same weights.

    Attributes:
        faults: Each weight that does not agree, with its `name`, its `expected_name`, the `words` of the
            report, and a `kind`: "missing", "stale", "misplaced" or "different".
        count: How many of actual's tensors were compared.

    Examples:
        >>> lc.check_weights({"gain": torch.ones(8)}, {"gain": torch.ones(8), "bias": torch.zeros(8)}).missing
        ['bias']
    """

    faults: Sequence[WeightFault]
    count: int
    gates: Sequence[Gate]
    gaps: Sequence[str]
    resolution: Sequence[str]
    causes: Sequence[Cause] = ()
    warnings: Sequence[str] = ()
    hints: Sequence[str] = ()

    @property
    def missing(self) -> list[str]:
        """Expected's weights of which actual has nothing."""
        return self._named("missing")

    @property
    def stale(self) -> list[str]:
        """Actual's tensors that hold the values of `previous`."""
        return self._named("stale")

    @property
    def different(self) -> list[str]:
        """Actual's other tensors that are wrong."""
        return self._named("different", "misplaced")

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.count, 1)

    @property
    def headline(self) -> str:
        if self.status != "failed":
            return f"PASSED: all {counted(self.count, 'tensor')} agree" if self.passed else super().headline
        kinds = ", ".join(
            f"{count:,} {kind}" for kind, count in Counter(one.kind for one in self.faults).items()
        )
        return f"FAILED: the weights differ ({kinds})"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        shown = self.faults if verbosity == "verbose" else self.faults[:_SHOWN]
        lines = [printable(f"{one.name} {one.words}") for one in shown]
        lines += [f"And {len(self.faults) - len(shown):,} more"] * (len(shown) < len(self.faults))
        fields = Fields({"faults": [one._asdict() for one in self.faults], "count": self.count})
        return [
            fields,
            *self._verdict_blocks(),
            *section(Text(line, depth=1) for line in lines),
            *self._warning_blocks(),
        ]

    def _named(self, *kinds: Kind) -> list[str]:
        return list(dict.fromkeys(one.name for one in self.faults if one.kind in kinds))
