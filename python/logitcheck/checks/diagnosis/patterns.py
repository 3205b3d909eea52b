"""The wrong rows form a pattern that one kind of fault leaves: zeros, padding, or scattered tokens."""

import torch
from torch import Tensor

from logitcheck.checks.diagnosis.evidence import Evidence
from logitcheck.checks.noise import MILD, outliers
from logitcheck.checks.rows import Tops
from logitcheck.report.text import counted, number, some_of
from logitcheck.verdict.gate import Cause

_CONTRAST = 6.0  # in the gap, between padding and the other rows
_CLEAN_EDGE = 0.1  # the share of the wrong rows that may lie off the pattern
_FEWEST_ROWS_FOR_ROUTING, _MOST_ROUTED = 32, 0.1
_FEWEST_FLIPS_IN_FLOAT32 = 5


def fill(evidence: Evidence) -> Cause | None:
    """One side has the same value for every id, in rows where the other has a distribution."""
    rows = evidence.usable
    for name, own, other in (
        ("actual", rows.actual, rows.expected),
        ("expected", rows.expected, rows.actual),
    ):
        filled = _is_constant(own) & ~_is_constant(other)
        if (count := int(filled.sum())) < 2 or not evidence.holds_the_error(filled):
            continue
        sequences = evidence.sequence[filled].unique().tolist()
        where = some_of(
            [evidence.layout.sequence_label(index) for index in sequences[:4]] + [""] * len(sequences[4:]), 4
        )
        message = (
            f"{name} has one value, such as 0, for every id in {counted(count, 'row')} ({where}), as if "
            "never written."
        )
        return Cause("fill", message, {"side": name, "rows": count, "sequences": sequences})
    return None


def _is_constant(side: Tops) -> Tensor:
    first = side.top_logprobs[:, 0]
    are_equal = (side.top_logprobs == first[:, None]).all(-1) & (side.top_ids >= 0).all(-1)
    # Equal top tokens could be a tie. The entropy, where it is known, shows that no id is less likely.
    return are_equal & (side.top_ids.shape[-1] > 1) & ~((side.entropy + first).abs() > 1e-4)


def input_padding(evidence: Evidence) -> Cause | None:
    """The wrong rows are the first or the last of their sequences, and not equally many in all."""
    lengths, rows = evidence.layout.lengths, evidence.rows
    if len(lengths) < 2 or len(set(lengths)) > 1 or not rows.counted.all():
        return None
    wrong = ~rows.usable
    if not evidence.would_pass(torch.ones_like(evidence.gap, dtype=torch.bool)):
        far = _stands_apart(evidence.gap)
        if far is None or not evidence.holds_the_error(far):
            return None
        wrong[evidence.usable_rows[far]] = True
    wrong, length = wrong.view(len(lengths), -1), lengths[0]
    counts = wrong.sum(-1, keepdim=True)
    # One padded sequence is just a place, and a window's onset varies by a few positions from text to text.
    is_uneven = counts.min() == 0 or counts.max() - counts.min() > max(3, length // 8)
    if (counts > 0).sum() < 2 or counts.max() == length or counts.max() < 2 or not is_uneven:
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
    # In float32 rounding hardly ever tips a router, so a token or two says nothing.
    fewest = _FEWEST_FLIPS_IN_FLOAT32 if evidence.setting.dtypes["baseline"] == "float32" else 1
    if not fewest <= count <= _MOST_ROUTED * len(flipped) or kl.median() > MILD["max_kl"]:
        return None
    neighbours = int((flipped[1:] & flipped[:-1]).sum())
    crowded = int(evidence.position[flipped].bincount().max())
    if neighbours > count / 3 or crowded > max(count / 2, 1) or not evidence.would_pass(~flipped):
        return None
    usual = int(outliers(rows.baseline).sum())
    message = (
        f"{counted(count, 'scattered token')} of {len(flipped):,} {'is' if count == 1 else 'are'} far above "
        f"the rounding noise (KL up to {number(float(kl.max()))}), against {usual} in the baseline, and all "
        "others are within it. In a mixture of experts, those went to other experts. Rounding alone does "
        "that to a few: compare more tokens, so that the baseline shows how many, or allow them with "
        "outlier_rows=."
    )
    return Cause("routing", message, {"rows": count, "baseline_rows": usual, "max_kl": float(kl.max())})
