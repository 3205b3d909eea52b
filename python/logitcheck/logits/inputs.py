"""Arguments as people have them: logits, and which rows count and what they should predict."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.formats.arrays import LOGIT_DTYPES, as_tensor, dtype_name, is_float8, logits_in, narrow
from logitcheck.ops.generated import is_generated

# Beyond this, float32 would round float64 logits by more than its own profile allows.
_LARGEST_OFFSET = 256.0


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """A check's own tensors belong on the CPU, whatever the caller made torch's default device."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def read_logits(given: Any) -> tuple[ops.Logits, list[str]]:
    """Logits from any framework, float type or output object, and what reading them changed."""
    if isinstance(given, ops.Logits):
        return given, []
    if is_generated(given):
        has_logits = bool(getattr(given, "logits", None))
        return ops.Logits(given), [] if has_logits else [
            "is generate()'s scores, which come after its samplers"
        ]
    given = logits_in(given)
    is_sharded = isinstance(given, list | tuple)
    shards = [as_tensor(shard) for shard in (given if is_sharded else [given])]
    foreign = {
        x.dtype for x in shards if isinstance(x, Tensor) and (x.dtype == torch.float64 or is_float8(x.dtype))
    }
    if foreign:
        shards = [narrow(shard.detach()) for shard in _without_large_offsets(shards)]
    notes = ["was rounded from float64 to float32"] if torch.float64 in foreign else []
    if not is_sharded:
        return ops.Logits(shards[0]), notes
    return ops.Logits(tuple(shards) if isinstance(given, tuple) else shards), notes


def _without_large_offsets(shards: list[Tensor]) -> list[Tensor]:
    """A row's offset does not change its distribution, but rounding at its size would hide a difference."""
    if not all(shard.dtype == torch.float64 and shard.ndim and shard.numel() for shard in shards):
        return shards
    peaks = torch.stack([shard.amax(-1, keepdim=True).to(shards[0].device) for shard in shards]).amax(0)
    offsets = peaks.where(peaks.isfinite() & (peaks.abs() > _LARGEST_OFFSET), 0)
    return [shard - offsets.to(shard.device) for shard in shards] if offsets.any() else shards


def checked_dtype(dtype: Any) -> str:
    """The name of a precision that a caller states."""
    if (name := dtype_name(dtype)) not in LOGIT_DTYPES:
        raise ValueError(f"a stated dtype must be one of {', '.join(LOGIT_DTYPES)}, not {dtype!r}")
    return name


def checked_top_k(top_k: int) -> int:
    if operator.index(top_k) < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    return operator.index(top_k)


def checked_mask(mask: Any, shape: Sequence[int]) -> Tensor:
    """A boolean CPU mask for logits of `shape`. Numbers must be 0 or 1, as in an attention mask."""
    if mask is None:
        return torch.ones(tuple(shape[:-1]), dtype=torch.bool, device="cpu")
    mask = _one_per_row("mask", mask, shape)
    if mask.dtype != torch.bool and (stray := mask[(mask != 0) & (mask != 1)]).numel():
        raise ValueError(f"mask must be True (or 1) for the rows that count, else 0; it holds {stray[0]:g}")
    return mask != 0


def checked_targets(targets: Any, shape: Sequence[int], mask: Tensor | None = None) -> Tensor | None:
    """int64 CPU ids for logits of `shape`, with -1 for padding and for rows outside `mask`."""
    if targets is None:
        return None
    targets = _one_per_row("targets", targets, shape)
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise TypeError(f"targets must be integer token ids, not {targets.dtype}")
    targets = targets.long().clamp(min=-1)
    if mask is not None:
        targets = targets.where(mask, -1)
    if (targets >= shape[-1]).any():
        raise IndexError(f"target id {int(targets.max())} is outside the vocabulary of {shape[-1]}")
    return targets


def _one_per_row(name: str, values: Any, shape: Sequence[int]) -> Tensor:
    tensor = torch.as_tensor(as_tensor(values), device="cpu").detach()
    if list(tensor.shape) != list(shape[:-1]):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but logits of shape {list(shape)} "
            f"need {list(shape[:-1])}"
        )
    return tensor
