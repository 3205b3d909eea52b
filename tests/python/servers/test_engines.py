"""Scoring, generation and the noise check on the real vLLM, SGLang, llama.cpp and Ollama.

A server takes long to start, so most faults are planted on the reference's side.
"""

import copy
import json
import urllib.request
from contextlib import contextmanager

import pytest
import torch

import logitcheck as lc
from logitcheck.checks.generation.baseline import in_dtype
from logitcheck.formats.side import look_up
from logitcheck.runners.models.loading import load_tokenizer
from logitcheck.runners.models.prompts import LONG_PROMPT
from support.commands import run
from support.model_like import failed_gates, kinds
from support.real_servers import MODEL, llama_server, ollama, sglang_server, vllm_server

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]

STORY = "The lighthouse on Skerry Point was built in 1874, and its first keeper"
COUNTING = "one, two, one, two, one, two, one, two, one, two,"  # which a penalty would end
ADMIN_KEY = "for-this-test"
PENALTIES = {"presence_penalty": 2.0, "frequency_penalty": 2.0}


def post(url, path, key=None, **body):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
        return reply.read().decode()


def logits_of(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens])).logits[0, :-1]


def rebuilt(reference, class_name=None, **settings):
    """The same weights under another config."""
    import transformers

    kind = getattr(transformers, class_name or type(reference).__name__)
    config = kind.config_class(**reference.config.to_dict() | settings)
    return kind.from_pretrained(MODEL, config=config, dtype=torch.float32)


def edited_tokenizer(tokenizer, folder, edit):
    tokenizer.save_pretrained(folder)
    content = json.loads((folder / "tokenizer.json").read_text())
    edit(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return load_tokenizer(str(folder))


class EveryEngine:
    api: str
    also_fails = frozenset()  # where the merges differ

    def test_it_scores_as_transformers_does(self, url, truth, reference, tokenizer):
        (tokens, logits), server = truth, lc.Server(url, tokenizer=tokenizer)
        top, baseline = server.score(tokens), in_dtype(reference, torch.bfloat16)(tokens)[0, :-1]
        result = lc.compare(top, logits, baseline=baseline, compared_values=0.8)
        assert (server.api, result.passed) == (self.api, True), str(result)
        assert (result.blank_rows > 0) == (self.api == "ollama")  # no text ends inside a character
        assert not lc.compare(top, logits / 0.9, baseline=baseline / 0.9, compared_values=0.8)
        late = server.score(tokens, 5, start=len(tokens) - 3)
        assert (late.shape, late.targets.tolist()) == ((2, 5), tokens[-2:])

    def test_what_it_generates_passes(self, url):
        outcome = run("server", url, "--reference", MODEL, "--max-tokens", 8, "--json")
        gates = {gate["name"] for gate in outcome.json["gates"]}
        assert outcome.status == 0, (outcome.json["unseen"], outcome.json["gates"])
        assert {"baseline_mean_kl", "tokenizer_differences", "chat_template_differences"} <= gates

    def test_its_own_penalties_are_turned_off(self, url, tokenizer):
        top = lc.Server(url, tokenizer=tokenizer).generate(tokenizer.encode(COUNTING), 12)
        assert tokenizer.decode(top.targets) == " one, two," * 3

    def test_it_is_within_its_own_noise(self, url, tokenizer):
        noise = lc.measure_noise(
            lc.Server(url, tokenizer=tokenizer, concurrency=2), ["Once upon"], max_tokens=6
        )
        assert noise, str(noise)

    def test_half_the_rotary_base_fails_and_neither_cache_nor_decoding_is_blamed(self, url, reference):
        wrong = rebuilt(reference, rope_parameters={"rope_type": "default", "rope_theta": 5e4})
        result = lc.check_generation(lc.Server(url), wrong, max_tokens=8, skip=["tokenizer", "chat_template"])
        assert (result.status, {"decode", "prefix_cache"} & {*kinds(result)}) == ("failed", set()), str(
            result
        )

    def test_other_merges_fail(self, url, reference, tokenizer, tmp_path):
        other = edited_tokenizer(
            tokenizer, tmp_path, lambda file: file["model"]["merges"].remove(["ĠFr", "ance"])
        )
        result = lc.check_generation(lc.Server(url, tokenizer=other), reference, ["Once upon"], max_tokens=2)
        assert (failed_gates(result), kinds(result)[0]) == (
            {"tokenizer_differences"} | self.also_fails,
            "tokenizer",
        )
        assert "The capital of France" in str(result)

    def test_another_chat_template_fails(self, url, reference, tokenizer):
        other = copy.deepcopy(tokenizer)
        other.chat_template = tokenizer.chat_template.replace(
            "'<|im_start|>assistant\n'", "'<|im_start|>assistant'"
        )
        server = lc.Server(url, tokenizer=other)
        result = lc.check_generation(server, reference, ["Once upon"], max_tokens=2, skip="tokenizer")
        assert (failed_gates(result), kinds(result)) == ({"chat_template_differences"}, ["chat_template"])


class TakingIds(EveryEngine):
    def test_another_vocabulary_is_refused_and_the_server_lives(self, url, reference):
        server = lc.Server(url, tokenizer=load_tokenizer("distilbert/distilgpt2"))
        for prompt in ("The capital of France is", "Hello there, my old friend <|endoftext|>"):
            with pytest.raises(lc.InputError, match="another tokenizer"):
                lc.check_generation(server, reference, [prompt])
        for api in (self.api, "openai"):
            with pytest.raises(lc.InputError):
                lc.Server(url, api=api).score([504, 50250, 504])
        assert len(lc.Server(url).score([504, 3575])) == 1


class TestVllm(TakingIds):
    api = "vllm"

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        with vllm_server(MODEL, override_generation_config=json.dumps(PENALTIES)) as url:
            yield url

    def test_a_window_that_the_server_ignores_is_reached(self, url, reference):
        windowed = rebuilt(reference, "MistralForCausalLM", sliding_window=64)
        result = lc.check_generation(lc.Server(url), windowed, [STORY], max_tokens=8)
        assert (result.status, result.comparison.worst[0].position > 64) == ("failed", True)
        assert lc.check_generation(lc.Server(url), windowed, [STORY], max_tokens=8, skip="window")

    def test_six_tokens_raise_no_false_alarm(self, url, reference, tokenizer):
        server, tokens = lc.Server(url), tokenizer.encode(LONG_PROMPT)
        for start in range(0, 72, 6):
            ids = tokens[start : start + 6]
            lc.assert_logits_close(server.score(ids), logits_of(reference, ids))

    def test_a_saved_stream_opens_and_characters_in_pieces_get_no_wrong_id(
        self, url, reference, tokenizer, tmp_path
    ):
        messages = [{"role": "user", "content": "Repeat: 東京！ é"}]  # noqa: RUF001
        options = {"temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 5}
        options |= {"return_token_ids": True, **dict.fromkeys(PENALTIES, 0)}
        whole = json.loads(post(url, "/v1/chat/completions", messages=messages, **options))
        prompt, (choice,) = whole["prompt_token_ids"], whole["choices"]
        assert "" in [step["token"] for step in choice["logprobs"]["content"]]
        top = lc.TopLogprobs.from_response(whole, tokenizer=tokenizer)
        lc.assert_logits_close(top, logits_of(reference, prompt + choice["token_ids"])[len(prompt) - 1 :])

        (tmp_path / "whole.json").write_text(json.dumps(whole))
        (tmp_path / "stream.bin").write_text(
            post(url, "/v1/chat/completions", messages=messages, stream=True, **options)
        )
        outcome = run(
            "compare", tmp_path / "stream.bin", tmp_path / "whole.json", "--tokenizer", MODEL, "--json"
        )
        assert (outcome.status, outcome.json["tokens"]) == (0, 8)


class TestSgLang(TakingIds):
    api = "sglang"

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        with sglang_server(
            MODEL, preferred_sampling_params=json.dumps(PENALTIES), admin_api_key=ADMIN_KEY
        ) as url:
            yield url

    def test_its_completions_spell_pieces_of_characters_in_latin_1(self, url, reference, tokenizer):
        tokens = tokenizer.encode("The capital of Japan is 東京. ± é")
        top = lc.Server(url, api="openai", tokenizer=tokenizer).score(tokens)
        by_id, is_told = lc.Server(url).score(tokens), top.ids >= 0
        named = look_up(top.ids, by_id.ids, by_id.logprobs)
        assert (top.logprobs[is_told] - named[is_told]).abs().max() < 1e-5
        assert is_told.float().mean() > 0.8
        lc.assert_logits_close(top, logits_of(reference, tokens))
        assert top.target_known.all()

    def test_a_prefix_cache_that_outlives_the_weights_is_named(self, url, reference, tokenizer, tmp_path):
        updated, server = rebuilt(reference), lc.Server(url, tokenizer=tokenizer)
        for layer in updated.model.layers:
            layer.self_attn.v_proj.weight.data *= 1.25
        copy.deepcopy(updated).bfloat16().save_pretrained(tmp_path)
        server.generate(tokenizer.encode(STORY), 8)
        with serving_weights(url, tmp_path):
            result = lc.check_generation(server, updated, [STORY], max_tokens=8)
        assert kinds(result)[:1] == ["prefix_cache"], str(result)


@contextmanager
def serving_weights(url, folder):
    post(url, "/update_weights_from_disk", ADMIN_KEY, model_path=str(folder), flush_cache=False)
    try:
        yield
    finally:
        post(url, "/update_weights_from_disk", ADMIN_KEY, model_path=MODEL)


class TestLlamaCpp(TakingIds):
    api = "llama.cpp"

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, gguf):
        with llama_server(gguf("F16"), "--presence-penalty", 2, "--frequency-penalty", 2) as url:
            yield url

    def test_its_saved_stream_opens(self, url, tokenizer):
        text = post(
            url,
            "/completion",
            prompt=STORY,
            n_predict=6,
            n_probs=5,
            temperature=0,
            stream=True,
            **dict.fromkeys(PENALTIES, 0),
        )
        top, asked = (
            lc.TopLogprobs.from_response(text),
            lc.Server(url).generate(tokenizer.encode(STORY), 6, 5),
        )
        lc.assert_logits_close(top, asked, profile="float16")

    def test_a_bos_that_the_reference_does_not_add_fails(self, gguf, reference):
        with llama_server(gguf("F16"), "--override-kv", "tokenizer.ggml.add_bos_token=bool:true") as url:
            result = lc.check_generation(lc.Server(url), reference, ["Once upon"], max_tokens=2)
        assert kinds(result)[0] == "tokenizer"
        assert "the server has '<|im_start|>' 'Once'" in result.causes[0].message


class TestOllama(EveryEngine):
    api, also_fails = "ollama", frozenset({"chat_template_differences"})  # it tells only counts

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, gguf, tmp_path_factory):
        system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
        turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
        lines = [f'SYSTEM "{system}"', f'TEMPLATE """{turns}<|im_start|>assistant\n"""']
        lines += [f"PARAMETER {name} {value}" for name, value in PENALTIES.items()]
        with ollama(gguf("F16"), tmp_path_factory.mktemp("ollama"), *lines) as url:
            yield url

    def test_a_text_that_it_cuts_otherwise_is_reported(self, url, reference, tokenizer):
        server, text = lc.Server(url, tokenizer=tokenizer), "Steps:\n\n1. Mix"
        result = lc.check_generation(server, reference, [text], max_tokens=2)
        assert (result.status, kinds(result)) == ("failed", ["tokenizer"])
        assert "follows the model's tokenizer.json" in " ".join(str(result).split())
        scored = lc.compare(server.score(tokens := tokenizer.encode(text)), logits_of(reference, tokens))
        assert (scored.status, "another number of tokens" in scored.notes[0]) == ("incomplete", True)

    def test_too_long_a_list_is_refused(self, url, tokenizer):
        with pytest.raises(lc.InputError, match="top_logprobs must be between 0 and 20"):
            lc.Server(url, tokenizer=tokenizer).score([504, 3575], 21)
