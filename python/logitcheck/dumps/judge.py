"""The verdict on two aligned tensors."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from logitcheck.checks.result import Comparison
from logitcheck.dumps.align import Aligned, extra_leading_axes
from logitcheck.dumps.blind_spots import find_blind_spots, find_wrong_tokens
from logitcheck.dumps.diff import Diff, Measurement, Stats, describe_tensor, measure
from logitcheck.dumps.dims import TOKEN_NAMES, find_axis
from logitcheck.dumps.notes import Notes
from logitcheck.dumps.options import Options
from logitcheck.dumps.replicas import ReplicaCheck
from logitcheck.dumps.thresholds import DEFAULT_THRESHOLD, Rule, rule_for
from logitcheck.dumps.vocabulary import compare_logits, vocabulary_axis
from logitcheck.report.text import counted

_SAMPLE_ABOVE = 1e-3
_CORNER = 5


@dataclass
class TensorInfo:
    shape: list[int]
    dtype: str
    stats: Stats
    sample: str | None = None


@dataclass
class TensorComparison:
    """The fields of a `comparison` record."""

    baseline: TensorInfo
    target: TensorInfo
    unified_shape: list[int]
    shape_mismatch: bool = False
    diff: Diff | None = None
    diff_downcast: Diff | None = None
    downcast_dtype: str | None = None
    replicated_checks: list[ReplicaCheck] = field(default_factory=list)
    logits: Comparison | None = None


def judge_tensors(name: str, aligned: Aligned, options: Options, notes: Notes) -> TensorComparison:
    """Measure the pair, and leave every reason why it fails in `notes`."""
    rule = rule_for(options.rules, name)
    x, y = aligned.baseline.to(options.device), aligned.target.to(options.device)
    x = x.reshape(x.shape[extra_leading_axes(x, y) :])
    if x.shape != y.shape:
        notes.error(
            "shape", f"the baseline has shape {list(aligned.baseline.shape)}, the target {list(y.shape)}"
        )
        infos = _info(aligned.baseline, describe_tensor(x)), _info(y, describe_tensor(y))
        return TensorComparison(*infos, list(x.shape), shape_mismatch=True)

    found = measure(x, y, find_axis(aligned.axes, *TOKEN_NAMES))
    diff = _ruled(found.diff, rule)
    result = TensorComparison(_info(aligned.baseline, found.baseline), _info(y, found.target), list(x.shape))
    result.diff = diff
    if options.visualize_per_token:
        diff.per_token_rel_diff = found.per_token_rel_diff()
    if not diff.max_abs_diff <= _SAMPLE_ABOVE:
        result.baseline.sample, result.target.sample = _corner(x), _corner(y)
    if {x.dtype, y.dtype} == {torch.float32, torch.bfloat16}:
        result.diff_downcast = _ruled(measure(x.bfloat16(), y.bfloat16()).diff, rule)
        result.downcast_dtype = str(torch.bfloat16)
    axis = vocabulary_axis(name, aligned.axes, options)
    if axis is not None:
        result.logits = compare_logits(x, y, axis, aligned.axes, options.max_kl)

    earlier_errors = len(notes.errors)
    if result.logits is None or options.max_kl is None:
        _judge_values(found, (x.dtype, y.dtype), rule, options, notes)
    elif not result.logits.passed:
        notes.error("kl", result.logits.summary.removeprefix("FAILED: "))
    diff.passed = len(notes.errors) == earlier_errors
    return result


def _judge_values(
    found: Measurement, dtypes: tuple[torch.dtype, torch.dtype], rule: Rule, options: Options, notes: Notes
) -> None:
    diff, x, y = found.diff, found.baseline, found.target
    if diff.num_non_finite_mismatches:
        notes.error(
            "non_finite",
            f"the sides differ by NaN or infinity in {counted(diff.num_non_finite_mismatches, 'place')} "
            f"(baseline: {_non_finite(x)}; target: {_non_finite(y)})",
        )
        return
    if x.num_nan and not found.finite_pairs:
        notes.error("non_finite", f"no finite value to compare: both sides hold {_non_finite(x)}")
    elif x.num_nan or x.num_posinf:
        notes.warn("non_finite", f"both sides hold {_non_finite(x)}, in the same places")
    exact = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    if exact and diff.num_different:
        # A number is a tolerance for rounding, which integers do not have. A predicate is taken at its word.
        report = notes.warn if rule.threshold is None and diff.passed else notes.error
        report("integers", f"{diff.num_different:,} of {found.finite_pairs:,} integers differ")
    elif not diff.passed:
        notes.error("threshold", f"rel_diff {diff.rel_diff:.3g} does not meet {rule.predicate}")
    else:
        spots = find_blind_spots(
            found, dtypes, DEFAULT_THRESHOLD if rule.threshold is None else rule.threshold
        )
        (notes.errors if options.diff_threshold is None else notes.warnings).extend(spots)
        notes.warnings.extend(find_wrong_tokens(found))


def _ruled(diff: Diff, rule: Rule) -> Diff:
    diff.diff_threshold, diff.predicate = rule.threshold, rule.predicate
    diff.passed = rule.holds(diff.rel_diff, diff.max_abs_diff, diff.mean_abs_diff)
    return diff


def _info(tensor: Tensor, stats: Stats) -> TensorInfo:
    return TensorInfo(list(tensor.shape), str(tensor.dtype), stats)


def format_number(value: complex) -> str:
    """Integers whole, since their last digit matters."""
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _corner(tensor: Tensor) -> str:
    corner = tensor[(0,) * (tensor.ndim - 2) + (slice(_CORNER),) * min(tensor.ndim, 2)]
    rows = (" ".join(format_number(value) for value in row) for row in torch.atleast_2d(corner).tolist())
    return "\n".join(rows)


def _non_finite(stats: Stats) -> str:
    counts = {"NaN": stats.num_nan, "+inf": stats.num_posinf, "-inf": stats.num_neginf}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"
