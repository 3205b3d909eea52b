"""The few logprobs that a server gives for each row, as a side of a check."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitcheck.errors import InputError
from logitcheck.formats.arrays import LOGIT_DTYPES, dtype_name
from logitcheck.formats.responses.shapes import read_replies
from logitcheck.formats.responses.table import NO_ENTRY, NO_VALUE, LogprobTable, tabulate
from logitcheck.formats.side import Sketch

# A response does not say what its model computes in, and this is what most are served in.
SERVED_DTYPE = torch.bfloat16

_MOST_MASS = 1.02  # a list may add up to a little more than 1 when it is rounded
_LOWEST_PEAK = -24 * math.log(2)  # some token is this likely in any vocabulary of up to 2^24
# llama.cpp adds a whole vocabulary up in float32, one by one, so its probabilities sum to as much as 1.00025.
_SERVED_MASS_ERROR = 1e-3


class TopLogprobs:
    """The few logprobs that a server gives for each row, which can stand in for logits in `compare`.

    They are those of the likeliest tokens, or of the chosen ones, or both. A finite logprob of -9999 or less
    is how servers write "unknown", and is left out. Indexing selects rows.

    Args:
        ids: The likeliest tokens of each row, `[..., k]`, or None. No token outside a list may be likelier
            than those in it, but the chosen token may be added to it. The id -1 marks a missing entry.
        logprobs: Their logprobs, normalised over the whole vocabulary.
        targets: The chosen token of each row, `[...]`. A negative id means that the row has none.
        target_logprobs: Their logprobs.
        dtype: The precision that the model computed in, which picks the default limits. By default it is
            the dtype of the logprobs.

    Attributes:
        target_known: For each row, whether its chosen token has a logprob. If not, that logprob is NaN.

    Examples:
        >>> top = lc.TopLogprobs([[2, 0]], torch.tensor([[0.6, 0.3]]).log())
        >>> result = lc.compare(top, torch.tensor([[0.3, 0.1, 0.6]]).log())
        >>> result.passed, result.is_lower_bound, round(result.covered_mass, 3)
        (True, True, 0.9)
        >>> chosen_only = lc.TopLogprobs(None, None, targets=[2], target_logprobs=[-0.51])
    """

    vocab_size = whole = tokens = None
    notes: Sequence[str] = ()

    def __init__(
        self,
        ids: Any,
        logprobs: Any,
        *,
        targets: Any = None,
        target_logprobs: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if (ids is None) != (logprobs is None) or (targets is None) != (target_logprobs is None):
            raise InputError("ids go together with logprobs, and targets with target_logprobs")
        if ids is None and targets is None:
            raise InputError("give ids and logprobs, or targets and target_logprobs, or both")
        values = torch.as_tensor(target_logprobs if logprobs is None else logprobs)
        self.dtype = dtype or (values.dtype if values.dtype in LOGIT_DTYPES.values() else torch.float32)
        if self.dtype not in LOGIT_DTYPES.values():
            raise InputError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
        if ids is None:
            ids = logprobs = torch.empty(*values.shape, 0)
        ids, logprobs, is_sentinel = _entries("ids", ids, logprobs)
        if not ids.ndim:
            raise InputError("ids and logprobs need a last axis, along which a row's tokens are listed")
        self.ids = ids.masked_fill(is_sentinel, NO_ENTRY)
        self.logprobs = logprobs.masked_fill(self.ids < 0, -math.inf)
        self._left_out = is_sentinel.sum(-1)
        self.targets: Tensor | None = None
        self.target_logprobs: Tensor | None = None
        self.target_known = torch.zeros(self.leading, dtype=torch.bool)
        if targets is not None:
            self.targets, values, is_sentinel = _entries("targets", targets, target_logprobs)
            if values.shape != self.leading:
                raise InputError(f"targets have shape {list(values.shape)}, not {list(self.leading)}")
            self.target_known = (self.targets >= 0) & ~is_sentinel
            self.target_logprobs = values.where(self.target_known, math.nan)
        self._check_values()

    @classmethod
    def from_response(
        cls,
        response: Any,
        *,
        part: str | None = None,
        tokenizer: Any = None,
        choice: int | None = None,
        dtype: torch.dtype = SERVED_DTYPE,
    ) -> "TopLogprobs":
        """Read a response of OpenAI, vLLM, SGLang, llama.cpp, TGI or Ollama.

        Args:
            response: Parsed JSON, the engine's own object, or the text of a saved stream.
            part: "prompt" or "generated". The default is the prompt if it was scored. A prompt of T tokens
                gives T - 1 rows, which line up with `logits[:-1]`.
            tokenizer: Needed if the response names tokens by their text or bytes, and not by id.
            choice: The number of the sequence to read, if the response has several.
            dtype: The precision that the server computed in, which picks the default limits.

        Examples:
            >>> steps = {"output_token_logprobs": [[-0.5, 7, None]]}  # as SGLang has them
            >>> lc.TopLogprobs.from_response({"meta_info": steps}).targets.tolist()
            [7]
        """
        replies = read_replies(response)
        if (len(replies) > 1) if choice is None else (choice not in range(len(replies))):
            raise InputError(f"give choice= a number from 0 to {len(replies) - 1}, one for each sequence")
        return cls.from_table(tabulate(replies[choice or 0].rows(part), tokenizer), dtype)

    @classmethod
    def from_table(cls, table: LogprobTable, dtype: torch.dtype = SERVED_DTYPE) -> "TopLogprobs":
        side = cls(
            table.ids,
            table.logprobs,
            targets=table.targets,
            target_logprobs=table.target_logprobs,
            dtype=dtype,
        )
        side._left_out += torch.tensor(table.left_out)
        side.notes = table.notes
        return side

    @staticmethod
    def concat(parts: Sequence["TopLogprobs"]) -> "TopLogprobs":
        """Join lists along their first axis.

        Args:
            parts: Lists of one dtype, all with targets or all without. Shorter ones are padded.
        """
        if len({(part.dtype, part.targets is None, part.leading[1:]) for part in parts}) != 1:
            raise InputError("the parts must have one dtype and inner shape, and all have targets or none")
        width = max(part.top_k for part in parts)
        joined = parts[0]._with(lambda name: torch.cat([part._padded(name, width) for part in parts]))
        joined.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        return joined

    @property
    def leading(self) -> torch.Size:
        """The shape of the rows."""
        return self.ids.shape[:-1]

    @property
    def shape(self) -> torch.Size:
        return self.ids.shape

    @property
    def top_k(self) -> int:
        return self.ids.shape[-1]

    @property
    def known(self) -> Tensor:
        """True for the rows that have any logprob."""
        return (self.ids >= 0).any(-1) | self.target_known

    @property
    def left_out(self) -> int:
        """How many entries were sentinels, or had an id that could not be told."""
        return int(self._left_out.sum())

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"TopLogprobs(rows={list(self.leading)}, top_k={self.top_k}, dtype={dtype_name(self.dtype)})"

    def __getitem__(self, index: Any) -> "TopLogprobs":
        """Some of the rows: any index that a tensor of the leading shape takes."""
        rows, flat = torch.arange(self.leading.numel()).reshape(self.leading)[index], self.flatten()
        return flat._with(lambda name: getattr(flat, name)[rows])

    def flatten(self) -> "TopLogprobs":
        """The same rows along one axis."""
        count, axes = self.leading.numel(), len(self.leading)
        return self._with(lambda name: (held := getattr(self, name)).reshape(count, *held.shape[axes:]))

    def sketch(self, top_k: int, targets: Tensor | None, like: Sketch | None = None) -> Sketch:
        """The list, likeliest first, and then the target where the list lacks it."""
        flat = self.flatten()
        # A list of no width gets a first column all the same, so that no target passes for the top token.
        ids, logprobs = _likeliest_first(*(flat._padded(name, 1) for name in ("ids", "logprobs")))
        target = torch.full_like(ids[:, :1], NO_ENTRY) if flat.targets is None else flat.targets[:, None]
        value = logprobs[:, :1] if flat.target_logprobs is None else flat.target_logprobs[:, None]
        # Servers add the chosen token to a list whatever its rank, so it says nothing of the others.
        ceiling = logprobs.masked_fill(ids == target, 0).amin(-1).masked_fill((ids < 0).any(-1), 0)
        is_added = flat.target_known[:, None] & (ids != target).all(-1, keepdim=True)
        ids = torch.cat([ids, target.where(is_added, NO_ENTRY)], -1)
        logprobs = torch.cat([logprobs, value.where(is_added, -math.inf)], -1)
        is_broken = logprobs.isnan().any(-1) | (value[:, 0].isnan() & flat.target_known)
        return Sketch(
            top_ids=ids,
            top_logprobs=logprobs,
            ceiling=ceiling,
            range_logprobs=torch.zeros(len(ids), 1),
            logsumexp=torch.zeros(len(ids)).masked_fill(is_broken, math.nan),
            target_logprobs=flat.target_logprobs,
            mass_error=_rounding_of_mass(logprobs) + _SERVED_MASS_ERROR * (self.dtype != torch.float32),
            left_out=flat._left_out,
        )

    def _padded(self, name: str, width: int) -> Tensor:
        held, filler = getattr(self, name), {"ids": NO_ENTRY, "logprobs": -math.inf}.get(name)
        return held if filler is None else pad(held, (0, max(width - self.top_k, 0)), value=filler)

    def _with(self, tensor_for: Callable[[str], Tensor]) -> "TopLogprobs":
        changed = copy.copy(self)
        for name in ("ids", "logprobs", "targets", "target_logprobs", "target_known", "_left_out"):
            if getattr(self, name) is not None:
                setattr(changed, name, tensor_for(name))
        return changed

    def _check_values(self) -> None:
        ordered = self.ids.sort().values
        if (twice := ordered[..., 1:][(ordered.diff() == 0) & (ordered[..., 1:] >= 0)]).numel():
            raise InputError(f"a row lists the id {int(twice[0])} twice")
        masses = [
            self.logprobs.logsumexp(-1),
            *([] if self.target_logprobs is None else [self.target_logprobs]),
        ]
        has_peak = (self.ids >= 0).all(-1) & (self.top_k > 1)
        is_wrong = has_peak & (masses[0] < _LOWEST_PEAK) & masses[0].isfinite()
        for mass in masses:
            is_wrong |= mass > math.log(_MOST_MASS)
        if is_wrong.any():
            raise InputError(
                f"these are logits, not logprobs: in {int(is_wrong.sum())} of {is_wrong.numel()} rows no "
                "distribution has such values (vLLM does this under --logprobs-mode raw_logits)"
            )


def _entries(name: str, ids: Any, logprobs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """int64 ids, float32 logprobs, and which of those are sentinels."""
    ids, logprobs = (torch.as_tensor(values).detach().cpu() for values in (ids, logprobs))
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise InputError(f"{name} must be integer token ids, not {dtype_name(ids.dtype)}")
    if ids.shape != logprobs.shape:
        raise InputError(f"{name} have shape {list(ids.shape)}, but their logprobs {list(logprobs.shape)}")
    ids = ids.long().clamp(min=NO_ENTRY)
    return ids, logprobs.float(), (logprobs <= NO_VALUE) & logprobs.isfinite() & (ids >= 0)


def _likeliest_first(ids: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """A gap stays behind the entries before it, so that a lost top token is not replaced by the second."""
    before = logprobs.masked_fill(ids < 0, math.inf).cummin(-1).values
    order = logprobs.where(ids >= 0, before).argsort(dim=-1, descending=True, stable=True)
    return ids.gather(-1, order), logprobs.gather(-1, order)


def _rounding_of_mass(logprobs: Tensor) -> Tensor:
    """How far a row's listed mass can be off, if its values were stored in 16 bits, as TGI's are."""
    step = torch.zeros(len(logprobs))
    for dtype in (torch.float16, torch.bfloat16):
        step.masked_fill_((logprobs.to(dtype).float() == logprobs).all(-1), torch.finfo(dtype).eps)
    return step * torch.special.entr(logprobs.exp()).abs().sum(-1)
