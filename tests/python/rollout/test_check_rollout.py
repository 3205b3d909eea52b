import copy
import json
import math
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from benchmarks.ports.torch_bugs import tiny
from benchmarks.rollouts.cases import CASES, FAULTS, Case, arguments_of, outcome
from benchmarks.rollouts.real_vllm import results
from benchmarks.rollouts.sides import Sampler, cast, score
from torch import nn

import logitcheck as lc
from logitcheck.checks.rollout.prediction import NO_FILTER, kept_mass
from logitcheck.checks.rollout.routers import NearTies
from logitcheck.checks.rollout.sampling_test import check_sampling
from logitcheck.checks.rollout.scoring import LISTED, scores_of
from support.model_like import kinds, model_like

FLOAT32 = (torch.float32, torch.float32)
QUICK = ("bfloat16", "top_p_0.9", "attends_to_padding", "stale_mlp")


@cache
def model_of(kind="llama"):
    return tiny(kind, initializer_range=0.1, bos_token_id=1)


def setup(name="bfloat16", kind="llama", **sizes):
    return arguments_of(CASES[name], model_of(kind), None, 7, **{"rows": 6, "length": 48} | sizes)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in CASES
        if name not in ("encoded_again", "top_p_0.99")
    ],
)
def test_the_side_and_the_cause(name):
    result = lc.check_rollout(**setup(name))
    assert outcome(CASES[name], result) == ("right" if name in FAULTS else "quiet"), result
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["side"] == CASES[name].side


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eager_engine", "declared_filters", "top_p_0.99", "stale_unknown"])
def test_a_mixture_of_experts(name):
    result = lc.check_rollout(**setup(name, "qwen3_moe", rows=8, length=64))
    assert outcome(CASES[name], result) in ("right", "quiet"), result


@pytest.mark.parametrize(
    "settings", [{"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.7}]
)
def test_the_kept_mass_is_that_of_transformers_filters(settings):
    logits = model_like(40, 200)
    is_kept = Sampler(**settings).logprobs(logits).isfinite()
    mass, count = kept_mass(scores_of(logits, logits.argmax(1), 200), [NO_FILTER._replace(**settings)], 0)
    assert count[:, 0].tolist() == is_kept.sum(1).tolist()
    torch.testing.assert_close(mass[:, 0], (logits.double().softmax(1) * is_kept).sum(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("error", [-3, math.nan, -9999, -math.inf])
def test_one_wrong_token_in_a_large_batch_is_found(error):
    arguments = setup(rows=40, length=16)
    arguments["rollout_logprobs"][23, -8] += error
    result = lc.check_rollout(**arguments, sequences=4)
    assert (result.status, result.side, result.worst) == ("failed", "rollout", [23]), result
    assert kinds(result) == ["non_finite"] * (error != -3)
    assert len(result.rows) == 4
    assert re.findall(r"✕ row (\d+)", result.to_html()) == ["23"]


def test_no_more_than_a_sample_is_scored_and_the_model_is_left_as_it_was():
    arguments = setup(rows=64, length=16)
    model, calls = arguments["model"].train(), []
    model(arguments["input_ids"][:1]).logits.sum().backward()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    gradients = [one.grad.clone() for one in model.parameters()]
    model.lm_head.register_forward_hook(lambda _, __, logits: calls.append(logits.shape[:2].numel()))
    assert lc.check_rollout(**arguments, sequences=4).passed
    assert (len(calls), max(calls)) == (8, 16)
    assert model.training
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([one.grad for one in model.parameters()], gradients, rtol=0, atol=0)


def test_sides_that_agree_on_an_undeclared_temperature_are_not_blamed():
    arguments = setup("declared_temperature")
    result = lc.check_rollout(**arguments | {"temperature": 1})
    assert (result.status, result.side) == ("incomplete", None)
    assert "temperature 0.7" in str(result)


@pytest.mark.slow
def test_two_wrong_sides_name_neither_alone():
    case = replace(CASES["top_p_0.9"], fault="no_mask")
    result = lc.check_rollout(**arguments_of(case, model_of(), None, 0))
    assert (result.status, result.side, sorted(kinds(result))) == (
        "failed",
        None,
        ["filter", "input_padding"],
    )


@pytest.mark.slow
def test_padding_without_its_mask_is_the_trainers_fault():
    result = lc.check_rollout(**setup("attends_to_padding") | {"attention_mask": None})
    assert (result.side, kinds(result)) == ("trainer", ["input_padding"]), result


@pytest.mark.slow
def test_a_float32_engine_is_not_excused_as_a_bfloat16_one():
    arguments = arguments_of(
        replace(CASES["float32"], stale="*", step=0.002, fault="no_previous"), model_of(), None, 0
    )
    result = lc.check_rollout(**arguments)
    assert (result.side, kinds(result)) == ("rollout", []), result
    assert lc.check_rollout(**arguments, precision="bfloat16").passed


@pytest.mark.slow
def test_one_stale_replica_is_named_by_its_rows():
    arguments = setup("stale")
    fresh = score(cast(arguments["model"], torch.bfloat16), arguments, Sampler())
    arguments["rollout_logprobs"][:4] = fresh[:4]
    result = lc.check_rollout(**arguments)
    assert (kinds(result), sorted(result.worst)) == (["stale_weights"], [4, 5]), result


@pytest.mark.slow
def test_a_wrong_router_is_proven_by_the_engines_choices():
    arguments, chosen = setup(kind="qwen3_moe"), []
    engine = copy.deepcopy(arguments["model"])
    for layer in engine.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    with torch.no_grad(), NearTies(0.5):
        arguments["rollout_logprobs"] = score(engine, arguments, Sampler())
    experts = torch.stack(chosen, 1).unflatten(0, arguments["mask"].shape)
    assert kinds(lc.check_rollout(**arguments, experts=experts)) == ["routing"]
    with pytest.raises(lc.InputError, match="layers"):
        lc.check_rollout(**arguments, experts=experts[:, :, 1:])


@pytest.mark.slow
def test_rerouting_excuses_neither_a_whole_row_nor_spikes():
    arguments = setup(kind="qwen3_moe", rows=12)
    spiked, blurred = (arguments["rollout_logprobs"].clone() for _ in range(2))
    spiked[:, -20] -= 2
    blurred[5] -= 0.5 * torch.rand(blurred.shape[1])
    for logprobs in (spiked, blurred):
        assert lc.check_rollout(**arguments | {"rollout_logprobs": logprobs}).side == "rollout"


@pytest.mark.slow
@pytest.mark.parametrize("columns", [slice(-30, -22), slice(-16, -15)])
def test_zeros_for_a_tools_tokens_are_named(columns):
    arguments = setup()
    arguments["rollout_logprobs"][:, columns] = 0
    assert kinds(lc.check_rollout(**arguments)) == ["fill"]


@pytest.mark.slow
def test_a_greedy_samplers_zeros_are_a_filter():
    case = replace(CASES["greedy"], reported=None)
    assert kinds(lc.check_rollout(**arguments_of(case, model_of(), None, 0, 4, 32))) == ["filter"]


@pytest.mark.parametrize(("drawn", "kind"), [(Sampler(top_k=1), ["filter"]), (Sampler(0.4, top_k=50), [])])
def test_tokens_from_another_sampler_fail_under_a_declared_filter(drawn, kind):
    declared = Sampler(top_k=50)
    case = Case(engine=drawn, reported=declared, trainer=declared, declared={"top_k": 50}, dtypes=FLOAT32)
    result = lc.check_rollout(**arguments_of(case, model_of(), None, 0, 6, 32))
    assert (result.side, kinds(result)) == ("rollout", kind), result
    assert "were not drawn from them" in result.headline


@pytest.mark.slow
def test_logprobs_that_are_stored_in_bfloat16_pass_on_a_flat_model():
    flat = tiny(initializer_range=0.02)
    assert lc.check_rollout(**arguments_of(CASES["bfloat16_logprobs"], flat, None, 0)).passed


def test_a_head_that_makes_most_of_the_noise_is_pointed_out():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50)).bfloat16().requires_grad_(False)
    model[1].bias += 20
    ids, mask = torch.randint(50, (3, 20)), (torch.arange(20) > 3).expand(3, 20)
    result = lc.check_rollout(model, ids, lc.logprobs(model(ids).roll(1, 1), ids), mask)
    assert result.passed
    assert "LM head in float32" in result.hints[0]


def test_a_model_that_returns_plain_logits():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    ids, mask = torch.randint(50, (3, 20)), (torch.arange(20) > 3).expand(3, 20)
    logprobs = lc.logprobs(model(ids).roll(1, 1), ids).detach()
    lc.assert_rollouts_close(model, ids.numpy(), logprobs.numpy(), mask.numpy())
    with pytest.raises(AssertionError, match="1 position late"):
        lc.assert_rollouts_close(model, ids, logprobs.roll(1, 1), mask)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda given: {"rollout_logprobs": given["rollout_logprobs"][:, 1:]}, "Entry j is of token j"),
        (lambda given: {"mask": given["mask"] & False}, "marks no token"),
        (lambda given: {"mask": given["attention_mask"]}, "first token"),
        (lambda given: {"mask": given["mask"] | True}, "calls padding"),
        (lambda given: {"mask": given["mask"] * 2}, "other than 0 and 1"),
        (lambda given: {"input_ids": given["input_ids"] + 300}, "outside the model's vocabulary"),
        (lambda given: {"previous": {"head": torch.ones(3)}}, "previous has head"),
        (lambda given: {"stale": True}, "previous="),
        (lambda given: {"top_p": 2}, "top_p"),
    ],
)
def test_bad_input_is_refused(change, words):
    arguments = setup(rows=2, length=8)
    with pytest.raises(lc.InputError, match=words):
        lc.check_rollout(**arguments | change(arguments))


@pytest.mark.slow
def test_rollouts_from_the_real_vllm():
    for kind, result in results(model_of(), None):
        assert (result.passed, kinds(result)) == (not kind, [kind] * bool(kind)), result


def test_right_logprobs_of_tokens_from_a_far_hotter_sampler_do_not_pass():
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50)), torch.randint(50, (8, 64))
    with torch.no_grad():
        model[1].weight *= 4
        for at in range(1, 64):
            ids[:, at] = (model(ids[:, at - 1]) / 3).softmax(-1).multinomial(1)[:, 0]
        arguments = model, ids, lc.logprobs(model(ids).roll(1, 1), ids), (torch.arange(64) > 0).expand(8, 64)
    result = lc.check_rollout(*arguments)
    assert result.status == "incomplete"
    assert "skip='sampling'" in result.unseen[0]
    assert lc.check_rollout(*arguments, skip="sampling").passed


def sampled_at(temperature, logits, seed):
    ids = (logits / temperature).softmax(-1).multinomial(1, generator=torch.Generator().manual_seed(seed))
    return ids[:, 0]


def sampling_test_of(logits, ids):
    """On tokens whose contexts are fixed, at a declared temperature of 0.8."""
    sample = SimpleNamespace(rollouts=[SimpleNamespace(ids=ids)], tokens_of=lambda _: torch.arange(len(ids)))
    scores, scorer = scores_of(logits, ids, LISTED, temperature=0.8), SimpleNamespace(temperature=0.8)
    floors = SimpleNamespace(width=0)
    return check_sampling(
        SimpleNamespace(sample=sample, scores=scores, floors=floors, declared=NO_FILTER, scorer=scorer)
    )


@pytest.mark.parametrize(("tokens", "vocabulary"), [(48, 200), (96, 1500)])
def test_a_pass_states_the_temperatures_that_would_have_shown(tokens, vocabulary):
    logits = model_like(tokens, vocabulary) / 2
    stated = sampling_test_of(logits, sampled_at(0.8, logits, 0)).resolution[0]

    def share_that_shows(temperature):
        tests = (sampling_test_of(logits, sampled_at(temperature, logits, seed)) for seed in range(20))
        return sum(not one.resolution for one in tests) / 20

    for bound in map(float, re.search(r"below (\S+) or above (\S+) in", stated).groups()):
        assert share_that_shows(bound) >= 0.75
        assert share_that_shows(math.sqrt(0.8 * bound)) <= 0.25


def test_a_few_tokens_are_not_said_to_show_a_lower_temperature():
    resolution = " ".join(lc.check_rollout(**setup(rows=1, length=4)).resolution)
    assert "another temperature" in resolution
    assert "below" not in resolution
