"""What is particular to llama.cpp's own programs. test_engines.py has what all engines share."""

import re
from functools import partial

import numpy as np
import pytest
import torch

import logitcheck as lc
from logitcheck.formats.llama_cpp import BaseFile
from logitcheck.ops.quantized import QuantizedLogprobs
from logitcheck.runners.models.prompts import LONG_PROMPT
from support.commands import run
from support.real_servers import MODEL, call, llama_server

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]

KEY = "sk-for-this-test"


@pytest.fixture(scope="module")
def f16(gguf):
    with llama_server(gguf("F16"), "--api-key", KEY) as url:
        yield url


def test_the_f16_model_passes_against_transformers(f16, truth, tokenizer):
    tokens, logits = truth
    server = lc.Server(f16, api_key=KEY, tokenizer=tokenizer)
    top = server.score(tokens)
    assert (server.api, server.model, top.shape) == ("llama.cpp", "F16.gguf", (len(tokens) - 1, 20))
    assert top.target_known.all()
    lc.assert_logits_close(top, logits, profile="float16")


@pytest.mark.parametrize("mistake", ["rotary base", "unpermuted"])
def test_a_wrong_conversion_fails(gguf, truth, mistake):
    tokens, logits = truth
    with llama_server(gguf(mistake)) as url:
        result = lc.compare(lc.Server(url).score(tokens[:21]), logits[:20])
    assert not result
    assert result.kl[0] < 1e-4  # neither mistake touches a token that attends only to itself


def test_the_server_refuses_in_one_sentence(f16):
    for options, tokens, message in [
        ({"api_key": "wrong"}, [1, 2], "refused the API key"),
        ({"model": "other"}, [1, 2], "no model 'other', only F16.gguf"),
        ({}, [60000, 2], "Prompt contains invalid tokens"),
        ({}, [5] * 600, "exceeds the available context size"),
    ]:
        with pytest.raises(lc.InputError, match=message):
            lc.Server(f16, **{"api_key": KEY} | options).score(tokens, start=len(tokens) - 2)
    with pytest.raises(lc.InputError, match="another tokenizer"):
        lc.Server(f16, api_key=KEY).check_tokenizer([464, 3139, 286, 4881, 318], "The capital of France is")


def test_what_it_generates_passes_although_it_skips_pieces_of_characters(f16, reference):
    prompts = ["The capital of France is", "東京は日本の首都です。東京は日本の首"]
    server = lc.Server(f16, api_key=KEY, dtype=torch.float16)
    result = lc.check_generation(server, reference, prompts, max_tokens=10)
    assert result, str(result)
    assert (result.comparison.blank_rows > 0, result.comparison.tokens + result.comparison.blank_rows) == (
        True,
        20,
    )


@pytest.mark.parametrize(("flags", "has_baseline"), [([], True), (["--profile", "float16"], False)])
def test_the_command_makes_a_baseline_unless_it_is_given_limits(f16, flags, has_baseline):
    options = ["--api-key", KEY, "--prompt", "Once upon", "--max-tokens", 6, "--json"]
    outcome = run("server", f16, "--reference", MODEL, *options, *flags)
    assert outcome.status == 0
    assert ("baseline_mean_kl" in {gate["name"] for gate in outcome.json["gates"]}) == has_baseline


def test_drafted_tokens_have_no_logprobs_and_the_result_says_so(gguf, reference):
    with llama_server(gguf("F16"), "--model-draft", gguf("F16"), "--spec-type", "draft-simple") as url:
        check = partial(lc.check_generation, lc.Server(url), reference, ["1, 2, 3, 4, 5,"], max_tokens=12)
        result, accepted = check(), check(limits=lc.Limits(compared_values=0))
    assert (result.status, accepted.status) == ("incomplete", "passed"), str(result)
    assert "speculative decoding" in result.headline


@pytest.fixture(scope="module")
def perplexity(gguf, tmp_path_factory):
    """`perplexity(name, ...)` runs llama-perplexity on four chunks, and `.base(name)` is its base file."""
    folder = tmp_path_factory.mktemp("base")
    (folder / "text.txt").write_text(LONG_PROMPT)

    def perplexity(name, *arguments):
        options = ["--file", folder / "text.txt", "--ctx-size", 64, "--chunks", 4, "--threads", 1]
        return call("llama-perplexity", "--model", gguf(name), *options, *arguments)

    def base(name):
        if not (path := folder / f"{name}.kld").exists():
            perplexity(name, "--kl-divergence-base", path)
        return path

    perplexity.base = base
    return perplexity


def test_rank_agrees_with_llama_perplexity(perplexity):
    names, base = ["Q4_0", "Q8_0"], perplexity.base("F16")
    outcome = run("rank", *map(perplexity.base, names), "--names", *names, "--reference", base, "--json")
    assert [found["name"] for found in outcome.json["candidates"]] == ["Q8_0", "Q4_0"]
    assert (outcome.status, outcome.json["tokens"], outcome.json["ties"]) == (0, 124, [])
    for ours in outcome.json["candidates"]:
        printed = perplexity(ours["name"], "--kl-divergence-base", base, "--kl-divergence")
        theirs = {
            name: float(re.search(rf"{re.escape(name)} *: *([\d.]+)", printed)[1])
            for name in ("Mean    KLD", "Mean PPL(Q)", "Same top p")
        }
        # Its sum takes half a code's step at first order, and leaves out the ids below the floor.
        stored = [
            QuantizedLogprobs(*BaseFile.open(path).rows(0, 124).read())
            for path in (base, perplexity.base(ours["name"]))
        ]
        logprobs = [rows.nearest_to(rows.floors).double() for rows in stored]
        masses = [each.exp().masked_fill(logprobs[0] <= -16, 0).sum() / 124 for each in logprobs]
        rounding = 8 / 65535 + abs(float(masses[0] - masses[1]))
        assert ours["mean_kl"] == pytest.approx(theirs["Mean    KLD"], abs=rounding)
        assert ours["perplexity"] == pytest.approx(theirs["Mean PPL(Q)"], rel=1e-3)
        assert 100 * ours["top1_agreement"] == pytest.approx(theirs["Same top p"], abs=0.01)


def test_rank_orders_running_servers_and_a_model(gguf, perplexity):
    with llama_server(gguf("Q4_0")) as q4, llama_server(gguf("Q8_0")) as q8:
        outcome = run("rank", q4, q8, MODEL, "--reference", perplexity.base("F16"), "--chunks", 1, "--json")
    assert [found["name"] for found in outcome.json["candidates"]] == [MODEL, q8, q4]


def test_the_floor_of_a_real_base_file_is_not_blamed(perplexity, reference, tokenizer, tmp_path):
    tokens = torch.tensor(tokenizer.encode(LONG_PROMPT)[:256]).reshape(4, 64)
    with torch.no_grad():
        np.save(tmp_path / "logits.npy", reference(tokens).logits[:, 32:-1])
    outcome = run("compare", tmp_path / "logits.npy", perplexity.base("F16"), "--json")
    assert (outcome.status, outcome.json["mean_kl"] < 1e-5) == (0, True)


def test_its_raw_logits_are_those_of_the_last_position(gguf, truth, tokenizer, tmp_path):
    tokens, logits = truth
    options = ["--save-logits", "--logits-output-dir", tmp_path, "--threads", 1]
    call("llama-debug", "--model", gguf("F16"), "--prompt", tokenizer.decode(tokens[:5]), *options)
    for row, status in ((4, 0), (3, 1)):
        logits[row].numpy().tofile(tmp_path / "pytorch.bin")
        files = tmp_path / "llamacpp-F16.bin", tmp_path / "pytorch.bin"
        assert run("compare", *files, "--profile", "float16").status == status
