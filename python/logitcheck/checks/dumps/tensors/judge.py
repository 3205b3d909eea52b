"""The verdict on two tensors of one shape, by a fixed rule, by a noise floor, or by both."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from logitcheck.checks.dumps.tensors.blind_spots import find_hidden_errors, find_scale_error
from logitcheck.checks.dumps.tensors.floor import WILD, Floor
from logitcheck.checks.dumps.tensors.measure import Measurement, Stats, measure
from logitcheck.checks.dumps.tensors.rule import Rule
from logitcheck.checks.dumps.tensors.slice_gates import judge_slices
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import DEFAULT_REL_DIFF
from logitcheck.verdict.noise import NOISE_FACTOR
from logitcheck.verdict.notes import Note, Notes

_LARGE_FLOOR = 5e-3  # with the usual factor, it lets errors of 30% pass
# Fewer values than this, such as a loss, can be nearly exact by luck.
_ENOUGH_VALUES = 32


@dataclass
class Judgement:
    """The pair fails if and only if `notes` has an error."""

    found: Measurement
    gates: list[Gate] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    floor: Floor | None = None

    @property
    def passed(self) -> bool:
        return not self.notes.errors


def judge(
    actual: Tensor,
    expected: Tensor,
    *,
    rule: Rule | None = None,
    baseline: Tensor | None = None,
    noise_factor: float = NOISE_FACTOR,
    least: float = 1e-10,
    computed_in: torch.dtype | None = None,
    token_axis: int | None = None,
    exact: bool = False,
    excused: Collection[str] = (),
    names: tuple[str, str, str] = ("expected side", "actual side", "baseline"),
) -> Judgement:
    """Every reason why `actual` is not `expected`, and what could not be seen.

    Args:
        rule: with neither this nor a baseline, the default limit on `rel_diff`.
        baseline: a trusted run at `actual`'s precision, whose errors may be exceeded `noise_factor` times.
        least: the `rel_diff` of float32 sums in another order, for a baseline that equals `expected`.
        computed_in: the precision of `actual`'s run, if that is not its dtype.
        token_axis: where it is known. Otherwise each vector along the last axis counts as a token.
        exact: the values are ids, whatever their dtype.
        excused: which of "scale", "offset" and "mask" the rule is meant to let pass.
        names: what messages call expected, actual and the baseline.
    """
    if rule is None and baseline is None:
        rule = Rule.at_most(DEFAULT_REL_DIFF)
    found = measure(expected, actual, token_axis)
    verdict = Judgement(found)
    _judge_non_finite(verdict, names)
    if not (verdict.passed and found.finite_pairs):
        return verdict
    if baseline is not None:
        theirs = measure(expected, baseline, token_axis)
        if broken := theirs.diff.num_non_finite_mismatches:
            problem = f"differs from the {names[0]} by NaN or infinity in {counted(broken, 'place')}"
            verdict.notes.gap("noise", f"the {names[2]} {problem}; give one that does not")
            rule = rule or Rule.at_most(DEFAULT_REL_DIFF)
        else:
            dtype = computed_in if computed_in and found.finite_pairs < _ENOUGH_VALUES else found.dtypes[1]
            verdict.floor = Floor(theirs, noise_factor, max(least, _storage_noise(dtype)))
    if exact or found.is_of_integers:
        _judge_exactly(verdict, rule)
    else:
        _judge_rounded(verdict, rule, excused, names)
    return verdict


def _storage_noise(dtype: torch.dtype) -> float:
    """The rel_diff of one rounding to `dtype`."""
    return torch.finfo(dtype).eps ** 2 / 40 if dtype.is_floating_point else 0.0


def _judge_non_finite(verdict: Judgement, names: tuple[str, ...]) -> None:
    found, notes = verdict.found, verdict.notes
    x, y, mismatches = found.expected, found.actual, found.diff.num_non_finite_mismatches
    if mismatches:
        message = (
            f"the sides differ by NaN or infinity in {counted(mismatches, 'place')} "
            f"({names[0]}: {_non_finite(x)}; {names[1]}: {_non_finite(y)})"
        )
        notes.error("non_finite", message)
        verdict.gates.append(Gate("non_finite_count", mismatches, 0))
        verdict.causes.append(Cause("non_finite", message, {"count": mismatches}))
    elif x.num_nan and not found.finite_pairs:
        notes.error("non_finite", f"no finite value to compare: both sides hold {_non_finite(x)}")
    elif x.num_nan:
        notes.gap("non_finite", f"both sides hold {_non_finite(x)} in the same places, which show nothing")
    elif x.num_posinf:
        notes.warn("non_finite", f"both sides hold {_non_finite(x)}, in the same places")


def _non_finite(stats: Stats) -> str:
    counts = {"NaN": stats.num_nan, "+inf": stats.num_posinf, "-inf": stats.num_neginf}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"


def _judge_exactly(verdict: Judgement, rule: Rule | None) -> None:
    """A number is a tolerance for rounding, which integers do not have. A predicate is taken at its word."""
    found, unequal = verdict.found, verdict.found.diff.num_different
    allowed = verdict.floor.excused_integers(found) if verdict.floor and unequal else 0
    if rule and rule.threshold is None and rule.holds(found.diff):
        allowed = found.finite_pairs
    verdict.gates.append(gate := Gate("unequal_integers", unequal, allowed))
    if unequal:
        report = verdict.notes.resolution if gate.passed else verdict.notes.error
        report("integers", f"{unequal:,} of {found.finite_pairs:,} integers differ")


def _judge_rounded(
    verdict: Judgement, rule: Rule | None, excused: Collection[str], names: tuple[str, ...]
) -> None:
    found, notes, floor, limit = verdict.found, verdict.notes, verdict.floor, math.inf
    if floor and not rule and floor.typical > _LARGE_FLOOR and found.diff.num_different:
        is_wild = floor.typical > WILD
        notes.gap(
            "noise",
            f"the {names[2]} is itself so far from the {names[0]} (rel_diff {floor.typical:.2g}) that a "
            "large fault would pass; "
            + ("check that it is the same model on the same input" if is_wild else "give --diff-threshold"),
        )
    if scale := find_scale_error(found, floor, names):
        verdict.causes.append(scale)
    if rule and not rule.holds(found.diff):
        notes.error("threshold", f"rel_diff {found.diff.rel_diff:.3g} does not meet {rule.predicate}")
        limit = math.inf if rule.threshold is None else rule.threshold
    elif rule:
        limit = rule.limit_on_rel(found.diff)
    if limit < math.inf:
        verdict.gates.append(Gate("rel_diff", found.diff.rel_diff, limit))
    if not verdict.passed:
        return
    limits = [max(limit, least) for least in (rule.least_for_slices if rule else (0, 0))]
    hidden = list(find_hidden_errors(found, limits[0]))
    for note in [Note("scale", scale.message), *hidden] if scale else hidden:
        (notes.resolutions if note.category in excused else notes.errors).append(note)
    if hidden or not verdict.passed or not (found.diff.num_different or floor):
        return  # the tokens would only say the same again
    gates, said = judge_slices(found, limits, floor, names[2])
    verdict.gates += gates
    notes.extend(said)
