"""Ways of treating the last bit of a 16-bit value that torch does not have, for the baseline to copy."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from logitcheck.replay.points import Point

_PATTERN_LENGTH = 8191
_ONE_ROUNDING = 16  # to move one element in so many by a last bit is as much noise as to round them all
_SAMPLED_ROWS = 32
_FEWEST_ELEMENTS = 256
_WITHIN = 0.6  # of a last bit; cutting takes 0.36 on average
_CLEAR_LEANING = 0.25  # the share of elements that shrink, less that of those that grow
_FEWEST_TRUNCATED, _RAREST = 2, 0.02
_CPU = torch.device("cpu")


def perturbed(tensor: Tensor, one_in: int = 1, dtype: torch.dtype | None = None, seed: int = 0) -> Tensor:
    """One element in `one_in` moves up or down by about its last bit in `dtype`, by default its own."""
    step = torch.finfo(dtype or tensor.dtype).eps
    return torch.addcmul(tensor, tensor, _signs_like(tensor, one_in, seed), value=step)


def rounded_again(tensor: Tensor) -> Tensor:
    """For a value that was rounded only to be shown, while the model went on with all its digits."""
    return perturbed(tensor, _ONE_ROUNDING)


def truncated(tensor: Tensor) -> Tensor:
    """Every other element loses its last bit, as when a kernel cuts digits off."""
    return torch.where(_signs_like(tensor, 1, 0) > 0, tensor.nextafter(torch.zeros_like(tensor)), tensor)


def truncates(points: Iterable[Point], dtype: torch.dtype) -> bool:
    """Whether some of actual's kernels round toward zero, as vLLM's for AVX2 do.

    The sign is that many tensors, and few the other way, lean toward zero by less than their last bit.
    """
    leanings = []
    for point in points:
        if point.own and point.patch and point.kind == "tokens" and not point.first:
            actual, exact = (
                load()[:_SAMPLED_ROWS].to(_CPU, torch.float32) for load in (point.patch, point.own)
            )
            losses = (1 - actual / exact)[actual != exact]
            is_fit = (
                len(losses) >= _FEWEST_ELEMENTS and losses.median().abs() < torch.finfo(dtype).eps * _WITHIN
            )
            leanings.append(float(losses.sign().mean()) if is_fit else 0.0)
    inwards, outwards = (sum(sign * one > _CLEAR_LEANING for one in leanings) for sign in (1, -1))
    return inwards >= max(_FEWEST_TRUNCATED, _RAREST * len(leanings), 4 * outwards)


def _signs_like(tensor: Tensor, one_in: int, seed: int) -> Tensor:
    signs = _signs(tensor.device, one_in, seed).repeat(-(-tensor.numel() // _PATTERN_LENGTH))
    return signs[: tensor.numel()].view(tensor.shape).to(tensor.dtype)


@lru_cache
def _signs(device: torch.device, one_in: int, seed: int) -> Tensor:
    draws = torch.randint(
        2 * one_in, (_PATTERN_LENGTH,), generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    return ((draws == 0).char() - (draws == 1).char()).to(device)
