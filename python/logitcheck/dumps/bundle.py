"""One bundle from its files to its verdict. Whatever goes wrong here stays in this bundle's result."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from logitcheck.dumps.judge import judge_tensors
from logitcheck.dumps.layout.align import Aligned, align_steps, align_tokens
from logitcheck.dumps.layout.auxiliary import Auxiliary
from logitcheck.dumps.layout.sequences import TokenPairs
from logitcheck.dumps.layout.unshard import Assembled, unshard_side
from logitcheck.dumps.match import Bundle
from logitcheck.dumps.options import Options
from logitcheck.dumps.read.index import DumpFile
from logitcheck.dumps.read.load import Dump, load_dump
from logitcheck.dumps.read.overrides import overridden_dims
from logitcheck.dumps.records import BundleResult
from logitcheck.dumps.values import compare_values
from logitcheck.errors import InputError, LayoutError, reason
from logitcheck.verdict.notes import Notes


@dataclass(frozen=True)
class Context:
    """What all bundles of a run share."""

    options: Options
    expected: Auxiliary
    actual: Auxiliary
    token_pairs: Callable[[int], TokenPairs] | None
    """The smart aligner's plan for a micro-batch, where that aligner runs."""


def compare_bundle(bundle: Bundle, context: Context) -> tuple[BundleResult, Aligned | None]:
    """The result, and the tensors that were compared, for the caller to draw and let go."""
    first = bundle.actual[0]
    result = BundleResult(bundle.name, bundle.tags, sorted({file.step for file in bundle.actual}), first)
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
    elif notes.errors or (context.options.strict and notes.warnings and result.kind != "skip"):
        result.verdict = "failed"
    else:
        result.verdict = "skipped" if result.kind == "skip" else "passed"
    return result, aligned


def _compare(bundle: Bundle, context: Context, result: BundleResult) -> Aligned | None:
    options, notes = context.options, result.notes
    if not bundle.expected:
        _skip(result, "not_in_baseline", bundle, "target")
        return None
    xs, ys = _load(bundle.expected, options, notes), _load(bundle.actual, options, notes)
    if not (xs and ys):
        _skip(result, "unreadable", bundle, "baseline" if xs else "target")
        return None
    result.stage = ys[0].places["pp"].rank if "pp" in ys[0].places else None
    if not all(isinstance(dump.value, Tensor) for dump in xs + ys):
        result.kind, result.fields = "non_tensor", compare_values(xs, ys, notes)
        return None

    expected = _unshard(bundle.name, xs, context.expected, options, notes)
    actual = _unshard(bundle.name, ys, context.actual, options, notes)
    for side, other in (expected, "target"), (actual, "baseline"):
        if side.dropped and not side.steps:
            _skip(result, side.dropped, bundle, other)
            return None
        if side.lone_shard_of and "rank" not in bundle.tags:
            notes.warn(
                "lone_shard", f"the {side.label} is only one rank's piece, out of {side.lone_shard_of}"
            )
    if context.token_pairs:
        aligned = align_tokens(expected, actual, context.token_pairs(bundle.actual[0].duplicate_index), notes)
    else:
        aligned = align_steps(expected, actual, notes, cut=options.aligner == "concat_steps")
    expected.steps.clear()
    actual.steps.clear()
    result.tensors = judge_tensors(bundle.name, aligned, options, notes)
    result.tensors.replicated_checks = expected.replica_checks + actual.replica_checks
    return aligned


def _load(files: list[DumpFile], options: Options, notes: Notes) -> list[Dump]:
    dumps = []
    for file in files:
        try:
            dumps.append(load_dump(file, trust_pickle=options.trust_pickle))
        except InputError as error:
            notes.error("unreadable", str(error))
    return dumps


def _unshard(name: str, dumps: list[Dump], auxiliary: Auxiliary, options: Options, notes: Notes) -> Assembled:
    """Empties `dumps`, so that the shards' pages are unmapped before the other side's are read."""
    label = auxiliary.label
    try:
        return unshard_side(
            label, dumps, overridden_dims(options.overrides, name, label), auxiliary.lengths_of, notes
        )
    except LayoutError as error:
        raise LayoutError(f"{label}: {error}") from None
    finally:
        dumps.clear()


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
