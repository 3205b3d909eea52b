"""Why a comparison failed. What the data proves is a cause, and what only fits them is a hint."""

from logitcheck.logits.diagnosis import columns, non_finite, order, patterns, places, precision, values
from logitcheck.logits.diagnosis.evidence import Evidence
from logitcheck.logits.diagnosis.filters import sampling_filter
from logitcheck.logits.diagnosis.penalty import penalty
from logitcheck.logits.diagnosis.position import position
from logitcheck.verdict.gate import Cause

# A penalty has many ids, and so fits much. Where the rows have a pattern too, it may leave only this share.
_CLEAR_PENALTY = 0.05
_UNEXPLAINED = (
    "No known cause explains this: it is not the order of rows or columns, a scale, a softcap, a sampler, "
    "padding, a few places or the rounding of the logits. Compare the layers' outputs next."
)
_UNSEEN = (
    "No known cause shows in so few logprobs, which cannot rule one out. Compare more of the top tokens, or "
    "the logits."
)


def diagnose(evidence: Evidence, finite_rows_fail: bool) -> tuple[list[Cause], list[str]]:
    """The causes, likeliest first, and hints that are not proven."""
    broken = non_finite.broken_rows(evidence)
    if not len(evidence.usable_rows):
        return broken, []
    has_infinite_kl = bool(evidence.usable.errors.kl.isinf().any())
    if not (finite_rows_fail or has_infinite_kl):
        return [*broken, *_found(patterns.input_padding(evidence) if broken else None)], []
    if causes := _causes_in_values(evidence, has_infinite_kl) or _causes_in_places(evidence):
        return [*broken, *causes], []
    unexplained = _UNSEEN if evidence.setting.lists - {"baseline"} else _UNEXPLAINED
    # A looser profile would let a temperature through.
    if hint := values.scale_hint(evidence):
        return broken, [unexplained, hint]
    if cause := precision.rounding(evidence):
        return [*broken, cause], []
    return broken, [unexplained, *precision.hints(evidence)]


def _causes_in_values(evidence: Evidence, has_infinite_kl: bool) -> list[Cause]:
    """Each hypothesis is undone on the data, and named only if the error goes away."""
    if cause := values.probabilities(evidence):
        return [cause]
    hypotheses = (
        order.misplaced_rows,
        columns.shard_order,
        columns.padding,
        values.scale,
        values.softcap,
        penalty,
    )
    if findings := [found for test in hypotheses if (found := test(evidence))]:
        # Each explains nearly all of the error, so only one is true: a softcap can pass for a temperature.
        best = min(findings, key=lambda found: found.left)
        if best.cause.kind != "penalty" or best.left < _CLEAR_PENALTY or not _padding_or_fill(evidence):
            return [best.cause]
    missing = [non_finite.missing_mass(evidence)] if has_infinite_kl else []
    if cause := sampling_filter(evidence):
        scale = values.scale(evidence, is_filtered=True)
        return [cause, *([scale.cause] if scale else []), *missing]
    return missing


def _causes_in_places(evidence: Evidence) -> list[Cause]:
    """What the pattern of the wrong rows means, and then where they are."""
    if not evidence.has_top_tokens:
        return _found(places.localized(evidence))
    return [
        *(_padding_or_fill(evidence) or _found(position(evidence) or patterns.routing(evidence))),
        *_found(places.localized(evidence)),
    ]


def _padding_or_fill(evidence: Evidence) -> list[Cause]:
    return _found(patterns.input_padding(evidence), patterns.fill(evidence))


def _found(*causes: Cause | None) -> list[Cause]:
    return [cause for cause in causes if cause]
