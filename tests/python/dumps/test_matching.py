"""From file names to bundles."""

import pytest
import torch

import logitcheck as lc
from logitcheck.checks.dumps.read.index import parse_tags
from support.dump_runs import Run, is_exact
from support.model_like import noise


@pytest.mark.parametrize(
    ("text", "name"),
    [("a.b c", "a.b c"), ("a=b", "a=b"), ("grad__a", "grad__a"), ("a___b", "a"), ("foo_", "foo")],
)
def test_names_read_back_as_sglang_reads_them(text, name):
    assert parse_tags(f"step=0___name={text}___layer_id=3.pt")["name"] == name


def test_a_name_dumped_twice_is_matched_in_order(runs):
    for seed in range(11):  # dump_index 10 sorts before 2 as text
        runs.both("h", noise(4, seed=seed))
    bundles = runs.compare().bundles
    assert [bundle.tags["duplicate_index"] for bundle in bundles] == list(range(11))
    assert all(map(is_exact, bundles))


def test_a_rare_tag_still_tells_bundles_apart(runs):
    for index in range(120):
        runs.both(f"n{index}", index)
    runs.both("h", noise(4), layer_id=0)
    runs.both("h", noise(4, seed=1), noise(4, seed=2), layer_id=1)
    result = runs.compare()
    assert (result.summary["total"], result.first_divergence.label) == (122, "h [layer_id=1]")


def test_a_tag_that_one_side_never_uses_is_ignored(runs):
    runs.baseline.dump("h", noise(4), phase="old")
    runs.target.dump("h", noise(4), layer_id=2)
    assert is_exact(runs.only())


def test_a_file_without_a_tag_matches_only_files_without_it(runs):
    runs.both("g", noise(4), layer_id=0)
    runs.baseline.dump("h", noise(4), layer_id=0)
    runs.target.dump("h", noise(4))
    assert runs.named("h").verdict == "skipped"


def test_rank_tags_in_file_names_do_not_split_a_bundle(runs):
    runs.baseline.dump("h", noise(4, 8), "t h[tp]", tp_rank=0, pp_rank=0)
    for rank, piece in enumerate(noise(4, 8).chunk(2, 1)):
        runs.target.dump("h", piece, "t h[tp]", rank=rank, at={"tp": (rank, 2)}, tp_rank=rank, pp_rank=0)
    assert is_exact(runs.only(preset="sglang_dev"))


@pytest.mark.parametrize(("preset", "total"), [(None, 1), ("sglang_dev", 2)])
@pytest.mark.parametrize("dims", [None, "t h"])
@pytest.mark.parametrize("drift", [0, 0.5])
def test_recomputed_values_are_checked_against_a_baseline_without_recompute(runs, preset, total, dims, drift):
    runs.baseline.dump("h", noise(4, 8), dims, recompute_status="disabled")
    for index, status in enumerate(["original", "recompute"]):
        meta = {"recompute_pseudo_rank": index, "recompute_pseudo_size": 2}
        runs.target.dump("h", noise(4, 8) + index * drift, dims, recompute_status=status, meta=meta)
    result = runs.compare(preset=preset, strict=True)
    assert (result.passed, result.summary["total"], result.summary["skipped"]) == (not drift, total, 0)


def test_a_slash_in_a_name_is_found_in_its_subdirectory(runs):
    runs.both("attn/q", noise(4), noise(4, seed=1), layer_id=0)
    assert runs.compare().first_divergence.label == "attn/q [layer_id=0]"


def test_a_value_that_was_never_written_is_mentioned(runs):
    paths = [runs.both(name, noise(4)) for name in ("a", "too_long_to_write", "c")]
    paths[1].unlink()
    assert "no file for rank 0 dump_index 2" in runs.command().words


def test_a_last_value_only_in_the_baseline_is_a_gap(runs):
    runs.both("h", noise(4))
    runs.baseline.dump("lost", noise(4), layer_id=7)
    outcome = runs.command()
    assert outcome.status == 3
    assert "lost [layer_id=7]: only the baseline has this" in outcome.words
    assert runs.compare().summary["total"] == 1
    assert not runs.compare(strict=True)
    assert runs.compare(strict=True, allow_skipped_pattern="lost")
    assert runs.compare(strict=True, filter="name=h")


def test_skips_must_be_allowed_by_their_whole_name(runs):
    runs.both("h", noise(4))
    runs.target.dump("debug_extra", noise(4))
    assert runs.compare().summary == {"total": 2, "passed": 1, "failed": 0, "skipped": 1, "errored": 0}
    flags = [[], ["--strict"], ["--allow-skip-pattern", "debug"], ["--allow-skipped-pattern", "debug.*"]]
    assert [runs.command(*these).status for these in flags] == [3, 1, 1, 0]


def test_the_step_range_trims_both_sides_when_they_hold_the_same_steps(runs):
    for step in range(4):
        runs.both("h", noise(2, 4, seed=step), dims="t h", step=step)
    bundle = runs.only(start_step=1, end_step=2)
    assert is_exact(bundle)
    assert bundle.tensors.unified_shape == [4, 4]


def test_the_step_range_skips_only_the_targets_warm_up(runs):
    runs.target.dump("h", noise(9, 4, seed=9), "t h", step=0)
    for step in range(2):
        runs.baseline.dump("h", noise(2, 4, seed=step), "t h", step=step)
        runs.target.dump("h", noise(2, 4, seed=step), "t h", step=step + 1)
    assert is_exact(runs.only(start_step=1))


@pytest.mark.parametrize(
    ("flags", "total"),
    [
        ("", 1),
        ("--grouping logical", 1),
        ("--grouping raw", 4),
        ("--token-aligner none", 2),
        ("--preset raw", 4),
        ("--preset sglang_dev", 2),
        ("--preset sglang_megatron", 1),
        ("--grouping-skip-keys", 4),
        ("--preset raw --grouping-skip-keys rank", 2),
        ("--grouping-skip-keys rank --preset raw", 4),
        ("--preset raw --grouping logical --token-aligner concat_steps", 1),
    ],
)
def test_grouping(runs, flags, total):
    for side in (runs.baseline, runs.target):
        for step in range(2):
            side.spread("h", noise(4, 8, seed=step).chunk(2, 1), "t h(tp)", step=step)
    status, records = runs.records("--strict", *flags.split())
    assert (status, records[-1]["total"], records[-1]["passed"]) == (0, total, total)


def test_a_parent_with_one_run_in_it_means_that_run(runs, tmp_path):
    runs.baseline.dump("h", noise(4))
    Run(runs.target.path / "dump_1").dump("h", noise(4))
    assert is_exact(runs.only())
    Run(runs.target.path / "dump_2").dump("h", noise(4))
    assert "several subdirectories hold dumps (dump_1, dump_2)" in runs.command().refusal


def test_an_empty_or_absent_directory_is_refused(runs, tmp_path):
    runs.baseline.dump("h", noise(4))
    assert f"{runs.target.path}: no .pt files" in runs.command().refusal
    with pytest.raises(ValueError, match="absent: No such file"):
        lc.compare_dumps(runs.baseline.path, tmp_path / "absent")


def test_files_without_tags_are_named_and_left_out(runs):
    torch.save(noise(4), runs.target.path / "model.pt")
    runs.baseline.dump("h", noise(4))
    assert "no file is named like a dump" in runs.command().refusal
    runs.target.dump("h", noise(4))
    assert "ignored 1 file without tags: model.pt" in runs.command().words
    assert runs.compare()
    assert not runs.compare(strict=True)


def test_a_run_that_compared_nothing_never_passes(runs):
    runs.both("empty", noise(0, 4))
    runs.both("bad", noise(4), noise(4, seed=1))
    runs.target.dump("extra", noise(4))
    for options in {"filter": "no such"}, {"start_step": 5}, {"filter": "extra"}, {"filter": "empty"}:
        assert [note.category for note in runs.compare(**options).notes.errors] == ["nothing_compared"]
    assert not runs.compare(allow_failed_pattern="bad")
    runs.both("good", noise(4))
    assert runs.compare(allow_failed_pattern="bad").summary["failed"] == 1
    assert runs.compare(allow_failed_pattern="bad")
