"""The `smart` aligner's plan: which token of one run is which token of the other, judged by their ids."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.dumps.layout.auxiliary import Auxiliary, sequence_lengths
from logitcheck.checks.dumps.layout.unshard import concatenate
from logitcheck.checks.dumps.read.dims import TOKEN_NAMES, Axes, find_axis
from logitcheck.checks.dumps.read.load import Dump
from logitcheck.errors import LayoutError


class _Token(NamedTuple):
    id: int
    step: int
    row: int


_Sequence = dict[int, _Token]
"""Tokens by position. Positions start past 0 after a cached prefix."""


@dataclass(frozen=True)
class TokenRows:
    """Where each paired token lies on one side."""

    steps: Tensor
    rows: Tensor
    ids_shapes: dict[int, torch.Size]

    def within(self, steps: Collection[int]) -> Tensor:
        return torch.isin(self.steps, self.steps.new_tensor(list(steps)))

    def gather(self, tensors: dict[int, Tensor], chosen: Tensor) -> Tensor:
        """The `chosen` tokens, from each step's tensor with a row for each token."""
        starts = self.steps.new_tensor([0, *accumulate(map(len, tensors.values()))])
        which = torch.searchsorted(self.steps.new_tensor(list(tensors)), self.steps[chosen])
        return concatenate(list(tensors.values()), 0, "the steps").index_select(
            0, starts[which] + self.rows[chosen]
        )


class TokenPairs(NamedTuple):
    expected: TokenRows
    actual: TokenRows


def pair_tokens(expected: Auxiliary, actual: Auxiliary, duplicate: int) -> TokenPairs:
    """Each target sequence takes an identical baseline sequence, or else the one it overlaps most."""
    (xs, x_shapes), (ys, y_shapes) = _read_sequences(expected, duplicate), _read_sequences(actual, duplicate)
    unclaimed = dict(enumerate(xs))
    identical: dict[frozenset[tuple[int, int]], deque[int]] = defaultdict(deque)
    for index, x in unclaimed.items():
        identical[_content(x)].append(index)
    pairs = []
    for y in ys:
        equals = identical[_content(y)]
        while equals and equals[0] not in unclaimed:
            equals.popleft()
        overlaps = {index: _overlap(unclaimed[index], y) for index in ([equals[0]] if equals else unclaimed)}
        if any(overlaps.values()):
            x = unclaimed.pop(max(overlaps, key=overlaps.__getitem__))
            pairs += [(x[position], y[position]) for position in sorted(x.keys() & y.keys())]
    places = torch.tensor(pairs, dtype=torch.int64, device="cpu").reshape(-1, 2, len(_Token._fields))
    return TokenPairs(
        TokenRows(places[:, 0, 1], places[:, 0, 2], x_shapes),
        TokenRows(places[:, 1, 1], places[:, 1, 2], y_shapes),
    )


def tokens_first(
    tensor: Tensor, axes: Axes | None, ids_shape: torch.Size
) -> tuple[Tensor, Axes | None] | None:
    """`tensor` with a leading axis of tokens, batch-major, and its new axes; None if it has no tokens."""
    if axes is None:
        if len(ids_shape) > 1 and tensor.shape[: len(ids_shape)] == ids_shape:
            return tensor.flatten(0, len(ids_shape) - 1), None
        return (tensor, None) if tensor.shape[:1] == (ids_shape.numel(),) else None
    token, batch = find_axis(axes, *TOKEN_NAMES), find_axis(axes, "b")
    if token is None:
        return None
    leading = [token] if batch in (None, token) else [batch, token]
    rest = [position for position in range(len(axes)) if position not in leading]
    return tensor.permute(*leading, *rest).flatten(0, len(leading) - 1), (("t",), *(axes[at] for at in rest))


def _content(sequence: _Sequence) -> frozenset[tuple[int, int]]:
    return frozenset((position, token.id) for position, token in sequence.items())


def _overlap(x: _Sequence, y: _Sequence) -> int:
    """How many positions they share, or 0 if they disagree on any."""
    shared = 0
    for position, token in y.items():
        if position in x:
            if x[position].id != token.id:
                return 0
            shared += 1
    return shared


def _read_sequences(side: Auxiliary, duplicate: int) -> tuple[list[_Sequence], dict[int, torch.Size]]:
    sequences: dict[tuple[str, int, int], _Sequence] = defaultdict(dict)
    shapes = {}
    for step in sorted({file.step for file in side.files("input_ids")}):
        batches = side.batches(step, duplicate)
        ids = [side.per_token(batch) for batch in batches]
        shapes[step] = concatenate(ids, 0, "input_ids").shape
        offset = 0
        for batch, batch_ids in zip(batches, ids, strict=True):
            flat = batch_ids.flatten().tolist()
            for request, rows, positions in _split_batch(side, batch, batch_ids):
                identity = ("", step, offset + rows.start) if request is None else (request, 0, 0)
                for row, position in zip(rows, positions, strict=True):
                    sequences[identity][position] = _Token(flat[row], step, offset + row)
            offset += len(flat)
    return [sequences[identity] for identity in sorted(sequences)], shapes


def _split_batch(
    side: Auxiliary, batch: list[Dump], ids: Tensor
) -> Iterator[tuple[str | None, range, list[int]]]:
    """Each sequence's request id, if it has one, with its rows and their positions."""
    first, count = batch[0], ids.numel()
    where = f"the {side.label}'s step {first.file.step}"
    positions = _positions(side, batch)
    if positions is not None and len(positions) != count:
        raise LayoutError(f"{where} has {count} input ids but {len(positions)} positions")
    lengths = _lengths(side, first, ids, positions)
    if sum(lengths) > count or min(lengths, default=0) < 0:
        raise LayoutError(f"{where} has {count} input ids, which its sequence lengths do not add up to")
    rids = side.value_beside(first, "rids")
    requests = [None] * len(lengths) if rids is None or rids.value is None else list(map(str, rids.value))
    if len(requests) != len(lengths):
        raise LayoutError(f"{where} has {len(lengths)} sequences but {len(requests)} rids")
    for request, length, end in zip(requests, lengths, accumulate(lengths), strict=True):
        own = list(range(length)) if positions is None else positions[end - length : end]
        yield request, range(end - length, end), own


def _positions(side: Auxiliary, batch: list[Dump]) -> list[int] | None:
    file, ranks = batch[0].file, {dump.file.rank for dump in batch}
    for name in ("positions", "position_ids"):
        dumps = side.dumps(name, file.step, file.duplicate_index)
        if dumps := [dump for dump in dumps if dump.file.rank in ranks and dump.value is not None]:
            return side.per_token(dumps).flatten().tolist()
    return None


def _lengths(side: Auxiliary, first: Dump, ids: Tensor, positions: list[int] | None) -> list[int]:
    for name in ("cu_seqlens_q", "seq_lens"):
        found = side.value_beside(first, name)
        if found is None or found.value is None:
            continue
        lengths = sequence_lengths(name, found.value)
        if name == "seq_lens" and positions is not None and sum(lengths) > len(positions):
            return _new_tokens(lengths, positions)
        return lengths
    return [ids.shape[-1]] * len(ids) if ids.ndim == 2 else [ids.numel()]


def _new_tokens(totals: list[int], positions: list[int]) -> list[int]:
    """The tokens in this step, where `seq_lens` counts those already cached as well."""
    lengths, row = [], 0
    for total in totals:
        lengths.append(total - positions[row] if 0 <= row < len(positions) else total)
        row += lengths[-1]
    return lengths
