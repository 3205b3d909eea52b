"""Grouping the two sides' files into bundles: the files that together hold one value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.index import DumpDirectory, DumpFile, grouped
from logitcheck.checks.dumps.read.names import layer_in_name, spellings
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.errors import InputError

_RANK_TAGS = ("pp_rank", "tp_rank", "cp_rank", "ep_rank", "etp_rank")

_Key = tuple[str | int | None, ...]


@dataclass(frozen=True)
class Bundle:
    tags: dict[str, str | int]
    expected: list[DumpFile]
    actual: list[DumpFile]
    noise: list[DumpFile] = field(default_factory=list)
    paired_by: str = "name"  # or, under --match-by-value, "value", "role" or "place"

    @property
    def name(self) -> str:
        return self.actual[0].name


@dataclass(frozen=True)
class Matches:
    bundles: list[Bundle]
    expected_only: list[list[DumpFile]]  # the files of each value, whatever the filter
    expected_files: list[DumpFile]
    """Expected's files within the step range, whatever the filter; likewise `actual_files`."""
    actual_files: list[DumpFile]


def match_files(expected: DumpDirectory, actual: DumpDirectory, options: Options) -> Matches:
    """A bundle for each set of tags among the selected target files, in order of first appearance.

    Tags that the options skip, or that one side never uses, do not count.
    """
    skipped = set(options.skipped_keys)
    if "rank" in skipped:
        skipped.update(_RANK_TAGS)
    keys = [tag for tag in actual.tag_names if tag not in skipped]
    expected_tags = expected.tag_names
    shared_keys = [key for key in keys if key in expected_tags]

    # If the runs hold different steps, the range is meant to skip the target's warm-up, and trims only it.
    same_steps = "step" in keys or expected.steps == actual.steps
    expected_files = options.in_range(expected.files) if same_steps else expected.files
    actual_files = options.in_range(actual.files)
    candidates = _grouped(expected_files, shared_keys)
    actual_names = {file.name for file in actual_files}

    def counterpart(file: DumpFile) -> _Key:
        names = [name for name in spellings(file.name) if name == file.name or name not in actual_names]
        # A tag that only repeats the layer in the name says nothing.
        layer, named = file.tags.get("layer_id"), str(layer_in_name(file.name))
        layers = (layer, named, None) if layer in (None, named) else (layer,)
        # A side without activation checkpointing has one value for the other's original and recomputed.
        statuses = file.tags.get("recompute_status"), "disabled", "original"
        tried = (
            _key({**file.tags, "name": name, "layer_id": own, "recompute_status": status}, shared_keys)
            for name, own, status in product(names, layers, statuses)
        )
        return next((key for key in tried if key in candidates), _key(file.tags, shared_keys))

    bundles = [
        Bundle(
            {key: files[0].tags[key] for key in keys if key in files[0].tags and key != "name"},
            candidates.get(counterpart(files[0]), []),
            files,
        )
        for files in _grouped(options.filtered(actual_files), keys).values()
    ]
    wanted = {counterpart(files[0]) for files in _grouped(actual_files, keys).values()}
    unwanted = [files for key, files in candidates.items() if key not in wanted]
    return Matches(bundles, unwanted, expected_files, actual_files)


def with_noise_files(
    bundles: list[Bundle], noise: DumpDirectory, baseline: DumpedRun, target: DumpedRun
) -> tuple[list[Bundle], DumpedRun]:
    """The bundles with the noise run's files added, and that run."""
    for run in target, baseline:
        if noise.path.samefile(run.directory.path):
            raise InputError(
                f"--noise-path {noise.path} is the {run.label} itself; it must be a third, trusted run"
            )
    options = target.options
    matches = match_files(noise, target.directory, options)
    by_target = {bundle.actual[0]: bundle.expected for bundle in matches.bundles}
    by_baseline = {}
    if options.match_by_value:  # the noise run may then have either run's names
        unfiltered = match_files(noise, baseline.directory, replace(options, filter=None))
        by_baseline = {file: bundle.expected for bundle in unfiltered.bundles for file in bundle.actual}
    found = [
        replace(bundle, noise=by_baseline.get(bundle.expected[0]) or by_target[bundle.actual[0]])
        if bundle.expected
        else bundle
        for bundle in bundles
    ]
    if any(bundle.expected for bundle in found) and not any(bundle.noise for bundle in found):
        raise InputError(f"--noise-path {noise.path} holds none of the values that are compared")
    return found, DumpedRun("noise run", noise, matches.expected_files, options)


def _key(tags: Mapping[str, str | int | None], keys: list[str]) -> _Key:
    return tuple(tags.get(key) for key in keys)


def _grouped(files: Iterable[DumpFile], keys: list[str]) -> dict[_Key, list[DumpFile]]:
    return grouped(files, lambda file: _key(file.tags, keys))
