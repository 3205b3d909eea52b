"""The verdict on the run as a whole, once every bundle has its own."""

from collections.abc import Callable

from logitcheck.checks.dumps.coverage import Share
from logitcheck.checks.dumps.options import LIMITS, Options
from logitcheck.checks.dumps.read.index import DumpDirectory, DumpFile
from logitcheck.checks.dumps.read.names import layer_in_name, matches_whole, shown_name
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.errors import InputError
from logitcheck.report.text import counted, some_of
from logitcheck.verdict.limits import COVERAGE_DEFAULTS
from logitcheck.verdict.notes import Notes


def check_patterns(expected: DumpDirectory, actual: DumpDirectory, options: Options, notes: Notes) -> None:
    """Before the work. A rule that an earlier one shadows does match names, and is no mistake."""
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


def review_run(
    results: list[BundleResult], expected_only: list[DumpFile], share: Share, options: Options, notes: Notes
) -> None:
    def names(verdict: str, allowed: Callable[[str], bool] = lambda _: False) -> list[str]:
        found = dict.fromkeys(result.name for result in results if result.verdict == verdict)
        return [name for name in found if not allowed(name)]

    for warning in options.given.unmeasured(LIMITS):
        notes.warn("limits", warning)
    _require_logits(results, options, notes)
    if options.strict and notes.warnings:
        notes.error("strict", f"--strict allows no warning, and the run has {len(notes.warnings)}")
    if expected_only:
        missing = list(dict.fromkeys(map(_label, expected_only)))
        message = f"only the baseline has {some_of(missing)} ({counted(len(expected_only), 'file')})"
        notes.warn("baseline_only", message)
        if options.strict and not all(options.may_skip(file.name) for file in expected_only):
            notes.error("baseline_only", f"--strict: {message}")
    if failed := names("failed", options.may_fail):
        notes.error("failed", f"failed: {some_of(failed)}")
    if errored := names("errored"):
        notes.error("errored", f"could not be compared: {some_of(errored)}")
    if skipped := names("skipped", options.may_skip):
        notes.error("skipped", f"skipped, and not allowed by --allow-skipped-pattern: {some_of(skipped)}")
    passed = [result for result in results if result.verdict == "passed" and result.size != 0]
    least = options.given.get("compared_values", COVERAGE_DEFAULTS["compared_values"])
    if not results:
        notes.error("nothing_compared", "nothing was compared: the filter and steps leave no target value")
    elif not (notes.errors or passed):
        notes.error("nothing_compared", "nothing passed: every bundle was skipped, empty or allowed to fail")
    elif share.value < least:
        notes.error(
            "compared_values",
            f"only {share.value:.1%} of {share.of} found a partner, and {least:.0%} must; to compare a part "
            "on purpose, give --allow-skipped-pattern or --compared-values",
        )
    elif not notes.errors and not any(result.gates or result.kind == "non_tensor" for result in passed):
        notes.error("applied_limits", "nothing was checked: no value was held to a finite limit")


def _require_logits(results: list[BundleResult], options: Options, notes: Notes) -> None:
    """A limit that reached nothing is refused, unless there is a failure to report, which may be why."""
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


def _label(file: DumpFile) -> str:
    name, layer = shown_name(file.name), file.tags.get("layer_id")
    return name if layer in (None, str(layer_in_name(name))) else f"{name} [layer_id={layer}]"
