"""What is wrong with a step, and the words that all phases share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from logitcheck.replay.noise import Score
from logitcheck.replay.ranks.placement import Placement
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.ranks.tokens import divisors
from logitcheck.report.text import number, printable
from logitcheck.traces.names import owner_of

Phase = Literal["data", "forward", "loss", "backward", "reduce", "clip", "update"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_SAME_FACTOR = 0.02


@dataclass(frozen=True)
class StepFault:
    phase: Phase
    finding: str  # it completes "FAILED (phase): "
    details: Sequence[str] = ()
    cause: str | None = None  # the kind of explanation, if one was tried and held
    rank: int | None = None
    module: str | None = None  # as that rank calls it
    expected_module: str | None = None
    weight: str | None = None
    ratio: float = math.inf  # of the error to the noise


def at_weight(fault: StepFault, placement: Placement, name: str | None = None) -> StepFault:
    """The fault, placed in a rank's piece of expected's weight `name`."""
    modules = owner_of(placement.name), owner_of(name or placement.overlaps[0].name)
    return replace(
        fault, rank=placement.rank, module=modules[0], expected_module=modules[1], weight=placement.name
    )


def module_words(name: str) -> str:
    return printable(name) or "the model"


def rank_words(ranks: Iterable[int]) -> str:
    *first, last = found = sorted(set(ranks))
    if len(found) > 6:
        return f"{len(found)} ranks from {found[0]} to {last}"
    return f"ranks {', '.join(map(str, first))} and {last}" if first else f"rank {last}"


def capitalised(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]


def error_words(score: Score, rank: int) -> str:
    if not math.isfinite(score.error):
        return f"On rank {rank} it holds NaN or an infinity, or expected's does."
    times = f", which is {number(score.ratio)} times its rounding noise" * math.isfinite(score.ratio)
    return f"On rank {rank} its relative error is {number(score.error)}{times}."


def is_about(value: float, wanted: float) -> bool:
    return abs(value - wanted) <= _SAME_FACTOR * abs(wanted)


def count_behind(factor: float, sharding: Sharding) -> str | None:
    """The count in the job, such as the world size, that equals this factor or its reciprocal."""
    size = max(factor, 1 / factor) if factor > 0 else 0
    ranks, batches = sharding.ranks, max(step.backward_passes for step in sharding.steps)
    counts = {
        ranks * batches: "the world size times the number of micro-batches",
        ranks * ranks: "the world size, twice",
        **dict.fromkeys(divisors(ranks), "the size of a group of ranks"),
        batches: "the number of micro-batches",
        ranks: "the world size" + ", or the number of micro-batches" * (batches == ranks),
    }
    return next((words for count, words in counts.items() if count > 1 and is_about(size, count)), None)


def factor_words(factor: float, sharding: Sharding) -> str:
    if factor <= 0:
        return f"{number(factor)} times expected's"
    size, count = max(factor, 1 / factor), count_behind(factor, sharding)
    times = (
        f"{round(size) if count else float(f'{size:.4g}'):g} times too {'large' if factor > 1 else 'small'}"
    )
    return f"{times}: {count}" if count else times
