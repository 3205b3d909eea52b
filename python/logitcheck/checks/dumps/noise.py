"""The third directory: a trusted run that rounds as the target does, and so sets the noise floor."""

from dataclasses import replace

from logitcheck.checks.dumps.growth import FIXED_LIMITS
from logitcheck.checks.dumps.match import Bundle, match_files
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.precision import coarsest
from logitcheck.checks.dumps.read.index import DumpDirectory, DumpFile
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.errors import InputError
from logitcheck.verdict.limits import PROFILES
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


def review_noise(
    results: list[BundleResult], precisions: dict[str, str], options: Options, notes: Notes
) -> None:
    """Gaps for a floor that cannot be trusted, unless a threshold bounds the errors as well."""
    judged = [
        (own, own.tensors.noise) for own in results if own.rel_diff and own.tensors and own.tensors.noise
    ]
    if options.has_threshold or not judged:
        return
    theirs = precisions["noise run"]
    own = options.precision or coarsest([precisions["baseline"], precisions["target"]])
    if coarsest([own, theirs]) != own:
        notes.gap(
            "noise",
            f"the floor is too high, since the noise run is {theirs} and the target {own}; give one at the "
            "target's precision as --noise-path",
        )
    # A right port may well give the trusted run's bits. But so does a wrong one that was dumped twice.
    if all(floor.equals_target for _, floor in judged) and any(_needs_a_floor(own) for own, _ in judged):
        notes.gap(
            "noise",
            "the noise run holds the target's own values, so it excuses any error that they have; give "
            "another as --noise-path, or a --diff-threshold",
        )


def _needs_a_floor(result: BundleResult) -> bool:
    is_far_as_logits = result.logits is not None and result.logits.mean_kl > PROFILES["bfloat16"]["mean_kl"]
    return is_far_as_logits or (result.rel_diff or 0) > FIXED_LIMITS[result.precision]
