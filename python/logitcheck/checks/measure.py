"""Reading the logits: everything that a verdict needs, as a few numbers per row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.checks.bound import Sketch, kl_from_entropy, kl_lower_bound, look_up
from logitcheck.checks.fingerprint import fingerprint_and_probe
from logitcheck.checks.inputs import checked_mask, checked_targets
from logitcheck.checks.rows import Errors, Rows, RowTable, Side, concat
from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.fingerprint import Fingerprint, range_edges

Source = ops.Logits | Fingerprint
RowReader = Callable[[Tensor], tuple[Tensor, Tensor]]

# Per side and row, for the report and the diagnosis, which with fingerprints has no whole rows to go on.
_KEPT_TOKENS, _KEPT_FINGERPRINT_TOKENS = 5, 20
_BOUND_ROWS = 2048  # keeps the bound's float64 temporaries to a few tens of MB
# Below this a float32 probability is 0, so masks of -1e4, finfo.min and -inf all mean the same.
_NO_MASS = -100.0


@dataclass(frozen=True)
class Setting:
    """What was compared, apart from the rows."""

    vocab_size: int
    dtypes: dict[str, str]  # by side: "actual", "expected" and perhaps "baseline"
    is_lower_bound: bool


class Measurement(NamedTuple):
    setting: Setting
    shape: torch.Size
    rows: Rows
    read_rows: RowReader  # expected and actual at some flat rows; a collective under a process group


@dataclass(frozen=True)
class _Pair(RowTable):
    kl: Tensor
    expected: Side
    actual: Side
    covered_mass: Tensor | None = None


@torch.no_grad()
def measure(
    actual: Any, expected: Any, baseline: Any, *, mask: Any, targets: Any, top_k: int, logprob_rtol: float
) -> Measurement:
    given = {"actual": actual, "expected": expected} | ({} if baseline is None else {"baseline": baseline})
    sides = {name: x if isinstance(x, Fingerprint) else ops.as_logits(x) for name, x in given.items()}
    shape = _common_shape(sides)
    counted = checked_mask(mask, shape)
    stored = {name: side for name, side in sides.items() if isinstance(side, Fingerprint)}
    _refuse_different_ids("input tokens", {name: side.tokens for name, side in stored.items()}, counted)
    targets = _common_targets(checked_targets(targets, shape, counted), stored, counted)
    top_k = min(top_k, shape[-1])

    reference = sides["expected"]
    if stored and baseline is not None and not isinstance(reference, Fingerprint):
        # An error and its floor are only comparable when both are bounds or both are exact.
        reference = fingerprint_and_probe(reference, top_k, targets)[0]
    pair, read_rows = _measure_pair(reference, sides["actual"], targets, top_k)
    floor = None if baseline is None else _measure_pair(reference, sides["baseline"], None, top_k)[0]
    kept = _KEPT_FINGERPRINT_TOKENS if stored else _KEPT_TOKENS
    rows = Rows(
        counted=counted.reshape(-1),
        has_target=(torch.zeros_like(counted) if targets is None else targets >= 0).reshape(-1),
        expected=_trimmed(pair.expected, kept),
        actual=_trimmed(pair.actual, kept),
        errors=_errors(pair, top_k, logprob_rtol),
        baseline=None if floor is None else _errors(floor, top_k, logprob_rtol),
        covered_mass=pair.covered_mass,
    )
    setting = Setting(shape[-1], {name: dtype_name(side.dtype) for name, side in sides.items()}, bool(stored))
    return Measurement(setting, shape[:-1], rows.map(Tensor.cpu), read_rows)


def _common_shape(sides: dict[str, Source]) -> torch.Size:
    expected = sides["expected"].shape
    for name, side in sides.items():
        if side.shape[:-1] != expected[:-1]:
            raise ValueError(f"{name} has shape {list(side.shape)}, but expected has {list(expected)}")
        if side.shape[-1] != expected[-1]:
            raise ValueError(
                f"{name} has {side.shape[-1]} columns and expected has {expected[-1]}; if the extra ones "
                "are padding, say where the vocabulary ends with Logits(..., vocab_size=)"
            )
    return expected


def _common_targets(given: Tensor | None, stored: dict[str, Fingerprint], counted: Tensor) -> Tensor | None:
    """The targets whose logprob every side can give: the caller's, or else the fingerprints' own."""
    held = {name: side.targets for name, side in stored.items()}
    _refuse_different_ids("targets", {"the targets argument": given, **held}, counted)
    needed = [ids for name, ids in held.items() if name != "baseline"]
    if any(ids is None for ids in needed):
        if given is not None:
            raise ValueError("targets were given, but a fingerprint was taken without targets=")
        return None
    return needed[0] if needed else given


def _refuse_different_ids(what: str, ids: dict[str, Tensor | None], counted: Tensor) -> None:
    present = [(name, tensor) for name, tensor in ids.items() if tensor is not None]
    for name, tensor in present[1:]:
        if (places := ((tensor != present[0][1]) & counted).nonzero()).shape[0]:
            raise ValueError(
                f"the {what} of {present[0][0]} and of {name} differ, first at {places[0].tolist()}: "
                "the two did not see the same data"
            )


def _measure_pair(
    expected: Source, actual: Source, targets: Tensor | None, top_k: int
) -> tuple[_Pair, RowReader]:
    if isinstance(expected, Fingerprint) or isinstance(actual, Fingerprint):
        return _measure_bound(expected, actual, targets)
    stats = ops.pair_stats(
        expected, actual, None if targets is None else targets.to(expected.device), top_k=top_k
    )

    def side(own: Any, other_logprobs: Any) -> Side:
        other_logprobs = other_logprobs.reshape(-1, top_k)
        return Side(
            logsumexp=own.logsumexp.reshape(-1),
            entropy=own.entropy.reshape(-1),
            target_logprob=(torch.zeros_like(own.entropy) if targets is None else own.logprob).reshape(-1),
            top_ids=own.top_ids.reshape(-1, top_k),
            top_logprobs=own.top_logprobs.reshape(-1, top_k),
            other_logprobs=other_logprobs,
            other_known=torch.ones_like(other_logprobs, dtype=torch.bool),
        )

    def read_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            first, second = (x.read_rows(rows.to(x.device)).cpu() for x in (expected, actual))
        return first, second

    return _Pair(
        stats.kl.reshape(-1), side(stats.p, stats.q_at_p_top), side(stats.q, stats.p_at_q_top)
    ), read_rows


def _measure_bound(expected: Source, actual: Source, targets: Tensor | None) -> tuple[_Pair, RowReader]:
    p, p_at_q_top = _as_fingerprint(expected, actual, targets)
    q, q_at_p_top = _as_fingerprint(actual, expected, targets)
    if p.range_logprobs.shape != q.range_logprobs.shape:
        raise ValueError("the fingerprints cut the vocabulary into different numbers of ranges")
    edges = torch.tensor(range_edges(p.vocab_size, p.range_logprobs.shape[-1]))
    p_sketch, q_sketch = _sketch(p, q, q_at_p_top), _sketch(q, p, p_at_q_top)

    def side(own: Fingerprint, sketch: Sketch, rows: slice, other_logprobs: Tensor) -> Side:
        stored = own.target_logprobs
        return Side(
            logsumexp=own.logsumexp[rows],
            entropy=own.entropy[rows],
            target_logprob=torch.zeros_like(own.entropy[rows]) if stored is None else stored[rows],
            top_ids=own.top_ids[rows],
            top_logprobs=own.top_logprobs[rows],
            other_logprobs=other_logprobs,
            other_known=~sketch.other_logprobs[rows].isnan(),
        )

    parts = []
    for start in range(0, max(len(p.entropy), 1), _BOUND_ROWS):
        rows = slice(start, start + _BOUND_ROWS)
        bound = kl_lower_bound(p_sketch[rows], q_sketch[rows], edges)
        kl = torch.maximum(bound.kl, kl_from_entropy(p.entropy[rows], q.entropy[rows], p.vocab_size))
        both = side(p, p_sketch, rows, bound.q_at_p_top), side(q, q_sketch, rows, bound.p_at_q_top)
        parts.append(_Pair(kl, *both, bound.covered_mass))
    return concat(parts), lambda rows: (p.range_logprobs[rows], q.range_logprobs[rows])


def _as_fingerprint(side: Source, other: Source, targets: Tensor | None) -> tuple[Fingerprint, Tensor | None]:
    """A flat fingerprint; for logits, also their logprobs at the top ids of `other`, which is one."""
    if isinstance(side, Fingerprint):
        return side.flatten(), None
    assert isinstance(other, Fingerprint)
    taken, probed = fingerprint_and_probe(side, other.top_k, targets, other.top_ids)
    return taken.flatten(), probed.reshape(-1, other.top_k)


def _sketch(own: Fingerprint, other: Fingerprint, probed: Tensor | None) -> Sketch:
    if probed is None:
        probed = look_up(own.top_ids, other.top_ids, other.top_logprobs)
    return Sketch(own.top_ids, own.top_logprobs, probed, own.range_logprobs)


def _errors(pair: _Pair, top_k: int, logprob_rtol: float) -> Errors:
    """Tokens are matched by id, so near ties may swap places, or drop out of one side's list, freely."""
    e, a = pair.expected, pair.actual
    expected = torch.cat([e.top_logprobs[:, :top_k], a.other_logprobs[:, :top_k]], -1).clamp_(min=_NO_MASS)
    actual = torch.cat([e.other_logprobs[:, :top_k], a.top_logprobs[:, :top_k]], -1).clamp_(min=_NO_MASS)
    gap, column = actual.sub_(expected).abs_().add_(expected, alpha=logprob_rtol).max(-1, keepdim=True)
    return Errors(
        kl=pair.kl.where(e.logsumexp.isfinite() & a.logsumexp.isfinite(), math.nan),
        logprob_gap=gap[:, 0].clamp(min=0),
        gap_token=torch.cat([e.top_ids[:, :top_k], a.top_ids[:, :top_k]], -1).gather(-1, column)[:, 0],
        logsumexp=a.logsumexp,
    )


def _trimmed(side: Side, top_k: int) -> Side:
    trimmed = side.map(lambda tensor: (tensor[:, :top_k] if tensor.ndim == 2 else tensor).clone())
    return replace(trimmed, top_ids=trimmed.top_ids.int())
