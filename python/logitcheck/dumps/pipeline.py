"""The stages in order, and the verdict on the run as a whole."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from logitcheck.dumps.bundle import Context, compare_bundle
from logitcheck.dumps.layout.auxiliary import AUXILIARY_NAMES, Auxiliary
from logitcheck.dumps.layout.sequences import TokenPairs, pair_tokens
from logitcheck.dumps.match import match_files
from logitcheck.dumps.options import LIMITS, Options
from logitcheck.dumps.order import execution_order
from logitcheck.dumps.pictures import Pictures
from logitcheck.dumps.read.index import DumpFile, index_directory
from logitcheck.dumps.records import BundleResult
from logitcheck.dumps.result import DumpComparison
from logitcheck.dumps.tables import make_tables
from logitcheck.errors import InputError, prefixed, reason
from logitcheck.memory import release_freed_memory
from logitcheck.models.loading import checked_device
from logitcheck.report.text import counted, some_of
from logitcheck.verdict.notes import Notes

# Releasing after every bundle would make each one fault its pages in anew.
_RELEASE_BYTES = 96 << 20
_Path = str | os.PathLike[str]
_Progress = Callable[[int, int], None]


def compare_dumps(baseline_path: _Path, target_path: _Path, **options: Any) -> DumpComparison:
    """Compare two directories of dumps, bundle by bundle.

    `options` are the flags of `logitcheck dumps` with underscores, such as `strict=True` or
    `override_dims=["q:t n(tp) d"]`. `diff_threshold` is a number, or a dict from pattern to predicate.
    `limits` is a `Limits`: its `rel_diff` judges tensors, and its limits on logits do as `max_kl` does.
    Nothing is written unless a picture is asked for. A bad option or directory raises ValueError.
    """
    return run_pipeline(baseline_path, target_path, Options(**options), lambda *_: None)


def run_pipeline(baseline: _Path, target: _Path, options: Options, progress: _Progress) -> DumpComparison:
    with prefixed("--device"):
        if checked_device(options.device).type not in ("cpu", "cuda"):
            raise InputError("the kernels run on cpu and cuda")
    notes = Notes()
    pictures = Pictures(options, notes)
    expected, actual = index_directory(baseline, notes), index_directory(target, notes)
    if expected.path.samefile(actual.path):
        notes.info("same_directory", "the baseline and the target are the same directory")
    matches = match_files(expected, actual, options)
    files = {"baseline": matches.expected_files, "target": matches.actual_files}
    x, y = (Auxiliary(label, own, options) for label, own in files.items())
    context = Context(options, x, y, _plan_tokens(x, y, notes) if options.aligner == "smart" else None)
    left_out = AUXILIARY_NAMES if options.aligner == "smart" else frozenset()
    bundles = [bundle for bundle in matches.bundles if bundle.name not in left_out]

    results, freed = [], 0
    for bundle in bundles:
        result, aligned = compare_bundle(bundle, context)
        pictures.draw_bundle(result, aligned)
        freed += aligned.expected.nbytes + aligned.actual.nbytes if aligned else 0
        del aligned  # one bundle's tensors at a time
        if freed > _RELEASE_BYTES:
            release_freed_memory()
            freed = 0
        results.append(result)
        progress(len(results), len(bundles))
    results = execution_order(results)
    pictures.draw_tokens(results)

    tables = make_tables((x, y), options.tokenizer, notes)
    _judge_run(results, [file for file in matches.expected_only if file.name not in left_out], options, notes)
    return DumpComparison(options, expected, actual, tables, results, notes)


def _plan_tokens(expected: Auxiliary, actual: Auxiliary, notes: Notes) -> Callable[[int], TokenPairs] | None:
    for side in (expected, actual):
        if not side.files("input_ids"):
            notes.warn("no_input_ids", f"tokens are not aligned: the {side.label} has no input_ids dump")
            return None
    plan = cache(lambda duplicate: pair_tokens(expected, actual, duplicate))
    try:
        plan(0)
    except Exception as error:  # these dumps can hold anything; the tensors are still worth comparing
        notes.error("token_aligner", f"tokens are not aligned: {reason(error)}")
        return None
    return plan


def _judge_run(
    results: list[BundleResult], expected_only: list[DumpFile], options: Options, notes: Notes
) -> None:
    def names(verdict: str) -> list[str]:
        return list(dict.fromkeys(result.name for result in results if result.verdict == verdict))

    logits_asked = options.kl_limits or options.logits is not None
    if logits_asked and all(result.logits is None for result in results):
        notes.warn("no_logits", "no tensor was compared as logits: none has the dim v or matches --logits")
    for warning in options.given.unmeasured(LIMITS):
        notes.warn("limits", warning)
    if options.strict and notes.warnings:
        notes.error("strict", f"--strict allows no warning, and the run has {len(notes.warnings)}")
    if expected_only:
        missing = list(dict.fromkeys(map(_label, expected_only)))
        message = f"only the baseline has {some_of(missing)} ({counted(len(expected_only), 'file')})"
        notes.warn("baseline_only", message)
        if options.strict and not all(options.may_skip.fullmatch(file.name) for file in expected_only):
            notes.error("baseline_only", f"--strict: {message}")
    if failed := [name for name in names("failed") if not options.may_fail.fullmatch(name)]:
        notes.error("failed", f"failed: {some_of(failed)}")
    if errored := names("errored"):
        notes.error("errored", f"could not be compared: {some_of(errored)}")
    if skipped := [name for name in names("skipped") if not options.may_skip.fullmatch(name)]:
        notes.error("skipped", f"skipped, and not allowed by --allow-skipped-pattern: {some_of(skipped)}")
    if not results:
        notes.error("nothing_compared", "nothing was compared: the filter and steps leave no target value")
    elif not notes.errors and all(result.verdict != "passed" or result.is_empty for result in results):
        notes.error("nothing_compared", "nothing passed: every bundle was skipped, empty or allowed to fail")


def _label(file: DumpFile) -> str:
    return f"{file.name} [layer_id={file.tags['layer_id']}]" if "layer_id" in file.tags else file.name
