"""Tensors under other names, and in another order."""

import pytest
import torch

from support.dump_runs import Run, said
from support.model_like import kinds, model_like, noise, noisy

# A residual stream: each layer is near to the one before it.
STREAM = [
    noise(2, 16, 64) + 0.05 * sum(noise(2, 16, 64, seed=seed) for seed in range(1, end))
    for end in range(1, 7)
]
LOGITS = model_like(2, 16, 200)
ORDER = [2, 0, 1, 3, 5, 4, 6, 7]


def port(runs, stream=STREAM, logits=LOGITS):
    for layer, (x, y) in enumerate(zip(STREAM, stream, strict=True)):
        runs.baseline.dump(f"layers.{layer}", x, "b s h")
        runs.baseline.dump(f"wrapper.{layer}", x, "b s h")
        if y is not None:
            runs.target.dump(f"blocks.{layer}", y.bfloat16().view(32, 4, 16))
    runs.baseline.dump("logits", LOGITS, "b s v")
    runs.target.dump("result", logits.flatten(0, 1))


def test_a_port_with_other_names_is_paired_and_the_flag_is_suggested(runs):
    port(runs)
    assert "--match-by-value" in runs.command().words
    assert "--match-by-value" in runs.compare().hints[0]
    result = runs.compare(match_by_value=True, strict=True)
    assert (result.passed, result.coverage.values, result.hints) == (True, 1, [])
    assert [b.baseline_name for b in result.bundles] == [f"layers.{layer}" for layer in range(6)] + ["logits"]


@pytest.mark.parametrize(("size", "paired_by"), [(0.06, "value"), (1, "place")])
def test_a_wrong_tensor_cannot_escape_by_matching_nothing(runs, size, paired_by):
    port(runs, [*STREAM[:3], noisy(STREAM[3], size, seed=50), *STREAM[4:]])
    first = runs.compare(match_by_value=True).first_divergence
    assert (first.name, first.baseline_name, first.paired_by) == ("blocks.3", "layers.3", paired_by)
    assert "paired with the baseline's layers.3" in runs.command("--match-by-value").words


@pytest.mark.parametrize("logits", [model_like(2, 16, 200, seed=1), LOGITS[..., :100], LOGITS / 0.9])
def test_the_outputs_are_paired_whatever_they_hold(runs, logits):
    port(runs, logits=logits)
    runs.target.dump("grad__result", LOGITS)
    result = runs.compare(match_by_value=True, compared_values=0)
    assert (result.passed, result.first_divergence.name) == (False, "result")


def test_a_value_between_two_layers_is_not_taken_for_either(runs):
    runs.target.dump("halfway", (STREAM[0] + STREAM[1]) / 2)
    port(runs)
    assert runs.named("halfway", match_by_value=True).verdict == "skipped"


def test_values_without_a_match_are_covered_by_the_outputs(runs):
    port(runs, [STREAM[0]] + [None] * 5)
    result = runs.compare(match_by_value=True)
    assert (result.status, result.summary["total"]) == ("passed", 2)
    assert "10 values could be judged only through later tensors" in result.resolution[-1]


def test_the_noise_run_may_have_the_baselines_names(runs, tmp_path):
    port(runs)
    floor = Run(tmp_path / "noise")
    for layer, x in enumerate(STREAM):
        floor.dump(f"layers.{layer}", noisy(x, 1e-3, seed=50).bfloat16(), "b s h")
    floor.dump("logits", noisy(LOGITS, 1e-3), "b s v")
    result = runs.compare(match_by_value=True, noise_path=floor.path, strict=True)
    assert result.passed
    assert all(bundle.tensors.noise for bundle in result.bundles)


@pytest.mark.parametrize(
    ("name", "shape", "axis", "dims", "kind"),
    [
        ("mlp.gate.output", (32, 8), 1, None, "routing"),
        ("mlp.experts.weight", (8, 16, 24), 0, None, "routing"),
        ("x", (16, 8, 24), 1, "t e h", "routing"),
        ("x", (8, 16, 24), 0, "b s h", "sequence_order"),
        ("x", (16, 8, 24), 1, "t n d", "order"),
    ],
)
def test_another_order_along_an_axis_is_named(runs, name, shape, axis, dims, kind):
    x = noise(*shape)
    runs.both(name, x, x.index_select(axis, torch.tensor(ORDER)).bfloat16(), dims)
    result = runs.compare()
    assert (kinds(result), result.causes[0].evidence) == ([kind], {"permutation": ORDER, "axis": axis})
    assert str(ORDER) in runs.command().words


def test_experts_with_other_numbers_are_named(runs):
    scores = noise(64, 8)
    runs.both("topk_ids", scores.topk(2).indices, scores[:, ORDER].topk(2).indices)
    assert f"the experts are in another order: the target has the baseline's {ORDER}" in said(runs.only())


def test_experts_that_are_modules_are_named(runs):
    outputs = [noise(3 + expert % 3, 32, seed=expert) for expert in range(8)]
    for expert, source in enumerate(ORDER):
        runs.both(f"layers.0.mlp.experts.{expert}.output", outputs[expert], outputs[source])
    assert runs.compare().causes[0].evidence["permutation"] == ORDER


@pytest.mark.parametrize("seed", range(1, 6))
def test_unrelated_values_have_no_cause(runs, seed):
    runs.both("router_logits", noise(32, 2), noise(32, 2, seed=seed))
    runs.both("topk_ids", noise(32, 4).topk(2).indices, noise(32, 4, seed=seed).topk(2).indices)
    assert [bundle.causes for bundle in runs.compare().bundles] == [[], []]
