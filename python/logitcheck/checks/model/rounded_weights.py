"""A failure of a model whose float weights were rounded in place, as a quantiser rounds them."""

from logitcheck.checks.model.explanation import Explanation
from logitcheck.checks.model.judging import ProbeOutcome
from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.result import ModuleFault
from logitcheck.replay.proof import weights_of_fault
from logitcheck.report.text import counted, printable
from logitcheck.traces.names import owner_of
from logitcheck.verdict.gate import Cause

_ADVICE = (
    "Weights that are stored as floats must equal expected's. To measure what the rounding costs, use rank. "
    "To check actual's code, give expected the same weights."
)


def explanation_of_rounding(outcome: ProbeOutcome, models: ModelPair) -> Explanation | None:
    """Every rounded module fails, so the first of them says nothing about which one is broken."""
    if not outcome.findings or not all(one.are_weights_the_cause for one in outcome.findings):
        return None
    first = weights_of_fault(outcome.findings[0].fault, models.weights)
    if {one.kind for one in first} != {"quantised"}:
        return None
    rounded = counted(sum(one.kind == "quantised" for one in models.weights), "weight")
    others = [
        one
        for one in models.weights
        if one.kind not in ("quantised", "rounded", "untied") and not models.skips.cover(one.name)
    ]
    if others:
        finding = f"{printable(others[0].name)} differs by more than rounding"
        detail = f"Quantisation explains the difference in {rounded}, but not in {len(others):,}."
    else:
        finding = f"actual has {rounded} rounded as by a quantiser, but stored as floats"
        detail = "No weight was found to differ by more than rounding."
    named = others[:3] or first[:1]
    module = owner_of(named[0].name)
    fault = ModuleFault(module, models.pairing.renaming.to_expected.get(module), finding)
    causes = [Cause("weights", f"{one.message}.", {one.name: one.kind}) for one in named]
    return Explanation(finding, [fault], [detail], causes, [_ADVICE])
