"""Whether the noise run rounds as the target does, and so may set the noise floor."""

from logitcheck.checks.dumps.growth import FIXED_LIMITS
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.verdict.limits import PROFILES, least_precise
from logitcheck.verdict.notes import Notes


def review_noise(
    results: list[BundleResult], baseline: DumpedRun, target: DumpedRun, noise: DumpedRun, notes: Notes
) -> None:
    """Note a gap if the floor cannot be trusted, unless a threshold bounds the errors as well."""
    options = target.options
    judged = [
        (own, own.tensors.noise) for own in results if own.rel_diff and own.tensors and own.tensors.noise
    ]
    if options.has_threshold or not judged:
        return
    theirs = noise.precision
    own = options.precision or least_precise([baseline.precision, target.precision])
    if least_precise([own, theirs]) != own:
        notes.gap(
            "noise",
            f"the floor is too high, since the noise run is {theirs} and the target {own}; give one at the "
            "target's precision as --noise-path",
        )
    # A right port may equal the noise run bit for bit, but so does a wrong one that was dumped twice.
    if all(floor.equals_target for _, floor in judged) and any(_needs_a_floor(own) for own, _ in judged):
        notes.gap(
            "noise",
            "the noise run holds the target's own values, so it excuses any error that they have; give "
            "another as --noise-path, or a --diff-threshold",
        )


def _needs_a_floor(result: BundleResult) -> bool:
    is_far_as_logits = result.logits is not None and result.logits.mean_kl > PROFILES["bfloat16"]["mean_kl"]
    return is_far_as_logits or (result.rel_diff or 0) > FIXED_LIMITS[result.precision]
