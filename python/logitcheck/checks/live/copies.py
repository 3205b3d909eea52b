"""Weights in other dtypes, of which there is never more than one float32 model's worth."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Cast(NamedTuple):
    """`source`, rounded to the dtype `through`, and held in `dtype`."""

    source: Tensor
    through: torch.dtype
    dtype: torch.dtype

    @property
    def key(self) -> tuple[int, torch.dtype, torch.dtype]:
        return id(self.source), self.through, self.dtype

    @property
    def is_copy(self) -> bool:
        return not self.source.dtype == self.through == self.dtype


class Copies:
    """Keeps copies between runs while they fit, since casting a model takes as long as a probe."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, torch.dtype, torch.dtype], Tensor] = {}
        self._budget = 0

    def values(self, casts: Mapping[Tensor, Cast]) -> dict[Tensor, Tensor]:
        """What the last call returned must be out of use."""
        wanted = {cast.key: cast for cast in casts.values() if cast.is_copy}
        sizes = {key: cast.source.numel() * cast.dtype.itemsize for key, cast in wanted.items()}
        self._budget = max(self._budget, sum(sizes.values()))
        spare = {key: held.nbytes for key, held in self._held.items() if key not in wanted}
        excess = sum(sizes.values()) + sum(spare.values()) - self._budget
        while excess > 0:
            key, size = spare.popitem()
            del self._held[key]
            excess -= size
        for key, cast in wanted.items():
            if key not in self._held:
                with torch.inference_mode(cast.source.is_inference()):
                    self._held[key] = cast.source.detach().to(cast.through).to(cast.dtype)
        return {
            weight: self._held[cast.key] if cast.is_copy else cast.source.detach()
            for weight, cast in casts.items()
            if cast.is_copy or cast.source is not weight
        }

    def drop(self, cast: Cast) -> None:
        self._held.pop(cast.key, None)
