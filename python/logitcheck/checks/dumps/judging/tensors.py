"""The verdict on a bundle's two aligned tensors, and its record."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from logitcheck.checks.dumps.causes.reordering import find_reordering
from logitcheck.checks.dumps.growth import FLOAT32_ROUNDING, Growth
from logitcheck.checks.dumps.judging.logits import InputText, LogitSides
from logitcheck.checks.dumps.judging.rerouting import Remainder, Routing, Sides, without_rerouting
from logitcheck.checks.dumps.layout.align import Aligned, extra_leading_axes
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.dims import TOKEN_NAMES, find_axis
from logitcheck.checks.dumps.read.names import is_named_ids
from logitcheck.checks.dumps.records import (
    BundleResult,
    DiffRecord,
    NoiseRecord,
    TensorComparison,
    TensorInfo,
    diff_record,
    format_number,
)
from logitcheck.checks.dumps.tensors.floor import WILD, distance_of
from logitcheck.checks.dumps.tensors.judge import Judgement, judge
from logitcheck.checks.dumps.tensors.measure import Measurement, Stats, describe_tensor, measure
from logitcheck.checks.dumps.tensors.rule import Rule
from logitcheck.checks.dumps.thresholds import rule_for
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import DEFAULT_REL_DIFF, Limits
from logitcheck.verdict.noise import NOISE_FACTOR
from logitcheck.verdict.notes import Notes

# A record shows the first rows and columns of tensors whose largest gap is above this, as in SGLang.
_SAMPLE_ABOVE, _CORNER = 1e-3, 5


@dataclass(frozen=True)
class TensorJudge:
    """Takes the bundles in order, since a bundle's limit and routing depend on the earlier ones."""

    options: Options
    text: InputText
    growth: Growth
    routing: Routing = field(default_factory=Routing)

    def judge(self, result: BundleResult, aligned: Aligned, noise: Tensor | None, length: int) -> None:
        """Fill in `result`: the figures, the gates, and every reason why it fails.

        `length` is that of the context, where the dumps state it.
        """
        options, token_axis = self.options, find_axis(aligned.axes, *TOKEN_NAMES)
        x, y = aligned.expected.to(options.device), aligned.actual.to(options.device)
        x = x.reshape(x.shape[extra_leading_axes(x, y) :])
        length = max(length, max(y.shape[:-1], default=0) if token_axis is None else y.shape[token_axis])
        rule = rule_for(options.rules, result.name) if options.rules else self.growth.rule(result, length)
        if x.shape != y.shape:
            shapes = f"the baseline has shape {list(aligned.expected.shape)}, the target {list(y.shape)}"
            result.notes.error("shape", shapes)
            infos = _info(aligned.expected, describe_tensor(x)), _info(y, describe_tensor(y))
            result.tensors = TensorComparison(*infos, list(x.shape), shape_mismatch=True)
            return
        sides = Sides(x, y, None if noise is None else noise.to(options.device))
        factor = options.given.get("noise_factor", NOISE_FACTOR)
        has_rule = sides.noise is None or options.has_threshold
        if sides.noise is not None and not has_rule and result.precision == "float32":
            # A noise run that hardly differs from the baseline is no reason to allow more than the rule.
            has_rule = factor**2 * measure(x, sides.noise).diff.rel_diff <= (rule.threshold or 0)
        judged = partial(
            judge,
            y,
            rule=rule if has_rule else None,
            noise_factor=factor,
            least=FLOAT32_ROUNDING * self.growth.length_factor(length),
            computed_in=getattr(torch, result.precision),
            token_axis=token_axis,
            exact=is_named_ids(result.name),
            excused=_excused(rule, options),
            names=("baseline", "target", "noise run"),
        )
        verdict = judged(x, baseline=sides.noise)
        record = result.tensors = _record(aligned.expected, x, y, verdict, rule, options)
        axis = options.vocabulary_axis(result.name, aligned.axes)

        def with_logits(verdict: Judgement, sides: Sides) -> Judgement:
            if axis is not None and LogitSides.fit(y, x, axis):
                trusted = sides.noise if verdict.floor and verdict.floor.typical <= WILD else None
                logits = LogitSides(y, sides.expected, trusted, axis, aligned.axes, self.text)
                _judge_logits(logits, record, verdict, options)
            return verdict

        remainders = self._apply_routing(result, sides, verdict, rule)
        verdict = with_logits(verdict, sides)
        for rest, left_out, notes in remainders:
            verdict = with_logits(judged(rest.expected, baseline=rest.noise), rest)
            verdict.notes.extend(notes)
            result.excused_tokens = left_out
            if verdict.passed:
                break
        if verdict.passed:
            self.routing.add_scores(result, Sides(x, y, None))
        assert record.diff
        record.diff.passed = verdict.passed
        if not has_rule:
            record.diff.diff_threshold = record.diff.predicate = None
        result.notes.extend(verdict.notes)
        result.gates = verdict.gates
        self.growth.add(result, rule if noise is None and not options.has_threshold else None)
        if not verdict.passed:
            reordering = find_reordering(result.name, y, x, aligned.axes, verdict.found, rule)
            result.causes = reordering or verdict.causes

    def _apply_routing(
        self, result: BundleResult, sides: Sides, verdict: Judgement, rule: Rule
    ) -> Iterable[Remainder]:
        """Learn from a router's indices which tokens were rerouted; of a later tensor, leave those out."""
        found, token_axis = verdict.found, verdict.found.folding.token_axis
        # A threshold that the caller gave holds for every token, as in SGLang.
        may_reroute = not self.options.has_threshold or (sides.noise is not None and rule.holds(found.diff))
        if found.is_of_integers or is_named_ids(result.name):
            if self.routing.add_choices(result, sides, token_axis) and may_reroute:
                _allow_ties(verdict)
            return ()
        routes = self.routing.of_rows(result, sides.actual.shape, token_axis)
        if not (routes and may_reroute and math.isfinite(found.diff.rel_diff)):
            return ()
        far = distance_of(verdict.floor.limit if verdict.floor else rule.threshold or 0)
        return without_rerouting(sides, routes, far, self.options.given.get("noise_factor", NOISE_FACTOR))


def _allow_ties(verdict: Judgement) -> None:
    """Each side chose the best of its own scores, and the scores agree."""
    if unequal := verdict.found.diff.num_different:
        verdict.gates, verdict.notes = (
            [Gate("unequal_integers", unequal, verdict.found.finite_pairs)],
            Notes(),
        )
        verdict.notes.resolution("ties", f"{unequal:,} indices differ, where the scores were near a tie")


def _excused(rule: Rule, options: Options) -> tuple[str, ...]:
    """A caller's threshold decides on scale errors too. One of 1e-3 asks for SGLang's verdict on all."""
    if options.diff_threshold is None:
        return ()
    return ("scale", "offset", "mask") if rule.threshold == DEFAULT_REL_DIFF else ("scale",)


def _judge_logits(sides: LogitSides, record: TensorComparison, verdict: Judgement, options: Options) -> None:
    """Add to `verdict`, or replace it where limits on KL were given."""
    has_noise = verdict.floor is not None
    if options.kl_decides:
        verdict.gates, verdict.notes = [], Notes(gaps=verdict.notes.gaps)
    # Rows with NaN on both sides are padding, and the judge of the tensors has already noted them.
    is_alike = not options.kl_decides and not verdict.found.diff.num_non_finite_mismatches
    limits = options.logit_limits(has_noise)
    if options.diff_threshold is not None:  # it says which scale errors to allow
        limits = Limits(**{"scale_error": math.inf} | limits)
    logits = sides.compare(limits, finite_rows_only=is_alike)
    if (rows := logits.excused_rows) and logits.baseline_kl is not None and "outlier_rows" not in limits:
        # Rerouted rows are gone by now, so an outlier must be one in the noise run too.
        most = limits.get("noise_factor", NOISE_FACTOR) ** 2 * logits.baseline_kl.flatten()[rows]
        if (logits.kl.flatten()[rows] > most).any():
            logits = sides.compare(Limits(**limits, outlier_rows=0), finite_rows_only=is_alike)
    if logits.failures:
        verdict.notes.error("kl", logits.tightest.sentence())
    elif not (verdict.passed or has_noise or options.kl_limits):
        logits = sides.compare(Limits(), finite_rows_only=is_alike)  # the dtype's profile, for its diagnosis
    for gap in logits.unseen:
        verdict.notes.gap("logits", gap.removesuffix("."))
    verdict.gates += logits.gates
    record.logits = logits


def _record(
    stored: Tensor, x: Tensor, y: Tensor, verdict: Judgement, rule: Rule, options: Options
) -> TensorComparison:
    found, floor = verdict.found, verdict.floor
    record = TensorComparison(_info(stored, found.expected), _info(y, found.actual), list(x.shape))
    record.diff = _ruled(found, rule)
    if options.visualize_per_token:
        record.diff.per_token_rel_diff = found.per_token_rel_diff()
    if not found.diff.max_abs_diff <= _SAMPLE_ABOVE:
        record.baseline.sample, record.target.sample = _corner(x), _corner(y)
    if {x.dtype, y.dtype} == {torch.float32, torch.bfloat16}:
        record.diff_downcast = _ruled(measure(x.bfloat16(), y.bfloat16()), rule)
        record.downcast_dtype = str(torch.bfloat16)
    if floor:
        record.noise = NoiseRecord(floor.found.diff.rel_diff, floor.typical, floor.found.diff == found.diff)
    return record


def _ruled(found: Measurement, rule: Rule) -> DiffRecord:
    passed = rule.holds(found.diff)
    return diff_record(found, passed=passed, diff_threshold=rule.threshold, predicate=rule.predicate)


def _info(tensor: Tensor, stats: Stats) -> TensorInfo:
    return TensorInfo(list(tensor.shape), str(tensor.dtype), stats)


def _corner(tensor: Tensor) -> str:
    corner = tensor[(0,) * (tensor.ndim - 2) + (slice(_CORNER),) * min(tensor.ndim, 2)]
    rows = (" ".join(format_number(value) for value in row) for row in torch.atleast_2d(corner).tolist())
    return "\n".join(rows)
