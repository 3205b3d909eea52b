"""The stages in order."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from logitcheck.checks.dumps.bundle import Context, compare_bundle
from logitcheck.checks.dumps.by_value import match_by_value
from logitcheck.checks.dumps.experts import note_expert_order
from logitcheck.checks.dumps.gaps import take_account
from logitcheck.checks.dumps.growth import Growth
from logitcheck.checks.dumps.inputs import other_inputs, recorded_inputs
from logitcheck.checks.dumps.judge import TensorJudge
from logitcheck.checks.dumps.layout.auxiliary import AUXILIARY_NAMES, Auxiliary
from logitcheck.checks.dumps.layout.sequences import TokenPairs, pair_tokens
from logitcheck.checks.dumps.logits import Words
from logitcheck.checks.dumps.match import Bundle, match_files
from logitcheck.checks.dumps.noise import review_noise, with_noise_files
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.order import execution_order
from logitcheck.checks.dumps.pictures import Pictures
from logitcheck.checks.dumps.precision import shown_precision
from logitcheck.checks.dumps.read.index import index_directory
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.result import DumpComparison
from logitcheck.checks.dumps.review import check_patterns, review_run
from logitcheck.checks.dumps.rewrites import note_rewrites
from logitcheck.checks.dumps.tables import find_tokenizer, make_tables
from logitcheck.errors import InputError, prefixed, reason
from logitcheck.memory import release_freed_memory
from logitcheck.runners.models.loading import checked_device, token_decoder
from logitcheck.verdict.notes import Notes

# Releasing after every bundle would make each one fault its pages in anew.
_RELEASE_BYTES = 96 << 20
_Path = str | os.PathLike[str]
_Progress = Callable[[int, int], None]


def compare_dumps(baseline_path: _Path, target_path: _Path, **options: Any) -> DumpComparison:
    """Compare two directories of dumps, bundle by bundle.

    `options` are the flags of `logitcheck dumps` with underscores, such as `strict=True` or
    `override_dims=["q:t n(tp) d"]`, apart from `--output-format`, `--verbosity` and `--report-path`.
    `diff_threshold` is a number, or a dict from pattern to predicate.
    `limits` is a `Limits`: its `rel_diff` judges tensors, and its limits on logits do as `max_kl` does.
    Nothing is written unless a picture is asked for. A bad option or directory raises ValueError,
    and an unknown option TypeError.

    >>> hidden = torch.randn(16, 64)
    >>> for directory, factor in ("reference", 1.0), ("port", 1.5):
    ...     with lc.Dumper(None, directory) as dumper:
    ...         dumper.dump("attention", hidden)
    ...         dumper.dump("mlp", factor * hidden)
    >>> result = lc.compare_dumps("reference", "port")
    >>> result.first_divergence.name, result.causes[0].message
    ('mlp', 'the target is the baseline times 1.5')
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
    check_patterns(expected, actual, options, notes)
    matches = match_files(expected, actual, options)
    x = Auxiliary("baseline", matches.expected_files, options)
    y = Auxiliary("target", matches.actual_files, options)
    if options.match_by_value:
        matches = match_by_value(matches, (x, y), options)
    left_out = AUXILIARY_NAMES if options.aligner == "smart" else frozenset()
    bundles = [bundle for bundle in matches.bundles if bundle.name not in left_out]
    fed = recorded_inputs(matches.expected_files, options)
    other_text = other_inputs(fed, recorded_inputs(matches.actual_files, options), "target")
    noise = floor = None
    if options.noise_path is not None:
        noise = index_directory(options.noise_path, notes)
        bundles, files = with_noise_files(bundles, noise, expected, actual, options)
        floor = Auxiliary("noise run", files, options)
        if cause := other_inputs(fed, recorded_inputs(files, options), "noise run"):
            notes.gap("noise", cause.message)
    aligned_sides = filter(None, (x, floor)) if options.aligner == "smart" else ()
    plans = {side.label: plan for side in aligned_sides if (plan := _plan_tokens(side, y, notes))}

    tokenizer = find_tokenizer(options.tokenizer, (x, y), notes)
    words = Words(None if fed is None else fed.ids, None if tokenizer is None else token_decoder(tokenizer))

    directories = {"baseline": expected, "target": actual, "noise run": noise}
    precisions = {
        label: shown_precision(side.files, trust_pickle=options.trust_pickle)
        for label, side in directories.items()
        if side
    }
    growth = Growth(max(y.context_length(), 0 if fed is None else len(fed.steps)))
    context = Context(options, x, y, floor, plans, precisions, TensorJudge(options, words, growth))
    compared = _compare_all(bundles, context, pictures, progress)
    note_expert_order(compared, (x, y), options)
    results = execution_order([result for _, result in compared])
    sources = {result: bundle for bundle, result in compared}
    note_rewrites(results, lambda result: compare_bundle(sources[result], context)[1])
    pictures.draw_tokens(results)
    tables = make_tables((x, y), tokenizer)

    selected = (options.filtered(files) for files in matches.expected_only)
    expected_only = [files for files in selected if files and files[0].name not in left_out]
    unrecorded = {
        label: options.filtered(options.in_range(side.unrecorded))
        for label, side in (("baseline", expected), ("target", actual))
    }
    review_noise(results, precisions, options, notes)
    account = take_account(compared, expected_only, unrecorded, options, notes)
    review_run(results, account, options, notes)
    return DumpComparison(options, expected, actual, noise, tables, results, account, notes, other_text)


def _compare_all(
    bundles: list[Bundle], context: Context, pictures: Pictures, progress: _Progress
) -> list[tuple[Bundle, BundleResult]]:
    compared, freed = [], 0
    for bundle in bundles:
        result, aligned = compare_bundle(bundle, context)
        pictures.draw_bundle(result, aligned)
        freed += aligned.expected.nbytes + aligned.actual.nbytes if aligned else 0
        del aligned  # one bundle's tensors at a time
        if freed > _RELEASE_BYTES:
            release_freed_memory()
            freed = 0
        compared.append((bundle, result))
        progress(len(compared), len(bundles))
    return compared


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
