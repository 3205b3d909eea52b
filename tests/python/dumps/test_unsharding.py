"""From several ranks' files to one tensor."""

import tempfile
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dump_runs import Runs, is_exact, packed_zigzag, said, zigzag
from support.model_like import noise


@st.composite
def layouts(draw):
    """For each parallel axis its size and what it does, in the order in which it is applied."""
    layout = []
    for axis in draw(st.lists(st.sampled_from(["tp", "cp", "ep", "sp", "moe_tp"]), unique=True, max_size=3)):
        role = draw(st.sampled_from(["b", "s", "h", "zigzag", "partial", "replicated", "declared"]))
        layout.append((axis, draw(st.integers(1, 3)), role))
    return layout


def piece_of(tensor, layout, ranks):
    for (_, size, role), rank in zip(layout, ranks, strict=True):
        if role == "zigzag":
            tensor = zigzag(tensor, size, 1)[rank]
        elif role == "partial":
            tensor = tensor + 1 - size if rank == 0 else torch.ones_like(tensor)
        elif role in ("b", "s", "h"):
            tensor = tensor.tensor_split(size, "bsh".index(role))[rank]  # b and h divide unevenly
    return tensor


def dims_of(layout, order):
    marks = {"b": [], "s": [], "h": []}
    for axis, _, role in layout:
        if role in ("zigzag", "partial"):
            marks["s" if role == "zigzag" else "h"].append(f"{axis}:{role}")
        elif role in marks:
            marks[role].append(axis)
    tokens = [name + (f"[{','.join(own)}]" if own else "") for name, own in marks.items()]
    declared = [f"{axis}:replicated" for axis, _, role in layout if role == "declared"]
    return " ".join([*(tokens[axis] for axis in order), "#", *declared])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(layouts(), layouts(), st.randoms(use_true_random=False), st.integers(1, 2))
def test_any_layout_gives_the_tensor_back(baseline_layout, target_layout, random, steps):
    wholes = torch.randperm(steps * 4 * 216 * 5).view(steps, 4, 216, 5).float()
    with tempfile.TemporaryDirectory() as directory:
        runs = Runs(Path(directory))
        for side, layout in (runs.baseline, baseline_layout), (runs.target, target_layout):
            order = random.sample(range(3), 3)
            places = list(product(*(range(size) for _, size, _ in layout)))
            random.shuffle(places)  # the world rank says nothing about the order of shards
            for step, (rank, ranks) in product(range(steps), enumerate(places)):
                at = {axis: (own, size) for (axis, size, _), own in zip(layout, ranks, strict=True)}
                piece = piece_of(wholes[step], layout, ranks).permute(order)
                side.dump("x", piece, dims_of(layout, order), step=step, rank=rank, at=at)
        bundle = runs.only()
    assert is_exact(bundle), bundle.messages
    assert sorted(bundle.tensors.unified_shape) == [4, 5, 216 * steps]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_partial_sums_are_rounded_once(runs, dtype):
    parts = noise(4, 8, 16).to(dtype)
    runs.baseline.dump("h", parts.float().sum(0).to(dtype), "t h")
    runs.target.spread("h", list(parts), "t h(tp,partial)")
    assert is_exact(runs.only())


def test_partial_sums_do_not_broadcast(runs):
    runs.baseline.dump("h", torch.full((4, 8), 2.0), "t h")
    runs.target.spread("h", [torch.ones(4, 8), torch.ones(1, 8)], "t h(tp,partial)")
    assert "cannot add the tp partial sums" in said(runs.only())


@pytest.mark.parametrize("dims", ["t h", "t h # tp:replicated"])
@pytest.mark.parametrize(("gap", "verdict"), [(5e-7, "passed"), (1e-5, "failed"), (torch.nan, "failed")])
def test_replicas_must_agree(runs, dims, gap, verdict):
    copies = torch.zeros(3, 4, 8)
    copies[2, 1, 5] = gap
    runs.baseline.dump("h", copies[0], dims)
    runs.target.spread("h", list(copies), dims)
    bundle = runs.only()
    checks = bundle.tensors.replicated_checks
    assert (bundle.verdict, bundle.rel_diff) == (verdict, 0)
    assert [(check.axis, check.compared_index, check.passed) for check in checks] == [
        ("tp", 1, True),
        ("tp", 2, verdict == "passed"),
    ]
    assert checks[1].diff.max_diff_coord == [1, 5]


def test_a_replica_of_another_shape_fails_in_the_baseline_too(runs):
    runs.baseline.spread("h", [noise(4, 8), noise(4, 8)[:1]], "t h")
    runs.target.dump("h", noise(4, 8), "t h")
    assert "the baseline's tp rank 1 differs from rank 0 in shape" in said(runs.only())


def test_axes_that_follow_tp_need_no_mention(runs):
    whole = noise(8, 6)
    runs.baseline.dump("h", whole, "s h")
    for rank, piece in enumerate(whole.chunk(2)):
        runs.target.dump("h", piece, "s(sp) h", rank=rank, at=dict.fromkeys(["tp", "sp", "etp"], (rank, 2)))
    assert is_exact(runs.only())


@pytest.mark.parametrize("dims", ["t[cp:zigzag] h[tp]", "t(cp,zigzag) h(tp)", "t h[tp] # cp:replicated"])
def test_one_annotation_serves_a_run_without_context_parallelism(runs, dims):
    runs.baseline.dump("h", noise(4, 8), dims)
    runs.target.spread("h", noise(4, 8).chunk(2, 1), dims)
    assert is_exact(runs.only())


@pytest.mark.parametrize("dims", ["t h(tp)", "t h(tp,partial)", "t h"])
def test_a_missing_rank_is_named_and_the_run_goes_on(runs, dims):
    runs.baseline.dump("h", noise(4, 8), "t h")
    runs.target.spread("h", noise(4, 8).chunk(4, 1), dims)[2].unlink()
    runs.both("later", noise(4))
    result = runs.compare()
    assert (result.passed, [bundle.verdict for bundle in result.bundles]) == (False, ["errored", "passed"])
    assert said(result.bundles[0]) == "target: no file from tp rank 2 of 4"


def test_ranks_that_disagree_on_the_size_are_an_error(runs):
    runs.baseline.dump("h", noise(4, 8), "t h")
    for rank, size in enumerate([2, 4]):
        runs.target.dump("h", noise(4, 4), "t h(tp)", rank=rank, at={"tp": (rank, size)})
    assert "rank 1 claims tp rank 1 of 4" in said(runs.only())


def test_a_lone_shard_is_compared_with_a_warning(runs):
    runs.baseline.dump("h", noise(8, 4), "t h")
    runs.target.dump("h", noise(8, 4)[:4], "t(cp) h", at={"cp": (0, 2)})
    assert runs.only().verdict == "passed"
    assert "the target is only one rank's piece, out of cp 2" in said(runs.only())
    assert runs.only(strict=True).verdict == "failed"


def test_several_ranks_without_dims_are_skipped_for_that_reason(runs):
    runs.both("h", noise(4))
    runs.baseline.dump("bare", noise(4, 8))
    runs.target.spread("bare", noise(4, 8).chunk(2, 1))
    bundle = runs.named("bare")
    assert (bundle.verdict, bundle.fields["reason"]) == ("skipped", "no_dims")
    assert "the target has 2 files for step 0, and no dims" in said(bundle)
    assert runs.compare().status == "incomplete"


def test_a_framework_that_was_not_initialised_is_ignored_but_two_live_ones_are_not(runs):
    for name, info in (
        ("idle", {"distributed_error": True, "tp_rank": 0, "tp_size": 1}),
        ("live", {"tp_size": 1}),
    ):
        runs.baseline.dump(name, noise(4, 8), "t h")
        runs.target.spread(name, noise(4, 8).chunk(2, 1), "t h(tp)", meta={"sglang_parallel_info": info})
    assert is_exact(runs.named("idle"))
    assert "both SGLang's and Megatron's" in said(runs.named("live"))


def test_dims_must_fit_the_tensor(runs):
    runs.both("rank", noise(4, 8), dims="b s h")
    runs.both("one", noise(4, 8), dims="t 1")
    assert "dims 'b s h' do not fit shape [4, 8]" in said(runs.named("rank"))
    assert "an axis that the dims call 1 is longer" in said(runs.named("one"))


@pytest.mark.parametrize("options", [{}, {"filter": "name=h"}, {"preset": "sglang_dev"}])
@pytest.mark.parametrize(("name", "value"), [("cu_seqlens_q", [0, 8, 12, 24]), ("seq_lens", [8, 4, 12])])
def test_packed_sequences_are_undone_one_by_one(runs, options, name, value):
    whole = noise(26, 3)
    pieces = packed_zigzag(whole[:24], [8, 4, 12], 2)
    runs.baseline.dump("h", whole, "t h")
    padded = [torch.cat([piece, whole[24 + rank :][:1]]) for rank, piece in enumerate(pieces)]
    runs.target.spread("h", padded, "t(cp,zigzag) h", "cp")
    runs.target.spread(name, [torch.tensor(value)] * 2, "n", "cp")
    assert is_exact(runs.named("h", **options))


def test_each_micro_batch_uses_its_own_sequence_lengths(runs):
    for lengths in [4, 8], [8, 4]:
        runs.baseline.dump("h", noise(12, 3), "t h")
        runs.target.spread("seq_lens", [torch.tensor(lengths)] * 2, "n", "cp")
        runs.target.spread("h", packed_zigzag(noise(12, 3), lengths, 2), "t[cp:zigzag] h", "cp")
    assert [is_exact(bundle) for bundle in runs.compare(filter="name=h").bundles] == [True, True]


def test_packed_zigzag_needs_lengths_that_divide(runs):
    runs.baseline.dump("h", noise(12, 3), "t h")
    runs.target.spread("h", noise(12, 3).chunk(2), "t(cp,zigzag) h", "cp")
    assert "needs the step's sequence lengths" in said(runs.named("h"))
    runs.target.dump("seq_lens", torch.tensor([6, 6]))
    assert "a sequence of 6 tokens does not divide into 4 chunks" in said(runs.named("h"))


def test_idle_data_parallel_ranks_are_left_out_step_by_step(runs):
    whole = noise(6, 8)
    runs.baseline.dump("h", whole, "t h")
    for step, rank in product(range(2), range(4)):
        piece = whole.chunk(2)[step].chunk(2, 1)[rank % 2] if rank // 2 == step else torch.empty(0)
        at = {"tp": (rank, 4), "attn_tp": (rank % 2, 2), "attn_dp": (rank // 2, 2)}
        runs.target.dump(
            "h", piece, "t h[attn_tp] # dp:=attn_dp", step=step, rank=rank, at=at, framework="sglang"
        )
    assert is_exact(runs.only())


@pytest.mark.parametrize(("dims", "axis"), [("s b h", 1), ("s b[dp] h", 1), (None, 0)])
def test_data_on_two_data_parallel_ranks_is_joined(runs, dims, axis):
    runs.baseline.dump("h", noise(6, 4, 8), dims)
    runs.target.spread("h", noise(6, 4, 8).chunk(2, axis), dims, "dp")
    assert is_exact(runs.only())


def test_joined_data_parallel_ranks_are_never_cut_to_fit(runs):
    runs.baseline.dump("h", noise(4, 8), "t h")
    runs.target.spread("h", [noise(4, 8), noise(4, 8, seed=1)], "t h", "dp")
    assert runs.only().tensors.shape_mismatch


def test_weights_on_two_data_parallel_ranks_are_replicas(runs):
    for name, seed in ("same", 0), ("drifted", 1):
        runs.baseline.dump(name, noise(4, 8), "o i")
        runs.target.spread(name, [noise(4, 8), noise(4, 8, seed=seed)], "o i", "dp")
    assert is_exact(runs.named("same"))
    assert "dp rank 1 differs from rank 0" in said(runs.named("drifted"))


def test_experts_may_lie_across_the_data_parallel_ranks(runs):
    experts = noise(4, 3, 8)
    runs.baseline.dump("w", experts, "e o i")
    for rank in range(4):
        at = {"dp": (rank, 4), "ep": (rank % 2, 2), "edp": (rank // 2, 2)}
        runs.target.dump("w", experts.chunk(2)[rank % 2], "e(ep) o i", rank=rank, at=at)
    assert is_exact(runs.only())
