"""An attention function that every architecture here can use, and that a change can reach into."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

NAME = "changeable"


@dataclass
class Operands:
    """`[batch, heads, tokens, size]`, with keys and values for each head, and an additive mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    scale: float

    @property
    def distance(self) -> Tensor:
        """How far back each key lies from each query."""
        keys = torch.arange(self.k.shape[2], device=self.k.device)
        return keys[-self.q.shape[2] :, None] - keys

    def hide(self, where: Tensor) -> None:
        self.mask = self.mask.masked_fill(where, torch.finfo(self.mask.dtype).min)

    def reveal(self, where: Tensor) -> None:
        self.mask = self.mask.masked_fill(where, 0)

    def attended(self) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            self.q, self.k, self.v, self.mask, scale=self.scale
        )


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """A module's `change` may alter the operands, or return the result itself."""
    k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
    operands = Operands(q, k, v, mask.to(q.dtype), scaling or q.shape[-1] ** -0.5)
    result = module.change(operands) if hasattr(module, "change") else None
    return (operands.attended() if result is None else result).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, eager_mask)
