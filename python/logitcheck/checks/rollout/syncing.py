"""Which step an engine's weights are from. A sketch, a few elements of each, is stored at every step."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.rollout.check import check_rollout
from logitcheck.checks.rollout.result import RolloutResult
from logitcheck.checks.weights.naming import covering, layer_of
from logitcheck.replay.precision import coarsest
from logitcheck.report.text import printable, some_of
from logitcheck.traces.visibility import weights_of
from logitcheck.verdict.gate import Cause

_ROWS, _COLUMNS, _STEPS = 8, 64, 64
_LOOKED_AT_EVERY = 8  # steps; stale weights that matter raise the monitor's alarm at once


class WeightSketches:
    def __init__(self) -> None:
        self._first: list[tuple[int, Tensor]] = []  # which a weight that was never synced still has
        self._recent: deque[tuple[int, Tensor]] = deque(maxlen=_STEPS)
        self._count = 0

    @torch.no_grad()
    def add(self, step: int, model: nn.Module, engine: nn.Module | None) -> bool:
        """Stores a sketch. At the second call and some later ones, it tells if the engine is out of sync."""
        ours = weights_of(model)
        sketch = _sketch(ours)
        (self._recent if self._first else self._first).append((step, sketch))
        self._count += 1
        theirs = weights_of(engine) if engine and self._count % _LOOKED_AT_EVERY == 2 else {}
        if engine is model or any(
            name not in theirs or theirs[name].shape != one.shape for name, one in ours.items()
        ):
            return False
        return not _are_alike(
            sketch,
            _sketch({name: theirs[name] for name in ours}),
            coarsest(one.dtype for one in theirs.values()),
        )

    @torch.no_grad()
    def check(
        self, model: nn.Module, engine: nn.Module | None, *arguments: Any, **options: Any
    ) -> RolloutResult:
        """`check_rollout`, with what the engine holds as the earlier weights."""
        held = (
            {name: (values, step) for name, values, step in self._out_of_sync(model, engine)}
            if engine
            else {}
        )
        result = check_rollout(
            model, *arguments, previous={name: one for name, (one, _) in held.items()} or None, **options
        )
        fresh = [name for name, one in weights_of(model).items() if name not in held and one.ndim > 1]
        causes = [
            _dated(one, held, covering(held, fresh) if fresh else []) if one.kind == "stale_weights" else one
            for one in result.causes
        ]
        return replace(result, causes=causes)

    def _past(self, model: nn.Module) -> Iterator[tuple[str, Tensor, list[tuple[int, Tensor]]]]:
        """Each weight with its sketches, the latest first."""
        start = 0
        for name, weight in weights_of(model).items():
            shape = _elements(weight).shape
            own, start = slice(start, start + shape.numel()), start + shape.numel()
            yield (
                name,
                weight,
                [(step, sketch[own].view(shape)) for step, sketch in reversed([*self._first, *self._recent])],
            )

    def _out_of_sync(self, model: nn.Module, engine: nn.Module) -> Iterator[tuple[str, Tensor, int | None]]:
        theirs = weights_of(engine)
        for name, weight, past in self._past(model):
            is_namesake = name in theirs and theirs[name].shape == weight.shape
            candidates = (
                [theirs[name]]
                if is_namesake
                else [one for other, one in theirs.items() if layer_of(other) == layer_of(name)]
            )
            found = (
                (part, step)
                for step, sketch in past
                for one in candidates
                if (part := _part(one, weight, sketch)) is not None
            )
            values, step = next(found, (theirs[name] if is_namesake else weight, None))
            if not _are_alike(weight, values, coarsest([weight.dtype, values.dtype])):
                yield name, values, None if step == past[0][0] else step


def _elements(weight: Tensor) -> Tensor:
    if weight.ndim < 2:
        return weight.reshape(-1, 1)[:: max(weight.numel() // _COLUMNS, 1)]
    rows = weight if weight.ndim == 2 else weight.flatten(0, -2)
    return rows[:: max(rows.shape[0] // _ROWS, 1), :_COLUMNS]


def _sketch(weights: Mapping[str, Tensor]) -> Tensor:
    device = next(iter(weights.values())).device
    return torch.cat([_elements(one).flatten().to(device) for one in weights.values()])


def _part(held: Tensor, weight: Tensor, sketch: Tensor) -> Tensor | None:
    """The rows of `held`, which may be fused, that have this sketch of `weight`."""
    if held.ndim != weight.ndim or held.shape[1:] != weight.shape[1:] or not weight.ndim:
        return None
    dtype = coarsest([held.dtype, weight.dtype])
    firsts = held.reshape(len(held), -1)[: max(len(held) - len(weight) + 1, 0), 0]
    parts = (
        held[at : at + len(weight)]
        for at in (firsts.to(dtype) == sketch[0, 0].to(held.device, dtype)).nonzero()[:, 0].tolist()
    )
    return next((one for one in parts if _are_alike(sketch, _elements(one), dtype)), None)


def _are_alike(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(ours.to(dtype), theirs.to(ours.device, dtype))


def _dated(cause: Cause, held: Mapping[str, tuple[Tensor, int | None]], places: list[str]) -> Cause:
    """Names every module that is out of sync, also one whose effect is too small to show in the logprobs."""
    steps = {step for _, step in held.values() if step is not None}
    whose = some_of(list(map(printable, places))) or "the whole model"
    evidence = cause.evidence | {"modules": places or [""]}
    if not steps:
        return Cause(
            "weights",
            f"{whose}: the engine's weights are not the trainer's, nor those of a recent step.",
            evidence,
        )
    verb, when = "has" if len(places) < 2 else "have", f"step {min(steps)}" + " and later" * (len(steps) > 1)
    return Cause(cause.kind, f"{whose} still {verb} the weights of {when}.", evidence | {"step": min(steps)})
