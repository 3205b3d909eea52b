"""The wrong rows form a pattern that one kind of fault leaves: zeros, padding, or scattered tokens."""

import math

import torch
from torch import Tensor

from logitcheck.logits.diagnosis.evidence import LIKE_THE_BASELINE, NEGLIGIBLE_KL, Evidence
from logitcheck.logits.noise import MILD_OUTLIER, outliers
from logitcheck.logits.rows import TopTokens
from logitcheck.report.text import counted, number, some_of
from logitcheck.verdict.gate import Cause

_CONTRAST = 6.0  # in the gap, between padding and the other rows
_CLEAN_EDGE = 0.1  # the share of the wrong rows that may lie off the pattern
_FEWEST_ROWS_FOR_ROUTING, _MOST_ROUTED = 32, 0.1
_MORE_FLIPS = 2
_GROSS_KL = 1.0  # a row that another expert hardly ever explains
_FEWEST_TO_SHOW_A_SPREAD, _LEAST_SPREAD = 8, 0.15  # of the positions, between the quartiles
_LEAST_FLIP = 0.05  # another expert moves a logprob by more, whatever the dtype


def fill(evidence: Evidence) -> Cause | None:
    """One side has the same value for every id, in rows where the other has a distribution."""
    rows = evidence.usable
    for name, own, other in (
        ("actual", rows.actual, rows.expected),
        ("expected", rows.expected, rows.actual),
    ):
        filled = _is_constant(own, evidence.vocab_size) & ~_is_constant(other, evidence.vocab_size)
        if (count := int(filled.sum())) < 2 or not evidence.holds_the_error(filled):
            continue
        sequences = evidence.sequence[filled].unique().tolist()
        where = some_of([evidence.layout.sequence_label(index) for index in sequences], 4)
        message = (
            f"{name} has one value, such as 0, for every id in {counted(count, 'row')} ({where}), as if "
            "never written."
        )
        return Cause("fill", message, {"side": name, "rows": count, "sequences": sequences})
    return None


def _is_constant(side: TopTokens, vocab_size: int) -> Tensor:
    first = side.top_logprobs[:, 0]
    is_listed = side.top_ids >= 0
    are_equal = ((side.top_logprobs == first[:, None]) | ~is_listed).all(-1)
    # Equal top tokens could be a tie. The entropy, or else their small share, shows that all ids are equal.
    is_flat = (side.entropy + first).abs() <= 1e-4
    is_small = first <= -math.log(max(vocab_size / 2, 1))
    return are_equal & (is_listed.sum(-1) > 1) & torch.where(side.entropy.isnan(), is_small, is_flat)


def input_padding(evidence: Evidence) -> Cause | None:
    """The wrong rows are the first or the last of their sequences, and not equally many in all."""
    lengths, rows = evidence.layout.lengths, evidence.rows
    if len(lengths) < 2 or len(set(lengths)) > 1 or not rows.counted.all():
        return None
    if any(evidence.layout.positions_of(index).start for index in range(len(lengths))):
        return None  # continuations of prompts, which nobody pads
    wrong = ~rows.usable
    if not evidence.would_pass(torch.ones_like(evidence.gap, dtype=torch.bool)):
        far = _stands_apart(evidence.gap)
        if far is None or not evidence.holds_the_error(far):
            return None
        wrong[evidence.usable_rows[far]] = True
    wrong, length = wrong.view(len(lengths), -1), lengths[0]
    counts = wrong.sum(-1, keepdim=True)
    # One padded sequence is just a place.
    if (counts > 0).sum() < 2 or counts.max() == length or counts.max() < 2:
        return None
    if not _is_uneven(counts[:, 0], length, rows.errors.kl[wrong.flatten()]):
        return None
    for end, padding in (
        ("last", torch.arange(length) >= length - counts),
        ("first", torch.arange(length) < counts),
    ):
        if (wrong & ~padding).sum() <= _CLEAN_EDGE * wrong.sum():
            sizes = counts[:, 0].tolist()
            message = (
                f"the wrong rows are each sequence's {end} ones ({some_of(list(map(str, sizes)), 8)}), as "
                "its padding is. If so, pass mask=attention_mask."
            )
            return Cause("input_padding", message, {"end": end, "rows": sizes})
    return None


def _is_uneven(counts: Tensor, length: int, kl: Tensor) -> bool:
    """A fault in attention also sets in at one place, give or take a few, and spares some easy texts."""
    margin = max(3, length // 8)
    if kl.nan_to_num(math.inf).median() > MILD_OUTLIER["max_kl"]:
        return bool(counts.min() == 0 or counts.max() - counts.min() > margin)
    padded = counts[counts > 0].sort().values
    trimmed = len(padded) // 4
    return bool(padded[-1 - trimmed] - padded[trimmed] > margin)


def _stands_apart(values: Tensor) -> Tensor | None:
    """The larger of two classes of positive values, split where their logs are best told apart."""
    if len(values) < 2:
        return None
    logs, order = values.log().sort()
    count = torch.arange(1, len(logs))
    split = int(((logs - logs.mean()).cumsum(0)[:-1].square() / (count * (len(logs) - count))).argmax()) + 1
    if values[order[split:]].median() < _CONTRAST * values[order[:split]].median():
        return None
    return values >= values[order[split]]


def routing(evidence: Evidence) -> Cause | None:
    """Scattered tokens are far above the baseline's noise, yet still like expected's. The rest pass."""
    rows = evidence.usable
    if rows.baseline is None or len(rows.counted) < _FEWEST_ROWS_FOR_ROUTING:
        return None
    flipped = outliers(rows.errors)
    count, kl = int(flipped.sum()), rows.errors.kl[flipped]
    usual = int(outliers(rows.baseline).sum())
    # Only the baseline can show that this model reroutes. With no more outliers, it is one's size that fails.
    if not 0 < _MORE_FLIPS * usual <= count <= _MOST_ROUTED * len(flipped):
        return None
    gap = rows.errors.logprob_gap[flipped]
    if kl.median() > MILD_OUTLIER["max_kl"] or not _LEAST_FLIP < gap.median() <= MILD_OUTLIER["logprob_gap"]:
        return None
    # Any other fault tips routers too, and also shows in the rows where it tips none.
    if rows.errors.kl.median() > LIKE_THE_BASELINE * max(float(rows.baseline.kl.median()), NEGLIGIBLE_KL):
        return None
    if kl.max() > _GROSS_KL or not _are_scattered(evidence, flipped) or not evidence.would_pass(~flipped):
        return None
    message = (
        f"{counted(count, 'scattered token')} of {len(flipped):,} {'is' if count == 1 else 'are'} far above "
        f"the rounding noise (KL up to {number(float(kl.max()))}), against {usual} in the baseline, and all "
        "others are within it. In a dense model that is a fault. In a mixture of experts, those went to "
        "other experts. Rounding alone does that to a few: compare more tokens, so that the baseline shows "
        "how many, or allow them with outlier_rows=."
    )
    return Cause("routing", message, {"rows": count, "baseline_rows": usual, "max_kl": float(kl.max())})


def _are_scattered(evidence: Evidence, chosen: Tensor) -> bool:
    """Not side by side, at one position, or in one stretch of positions, as behind a window."""
    positions = evidence.position[chosen]
    count, neighbours = len(positions), int((chosen[1:] & chosen[:-1]).sum())
    if neighbours > count / 3 or int(positions.bincount().max()) > max(count / 2, 1):
        return False
    ordered = positions.sort().values
    spread = int(ordered[3 * count // 4] - ordered[count // 4])
    span = int(evidence.position.max() - evidence.position.min())
    return count < _FEWEST_TO_SHOW_A_SPREAD or spread >= _LEAST_SPREAD * span
