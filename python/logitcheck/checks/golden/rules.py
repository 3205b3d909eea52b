"""The options of a golden check, and what follows from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from logitcheck.errors import InputError
from logitcheck.verdict.limits import COVERAGE_DEFAULTS, LOGIT_LIMITS, RAW_LOGIT_LIMITS, Limits

LIMITS = (*LOGIT_LIMITS, *RAW_LOGIT_LIMITS, *COVERAGE_DEFAULTS)


def golden_limits(limits: Limits | None, profile: str | None, **maxtext: float | None) -> Limits:
    """`limits`, with MaxText's `atol`, `rtol` and `max_kl_div` under their names there."""
    _require_finite(**maxtext)
    if (below := maxtext["max_kl_div"]) == 0:
        raise InputError("max_kl_div must be above 0, since the KL has to be strictly below it")
    # Our gates pass at the limit itself, and MaxText's does not.
    max_kl = below and math.nextafter(below, 0)
    named = {"logit_atol": maxtext["atol"], "logit_rtol": maxtext["rtol"], "max_kl": max_kl}
    found = Limits.given(LIMITS, limits, profile=profile, **named)
    _require_finite(atol=found.logit_atol, rtol=found.logit_rtol)
    if list(found) == ["logit_rtol"]:
        raise InputError("rtol applies only together with atol; for a purely relative limit give atol 0")
    return found


def _require_finite(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number of 0 or more, not {value}")


@dataclass(frozen=True)
class GoldenRules:
    limits: Limits
    token_size: int | None
    skip_first_token: bool
    skip_token_ids: Collection[int]
    clip_logits_epsilon: float | None

    def __post_init__(self) -> None:
        _require_finite(token_size=self.token_size, clip_logits_epsilon=self.clip_logits_epsilon)
        if (epsilon := self.clip_logits_epsilon) and epsilon >= 1:
            raise InputError(f"clip_logits_epsilon is a probability; {epsilon} is not below 1")

    def selected_positions(self, tokens: list[int] | None, length: int) -> torch.Tensor:
        """A mask over the first `token_size` positions."""
        mask = torch.ones(min(length, self.token_size or length), dtype=torch.bool, device="cpu")
        mask[0] = not self.skip_first_token
        if self.skip_token_ids:
            if tokens is None:
                raise InputError("skip_token_ids needs token ids, and the record has none")
            mask &= torch.tensor(
                [token not in self.skip_token_ids for token in tokens[: len(mask)]], device="cpu"
            )
        if not mask.any():
            raise InputError(
                f"token_size, skip_first_token and skip_token_ids leave none of its {length} positions"
            )
        return mask
