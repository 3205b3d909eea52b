"""Logits as people have them: other frameworks, other float types, and the outputs of models."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import logitcheck as lc
from support.model_like import model_like, noisy, true_kl

EXPECTED = model_like(2, 16, 300)
ACTUAL = noisy(EXPECTED, 0.1)

FORMS = {
    "numpy": (lambda x: x.numpy(), torch.float32),
    "numpy, reversed": (lambda x: x.flip(-1).numpy()[..., ::-1], torch.float32),
    "numpy shards": (lambda x: np.split(x.numpy(), 3, -1), torch.float32),
    "numpy float64": (lambda x: x.double().numpy(), torch.float32),
    "jax": (lambda x: jnp.asarray(x.numpy()), torch.float32),
    "jax bfloat16": (lambda x: jnp.asarray(x.numpy(), jnp.bfloat16), torch.bfloat16),
    "jax float8": (lambda x: jnp.asarray(x.numpy(), jnp.float8_e4m3fn), torch.float8_e4m3fn),
    "float64": (lambda x: x.double().requires_grad_(), torch.float32),
    "float64 far from 0": (lambda x: x.double() + 1e9, torch.float32),
    "float8": (lambda x: x.to(torch.float8_e5m2), torch.float8_e5m2),
    "output": (lambda x: transformers.modeling_outputs.CausalLMOutput(loss=x.sum(), logits=x), torch.float32),
    "dict": (lambda x: {"logits": x}, torch.float32),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_kl_of_its_values(name):
    form, dtype = FORMS[name]
    values = ACTUAL.to(dtype).float()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = lc.compare(form(ACTUAL), EXPECTED, mask=jnp.ones((2, 16)), targets=jnp.zeros((2, 16), int))
    torch.testing.assert_close(result.kl.double(), true_kl(EXPECTED, values), rtol=1e-3, atol=0)
    stored = lc.compare(lc.fingerprint(form(ACTUAL)), values, profile="float32")
    assert stored.passed
    for said in (result, stored):
        assert ("actual was rounded from float64" in str(said)) == ("float64" in name)


@pytest.mark.parametrize("logits", [EXPECTED.numpy(), EXPECTED.double(), {"logits": EXPECTED}])
def test_the_operators_keep_their_type_error(logits):
    with pytest.raises(TypeError):
        lc.entropy(logits)


def test_a_side_can_state_the_precision_it_was_computed_in():
    upcast = EXPECTED.bfloat16().float()
    assert 'profile="bfloat16"' in str(lc.compare(upcast, EXPECTED))
    assert lc.compare(upcast, EXPECTED, dtypes={"actual": torch.bfloat16}).profile == "bfloat16"
    assert lc.compare(lc.fingerprint(upcast, dtype="bfloat16"), EXPECTED)
    with pytest.raises(ValueError, match="the sides are actual, expected"):
        lc.compare(upcast, EXPECTED, dtypes={"baseline": "bfloat16"})
    with pytest.raises(ValueError, match="one of float32"):
        lc.compare(upcast, EXPECTED, dtypes={"actual": "int4"})


@pytest.fixture(scope="module")
def generate():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=200, initializer_range=0.6, eos_token_id=None, **sizes)
    )

    def call(**options):
        """The output of 12 steps after 4 tokens, and the logits of one pass over the same text."""
        prompts = torch.arange(12).view(3, 4)
        output = model.generate(prompts, max_new_tokens=12, return_dict_in_generate=True, **options)
        return output, model(output.sequences).logits[:, 3:-1].detach()

    return call


@pytest.mark.parametrize("kept", ["output_scores", "output_logits"])
def test_the_steps_of_generate_are_positions(generate, kept):
    output, logits = generate(**{kept: True})
    assert lc.compare(output, logits)
    assert lc.compare(lc.fingerprint(output), logits)
    tokens = output.sequences[:, 4:]
    truth = logits.double().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    torch.testing.assert_close(lc.logprobs(output, tokens).double(), truth, atol=1e-4, rtol=0)


def test_an_output_of_generate_without_logits_says_what_to_ask_for(generate):
    with pytest.raises(ValueError, match="output_logits=True"):
        lc.fingerprint(generate()[0])
