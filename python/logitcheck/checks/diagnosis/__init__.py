"""Why a comparison failed. Each hypothesis is undone on the data, and named only if the error goes away."""

from logitcheck.checks.diagnosis import columns, non_finite, places, precision, values
from logitcheck.checks.diagnosis.evidence import Evidence
from logitcheck.verdict.gate import Cause

_UNEXPLAINED = (
    "No known cause explains this: it is not a shift, a scale, a softcap, padding, the order of shards, "
    "a few places or the rounding of the logits. Compare the layers' outputs next (logitcheck dumps)."
)


def diagnose(evidence: Evidence, finite_rows_fail: bool) -> tuple[list[Cause], list[str]]:
    """The causes, likeliest first, and hints that are not proven."""
    causes = non_finite.broken_rows(evidence)
    has_infinite_kl = bool(evidence.usable.errors.kl.isinf().any())
    if not (finite_rows_fail or has_infinite_kl) or not len(evidence.usable_rows):
        return causes, []

    hypotheses = (places.shift, columns.shard_order, columns.padding, values.scale, values.softcap)
    if findings := [found for test in hypotheses if (found := test(evidence))]:
        # Each explains nearly all of the error, so only one is true: a softcap can pass for a temperature.
        return [*causes, min(findings, key=lambda found: found.left).cause], []
    if has_infinite_kl:
        return [*causes, non_finite.missing_mass(evidence)], []
    if cause := places.localized(evidence) or precision.rounding(evidence):
        return [*causes, cause], []
    return causes, [_UNEXPLAINED, *precision.hints(evidence)]
