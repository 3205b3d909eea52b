"""Checking the arguments that say which rows count and what they should predict."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def checked_top_k(top_k: int) -> int:
    if operator.index(top_k) < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    return operator.index(top_k)


def checked_mask(mask: Any, shape: Sequence[int]) -> Tensor:
    """A boolean CPU mask for logits of `shape`. Numbers must be 0 or 1, as in an attention mask."""
    if mask is None:
        return torch.ones(tuple(shape[:-1]), dtype=torch.bool)
    mask = _one_per_row("mask", mask, shape)
    if mask.dtype != torch.bool and (stray := mask[(mask != 0) & (mask != 1)]).numel():
        raise ValueError(f"mask must be True (or 1) for the rows that count, else 0; it holds {stray[0]:g}")
    return mask != 0


def checked_targets(targets: Any, shape: Sequence[int], mask: Tensor | None = None) -> Tensor | None:
    """int64 CPU ids for logits of `shape`, with -1 for padding and for rows outside `mask`."""
    if targets is None:
        return None
    targets = _one_per_row("targets", targets, shape)
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise TypeError(f"targets must be integer token ids, not {targets.dtype}")
    targets = targets.long().clamp(min=-1)
    if mask is not None:
        targets = targets.where(mask, -1)
    if (targets >= shape[-1]).any():
        raise IndexError(f"target id {int(targets.max())} is outside the vocabulary of {shape[-1]}")
    return targets


def _one_per_row(name: str, values: Any, shape: Sequence[int]) -> Tensor:
    tensor = torch.as_tensor(values).detach().cpu()
    if list(tensor.shape) != list(shape[:-1]):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but logits of shape {list(shape)} "
            f"need {list(shape[:-1])}"
        )
    return tensor
