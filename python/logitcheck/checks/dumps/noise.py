"""The third directory: a trusted run that rounds as the target does, and so sets the noise floor."""

from dataclasses import replace

from logitcheck.checks.dumps.match import Bundle, match_files
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.index import DumpDirectory, DumpFile
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.errors import InputError
from logitcheck.verdict.notes import Notes


def with_noise_files(
    bundles: list[Bundle],
    noise: DumpDirectory,
    expected: DumpDirectory,
    actual: DumpDirectory,
    options: Options,
) -> tuple[list[Bundle], list[DumpFile]]:
    """The bundles with their files of the noise run, and that run's files within the step range."""
    for label, side in ("target", actual), ("baseline", expected):
        if noise.path.samefile(side.path):
            raise InputError(
                f"--noise-path {noise.path} is the {label} itself; it must be a third, trusted run"
            )
    matches = match_files(noise, actual, options)
    as_target = {bundle.actual[0]: bundle.expected for bundle in matches.bundles}
    as_baseline = {}
    if options.match_by_value:
        unfiltered = match_files(noise, expected, replace(options, filter=None))
        as_baseline = {file: bundle.expected for bundle in unfiltered.bundles for file in bundle.actual}
    found = [
        replace(bundle, noise=as_baseline.get(bundle.expected[0]) or as_target[bundle.actual[0]])
        if bundle.expected
        else bundle
        for bundle in bundles
    ]
    if any(bundle.expected for bundle in found) and not any(bundle.noise for bundle in found):
        raise InputError(f"--noise-path {noise.path} holds none of the values that are compared")
    return found, matches.expected_files


def review_noise(results: list[BundleResult], notes: Notes) -> None:
    """One bundle may well equal the noise run's. If all do, the target was its own judge."""
    judged = [result.tensors for result in results if result.tensors and result.rel_diff]
    floors = [tensors.noise for tensors in judged if tensors.noise]
    if floors and all(floor.equals_target for floor in floors):
        notes.warn(
            "noise", "the noise run holds the target's own values, so it excuses any error that they have"
        )
