"""The fingerprint of a batch of logits, and its file. docs/fingerprints.md describes the format."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from logitcheck.errors import prefixed
from logitcheck.formats.arrays import LOGIT_DTYPES, dtype_name
from logitcheck.formats.checked_file import FileFormat
from logitcheck.formats.side import Sketch

FINGERPRINT_FILE = FileFormat("logitcheck.fingerprint", 1, "a fingerprint")
NOTES_KEY = "logitcheck.notes"  # in the metadata

# Each tensor's dtype, and whether it has one more axis than the rows do.
_TENSORS = {
    "logsumexp": (torch.float32, False),
    "entropy": (torch.float32, False),
    "top_ids": (torch.int64, True),
    "top_logprobs": (torch.float32, True),
    "range_logprobs": (torch.float32, True),
    "targets": (torch.int64, False),
    "target_logprobs": (torch.float32, False),
    "tokens": (torch.int64, False),
}


def range_edges(vocab_size: int, count: int) -> list[int]:
    """Where the vocabulary is cut into `count` ranges. Stored files depend on this rule."""
    return [vocab_size * index // count for index in range(count + 1)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fingerprint:
    """What a comparison needs of some logits, in under a kilobyte a token. `fingerprint` makes one.

    It can stand in for logits on any side of `compare`. Its tensors are on the CPU, and start with the shape
    of the logits without their last axis. Indexing it selects rows.

    Attributes:
        vocab_size: How many logits each row had.
        dtype: The dtype of the logits, which picks the default limits.
        logsumexp: Of each whole row. A top token's raw logit is its logprob plus this.
        entropy: Of each whole row, in nats.
        top_ids: The likeliest tokens, in falling order.
        top_logprobs: Their logprobs.
        range_logprobs: The log of the probability in each of up to 128 equal ranges of ids, which shows
            damage outside the top tokens.
        targets: The id that each row should predict, if those were given.
        target_logprobs: Their logprobs.
        tokens: The model's input ids, if you set them with `dataclasses.replace`.
        metadata: Any strings of your own, set in the same way.

    Examples:
        >>> lc.fingerprint(torch.randn(2, 5, 2000)).save("logits.safetensors")
        >>> taken = lc.Fingerprint.load("logits.safetensors")
        >>> taken[:, :-1].flatten()
        Fingerprint(shape=[8, 2000], dtype=float32, top_k=20)
        >>> taken[0, 0].nbytes
        760
    """

    vocab_size: int
    dtype: torch.dtype
    logsumexp: Tensor
    entropy: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    range_logprobs: Tensor
    targets: Tensor | None = None
    target_logprobs: Tensor | None = None
    tokens: Tensor | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    whole = None  # it holds only some logits

    def __post_init__(self) -> None:
        if self.tokens is not None:
            tokens = torch.as_tensor(self.tokens, device="cpu")
            object.__setattr__(self, "tokens", tokens if tokens.is_floating_point() else tokens.long())
        rows = self.logsumexp.shape
        for name, tensor in self._tensors().items():
            dtype, has_columns = _TENSORS[name]
            if tensor.dtype != dtype:
                raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")
            if tensor.ndim != len(rows) + has_columns or tensor.shape[: len(rows)] != rows:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, but the rows are {list(rows)}")
            if has_columns and not 1 <= tensor.shape[-1] <= self.vocab_size:
                raise ValueError(f"{name} has {tensor.shape[-1]} columns for {self.vocab_size} ids")
        if self.top_ids.shape != self.top_logprobs.shape:
            raise ValueError("top_ids and top_logprobs differ in shape")
        if ((self.top_ids < 0) | (self.top_ids >= self.vocab_size)).any():
            raise ValueError(f"top_ids must lie in [0, {self.vocab_size})")
        if (self.targets is None) != (self.target_logprobs is None):
            raise ValueError("targets and target_logprobs go together")
        if not all(isinstance(text, str) for pair in self.metadata.items() for text in pair):
            raise TypeError("metadata must map strings to strings")

    @property
    def shape(self) -> torch.Size:
        """The shape of the logits that this stands for."""
        return torch.Size([*self.logsumexp.shape, self.vocab_size])

    @property
    def leading(self) -> torch.Size:
        return self.logsumexp.shape

    @property
    def notes(self) -> list[str]:
        """What reading the logits changed."""
        return [self.metadata[NOTES_KEY]] if NOTES_KEY in self.metadata else []

    def sketch(self, top_k: int, targets: Tensor | None, like: Sketch | None = None) -> Sketch:
        flat = self.flatten()
        listed = flat.top_ids, flat.top_logprobs, flat.top_logprobs[:, -1]
        return Sketch(*listed, flat.range_logprobs, flat.logsumexp, flat.entropy, flat.target_logprobs)

    @property
    def top_k(self) -> int:
        return self.top_ids.shape[-1]

    @property
    def finite(self) -> Tensor:
        """False for the rows that held NaN, +inf or nothing but -inf."""
        return self.logsumexp.isfinite()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def __repr__(self) -> str:
        return f"Fingerprint(shape={list(self.shape)}, dtype={dtype_name(self.dtype)}, top_k={self.top_k})"

    def __getitem__(self, index: Any) -> "Fingerprint":
        """Some of the rows: any index that a tensor of the leading shape takes."""
        rows = torch.arange(self.logsumexp.numel(), device="cpu").reshape(self.logsumexp.shape)[index]
        return self.flatten()._map(lambda tensor: tensor[rows])

    def flatten(self) -> "Fingerprint":
        """The same rows along one axis."""
        count, axes = self.logsumexp.numel(), self.logsumexp.ndim
        return self if axes == 1 else self._map(lambda tensor: tensor.reshape(count, *tensor.shape[axes:]))

    @staticmethod
    def concat(parts: Sequence["Fingerprint"]) -> "Fingerprint":
        """Join fingerprints along their first axis.

        Args:
            parts: Fingerprints of one vocabulary, dtype and `top_k`. The first one's metadata is kept.
        """
        if not parts:
            raise ValueError("there are no fingerprints to join")
        tensors = [part._tensors() for part in parts]
        kinds = [
            (part.vocab_size, part.dtype, {name: list(tensor.shape[1:]) for name, tensor in held.items()})
            for part, held in zip(parts, tensors, strict=True)
        ]
        for kind in kinds:
            if kind != kinds[0]:
                raise ValueError(f"cannot join fingerprints of different kinds: {kinds[0]} and {kind}")
        joined: dict[str, Any] = {name: torch.cat([held[name] for held in tensors]) for name in tensors[0]}
        return replace(parts[0], **joined)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which appears whole or not at all.

        Args:
            path: The file to write or replace. Missing folders are made.
        """
        header = {
            "vocab_size": str(self.vocab_size),
            "dtype": dtype_name(self.dtype),
            "metadata": json.dumps(dict(self.metadata), sort_keys=True),
        }
        FINGERPRINT_FILE.save(path, header, self._tensors())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Fingerprint":
        """Read what `save` wrote.

        Args:
            path: The file to read.

        Raises:
            InputError: The file is damaged, is from a newer release, or is not a fingerprint.
        """

        def build(header: Mapping[str, str], **tensors: Any) -> Fingerprint:
            return Fingerprint(
                vocab_size=int(header["vocab_size"]),
                dtype=LOGIT_DTYPES[header["dtype"]],
                metadata=dict(json.loads(header["metadata"])),
                **tensors,
            )

        with prefixed(path):
            return FINGERPRINT_FILE.load(path, build)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in _TENSORS if (tensor := getattr(self, name)) is not None}

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Fingerprint":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self._tensors().items()}
        return replace(self, **changed)
