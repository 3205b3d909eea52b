"""The checks under test. Each returns something that is true for a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import logitcheck as lc
from logitcheck.logits.lists import as_list


@dataclass
class Output:
    """One run's logits, and what the checks derive from them."""

    logits: Tensor
    next_tokens: Tensor

    @cached_property
    def fingerprint(self) -> lc.Fingerprint:
        return lc.fingerprint(self.logits)

    @cached_property
    def top_values(self) -> Tensor:
        return lc.topk_logprobs(self.logits, 20).values

    def as_served(self, top_k: int) -> lc.TopLogprobs:
        """What a server answers when it scores the text."""
        return as_list(self.logits, top_k, self.next_tokens)


Rule = Callable[[Output, Output, Output], object]  # actual, expected, baseline


def _top_values(actual: Output, expected: Output, baseline: Output) -> bool:
    """Liger-Kernel's rule, at its usual tolerances."""
    atol, rtol = (5e-3, 1e-5) if actual.logits.dtype == torch.float32 else (0.1, 1e-2)
    return torch.allclose(expected.top_values, actual.top_values, atol=atol, rtol=rtol, equal_nan=True)


def _max_kl_below(limit: float) -> Rule:
    return lambda actual, expected, _: bool(lc.kl_divergence(expected.logits, actual.logits).max() < limit)


def _lists_of(top_k: int) -> Rule:
    return lambda a, e, b: lc.compare(a.as_served(top_k), e.logits, baseline=b.as_served(top_k))


# The three after the first are MaxText's, at its default tolerances and two of its commonest KL limits.
_PEERS: dict[str, Rule] = {
    "top-20 values": _top_values,
    "allclose, 0.1 and 0.1": lambda a, e, _: torch.allclose(a.logits.float(), e.logits.float(), 0.1, 0.1),
    "max KL < 0.03": _max_kl_below(0.03),
    "max KL < 1e-4": _max_kl_below(1e-4),
}

WITH_A_BASELINE = "logitcheck, baseline"

EQUAL_WEIGHTS: dict[str, Rule] = {
    **_PEERS,
    "logitcheck, profile": lambda a, e, _: lc.compare(a.logits, e.logits),
    WITH_A_BASELINE: lambda a, e, b: lc.compare(a.logits, e.logits, baseline=b.logits),
    "logitcheck, fingerprints, baseline": lambda a, e, b: lc.compare(
        a.fingerprint, e.fingerprint, baseline=b.fingerprint
    ),
    "logitcheck, top-20 list, baseline": _lists_of(20),
    "logitcheck, top-5 list, baseline": _lists_of(5),
    "logitcheck, chosen tokens, baseline": _lists_of(0),
}

SEPARATE_TRAINING: dict[str, Rule] = {
    **_PEERS,
    "logitcheck, fingerprints, profile": lambda a, e, _: lc.compare(a.fingerprint, e.fingerprint),
    "logitcheck, fingerprints, baseline": EQUAL_WEIGHTS["logitcheck, fingerprints, baseline"],
}
