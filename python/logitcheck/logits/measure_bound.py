"""Measuring rows where a side holds only some logits, so that the KL is a lower bound."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitcheck.formats.fingerprint import range_edges
from logitcheck.formats.side import Side, Sketch, look_up
from logitcheck.formats.table import RowTable, concat
from logitcheck.logits.bound import kl_from_entropy, kl_lower_bound
from logitcheck.logits.edges import MASKED, EdgeSearch, may_have_moved, no_edges, shared_tokens
from logitcheck.logits.fingerprint import as_side, fingerprint
from logitcheck.logits.lists import equally_short
from logitcheck.logits.rows import Edges, Errors, RowReader, Rows, TopTokens
from logitcheck.ops import Logits
from logitcheck.ops.comparing import NO_MASS, Columns, comparison_table

ANY_VOCABULARY = 2**30
_ALL_MASS = 1 - 1e-4
_STORED_TOKENS = 20  # per side and row, for the diagnosis, which has no whole rows to go on
_BOUND_ROWS = 2048  # keeps the bound's float64 temporaries to a few tens of MB


@dataclass(frozen=True)
class _Pair(RowTable):
    kl: Tensor
    expected: TopTokens
    actual: TopTokens
    are_filtered: Tensor  # both sides give no mass to some ids, beside padding
    covered_mass: Tensor | None = None
    is_blank: Tensor | None = None
    left_out: Tensor | None = None


@torch.no_grad()
def measure_bound(
    sides: dict[str, Side],
    lists: frozenset[str],
    counted: Tensor,
    targets: Tensor | None,
    top_k: int,
    logprob_rtol: float,
    search: EdgeSearch | None,
) -> tuple[Rows, RowReader]:
    """`lists` names the sides that are bare lists."""
    expected, actual, baseline = sides["expected"], sides["actual"], sides.get("baseline")
    # An error can be held against the noise floor only if both are bounds from equally much knowledge.
    if baseline is not None and lists - {"expected"}:
        actual, baseline = equally_short([actual, baseline], targets)
    elif baseline is not None and expected.whole is not None:
        expected = as_side(fingerprint(expected.whole, top_k=top_k, targets=targets))
    pair, read_rows = _measure_pair(expected, actual, targets, top_k)
    # Of a list, the targets may be all that there is to compare.
    compared = (torch.full(counted.shape, -1) if targets is None else targets) if lists else None
    trusted = None if baseline is None else _measure_pair(expected, baseline, compared, top_k)[0]
    errors, edges = _without_moved_edges(pair, top_k, logprob_rtol, compared, search)
    floor = (
        None if trusted is None else _without_moved_edges(trusted, top_k, logprob_rtol, compared, search)[0]
    )
    rows = Rows(
        counted=counted.reshape(-1),
        has_target=(torch.zeros_like(counted) if targets is None else targets >= 0).reshape(-1),
        expected=_trimmed(pair.expected, bool(lists)),
        actual=_trimmed(pair.actual, bool(lists)),
        errors=errors,
        baseline=floor,
        covered_mass=pair.covered_mass,
        edges=edges,
        against_baseline=None if trusted is None else _trimmed(trusted.expected, bool(lists)),
    )
    if lists:
        rows = _without_blanks(rows, [pair] if trusted is None else [pair, trusted])
    return rows, read_rows


def _measure_pair(
    expected: Side, actual: Side, targets: Tensor | None, top_k: int
) -> tuple[_Pair, RowReader]:
    # A side that holds only some ids goes first, so that a whole one can be asked for just those.
    vocab_size = expected.vocab_size or actual.vocab_size or ANY_VOCABULARY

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

    def tops(own: Sketch, other: Tensor, known: Tensor) -> TopTokens:
        unknown = torch.full_like(own.logsumexp, math.nan)
        entropy, target = (unknown if x is None else x for x in (own.entropy, own.target_logprobs))
        return TopTokens(own.logsumexp, entropy, target, own.top_ids, own.top_logprobs, other, known)

    def bounded(p: Sketch, q: Sketch) -> _Pair:
        kl, covered_mass, q_at_p_top, p_at_q_top, known = kl_lower_bound(p, q, edges)
        if p.entropy is not None and q.entropy is not None:
            kl = torch.maximum(kl, kl_from_entropy(p.entropy, q.entropy, vocab_size))
        both = tops(p, q_at_p_top, known[0]), tops(q, p_at_q_top, known[1])
        is_blank = (p.top_ids < 0).all(-1) | (q.top_ids < 0).all(-1)
        lost = [side.left_out for side in (p, q) if side.left_out is not None]
        left_out = torch.stack(lost).sum(0) if lost else None
        return _Pair(kl, *both, _is_filtered(p) & _is_filtered(q), covered_mass, is_blank, left_out)

    chunks = [slice(start, start + _BOUND_ROWS) for start in range(0, max(len(p.ceiling), 1), _BOUND_ROWS)]
    pair = concat([bounded(p[rows], q[rows]) for rows in chunks])
    return pair, lambda rows: (p.range_logprobs[rows], q.range_logprobs[rows])


def _is_filtered(side: Sketch) -> Tensor:
    has_mass = side.range_logprobs > MASKED
    return _ends(side.top_logprobs) | (has_mass[:, 1:] & ~has_mass[:, :-1]).any(-1)


def _ends(top_logprobs: Tensor) -> Tensor:
    """The list has room to spare, and holds every token that has mass."""
    return (top_logprobs[:, -1] < MASKED) & (top_logprobs.exp().sum(-1) > _ALL_MASS)


def _without_moved_edges(
    pair: _Pair, top_k: int, logprob_rtol: float, targets: Tensor | None, search: EdgeSearch | None
) -> tuple[Errors, Edges | None]:
    errors, edges = _errors(pair, top_k, logprob_rtol, targets), no_edges(len(pair.kl))
    is_suspect = pair.are_filtered & may_have_moved(errors.kl, errors.logprob_gap)
    if search is None or not (search.is_filtered or is_suspect.any()):
        return errors, search and edges
    e, a = pair.expected, pair.actual
    ids = torch.cat([e.top_ids, a.top_ids], -1)
    is_new = look_up(a.top_ids, e.top_ids, torch.zeros_like(e.top_logprobs)).isnan()
    # Where a side's list ends, it has no mass on the tokens that it lacks.
    e_known, a_known = (x.other_known | _ends(y.top_logprobs)[:, None] for x, y in ((e, a), (a, e)))
    is_known = torch.cat([e_known, a_known & is_new], -1) & (ids >= 0)
    at_e, at_a = (x.other_logprobs.where(x.other_known, -math.inf) for x in (e, a))
    expected = torch.cat([e.top_logprobs, at_a], -1) + e.logsumexp[:, None]
    actual = torch.cat([at_e, a.top_logprobs], -1) + a.logsumexp[:, None]
    is_partial = ~(_ends(e.top_logprobs) & _ends(a.top_logprobs))
    found, expected, actual = shared_tokens(
        expected.where(is_known, -math.inf), actual.where(is_known, -math.inf), search.dtype, is_partial
    )
    if not (search.is_filtered or (found.is_moved & is_suspect).any()):
        return errors, edges
    anew = Columns.of(
        comparison_table(Logits(expected), Logits(actual), None, ids.shape[-1], 0, logprob_rtol)
    )
    moved = found.is_moved & ~errors.kl.isnan()
    token = ids[moved].gather(-1, anew.gap_token.view(torch.int32)[moved, None].long())[:, 0]
    # Weighed by expected's mass on these tokens, the KL among them is still a lower bound.
    kl = anew.kl * (expected.logsumexp(-1) - e.logsumexp).exp().clamp(max=1)
    errors.kl[moved], errors.logprob_gap[moved] = kl[moved], anew.logprob_gap[moved]
    errors.gap_token[moved] = token
    return errors, Edges(moved, found.counts, moved & is_partial)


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
    expected, actual = expected.clamp_(min=NO_MASS), actual.clamp_(min=NO_MASS)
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


def _trimmed(side: TopTokens, may_be_short: bool) -> TopTokens:
    trimmed = side.map(lambda tensor: (tensor[:, :_STORED_TOKENS] if tensor.ndim == 2 else tensor).clone())
    if may_be_short:  # the lists of one stream need not be equally long
        fillers = {
            "top_ids": -1,
            "top_logprobs": -math.inf,
            "other_logprobs": -math.inf,
            "other_known": False,
        }
        room = 0, _STORED_TOKENS - trimmed.top_ids.shape[-1]
        trimmed = replace(
            trimmed, **{name: pad(getattr(trimmed, name), room, value=v) for name, v in fillers.items()}
        )
    return replace(trimmed, top_ids=trimmed.top_ids.int())
