"""`Logits`: tensors together with how to read them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.arguments import integer, require_float_tensor
from logitcheck.ops.head import HeadSource
from logitcheck.ops.shards import VocabShard, is_dtensor, to_local
from logitcheck.ops.sources import ShardSource, Side
from logitcheck.ops.transform import make_transform


class Logits:
    """Logits `[..., V]`, read in float32 as `softcap * tanh(scale * x / softcap) / temperature`.

    Args:
        data: A tensor, a list of vocabulary shards in column order, or a DTensor.
        vocab_size: Columns from here on are padding and do not exist. Global under sharding.
        scale: Multiplies the raw logits.
        softcap: Bounds the scaled logits. -inf stays -inf.
        temperature: A number, or a tensor with one per row.
        shard: Says that `data` is this rank's part of a vocabulary split over a process group.
    """

    def __init__(
        self,
        data: Tensor | Sequence[Tensor],
        *,
        vocab_size: int | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        temperature: float | Tensor = 1.0,
        shard: VocabShard | None = None,
    ) -> None:
        self.data: Any = data
        if is_dtensor(data):
            data, shard = _local_part(data, -1, shard)
        tensors = _checked_shards(data)
        leading = tuple(tensors[0].shape[:-1])
        widths = [tensor.shape[-1] for tensor in tensors]
        real_size = _real_vocab_size(vocab_size, sum(widths), shard)
        transform = make_transform(scale, softcap, temperature, leading, tensors[0].device)
        self.side = Side(ShardSource(leading, widths, real_size, transform, shard), tensors)
        self._remember(_least_precise(tensors), vocab_size, softcap, temperature)

    @classmethod
    def from_hidden(
        cls,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        vocab_size: int | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        temperature: float | Tensor = 1.0,
        shard: VocabShard | None = None,
    ) -> "Logits":
        """The logits of an LM head, `hidden @ weight.T + bias`, multiplied one bounded slice at a time.

        With `shard`, or a DTensor weight, `weight` and `bias` are this rank's rows and `hidden` is the same
        on all ranks. Under autocast the product has autocast's dtype.
        """
        if is_dtensor(weight):
            if any(each.is_shard() and not each.is_shard(0) for each in weight.placements):  # type: ignore[attr-defined]
                raise ValueError("a DTensor weight may be sharded on its first axis only")
            weight, shard = _local_part(weight, 0, shard)
        given = (hidden, weight) if bias is None else (hidden, weight, bias)
        tensors = tuple(to_local(tensor)[0] if is_dtensor(tensor) else tensor for tensor in given)
        dtype = _checked_head(tensors)
        hidden = tensors[0]
        real_size = _real_vocab_size(vocab_size, weight.shape[0], shard)
        transform = make_transform(scale, softcap, temperature, tuple(hidden.shape[:-1]), hidden.device)
        logits = object.__new__(cls)
        logits.data = None
        logits.side = Side(HeadSource(hidden, weight.shape[0], dtype, real_size, transform, shard), tensors)
        logits._remember(dtype, vocab_size, softcap, temperature)
        return logits

    def _remember(
        self, dtype: torch.dtype, vocab_size: int | None, softcap: float | None, temperature: float | Tensor
    ) -> None:
        self.dtype = dtype
        self.vocab_size = vocab_size
        self.softcap = softcap
        self.temperature = temperature

    @property
    def scale(self) -> float:
        return self.side.source.transform.scale

    @property
    def shape(self) -> torch.Size:
        """The leading axes, then the whole vocabulary without padding."""
        return torch.Size((*self.side.source.leading, self.side.source.vocab_size))

    @property
    def device(self) -> torch.device:
        """Where results are put."""
        return self.side.tensors[0].device

    @property
    def group(self) -> Any:
        """The process group that shares the vocabulary, or None."""
        shard = self.side.source.shard
        return None if shard is None else shard.group

    def __repr__(self) -> str:
        return f"Logits(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @torch.no_grad()
    def read_rows(self, flat_rows: Tensor) -> Tensor:
        """A few whole rows `[n, V]`, transformed, in float32. A collective under a process group."""
        source = self.side.source
        flat_rows = flat_rows.to(self.device)
        index, outer = [], flat_rows
        for size in reversed(source.leading[1:]):
            index.append(outer % size)
            outer = outer // size
        pieces = source.read_rows(self.side.tensors, (outer, *reversed(index)))
        rows = torch.cat([piece.to(self.device, torch.float32) for piece in pieces], dim=-1)
        if source.shard is not None:
            rows = torch.nn.functional.pad(rows, (source.edges[0], source.vocab_size - source.edges[-1]))
            source.shard.sum_(rows)
        return source.transform.apply(rows, flat_rows)


LogitsLike = Logits | Tensor | Sequence[Tensor]


def as_logits(logits: LogitsLike) -> Logits:
    return logits if isinstance(logits, Logits) else Logits(logits)


def _local_part(dtensor: Any, vocab_axis: int, shard: VocabShard | None) -> tuple[Tensor, VocabShard | None]:
    if shard is not None:
        raise ValueError("a DTensor knows its own sharding; leave shard= out")
    return to_local(dtensor, vocab_axis)


def _checked_shards(data: Any) -> tuple[Tensor, ...]:
    tensors = tuple(data) if isinstance(data, (list, tuple)) else (data,)
    if not tensors:
        raise ValueError("the list of vocabulary shards is empty")
    for tensor in tensors:
        require_float_tensor("logits", tensor)
    for tensor in tensors[1:]:
        if tensor.shape[:-1] != tensors[0].shape[:-1]:
            raise ValueError(
                f"shards may differ only in their last axis, got {list(tensors[0].shape)} and {list(tensor.shape)}"
            )
    return tensors


def _checked_head(tensors: Sequence[Tensor]) -> torch.dtype:
    """Returns the dtype of the product."""
    hidden, weight = tensors[0], tensors[1]
    for name, tensor in zip(("hidden", "weight", "bias"), tensors, strict=False):
        require_float_tensor(name, tensor)
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [vocabulary, {hidden.shape[-1]}]")
    if len(tensors) > 2 and tensors[2].shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {list(tensors[2].shape)}, expected [{weight.shape[0]}]")
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    if any(tensor.dtype != hidden.dtype for tensor in tensors):
        dtypes = ", ".join(str(tensor.dtype) for tensor in tensors)
        raise TypeError(f"outside autocast, hidden, weight and bias need one dtype, got {dtypes}")
    return hidden.dtype


def _real_vocab_size(vocab_size: int | None, local_width: int, shard: VocabShard | None) -> int:
    if shard is not None and not isinstance(shard, VocabShard):
        raise TypeError(f"shard must be a VocabShard, got {type(shard).__name__}")
    if shard is not None and local_width != shard.width:
        raise ValueError(
            f"this rank has {local_width} columns, but its VocabShard was built for {shard.width}"
        )
    width = local_width if shard is None else shard.total_width
    if width == 0:
        raise ValueError("the logits have no columns")
    if vocab_size is None:
        return width
    vocab_size = integer("vocab_size", vocab_size)
    if not 0 < vocab_size <= width:
        raise ValueError(f"vocab_size must be between 1 and the logits' width {width}, got {vocab_size}")
    return vocab_size


def _least_precise(tensors: Sequence[Tensor]) -> torch.dtype:
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        if dtype == torch.float32 or tensor.dtype == torch.bfloat16:
            dtype = tensor.dtype
    return dtype
