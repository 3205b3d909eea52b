"""The functions that users call. Results are float32 and ids int64, the same on every rank."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from logitcheck.ops.arguments import checked_ids, checked_k, require_float_dtype
from logitcheck.ops.autograd import (
    differentiable_log_softmax,
    differentiable_stats,
)
from logitcheck.ops.collectives import is_transformed
from logitcheck.ops.counted import CountedRows
from logitcheck.ops.dtensors import is_dtensor, like_dtensor
from logitcheck.ops.filters import without_dropped_gradient
from logitcheck.ops.func import transformed
from logitcheck.ops.logits import LogitsLike, as_logits
from logitcheck.ops.native import operators
from logitcheck.ops.operand import Operand
from logitcheck.ops.reduction import local_range_masses
from logitcheck.ops.results import Query, TokenStats
from logitcheck.ops.support import can_gather, gathered
from logitcheck.ops.tangents import log_softmax_tangents, stats_tangents

_scan_plain = operators.scan_plain.default


class TopK(NamedTuple):
    """Each row's likeliest tokens.

    Attributes:
        values: Their logprobs, `[..., k]`.
        indices: Their ids, `[..., k]`.
    """

    values: Tensor
    indices: Tensor


def token_stats(
    logits: LogitsLike, targets: Tensor | None = None, *, top_k: int = 0, rank: bool = False
) -> TokenStats:
    """Each row's logsumexp and entropy and, if asked for, the targets' logprobs, their ranks and the top k.

    All come from one read of the logits, so one call for everything is faster than a call for each. Every
    float result has a first derivative, also under `torch.compile` and `torch.func`'s grad, jvp and vmap.

    Args:
        logits: `[..., V]` in bfloat16, float16 or float32, on the CPU or CUDA. A tensor, a list of
            vocabulary shards, a DTensor, the output of transformers' `generate()`, or a `Logits`.
        targets: Token ids, `[...]` or, without `rank`, `[..., m]`. They are never shifted. A negative id is
            padding: its logprob, rank and gradient are 0.
        top_k: How many of each row's likeliest tokens to list.
        rank: Whether to give each target's rank, which is 1 plus the number of strictly larger logits.

    Returns:
        A `TokenStats` of float32 values and int64 ids, the same on every rank of a sharded vocabulary.

    Raises:
        IndexError: If a target is outside the vocabulary. On a GPU, where looking would wait for the device,
            its logprob is NaN instead.
        ValueError: If the shapes or devices do not fit, or `top_k` is larger than the vocabulary.
        TypeError: If the logits have another dtype, or the targets are not integers.

    Examples:
        >>> logits = torch.tensor([[0.125, 0.5, 0.25, 0.125]]).log()
        >>> stats = lc.token_stats(logits, torch.tensor([2]), top_k=2, rank=True)
        >>> stats.logprob.exp(), stats.rank, stats.top_ids
        (tensor([0.2500]), tensor([2]), tensor([[1, 2]]))
    """
    if _is_plain(logits, targets) and type(top_k) is int and rank is False:
        try:
            results = _scan_plain(logits, targets, top_k, False)
        except (RuntimeError, ValueError, IndexError):
            pass  # the usual way names the cause
        else:
            if top_k == 0 and targets is not None:
                return TokenStats(results[0], results[1], results[2], None, None, None)
            return Query(targets, top_k).named(results)
    logits = as_logits(logits)
    if logits.mask is not None:
        rows = CountedRows(logits)
        return rows.spread(token_stats(rows.of(logits), rows.of_ids(targets), top_k=top_k, rank=rank))
    stored = logits._stored
    query, one_a_row = checked_query(stored, targets, top_k, rank)
    if can_gather(stored, query):
        return named_stats(stored, query, _stats(*gathered(stored, logits._filter, query)), one_a_row)
    return stats_of(logits.operand, query, one_a_row)


def _is_plain(logits: Any, targets: Any) -> bool:
    """Whether one operator can take the call as it is. Checking it here would cost more than a short row."""
    return (
        type(logits) is Tensor
        and (
            targets is None
            or (type(targets) is Tensor and targets.dtype is torch.int64 and targets.is_contiguous())
        )
        and not (logits.requires_grad and torch.is_grad_enabled())
        and logits.layout is torch.strided
        and logits.stride()[-1:] == (1,)
        and (targets is None or not targets.is_meta)
        and not (logits.is_nested or logits.is_meta or torch.compiler.is_compiling() or is_transformed())
    )


def stats_of(side: Operand, query: Query, one_a_row: bool) -> TokenStats:
    return named_stats(side, query, _stats(side, query), one_a_row)


def _stats(side: Operand, query: Query) -> Sequence[Tensor]:
    if not is_transformed():
        return differentiable_stats([side], query.ids, query.k, query.rank)
    return transformed(
        lambda sides, ids: differentiable_stats(sides, ids, query.k, query.rank),
        lambda sides, ids, tangents: stats_tangents(sides, tangents, Query(ids, query.k)),
        [side],
        query.ids,
    )


def named_stats(side: Operand, query: Query, results: Iterable[Tensor], one_a_row: bool) -> TokenStats:
    stats = query.named(results, one_a_row)
    if not side.is_filtered():
        return stats
    logprob, top = (without_dropped_gradient(side, each) for each in (stats.logprob, stats.top_logprobs))
    return stats._replace(logprob=logprob, top_logprobs=top)


def logprobs(logits: LogitsLike, ids: Tensor) -> Tensor:
    """The log-probabilities of some tokens of each row.

    Args:
        logits: Logits `[..., V]`, in any form that `token_stats` takes.
        ids: Token ids, `[...]` or `[..., m]`. They are never shifted, and a negative one gives 0.

    Returns:
        float32, in the shape of `ids`.

    Examples:
        >>> lc.logprobs(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor([-1.3863,  0.0000])
    """
    if ids is None:
        raise TypeError("token ids must be a torch tensor, got None")
    return cast(Tensor, token_stats(logits, ids).logprob)


def entropy(logits: LogitsLike) -> Tensor:
    """Each row's entropy, in nats.

    Args:
        logits: Logits `[..., V]`, in any form that `token_stats` takes.

    Returns:
        float32 `[...]`, never negative.

    Examples:
        >>> lc.entropy(torch.tensor([[0.0, 0.0], [0.0, -torch.inf]]))
        tensor([0.6931, 0.0000])
    """
    return token_stats(logits).entropy


def topk_logprobs(logits: LogitsLike, k: int) -> TopK:
    """The k likeliest tokens of each row, largest first. Ties go to the lowest id.

    Args:
        logits: Logits `[..., V]`, in any form that `token_stats` takes.
        k: How many to list, from 0 to V.

    Returns:
        The named tuple `(values, indices)`: float32 logprobs and int64 ids, both `[..., k]`. The divergences
        take it as one of their sides.

    Examples:
        >>> lc.topk_logprobs(torch.tensor([1.0, 3.0, 2.0, 3.0]), 3)
        TopK(values=tensor([-0.9176, -0.9176, -1.9176]), indices=tensor([1, 3, 2]))
    """
    stats = token_stats(logits, top_k=k)
    if stats.top_logprobs is None or stats.top_ids is None:
        nothing = stats.entropy.unsqueeze(-1)[..., :0]
        return TopK(nothing, nothing.long())
    return TopK(stats.top_logprobs, stats.top_ids)


def log_softmax(logits: LogitsLike, *, dtype: torch.dtype = torch.float32) -> Any:
    """The log-probability of every token. It reads the logits twice.

    Args:
        logits: Logits `[..., V]`, in any form that `token_stats` takes.
        dtype: That of the result: bfloat16, float16 or float32.

    Returns:
        The logprobs, split as the input is: a tensor, a list, or this rank's shard. Padding columns are left
        out, except in a DTensor, which keeps its shape and has -inf there.

    Examples:
        >>> lc.log_softmax([torch.zeros(1), torch.zeros(3)])
        [tensor([-1.3863]), tensor([-1.3863, -1.3863, -1.3863])]
    """
    logits = as_logits(logits)
    require_float_dtype("dtype", dtype)
    side = logits.operand
    if is_transformed():
        pieces = transformed(
            lambda sides, _: differentiable_log_softmax(sides, dtype),
            lambda sides, _, tangents: log_softmax_tangents(sides, tangents, dtype),
            [side],
        )
    else:
        pieces = differentiable_log_softmax([side], dtype)
    pieces, data = [without_dropped_gradient(side, piece) for piece in pieces], logits.data
    if is_dtensor(data):
        padding = side.tensors[0].shape[-1] - pieces[0].shape[-1]
        local = torch.nn.functional.pad(pieces[0], (0, padding), value=-torch.inf) if padding else pieces[0]
        return like_dtensor(local, data)
    return pieces if isinstance(data, (list, tuple)) else pieces[0]


@torch.no_grad()
def range_logprobs(logits: LogitsLike, edges: Sequence[int]) -> Tensor:
    """The log of the probability of each of several ranges of ids. It has no gradient.

    Args:
        logits: Logits `[..., V]`, in any form that `token_stats` takes.
        edges: Ids that rise from 0 to V. Range i holds the ids from `edges[i]` up to, but not including,
            `edges[i + 1]`.

    Returns:
        float32 `[..., len(edges) - 1]`.

    Examples:
        >>> lc.ops.range_logprobs(torch.zeros(8), [0, 2, 8]).exp()
        tensor([0.2500, 0.7500])
    """
    side = as_logits(logits).operand
    edges = list(edges)
    rises = all(edges[i] <= edges[i + 1] for i in range(len(edges) - 1))
    if len(edges) < 2 or edges[0] != 0 or edges[-1] != side.vocab_size or not rises:
        raise ValueError(f"edges must rise from 0 to the vocabulary size {side.vocab_size}")
    if is_transformed():
        return transformed(lambda sides, _: [_range_logprobs(sides[0], edges)], _refuse_tangents, [side])[0]
    return _range_logprobs(side, edges)


def _refuse_tangents(*_: Any) -> list[Tensor]:
    raise NotImplementedError("range_logprobs has no derivative; detach its logits, or use log_softmax")


def _range_logprobs(side: Operand, edges: list[int]) -> Tensor:
    (local,) = local_range_masses([side], edges)
    maxima, masses = (local.unsqueeze(0) if side.place is None else side.place.gather(local)).unbind(-1)
    log_masses = ((maxima - maxima.amax((0, 1))) * side.transform.factor() + masses.log()).logsumexp(0)
    return log_masses.log_softmax(0).movedim(0, -1).float().contiguous()


def checked_query(side: Operand, targets: Tensor | None, top_k: int, rank: bool) -> tuple[Query, bool]:
    ids, one_a_row = None, False
    if targets is not None:
        ids, one_a_row = checked_ids(targets, side.leading(), side.tensors[0].device)
    if rank and not one_a_row:
        raise ValueError(f"rank=True needs one target a row, of shape {list(side.leading())}")
    return Query(ids, checked_k(top_k, side.vocab_size), bool(rank)), one_a_row
