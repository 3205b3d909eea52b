"""The verdict on a bundle's two aligned tensors, and its record."""

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.dumps.layout.align import Aligned, extra_leading_axes
from logitcheck.checks.dumps.logits import LogitSides, Words, vocabulary_axis
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.dims import TOKEN_NAMES, find_axis
from logitcheck.checks.dumps.read.names import PARAMETER_PREFIX, is_named_ids
from logitcheck.checks.dumps.records import (
    BundleResult,
    DiffRecord,
    NoiseRecord,
    TensorComparison,
    TensorInfo,
    diff_record,
)
from logitcheck.checks.dumps.reordering import find_reordering
from logitcheck.checks.dumps.thresholds import rule_for
from logitcheck.replay.tensors.floor import NOISE_FACTOR
from logitcheck.replay.tensors.judge import Judgement, judge
from logitcheck.replay.tensors.measure import Measurement, Stats, describe_tensor, measure
from logitcheck.replay.tensors.routing import Rerouted, other_choices
from logitcheck.replay.tensors.rule import Rule
from logitcheck.verdict.limits import DEFAULT_REL_DIFF, PROFILES, Limits
from logitcheck.verdict.notes import Notes

_SAMPLE_ABOVE = 1e-3
_CORNER = 5

# What the indices so far have shown: by the steps and tags of their bundles, then by their number of tokens.
Routing = dict[tuple[object, ...], dict[int, Rerouted]]


def judge_tensors(
    result: BundleResult,
    aligned: Aligned,
    noise: Tensor | None,
    routing: Routing,
    words: Words,
    options: Options,
) -> None:
    """Fill in `result`: the figures, the gates, and every reason why it fails."""
    rule = rule_for(options.rules, result.name)
    x, y = aligned.expected.to(options.device), aligned.actual.to(options.device)
    x = x.reshape(x.shape[extra_leading_axes(x, y) :])
    if x.shape != y.shape:
        shapes = f"the baseline has shape {list(aligned.expected.shape)}, the target {list(y.shape)}"
        result.notes.error("shape", shapes)
        infos = _info(aligned.expected, describe_tensor(x)), _info(y, describe_tensor(y))
        result.tensors = TensorComparison(*infos, list(x.shape), shape_mismatch=True)
        return
    noise = None if noise is None else noise.to(options.device)
    has_rule = noise is None or options.has_threshold
    token_axis = find_axis(aligned.axes, *TOKEN_NAMES)
    tags = (tag for tag in result.tags.items() if tag[0] != "layer_id")
    known = routing.setdefault((*result.steps, *tags), {})
    fitting = (known[count] for count in sorted(known, reverse=True) if known[count].along(y.shape[:-1]))
    # A weight has no row for a token, whatever its shape.
    rerouted = None if PARAMETER_PREFIX in result.name else next(fitting, None)
    verdict = judge(
        y,
        x,
        rule=rule if has_rule else None,
        baseline=noise,
        noise_factor=options.given.get("noise_factor", NOISE_FACTOR),
        rerouted=rerouted,
        token_axis=token_axis,
        exact=is_named_ids(result.name),
        excused=_excused(rule, options),
        names=("baseline", "target", "noise run"),
    )
    if noise is not None and (verdict.found.is_of_integers or is_named_ids(result.name)):
        seen = Rerouted(*(other_choices(side, x, token_axis) for side in (y, noise)))
        known[len(seen.actual)] = Rerouted(*np.logical_or(seen, known.get(len(seen.actual), seen)))
    record = result.tensors = _record(aligned.expected, x, y, verdict, rule, options)
    axis = vocabulary_axis(result.name, aligned.axes, options)
    if axis is not None and LogitSides.fit(y, x, axis):
        _judge_logits(LogitSides(y, x, noise, axis, aligned.axes, words), record, verdict, rerouted, options)
    assert record.diff
    record.diff.passed = verdict.passed
    if not has_rule:
        record.diff.diff_threshold = record.diff.predicate = None
    result.notes.extend(verdict.notes)
    result.gates = verdict.gates
    if not verdict.passed:
        result.causes = find_reordering(result.name, y, x, aligned.axes, verdict.found) or verdict.causes


def _excused(rule: Rule, options: Options) -> tuple[str, ...]:
    """A given threshold says which scale errors to allow. SGLang's own, spelled out, asks for its verdict."""
    if options.diff_threshold is None:
        return ()
    return ("scale", "offset", "mask") if rule.threshold == DEFAULT_REL_DIFF else ("scale",)


def _judge_logits(
    sides: LogitSides,
    record: TensorComparison,
    verdict: Judgement,
    rerouted: Rerouted | None,
    options: Options,
) -> None:
    """Add to `verdict`, or replace it where limits on KL were given."""
    has_noise = verdict.floor is not None
    if options.kl_decides:
        verdict.gates, verdict.notes = [], Notes()
    # Rows that are broken alike on both sides are padding, of which the tensors' own judge has warned.
    is_alike = not options.kl_decides and not verdict.found.diff.num_non_finite_mismatches
    limits = options.logit_limits(has_noise)
    logits = sides.compare(limits, finite_rows_only=is_alike)
    if logits.excused_rows and "outlier_rows" not in limits:
        seen = rerouted and rerouted.along(logits.mask.shape)
        if not (seen and seen.actual[logits.excused_rows].all()):
            logits = sides.compare(Limits(**limits, outlier_rows=0), finite_rows_only=is_alike)
    if count := len(logits.excused_rows):
        verdict.notes.warn(
            "routing", f"{count:,} of {logits.tokens:,} tokens are excused from the limits on KL"
        )
    if logits and not (verdict.passed or has_noise or options.kl_limits):
        logits = sides.compare(Limits(), finite_rows_only=is_alike)  # the dtype's profile, for its diagnosis
    elif not logits:
        verdict.notes.error("kl", logits.tightest.sentence())
    if logits.baseline_kl is not None and logits.baseline_kl.mean() > PROFILES["bfloat16"]["mean_kl"]:
        verdict.notes.warn(
            "noise", "the noise run's KL is beyond the bfloat16 profile: a bug of that size would pass"
        )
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


def format_number(value: complex) -> str:
    """Integers whole, since their last digit matters."""
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _corner(tensor: Tensor) -> str:
    corner = tensor[(0,) * (tensor.ndim - 2) + (slice(_CORNER),) * min(tensor.ndim, 2)]
    rows = (" ".join(format_number(value) for value in row) for row in torch.atleast_2d(corner).tolist())
    return "\n".join(rows)
