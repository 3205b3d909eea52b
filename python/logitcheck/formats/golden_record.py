"""One prompt of a golden file, and the checks that its parts pass whatever the container."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from logitcheck.errors import InputError
from logitcheck.formats.arrays import LOGIT_DTYPES, narrow
from logitcheck.formats.fingerprint import Fingerprint
from logitcheck.formats.llama_cpp import BaseRows
from logitcheck.formats.top_logprobs import TopLogprobs

MAX_RECORD_LOGITS = 2**31


StoredRows = torch.Tensor | Fingerprint | TopLogprobs | BaseRows


@dataclass(frozen=True)
class GoldenRecord:
    prompt: str
    tokens: list[int] | None  # MaxText's live mode stores none, and not every response has them
    logits: StoredRows  # one row for each of `positions`
    narrowed: bool = False  # it came as float64
    holds_both_sides: bool = False  # it is one half of a record from MaxText's live mode
    first: int = 0  # the position of the first row
    mask: torch.Tensor | None = None  # the rows that count, where the file says
    note: str | None = None  # for the report

    @property
    def positions(self) -> range:
        return range(self.first, self.first + self.logits.shape[0])

    @property
    def length(self) -> int:
        """How many tokens the sequence has. A list of logprobs has no row for the last one."""
        return len(self.tokens) if self.tokens else self.positions.stop + isinstance(self.logits, TopLogprobs)

    def at(self, positions: range) -> StoredRows:
        return self.logits[positions.start - self.first : positions.stop - self.first]

    def mask_at(self, positions: range) -> torch.Tensor:
        if self.mask is None:
            return torch.ones(len(positions), dtype=torch.bool)
        return self.mask[positions.start - self.first : positions.stop - self.first]


def shared_positions(*ranges: range) -> range:
    return range(max(each.start for each in ranges), min(each.stop for each in ranges))


def require_within_limit(positions: int, width: int) -> None:
    if positions * width > MAX_RECORD_LOGITS:
        raise InputError(
            f"{positions:,} positions of {width:,} logits exceed the limit of "
            f"{MAX_RECORD_LOGITS:,} for one record"
        )


def parse_numbers(values: Any, what: str) -> np.ndarray:
    """A flat list as float64. Strings count if they spell a number, as "NaN" does in strict JSON."""
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return values.astype(np.float64)
    if not isinstance(values, list | tuple):
        raise InputError(f"{what} is not a list of numbers")
    odd_types = set(map(type, values)) - {float, int, str}
    if type(None) in odd_types:
        raise InputError(f"{what} holds null; write a number, NaN, Infinity or -Infinity")
    if odd_types:
        raise InputError(f"{what} holds a {min(kind.__name__ for kind in odd_types)} where a number belongs")
    try:
        return np.fromiter(values, np.float64, len(values))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{what} holds something that is not a number ({str(error)[:80]})") from error


def parse_tokens(values: Any) -> list[int]:
    """Token ids from a list or an array, with or without a batch axis of 1."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if isinstance(values, list | tuple) and len(values) == 1 and isinstance(values[0], list | tuple):
        values = values[0]
    ids = parse_numbers(values, '"tokens"')
    bad = ~((ids == np.floor(ids)) & (np.abs(ids) < 2**31))
    if bad.any():
        raise InputError(f'"tokens" holds {ids[bad][0]:g}, which is not a token id')
    return ids.astype(np.int64).tolist()


def stack_rows(rows: Iterable[tuple[Sequence[int], Any]], positions: int | None) -> torch.Tensor:
    """float32 logits from (index, row) pairs, holding only one row as Python objects at a time.

    `positions` is the number of tokens, if known yet. It lets the first row show a record to be too large.
    """
    data = bytearray()
    count = width = 0
    for index, values in rows:
        if not index:
            raise InputError("the logits must be a list of rows, one for each token")
        if any(index[:-1]):
            raise InputError("the logits have a batch of more than one sequence")
        row = parse_numbers(values, f"row {count} of the logits")
        if count and len(row) != width:
            raise InputError(f"the logits are ragged: row {count} has {len(row)} values, row 0 has {width}")
        if not len(row):
            raise InputError(f"row {count} of the logits is empty")
        count, width = count + 1, len(row)
        require_within_limit(max(count, positions or 0), width)
        data += _as_float32(row).tobytes()
    if not count:
        raise InputError("the logits are empty")
    return torch.frombuffer(data, dtype=torch.float32).view(count, width)


def _as_float32(row: np.ndarray) -> np.ndarray:
    # NumPy first: waking torch's threads for every row costs more than the work.
    if np.abs(row).max(initial=0, where=np.isfinite(row)) <= np.finfo(np.float32).max:
        return row.astype(np.float32)
    return narrow(torch.from_numpy(row)).numpy()


def one_sequence(logits: torch.Tensor, positions: int | None) -> torch.Tensor:
    """`logits` as [positions, vocabulary], in a type that the kernels take."""
    shape = list(logits.shape)
    if len(shape) < 2 or any(size != 1 for size in shape[:-2]) or 0 in shape:
        raise InputError(f"the logits have shape {shape}, not [positions, vocabulary]")
    if positions is not None and shape[-2] != positions:
        raise InputError(
            f"there are {positions} tokens but the logits have shape {shape}; each token needs a row"
        )
    require_within_limit(*shape[-2:])
    return narrow(logits.reshape(shape[-2:]))


def restore_dtype(logits: torch.Tensor, name: Any) -> torch.Tensor:
    """`logits` in the type that the record says they had, which sets the default limits.

    The label is believed only if every value fits that type exactly.
    """
    dtype = LOGIT_DTYPES.get(name) if isinstance(name, str) else None
    if dtype is None or dtype == logits.dtype:
        return logits
    restored = logits.to(dtype)
    fits = all(((new == old) | old.isnan()).all() for new, old in zip(restored, logits, strict=True))
    return restored if fits else logits
