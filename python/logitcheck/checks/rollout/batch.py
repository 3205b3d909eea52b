"""A batch of rollouts as the caller gave it, and the bounded sample of it that is scored again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from logitcheck.errors import InputError
from logitcheck.formats.arrays import as_tensor
from logitcheck.logits.monitor.totals import MASKED

SideName = Literal["trainer", "rollout"]

_BLOCK = 32  # tokens that stay together, so that a shift or a slip can show
_BLOCKS_A_SEQUENCE, _MOST_BLOCKS = 8, 16
_USUAL_SEQUENCES = 16


class Rollout(NamedTuple):
    """One sequence."""

    row: int
    ids: Tensor  # without padding
    columns: Tensor  # of each of those in the batch
    first: int  # the place in `ids` of the first sampled token
    places: Tensor  # of the tokens that are scored

    @property
    def is_padded(self) -> bool:
        return bool(self.columns[-1] >= len(self.ids))


@dataclass(frozen=True)
class RolloutBatch:
    ids: Tensor
    is_sampled: Tensor
    is_attended: Tensor
    logprobs: dict[SideName, Tensor]
    experts: Tensor | None = None  # that the engine chose

    @cached_property
    def rows(self) -> list[int]:
        return self.is_sampled.any(1).nonzero()[:, 0].tolist()

    def gaps(self) -> Tensor:
        trainer, rollout = self.logprobs.get("trainer"), self.logprobs["rollout"]
        gaps = (rollout - (rollout if trainer is None else trainer)).abs()
        return gaps.nan_to_num(1e9, 1e9) * self.is_sampled

    def unpadded(self, row: int) -> Tensor:
        return self.ids[row, self.is_attended[row]]

    def rollouts(self, rows: Sequence[int]) -> list[Rollout]:
        """Of a long one: the first and last tokens, those around the largest gap, and some in between."""
        count = min(_BLOCKS_A_SEQUENCE * max(_USUAL_SEQUENCES // len(rows), 1), _MOST_BLOCKS)
        found, gaps = [], self.gaps()
        for row in sorted(rows):
            columns = self.is_attended[row].nonzero()[:, 0]
            places = self.is_sampled[row, columns].nonzero()[:, 0]
            blocks = places.split(_BLOCK)
            if len(blocks) > count:
                worst = int(gaps[row, columns[places]].argmax()) // _BLOCK
                places = torch.cat(
                    [blocks[at] for at in sorted({worst, *spread(range(len(blocks)), count - 1)})]
                )
            found.append(Rollout(row, self.ids[row, columns], columns, int(places[0]), places))
        return found


class RolloutSample:
    """The scored tokens of some rollouts, in one row."""

    def __init__(self, batch: RolloutBatch, rollouts: list[Rollout]) -> None:
        self.batch, self.rollouts = batch, rollouts
        self.places = torch.cat([one.places for one in rollouts])
        self.targets = torch.cat([one.ids[one.places] for one in rollouts])
        self.sequences = torch.cat([torch.full_like(one.places, at) for at, one in enumerate(rollouts)])
        self.tokens = torch.arange(len(self.places))
        self.logprobs = {
            role: torch.cat([values[one.row, one.columns[one.places]] for one in rollouts])
            for role, values in batch.logprobs.items()
        }

    def tokens_of(self, sequences: Sequence[int]) -> Tensor:
        return torch.cat([self.tokens[self.sequences == one] for one in sequences])


def read_batch(
    input_ids: Any, mask: Any, attention_mask: Any, logprobs: dict[SideName, Any], vocabulary: float
) -> RolloutBatch:
    ids = _matrix("input_ids", input_ids, None)
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"input_ids must be integers, not {ids.dtype}")
    is_sampled = _mask("mask", mask, ids)
    is_attended = (
        torch.ones_like(is_sampled)
        if attention_mask is None
        else _mask("attention_mask", attention_mask, ids)
    )
    if not is_sampled.any():
        raise InputError("mask marks no token, so there is nothing to check")
    if (is_sampled & ~is_attended).any():
        raise InputError("mask marks a token that attention_mask calls padding")
    if (is_sampled & (is_attended.cumsum(1) == 1)).any():
        raise InputError("mask marks a sequence's first token, which has no logprob; give the prompts too")
    is_attended &= is_sampled.flip(1).cumsum(1).flip(1) > 0  # what follows the last one cannot matter
    if len(strays := ids[is_attended & ((ids < 0) | (ids >= vocabulary))]):
        raise InputError(f"token id {int(strays[0])} is outside the model's vocabulary")
    sides = {}
    for role, given in logprobs.items():
        if not (values := _matrix(f"{role}_logprobs", given, ids)).is_floating_point():
            raise TypeError(f"{role}_logprobs must hold floats, not {values.dtype}")
        values = values.double()
        sides[role] = values.masked_fill(values <= MASKED, -torch.inf).where(is_sampled, 0)
    return RolloutBatch(ids.long(), is_sampled, is_attended, sides)


def with_experts(batch: RolloutBatch, given: Any) -> RolloutBatch:
    experts = as_tensor(given)
    if not isinstance(experts, Tensor) or experts.ndim != 4 or experts.shape[:2] != batch.ids.shape:
        raise InputError("experts must be a tensor of ids, of shape [batch, length, layers, k]")
    return replace(batch, experts=experts.cpu())


def spread(items: Sequence[int], count: int) -> list[int]:
    """So many at even distances, with the first and the last."""
    return [
        items[at] for at in torch.linspace(0, len(items) - 1, min(count, len(items))).round().long().tolist()
    ]


def chosen_rows(rows: Sequence[int], gaps: Tensor, count: int) -> list[int]:
    """Half are the worst, by their mean gap or their largest. The second row shows packing soonest."""
    gaps = gaps[list(rows)]
    sizes = (gaps.sum(1) / (gaps > 0).sum(1).clamp(min=1), gaps.amax(1))
    order = torch.stack([one.argsort(descending=True, stable=True) for one in sizes], 1).flatten().tolist()
    worst = list(dict.fromkeys(rows[at] for at in order))[: (count + 1) // 2]
    others = [*rows[:2], *spread(rows, max(count - len(worst) - 1, 0)), *rows]
    return list(dict.fromkeys([*worst, *others]))[:count]


def _matrix(name: str, given: Any, ids: Tensor | None) -> Tensor:
    if not isinstance(tensor := as_tensor(given), Tensor):
        raise TypeError(f"{name} must be a tensor or an array, not {type(given).__name__}")
    if ids is None and tensor.ndim != 2:
        raise InputError(f"{name} has shape {list(tensor.shape)}, and not [batch, length]")
    if ids is not None and tensor.shape != ids.shape:
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, but input_ids has {list(ids.shape)}. Entry j is of "
            "token j, so pad it on the left for the prompt"
        )
    return tensor.detach().cpu()


def _mask(name: str, given: Any, ids: Tensor) -> Tensor:
    mask = _matrix(name, given, ids)
    if ((mask != 0) & (mask != 1)).any():
        raise InputError(f"{name} holds values other than 0 and 1")
    return mask != 0
