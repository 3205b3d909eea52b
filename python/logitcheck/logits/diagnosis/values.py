"""One side's logits are a function of the other's: a scale, a softcap or a softmax.

The function is fitted to the top tokens of many rows, unweighted, and then tested by KL, which weighs
tokens very differently. A chance fit seldom survives both.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.logits.diagnosis.evidence import MOST_LEFT, Evidence, Finding
from logitcheck.logits.edges import MASKED
from logitcheck.logits.losses import kl_divergence
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause

_LEAST_SHARE = 0.02  # of the KL that must lie among the known tokens; the rest is mass leaving them
_CAP_RANGE = (0.0, 3.5)  # as powers of ten
_CAP_STEPS, _CAP_ROUNDS = 17, 6
_NEARLY_ONE = 1 - 1e-9
_FEWEST_PROBABILITIES = 4
_LEAST_SCALE = 0.01  # rounded weights can give less
_CLOSE_FIT, _CLOSE_LEVEL = 1e-3, 0.02
_ROWS_FOR_AN_ERROR, _STANDARD_ERRORS = 16, 4.0


class _TopLogits(NamedTuple):
    """Both sides' logits at expected's top tokens, `[rows, k]`; 0 where not `known`."""

    expected: Tensor
    actual: Tensor
    known: Tensor
    mean_kl: float  # of these rows, over the whole vocabulary; 0 where the rest of it is known to differ
    mass: Tensor

    def centred(self, logits: Tensor) -> Tensor:
        mean = logits.where(self.known, 0).sum(-1, keepdim=True) / self.known.sum(-1, keepdim=True)
        return (logits - mean).where(self.known, 0)

    def misfit(self, expected: Tensor, actual: Tensor) -> float:
        return float(self.centred(actual - expected).square().sum())

    def are_related(self, expected: Tensor, actual: Tensor) -> bool:
        """Whether each predicts the other better than a constant does. Any two agree once both are flat."""
        flat = torch.zeros_like(expected)
        if self.misfit(expected, actual) < min(self.misfit(expected, flat), self.misfit(flat, actual)):
            return True
        # A softcap may leave only rounding to tell the top tokens apart, but it still gives their level.
        return bool((actual - expected).abs().sum() < _CLOSE_LEVEL * actual.abs().sum())

    def kl(self, expected: Tensor, actual: Tensor) -> float:
        """The part of the mean KL that lies among the known tokens."""
        p, q = (logits.float().where(self.known, -torch.inf) for logits in (expected, actual))
        return float((kl_divergence(p, q) * self.mass).mean())


def probabilities(evidence: Evidence) -> Cause | None:
    """What one side gives as its top logits are the other's probabilities."""
    rows = evidence.rows[evidence.some_rows]
    for name, other in (("actual", "expected"), ("expected", "actual")):
        tops = getattr(rows, other)
        values = (tops.other_logprobs + getattr(rows, name).logsumexp[:, None])[tops.other_known]
        wanted = tops.top_logprobs.exp()[tops.other_known]
        if len(values) >= _FEWEST_PROBABILITIES and (values - wanted).abs().sum() < MOST_LEFT * wanted.sum():
            message = f"{name} holds probabilities, not logits. Leave out the softmax, or take their log."
            return Cause("probabilities", message, {"side": name})
    return None


def scale(evidence: Evidence, *, is_filtered: bool = False) -> Finding | None:
    """Beside a filter, only the tokens that both sides keep can show a scale."""
    top = _top_logits(evidence)
    if top is None or (factor := _slope(top)) is None:
        return None
    claim = f"actual is expected at temperature {1 / factor:.4g} (its logits times {factor:.4g})"
    facts = {"temperature": 1 / factor, "scale": factor}
    if is_filtered:
        top = top._replace(mean_kl=0.0) if abs(factor - 1) > _LEAST_SCALE else None
    if {"actual", "expected"} <= evidence.setting.lists:
        claim += ", or has another softcap, which two lists cannot tell from that"
    return top and _tested(
        evidence, top, "scale", claim, (top.expected, top.actual / factor), {}, {"temperature": factor}, facts
    )


def scale_hint(evidence: Evidence) -> str | None:
    """A slope that noise or too few values keep from being proven, but that chance does not give."""
    top = _top_logits(evidence, fewest_free_values=1)
    if top is None or (factor := _slope(top)) is None or abs(factor - 1) < _LEAST_SCALE:
        return None
    expected, actual = top.centred(top.expected), top.centred(top.actual)
    if top.misfit(top.expected, top.actual / factor) > _CLOSE_FIT * top.misfit(top.expected, top.actual):
        # A row's errors are not independent, so the standard error goes by rows.
        by_row = (expected * (actual - factor * expected)).sum(-1)
        error = by_row.norm() / expected.square().sum()
        # Noise in one side flattens the line that is fitted to it, so the line through the other must agree.
        reverse = float(actual.square().sum() / (expected * actual).sum())
        if (
            len(expected) < _ROWS_FOR_AN_ERROR
            or abs(factor - 1) < _STANDARD_ERRORS * error
            or (factor - 1) * (reverse - 1) <= 0
        ):
            return None
    return (
        f"Actual's top logits are about {factor:.3g} times expected's, as at a temperature of "
        f"{1 / factor:.3g}. That fits the error, but these data cannot prove the scale."
    )


def _slope(top: _TopLogits) -> float | None:
    expected, actual = top.centred(top.expected), top.centred(top.actual)
    factor = float((expected * actual).sum() / expected.square().sum())
    return factor if 1e-6 < factor < 1e6 else None


def softcap(evidence: Evidence) -> Finding | None:
    top, lists = _top_logits(evidence), evidence.setting.lists
    if top is None or {"actual", "expected"} <= lists:
        return None
    is_capped = top.centred(top.actual).abs().sum() < top.centred(top.expected).abs().sum()
    # A list has lost the size of its logits, so the other side's are capped, or uncapped, to meet it.
    is_inverted = ("expected" if is_capped else "actual") in lists

    def undone(cap: float) -> tuple[Tensor, Tensor]:
        plain, capped = (top.expected, top.actual) if is_capped else (top.actual, top.expected)
        if is_inverted:
            capped = cap * torch.atanh((capped / cap).clamp(-_NEARLY_ONE, _NEARLY_ONE))
        else:
            plain = cap * torch.tanh(plain / cap)
        return (plain, capped) if is_capped else (capped, plain)

    def misfit(power: float) -> float:
        expected, actual = undone(10**power)
        return (
            top.misfit(expected, actual)
            if lists - {"baseline"}
            else float((expected - actual).square().sum())
        )

    low, high = _CAP_RANGE
    for _ in range(_CAP_ROUNDS):
        step = (high - low) / (_CAP_STEPS - 1)
        best = min((low + index * step for index in range(_CAP_STEPS)), key=misfit)
        low, high = best - step, best + step
    cap = {"softcap": 10**best}
    claim = "has a softcap of {} that expected lacks" if is_capped else "lacks expected's softcap of {}"
    options = (cap, {}) if is_capped else ({}, cap)
    claim = f"actual {claim.format(number(10**best))}"
    return _tested(evidence, top, "softcap", claim, undone(10**best), *options, cap)


def _top_logits(evidence: Evidence, fewest_free_values: int = 2) -> _TopLogits | None:
    rows = evidence.rows[evidence.some_rows]
    side = rows.expected
    known = side.other_known & (side.top_logprobs > MASKED) & (side.other_logprobs > MASKED)
    keep = known.sum(-1) >= 2
    rows, side, known = rows[keep], side[keep], known[keep]
    if int(known.sum()) - len(known) < fewest_free_values:  # one free value fits any one-parameter function
        return None
    return _TopLogits(
        expected=(side.top_logprobs.double() + side.logsumexp[:, None]).where(known, 0),
        actual=(side.other_logprobs.double() + rows.actual.logsumexp[:, None]).where(known, 0),
        known=known,
        mean_kl=float(rows.errors.kl.sum()) / len(known),
        mass=side.top_logprobs.exp().where(known, 0).sum(-1),
    )


def _tested(
    evidence: Evidence,
    top: _TopLogits,
    kind: str,
    claim: str,
    undone: tuple[Tensor, Tensor],
    expected_options: dict[str, float],
    actual_options: dict[str, float],
    facts: dict[str, Any],
) -> Finding | None:
    """Test the claim that the sides agree once each is read with these `Logits` options.

    `undone` holds their top logits as that leaves them.
    """
    if not (top.misfit(*undone) <= top.misfit(top.expected, top.actual) / 2 and top.are_related(*undone)):
        return None
    if evidence.setting.is_lower_bound or not top.mean_kl:
        before = top.kl(top.expected, top.actual)
        if before < _LEAST_SHARE * top.mean_kl:  # the error is elsewhere
            return None
        return evidence.finding(kind, claim, before, top.kl(*undone), on_top_tokens=True, **facts)
    sample = evidence.sample
    after = evidence.sample_kl(
        ops.Logits(sample.expected, softcap=expected_options.get("softcap")),
        ops.Logits(
            sample.actual,
            softcap=actual_options.get("softcap"),
            temperature=actual_options.get("temperature", 1.0),
        ),
    )
    return evidence.finding(kind, claim, evidence.sample_mean(sample.kl), after, **facts)
