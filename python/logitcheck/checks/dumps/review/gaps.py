"""What a run did not see, and what its limits let through, as the sentences of its result."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.index import DumpFile, grouped
from logitcheck.checks.dumps.read.names import layer_in_name, shown_name
from logitcheck.checks.dumps.review.coverage import Compared, LaterTensors, Share, least_share
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.checks.dumps.tensors.floor import distance_of
from logitcheck.report.text import counted, printable, some_of
from logitcheck.verdict.notes import Note, Notes

# SGLang's comparator passes these, so its `--diff-threshold` leaves them out too.
_PASSED_BY_SGLANG = {
    *("baseline_only", "not_in_baseline", "no_dims", "no_parallel_axis"),
    *("lone_shard", "dropped_tokens", "dropped_steps"),
}
_PARTIAL = {*_PASSED_BY_SGLANG, "rerouted"}  # `--compared-values` leaves these out
_COVERABLE = {"baseline_only", "not_in_baseline", "unrecorded", "within_experts", "no_floor"}
_SHOWN_NAMES = 3


class _NamedNote(NamedTuple):
    name: str
    label: str
    note: Note


@dataclass
class Omissions:
    """What was not compared."""

    share: Share  # the least that was
    gaps: list[Note] = field(default_factory=list)
    left_out: list[Note] = field(default_factory=list)  # gaps that the caller accepted, but not by name
    resolution: list[str] = field(default_factory=list)


def find_omissions(
    compared: Compared,
    expected_only: list[list[DumpFile]],
    baseline: DumpedRun,
    target: DumpedRun,
    notes: Notes,
) -> Omissions:
    """Also sets `is_covered` of the bundles for which a later tensor stands in."""
    options = target.options
    later = {label: LaterTensors(compared, label) for label in ("baseline", "target")}
    lone = Note("baseline_only", "only the baseline has this, and no later tensor stands in for it")
    unread = [(files, "baseline", lone) for files in expected_only]
    for run in baseline, target:
        label, files = run.label, options.filtered(options.in_range(run.directory.unrecorded))
        note = Note("unrecorded", f"the {label}'s Dumper could not record this; save it with dump()")
        unread += [(own, label, note) for own in grouped(files, lambda file: file.name).values()]
    unseen, covered, uncovered = list[_NamedNote](), list[_NamedNote](), []
    for files, label, note in unread:
        is_covered = later[label].cover(files)
        (covered if is_covered else unseen).append(_NamedNote(files[0].name, _label(files[0]), note))
        uncovered += [files] if note is lone and not is_covered else []
    for bundle, result in compared:
        gaps = [] if result.may_fail and result.kind != "skip" else result.notes.gaps
        is_coverable = {note.category for note in gaps} <= _COVERABLE
        result.is_covered = bool(gaps) and is_coverable and later["target"].cover(bundle.actual)
        (covered if result.is_covered else unseen).extend(
            _NamedNote(result.name, result.label, n) for n in gaps
        )

    omissions = Omissions(least_share(compared, uncovered, baseline, target), list(notes.gaps))
    omissions.resolution = [*_sensitivity(compared), *(note.message for note in notes.resolutions)]
    for category, items in _by_category(item for item in unseen if not options.user_skips(item.name)).items():
        if _is_accepted(category, options):
            omissions.left_out.append(Note(category, _sentence(items)))
        else:
            omissions.gaps.append(Note(category, f"{_sentence(items)}; {_way_out(items, omissions.share)}"))
    allowed = (_NamedNote(own.name, own.label, note) for _, own in compared for note in own.notes.resolutions)
    omissions.resolution += [*map(_sentence, _by_category(allowed).values())]
    logits = [(own.label, own.logits) for _, own in compared if own.logits is not None and options.kl_decides]
    omissions.resolution += [f"{label}: {line}" for label, found in logits[-1:] for line in found.resolution]
    omissions.resolution += [f"left out on purpose: {note.message}" for note in omissions.left_out]
    if labels := [*dict.fromkeys(item.label for item in covered)]:
        omissions.resolution.append(
            f"{counted(len(labels), 'value')} could be judged only through later tensors: "
            + some_of(labels, _SHOWN_NAMES)
        )
    return omissions


def _is_accepted(category: str, options: Options) -> bool:
    if "compared_values" in options.given:
        return options.given.compared_values < 1 and category in _PARTIAL
    return options.diff_threshold is not None and category in _PASSED_BY_SGLANG


def _by_category(items: Iterable[_NamedNote]) -> dict[str, list[_NamedNote]]:
    return grouped(items, lambda item: item.note.category)


def _sentence(items: list[_NamedNote]) -> str:
    """The first one's message stands for all of its kind."""
    return f"{some_of([*dict.fromkeys(item.label for item in items)], _SHOWN_NAMES)}: {items[0].note.message}"


def _way_out(items: list[_NamedNote], share: Share) -> str:
    names = [*dict.fromkeys(shown_name(item.name) for item in items)]
    pattern = (
        f"'{printable('|'.join(map(re.escape, names)))}'"
        if len(names) <= _SHOWN_NAMES
        else "with their names"
    )
    ways = [f"--allow-skipped-pattern {pattern}"]
    if items[0].note.category in _PARTIAL:
        ways.append(f"--compared-values {min(math.floor(100 * share.value), 99) / 100:g}")
    return f"to leave it out, give {' or '.join(ways)}"


def _sensitivity(compared: Compared) -> list[str]:
    """The limits on whole tensors, stated as the relative error that they let pass."""
    limits = [
        min(own)
        for _, result in compared
        if (own := [gate.limit for gate in result.gates if gate.name in ("rel_diff", "mean_token_rel_diff")])
    ]
    if not limits:
        return []
    sizes = " to ".join(dict.fromkeys(f"{distance_of(limit):.2g}" for limit in (min(limits), max(limits))))
    return [f"a relative error of {sizes} in a tensor would pass"]


def _label(file: DumpFile) -> str:
    name, layer = shown_name(file.name), file.tags.get("layer_id")
    return name if layer in (None, str(layer_in_name(name))) else f"{name} [layer_id={layer}]"
