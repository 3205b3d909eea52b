"""NaN and infinities."""

import math
from collections import Counter

from logitcheck.logits.diagnosis.evidence import Evidence
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Cause


def broken_rows(evidence: Evidence) -> list[Cause]:
    rows = evidence.rows
    sides = {"actual": rows.actual, "expected": rows.expected, "baseline": rows.baseline}
    facts, counts, may_overflow = [], Counter[str](), False
    for name, side in sides.items():
        if side is None:
            continue
        is_empty = side.logsumexp == -math.inf
        for what, found in (("NaN or +inf", ~side.logsumexp.isfinite() & ~is_empty), ("only -inf", is_empty)):
            places = (found & rows.counted).nonzero()[:, 0]
            if len(places):
                first = f"{'first ' if len(places) > 1 else ''}at {evidence.layout.label(int(places[0]))}"
                facts.append(f"{name} has {what} in {counted(len(places), 'row')}, {first}")
                counts[f"{name}_rows"] += len(places)
                may_overflow |= evidence.setting.dtypes[name] == "float16"
    if not facts:
        return []
    advice = " float16 overflows above 65504." if may_overflow else ""
    message = f"{'; '.join(facts)}.{advice} If those rows are padding, give a mask."
    return [Cause("non_finite", message, dict(counts))]


def missing_mass(evidence: Evidence) -> Cause:
    places = evidence.usable_rows[evidence.usable.errors.kl.isinf()]
    return Cause(
        "non_finite",
        f"actual is -inf for tokens to which expected gives mass, in {counted(len(places), 'row')}, first at "
        f"{evidence.layout.label(int(places[0]))}. Look for a top-k, top-p or token filter in which the "
        "sides differ.",
        {"rows": len(places), "first_row": int(places[0])},
    )
