"""Whether the ranks that share an LM head were given the same rows. A checksum travels with the records."""

import torch
from torch import Tensor

from logitcheck.ops.collectives import can_raise_on
from logitcheck.ops.native import module
from logitcheck.ops.operand import Operands

_PARTS = 3
_WORDS = 2  # the parts' sums and the norm, in float32
# Of a row's norm. Ranks may round the same row differently; different rows differ by most of it.
_TOLERANCE = 0.05
_NAN_BITS = 0x7FF8 << 48


def with_checksums(sides: Operands, records: Tensor) -> Tensor:
    """The records, each followed by a checksum of every sharded head's hidden row."""
    sums = []
    for side in sides:
        if side.head_dtype is not None and side.place is not None:
            hidden = side.tensors[0].detach()
            sums += [part.sum(-1, dtype=torch.float32) for part in hidden.tensor_split(_PARTS, -1)]
            sums.append(torch.linalg.vector_norm(hidden, dim=-1, dtype=torch.float32))
    return torch.cat([records, torch.stack(sums, -1).view(torch.int64)], -1) if sums else records


def without_checksums(sides: Operands, stacked: Tensor, words: int) -> Tensor:
    """The ranks' records. Where the checksums disagree, that is an error on the CPU, and elsewhere NaN."""
    if stacked.shape[-1] == words:
        return stacked
    sums = stacked[..., words:].contiguous().view(torch.float32).unflatten(-1, (-1, 2 * _WORDS))
    differ = ((sums - sums[0]).abs() > _TOLERANCE * sums[..., -1:]).any()
    if can_raise_on(differ) and differ:
        raise ValueError(
            "the ranks that share this LM head's vocabulary were given different rows of hidden. If each "
            "rank has its own batch, as under FSDP, pass the whole weight: weight.full_tensor()"
        )
    records = stacked[..., :words].clone(memory_format=torch.contiguous_format)
    for side in range(len(sides)):
        records[..., side * module.RECORD_WORDS + 1].masked_fill_(differ, _NAN_BITS)  # the mass
    return records
