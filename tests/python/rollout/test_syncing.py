import copy

import torch
from benchmarks.ports.torch_bugs import tiny
from benchmarks.rollouts.sides import Sampler, batch_of, earlier, generate
from torch import nn

from logitcheck.checks.rollout.syncing import WeightSketches


def fused(model):
    """Only its weights, with q, k and v in one, as an engine has them."""
    weights = dict(model.named_parameters())
    for name in [name for name in weights if "q_proj" in name]:
        parts = [weights.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        weights[name.replace("q_proj", "qkv_proj")] = nn.Parameter(torch.cat(parts))
    engine = nn.Module()
    engine._parameters = weights
    return engine


@torch.no_grad()
def test_a_part_of_a_fused_weight_is_dated():
    torch.manual_seed(0)
    model, sketches = tiny(), WeightSketches()
    for step in range(5):
        model.load_state_dict(earlier(model, 0.02))
        sketches.add(step, model, None)
        if step == 2:
            old = copy.deepcopy(model.model.layers[1].self_attn.v_proj)
    engine = copy.deepcopy(model)
    engine.model.layers[1].self_attn.v_proj = old
    prompts = list(torch.randint(300, (2, 8)))
    batch = batch_of(prompts, *generate(engine, prompts, 32, Sampler()))
    (cause,) = sketches.check(model, fused(engine), **batch).causes
    assert cause.message == "model.layers.1.self_attn.v_proj still has the weights of step 2."
