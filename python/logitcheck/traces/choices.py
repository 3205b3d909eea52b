"""Recognising an operation that picks among scores, as a router's top-k does."""

from typing import Any

import torch
from torch import Tensor

# Each with the position of its `dim` argument, and that argument's default.
SELECTIONS: dict[Any, tuple[int, int | None]] = {
    getattr(owner, name): dim
    for owner in (torch, Tensor)
    for name, dim in {
        "topk": (2, -1),
        "sort": (1, -1),
        "argsort": (1, -1),
        "max": (1, None),
        "argmax": (1, None),
    }.items()
}


def choice_in(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Tensor | None:
    """The indices that a selection picked along the last axis of its scores, as `[..., how many]`."""
    scores = args[0] if args else None
    if type(scores) is not Tensor or not scores.is_floating_point() or not scores.numel():
        return None
    position, default = SELECTIONS[function]
    dim = args[position] if len(args) > position else kwargs.get("dim", default)
    if type(dim) is not int or dim not in (-1, scores.ndim - 1):
        return None
    indices = result[1] if isinstance(result, tuple) else result
    return indices if indices.ndim == scores.ndim else indices[..., None]
