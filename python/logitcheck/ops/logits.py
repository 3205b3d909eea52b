"""`Logits`: tensors together with how to read them."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.arguments import FLOAT_DTYPES, integer, require_float_tensor
from logitcheck.ops.collectives import can_raise_on, is_traced, is_transformed
from logitcheck.ops.dtensors import is_dtensor, local_head, local_part, vocab_shard
from logitcheck.ops.filters import checked_support, filtered, make_filter, read_filtered_rows
from logitcheck.ops.generated import is_generated, steps_as_positions
from logitcheck.ops.operand import Operand
from logitcheck.ops.shards import VocabShard
from logitcheck.ops.tiling import source_of
from logitcheck.ops.transform import make_transform


class Logits:
    """Logits `[..., V]` together with how to read them. It copies nothing, and is taken wherever logits are.

    The values are read in float32 as `softcap * tanh(scale * x / softcap) / temperature`. Then `support` and
    the filters drop tokens, which read as -inf. Ties at a filter's threshold are all kept. Each call finds
    the kept tokens anew, and that choice has no gradient.

    Args:
        data: A tensor, a list of vocabulary shards in column order, or a DTensor, in bfloat16, float16 or
            float32. Or the output of transformers' `generate()`, whose steps become positions, from its
            `logits` or else its `scores`. A bare tuple is read as shards, with a warning where it could be
            those steps.
        vocab_size: The real size of the vocabulary. Columns from here on are padding, and are ignored.
            Under sharding it counts the columns of all ranks.
        scale: A positive number that multiplies the raw logits. None means 1.
        softcap: A positive bound on the scaled logits, or None for none. -inf stays -inf.
        temperature: A positive number, or a tensor with one for each row or sequence. Axes line up from the
            left, so for `[B, S, V]` that is `[B, S]`, `[B, S, 1]`, `[B]` or `[B, 1, 1]`. It gets no gradient.
        shard: Says that `data` is this rank's part of a vocabulary that is split over a process group.
        top_k: Keeps the k likeliest tokens. None, 0 and -1 keep all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this.
        min_p: Keeps the tokens that have at least this share of the likeliest token's probability.
        filter_order: "transformers" applies top-k, top-p and min-p in that order, "vllm" puts min-p first,
            and "sglang" applies each to the whole row.
        support: The ids that a sampler kept, `[..., K]`, padded with -1. Every other token is dropped,
            before the filters.

    Raises:
        TypeError: If `data` is not dense floats of those dtypes.
        ValueError: If an option is out of range, or does not fit the shape or device of `data`.

    Examples:
        >>> padded = torch.tensor([[0.0, 1.0, 99.0]])
        >>> lc.log_softmax(lc.Logits(padded, vocab_size=2, temperature=0.5))
        tensor([[-2.1269, -0.1269]])
    """

    def __init__(
        self,
        data: Tensor | Sequence[Tensor],
        *,
        vocab_size: int | None = None,
        scale: float | None = 1.0,
        softcap: float | None = None,
        temperature: float | Tensor = 1.0,
        shard: VocabShard | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        filter_order: str = "transformers",
        support: Tensor | None = None,
    ) -> None:
        if type(data) is not Tensor and is_generated(data):
            data = steps_as_positions(data)
        self.data: Any = data
        if is_dtensor(data):
            dtensor: Any = data
            data, shard = dtensor.to_local(), vocab_shard(dtensor, dtensor.ndim - 1, shard)
        self._settle(_checked_shards(data), None, vocab_size, scale, softcap, temperature, shard)
        self._restrict((top_k, top_p, min_p, filter_order), support, None)

    @classmethod
    def from_hidden(
        cls,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        float32_logits: bool = False,
        vocab_size: int | None = None,
        scale: float | None = 1.0,
        softcap: float | None = None,
        temperature: float | Tensor = 1.0,
        shard: VocabShard | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        filter_order: str = "transformers",
        support: Tensor | None = None,
    ) -> "Logits":
        """The logits of an LM head, `hidden @ weight.T + bias`, without building them.

        Each call multiplies one bounded slice at a time, and backward does so again. Under autocast the
        product has autocast's dtype.

        Args:
            hidden: `[..., H]`. Ranks that share a vocabulary need the same rows.
            weight: `[V, H]`. With `shard`, or as a DTensor, it holds this rank's part of the vocabulary.
            bias: `[V]`, split as `weight` is.
            mask: True for the rows that count, `[...]`. The others are never multiplied, and their results
                and gradients are 0. A mask on a GPU makes each call wait for it; one on the CPU does not.
            float32_logits: Whether the product of 16-bit operands stays in float32, and is not rounded to
                16 bits. That needs no float32 copy of the weight.
            vocab_size: As for `Logits`, like all that follow: the real size of the vocabulary.
            scale: Multiplies the raw logits.
            softcap: Bounds the scaled logits.
            temperature: A number, or a tensor with one for each row or sequence.
            shard: Says that `weight` and `bias` are this rank's part of the vocabulary.
            top_k: Keeps the k likeliest tokens.
            top_p: Keeps the fewest likeliest tokens whose probabilities add up to this.
            min_p: Keeps the tokens that have at least this share of the likeliest token's probability.
            filter_order: "transformers", "vllm" or "sglang".
            support: The ids that a sampler kept, `[..., K]`, padded with -1.

        Returns:
            A `Logits`.

        Examples:
            >>> hidden, head = torch.randn(2, 5, 16), torch.nn.Linear(16, 1000)
            >>> lc.entropy(lc.Logits.from_hidden(hidden, head.weight, head.bias)).shape
            torch.Size([2, 5])
        """
        tensors, shard = local_head(hidden, [weight] if bias is None else [weight, bias], _checked(shard))
        logits = object.__new__(cls)
        logits.data = None
        dtype = checked_head(tensors)
        logits._settle(
            tensors,
            torch.float32 if float32_logits else dtype,
            vocab_size,
            scale,
            softcap,
            temperature,
            shard,
        )
        logits._restrict((top_k, top_p, min_p, filter_order), support, mask)
        return logits

    def _settle(
        self,
        tensors: tuple[Tensor, ...],
        head_dtype: torch.dtype | None,
        vocab_size: int | None,
        scale: float | None,
        softcap: float | None,
        temperature: float | Tensor,
        shard: VocabShard | None,
    ) -> None:
        width = sum([tensor.shape[-1] for tensor in tensors]) if head_dtype is None else tensors[1].shape[0]
        real_size = _real_vocab_size(vocab_size, width, _checked(shard))
        transform = make_transform(scale, softcap, temperature, tensors[0])
        place = None if shard is None else shard._place
        self._stored = Operand(tensors, head_dtype, real_size, transform, place)
        self.vocab_size, self.softcap, self.temperature, self.shard = vocab_size, softcap, temperature, shard

    def _restrict(self, settings: tuple[Any, Any, Any, str], support: Any, mask: Any) -> None:
        self._filter = make_filter(*settings, self._stored.vocab_size)
        if support is not None:
            self._stored = self._stored._replace(support=checked_support(support, self._stored))
        self.mask = None if mask is None else _checked_mask(local_part(mask), self._stored.leading())

    def _at_rows(self, index: tuple[Tensor, ...]) -> "Logits":
        """Enough of a `Logits` for the operators, with these rows and no mask."""
        part = object.__new__(Logits)
        part._stored, part._filter, part.shard, part.mask = (
            self._stored.rows(index),
            self._filter,
            self.shard,
            None,
        )
        return part

    @property
    def operand(self) -> Operand:
        """For the operators. A filter's floors are found anew each time, in case the logits changed."""
        if self.mask is not None:
            raise ValueError(
                "from_hidden(mask=) serves token_stats, logprobs, entropy, topk_logprobs, pair_stats and the "
                "divergences; leave it out here, and give a check its own mask="
            )
        return self._stored if self._filter is None else filtered(self._stored, self._filter)

    @property
    def scale(self) -> float:
        return self._stored.transform.scale

    @property
    def shape(self) -> torch.Size:
        """The leading axes, then the whole vocabulary without padding."""
        return torch.Size((*self._stored.leading(), self._stored.vocab_size))

    @property
    def dtype(self) -> torch.dtype:
        """That of the least precise shard, or of a head's product."""
        if self._stored.head_dtype is not None:
            return self._stored.head_dtype
        return min((tensor.dtype for tensor in self._stored.tensors), key=FLOAT_DTYPES.index)

    @property
    def device(self) -> torch.device:
        """Where results are put."""
        return self._stored.tensors[0].device

    @property
    def group(self) -> Any:
        """The process group that shares the vocabulary, or None."""
        return None if self.shard is None else self.shard.group

    def __repr__(self) -> str:
        return f"Logits(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @torch.no_grad()
    def read_rows(self, flat_rows: Tensor) -> Tensor:
        """A few whole rows, with the options applied. Under a process group, every rank must call it.

        Args:
            flat_rows: The n rows' indices, as if the leading axes were one.

        Returns:
            float32 `[n, V]`, without a gradient.
        """
        side = self.operand
        source, flat_rows = source_of(side), flat_rows.to(self.device)
        index, outer = [], flat_rows
        for size in reversed(side.leading()[1:]):
            index.append(outer % size)
            outer = outer // size
        pieces = (
            read_filtered_rows(side, flat_rows)
            if side.is_filtered()
            else source.read_rows((outer, *reversed(index)))
        )
        rows = torch.cat([piece.to(self.device, torch.float32) for piece in pieces], dim=-1)
        if side.place is not None:
            rows = torch.nn.functional.pad(rows, (source.edges[0], side.vocab_size - source.edges[-1]))
            rows = side.place.reduce(rows.contiguous(), "sum")
        return side.transform.apply(rows, flat_rows)


LogitsLike = Logits | Tensor | Sequence[Tensor]


def as_logits(logits: LogitsLike) -> Logits:
    """A `Logits` as it is, and anything else as one without options.

    Args:
        logits: Logits `[..., V]`, in any form that `token_stats` takes.

    Returns:
        A `Logits`.

    Examples:
        >>> lc.ops.as_logits([torch.zeros(2, 3), torch.zeros(2, 4)])
        Logits(shape=[2, 7], dtype=torch.float32, device=cpu)
    """
    return logits if isinstance(logits, Logits) else Logits(logits)


def _checked(shard: Any) -> VocabShard | None:
    if shard is not None and not isinstance(shard, VocabShard):
        raise TypeError(f"shard must be a VocabShard, got {type(shard).__name__}")
    return shard


def _checked_mask(mask: Any, leading: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a torch tensor, got {type(mask).__name__}")
    if tuple(mask.shape) != leading or not leading:
        raise ValueError(f"mask has shape {list(mask.shape)}, but hidden's rows have shape {list(leading)}")
    if mask.dtype != torch.bool and can_raise_on(mask) and ((mask != 0) & (mask != 1)).any():
        raise ValueError("mask must be True (or 1) for the rows that count, and else 0")
    return mask != 0


def _checked_shards(data: Any) -> tuple[Tensor, ...]:
    tensors = tuple(data) if isinstance(data, (list, tuple)) else (data,)
    if not tensors:
        raise ValueError("the list of vocabulary shards is empty")
    for tensor in tensors:
        require_float_tensor("logits", tensor)
    for tensor in tensors[1:]:
        if tensor.shape[:-1] != tensors[0].shape[:-1]:
            shapes = f"{list(tensors[0].shape)} and {list(tensor.shape)}"
            raise ValueError(f"shards may differ only in their last axis, got {shapes}")
    if isinstance(data, tuple) and _may_be_steps(tensors):
        warnings.warn(
            f"this tuple of {len(tensors)} tensors of shape {list(tensors[0].shape)} is read as vocabulary "
            "shards, side by side. If they are the steps of generate(), pass torch.stack(scores, 1); "
            "if they are shards, pass a list",
            stacklevel=3,
        )
    return tensors


def _may_be_steps(tensors: Sequence[Tensor]) -> bool:
    """generate() gives a tuple of `[B, V]`. So does `chunk`, but its pieces are views of one tensor."""
    if is_traced(tensors[0]) or is_transformed() or tensors[0].ndim != 2:
        return False
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    return len(storages) > 1 and all(tensor.shape == tensors[0].shape for tensor in tensors)


def checked_head(tensors: Sequence[Tensor]) -> torch.dtype:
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
