"""The options of a golden check, and what follows from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from logitcheck.errors import InputError

_DEFAULT_RTOL = 1e-5


@dataclass(frozen=True)
class GoldenRules:
    atol: float | None
    rtol: float | None
    max_kl_div: float | None
    profile: str | None
    token_size: int | None
    skip_first_token: bool
    skip_token_ids: Collection[int]
    clip_logits_epsilon: float | None

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "max_kl_div", "token_size", "clip_logits_epsilon"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a finite number of 0 or more, not {value}")
        if self.max_kl_div == 0:
            raise InputError("max_kl_div must be above 0, since the KL has to be strictly below it")
        if self.clip_logits_epsilon and self.clip_logits_epsilon >= 1:
            raise InputError(
                f"clip_logits_epsilon is a probability; {self.clip_logits_epsilon} is not below 1"
            )
        if self.rtol is not None and not self.has_limit:
            raise InputError("rtol applies only together with atol; for a purely relative limit give atol 0")

    @property
    def has_limit(self) -> bool:
        return any(limit is not None for limit in (self.atol, self.max_kl_div, self.profile))

    @property
    def effective_rtol(self) -> float:
        return _DEFAULT_RTOL if self.rtol is None else self.rtol

    def kl_limits(self) -> dict[str, Any]:
        # Our gates pass at the limit itself, and MaxText's does not.
        max_kl = None if self.max_kl_div is None else math.nextafter(self.max_kl_div, 0)
        return {"profile": self.profile, "max_kl": max_kl}

    def selected_positions(self, tokens: list[int] | None, length: int) -> torch.Tensor:
        """A mask over the first `token_size` positions."""
        mask = torch.ones(min(length, self.token_size or length), dtype=torch.bool)
        mask[0] = not self.skip_first_token
        if self.skip_token_ids:
            if tokens is None:
                raise InputError("skip_token_ids needs token ids, and the record has none")
            mask &= torch.tensor([token not in self.skip_token_ids for token in tokens[: len(mask)]])
        if not mask.any():
            raise InputError(
                f"token_size, skip_first_token and skip_token_ids leave none of its {length} positions"
            )
        return mask
