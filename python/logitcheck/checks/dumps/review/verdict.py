"""The verdict on the run as a whole, once every bundle has its own."""

from collections.abc import Iterable

from logitcheck.checks.dumps.options import LIMITS, Options
from logitcheck.checks.dumps.read.index import DumpDirectory
from logitcheck.checks.dumps.read.names import matches_whole
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.review.gaps import Omissions
from logitcheck.errors import InputError
from logitcheck.report.text import some_of
from logitcheck.verdict.notes import Notes


def check_patterns(expected: DumpDirectory, actual: DumpDirectory, options: Options, notes: Notes) -> None:
    """Refuse, or warn of, the caller's patterns that match no name, before any tensor is read."""
    names = {
        "baseline": {file.name for file in expected.files},
        "target": {file.name for file in actual.files},
    }
    names["both"] = names["baseline"] | names["target"]
    if options.logits is not None and not any(map(options.logits_names.search, names["target"])):
        raise InputError(f"--logits: {options.logits!r} is found in the name of none of the target's dumps")
    for override in options.overrides:
        if not any(map(override.pattern.search, names[override.side])):
            notes.warn("unused_override", f"the dims override {override.pattern.pattern!r} matches no name")
    for pattern, _ in options.rules:
        if not any(matches_whole(pattern, name) for name in names["target"]):
            notes.warn("unused_rule", f"--diff-threshold: {pattern.pattern!r} matches no whole name")


def review_run(results: list[BundleResult], omissions: Omissions, options: Options, notes: Notes) -> None:
    def names(bundles: Iterable[BundleResult]) -> str:
        return some_of([*dict.fromkeys(result.name for result in bundles)])

    for warning in options.given.unmeasured(LIMITS):
        notes.warn("limits", warning)
    _require_logits(results, options, notes)
    for note in [*notes.warnings, *omissions.gaps, *omissions.left_out] if options.strict else ():
        notes.error("strict", f"--strict: {note.message}")
    if failed := [result for result in results if result.verdict == "failed" and not result.may_fail]:
        notes.error("failed", f"failed: {names(failed)}")
    if errored := [result for result in results if result.verdict == "errored"]:
        notes.error("errored", f"could not be compared: {names(errored)}")
    # In SGLang the pattern forbids every other skip, even where a later tensor stands in.
    is_sglangs = options.diff_threshold is not None
    skipped = [own for own in results if own.verdict == "skipped" and (is_sglangs or not own.is_covered)]
    forbidden = [result for result in skipped if not options.user_skips(result.name)]
    if forbidden and options.allow_skipped_pattern is not None:
        notes.error("skipped", f"skipped, and not allowed by --allow-skipped-pattern: {names(forbidden)}")
    passed = [result for result in results if result.verdict == "passed" and result.size != 0]
    if not results:
        notes.error("nothing_compared", "nothing was compared: the filter and steps leave no target value")
    elif not (notes.errors or passed):
        notes.error("nothing_compared", "nothing passed: every bundle was skipped, empty or allowed to fail")
    elif omissions.share.value < options.least_share:
        notes.error(
            "compared_values",
            f"only {omissions.share.value:.1%} of {omissions.share.of} found a partner, and "
            f"{options.least_share:.0%} must; to compare a part on purpose, give --allow-skipped-pattern or "
            "--compared-values",
        )
    elif not notes.errors and not any(result.gates or result.kind == "non_tensor" for result in passed):
        notes.error("applied_limits", "nothing was checked: no value was held to a finite limit")


def _require_logits(results: list[BundleResult], options: Options, notes: Notes) -> None:
    """A limit on logits that reached no tensor is bad input, unless a failed bundle may be the reason."""
    judged = [result.name for result in results if result.logits is not None]
    if options.logits is not None and not any(map(options.logits_names.search, judged)):
        problem = f"--logits: no tensor with {options.logits!r} in its name was compared as logits"
    elif options.kl_limits and not judged:
        asked = "--max-kl" if options.max_kl is not None else ", ".join(options.kl_limits)
        problem = f"{asked}: no tensor was compared as logits; none has the dim v or matches --logits"
        if options.max_kl is None and "rel_diff" in options.given:
            notes.warn("no_logits", problem)  # one value for the limits of several checks
            return
    else:
        return
    if not any(result.notes.errors for result in results):
        raise InputError(problem)
    notes.error("no_logits", problem)
