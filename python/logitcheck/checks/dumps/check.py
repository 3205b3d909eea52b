"""The stages of a comparison of dumps, in order."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from logitcheck.checks.dumps.causes.experts import note_expert_order
from logitcheck.checks.dumps.causes.inputs import other_inputs, recorded_inputs
from logitcheck.checks.dumps.causes.undone import note_undone
from logitcheck.checks.dumps.growth import Growth
from logitcheck.checks.dumps.judging.bundle import BundleJudge
from logitcheck.checks.dumps.judging.logits import InputText
from logitcheck.checks.dumps.judging.tensors import TensorJudge
from logitcheck.checks.dumps.layout.auxiliary import AUXILIARY_NAMES
from logitcheck.checks.dumps.layout.sequences import TokenPairs, pair_tokens
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.order import execution_order
from logitcheck.checks.dumps.output.pictures import Pictures
from logitcheck.checks.dumps.output.tables import find_tokenizer, make_tables
from logitcheck.checks.dumps.pairing.by_name import Bundle, match_files, with_noise_files
from logitcheck.checks.dumps.pairing.by_value import match_by_value
from logitcheck.checks.dumps.read.index import index_directory
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.result import DumpComparison
from logitcheck.checks.dumps.review.gaps import find_omissions
from logitcheck.checks.dumps.review.noise import review_noise
from logitcheck.checks.dumps.review.verdict import check_patterns, review_run
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.errors import InputError, prefixed, reason
from logitcheck.memory import release_freed_memory
from logitcheck.runners.models.loading import checked_device, token_decoder
from logitcheck.verdict.notes import Notes

# Memory is given back after this many bytes. Doing so after every bundle would make each fault its pages in.
_RELEASE_BYTES = 96 << 20
_Path = str | os.PathLike[str]
_Progress = Callable[[int, int], None]


def compare_dumps(baseline_path: _Path, target_path: _Path, **options: Any) -> DumpComparison:
    """Compare two directories of dumps, and find the first tensor in which they differ.

    Nothing is written unless a picture is asked for.

    Args:
        baseline_path: The dumps of the trusted run.
        target_path: The dumps of the run under test.
        **options: The flags of `logitcheck dumps` with underscores, such as `noise_path="reference_bf16"` or
            `override_dims=["q:t n[tp] d"]`, apart from those that only say how to print or store the report.
            `diff_threshold` is a number, or a dict from a pattern for names to a condition. `limits` takes
            a `Limits`, whose `rel_diff` judges tensors and whose other limits judge logits.

    Returns:
        The result, which is true if it passed and prints as the report.

    Raises:
        InputError: A directory or an option's value cannot be used.
        TypeError: An option is unknown.

    Examples:
        >>> hidden = torch.randn(16, 64)
        >>> for directory, factor in ("reference", 1.0), ("port", 1.5):
        ...     with lc.Dumper(None, directory) as dumper:
        ...         dumper.dump("attention", hidden)
        ...         dumper.dump("mlp", factor * hidden)
        >>> result = lc.compare_dumps("reference", "port")
        >>> result.first_divergence.name, result.causes[0].message
        ('mlp', 'the target is the baseline times 1.5')
    """
    return compare_directories(baseline_path, target_path, Options(**options), lambda *_: None)


def compare_directories(
    baseline_path: _Path, target_path: _Path, options: Options, progress: _Progress
) -> DumpComparison:
    with prefixed("--device"):
        if checked_device(options.device).type not in ("cpu", "cuda"):
            raise InputError("the kernels run on cpu and cuda")
    notes = Notes()
    pictures = Pictures(options, notes)
    expected, actual = index_directory(baseline_path, notes), index_directory(target_path, notes)
    if expected.path.samefile(actual.path):
        notes.gap(
            "same_directory",
            "the baseline and the target are one directory, so they cannot differ; give the other run's",
        )
    check_patterns(expected, actual, options, notes)

    matches = match_files(expected, actual, options)
    baseline = DumpedRun("baseline", expected, matches.expected_files, options)
    target = DumpedRun("target", actual, matches.actual_files, options)
    runs, noise = (baseline, target), None
    if options.match_by_value:
        matches = match_by_value(matches, baseline, target)
    for_aligning = AUXILIARY_NAMES if options.aligner == "smart" else frozenset()
    bundles = [bundle for bundle in matches.bundles if bundle.name not in for_aligning]
    selected = (options.filtered(files) for files in matches.expected_only)
    expected_only = [files for files in selected if files and files[0].name not in for_aligning]
    inputs = recorded_inputs(baseline)
    if options.noise_path is not None:
        bundles, noise = with_noise_files(bundles, index_directory(options.noise_path, notes), *runs)
        if cause := other_inputs(inputs, noise):
            notes.gap("noise", cause.message)

    to_align = filter(None, (baseline, noise)) if options.aligner == "smart" else ()
    token_pairs = {run.label: pairs for run in to_align if (pairs := _pair_tokens(run, target, notes))}
    tokenizer = find_tokenizer(options.tokenizer, runs, notes)
    text = InputText(inputs.ids if inputs else None, None if tokenizer is None else token_decoder(tokenizer))
    growth = Growth(max(target.auxiliary.context_length(), len(inputs.steps) if inputs else 0))
    judge = BundleJudge(baseline, target, noise, token_pairs, TensorJudge(options, text, growth))
    compared = _judge_all(bundles, judge, pictures, progress)

    note_expert_order(compared, *runs)
    results = execution_order([result for _, result in compared])
    bundle_of = {result: bundle for bundle, result in compared}
    note_undone(results, lambda result: judge.judge(bundle_of[result])[1])
    pictures.draw_tokens(results)

    if noise:
        review_noise(results, baseline, target, noise, notes)
    omissions = find_omissions(compared, expected_only, baseline, target, notes)
    review_run(results, omissions, options, notes)
    directories = expected, actual, noise.directory if noise else None
    tables, other_text = make_tables(runs, tokenizer), other_inputs(inputs, target)
    return DumpComparison(options, *directories, tables, results, omissions, notes, other_text)


def _judge_all(
    bundles: list[Bundle], judge: BundleJudge, pictures: Pictures, progress: _Progress
) -> list[tuple[Bundle, BundleResult]]:
    compared, freed = [], 0
    for bundle in bundles:
        result, aligned = judge.judge(bundle)
        pictures.draw_bundle(result, aligned)
        freed += aligned.expected.nbytes + aligned.actual.nbytes if aligned else 0
        del aligned  # one bundle's tensors at a time
        if freed > _RELEASE_BYTES:
            release_freed_memory()
            freed = 0
        compared.append((bundle, result))
        progress(len(compared), len(bundles))
    return compared


def _pair_tokens(expected: DumpedRun, actual: DumpedRun, notes: Notes) -> Callable[[int], TokenPairs] | None:
    """From the number of a micro-batch to its pairs of tokens. None if the runs' ids cannot be read."""
    for run in (expected, actual):
        if not run.auxiliary.files("input_ids"):
            notes.warn("no_input_ids", f"tokens are not aligned: the {run.label} has no input_ids dump")
            return None
    pairs = cache(lambda duplicate: pair_tokens(expected.auxiliary, actual.auxiliary, duplicate))
    try:
        pairs(0)
    except Exception as error:  # these dumps can hold anything; the tensors are still worth comparing
        notes.error("token_aligner", f"tokens are not aligned: {reason(error)}")
        return None
    return pairs
