"""The vocabulary-parallel functions of `nemo_rl.distributed.model_utils`.

Logits are this rank's columns, and results are float32 and the same on all its tensor-parallel ranks. No
`chunk_size` has any effect. docs/migrating-nemo-rl.md lists what differs.
"""

from typing import Any

import torch
from torch import Tensor

from logitcheck.compat import _vocab_parallel
from logitcheck.compat._context_parallel import SequenceLayout, group_size
from logitcheck.ops.arguments import integer, require_float_tensor
from logitcheck.ops.collectives import Place

__all__ = [
    "ChunkedDistributedEntropy",
    "ChunkedDistributedGatherLogprob",
    "ChunkedDistributedLogprob",
    "DistributedLogprob",
    "distributed_vocab_topk",
    "from_parallel_logits_to_logprobs",
    "from_parallel_logits_to_logprobs_packed_sequences",
    "gather_logits_at_global_indices",
]


class ChunkedDistributedEntropy:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor, chunk_size: int | None, tp_group: Any, inference_only: bool = False
    ) -> Tensor:
        """Each row's sum of p * log p, which is MINUS its entropy."""
        return -_vocab_parallel.entropy(_prepared(vocab_parallel_logits, inference_only), tp_group)


class DistributedLogprob:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        vocab_start_index: int,
        vocab_end_index: int,
        group: Any,
        inference_only: bool = False,
    ) -> Tensor:
        """The log-probability of each row's target. Nothing is shifted."""
        logits = _prepared(vocab_parallel_logits, inference_only)
        start = _checked_start(logits, vocab_start_index, vocab_end_index)
        return _vocab_parallel.logprobs(logits, target, group, start)


class ChunkedDistributedLogprob:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        vocab_start_index: int,
        vocab_end_index: int,
        chunk_size: int | None,
        tp_group: Any,
        inference_only: bool = False,
    ) -> Tensor:
        """The same as `DistributedLogprob`."""
        return DistributedLogprob.apply(
            vocab_parallel_logits, target, vocab_start_index, vocab_end_index, tp_group, inference_only
        )


class ChunkedDistributedGatherLogprob(ChunkedDistributedLogprob):
    """Takes ids `[B, S, K]` for the target, and gives their log-probabilities over the whole vocabulary."""


def distributed_vocab_topk(
    vocab_parallel_logits: Tensor,
    k: int,
    tp_group: Any,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The k largest raw logits of each row and their ids, without a gradient. k is capped at V."""
    logits = _prepared(vocab_parallel_logits)
    start = _checked_start(logits, vocab_start_index, vocab_end_index)
    if integer("k", k) < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    return _vocab_parallel.raw_top_k(logits, k, Place.in_group(tp_group, start))


def gather_logits_at_global_indices(
    vocab_parallel_logits: Tensor,
    global_indices: Tensor,
    tp_group: Any = None,
    cp_group: Any = None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> Tensor:
    """The raw logits at ids `[B, S, K]`, which cover whole sequences. Here no `tp_group` means no shards."""
    logits = _prepared(vocab_parallel_logits)
    start = _checked_start(logits, vocab_start_index, vocab_end_index)
    _require_axes(vocab_parallel_logits=(logits, 3), global_indices=(global_indices, 3))
    if tp_group is None and start != 0:
        raise ValueError(f"without a tp_group the columns must start at 0, not {start}")
    place = None if tp_group is None else Place.in_group(tp_group, start)
    layout = SequenceLayout([0, logits.shape[1] * group_size(cp_group)], cp_group, logits.device)
    values = _vocab_parallel.raw_logits(logits, layout.own_ids(global_indices), place, start)
    return layout.gathered(values)[:, : global_indices.shape[1]]


def from_parallel_logits_to_logprobs(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: Any,
    inference_only: bool = False,
    cp_group: Any = None,
    chunk_size: int | None = None,
    sampling_params: Any = None,
) -> Tensor:
    """`[B, S - 1]`: entry t is the log-probability of `target[t + 1]` under the logits at t."""
    _refuse_filtering(sampling_params)
    logits = vocab_parallel_logits
    _require_axes(vocab_parallel_logits=(logits, 3), target=(target, 2))
    layout = SequenceLayout([0, logits.shape[1] * group_size(cp_group)], cp_group, logits.device)
    ids = layout.own_ids(_following(target))
    own = DistributedLogprob.apply(logits, ids, vocab_start_index, vocab_end_index, tp_group, inference_only)
    return layout.gathered(own)[:, : max(target.shape[1] - 1, 0)]


def from_parallel_logits_to_logprobs_packed_sequences(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    cu_seqlens_padded: Tensor,
    unpacked_seqlen: int,
    vocab_start_index: int,
    vocab_end_index: int,
    group: Any,
    inference_only: bool = False,
    cp_group: Any = None,
    chunk_size: int | None = None,
    sampling_params: Any = None,
    target_is_pre_rolled: bool = False,
) -> Tensor:
    """The same for N sequences packed into one, as `[N, unpacked_seqlen - 1]` with zeros after each."""
    _refuse_filtering(sampling_params)
    logits, ranks = vocab_parallel_logits, group_size(cp_group)
    _require_axes(vocab_parallel_logits=(logits, 3), target=(target, 2))
    length = logits.shape[1] if target_is_pre_rolled else logits.shape[1] * ranks
    if len(logits) != 1 or target.shape != (1, length):
        raise ValueError(
            f"packed logits of shape {list(logits.shape)} need a batch of 1 and a target of shape "
            f"[1, {length}], got {list(target.shape)}"
        )
    offsets = _checked_offsets(cu_seqlens_padded, logits.shape[1] * ranks)
    layout = SequenceLayout(offsets, cp_group, logits.device)
    held = offsets[-1] // ranks
    # A sequence's last position gets the next one's first token, and is dropped below.
    ids = target[:, :held] if target_is_pre_rolled else layout.own_ids(_following(target[:, : offsets[-1]]))
    # Slicing the logits instead would make backward copy their gradient.
    ids = torch.nn.functional.pad(ids, (0, logits.shape[1] - held), value=-1)
    own = DistributedLogprob.apply(logits, ids, vocab_start_index, vocab_end_index, group, inference_only)
    packed = torch.nn.functional.pad(layout.gathered(own[:, :held])[0], (0, 1))
    edges = cu_seqlens_padded.to(logits.device, torch.int64).unsqueeze(-1)
    positions = edges[:-1] + torch.arange(unpacked_seqlen - 1, device=logits.device)
    return packed[torch.where(positions < edges[1:] - 1, positions, offsets[-1])]


def _prepared(logits: Any, inference_only: bool = False) -> Tensor:
    # NeMo-RL works in float32, whatever it is given.
    if isinstance(logits, Tensor) and logits.dtype == torch.float64:
        logits = logits.float()
    require_float_tensor("vocab_parallel_logits", logits)
    return logits.detach() if inference_only else logits


def _checked_start(logits: Tensor, start: Any, end: Any) -> int:
    start, end = integer("vocab_start_index", start), integer("vocab_end_index", end)
    if start < 0 or end - start != logits.shape[-1]:
        raise ValueError(f"this rank has {logits.shape[-1]} columns, but its ids run from {start} to {end}")
    return start


def _checked_offsets(cu_seqlens_padded: Tensor, length: int) -> list[int]:
    offsets = cu_seqlens_padded.tolist()
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] > length or offsets != sorted(offsets):
        raise ValueError(f"cu_seqlens_padded must rise from 0 to at most {length}, got {offsets}")
    return offsets


def _require_axes(**named: tuple[Tensor, int]) -> None:
    for name, (tensor, axes) in named.items():
        if tensor.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes, got shape {list(tensor.shape)}")


def _following(target: Tensor) -> Tensor:
    """The token that follows each position, and -1 at the last."""
    return torch.nn.functional.pad(target, (0, 1), value=-1)[:, 1:]


def _refuse_filtering(sampling_params: Any) -> None:
    if sampling_params is None:
        return
    top_k, top_p = sampling_params.top_k, sampling_params.top_p
    if (top_k is not None and top_k > 0) or (top_p is not None and top_p != 1):
        raise NotImplementedError(
            f"logitcheck does not filter by sampling_params (top_k={top_k}, top_p={top_p}); "
            "keep NeMo-RL's function for this call"
        )
