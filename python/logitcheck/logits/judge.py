"""From measured rows to a `Comparison`. On a few rows NumPy is several times as fast as torch."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from logitcheck.logits import blind_spots
from logitcheck.logits import gates as gating
from logitcheck.logits.diagnosis import diagnose
from logitcheck.logits.diagnosis.evidence import Evidence
from logitcheck.logits.excerpt import Excerpt
from logitcheck.logits.layout import RowLayout
from logitcheck.logits.list_gates import blank_rows, missing_row_gaps, omissions, target_gates
from logitcheck.logits.measure import Setting
from logitcheck.logits.result import Comparison, Position, TargetStats
from logitcheck.logits.rows import Rows, Sample
from logitcheck.logits.terms import summed_terms
from logitcheck.logits.top_tokens import Decode, top_tokens
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import LOGIT_LIMITS, STATISTICS, Limits

_WORST_POSITIONS = 5


def judge(
    setting: Setting,
    rows: Rows,
    layout: RowLayout,
    limits: Limits,
    skip: Collection[str],
    get_sample: Callable[[], Sample | None],
    decode: Decode | None,
    extra_gates: Sequence[Gate] = (),
    input_ids: Any = None,
) -> Comparison:
    """`get_sample` is called only on a failure."""
    counted = rows.counted.numpy()
    tokens = int(np.count_nonzero(counted))
    if not tokens and blank_rows(rows):
        raise ValueError("a side has no logprob for any row, so there is nothing to compare")
    if not tokens:
        raise ValueError("the mask selects no rows, so there is nothing to compare")
    (usable_rows,) = rows.usable.numpy().nonzero()
    usable = rows if len(usable_rows) == len(counted) else rows[torch.from_numpy(usable_rows)]
    sums = summed_terms(
        usable.expected, None if setting.is_lower_bound else usable.errors.kl, setting.vocab_size
    )
    chosen = gating.choose_limits(limits, setting, usable, sums, has_other_gates=bool(extra_gates))
    measured = gating.error_gates(usable.errors, chosen.limits) if len(usable_rows) else []
    measured += target_gates(usable, chosen, limits)
    measured += [*gating.scale_gates(sums, chosen.limits), *gating.edge_gates(usable.edges, limits)]
    gates = [
        *(_located(gate, usable, usable_rows, layout) for gate in measured),
        *gating.standing_gates(tokens, usable, limits),
        *extra_gates,
    ]
    causes: list[Cause] = []
    hints: list[str] = []
    if not all(gate.passed for gate in gates):
        finite_rows_fail = not all(gate.passed for gate in (*measured, *extra_gates))
        evidence = Evidence(setting, rows, layout, chosen, sums, get_sample)
        causes, hints = diagnose(evidence, finite_rows_fail)

    def per_row(values: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.where(counted, values.numpy(), np.float32(0)).reshape(layout.shape))

    kl = rows.errors.kl.numpy()
    is_broken = counted & np.isnan(kl)
    if is_broken.any():
        statistics: dict[str, Any] = dict.fromkeys(STATISTICS, math.nan)
    else:
        statistics = (usable.errors if len(usable_rows) == tokens else rows.errors[rows.counted]).statistics
    return Comparison(
        gates=gates,
        causes=causes,
        warnings=list(chosen.warnings),
        gaps=[*blind_spots.gaps(setting, usable, sums, limits, skip), *missing_row_gaps(rows, limits)],
        resolution=[
            *blind_spots.resolution(setting, usable, sums, chosen),
            *omissions(rows),
            *limits.unmeasured(LOGIT_LIMITS),
        ],
        hints=[*hints, *blind_spots.of_a_far_baseline(usable, limits)],
        notes=list(setting.notes),
        tokens=tokens,
        vocab_size=setting.vocab_size,
        dtypes=setting.dtypes,
        profile=chosen.profile,
        noise_factor=chosen.noise_factor,
        **{name: value for name, value in statistics.items() if name.endswith("_kl")},
        top1_agreement=_top1_agreement(rows, counted, is_broken),
        is_lower_bound=setting.is_lower_bound,
        covered_mass=None if usable.covered_mass is None else float(usable.covered_mass.mean()),
        targets=_target_stats(rows),
        worst=_positions(rows, _worst(kl, counted, is_broken), layout, decode),
        kl=per_row(rows.errors.kl),
        logprob_gap=per_row(rows.errors.logprob_gap),
        baseline_kl=None if rows.baseline is None else per_row(rows.baseline.kl),
        mask=rows.counted.reshape(layout.shape),
        lengths=layout.lengths,
        layout=layout,
        excerpt=Excerpt(rows, layout, decode, input_ids),
        given=limits,
        blank_rows=blank_rows(rows),
        edge_rows=[] if usable.edges is None else usable_rows[usable.edges.is_moved.numpy()].tolist(),
        excused_rows=usable_rows[list(chosen.excused)].tolist(),
    )


def _located(gate: Gate, usable: Rows, usable_rows: np.ndarray, layout: RowLayout) -> Gate:
    if gate.name not in ("max_kl", "logprob_gap"):
        return gate
    errors = usable.errors
    index = (errors.kl if gate.name == "max_kl" else errors.logprob_gap).numpy().argmax()
    token = "" if gate.name == "max_kl" else f", token id {errors.gap_token.numpy()[index]}"
    return Gate(gate.name, gate.value, gate.limit, layout.label(int(usable_rows[index])) + token)


def _top1_agreement(rows: Rows, counted: np.ndarray, is_broken: np.ndarray) -> float:
    expected, actual = (side.top_ids.numpy()[:, 0] for side in (rows.expected, rows.actual))
    known = counted & (np.minimum(expected, actual) >= 0)
    agreeing, total = np.count_nonzero(known & (expected == actual) & ~is_broken), np.count_nonzero(known)
    return float(agreeing / total) if total else math.nan


def _target_stats(rows: Rows) -> TargetStats | None:
    if not (chosen := rows.counted.numpy() & rows.has_target.numpy()).any():
        return None
    expected, actual = (
        torch.from_numpy(side.target_logprob.numpy()[chosen]).double()
        for side in (rows.expected, rows.actual)
    )
    gap = (actual - expected).abs().where(actual != expected, 0)
    return TargetStats(
        count=len(gap),
        expected_perplexity=float((-expected.mean()).exp()),
        actual_perplexity=float((-actual.mean()).exp()),
        mean_logprob_gap=float(gap.mean()),
        max_logprob_gap=float(gap.max()),
    )


def _worst(kl: np.ndarray, counted: np.ndarray, is_broken: np.ndarray) -> np.ndarray:
    """Broken rows, then the largest KLs. Equal ones stay in order."""
    (rows,) = (counted & ~is_broken).nonzero()
    if len(rows) > _WORST_POSITIONS:
        values = kl[rows]
        rows = rows[values >= np.partition(values, -_WORST_POSITIONS)[-_WORST_POSITIONS]]
    ordered = np.concatenate([is_broken.nonzero()[0], rows[(-kl[rows]).argsort(kind="stable")]])
    return ordered[:_WORST_POSITIONS]


def _positions(rows: Rows, chosen: np.ndarray, layout: RowLayout, decode: Decode | None) -> list[Position]:
    found = top_tokens(rows.expected, rows.actual, chosen, decode)
    return [
        Position(row, *layout.place(row), layout.label(row), kl, [] if math.isnan(kl) else tokens)
        for row, kl, tokens in zip(
            chosen.tolist(), rows.errors.kl.numpy()[chosen].tolist(), found, strict=True
        )
    ]
