import json

import pytest
import torch
from benchmarks.ports.torch_bugs import tiny
from benchmarks.rollouts.sides import earlier
from safetensors.torch import save_file

import logitcheck as lc
from logitcheck.cli import main

MODEL = tiny("qwen2").requires_grad_(False)
WEIGHTS = {
    name: one + 0.01 * torch.randn(one.shape, generator=torch.Generator().manual_seed(at))
    for at, (name, one) in enumerate(MODEL.state_dict().items())
}
PREVIOUS = {name: one + 0.002 for name, one in WEIGHTS.items()}
KEY, DOWN = "model.layers.1.self_attn.k_proj.weight", "model.layers.2.mlp.down_proj.weight"


def engine(weights, ranks=1):
    """As vLLM holds them: renamed, fused, padded, split over ranks and in bfloat16."""
    for rank in range(ranks):

        def part(name, rank=rank):
            is_by_columns = name.endswith(("o_proj.weight", "down_proj.weight"))
            return weights[name] if "norm" in name else weights[name].chunk(ranks, int(is_by_columns))[rank]

        for name in weights:
            if "q_proj" in name or "gate_proj" in name:
                roles = ("q_proj", "k_proj", "v_proj") if "q_proj" in name else ("gate_proj", "up_proj")
                tensor = torch.cat([part(name.replace(roles[0], role)) for role in roles])
                yield name.replace(roles[0], "fused").replace("model.layers", "blocks"), tensor.bfloat16()
            elif not any(role in name for role in ("k_proj", "v_proj", "up_proj")):
                padding = torch.zeros(20 * ("embed" in name), *part(name).shape[1:])
                yield name.replace("model.layers", "blocks"), torch.cat([part(name), padding]).bfloat16()


@pytest.mark.parametrize("ranks", [1, 2])
def test_renamed_fused_sharded_and_rounded_weights_pass(ranks):
    result = lc.check_weights(engine(WEIGHTS, ranks), WEIGHTS)
    assert result.passed, result


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", [KEY, DOWN, KEY.replace("weight", "bias"), "model.norm.weight"])
def test_one_old_weight_is_stale_or_without_the_old_ones_different(name, ranks):
    old = PREVIOUS | {name: WEIGHTS[name] * 1.02}
    held = WEIGHTS | {name: old[name]}
    for previous, kind in ((old, "stale"), (None, "different")):
        result = lc.check_weights(engine(held, ranks), WEIGHTS, previous=previous)
        assert result.status == "failed"
        assert {one.kind for one in result.faults} == {kind}, result
        assert name in {one.expected_name for one in result.faults}, result


def swapped(one, other):
    return WEIGHTS | {one: WEIGHTS[other], other: WEIGHTS[one]}


def with_element(value):
    changed = WEIGHTS[DOWN].clone()
    changed[77, 201] += value
    return WEIGHTS | {DOWN: changed}


WRONG = {
    "one element": with_element(0.01),
    "a NaN": with_element(torch.nan),
    "zeros": WEIGHTS | {DOWN: torch.zeros_like(WEIGHTS[DOWN])},
    "a zero tail": WEIGHTS | {DOWN: WEIGHTS[DOWN] * (torch.arange(128) < 100)[:, None]},
    "layers exchanged": swapped(DOWN, DOWN.replace("2", "0")),
    "a layer twice": WEIGHTS | {DOWN: WEIGHTS[DOWN.replace("2", "0")]},
    "rows reordered": WEIGHTS | {DOWN: WEIGHTS[DOWN].flip(0)},
}


@pytest.mark.parametrize("fault", WRONG)
def test_wrong_weights_never_pass(fault):
    assert DOWN in lc.check_weights(WRONG[fault], WEIGHTS).different
    for ranks in (1, 2):
        assert not lc.check_weights(engine(WRONG[fault], ranks), WEIGHTS).passed


def test_what_is_missing_fails_and_what_is_not_seen_is_incomplete():
    without = {name: one for name, one in WEIGHTS.items() if name != DOWN}
    assert lc.check_weights(without, WEIGHTS).missing == [DOWN]
    assert lc.check_weights(without, WEIGHTS, skip="*.2.mlp").passed
    assert lc.check_weights(WEIGHTS, without).status == "incomplete"
    one_rank = list(engine(WEIGHTS, 2))[: len(list(engine(WEIGHTS)))]
    assert "only a part" in lc.check_weights(one_rank, WEIGHTS).unseen[0]
    quantised = WEIGHTS | {DOWN: (WEIGHTS[DOWN] * 200).to(torch.int8)}
    assert "quantised" in lc.check_weights(quantised, WEIGHTS).unseen[0]


def test_rounding_hides_no_overflow_and_no_stale_float32_weight():
    old = {name: one.bfloat16().float() for name, one in WEIGHTS.items()}
    assert lc.check_weights(old, WEIGHTS).passed
    assert lc.check_weights(old, WEIGHTS, previous=old).stale == list(WEIGHTS)
    assert lc.check_weights(WEIGHTS | {DOWN: old[DOWN]}, WEIGHTS).status == "incomplete"
    large = with_element(1e5)
    assert lc.check_weights({name: one.half() for name, one in large.items()}, large).different == [DOWN]
    assert not lc.check_weights({name: one.to(torch.float8_e4m3fn) for name, one in WEIGHTS.items()}, WEIGHTS)


def test_other_numbers_in_a_name_are_no_layers():
    assert lc.check_weights({f"stage.0.{name}": one for name, one in WEIGHTS.items()}, WEIGHTS).passed
    assert lc.check_weights({f"tensor.{at}": one for at, one in enumerate(WEIGHTS.values())}, WEIGHTS).passed


def test_a_fresh_tied_model_equals_its_checkpoint(tmp_path):
    model = tiny(tie_word_embeddings=True)
    for norm in (one for one in model.parameters() if one.ndim == 1):
        norm.data.fill_(1)
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    lc.assert_weights_close(tmp_path, model)
    lc.assert_weights_close(model, tmp_path)
    lc.assert_weights_close(engine(model.state_dict()), model)
    with pytest.raises(AssertionError, match="stale"):
        lc.assert_weights_close(old := earlier(model, 0.01), model, previous=old)


def test_the_command(tmp_path, capsys):
    for name, weights in {
        "new": WEIGHTS,
        "old": PREVIOUS,
        "engine": dict(engine(WEIGHTS | {KEY: PREVIOUS[KEY]})),
    }.items():
        save_file(weights, tmp_path / f"{name}.safetensors")
    new, old, held = (str(tmp_path / f"{name}.safetensors") for name in ("new", "old", "engine"))
    assert main(["weights", held, new, "--previous", old, "--json"]) == 1
    assert [one["expected_name"] for one in json.loads(capsys.readouterr().out)["faults"]] == [KEY]
    assert main(["weights", new, new]) == 3
    assert main(["weights", str(tmp_path / "none"), new]) == 2
