"""Each side's logits at the other's top ids, taken while a tile exists, so that no head multiplies twice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from logitcheck.ops.native import module, stored_words
from logitcheck.ops.operand import Operands
from logitcheck.ops.results import Query
from logitcheck.ops.sources import Tile
from logitcheck.ops.transform import above_floors

# Keys are unsigned. With this bit flipped, torch's integers are in their order.
_SIGN = -(1 << 63)


class Across:
    """Collects a pair's best keys, each with the other side's raw logit. The first axis is the keys' side."""

    def __init__(self, sides: Operands, query: Query) -> None:
        self._k, self._words = query.k, stored_words(2, query.ids, query.k)
        like, shape = sides[0].tensors[0], (2, *sides[0].leading(), query.k)
        self._keys = like.new_full(shape, _SIGN, dtype=torch.int64)
        self.logits = like.new_zeros(shape, dtype=torch.float32)

    def note(
        self, tile: Tile, logits: Sequence[Tensor], floors: Sequence[Tensor | None], records: Tensor
    ) -> None:
        if tile.start == tile.end:
            return
        keys, rows = self._keys_of(records), (slice(None), *tile.block)
        columns = ((~keys & 0xFFFFFFFF) - tile.start).clamp_(0, tile.end - tile.start - 1)
        found = torch.stack(
            [
                above_floors(logits[1 - side].gather(-1, columns[side]), floors[1 - side]).float()
                for side in (0, 1)
            ]
        )
        both = ((self._keys, keys), (self.logits, found))
        self._keys[rows], self.logits[rows] = self._best(
            *(torch.cat([held[rows], new.to(held.device)], -1) for held, new in both)
        )

    def attach(self, records: Tensor) -> Tensor:
        """This process's records, followed by its logits, to travel in the same collective."""
        return torch.cat([records, torch.cat([*self.logits], -1).view(torch.int64)], -1)

    def detach(self, stacked: Tensor) -> Tensor:
        """Takes in every rank's, and returns their records."""
        logits = stacked[..., self._words :].contiguous().view(torch.float32).chunk(2, -1)
        parts = self._keys_of(stacked), torch.stack(logits)
        self.logits = self._best(*(each.movedim(1, -2).flatten(-2) for each in parts))[1]
        return stacked[..., : self._words].contiguous()

    def _keys_of(self, records: Tensor) -> Tensor:
        tails = records[..., module.PAIR_RECORD_WORDS : self._words].chunk(2, -1)
        return torch.stack([tail[..., : self._k] for tail in tails]) ^ _SIGN

    def _best(self, keys: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        best, places = keys.topk(self._k)
        return best, logits.gather(-1, places)
