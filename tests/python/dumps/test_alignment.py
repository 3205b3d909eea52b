"""Lining up axes, steps and tokens."""

import pytest
import torch

from support.dump_runs import is_exact, packed_zigzag, said
from support.model_like import noise

WHOLE = noise(6, 4, 3)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("dims", "tensor"),
    [
        ("t d n", WHOLE.transpose(1, 2)),
        ("1 n 1 s d", WHOLE.transpose(0, 1)[None, :, None]),
        ("t (n*d)", WHOLE.flatten(1)),
        ("(d*n) t", WHOLE.permute(2, 1, 0).flatten(0, 1)),
        ("(t*n) d", WHOLE.flatten(0, 1)),
    ],
)
def test_axes_are_matched_by_name(runs, dims, tensor, swap):
    one, other = (runs.target, runs.baseline) if swap else (runs.baseline, runs.target)
    one.dump("q", WHOLE, "t n d")
    other.dump("q", tensor, dims)
    assert is_exact(runs.only())


@pytest.mark.parametrize(
    ("baseline", "target"), [("t h", "t f"), ("(t*n) d", "t (n*d)"), ("t (n*d)", "t (d*n)")]
)
def test_axes_that_cannot_be_matched_fail_even_on_equal_values(runs, baseline, target):
    runs.baseline.dump("q", noise(4, 4), baseline)
    runs.target.dump("q", noise(4, 4), target)
    bundle = runs.only()
    assert (bundle.verdict, bundle.rel_diff) == ("failed", 0)
    assert f"the baseline's axes '{baseline}' cannot become '{target}'" in said(bundle)


def test_each_side_joins_steps_along_its_own_token_axis(runs):
    whole = noise(2, 12, 4)
    runs.baseline.dump("h", whole, "b s h")
    for step, piece in enumerate(whole.split(1, 1)):  # step 10 sorts before step 2 as text
        runs.target.dump("h", piece.transpose(0, 1), "s b h", step=step)
    assert is_exact(runs.only())


def test_only_the_baseline_may_have_extra_leading_axes(runs):
    runs.both("baseline", noise(8, 8)[None], noise(8, 8))
    runs.both("target", noise(8, 8), noise(8, 8)[None])
    tensors = runs.named("baseline").tensors
    assert is_exact(runs.named("baseline"))
    assert (tensors.baseline.shape, tensors.unified_shape) == ([1, 8, 8], [8, 8])
    assert runs.named("target").tensors.shape_mismatch


def test_cut_tokens_are_counted_and_fail_under_strict(runs):
    runs.both("h", noise(8, 4), noise(8, 4)[:1], "t h")
    assert runs.only().verdict == "passed"
    assert "compared 1 of the baseline's 8 tokens and the target's 1" in said(runs.only())
    assert runs.only(strict=True).verdict == "failed"
    assert runs.only(preset="sglang_dev").tensors.shape_mismatch


@pytest.mark.parametrize(("baseline", "target"), [(8, 0), (0, 8)])
def test_a_bundle_cut_to_zero_tokens_fails(runs, baseline, target):
    runs.both("h", noise(baseline, 4), noise(target, 4))
    bundle = runs.only()
    assert bundle.verdict == "failed"
    assert "compared none" in said(bundle)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(("last", "verdict"), [(2.0, "passed"), (3.0, "failed")])
def test_scalars(runs, steps, last, verdict):
    for step in range(steps):
        runs.both("loss", torch.tensor(2.0), torch.tensor(last if step == steps - 1 else 2.0), step=step)
    assert runs.only().verdict == verdict


def test_without_dims_the_axis_that_varies_is_the_token_axis(runs):
    whole = noise(1, 7, 4)
    runs.baseline.dump("h", whole)
    for step, piece in enumerate(whole.split([5, 1, 1], 1)):
        runs.target.dump("h", piece, step=step)
    assert is_exact(runs.only())


def test_steps_that_cannot_be_joined_are_still_compared(runs):
    runs.both("scores", noise(2, 5, 5), step=0)
    runs.both("scores", noise(2, 1, 6), noise(2, 1, 6, seed=1), step=1)
    bundle = runs.only()
    assert (bundle.verdict, bundle.tensors.diff.num_different) == ("failed", 12)


SEQUENCES = {"a": list(range(10, 18)), "b": list(range(20, 28))}
TABLE = noise(100, 4)


def serve(run, steps, *, totals=False, rids=True):
    """Dumps as SGLang's. A step lists (request, first position, end); a token's value depends on its id."""
    for step, batch in enumerate(steps):
        ids = torch.tensor([token for rid, start, end in batch for token in SEQUENCES[rid][start:end]])
        values = {
            "input_ids": ids,
            "positions": torch.cat([torch.arange(start, end) for _, start, end in batch]),
            "seq_lens": torch.tensor([end if totals else end - start for _, start, end in batch]),
        } | ({"rids": [rid for rid, _, _ in batch]} if rids else {})
        for name, value in values.items():
            run.dump(name, value, step=step, framework="sglang")
        run.dump("h", TABLE[ids], "t h", step=step, framework="sglang")


def train(run, sequences, dims="t h"):
    ids = torch.tensor([token for sequence in sequences for token in sequence])
    run.dump("input_ids", ids)
    run.dump("cu_seqlens_q", torch.tensor([0, *map(len, sequences)]).cumsum(0))
    run.dump("h", TABLE[ids], dims)


DECODING = [[("a", 0, 6), ("b", 0, 7)], [("b", 7, 8), ("a", 6, 7)], [("a", 7, 8)]]


@pytest.mark.parametrize("totals", [False, True])
@pytest.mark.parametrize("dims", ["t h", None])
def test_smart_pairs_decoding_with_a_packed_batch(runs, totals, dims):
    serve(runs.baseline, DECODING, totals=totals)
    train(runs.target, [SEQUENCES["b"], SEQUENCES["a"]], dims)
    bundle = runs.only(token_aligner="smart")
    assert is_exact(bundle)
    assert bundle.tensors.unified_shape == [16, 4]


@pytest.mark.parametrize("totals", [False, True])
def test_smart_follows_a_cached_prefix(runs, totals):
    train(runs.baseline, SEQUENCES.values())
    serve(runs.target, [[("b", 3, 7), ("a", 0, 8)], [("b", 7, 8)]], totals=totals)
    bundle = runs.only(token_aligner="smart")
    assert (bundle.verdict, bundle.rel_diff) == ("passed", 0)
    assert "compared 13 of the baseline's 16 tokens and the target's 13" in said(bundle)
    assert not runs.compare(token_aligner="smart", strict=True)


@pytest.mark.parametrize(("dims", "order"), [("b s h", (0, 1, 2)), ("s b h", (1, 0, 2)), (None, (0, 1, 2))])
def test_smart_pairs_a_padded_batch_with_packed_tokens(runs, dims, order):
    ids = torch.tensor([SEQUENCES["b"], SEQUENCES["a"]])
    runs.baseline.dump("input_ids", ids)
    runs.baseline.dump("h", TABLE[ids].permute(order), dims)
    serve(runs.target, DECODING)
    assert is_exact(runs.only(token_aligner="smart"))


def test_smart_reads_bare_ids_under_tensor_and_context_parallelism(runs):
    serve(runs.baseline, [[("a", 0, 8), ("b", 0, 8)]], rids=False)
    pieces = packed_zigzag(torch.tensor(SEQUENCES["b"] + SEQUENCES["a"]), [8, 8], 2)
    for rank in range(4):
        place = {"rank": rank, "at": {"tp": (rank % 2, 2), "cp": (rank // 2, 2)}}
        runs.target.dump("input_ids", pieces[rank // 2], **place)
        runs.target.dump("cu_seqlens_q", torch.tensor([0, 8, 16]), **place)
        runs.target.dump("h", TABLE[pieces[rank // 2]].chunk(2, 1)[rank % 2], "t[cp:zigzag] h[tp]", **place)
    assert is_exact(runs.only(token_aligner="smart", filter="name=h"))


def test_smart_reads_each_data_parallel_ranks_batch(runs):
    serve(runs.baseline, DECODING)
    ids = torch.tensor([SEQUENCES["b"], SEQUENCES["a"]])
    runs.target.spread("input_ids", list(ids), axis="dp")
    runs.target.spread("cu_seqlens_q", [torch.tensor([0, 8])] * 2, axis="dp")
    runs.target.spread("h", list(TABLE[ids]), "t h", "dp")
    assert is_exact(runs.only(token_aligner="smart"))


def test_smart_prefers_an_identical_sequence_then_the_longest_overlap(runs):
    train(runs.baseline, [[1, 2], [1, 2, 3, 4, 5], [1, 2, 3]])
    train(runs.target, [[1, 2, 3], [1, 2, 3, 4]])
    assert runs.only(token_aligner="smart").tensors.unified_shape == [7, 4]


def test_smart_with_no_sequence_in_common_fails(runs):
    train(runs.baseline, [[1, 2, 3]])
    train(runs.target, [[1, 2, 4]])
    bundle = runs.only(token_aligner="smart")
    assert bundle.verdict == "failed"
    assert "compared none of the baseline's 3 tokens" in said(bundle)


@pytest.mark.parametrize("dims", ["o i", None])
def test_smart_compares_a_tensor_without_tokens_whole(runs, dims):
    train(runs.baseline, SEQUENCES.values())
    train(runs.target, SEQUENCES.values())
    wrong = noise(20, 4)
    wrong[19] += 9
    runs.both("weight", noise(20, 4), wrong, dims)
    assert runs.named("weight", token_aligner="smart").tensors.diff.num_different == 4


def test_smart_without_ids_warns_and_with_broken_ones_fails(runs):
    runs.both("h", noise(3, 4), dims="t h")
    assert "the baseline has no input_ids" in runs.command("--token-aligner", "smart").words
    assert not runs.compare(token_aligner="smart", strict=True)
    runs.both("input_ids", torch.arange(3))
    runs.both("cu_seqlens_q", torch.tensor([0, 9]))
    outcome = runs.command("--token-aligner", "smart")
    assert outcome.status == 1
    assert "has 3 input ids, which its sequence lengths do not add up to" in outcome.words
