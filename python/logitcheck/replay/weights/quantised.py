"""The noise floors of quantised modules, and whether their weights are only rounded.

A module's real weights are read by giving it rows of an identity matrix. They are held against expected's,
with a plain round-to-nearest at the same number of bits as the trusted run.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.matching import row_errors, spread_places
from logitcheck.replay.precision import LARGEST_FLOOR, gains
from logitcheck.replay.weights.dequantised import Dequantised
from logitcheck.replay.weights.differences import WeightDifference
from logitcheck.replay.weights.pairing import Pairing
from logitcheck.replay.weights.rounding import rounded, rounding_fault
from logitcheck.runners.runner import Runner
from logitcheck.traces.facts import BLOCKS, Quantised
from logitcheck.traces.names import outwards, owner_of
from logitcheck.traces.recording import Entry, Recording
from logitcheck.verdict.noise import rms

_SAMPLED_LINES = 128
_UNRELATED = 0.7  # a relative error; two bits give about 0.5
_FOUR_BITS = range(14, 17)  # levels, in a byte each


class Quantisation:
    """`first` is a call of actual. `floors` are by the name of a weight in each module."""

    def __init__(self, actual: Runner, pairing: Pairing, first: Recording, given: float | None) -> None:
        self._actual, self._pairing, self._first = actual, pairing, first
        self.floors: dict[str, float] = {}
        self.usual_gains: dict[str, np.ndarray] = {}
        self.faults: list[WeightDifference] = []
        self.unread: list[str] = []  # modules whose floor is that of a round-to-nearest
        self._replaced = {name: one.detach() for name, one in pairing.unused().items() if one.ndim > 1}
        # With scales folded into earlier layers, as AWQ does, the weights are not meant to be expected's.
        self._is_smoothed = any(pair.namesake and not pair.origins for pair in pairing.pairs.values())
        called, stored = {call.module for call in first.calls}, defaultdict(list)
        for name, one in actual.facts.quantised.items():
            is_weight = self._replaced or one.kind == "dynamic"  # or else it is a table of integers
            if is_weight and not one.kind.startswith(BLOCKS):
                owners = outwards(owner_of(name))
                is_idle = owners[0] not in called and not owners[0].rpartition(".")[2].startswith("_")
                stored[owners[0] if is_idle else next(one for one in owners if one in called)].append(one)
        self.blocks = Dequantised(actual, pairing)
        self.modules = list(stored)
        self.faults += self.blocks.faults
        self.floors |= self.blocks.floors
        self.unread += map(owner_of, self.blocks.floors)
        for module, tensors in stored.items():
            self.floors[f"{module}.weight".lstrip(".")] = given or self._floor(module, max(tensors))

    def _floor(self, module: str, stored: Quantised) -> float:
        given, made = (self._entry(module, edge) for edge in ("input", "output"))
        if (found := gains(given, made)) is not None:
            self.usual_gains[module] = np.median(found, 0)
        rows = given.value.load().cpu() if given else None
        if given and rows is not None and rows.is_floating_point():
            rows = rows.reshape(-1, given.shape[-1])
        is_readable = rows is not None and made is not None and not self._is_smoothed
        floor = self._read_floor(module, stored, rows) if is_readable else None  # type: ignore[arg-type]
        if floor is None:
            self.unread.append(module)
            floor = self._usual_floor(stored)
        if rows is None or not rows.is_floating_point():
            return floor
        measured = self._nonlinearity(module, rows)
        # The coarsest rounding of an input is by one scale for all tokens. It counts only if it shows.
        per_row = measured is None and stored.kind != "dynamic"
        coarse = rounded(rows.float(), 7 if stored.kind == "dynamic" else 8, per_row=per_row)
        most = min(rms(row_errors(coarse, rows.float())), LARGEST_FLOOR)
        return math.hypot(floor, most if measured is None else min(measured, most))

    def _read_floor(self, module: str, stored: Quantised, rows: Tensor) -> float | None:
        if not self._replaced:
            return 0.0
        ours, theirs, size = self._read(module, rows) or (None, None, 0)
        if ours is None or theirs is None:
            return None
        errors = row_errors(ours, theirs, pooled=True)
        plain = _plainly_rounded(theirs, stored, 8 * stored.size / size)
        if rms(errors) > _UNRELATED:
            return None
        if words := rounding_fault(ours, theirs, plain):
            self.faults.append(WeightDifference(name := f"{module}.weight", words[0], f"{name} {words[1]}"))
            return rms(row_errors(plain, theirs, pooled=True))
        if not rows.is_floating_point() or (outputs := self._actual.call_module(module, rows)) is None:
            return rms(errors)
        # A layer may nearly cancel its input, and does not cancel the error.
        spread = (ours - theirs).square().mean().sqrt() * math.sqrt(outputs.shape[-1])
        shares = spread * rows.float().norm(dim=1) / outputs.float().norm(dim=1).clamp(min=1e-30)
        return max(rms(errors), float(shares.median()))

    def _read(self, module: str, rows: Tensor) -> tuple[Tensor, Tensor, int] | None:
        """Some columns of the module's weight, the same of expected's nearest, and that one's size."""
        if not rows.is_floating_point():  # an embedding
            picked = rows.flatten().unique()[:_SAMPLED_LINES]
            ours, width = self._actual.call_module(module, picked), None
        else:
            width = rows.shape[1]
            picked = torch.from_numpy(spread_places(width, _SAMPLED_LINES))
            height = 2.0 ** math.floor(math.log2(max(float(rows.abs().max()), 1e-3)))  # to dwarf the bias
            basis = torch.zeros(len(picked) + 1, width, dtype=rows.dtype)
            basis[range(len(picked)), picked] = height
            ours = self._actual.call_module(module, basis)
            ours = None if ours is None else (ours[:-1].float() - ours[-1]) / height
        if ours is None or ours.ndim != 2:
            return None
        namesake = self._pairing.renaming.weight_in_expected(f"{module}.weight")
        weights = (
            [self._replaced[namesake]] if namesake in self._replaced else self._pairing.expected.values()
        )
        fitting = [
            (matrix[picked.to(matrix.device)].detach().float().cpu(), matrix.numel())
            for weight in weights
            for matrix in ((weight.T, weight) if weight.ndim == 2 else ())
            if matrix.shape[1] == ours.shape[1]
            and (len(matrix) == width if width else len(matrix) > picked[-1])
        ]
        if not fitting:
            return None
        theirs, size = min(fitting, key=lambda one: float((one[0] - ours).norm()))
        return (ours.float().T, theirs.T, size) if width else (ours.float(), theirs, size)

    def _usual_floor(self, stored: Quantised) -> float:
        weights: Sequence[Tensor] = list(self._replaced.values())
        held = sum(one.size for one in self._actual.facts.quantised.values())
        bits = 8 * held / max(sum(map(Tensor.numel, weights)), 1)
        samples = (
            one.flatten(0, -2)[:_SAMPLED_LINES].float().cpu() for one in weights[:: len(weights) // 8 + 1]
        )
        errors = (row_errors(_plainly_rounded(one, stored, bits), one, pooled=True) for one in samples)
        return median([*map(rms, errors)] or [0.0])

    def _nonlinearity(self, module: str, rows: Tensor) -> float | None:
        """How far a linear module rounds its input: it then misses the mean of two of its outputs."""
        batches = rows, (rows + rows.roll(1, 0)) / 2
        own, mixed = (self._actual.call_module(module, batch) for batch in batches)
        if own is None or mixed is None or len(rows) < 2:
            return None
        return rms(row_errors(mixed.float(), (own.float() + own.roll(1, 0)) / 2))

    def _entry(self, module: str, edge: str) -> Entry | None:
        entries = self._first.entries.items()
        return next((one for site, one in entries if site[:3] == (module, 0, edge)), None)


def _plainly_rounded(weight: Tensor, stored: Quantised, bits: float) -> Tensor:
    """By the coarsest of the usual schemes for that storage."""
    if stored.kind.startswith("float8"):
        dtype = getattr(torch, stored.kind)
        scale = weight.abs().max() / torch.finfo(dtype).max
        return (weight / scale).to(dtype).float() * scale
    bits = 4 if bits > 4 and stored.levels in _FOUR_BITS else min(max(round(bits), 2), 8)
    return rounded(weight, bits, per_row=bits < 8)
