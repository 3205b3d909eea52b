"""From measured rows to a `Comparison`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from logitcheck.checks import gates as gating
from logitcheck.checks.blind_spots import blind_spots
from logitcheck.checks.diagnosis import diagnose
from logitcheck.checks.diagnosis.evidence import Evidence
from logitcheck.checks.excerpt import Excerpt
from logitcheck.checks.layout import Layout
from logitcheck.checks.list_gates import blank_rows, omissions, target_gates
from logitcheck.checks.measure import Setting
from logitcheck.checks.result import Comparison, Position, TargetStats
from logitcheck.checks.rows import Rows, Sample
from logitcheck.checks.sampling import worst_rows
from logitcheck.checks.top_tokens import Decode, top_tokens
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import LOGIT_LIMITS, Limits

_WORST_POSITIONS = 5


def judge(
    setting: Setting,
    rows: Rows,
    layout: Layout,
    limits: Limits,
    get_sample: Callable[[], Sample | None],
    decode: Decode | None,
    extra_gates: Sequence[Gate] = (),
    input_ids: Any = None,
) -> Comparison:
    """`get_sample` is called only on a failure."""
    tokens = int(rows.counted.sum())
    if not tokens and blank_rows(rows):
        raise ValueError("a side has no logprob for any row, so there is nothing to compare")
    if not tokens:
        raise ValueError("the mask selects no rows, so there is nothing to compare")
    usable_rows = rows.usable.nonzero()[:, 0]
    usable = rows if len(usable_rows) == len(rows.counted) else rows[usable_rows]
    rule = gating.choose_rule(limits, setting, usable, has_other_gates=bool(extra_gates))
    measured = gating.error_gates(usable.errors, rule.limits) if len(usable_rows) else []
    measured += target_gates(usable, rule, limits)
    gates = [
        *(_located(gate, usable, usable_rows, layout) for gate in measured),
        *gating.standing_gates(rows, usable, limits),
        *extra_gates,
    ]
    causes: list[Cause] = []
    hints: list[str] = []
    if not all(gate.passed for gate in gates):
        finite_rows_fail = not all(gate.passed for gate in (*measured, *extra_gates))
        evidence = Evidence(setting, rows, layout, rule, get_sample)
        causes, hints = diagnose(evidence, finite_rows_fail)

    kl = rows.errors.kl.where(rows.counted, 0)
    finite = usable.errors if len(usable_rows) == tokens else rows.errors[rows.counted & ~kl.isnan()]
    statistics: dict[str, Any] = finite.statistics
    if kl.isnan().any():
        statistics = dict.fromkeys(statistics, math.nan)
    tops = rows.expected.top_ids[:, 0], rows.actual.top_ids[:, 0]
    agrees = ((tops[0] == tops[1]) & ~kl.isnan())[rows.counted & (torch.minimum(*tops) >= 0)]
    ranked = kl.double().nan_to_num(nan=math.inf, posinf=1e300).where(rows.counted, -1)
    worst = worst_rows(ranked, min(_WORST_POSITIONS, tokens))
    floor = rows.baseline
    return Comparison(
        gates=gates,
        causes=causes,
        warnings=[
            *rule.warnings,
            *blind_spots(setting, usable, limits),
            *omissions(rows),
            *limits.unmeasured(LOGIT_LIMITS),
        ],
        hints=hints,
        notes=list(setting.notes),
        tokens=tokens,
        vocab_size=setting.vocab_size,
        dtypes=setting.dtypes,
        profile=rule.profile,
        noise_factor=rule.noise_factor,
        **{name: value for name, value in statistics.items() if name.endswith("_kl")},
        top1_agreement=float(agrees.double().mean()),
        is_lower_bound=setting.is_lower_bound,
        covered_mass=None if usable.covered_mass is None else float(usable.covered_mass.mean()),
        targets=_target_stats(rows),
        worst=_positions(rows, worst, layout, decode),
        kl=kl.reshape(layout.shape),
        logprob_gap=rows.errors.logprob_gap.where(rows.counted, 0).reshape(layout.shape),
        baseline_kl=None if floor is None else floor.kl.where(rows.counted, 0).reshape(layout.shape),
        mask=rows.counted.reshape(layout.shape),
        lengths=layout.lengths,
        layout=layout,
        excerpt=Excerpt(rows, layout, decode, input_ids),
        given=limits,
        blank_rows=blank_rows(rows),
    )


def _located(gate: Gate, usable: Rows, usable_rows: torch.Tensor, layout: Layout) -> Gate:
    if gate.name == "max_kl":
        return replace(gate, where=layout.label(int(usable_rows[usable.errors.kl.argmax()])))
    if gate.name == "logprob_gap":
        index = usable.errors.logprob_gap.argmax()
        token = int(usable.errors.gap_token[index])
        return replace(gate, where=f"{layout.label(int(usable_rows[index]))}, token id {token}")
    return gate


def _target_stats(rows: Rows) -> TargetStats | None:
    chosen = rows.counted & rows.has_target
    if not chosen.any():
        return None
    expected, actual = (side.target_logprob[chosen].double() for side in (rows.expected, rows.actual))
    gap = (actual - expected).abs().where(actual != expected, 0)
    return TargetStats(
        count=len(gap),
        expected_perplexity=float((-expected.mean()).exp()),
        actual_perplexity=float((-actual.mean()).exp()),
        mean_logprob_gap=float(gap.mean()),
        max_logprob_gap=float(gap.max()),
    )


def _positions(rows: Rows, chosen: torch.Tensor, layout: Layout, decode: Decode | None) -> list[Position]:
    found = top_tokens(rows.expected, rows.actual, chosen, decode)
    return [
        Position(
            row=row,
            sequence=int(layout.sequence[row]),
            position=int(layout.position[row]),
            label=layout.label(row),
            kl=kl,
            tokens=[] if math.isnan(kl) else tokens,
        )
        for row, kl, tokens in zip(chosen.tolist(), rows.errors.kl[chosen].tolist(), found, strict=True)
    ]
