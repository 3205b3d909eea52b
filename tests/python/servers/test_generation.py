"""The generating path, against a reference and against the server itself."""

import copy
import itertools
import json
from types import SimpleNamespace

import pytest
import torch

import logitcheck as lc
from support.commands import run
from support.model_like import failed_gates, kinds, noisy
from support.replies import TOKENIZER, TOKENS, VOCABULARY, model
from support.stand_ins import serving

pytest.importorskip("urllib3")

PROMPTS = [TOKENS[:3], TOKENS[5:15], TOKENS[20:22]]
_ASKED = itertools.count()


def with_noise(size, seed=1):
    """The same for a row however long the sequence is."""
    noise = noisy(torch.zeros(128, 300), size, seed)
    return lambda tokens: model(tokens) + noise[: len(tokens)]


def generated(forward, choose=torch.argmax, **options):
    with serving("sglang", forward, choose=choose) as stand_in:
        return lc.check_generation(lc.Server(stand_in.url), model, PROMPTS, max_tokens=50, **options)


def test_divergences_from_rounding_are_near_ties_and_the_check_goes_on_past_them():
    result = generated(with_noise(0.06), decode=lambda token: f"w{token}")
    assert (result.passed, result.errors, result.comparison.tokens) == (True, [], 150)
    found = []
    for index, (prompt, new) in enumerate(zip(PROMPTS, result.generated, strict=True)):
        for position, token in enumerate(new, len(prompt) - 1):
            row = model(prompt + new)[position]
            if row.argmax() != token:
                found.append((index, position, token, pytest.approx(float(row.max() - row[token]), abs=1e-5)))
    assert [(tie.prompt, tie.position, tie.token, tie.gap) for tie in result.near_ties] == found != []
    assert f'"w{found[0][2]}"' in str(result)
    assert json.loads(json.dumps(result.to_dict()))["divergences"][0]["is_near_tie"]
    assert failed_gates(generated(with_noise(0.06), tie_margin=1e-4)) == {"wrong_tokens"}


def test_the_report_spells_tokens_with_the_servers_tokenizer():
    with serving("sglang", model, choose=lambda row: row.topk(2).indices[1]) as stand_in:
        server, skip = lc.Server(stand_in.url, tokenizer=TOKENIZER), "tokenizer"
        wrong = lc.check_generation(server, model, PROMPTS[:1], max_tokens=2, skip=skip).errors[0]
    assert wrong.text == TOKENIZER.decode([wrong.token])


def test_a_fault_in_decoding_gives_errors_at_its_true_positions():
    def forgetful(tokens):
        return torch.cat([model(tokens)[:30], with_noise(2)(tokens)[30:]])

    result = generated(forgetful)
    assert "wrong_tokens" in failed_gates(result)
    assert min(error.position for error in result.errors) >= 30
    assert "position 30" in result.causes[0].message


def test_right_logprobs_do_not_excuse_a_sampler_that_is_not_greedy():
    result = generated(model, choose=lambda row: row.topk(2).indices[1])
    assert (failed_gates(result), kinds(result)) == ({"wrong_tokens"}, ["sampler"])


def test_a_near_tie_does_not_excuse_a_choice_against_the_servers_own_logprobs():
    def second_if_near(row):
        values, ids = row.topk(2)
        return ids[int(values[0] - values[1] < 0.2)]

    result = generated(model, choose=second_if_near)
    assert (failed_gates(result), kinds(result)) == ({"wrong_tokens"}, ["sampler"])
    assert max(error.gap for error in result.errors) < result.tie_margin


def test_a_baseline_sets_the_margin_of_a_tie():
    result = generated(with_noise(0.01), baseline=with_noise(0.01, seed=2))
    assert (result.passed, result.tie_margin < 0.1) == (True, True)
    assert not generated(with_noise(0.06), baseline=with_noise(0.01, seed=2))


@pytest.mark.parametrize("size", [0.01, 1])
def test_the_noise_floor_shows_what_load_does(size):
    def shaken_by_load(handler, body):
        stand_in = handler.server.stand_in
        if body and body.get("top_logprobs_num") == 1:
            stand_in.forward = with_noise(size, next(seeds))

    seeds = itertools.count()
    with serving("sglang", interfere=shaken_by_load) as stand_in:
        noise = lc.measure_noise(lc.Server(stand_in.url, concurrency=2), PROMPTS[:1], max_tokens=20)
    assert noise.runs["prefill"].max_kl == noise.runs["decode"].max_kl == 0
    assert noise.floor["mean_kl"] == max(run.mean_kl for run in noise.runs.values()) > 0
    assert noise.passed == (size < 1)
    assert noise.suggested_limits.mean_kl == pytest.approx(3 * (128 / 20) ** 0.25 * noise.floor["mean_kl"])
    assert "under load" in noise.tightest.where


def test_the_command_measures_the_noise_without_a_reference():
    with serving("vllm") as stand_in:
        outcome = run(
            "server", stand_in.url, "--prompt", TOKENIZER.decode(TOKENS), "--max-tokens", 16, "--json"
        )
        assert "need --reference" in run("server", stand_in.url, "--tie-margin", 1).refusal
    assert (outcome.status, len(outcome.json["runs"]), outcome.json["floor"]["max_kl"]) == (0, 4, 0)


@pytest.mark.parametrize("is_an_end", [False, True])
def test_a_server_may_stop_early_only_where_a_text_ends(is_an_end):
    def cut_short(handler, body):
        if body and "sampling_params" in body:
            body["sampling_params"]["max_new_tokens"] = 5

    with serving("sglang", interfere=cut_short) as stand_in:
        server = lc.Server(stand_in.url)
        last = int(server.generate(PROMPTS[0], 5).targets[-1])

        def reference(tokens):
            return model(tokens)

        reference.generation_config = SimpleNamespace(eos_token_id=[last] if is_an_end else None)
        result = lc.check_generation(server, reference, PROMPTS[:1], max_tokens=30)
        assert result.status == ("passed" if is_an_end else "incomplete")
        assert any("only 5 of 30 tokens" in gap for gap in result.unseen) != is_an_end
        assert lc.check_generation(server, reference, PROMPTS[:1], max_tokens=30, skip="length")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_wrong", "causes"),
    [
        (lambda body: "cache_salt" not in body, {"prefix_cache"}),
        (lambda body: "prompt_logprobs" not in body, {"decode"}),
        (lambda body: True, set()),
        (lambda body: body["prompt"] == PROMPTS[1] and next(_ASKED) == 0, set()),
    ],
    ids=["an adapter on the base model's cache", "old weights in decoding", "wrong weights", "only once"],
)
def test_experiments_part_the_causes(is_wrong, causes):
    def choose_weights(handler, body):
        if handler.path == "/v1/completions":
            handler.server.stand_in.forward = with_noise(1) if is_wrong(body) else model

    with serving("vllm", interfere=choose_weights) as stand_in:
        result = lc.check_generation(lc.Server(stand_in.url), model, PROMPTS, max_tokens=20)
    assert (result.status, {"prefix_cache", "decode"} & {*kinds(result)}) == ("failed", causes)


def tiny_mistral(**settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(**sizes, **heads, initializer_range=0.2, **settings)
    return transformers.MistralForCausalLM(config).eval()


def forward_of(module):
    return torch.no_grad()(lambda tokens: module(torch.tensor([tokens])).logits[0].float())


@pytest.mark.slow
def test_the_baseline_is_the_reference_at_the_servers_precision_and_the_reference_stays_as_it_was():
    reference = tiny_mistral()
    before, rounded = copy.deepcopy(reference.state_dict()), copy.deepcopy(reference)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    with serving("vllm", forward_of(rounded)) as stand_in:
        result = lc.check_generation(lc.Server(stand_in.url), reference, PROMPTS, max_tokens=20)
        finer = lc.check_generation(
            lc.Server(stand_in.url, dtype=torch.float16), reference, PROMPTS, max_tokens=20
        )
    floor = next(gate.value for gate in result.gates if gate.name == "baseline_mean_kl")
    assert (result.status, finer.status) == ("passed", "failed")
    assert floor == pytest.approx(result.comparison.mean_kl, rel=0.05)
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("served_window", "context", "most_taken", "status"),
    [
        (40, None, 999, "passed"),
        (41, None, 999, "failed"),
        (None, 40, 40, "passed"),
        (None, None, 50, "incomplete"),
    ],
)
def test_the_window_is_reached_if_the_server_can_reach_it(served_window, context, most_taken, status):
    def refuse_long(handler, body):
        is_long = handler.path == "/v1/completions" and len(body["prompt"]) > most_taken
        return is_long and handler.reply(400, {"error": "too long"})

    with serving(
        "vllm", forward_of(tiny_mistral(sliding_window=served_window)), interfere=refuse_long
    ) as stand_in:
        stand_in.context = context
        server = lc.Server(stand_in.url, tokenizer=TOKENIZER)
        result = lc.check_generation(server, tiny_mistral(sliding_window=40), PROMPTS[:1], max_tokens=8)
    assert result.status == status, str(result)


@pytest.mark.slow
def test_a_doubled_bos_is_named():
    with serving("sglang") as stand_in:
        stand_in.tokenizer = SimpleNamespace(
            encode=lambda text: (ids := TOKENIZER.encode(text))[:1] + ids, decode=TOKENIZER.decode
        )
        server, prompts = lc.Server(stand_in.url, tokenizer=TOKENIZER), [TOKENIZER.decode(TOKENS)]
        result = lc.check_generation(server, model, prompts, max_tokens=4)
        assert lc.check_generation(server, model, prompts, max_tokens=4, skip="tokenizer")
    assert (result.status, "BOS that is added twice" in result.causes[0].message) == ("failed", True)


@pytest.mark.slow
def test_a_token_that_ollama_drops_ends_the_text_before_it():
    def drop_sixth(handler, body):
        if handler.path != "/api/generate":
            return False
        status, reply = handler.server.stand_in.answer(handler.path, body)
        reply["eval_count"] = len(reply["logprobs"])
        del reply["logprobs"][5:6]
        return handler.reply(status, reply)

    with serving("ollama", interfere=drop_sixth) as stand_in:
        server = lc.Server(stand_in.url, tokenizer=TOKENIZER)
        result = lc.check_generation(server, model, PROMPTS[:1], max_tokens=16)
    assert (result.status, len(result.generated[0])) == ("incomplete", 4)


def test_padding_is_no_part_of_a_prompt(tmp_path):
    ids = torch.tensor([[0] * 4 + TOKENS[:3], TOKENS[5:8] + [0] * 4])
    batch = {"input_ids": ids, "attention_mask": torch.tensor([[0] * 4 + [1] * 3, [1] * 3 + [0] * 4])}
    with serving("sglang") as stand_in:
        server = lc.Server(stand_in.url)
        padded, plain = (
            lc.check_generation(server, model, one, max_tokens=4)
            for one in (batch, [TOKENS[:3], TOKENS[5:8]])
        )
        assert (padded.passed, padded.generated) == (True, plain.generated)
        with pytest.raises(lc.InputError, match="looks like padding"):
            lc.check_generation(server, model, ids)
    for prompts in (batch, ids):
        with pytest.raises(lc.InputError, match="not token ids"):
            lc.record_golden(tmp_path / "golden.safetensors", model, TOKENIZER, prompts)
