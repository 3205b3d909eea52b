"""The dumps that say which tokens a step held: ids, positions and sequence lengths."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.dumps.layout.unshard import data_parallel_groups, unshard_side
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.dims import Split, parse_dims
from logitcheck.checks.dumps.read.index import DumpFile, grouped
from logitcheck.checks.dumps.read.load import Dump, load_dump
from logitcheck.errors import InputError, LayoutError
from logitcheck.verdict.notes import Notes

AUXILIARY_NAMES = frozenset(
    {
        *("input_ids", "positions", "seq_lens", "rids", "req_pool_indices"),  # SGLang's
        *("cu_seqlens_q", "cu_seqlens_kv", "position_ids", "qkv_format"),  # Megatron's
    }
)


class Auxiliary:
    """One side's auxiliary dumps, read on demand. `--filter` does not hide them."""

    def __init__(self, label: str, files: Iterable[DumpFile], options: Options) -> None:
        self.label = label
        self._options = options
        own = (file for file in files if file.name in AUXILIARY_NAMES)
        self._files = grouped(own, lambda file: (file.name, file.step, file.duplicate_index))
        self.load = lru_cache(maxsize=1024)(partial(load_dump, trust_pickle=options.trust_pickle))

    def files(self, name: str) -> list[DumpFile]:
        found = (file for key, files in self._files.items() if key[0] == name for file in files)
        return sorted(found, key=lambda file: (file.step, file.rank, file.dump_index))

    def dumps(self, name: str, step: int, duplicate: int) -> list[Dump]:
        """A name dumped once for each micro-batch gives that batch's files, any other name its first."""
        files = self._files.get((name, step, duplicate)) or self._files.get((name, step, 0), [])
        return [self.load(file) for file in files]

    def context_length(self) -> int:
        """How far the dumped positions reach; 0 without any."""
        length = 0
        for file in self.files("positions") + self.files("position_ids"):
            with suppress(InputError, TypeError, ValueError, RuntimeError):  # its bundle judges what it holds
                length = max(
                    length, int(torch.as_tensor(self.load(file).value, device="cpu").long().max()) + 1
                )
        return length

    def lengths_of(self, dump: Dump, split: Split) -> Sequence[int] | None:
        """Packed sequences are divided one by one over context-parallel ranks."""
        if not (split.zigzag or (split.axis == "cp" and self._options.aligner)):
            return None
        for name in ("cu_seqlens_q", "seq_lens"):
            if found := self.value_beside(dump, name):
                return sequence_lengths(name, found.value)
        return None

    def value_beside(self, dump: Dump, name: str) -> Dump | None:
        """The file of this name from the same step, and from the same rank if it has one."""
        found = self.dumps(name, dump.file.step, dump.file.duplicate_index)
        return min(found, key=lambda other: other.file.rank != dump.file.rank, default=None)

    def per_token(self, dumps: list[Dump]) -> Tensor:
        """Ids or positions from the ranks of one data-parallel group, whole, as `[t]` or `[b, s]`."""
        first = dumps[0]
        if not isinstance(first.value, Tensor):
            return torch.tensor(first.value, dtype=torch.int64, device="cpu")
        dims = first.dims
        if dims is None and first.place("cp").size > 1:
            packed = first.value.ndim == 1 or self.value_beside(first, "cu_seqlens_q")
            dims = parse_dims("b " * (first.value.ndim - 1) + f"{'t' if packed else 's'}[cp:zigzag]")
        notes = Notes()
        needed = dumps if dims or first.mesh else dumps[:1]
        side = unshard_side(self.label, needed, dims, self.lengths_of, notes)
        if notes.errors:
            raise LayoutError(f"{first.file.name}: {notes.errors[0].message}")
        whole = side.steps.get(first.file.step, first.value)
        return whole.T if side.axes == (("s",), ("b",)) else whole

    def batches(self, step: int, duplicate: int) -> list[list[Dump]]:
        """A step's `input_ids` files, one list for each data-parallel rank that was busy."""
        dumps = self.dumps("input_ids", step, duplicate)
        return data_parallel_groups(dumps, dumps[0].dims)


def sequence_lengths(name: str, value: Any) -> list[int]:
    numbers = torch.as_tensor(value, dtype=torch.int64, device="cpu").flatten()
    return (numbers.diff() if name == "cu_seqlens_q" else numbers).tolist()
