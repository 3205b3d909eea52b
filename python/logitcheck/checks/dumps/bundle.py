"""One bundle from its files to its verdict. Whatever goes wrong here stays in this bundle's result."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logitcheck.checks.dumps.judge import TensorJudge
from logitcheck.checks.dumps.layout.align import (
    Aligned,
    align_rows,
    align_steps,
    align_tokens,
    extra_leading_axes,
)
from logitcheck.checks.dumps.layout.auxiliary import Auxiliary
from logitcheck.checks.dumps.layout.sequences import TokenPairs
from logitcheck.checks.dumps.layout.unshard import Assembled
from logitcheck.checks.dumps.match import Bundle
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.precision import coarsest, precision_of, stated_precision
from logitcheck.checks.dumps.read.load import Dump
from logitcheck.checks.dumps.read.names import LENGTH_KEY
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.sides import assemble, load_files, unshard
from logitcheck.checks.dumps.values import compare_values
from logitcheck.errors import InputError, LayoutError, reason
from logitcheck.verdict.notes import Notes


@dataclass(frozen=True)
class Context:
    """What all bundles of a run share."""

    options: Options
    expected: Auxiliary
    actual: Auxiliary
    noise: Auxiliary | None
    token_pairs: dict[str, Callable[[int], TokenPairs]]
    """The smart aligner's plan for a micro-batch, by the label of the side that it pairs with the target."""
    precisions: dict[str, str]  # of each side as a whole, by its label
    tensors: TensorJudge


def compare_bundle(bundle: Bundle, context: Context) -> tuple[BundleResult, Aligned | None]:
    """The result, and the tensors that were compared, for the caller to draw and let go."""
    first = bundle.actual[0]
    result = BundleResult(bundle.name, bundle.tags, sorted({file.step for file in bundle.actual}), first)
    result.baseline_name = bundle.expected[0].name if bundle.expected else None
    result.paired_by, result.may_fail = bundle.paired_by, context.options.may_fail(bundle.name)
    notes, aligned = result.notes, None
    try:
        aligned = _compare(bundle, context, result)
    except Exception as error:
        expected = isinstance(error, LayoutError | InputError)
        notes.error("error", str(error) if expected else f"{type(error).__name__}: {reason(error)}")
        result.kind = "comparison_error"
        result.fields = {
            "exception_type": type(error).__name__,
            "exception_message": str(error),
            "traceback_str": "" if expected else traceback.format_exc(),
        }
    if any(note.category == "unreadable" for note in notes.errors):
        result.verdict = "failed"
    elif result.kind == "comparison_error":
        result.verdict = "errored"
    elif notes.errors or (context.options.strict and notes.reservations and result.kind != "skip"):
        result.verdict = "failed"
    else:
        result.verdict = "skipped" if result.kind == "skip" else "passed"
    return result, aligned


def _compare(bundle: Bundle, context: Context, result: BundleResult) -> Aligned | None:
    options, notes = context.options, result.notes
    if not bundle.expected:
        notes.gap(
            "not_in_baseline", "only the target has this, and nothing that follows from it was compared"
        )
        _skip(result, "not_in_baseline", bundle, "target")
        return None
    if not options.has_threshold and context.tensors.routing.has_shifted(bundle.name):
        notes.gap("within_experts", "its rows are sorted by expert, and the runs chose differently")
        _skip(result, "within_experts", bundle, "target")
        return None
    xs, ys = load_files(bundle.expected, options, notes), load_files(bundle.actual, options, notes)
    if not (xs and ys):
        _skip(result, "unreadable", bundle, "baseline" if xs else "target")
        return None
    result.stage = ys[0].places["pp"].rank if "pp" in ys[0].places else None
    if not all(isinstance(dump.value, Tensor) for dump in xs + ys):
        result.kind, result.fields = "non_tensor", compare_values(xs, ys, notes)
        return None

    is_logits = any(dump.meta.get("is_logits") is True for dump in xs + ys)
    result.precision = options.precision or _precision({"baseline": xs, "target": ys}, context)
    length = max((own for dump in xs + ys if type(own := dump.meta.get(LENGTH_KEY)) is int), default=0)
    expected = unshard(xs, context.expected, options, notes)
    actual = unshard(ys, context.actual, options, notes)
    for side, other in (expected, "target"), (actual, "baseline"):
        if side.dropped and not side.steps:
            _skip(result, side.dropped, bundle, other)
            return None
        if side.lone_shard_of and "rank" not in bundle.tags:
            notes.gap("lone_shard", f"the {side.label} is only one rank's piece, out of {side.lone_shard_of}")
    aligned = _align(expected, actual, bundle, context, notes)
    if is_logits and aligned.axes and aligned.axes[-1] == ("h",):
        aligned = replace(aligned, axes=(*aligned.axes[:-1], ("v",)))
    expected.steps.clear()
    noise = _noise(bundle, actual, aligned.actual.shape, context, notes)
    actual.steps.clear()
    result.compared = expected.kept * aligned.kept[0], actual.kept * aligned.kept[1]
    context.tensors.judge(result, aligned, noise, length)
    assert result.tensors
    result.tensors.replicated_checks = expected.replica_checks + actual.replica_checks
    return aligned


def _precision(sides: dict[str, list[Dump]], context: Context) -> str:
    return coarsest(
        own
        for label, dumps in sides.items()
        for dump in dumps
        for own in (stated_precision(dump) or context.precisions[label], precision_of(dump.value.dtype))
    )


def _align(side: Assembled, actual: Assembled, bundle: Bundle, context: Context, notes: Notes) -> Aligned:
    if bundle.paired_by != "name":
        return align_rows(side, actual)
    if plan := context.token_pairs.get(side.label):
        return align_tokens(side, actual, plan(bundle.actual[0].duplicate_index), notes)
    return align_steps(side, actual, notes, cut=context.options.aligner == "concat_steps")


def _noise(
    bundle: Bundle, actual: Assembled, shape: torch.Size, context: Context, notes: Notes
) -> Tensor | None:
    """The noise run's tensor, lined up with the target's."""
    if context.noise is None:
        return None
    try:
        if not bundle.noise:
            raise LayoutError("the noise run lacks this value")
        own = Notes()
        aligned = _align(assemble(bundle.noise, context.noise, context.options), actual, bundle, context, own)
        noise = aligned.expected
        if own.errors or noise.shape[extra_leading_axes(noise, aligned.actual) :] != shape:
            raise LayoutError("the noise run has other tokens, or another shape")
    except LayoutError as error:
        notes.gap("no_floor", f"no noise floor, so only the fixed limits applied: {error}; dump it there too")
        return None
    return noise.reshape(shape)


def _skip(result: BundleResult, cause: str, bundle: Bundle, available_side: str) -> None:
    files = bundle.expected if available_side == "baseline" else bundle.actual
    result.kind = "skip"
    result.fields = {
        "reason": cause,
        "available_side": available_side,
        "available_bundle_info": {
            "num_files": len(files),
            "files": [{"rank": file.rank, "filename": file.filename} for file in files],
        },
    }
