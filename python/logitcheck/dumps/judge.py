"""The verdict on a bundle's two aligned tensors, and its record."""

import torch
from torch import Tensor

from logitcheck.checks.comparison import compare
from logitcheck.checks.result import Comparison
from logitcheck.dumps.layout.align import Aligned, extra_leading_axes
from logitcheck.dumps.options import Options
from logitcheck.dumps.read.dims import TOKEN_NAMES, Axes, find_axis
from logitcheck.dumps.read.names import GRADIENT_PREFIX, PARAMETER_PREFIX
from logitcheck.dumps.records import DiffRecord, TensorComparison, TensorInfo, diff_record
from logitcheck.dumps.thresholds import rule_for
from logitcheck.ops.arguments import FLOAT_DTYPES
from logitcheck.tensors.judge import Rule, judge
from logitcheck.tensors.measure import Measurement, Stats, describe_tensor, measure
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.notes import Note, Notes

_SAMPLE_ABOVE = 1e-3
_CORNER = 5


def judge_tensors(name: str, aligned: Aligned, options: Options, notes: Notes) -> TensorComparison:
    """Measure the pair, and leave every reason why it fails in `notes`."""
    rule = rule_for(options.rules, name)
    x, y = aligned.expected.to(options.device), aligned.actual.to(options.device)
    x = x.reshape(x.shape[extra_leading_axes(x, y) :])
    if x.shape != y.shape:
        notes.error(
            "shape", f"the baseline has shape {list(aligned.expected.shape)}, the target {list(y.shape)}"
        )
        infos = _info(aligned.expected, describe_tensor(x)), _info(y, describe_tensor(y))
        return TensorComparison(*infos, list(x.shape), shape_mismatch=True)

    found = measure(x, y, find_axis(aligned.axes, *TOKEN_NAMES))
    diff = _ruled(found, rule)
    result = TensorComparison(_info(aligned.expected, found.expected), _info(y, found.actual), list(x.shape))
    result.diff = diff
    if options.visualize_per_token:
        diff.per_token_rel_diff = found.per_token_rel_diff()
    if not diff.max_abs_diff <= _SAMPLE_ABOVE:
        result.baseline.sample, result.target.sample = _corner(x), _corner(y)
    if {x.dtype, y.dtype} == {torch.float32, torch.bfloat16}:
        result.diff_downcast = _ruled(measure(x.bfloat16(), y.bfloat16()), rule)
        result.downcast_dtype = str(torch.bfloat16)
    axis = vocabulary_axis(name, aligned.axes, options)
    if axis is not None:
        result.logits = compare_logits(x, y, axis, aligned.axes, options.kl_limits)

    if result.logits is None or not options.kl_limits:
        said = judge(found, rule, names=("baseline", "target"), trust_rule=options.diff_threshold is not None)
    else:
        said = Notes([] if result.logits else [Note("kl", result.logits.tightest.sentence())])
    diff.passed = not said.errors
    notes.errors += said.errors
    notes.warnings += said.warnings
    return result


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


def vocabulary_axis(name: str, axes: Axes | None, options: Options) -> int | None:
    """The axis `v`, or the last axis of a name that `--logits` selects."""
    axis = axes.index(("v",)) if axes and ("v",) in axes else None
    if options.logits_names.search(name):
        return -1 if axis is None else axis
    # An embedding matrix and a gradient have this axis too, but a softmax over it means nothing.
    if name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX)) or find_axis(axes, "h") is not None:
        return None
    return axis


def compare_logits(
    expected: torch.Tensor, actual: torch.Tensor, axis: int, axes: Axes | None, limits: Limits
) -> Comparison | None:
    """None for what cannot be logits: no elements, a single column, or values that are not real."""
    if not (actual.ndim and actual.numel() and actual.shape[axis] > 1):
        return None
    if not (expected.is_floating_point() and actual.is_floating_point()):
        return None
    # `compare` looks for shifted positions along the axis before the vocabulary.
    token = find_axis(axes, *TOKEN_NAMES)
    moved = [axis % actual.ndim] if token in (None, axis % actual.ndim) else [token, axis % actual.ndim]
    expected, actual = (
        torch.atleast_2d(side.movedim(moved, list(range(-len(moved), 0)))) for side in (expected, actual)
    )
    expected, actual = (side if side.dtype in FLOAT_DTYPES else side.float() for side in (expected, actual))
    return compare(actual, expected, limits=limits)
