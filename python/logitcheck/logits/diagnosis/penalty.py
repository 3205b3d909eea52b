"""One side has a repetition, presence or frequency penalty.

Then most logits agree, a few ids are lower, and an id that is lower once stays so for the rest of its
sequence.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.logits.diagnosis.evidence import Evidence, Finding
from logitcheck.logits.edges import MASKED
from logitcheck.logits.losses import kl_divergence
from logitcheck.report.text import counted

_ABOVE_NOISE, _SPREADS, _LEAST_DROP = 2.0, 4.0, 1e-2
_FEWEST_LOWERED, _FEWEST_IDS = 8, 3
_MOST = 0.85
# The share of the drops that each kind of penalty must predict.
_FITTING = {"repetition_penalty": 0.7, "presence_penalty": 0.95}
_TOLERANCE = 0.15


class _Entries(NamedTuple):
    """Both sides' logits at some ids of some rows, which are in order. NaN where one is unknown."""

    row: Tensor
    ids: Tensor
    expected: Tensor
    actual: Tensor


def penalty(evidence: Evidence) -> Finding | None:
    entries = _entries(evidence)
    return _on_side(evidence, entries, "actual") or _on_side(evidence, entries, "expected")


def _entries(evidence: Evidence) -> _Entries:
    if evidence.setting.is_lower_bound:
        row = evidence.some_rows
        tops, other = evidence.rows.expected[row], evidence.rows.actual.logsumexp[row]
        ids, known = tops.top_ids.long(), tops.other_known
        # Rows that share only a few tokens cannot show that most are untouched.
        known = known & (known.sum(-1, keepdim=True) > (ids >= 0).sum(-1, keepdim=True) / 2)
        sides = tops.top_logprobs + tops.logsumexp[:, None], tops.other_logprobs + other[:, None]
    else:
        sample = evidence.sample
        row, sides = sample.row, (sample.expected, sample.actual)
        ids, known = torch.arange(evidence.vocab_size).expand_as(sides[0]), torch.tensor(True)
    known = known & (sides[0] > MASKED) & (sides[1] > MASKED)
    return _Entries(row, ids, *(side.where(known, math.nan) for side in sides))


def _on_side(evidence: Evidence, entries: _Entries, name: str) -> Finding | None:
    own, plain = (
        (entries.actual, entries.expected) if name == "actual" else (entries.expected, entries.actual)
    )
    # Most of a row is untouched, and in a short list at least its upper part.
    offset = (own - plain).nanquantile(0.75 if evidence.setting.is_lower_bound else 0.5, -1, keepdim=True)
    drop = plain + offset - own
    # A penalty raises nothing, so the largest rise shows the noise. A short list may have none.
    noise = torch.maximum(
        -drop.nan_to_num(0).amin(-1), _SPREADS * drop.abs().nanquantile(0.3, -1).nan_to_num(0)
    )
    threshold = (_ABOVE_NOISE * noise.clamp(min=noise.median())).clamp(min=_LEAST_DROP)[:, None]
    lowered = drop > threshold
    if lowered.sum() < _FEWEST_LOWERED:
        return None
    law, predicted, facts = _law(plain, drop, lowered)
    visible = (predicted > 2 * threshold) & ~drop.isnan()
    if not _follows_the_text(evidence, entries, lowered, visible, is_exact=bool(facts)):
        return None

    def mean_kl(changed: Tensor) -> float:
        pair = (plain, changed) if name == "actual" else (changed, plain)
        kl = kl_divergence(*(side.nan_to_num(-math.inf) for side in pair))
        return float(kl.nanmean()) if evidence.setting.is_lower_bound else evidence.sample_mean(kl)

    undone = own + drop.where(lowered, 0)
    distinct = len(entries.ids[lowered].unique())
    claim = (
        f"{name} lowers only {counted(distinct, 'id')} that a sequence has seen or favoured, as {law} does"
    )
    on_top = evidence.setting.is_lower_bound
    return evidence.finding(
        "penalty",
        claim,
        mean_kl(own),
        mean_kl(undone),
        on_top_tokens=on_top,
        side=name,
        ids=distinct,
        **facts,
    )


def _law(plain: Tensor, drop: Tensor, lowered: Tensor) -> tuple[str, Tensor, dict[str, Any]]:
    """The penalty in words, the drop that it would give each entry, and its size if that fits."""
    x, fall = plain[lowered], drop[lowered]
    factor = float(torch.where(x > 0, x / (x - fall), (x - fall) / x).median())
    constant = float(fall.quantile(0.25))
    laws = {
        "repetition_penalty": (
            factor,
            torch.where(plain > 0, plain - plain / factor, plain - plain * factor),
        ),
        "presence_penalty": (constant, torch.full_like(plain, constant)),
    }
    fits = {
        key: float(((law[lowered] - fall).abs() <= _TOLERANCE * fall).double().mean())
        for key, (_, law) in laws.items()
    }
    errors = {key: float((law[lowered] - fall).abs().mean()) for key, (_, law) in laws.items()}
    key = min(errors, key=errors.__getitem__)
    if fits[key] >= _FITTING[key] and laws[key][0] > 0:
        size, law = laws[key]
        return f"a {key.replace('_', ' ')} of {size:.3g}", law, {key: size}
    return "a frequency penalty", laws["presence_penalty"][1], {}


def _follows_the_text(
    evidence: Evidence, entries: _Entries, lowered: Tensor, visible: Tensor, is_exact: bool
) -> bool:
    """A bias or a broken column lowers the same ids everywhere, and noise lowers none for long."""
    rows, columns = (torch.isin(entries.ids, entries.ids[lowered].unique()) & (visible | lowered)).nonzero(
        as_tuple=True
    )
    ids, is_low = entries.ids[rows, columns], lowered[rows, columns]
    if len(ids[is_low].unique()) < _FEWEST_IDS or is_low.double().mean() > _MOST:
        return False
    keys, order = (evidence.layout.sequence[entries.row[rows]] * (int(ids.max()) + 1) + ids).sort(stable=True)
    is_low = is_low[order]
    stays = is_low[1:][(keys[1:] == keys[:-1]) & is_low[:-1]]
    if len(stays) >= _FEWEST_LOWERED and stays.double().mean() >= _MOST:
        return True
    # Too few ids recur to tell, or each row is a sequence of its own.
    return is_exact and (len(stays) < _FEWEST_LOWERED or len(evidence.layout.lengths) == 1)
