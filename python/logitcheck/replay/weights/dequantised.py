"""Weights that actual holds in quantised blocks, and can give as the values that they stand for.

Each is held against expected's. If it is only rounded, the reference computes with it. So the weights'
rounding is no part of the noise. That of the activations is: engines round them to 8 bits for a product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from logitcheck.replay.matching import RADIUS, row_errors, spread_places
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.weights.differences import WeightDifference
from logitcheck.replay.weights.pairing import Pairing
from logitcheck.replay.weights.rounding import ALIKE, SMALLEST_BLOCK, rounded, rounding_fault
from logitcheck.report.text import number
from logitcheck.runners.runner import Runner
from logitcheck.traces.facts import BLOCKS
from logitcheck.traces.names import owner_of
from logitcheck.traces.watching import Run, intercepted
from logitcheck.verdict.noise import rms

_SAMPLED_COLUMNS, _ROWS_AT_ONCE = 96, 1024


class Dequantised:
    """`values` and `blocks` are by the names of expected's weights, and `floors` by those of actual's."""

    def __init__(self, actual: Runner, pairing: Pairing) -> None:
        self.values: dict[str, Tensor] = {}
        self.blocks: dict[str, int] = {}  # of an input's elements, that share one scale; 0 for all
        self.floors: dict[str, float] = {}  # for those that are not the reference's
        self.faults: list[WeightDifference] = []
        self.sources: dict[str, str] = {}  # expected's weight for each of actual's
        stored = {name: one for name, one in actual.facts.quantised.items() if one.kind.startswith(BLOCKS)}
        unused = pairing.unused() if stored else {}
        self._expected = {name: one.detach() for name, one in unused.items() if one.ndim > 1}
        self._vectors = {name: one for name, one in unused.items() if one.ndim == 1}
        self._directions = {name: _directions(one.flatten(0, -2)) for name, one in self._expected.items()}
        self._written: dict[str, Tensor] = {}
        for name, one in stored.items():
            matrices = (actual.tensors() or {})[name]
            bits = min(8 * one.size // matrices.numel(), 8)
            for matrix in matrices.view(-1, *matrices.shape[-2:]):
                self._take(name, matrix, bits, int(one.kind.removeprefix(BLOCKS)))
        del self._directions
        for name in pairing.unpaired() if stored else ():
            self._compare_vector(name, pairing)

    @contextmanager
    def rounding_inputs(self, model: nn.Module) -> Iterator[None]:
        """For the baseline. A tied weight has several modules."""
        blocks = {model.get_parameter(name): block for name, block in self.blocks.items()}
        sizes = {
            owner_of(name): blocks[weight]
            for name, weight in model.named_parameters(remove_duplicate=False)
            if weight in blocks
        }

        def around(name: str, _: nn.Module, run: Run, args: Any, kwargs: Any) -> Any:
            with DisableTorchFunction():
                if args and args[0].is_floating_point() and args[0].shape[-1] % (sizes[name] or 1) == 0:
                    args = _in_blocks(args[0].float(), 8, sizes[name]).to(args[0].dtype), *args[1:]
            return run(*args, **kwargs)

        with intercepted({name: model.get_submodule(name) for name in sizes}, around):
            yield

    def _take(self, name: str, matrix: Tensor, bits: int, block: int) -> None:
        source, rows = self._found(matrix) or (None, None)
        if source is None or rows is None or (source in self._written and self._written[source][rows].any()):
            sample = matrix[torch.from_numpy(spread_places(len(matrix), _ROWS_AT_ONCE))].float()
            # On a grid of other steps, or the values would be exact.
            noise = rms(
                row_errors(_in_blocks(sample, bits - 1, block and SMALLEST_BLOCK), sample, pooled=True)
            )
            self.floors[name] = max(noise, LEAST_FLOORS[torch.bfloat16])
            return
        lines = self._expected[source].flatten(0, -2)
        self.sources[name], self.blocks[source] = source, block
        for chunk, own in zip(rows.split(16 * _ROWS_AT_ONCE), matrix.split(16 * _ROWS_AT_ONCE), strict=True):
            theirs = lines[chunk.to(lines.device)].float().cpu()
            plain = _in_blocks(theirs, bits, block and SMALLEST_BLOCK)
            if words := rounding_fault(own.float(), theirs, plain):
                if all(one.name != name for one in self.faults):  # a stack of experts is named once
                    self.faults.append(WeightDifference(name, words[0], f"{name} {words[1]}"))
                return
        if source not in self.values:
            self.values[source] = self._expected[source].to(matrix.dtype, copy=True)
            self._written[source] = torch.zeros(len(lines), dtype=torch.bool)
        self.values[source].flatten(0, -2)[rows.to(lines.device)] = matrix.to(self.values[source])
        self._written[source][rows] = True

    def _compare_vector(self, name: str, pairing: Pairing) -> None:
        """A gain or a bias is not quantised, so it can be held to far less than the noise of a product.

        A converter may permute it, or add 1. One that is far from all of expected's is left to the probes.
        """
        ours = (pairing.actual or {})[name].float().flatten().sort().values
        nearest = [
            (
                float(row_errors((ours - offset)[None], one.detach().float().cpu().sort().values[None])[0]),
                source,
            )
            for source, one in self._vectors.items()
            for offset in ((0, 1) if one.shape == ours.shape else ())
        ]
        error, source = min(nearest, default=(0.0, ""))
        if 2 * LEAST_FLOORS[torch.bfloat16] < error < RADIUS:
            self.sources[name] = source
            words = f"{name} is off by {number(error)} from expected's {source}, and is not quantised"
            self.faults.append(WeightDifference(name, "values", words))

    def _found(self, matrix: Tensor) -> tuple[str, Tensor] | None:
        """Expected's weight that has these rows, in any order, and where."""
        ours = _directions(matrix)
        probed = torch.from_numpy(spread_places(len(ours), 5))
        fitting = {
            name: one
            for name, one in self._directions.items()
            if self._expected[name].shape[-1] == matrix.shape[1]
        }
        nearest = {name: (ours[probed] @ one.T).max(1) for name, one in fitting.items()}
        name = max(nearest, key=lambda one: float(nearest[one].values.median()), default=None)
        if name is None or nearest[name].values.median() < ALIKE:
            return None
        theirs = fitting[name]
        rows = torch.arange(len(ours)) + (nearest[name].indices - probed).mode().values
        is_inside = rows[0] >= 0 and rows[-1] < len(theirs)
        if not (is_inside and ((ours * theirs[rows]).sum(1) >= ALIKE).float().mean() > ALIKE):
            rows = torch.cat([(chunk @ theirs.T).argmax(1) for chunk in ours.split(_ROWS_AT_ONCE)])
        return name, rows


def _directions(rows: Tensor) -> Tensor:
    columns = torch.from_numpy(spread_places(rows.shape[1], _SAMPLED_COLUMNS))
    return nn.functional.normalize(rows[:, columns.to(rows.device)].float().cpu())


def _in_blocks(values: Tensor, bits: int, block: int) -> Tensor:
    return rounded(values.reshape(-1, block or values.numel()), max(bits, 2), per_row=True).view(values.shape)
