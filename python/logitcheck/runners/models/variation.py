"""The values that a model's weights hold under a `Variation`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from logitcheck.runners.models.casting import Cast
from logitcheck.runners.runner import Variation
from logitcheck.traces.sketches import is_vector, seeded_integers


def varied(
    variation: Variation, casts: Mapping[Tensor, Cast], weights: Mapping[str, Tensor]
) -> dict[Tensor, Cast]:
    found = dict(casts)
    for name in weights if variation.factor != 1 else variation.moved:
        weight = weights[name]
        cast = found.get(weight, Cast(weight, weight.dtype, weight.dtype))
        source = _moved(cast.source.detach(), variation) if name in variation.moved else cast.source
        found[weight] = cast._replace(source=source, factor=variation.factor)
    return found


def _moved(weight: Tensor, variation: Variation) -> Tensor:
    """By steps that every dtype holds exactly."""
    steps = seeded_integers(tuple(weight.shape), 4) + 0.5 if variation.is_patterned else torch.tensor(4.0)
    return weight + (steps / (32 if is_vector(weight) else 128)).to(weight)
