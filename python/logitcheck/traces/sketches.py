"""Small stand-ins for weights' gradients, since a whole set is as large as the model.

A sketch holds a few random projections of each line of a matrix, so it can be cut and joined as its weight
was.
"""

from functools import lru_cache

import torch
from torch import Tensor

_PROJECTIONS = 2
_LINES_AT_ONCE = 1024


def is_vector(weight: Tensor) -> bool:
    return weight.squeeze().ndim <= 1


def lines_of(weight: Tensor, is_transposed: bool) -> Tensor:
    """Its rows, its columns, or the elements of a vector."""
    if is_vector(weight):
        return weight.reshape(-1, 1)
    weight = weight.squeeze()
    return (weight.mT if is_transposed else weight).flatten(0, -2)


def sketch(gradient: Tensor, is_transposed: bool) -> Tensor:
    """`[lines, projections]`, on the CPU."""
    lines = lines_of(gradient.detach().to_dense(), is_transposed)
    directions = _directions(lines.shape[1], lines.device)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        # With the directions on the left, a CPU takes a third of the time.
        parts = [(directions @ chunk.float().T).T for chunk in lines.split(_LINES_AT_ONCE)]
    return torch.cat(parts).contiguous().cpu()


@lru_cache(maxsize=64)
def _directions(width: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (seeded_integers((width, _PROJECTIONS), 8).T + 0.5).to(device, torch.float32).contiguous()


def seeded_integers(shape: tuple[int, ...], largest: int) -> Tensor:
    """The same in every process, and exact in every dtype."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randint(-largest, largest + 1, shape, generator=generator, dtype=torch.int8, device="cpu")
