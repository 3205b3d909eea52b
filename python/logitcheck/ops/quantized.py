"""Logprobs as llama.cpp's base files store them: 16-bit codes above a floor. On the CPU only."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.functional import token_stats
from logitcheck.ops.native import describe, operators

_LEAST_SHARE = 1e-30


def _decoded_shapes(codes: Tensor, steps: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return steps.new_empty(codes.shape), steps.new_empty(steps.shape, dtype=torch.int64)


describe("decode_quantized", _decoded_shapes)
describe("copy_unseen", lambda *arguments: torch.empty_like(arguments[-2]))


class QuantizedLogprobs(NamedTuple):
    """Rows of `floors + codes * steps`. Where a row hides, code 0 says only "at most the floor"."""

    codes: Tensor  # uint16 [rows, V]
    steps: Tensor  # float32 [rows, 1]
    floors: Tensor  # float32 [rows, 1]
    hides: Tensor  # bool [rows, 1]

    def nearest_to(self, guesses: Tensor) -> Tensor:
        """The logprobs, with each hidden one as near to its guess as it could be: `[rows, V or 1]`."""
        logprobs: Tensor = operators.decode_quantized(*self, guesses)[0]
        return logprobs

    def known(self) -> Tensor:
        """The logprobs, with -inf for the hidden ones."""
        return self.nearest_to(torch.full_like(self.floors, -math.inf))

    def with_tail_spread(self) -> Tensor:
        """The logprobs, with equal shares of the mass that is left for the hidden ones."""
        known, hidden = operators.decode_quantized(*self, torch.full_like(self.floors, -math.inf))
        left = -token_stats(known).logsumexp.expm1()
        return self.nearest_to((left[:, None] / hidden).clamp(min=_LEAST_SHARE).log())

    def copy_unseen(self, values: Tensor, source: Tensor) -> Tensor:
        """`values`, but `source` where an id is hidden here and its value would be too."""
        copied: Tensor = operators.copy_unseen(*self, values, source)
        return copied
