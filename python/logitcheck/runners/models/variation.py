"""Running a model with slightly other weights, or other random numbers. Both sides are varied alike."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.runners.models.casting import Cast
from logitcheck.traces.sketches import seeded_integers


class Variation(NamedTuple):
    seed: int = 0
    factor: float = 1.0  # on every weight and every float argument
    moved: Collection[
        str
    ] = ()  # fresh weights, all zeros or all ones, that get values as if trained a little
    is_patterned: bool = False  # their elements move by different amounts

    def applied(self, casts: Mapping[Tensor, Cast], weights: Mapping[str, Tensor]) -> dict[Tensor, Cast]:
        varied = dict(casts)
        for name in weights if self.factor != 1 else self.moved:
            weight = weights[name]
            cast = varied.get(weight, Cast(weight, weight.dtype, weight.dtype))
            source = self._moved(cast.source.detach()) if name in self.moved else cast.source
            varied[weight] = cast._replace(source=source, factor=self.factor)
        return varied

    def _moved(self, weight: Tensor) -> Tensor:
        """By steps that every dtype holds exactly."""
        steps = seeded_integers(tuple(weight.shape), 4) + 0.5 if self.is_patterned else torch.tensor(4.0)
        return weight + (steps / (32 if weight.squeeze().ndim < 2 else 128)).to(weight)
