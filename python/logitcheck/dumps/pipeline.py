"""The stages in order, and the verdict on the run as a whole."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from logitcheck.dumps.auxiliary import AUXILIARY_NAMES, Auxiliary
from logitcheck.dumps.bundle import Context, compare_bundle
from logitcheck.dumps.index import DumpFile, index_directory
from logitcheck.dumps.match import match_files
from logitcheck.dumps.notes import Notes, some_of
from logitcheck.dumps.options import Options
from logitcheck.dumps.order import execution_order
from logitcheck.dumps.pictures import Pictures
from logitcheck.dumps.result import BundleResult, DumpComparison
from logitcheck.dumps.sequences import TokenPairs, pair_tokens
from logitcheck.dumps.tables import make_tables
from logitcheck.errors import InputError, reason
from logitcheck.memory import release_freed_memory
from logitcheck.report.text import counted

# Releasing after every bundle would make each one fault its pages in anew.
_RELEASE_BYTES = 96 << 20


def compare_dumps(
    baseline_path: str | os.PathLike[str], target_path: str | os.PathLike[str], **options: Any
) -> DumpComparison:
    """Compare two directories of dumps, bundle by bundle.

    `options` are the flags of `logitcheck dumps` with underscores, such as `strict=True` or
    `override_dims=["q:t n(tp) d"]`. `diff_threshold` is a number, or a dict from pattern to predicate.
    Nothing is written unless a picture is asked for. A bad option or directory raises ValueError.
    """
    return run_pipeline(baseline_path, target_path, Options(**options))


def run_pipeline(
    baseline_path: str | os.PathLike[str],
    target_path: str | os.PathLike[str],
    options: Options,
    progress: Callable[[int, int], None] | None = None,
) -> DumpComparison:
    _check_device(options.device)
    notes = Notes()
    pictures = Pictures(options, notes)
    baseline, target = index_directory(baseline_path, notes), index_directory(target_path, notes)
    if baseline.path.samefile(target.path):
        notes.info("same_directory", "the baseline and the target are the same directory")
    matches = match_files(baseline, target, options)
    sides = (
        Auxiliary("baseline", matches.baseline_files, options),
        Auxiliary("target", matches.target_files, options),
    )
    context = Context(options, *sides, _plan_tokens(*sides, notes) if options.aligner == "smart" else None)
    left_out = AUXILIARY_NAMES if options.aligner == "smart" else frozenset()
    bundles = [bundle for bundle in matches.bundles if bundle.name not in left_out]

    results, freed = [], 0
    for bundle in bundles:
        result, aligned = compare_bundle(bundle, context)
        pictures.draw_bundle(result, aligned)
        freed += aligned.baseline.nbytes + aligned.target.nbytes if aligned else 0
        del aligned  # one bundle's tensors at a time
        if freed > _RELEASE_BYTES:
            release_freed_memory()
            freed = 0
        results.append(result)
        if progress:
            progress(len(results), len(bundles))
    results = execution_order(results)
    pictures.draw_tokens(results)

    tables = make_tables(sides, options.tokenizer, notes)
    _judge_run(results, [file for file in matches.baseline_only if file.name not in left_out], options, notes)
    return DumpComparison(options, baseline, target, tables, results, notes)


def _check_device(device: str) -> None:
    try:
        usable = torch.empty(0, device=device).device.type in ("cpu", "cuda")
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {device}: {reason(error)}") from error
    if not usable:
        raise InputError(f"--device {device}: the kernels run on cpu and cuda")


def _plan_tokens(baseline: Auxiliary, target: Auxiliary, notes: Notes) -> Callable[[int], TokenPairs] | None:
    for side in (baseline, target):
        if not side.files("input_ids"):
            notes.warn("no_input_ids", f"tokens are not aligned: the {side.label} has no input_ids dump")
            return None
    plan = cache(lambda duplicate: pair_tokens(baseline, target, duplicate))
    try:
        plan(0)
    except Exception as error:  # these dumps can hold anything; the tensors are still worth comparing
        notes.error("token_aligner", f"tokens are not aligned: {reason(error)}")
        return None
    return plan


def _judge_run(
    results: list[BundleResult], baseline_only: list[DumpFile], options: Options, notes: Notes
) -> None:
    def names(verdict: str) -> list[str]:
        return list(dict.fromkeys(result.name for result in results if result.verdict == verdict))

    logits_asked = options.max_kl is not None or options.logits is not None
    if logits_asked and all(result.logits is None for result in results):
        notes.warn("no_logits", "no tensor was compared as logits: none has the dim v or matches --logits")
    if options.strict and notes.warnings:
        notes.error("strict", f"--strict allows no warning, and the run has {len(notes.warnings)}")
    if baseline_only:
        missing = list(dict.fromkeys(map(_label, baseline_only)))
        message = f"only the baseline has {some_of(missing)} ({counted(len(baseline_only), 'file')})"
        notes.warn("baseline_only", message)
        if options.strict and not all(options.may_skip.fullmatch(file.name) for file in baseline_only):
            notes.error("baseline_only", f"--strict: {message}")
    if failed := [name for name in names("failed") if not options.may_fail.fullmatch(name)]:
        notes.error("failed", f"failed: {some_of(failed)}")
    if errored := names("errored"):
        notes.error("errored", f"could not be compared: {some_of(errored)}")
    if skipped := [name for name in names("skipped") if not options.may_skip.fullmatch(name)]:
        notes.error("skipped", f"skipped, and not allowed by --allow-skipped-pattern: {some_of(skipped)}")
    if not results:
        notes.error(
            "nothing_compared", "nothing was compared: the filter and step range leave no target value"
        )
    elif not notes.errors and all(result.verdict != "passed" or result.is_empty for result in results):
        notes.error("nothing_compared", "nothing passed: every bundle was skipped, empty or allowed to fail")


def _label(file: DumpFile) -> str:
    return f"{file.name} [layer_id={file.tags['layer_id']}]" if "layer_id" in file.tags else file.name
