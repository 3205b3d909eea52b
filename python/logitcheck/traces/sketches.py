"""Small stand-ins for weights' gradients, since a whole set is as large as the model.

A sketch holds a few random projections of each line of a matrix, so it can be cut and joined as its weight
was.
"""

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
    directions = (seeded_integers((lines.shape[1], _PROJECTIONS), 8) + 0.5).to(lines.device, torch.float32)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        return torch.cat([chunk.float() @ directions for chunk in lines.split(_LINES_AT_ONCE)]).cpu()


def seeded_integers(shape: tuple[int, ...], largest: int) -> Tensor:
    """The same in every process, and exact in every dtype."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randint(-largest, largest + 1, shape, generator=generator, dtype=torch.int8, device="cpu")
