"""SGLang's command lines, with its threshold spelled out, give its exit status, counts and `rel_diff`.

The cases here work those out from its rules, on the whole tensors before they are cut up. Pairs of
directories that its comparator judged itself are added where they lie beside the repository.
"""

import json
from pathlib import Path

import pytest
import torch

from support.commands import run
from support.dump_runs import packed_zigzag, zigzag
from support.model_like import model_like, noise, noisy

RECORDED = sorted((Path(__file__).parents[4] / "shared/data/sglang-cases").glob("*/case.json"))
X = noise(24, 32)
NEAR, FAR = noisy(X, 0.01), noisy(X, 0.3)


def verdict(status=0, args=(), *, passed=1, failed=0, skipped=0, x=X, y=NEAR):
    """`x` and `y` are the two sides of the bundle `h`."""
    x, y = x.double(), y.double()
    counts = {"passed": passed, "failed": failed, "skipped": skipped}
    return {
        "args": args,
        "exit_code": status,
        "summary": counts | {"total": sum(counts.values())},
        "rel_diff": {"h": (1 - 2 * (x * y).sum() / (x * x + y * y).sum()).item()},
    }


def a_leading_axis_and_other_values(runs):
    runs.both("h", X[None], NEAR)
    runs.both("ids", torch.arange(24))
    runs.both("count", 2, 2.0)
    runs.both("mode", "prefill", "decode")
    return verdict(1, passed=3, failed=1)


def a_threshold_and_another_shape(runs):
    runs.both("h", X, noisy(X, 0.06))
    runs.both("far", X, FAR)
    runs.both("narrow", X, X[:, :16])
    return verdict(1, ["--diff-threshold", "0.003"], failed=2, y=noisy(X, 0.06))


def shards_with_their_axes_swapped(runs):
    runs.baseline.spread("h", X.T.chunk(2), "h(tp) t")
    runs.target.spread("h", NEAR.chunk(4, 1), "t h(tp)")
    return verdict()


def partial_sums(runs):
    parts = [noise(24, 32, seed=3), NEAR - noise(24, 32, seed=3)]
    runs.baseline.dump("h", X, "t h(tp,partial)")
    runs.target.spread("h", parts, "t h(tp,partial)")
    return verdict(y=sum(parts))


def replicas_that_drifted(runs):
    runs.baseline.dump("h", X, "t h")
    runs.target.spread("h", [NEAR, NEAR + 1e-4], "t h")
    return verdict(1, passed=0, failed=1)


def zigzag_context_parallelism(runs):
    runs.baseline.dump("h", X[None], "b s h")
    runs.target.spread("h", zigzag(NEAR[None], 3, 1), "b s(cp,zigzag) h", "cp")
    return verdict()


def packed_sequences(runs):
    edges = torch.tensor([0, 16, 24])
    runs.baseline.dump("cu_seqlens_q", edges, "n")
    runs.target.spread("cu_seqlens_q", [edges] * 2, "n", "cp")
    runs.baseline.dump("h", X, "t h")
    runs.target.spread("h", packed_zigzag(NEAR, [16, 8], 2), "t(cp,zigzag) h", "cp")
    return verdict(passed=2)


def layers_on_other_stages(runs):
    for layer, (name, y) in enumerate([("h", NEAR), ("block", FAR), ("block", NEAR)]):
        runs.baseline.dump(name, X, rank=layer, at={"pp": (layer, 3)}, layer_id=layer)
        runs.target.dump(name, y, layer_id=layer)
    return verdict(1, passed=2, failed=1)


def an_idle_data_parallel_rank(runs):
    runs.baseline.spread("h", [X, X[:0]], "t h", "dp")
    runs.target.spread("h", [X[:0], NEAR], "t h", "dp")
    return verdict()


def decoding_that_stops_early(runs):
    runs.baseline.dump("h", X, "t h")
    for step, piece in enumerate(NEAR[:20].split([18, 1, 1])):
        runs.target.dump("h", piece, "t h", step=step)
    return verdict(x=X[:20], y=NEAR[:20])


def sequences_paired_by_their_ids(runs):
    ids = torch.arange(24)
    runs.baseline.dump("input_ids", ids)
    runs.baseline.dump("cu_seqlens_q", torch.tensor([0, 16, 24]))
    runs.baseline.dump("h", X, "t h")
    served = {"input_ids": ids.roll(8), "positions": torch.cat([ids[:8], ids[:16]]), "seq_lens": [8, 16]}
    for name, value in served.items():
        runs.target.dump(name, torch.as_tensor(value), framework="sglang")
    runs.target.dump("h", NEAR.roll(8, 0), "t h", framework="sglang")
    return verdict(args=["--token-aligner", "smart"])


def a_skip_that_is_allowed(runs):
    runs.both("h", X, NEAR)
    runs.target.dump("probe_3", X)
    return verdict(args=["--allow-skip-pattern", "probe_.*"], skipped=1)


def a_skip_pattern_that_is_only_a_prefix(runs):
    return a_skip_that_is_allowed(runs) | {"args": ["--allow-skip-pattern", "probe"], "exit_code": 1}


def dims_from_a_flag(runs):
    runs.baseline.dump("h", X)
    runs.target.spread("h", NEAR.chunk(2, 1))
    return verdict(args=["--override-dims", "^h$:t h(tp)"])


def a_filter_and_a_range_of_steps(runs):
    for step, y in enumerate([FAR, NEAR, FAR]):
        runs.both("h", X, y, step=step)
        runs.both("other", X, FAR, step=step)
    return verdict(args=["--grouping", "raw", "--filter", "name=h", "--start-step", "1", "--end-step", "1"])


def a_sharded_vocabulary_in_bfloat16(runs):
    logits = model_like(24, 200)
    runs.baseline.dump("h", logits, "t v")
    runs.target.spread("h", logits.bfloat16().chunk(4, 1), "t v[tp]")
    return verdict(x=logits, y=logits.bfloat16())


def predicates_and_a_failure_that_is_allowed(runs):
    runs.baseline.dump("h", X.view(24, 4, 8), "t n d")
    runs.target.spread("h", NEAR.chunk(2, 1), "t (n*d)[tp]")
    runs.both("loose", X, noisy(X, 0.1))
    runs.both("broken", X, FAR)
    rules = ["--diff-threshold", "loose", "rel <= 1e-5 or max_abs <= 1", ".*", "rel <= 1e-3"]
    args = ["--preset", "sglang_dev", "--allow-failed-pattern", "broken", *rules]
    return verdict(args=args, passed=2, failed=1)


CASES = [
    a_leading_axis_and_other_values,
    a_threshold_and_another_shape,
    shards_with_their_axes_swapped,
    partial_sums,
    replicas_that_drifted,
    zigzag_context_parallelism,
    packed_sequences,
    layers_on_other_stages,
    an_idle_data_parallel_rank,
    decoding_that_stops_early,
    sequences_paired_by_their_ids,
    a_skip_that_is_allowed,
    a_skip_pattern_that_is_only_a_prefix,
    dims_from_a_flag,
    a_filter_and_a_range_of_steps,
    a_sharded_vocabulary_in_bfloat16,
    predicates_and_a_failure_that_is_allowed,
    *(pytest.param(path, id=path.parent.name) for path in RECORDED),
]


@pytest.mark.parametrize("source", CASES)
def test_gives_sglangs_verdict(source, runs, tmp_path, monkeypatch):
    case = source(runs) if callable(source) else json.loads(source.read_text())
    monkeypatch.chdir(tmp_path if callable(source) else source.parent)
    sides = ["--baseline-path", "baseline", "--target-path", "target"]
    flags = ["--diff-threshold", "1e-3", *case["args"]]  # a case's own comes later, and wins
    outcome = run("dumps", *sides, "--output-format", "json", "--report-path", "", *flags)
    records = [json.loads(line) for line in outcome.out.splitlines()]
    assert outcome.status == case["exit_code"]
    assert {key: records[-1][key] for key in case["summary"]} == case["summary"]
    found = {record["name"]: record["diff"]["rel_diff"] for record in records if record.get("diff")}
    # Its 1 - 2xy / (x^2 + y^2) carries a rounding error of its own.
    assert {name: found[name] for name in case["rel_diff"]} == pytest.approx(
        case["rel_diff"], rel=1e-9, abs=1e-14
    )
