"""`from_hidden(mask=)`: the rows that count are gathered before any product, and their results put back."""

from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.arguments import checked_ids, sent_to
from logitcheck.ops.logits import Logits


class CountedRows:
    """The rows that every masked side counts. Finding them in a mask on a GPU waits for the card."""

    def __init__(self, *sides: Logits) -> None:
        self._leading, self._device = tuple(sides[0].shape[:-1]), sides[0].device
        if sides[-1].shape[:-1] != self._leading:
            shapes = f"{list(sides[0].shape)} and {list(sides[-1].shape)}"
            raise ValueError(f"the shapes {shapes} differ, and nothing broadcasts")
        masks = [side.mask for side in sides if side.mask is not None]
        mask = masks[0] if len(masks) == 1 else masks[0] & sent_to(masks[1], masks[0].device)
        self.index = sent_to(mask.nonzero(), self._device).unbind(-1)

    def of(self, side: Logits) -> Logits:
        return side._at_rows(self.index)

    def of_ids(self, ids: Tensor | None) -> Tensor | None:
        if ids is None:
            return None
        ids, one_a_row = checked_ids(ids, self._leading, self._device)
        return (ids.squeeze(-1) if one_a_row else ids)[self.index]

    def spread(self, results: Any) -> Any:
        """A tensor, or named tuples of them, in the sides' shape. The other rows get 0."""
        if isinstance(results, torch.Tensor):
            return results.new_zeros((*self._leading, *results.shape[1:])).index_put(self.index, results)
        return None if results is None else type(results)(*[self.spread(each) for each in results])
