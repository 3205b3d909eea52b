"""What the command prints, writes and draws, and how it takes bad files."""

import cProfile
import enum
import json
import os
import sys
import types
import weakref
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from logitcheck.checks.dumps import run as dumped_run
from logitcheck.report.terminal import print_report
from support.dump_runs import rel_diff, said
from support.model_like import noise

draws = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs matplotlib")


class Mode(enum.Enum):
    DECODE = 1


def drifting(layer, start):
    x = noise(8, 16, seed=layer)
    return x, x + (0.1 * (layer - start + 1) if layer >= start else 0) * noise(8, 16, seed=99)


def test_records(runs):
    x, y = drifting(0, 0)
    runs.both("input_ids", torch.tensor([5, 6]), at={"tp": (0, 1)})
    runs.both("positions", torch.tensor([0, 1]))
    runs.both("h", x, y, layer_id=3)
    runs.both("nan", x, x / 0)
    runs.both("mode", "decode")
    runs.target.dump("extra", x)
    runs.both("broken", x, dims="t")
    status, records = runs.records()
    kinds = [
        "config",
        *["rank_info", "input_ids"] * 2,
        *["comparison"] * 4,
        "non_tensor",
        "skip",
        "comparison_error",
    ]
    assert (status, [record["type"] for record in records]) == (1, [*kinds, "summary"])
    config, ranks, ids, *_, h, nan, mode, skip, error, summary = records
    assert (config["config"]["diff_threshold"], config["config"]["token_aligner"]) == (None, "concat_steps")
    assert (ranks["label"], ranks["rows"]) == ("baseline", [{"rank": 0, "tp": "0/1"}])
    assert ids["rows"] == [
        {"step": 0, "rank": 0, "num_tokens": 2, "input_ids": "[5, 6]", "positions": "[0, 1]"}
    ]
    assert (h["verdict"], h["tags"]["layer_id"], h["location"]) == ("failed", "3", {"step": 0})
    assert (h["target"]["dtype"], h["unified_shape"], h["shape_mismatch"]) == (
        "torch.float32",
        [8, 16],
        False,
    )
    assert (h["diff"]["rel_diff"], h["diff"]["passed"]) == (pytest.approx(rel_diff(x, y)), False)
    assert set(h["errors"][0]) == {"kind", "category", "message"}
    assert nan["diff"]["rel_diff"] is None
    assert (mode["baseline_value"], mode["target_type"]) == ("'decode'", "str")
    assert (skip["reason"], error["exception_type"]) == ("not_in_baseline", "LayoutError")
    assert [summary[key] for key in ("total", "passed", "failed", "skipped", "errored")] == [7, 3, 2, 1, 1]
    assert summary["first_divergence"]["name"] == "h"
    report = (runs.target.path / "comparator_report.jsonl").read_text()
    assert [json.loads(line) for line in report.splitlines()] == records


@pytest.mark.parametrize(
    "stages", [[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 0, 1]], ids=["one", "two", "interleaved"]
)
def test_execution_order_follows_layers_across_pipeline_stages(runs, stages):
    def dump(name, layer, x, y):
        rank = stages[layer]
        runs.baseline.dump(name, x, layer_id=layer)
        runs.target.dump(name, y, rank=rank, at={"pp": (rank ^ stages[0], 2)}, layer_id=layer)

    for layer in range(4):
        dump("h", layer, *drifting(layer, 1))
    for layer in reversed(range(4)):
        dump("grad__h", layer, *drifting(layer, 0))
    result = runs.compare()
    assert [int(bundle.tags["layer_id"]) for bundle in result.bundles] == [0, 1, 2, 3, 3, 2, 1, 0]
    assert result.first_divergence.label == "h [layer_id=1]"


def test_the_text_opens_with_the_first_divergence_and_shows_the_growth(runs):
    for layer in range(12):
        for part in ("attn", "mlp", "out"):
            runs.both(f"model.layers.{layer}.{part}", *drifting(layer, 9 + (part == "attn")))
    lines = str(runs.compare()).splitlines()
    assert lines[3] == "First divergence: model.layers.9.mlp"
    rows = [line.split() for line in lines if " layer " in line]
    assert [row[0] for row in rows] == ["ok"] * 9 + ["FAIL"] * 3
    assert [float(row[-2]) for row in rows[9:]] == pytest.approx(
        [rel_diff(*drifting(layer, 9)) for layer in (9, 10, 11)], rel=0.01
    )
    assert max(map(len, lines)) <= 80
    sizes = [len(runs.command("--verbosity", level).out) for level in ("minimal", "normal", "verbose")]
    assert sizes == sorted(set(sizes))


def test_an_error_that_starts_below_the_limit_is_traced_back(runs):
    for name, size in ("exact", 0), ("rounded", 1e-7), ("culprit", 1e-2), ("later", 1e-1):
        runs.both(name, noise(8, 16), noise(8, 16) + size * noise(8, 16, seed=1))
    words = runs.command("--diff-threshold", "1e-3").words
    assert "First divergence: later" in words
    assert "may start earlier, within the limit: at culprit" in words


def test_a_failure_that_is_allowed_is_not_the_first_divergence(runs):
    runs.both("known", *drifting(0, 0))
    runs.both("new", *drifting(0, 0))
    assert runs.compare(allow_failed_pattern="known").first_divergence.name == "new"


@draws
def test_names_stay_text(runs, tmp_path):
    name = "[bold red]$\\x$\x1b[2J..:smile:"
    runs.both(name, *drifting(0, 0), dims="t h", layer_id="\n..")
    pictures = tmp_path / "pictures"
    outcome = runs.command(
        *("--verbosity", "verbose", "--viz-bundle-details", "--viz-output-dir", pictures),
        *("--visualize-per-token", pictures / "tokens.png"),
    )
    assert "\x1b" not in outcome.out
    assert "[bold red]$\\x$\\x1b[2J..:smile: [layer_id=\\n..]" in outcome.out
    assert sorted(os.listdir(pictures)) == ["bold_red_x_2J_smile_layer_id=.png", "tokens.png"]


@draws
def test_bundles_that_share_a_name_get_a_picture_each(runs, tmp_path):
    runs.both("a.h", torch.tensor(1.0), torch.tensor(torch.nan), layer_id=0)
    runs.both("a.h", noise(3, 4), noise(3, 5), layer_id=1)
    runs.both("a h", noise(3, 4), noise(3, 5), layer_id=1)
    runs.compare(viz_bundle_details=True, viz_output_dir=tmp_path / "pictures")
    names = ["a_h_layer_id=0.png", "a_h_layer_id=1-2.png", "a_h_layer_id=1.png"]
    assert sorted(os.listdir(tmp_path / "pictures")) == names


@pytest.mark.parametrize("flags", [[], ["--preset", "sglang_megatron"]])
@draws
def test_per_token_figures_span_the_steps(runs, tmp_path, flags):
    x, y = drifting(0, 0)
    for step in range(2):
        runs.both("h", x.T.chunk(2, 1)[step], y.T.chunk(2, 1)[step], "h t", step=step)
    _, records = runs.records("--visualize-per-token", tmp_path / "tokens.png", *flags)
    assert records[1]["diff"]["per_token_rel_diff"] == pytest.approx(list(map(rel_diff, x, y)))
    assert (tmp_path / "tokens.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("damage", [b"", b"not a zip", None], ids=["empty", "text", "truncated"])
def test_an_unreadable_file_fails_its_bundle_and_leaves_the_json_clean(runs, damage):
    runs.baseline.dump("h", noise(4, 4), "t h")
    path = runs.target.spread("h", [noise(4, 4)] * 2, "t h")[1]
    path.write_bytes(path.read_bytes()[:300] if damage is None else damage)
    runs.both("later", noise(4))
    status, (_, h, later, summary) = runs.records()
    assert (status, h["verdict"], later["verdict"], summary["failed"]) == (1, "failed", "passed", 1)
    assert path.name in h["errors"][0]["message"]


def test_a_file_that_needs_code_is_named_and_loads_only_when_trusted(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, Mode.__module__, types.SimpleNamespace(Mode=Mode))
    runs.both("numpy_tag", noise(4), meta={"layer": np.int64(3)})
    path = runs.both("enum_tag", noise(4), meta={"mode": Mode.DECODE})
    assert runs.named("numpy_tag").verdict == "passed"
    refused = runs.named("enum_tag")
    assert refused.verdict == "failed"
    assert all(words in said(refused) for words in (path.name, "Mode", "--trust-pickle"))
    assert runs.command("--trust-pickle").status == 0


def test_a_bare_value_needs_no_meta(runs):
    torch.save(noise(4), runs.both("h", noise(4), noise(4, seed=1)))
    assert runs.only().rel_diff == 0


def test_one_bundle_is_held_at_a_time(runs, monkeypatch):
    for name in "abc":
        runs.both(name, noise(4, 4))
    loaded, load = [], dumped_run.load_dump

    def recording(file, **options):
        assert {name for name, value in loaded if value() is not None} <= {file.name}
        dump = load(file, **options)
        loaded.append((file.name, weakref.ref(dump.value)))
        return dump

    monkeypatch.setattr(dumped_run, "load_dump", recording)
    assert runs.compare()
    assert [name for name, _ in loaded] == list("aabbcc")


def test_a_target_that_cannot_be_written_gets_a_note(runs):
    runs.both("h", noise(4))
    if os.geteuid() == 0:  # permissions do not stop root
        (runs.target.path / "comparator_report.jsonl").mkdir()
    runs.target.path.chmod(0o555)
    outcome = runs.command()
    runs.target.path.chmod(0o755)
    assert outcome.status == 0
    assert "the report was not written" in outcome.err


def test_where_the_report_goes(runs, tmp_path):
    dump = runs.both("h", noise(4))
    runs.compare()
    assert runs.command("--report-path", "").err == ""
    assert runs.command("--report-path", tmp_path / "r.jsonl").err == f"Report: {tmp_path / 'r.jsonl'}\n"
    assert "the name of a dump" in runs.command("--report-path", dump).refusal
    assert list(runs.target.path.iterdir()) == [dump]
    (runs.target.path / "comparator_report.jsonl").symlink_to(dump)
    assert "symbolic link" in runs.command().err
    assert runs.compare()


def test_ids_are_decoded_with_the_dumps_own_tokenizer_if_it_is_at_hand(runs, monkeypatch):
    def from_pretrained(name, local_files_only, trust_remote_code):
        if name != "letters":
            raise OSError("not found")
        assert local_files_only
        return types.SimpleNamespace(decode=lambda ids: "".join(map(chr, ids)))

    stand_in = types.SimpleNamespace(AutoTokenizer=types.SimpleNamespace(from_pretrained=from_pretrained))
    monkeypatch.setitem(sys.modules, "transformers", stand_in)
    runs.both("input_ids", torch.tensor([104, 105]), meta={"tokenizer_path": "letters"})
    assert "2 tokens: 'hi'" in runs.command().words
    outcome = runs.command("--tokenizer", "absent")
    assert outcome.status == 0
    assert "cannot load the tokenizer absent" in outcome.words


@pytest.mark.parametrize(
    "flags",
    [
        "--filter (",
        "--logits *",
        "--max-kl nan",
        "--start-step 3 --end-step 2",
        "--override-dims h",
        "--override-dims h:t(xp)",
        "--grouping-skip-keys name",
        "--device meta",
        "--device nowhere",
    ],
)
def test_a_bad_option_is_refused_by_name(runs, flags):
    runs.both("h", noise(4))
    assert flags.split()[0] in runs.command(*flags.split()).refusal


@pytest.mark.parametrize("verbosity", ["normal", "verbose"])
def test_the_work_of_a_report_is_linear_in_its_bundles(runs, verbosity):
    runs.both("h", noise(4, 8), noise(4, 8, seed=1))
    result = runs.compare()

    def calls(count):
        bundles = [replace(result.bundles[0], name=f"layers.{n}.h") for n in range(count)]
        with cProfile.Profile() as profile:
            print_report(replace(result, bundles=bundles).blocks(verbosity))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 11 * calls(100)
