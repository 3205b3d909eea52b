"""Reading the logits: everything that a verdict needs, as a few numbers per row."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitcheck import ops
from logitcheck.checks.bound import kl_from_entropy, kl_lower_bound
from logitcheck.checks.fingerprint import as_side, fingerprint
from logitcheck.checks.inputs import checked_dtype, checked_mask, checked_targets
from logitcheck.checks.lists import equally_short
from logitcheck.checks.rows import Errors, Rows, Tops
from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.fingerprint import range_edges
from logitcheck.formats.side import Side, Sketch
from logitcheck.formats.table import RowTable, concat
from logitcheck.verdict.limits import Limits

RowReader = Callable[[Tensor], tuple[Tensor, Tensor]]

# Per side and row, for the report and the diagnosis, which under a bound has no whole rows to go on.
_KEPT_TOKENS, _KEPT_BOUND_TOKENS = 5, 20
_BOUND_ROWS = 2048  # keeps the bound's float64 temporaries to a few tens of MB
# Below this a float32 probability is 0, so masks of -1e4, finfo.min and -inf all mean the same.
_NO_MASS = -100.0
_ANY_VOCABULARY = 2**30


@dataclass(frozen=True)
class Setting:
    """What was compared, apart from the rows."""

    vocab_size: int | None  # None if no side knows it
    dtypes: dict[str, str]  # by side: "actual", "expected" and perhaps "baseline"
    is_lower_bound: bool
    notes: tuple[str, ...]
    lists: frozenset[str] = frozenset()  # the sides that are bare lists


class Measurement(NamedTuple):
    setting: Setting
    shape: torch.Size
    rows: Rows
    read_rows: RowReader  # expected and actual at some flat rows; a collective under a process group


@dataclass(frozen=True)
class _Pair(RowTable):
    kl: Tensor
    expected: Tops
    actual: Tops
    covered_mass: Tensor | None = None
    is_blank: Tensor | None = None
    left_out: Tensor | None = None


_Measured = tuple[_Pair, RowReader]


@torch.no_grad()
def measure(
    given: Mapping[str, Any],
    stated_dtypes: Mapping[str, Any] | None,
    mask: Any,
    targets: Any,
    top_k: int,
    limits: Limits,
) -> Measurement:
    """`given` has "actual", "expected" and "baseline", which may be None."""
    sides = {name: as_side(side) for name, side in given.items() if side is not None or name != "baseline"}
    if unknown := set(stated_dtypes or ()) - set(sides):
        raise ValueError(f"dtypes names {unknown.pop()!r}, but the sides are {', '.join(sides)}")
    leading, vocab_size = _common_shape(sides)
    shape = (*leading, vocab_size or _ANY_VOCABULARY)
    counted = checked_mask(mask, shape)
    stored = {name: side for name, side in sides.items() if side.whole is None}
    lists = frozenset(name for name, side in stored.items() if side.vocab_size is None)
    _refuse_different_ids("input tokens", {name: side.tokens for name, side in stored.items()}, counted)
    targets = _common_targets(checked_targets(targets, shape, counted), stored, counted)
    top_k = min(top_k, shape[-1])

    reference = sides["expected"]
    # An error and its floor are only comparable when both are exact, or bounds that know as much.
    if "baseline" in sides and lists - {"expected"}:
        sides["actual"], sides["baseline"] = equally_short([sides["actual"], sides["baseline"]], targets)
    elif stored and "baseline" in sides and reference.whole is not None:
        reference = as_side(fingerprint(reference.whole, top_k=top_k, targets=targets))
    pair, read_rows = _measure_pair(reference, sides["actual"], targets, top_k)
    # Of a list, the targets may be all that there is to compare.
    compared = (torch.full(leading, -1) if targets is None else targets) if lists else None
    floor = _measure_pair(reference, sides["baseline"], compared, top_k)[0] if "baseline" in sides else None
    logprob_rtol = limits.get("logprob_rtol", 0.0)
    kept = _KEPT_BOUND_TOKENS if stored else _KEPT_TOKENS
    rows = Rows(
        counted=counted.reshape(-1),
        has_target=(torch.zeros_like(counted) if targets is None else targets >= 0).reshape(-1),
        expected=_trimmed(pair.expected, kept, bool(lists)),
        actual=_trimmed(pair.actual, kept, bool(lists)),
        errors=_errors(pair, top_k, logprob_rtol, compared),
        baseline=None if floor is None else _errors(floor, top_k, logprob_rtol, compared),
        covered_mass=pair.covered_mass,
    )
    if lists:
        rows = _without_blanks(rows, [pair] if floor is None else [pair, floor])
    dtypes = {name: dtype_name(side.dtype) for name, side in sides.items()}
    dtypes |= {name: checked_dtype(dtype) for name, dtype in (stated_dtypes or {}).items()}
    notes = [f"{name} {note}" for name, side in sides.items() for note in side.notes]
    setting = Setting(vocab_size, dtypes, bool(stored), (*notes, *_other_texts(given)), lists)
    return Measurement(setting, leading, rows.map(Tensor.cpu), read_rows)


def _other_texts(given: Mapping[str, Any]) -> list[str]:
    """A note, if both sides come from `generate()` and chose different tokens."""
    ours, theirs = (getattr(given[name], "sequences", None) for name in ("actual", "expected"))
    if ours is None or theirs is None or ours.shape != theirs.shape or torch.equal(ours.cpu(), theirs.cpu()):
        return []
    return ["the sides generated different tokens, and the rows after those saw different text"]


def _common_shape(sides: dict[str, Side]) -> tuple[torch.Size, int | None]:
    expected = sides["expected"]
    vocab_size = next(filter(None, (side.vocab_size for side in (expected, *sides.values()))), None)
    for name, side in sides.items():
        if side.leading != expected.leading:
            ours, theirs = ([*each.leading, each.vocab_size or vocab_size] for each in (side, expected))
            swapped = ": are two axes swapped?" if sorted(side.leading) == sorted(expected.leading) else ""
            raise ValueError(f"{name} has shape {ours}, but expected has {theirs}{swapped}")
        if side.vocab_size not in (None, vocab_size):
            raise ValueError(
                f"{name} has {side.vocab_size} columns and expected has {vocab_size}; if the extra ones "
                "are padding, say where the vocabulary ends with Logits(..., vocab_size=)"
            )
    return expected.leading, vocab_size


def _common_targets(given: Tensor | None, stored: dict[str, Side], counted: Tensor) -> Tensor | None:
    """The targets whose logprob every side can give: the caller's, or else the fingerprints' own."""
    held = {name: side.targets for name, side in stored.items()}
    # A list has no target where the token's id could not be told.
    told = [
        side.targets >= 0 for side in stored.values() if side.vocab_size is None and side.targets is not None
    ]
    is_told = torch.stack([torch.ones_like(counted), *told]).all(0)
    _refuse_different_ids("targets", {"the targets argument": given, **held}, counted & is_told)
    needed = [ids for name, ids in held.items() if name != "baseline" or stored[name].top_k == 0]
    if any(ids is None for ids in needed):
        if given is not None:
            raise ValueError("targets were given, but a fingerprint or a list was made without targets=")
        return None
    found = needed[0] if needed else given
    return None if found is None else found.where(is_told, -1)


def _refuse_different_ids(what: str, ids: dict[str, Tensor | None], counted: Tensor) -> None:
    present = [(name, tensor) for name, tensor in ids.items() if tensor is not None]
    for name, tensor in present[1:]:
        if (places := ((tensor != present[0][1]) & counted).nonzero()).shape[0]:
            raise ValueError(
                f"the {what} of {present[0][0]} and of {name} differ, first at {places[0].tolist()}: "
                "the two did not see the same data"
            )


def _measure_pair(expected: Side, actual: Side, targets: Tensor | None, top_k: int) -> _Measured:
    p, q = expected.whole, actual.whole
    if p is None or q is None:
        return _measure_bound(expected, actual, targets, top_k)
    stats = ops.pair_stats(p, q, None if targets is None else targets.to(p.device), top_k=top_k)

    def tops(own: Any, other_logprobs: Any) -> Tops:
        other_logprobs = other_logprobs.reshape(-1, top_k)
        return Tops(
            logsumexp=own.logsumexp.reshape(-1),
            entropy=own.entropy.reshape(-1),
            target_logprob=(torch.zeros_like(own.entropy) if targets is None else own.logprob).reshape(-1),
            top_ids=own.top_ids.reshape(-1, top_k),
            top_logprobs=own.top_logprobs.reshape(-1, top_k),
            other_logprobs=other_logprobs,
            other_known=torch.ones_like(other_logprobs, dtype=torch.bool),
        )

    pair = _Pair(stats.kl.reshape(-1), tops(stats.p, stats.q_at_p_top), tops(stats.q, stats.p_at_q_top))
    return pair, lambda rows: (p.read_rows(rows).cpu(), q.read_rows(rows).cpu())


def _measure_bound(expected: Side, actual: Side, targets: Tensor | None, top_k: int) -> _Measured:
    # A side that holds only some ids goes first, so that a whole one can be asked for just those.
    vocab_size = expected.vocab_size or actual.vocab_size or _ANY_VOCABULARY

    def sketch(side: Side, like: Sketch | None = None) -> Sketch:
        found = side.sketch(top_k, targets, like)
        if (strays := found.top_ids[found.top_ids >= vocab_size]).numel():
            raise ValueError(
                f"a list has the id {int(strays[0])}, outside the other side's vocabulary of {vocab_size}: "
                "the tokenizers differ, or padding was not masked"
            )
        return found

    if expected.whole is None:
        q = sketch(actual, like=(p := sketch(expected)))
    else:
        p = sketch(expected, like=(q := sketch(actual)))
    if p.range_logprobs.shape != q.range_logprobs.shape:
        p, q = (replace(x, range_logprobs=x.range_logprobs.logsumexp(-1, keepdim=True)) for x in (p, q))
    edges = torch.tensor(range_edges(vocab_size, p.range_logprobs.shape[-1]))

    def tops(own: Sketch, other: Tensor, known: Tensor) -> Tops:
        unknown = torch.full_like(own.logsumexp, math.nan)
        entropy, target = (unknown if x is None else x for x in (own.entropy, own.target_logprobs))
        return Tops(own.logsumexp, entropy, target, own.top_ids, own.top_logprobs, other, known)

    def bounded(p: Sketch, q: Sketch) -> _Pair:
        kl, covered_mass, q_at_p_top, p_at_q_top, known = kl_lower_bound(p, q, edges)
        if p.entropy is not None and q.entropy is not None:
            kl = torch.maximum(kl, kl_from_entropy(p.entropy, q.entropy, vocab_size))
        both = tops(p, q_at_p_top, known[0]), tops(q, p_at_q_top, known[1])
        is_blank = (p.top_ids < 0).all(-1) | (q.top_ids < 0).all(-1)
        lost = [side.left_out for side in (p, q) if side.left_out is not None]
        return _Pair(kl, *both, covered_mass, is_blank, torch.stack(lost).sum(0) if lost else None)

    chunks = [slice(start, start + _BOUND_ROWS) for start in range(0, max(len(p.ceiling), 1), _BOUND_ROWS)]
    pair = concat([bounded(p[rows], q[rows]) for rows in chunks])
    return pair, lambda rows: (p.range_logprobs[rows], q.range_logprobs[rows])


def _errors(pair: _Pair, top_k: int, logprob_rtol: float, targets: Tensor | None) -> Errors:
    """Tokens are matched by id, so near ties may swap places, or drop out of one side's list, freely."""
    e, a = pair.expected, pair.actual
    columns = [
        (e.top_ids[:, :top_k], e.top_logprobs[:, :top_k], e.other_logprobs[:, :top_k]),
        (a.top_ids[:, :top_k], a.other_logprobs[:, :top_k], a.top_logprobs[:, :top_k]),
    ]
    if targets is not None:
        ids = targets.reshape(-1).masked_fill(e.target_logprob.isnan() | a.target_logprob.isnan(), -1)
        columns.append((ids[:, None], e.target_logprob[:, None], a.target_logprob[:, None]))
    ids, expected, actual = (torch.cat(parts, -1) for parts in zip(*columns, strict=True))
    expected, actual = expected.clamp_(min=_NO_MASS), actual.clamp_(min=_NO_MASS)
    target_gap = (
        None if targets is None else (actual[:, -1] - expected[:, -1]).abs().where(ids[:, -1] >= 0, math.nan)
    )
    gaps = actual.sub_(expected).abs_().add_(expected, alpha=logprob_rtol).masked_fill_(ids < 0, 0)
    gap, column = gaps.max(-1, keepdim=True)
    return Errors(
        kl=pair.kl.where(e.logsumexp.isfinite() & a.logsumexp.isfinite(), math.nan),
        logprob_gap=gap[:, 0].clamp(min=0),
        gap_token=ids.gather(-1, column)[:, 0],
        logsumexp=a.logsumexp,
        target_gap=target_gap,
    )


def _without_blanks(rows: Rows, pairs: list[_Pair]) -> Rows:
    """What a list does not know is not counted as agreeing. A broken row stays, to fail."""
    is_sound = ~rows.errors.kl.isnan()
    is_blank = torch.stack([pair.is_blank for pair in pairs if pair.is_blank is not None]).any(0) & is_sound
    lacks_target = (rows.expected.target_logprob.isnan() | rows.actual.target_logprob.isnan()) & is_sound
    lost = [pair.left_out for pair in pairs if pair.left_out is not None]
    return replace(
        rows,
        counted=rows.counted & ~is_blank,
        has_target=rows.has_target & ~lacks_target,
        is_blank=rows.counted & is_blank,
        left_out=lost[0].where(rows.counted, 0) if lost else None,
    )


def _trimmed(side: Tops, top_k: int, may_be_short: bool) -> Tops:
    trimmed = side.map(lambda tensor: (tensor[:, :top_k] if tensor.ndim == 2 else tensor).clone())
    if may_be_short:  # the lists of one stream need not be equally long
        fillers = {
            "top_ids": -1,
            "top_logprobs": -math.inf,
            "other_logprobs": -math.inf,
            "other_known": False,
        }
        room = 0, top_k - trimmed.top_ids.shape[-1]
        trimmed = replace(
            trimmed, **{name: pad(getattr(trimmed, name), room, value=v) for name, v in fillers.items()}
        )
    return replace(trimmed, top_ids=trimmed.top_ids.int())
