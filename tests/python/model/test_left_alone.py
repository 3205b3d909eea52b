"""A model is run as its user runs it, and is afterwards as a plain call would have left it."""

import copy

import pytest
import torch
import transformers
from benchmarks.models.families import on_output, wrap
from benchmarks.models.tiny import cast, tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import logitcheck as lc
from support.live_models import plain_pair

IDS = torch.arange(3, 40)[None]


def hook_counts(model):
    return [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]


@pytest.mark.parametrize("raises", [False, True])
def test_the_hooks_that_transformers_adds_on_first_use_stay_single(raises):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=99, output_hidden_states=True)
    expected = transformers.LlamaForCausalLM(config).eval()
    actual, untouched = cast(expected, torch.bfloat16), copy.deepcopy(expected)
    before = [copy.deepcopy(model)(IDS).logits for model in (actual, expected)]

    def progress(done, _):
        if raises and done == 2:
            raise KeyboardInterrupt

    try:
        assert lc.check_model(actual, expected, probes=["short", "decode", "backward"], progress=progress)
    except KeyboardInterrupt:
        assert raises
    untouched(IDS)
    for model, logits in zip((actual, expected), before, strict=True):
        output = model(IDS)
        assert torch.equal(output.logits, logits)
        assert (len(output.hidden_states), hook_counts(model)) == (3, hook_counts(untouched))


def test_a_table_that_a_model_keeps_is_not_left_in_another_dtype():
    class Ramp(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = {}

        def forward(self, hidden):
            ramp = torch.linspace(0.5, 1.5, hidden.shape[1], dtype=hidden.dtype)[:, None]
            return hidden * self.tables.setdefault(hidden.shape[1], ramp)

    pair = [model.bfloat16() for model in plain_pair()]
    for model in pair:
        model.body[1] = Ramp()
    before = copy.deepcopy(pair[0])(IDS)
    assert lc.check_model(*pair)
    assert all(torch.equal(model(IDS), before) for model in pair)


def test_a_modules_own_eval_is_called_and_undone():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -0.1 if mode else 0.1
            return super().train(mode)

    actual, expected = plain_pair()
    actual.body[0].__class__ = Merging
    assert lc.check_model(actual, expected).module == "body.0"
    assert actual.body[0].training
    assert torch.equal(actual.body[0].weight, expected.body[0].weight)


def test_a_model_that_overwrites_its_ids_fails():
    actual, expected = plain_pair()
    wrap(actual.table, lambda forward, ids: [forward(ids.clone()), ids.zero_()][0])
    result = lc.check_model(actual, expected, inputs=(ids := IDS.clone()))
    assert (result.passed, result.causes[0].kind) == (False, "overwrites")
    assert torch.equal(ids, IDS)


@pytest.mark.slow
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checkpointing_is_harmless_and_hides_no_gradient(use_reentrant, dtype):
    actual, expected = plain_pair(dtype)
    wrap(actual.body, lambda forward, hidden: checkpoint(forward, hidden, use_reentrant=use_reentrant))
    assert lc.check_model(actual, expected, probes="backward")
    on_output(actual.body[1], lambda y: 2 * y - y.detach())
    assert lc.check_model(actual, expected, probes="backward").module in ("body", "body.1")


def test_a_weight_that_is_computed_from_others_passes():
    actual, expected = plain_pair()
    nn.utils.parametrizations.weight_norm(actual.body[0])
    assert lc.check_model(actual, expected)


def test_a_few_rescaled_channels_pass_if_the_next_layer_makes_up_for_them():
    expected = tiny_model("llama")
    actual = cast(expected, torch.float32)
    mlp, factors = actual.model.layers[0].mlp, torch.tensor([0.5, 0.25, 0.125])
    mlp.up_proj.weight.data[:3] *= factors[:, None]
    assert lc.check_model(actual, expected, probes="short").module == "model.layers.0.mlp.up_proj"
    mlp.down_proj.weight.data[:, :3] /= factors
    assert lc.check_model(actual, expected, probes="short")


@pytest.mark.slow
def test_a_wrapper_that_hands_keywords_on_gets_positions_and_labels():
    class Wrapper(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask=None, **others):
            return self.model(input_ids, attention_mask=attention_mask, **others)

    expected = tiny_model("gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    actual = Wrapper(copy.deepcopy(expected))
    assert lc.check_model(actual, expected, probes="padded")
    actual.model.loss_function = lambda *given, **named: 1.1 * expected.loss_function(*given, **named)
    assert not lc.check_convergence(actual, expected, steps=1)


def test_only_the_users_inputs_are_run_when_there_are_no_probes():
    actual, expected = plain_pair(torch.bfloat16)
    shapes = set()
    for model in (actual, expected):
        model.register_forward_pre_hook(lambda _, given: shapes.add(given[0].shape))
    assert lc.check_model(actual, expected, inputs=IDS, probes=[])
    assert shapes == {IDS.shape}


def test_a_long_probe_is_judged_at_fewer_tokens_to_keep_within_the_limit():
    expected = tiny_model("mistral", sliding_window=200)
    actual, options = cast(expected, torch.bfloat16), {"probes": "long", "activation_limit": 3 << 20}
    result = lc.check_model(actual, expected, **options)
    assert result.passed
    assert 16 <= result.probes[0].tokens < 150
    actual.config.sliding_window = 201
    result = lc.check_model(actual, expected, **options)
    assert (result.module, result.position) == ("model.layers.0.self_attn", 200)
    with pytest.raises(lc.InputError, match="activation_limit"):
        lc.check_model(actual, expected, activation_limit=10_000)
