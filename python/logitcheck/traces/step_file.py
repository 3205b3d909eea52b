"""A rank's step as JSON, which names the tensors of the trace's file."""

from collections.abc import Callable
from functools import cache
from typing import Any

from logitcheck.traces.facts import Facts
from logitcheck.traces.ranks import Cut, Held
from logitcheck.traces.recording import Recording
from logitcheck.traces.step import RankStep, WeightHistory

_PLAIN: tuple[str, ...] = ("rank", "backward_passes", "differentiated", "loss", "has_updated", "optimizer")
_PLAIN += ("has_later_steps", "is_longer", "clips_elsewhere")
_BUFFERS = ("buffers", "buffers_after")
_HELD = ("before", "computed", "unclipped", "gradient", "after")


def step_as_json(step: RankStep, name_of: Callable[[Held], str]) -> dict[str, Any]:
    @cache
    def held(one: Held | None) -> list[Any] | None:
        return None if one is None else [name_of(one), one.cuts, one.summands, one.divisor]

    def history(one: WeightHistory) -> dict[str, Any]:
        state = {key: held(value) for key, value in one.state.items()}
        return vars(one) | {name: held(getattr(one, name)) for name in _HELD} | {"state": state}

    return {name: getattr(step, name) for name in _PLAIN} | {
        "weights": {name: history(one) for name, one in step.weights.items()},
        **{key: {name: held(one) for name, one in getattr(step, key).items()} for key in _BUFFERS},
    }


def step_from_json(
    data: dict[str, Any], facts: Facts, recordings: list[Recording], named: Callable[[str], Held]
) -> RankStep:
    def held(one: list[Any]) -> Held:
        name, cuts, summands, divisor = one
        return named(name)._replace(cuts=_cuts(cuts), summands=tuple(summands), divisor=divisor)

    def history(one: dict[str, Any]) -> WeightHistory:
        read: dict[str, Any] = {name: one[name] and held(one[name]) for name in _HELD} | {
            "shape": tuple(one["shape"]),
            "cuts_in_use": _cuts(one["cuts_in_use"]),
            "state": {key: held(value) for key, value in one["state"].items()},
        }
        return WeightHistory(**one | read)

    buffers: dict[str, Any] = {key: {name: held(one) for name, one in data[key].items()} for key in _BUFFERS}
    return RankStep(
        facts=facts,
        recordings=recordings,
        weights={name: history(one) for name, one in data["weights"].items()},
        **buffers | {name: data[name] for name in _PLAIN},
    )


def _cuts(data: list[list[int]]) -> tuple[Cut, ...]:
    return tuple(Cut(*map(int, one)) for one in data)
