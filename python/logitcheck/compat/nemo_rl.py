"""The vocabulary-parallel functions of `nemo_rl.distributed.model_utils`.

Logits are this rank's columns, and results are float32 and the same on all its tensor-parallel ranks. No
`chunk_size` has any effect.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from logitcheck import ops
from logitcheck.compat import _vocab_parallel
from logitcheck.compat._context_parallel import SequenceLayout, group_size, joined_sequence
from logitcheck.compat._conventions import narrowed
from logitcheck.ops.arguments import integer, require_float_tensor
from logitcheck.ops.collectives import Place
from logitcheck.ops.dtensors import is_dtensor

__all__ = [
    "ChunkedDistributedEntropy",
    "ChunkedDistributedGatherLogprob",
    "ChunkedDistributedLogprob",
    "DistributedCrossEntropy",
    "DistributedLogprob",
    "DistributedLogprobWithSampling",
    "distributed_vocab_topk",
    "from_parallel_hidden_states_to_logprobs",
    "from_parallel_logits_to_logprobs",
    "from_parallel_logits_to_logprobs_packed_sequences",
    "gather_logits_at_global_indices",
    "get_distillation_topk_logprobs_from_logits",
]


class ChunkedDistributedEntropy:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor, chunk_size: int | None, tp_group: Any, inference_only: bool = False
    ) -> Tensor:
        """Each row's sum of p * log p, which is MINUS its entropy.

        Examples:
            >>> ChunkedDistributedEntropy.apply(torch.zeros(1, 1, 4), None, tp_group)
            tensor([[-1.3863]])
        """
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
        """The log-probability of each row's target. Nothing is shifted.

        Examples:
            >>> DistributedLogprob.apply(torch.zeros(1, 1, 4), torch.tensor([[3]]), 0, 4, tp_group)
            tensor([[-1.3863]])
        """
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
        """The same as `DistributedLogprob`.

        Examples:
            >>> logits, target = torch.zeros(1, 1, 4), torch.tensor([[3]])
            >>> ChunkedDistributedLogprob.apply(logits, target, 0, 4, None, tp_group)
            tensor([[-1.3863]])
        """
        return DistributedLogprob.apply(
            vocab_parallel_logits, target, vocab_start_index, vocab_end_index, tp_group, inference_only
        )


def _with_global_indices(apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(apply)
    def call(*arguments: Any, **options: Any) -> Tensor:
        ids = {"target": options.pop("global_indices")} if "global_indices" in options else {}
        return apply(*arguments, **ids, **options)

    return call


class ChunkedDistributedGatherLogprob(ChunkedDistributedLogprob):
    """Takes ids `[B, S, K]` as `global_indices` or `target`, and gives their log-probabilities.

    Examples:
        >>> logits, ids = torch.zeros(1, 1, 4), torch.tensor([[[3, 0]]])
        >>> ChunkedDistributedGatherLogprob.apply(logits, ids, 0, 4, None, tp_group)
        tensor([[[-1.3863, -1.3863]]])
    """

    apply = staticmethod(_with_global_indices(ChunkedDistributedLogprob.apply))


class DistributedLogprobWithSampling:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        tp_group: Any,
        top_k: int | None,
        top_p: float,
        inference_only: bool = False,
    ) -> Tensor:
        """The target's log-probability after top-k and top-p, or -inf. All ranks have one width.

        Examples:
            >>> logits, target = torch.tensor([[[0.0, 1.0, 1.0]] * 2]), torch.tensor([[2, 0]])
            >>> DistributedLogprobWithSampling.apply(logits, target, tp_group, 2, 1.0)
            tensor([[-0.6931,    -inf]])
        """
        logits = _prepared(vocab_parallel_logits, inference_only)
        start = dist.get_rank(tp_group) * logits.shape[-1]
        return _vocab_parallel.logprobs(logits, target, tp_group, start, top_k, top_p)


class DistributedCrossEntropy:
    @staticmethod
    def apply(
        student_logits: Tensor, target_logits: Tensor, group: Any, inference_only: bool = False
    ) -> Tensor:
        """Each row's sum of -p * log q, where q is the student. The target gets no gradient.

        Examples:
            >>> DistributedCrossEntropy.apply(torch.zeros(1, 1, 4), torch.randn(1, 1, 4), tp_group)
            tensor([[1.3863]])
        """
        p, q = _prepared(target_logits, True), _prepared(student_logits, inference_only)
        if p.shape != q.shape:
            raise ValueError(f"student_logits have shape {list(q.shape)}, but target_logits {list(p.shape)}")
        return _vocab_parallel.cross_entropy(p, q, group)


def distributed_vocab_topk(
    vocab_parallel_logits: Tensor,
    k: int,
    tp_group: Any,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The k largest raw logits of each row and their ids, without a gradient. k is capped at V.

    Examples:
        >>> logits = torch.tensor([[[5.0, 7.0, 6.0]]])
        >>> distributed_vocab_topk(logits, 2, tp_group, vocab_start_index=0, vocab_end_index=3)
        (tensor([[[7., 6.]]]), tensor([[[1, 2]]]))
    """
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
    """The raw logits at ids `[B, S, K]`, which cover whole sequences. Here no `tp_group` means no shards.

    Examples:
        >>> logits, ids = torch.tensor([[[5.0, 6.0, 7.0]]]), torch.tensor([[[2, 0]]])
        >>> gather_logits_at_global_indices(logits, ids, vocab_start_index=0, vocab_end_index=3)
        tensor([[[7., 5.]]])
    """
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
    """`[B, S - 1]`: entry t is the log-probability of `target[t + 1]` under the logits at t.

    Examples:
        >>> from_parallel_logits_to_logprobs(torch.zeros(1, 3, 4), torch.tensor([[0, 3, 1]]), 0, 4, tp_group)
        tensor([[-1.3863, -1.3863]])
    """
    logits = vocab_parallel_logits
    _require_axes(vocab_parallel_logits=(logits, 3), target=(target, 2))
    layout = SequenceLayout([0, logits.shape[1] * group_size(cp_group)], cp_group, logits.device)
    ids = layout.own_ids(_following(target))
    own = _sampled_logprobs(
        logits, ids, vocab_start_index, vocab_end_index, tp_group, inference_only, sampling_params
    )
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
    """The same for N sequences packed into one, as `[N, unpacked_seqlen - 1]` with zeros after each.

    Examples:
        >>> packed = torch.zeros(1, 5, 4), torch.tensor([[0, 3, 1, 2, 2]]), torch.tensor([0, 3, 5])
        >>> from_parallel_logits_to_logprobs_packed_sequences(*packed, 3, 0, 4, tp_group)
        tensor([[-1.3863, -1.3863],
                [-1.3863,  0.0000]])
    """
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
    own = _sampled_logprobs(
        logits, ids, vocab_start_index, vocab_end_index, group, inference_only, sampling_params
    )
    packed = torch.nn.functional.pad(layout.gathered(own[:, :held])[0], (0, 1))
    edges = cu_seqlens_padded.to(logits.device, torch.int64).unsqueeze(-1)
    positions = edges[:-1] + torch.arange(unpacked_seqlen - 1, device=logits.device)
    return packed[torch.where(positions < edges[1:] - 1, positions, offsets[-1])]


def from_parallel_hidden_states_to_logprobs(
    tensor_parallel_hidden_states: Tensor,
    output_weight_layer: Tensor,
    runtime_gather_output: bool,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: Any,
    inference_only: bool = False,
    cp_group: Any = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`[B, S - 1]`, from this rank's positions of hidden, `[S / ranks, B, H]`, and its rows of the weight.

    Examples:
        >>> head, target = (torch.ones(3, 1, 8), torch.zeros(4, 8)), torch.tensor([[0, 3, 1]])
        >>> from_parallel_hidden_states_to_logprobs(*head, False, target, 0, 4, tp_group)
        tensor([[-1.3863, -1.3863]])
    """
    if group_size(cp_group) > 1:
        raise ValueError("as in NeMo-RL, logprobs from hidden states do not support context parallelism")
    hidden, weight = (
        _prepared(each, inference_only) for each in (tensor_parallel_hidden_states, output_weight_layer)
    )
    _require_axes(
        tensor_parallel_hidden_states=(hidden, 3), output_weight_layer=(weight, 2), target=(target, 2)
    )
    start = _checked_start(weight.T, vocab_start_index, vocab_end_index)
    hidden = joined_sequence(hidden, tp_group).transpose(0, 1)
    return _vocab_parallel.head_logprobs(hidden, weight, _following(target), tp_group, start)[:, :-1]


def get_distillation_topk_logprobs_from_logits(
    student_logits: Tensor,
    teacher_topk_logits: Tensor,
    teacher_topk_indices: Tensor,
    zero_outside_topk: bool,
    calculate_entropy: bool,
    vocab_parallel_rank: int | None = None,
    vocab_parallel_group: Any = None,
    context_parallel_group: Any = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The student's and the teacher's logprobs at the teacher's ids, and perhaps MINUS the student's entropy.

    All lack the last position. The teacher is renormalised on its ids, and so is the student unless
    `zero_outside_topk`, which the entropy needs.

    Examples:
        >>> teacher = torch.zeros(1, 2, 2), torch.tensor([[[0, 3], [1, 2]]])
        >>> get_distillation_topk_logprobs_from_logits(torch.zeros(1, 2, 4), *teacher, True, True)
        (tensor([[[-1.3863, -1.3863]]]), tensor([[[-0.6931, -0.6931]]]), tensor([[-1.3863]]))
    """
    logits: Any = student_logits
    rank, group, context = vocab_parallel_rank, vocab_parallel_group, context_parallel_group
    if group is None and is_dtensor(logits):
        mesh, logits = logits.device_mesh, logits.to_local()
        group, context = mesh.get_group("tp"), mesh.get_group("cp") if "cp" in mesh.mesh_dim_names else None
        rank = group.rank()
    logits = _prepared(logits)
    ids = teacher_topk_indices.to(logits.device)
    _require_axes(student_logits=(logits, 3), teacher_topk_indices=(ids, 3))
    if ids.shape[-1] == 0:
        raise ValueError("the teacher's top k must have at least one token")
    if calculate_entropy and not zero_outside_topk:
        raise ValueError("calculate_entropy needs zero_outside_topk")
    start = 0 if group is None else integer("vocab_parallel_rank", rank) * logits.shape[-1]
    layout = SequenceLayout([0, logits.shape[1] * group_size(context)], context, logits.device)
    own, kept = layout.own_ids(ids), slice(max(ids.shape[1] - 1, 0))
    teacher = teacher_topk_logits.to(logits.device, torch.float32).log_softmax(-1)[:, kept]
    if not zero_outside_topk:
        raw = _vocab_parallel.raw_logits(
            logits, own, None if group is None else Place.in_group(group, start), start
        )
        return layout.gathered(raw)[:, kept].log_softmax(-1), teacher, None
    stats = (
        ops.token_stats(logits, own) if group is None else _vocab_parallel.stats(logits, own, group, start)
    )
    assert stats.logprob is not None
    both = layout.gathered(torch.cat([stats.logprob, -stats.entropy.unsqueeze(-1)], -1))[:, kept]
    return both[..., :-1], teacher, both[..., -1] if calculate_entropy else None


def _prepared(logits: Any, inference_only: bool = False) -> Tensor:
    # NeMo-RL works in float32, whatever it is given.
    logits = narrowed(logits)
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


def _sampled_logprobs(
    logits: Tensor, ids: Tensor, start: int, end: int, group: Any, inference_only: bool, sampling_params: Any
) -> Tensor:
    logits = _prepared(logits, inference_only)
    filters = () if sampling_params is None else (sampling_params.top_k, sampling_params.top_p)
    return _vocab_parallel.logprobs(logits, ids, group, _checked_start(logits, start, end), *filters)
