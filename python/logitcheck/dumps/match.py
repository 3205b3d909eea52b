"""Grouping the two sides' files into bundles: the files that together hold one value."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from logitcheck.dumps.index import DumpDirectory, DumpFile
from logitcheck.dumps.options import Options

_RANK_TAGS = ("pp_rank", "tp_rank", "cp_rank", "ep_rank", "etp_rank")

_Key = tuple[str | int | None, ...]


@dataclass(frozen=True)
class Bundle:
    tags: dict[str, str | int]
    baseline: list[DumpFile]
    target: list[DumpFile]

    @property
    def name(self) -> str:
        return self.target[0].name


@dataclass(frozen=True)
class Matches:
    bundles: list[Bundle]
    baseline_only: list[DumpFile]
    baseline_files: list[DumpFile]
    """The baseline's files within the step range, whatever the filter; likewise `target_files`."""
    target_files: list[DumpFile]


def match_files(baseline: DumpDirectory, target: DumpDirectory, options: Options) -> Matches:
    """One bundle for each distinct key among the selected target files, in order of first appearance."""
    skipped = set(options.skipped_keys)
    if "rank" in skipped:
        skipped.update(_RANK_TAGS)
    keys = [tag for tag in target.tag_names if tag not in skipped]
    baseline_tags = baseline.tag_names
    shared_keys = [key for key in keys if key in baseline_tags]

    def in_range(files: list[DumpFile]) -> list[DumpFile]:
        return [file for file in files if options.start_step <= file.step <= options.end_step]

    def selected(files: list[DumpFile]) -> list[DumpFile]:
        return [file for file in files if options.file_filter.search(file.filename)]

    # Where the sides hold different steps, the range is there to skip the target's warm-up.
    same_steps = "step" in keys or baseline.steps == target.steps
    baseline_files = in_range(baseline.files) if same_steps else baseline.files
    target_files = in_range(target.files)
    candidates = _grouped(baseline_files, shared_keys)

    def counterpart(file: DumpFile) -> _Key:
        # A side without activation checkpointing has one value for the other's original and recomputed.
        choices = [{}, {"recompute_status": "disabled"}, {"recompute_status": "original"}]
        tried = [_key(file.tags | choice, shared_keys) for choice in choices]
        return next((key for key in tried if key in candidates), tried[0])

    bundles = [
        Bundle(
            {key: files[0].tags[key] for key in keys if key in files[0].tags and key != "name"},
            candidates.get(counterpart(files[0]), []),
            files,
        )
        for files in _grouped(selected(target_files), keys).values()
    ]
    wanted = {counterpart(files[0]) for files in _grouped(target_files, keys).values()}
    unwanted = [file for key, files in candidates.items() if key not in wanted for file in files]
    return Matches(bundles, selected(unwanted), baseline_files, target_files)


def _key(tags: dict[str, str | int], keys: list[str]) -> _Key:
    return tuple(tags.get(key) for key in keys)


def _grouped(files: Iterable[DumpFile], keys: list[str]) -> dict[_Key, list[DumpFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[_key(file.tags, keys)].append(file)
    return dict(groups)
