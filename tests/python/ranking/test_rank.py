"""Ranking candidates against one reference."""

import json
import math
from collections import UserDict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import logitcheck as lc
from logitcheck.checks.rank import intervals
from logitcheck.checks.rank.text import TextChunks
from support.base_files import write_base_file
from support.commands import run
from support.model_like import noisy, true_kl
from support.replies import TOKENIZER, model
from support.stand_ins import serving

SEQUENCES = torch.randint(1, 299, (8, 32), generator=torch.Generator().manual_seed(0)).tolist()


def with_noise(size, seed=1):
    return lambda tokens: noisy(model(tokens), size, seed + tokens[0])


def test_the_figures_are_those_of_float64_and_the_reference_runs_once():
    calls = []

    def reference(tokens):
        calls.append(tokens)
        return model(tokens)

    candidates = {"far": with_noise(0.5), "near": with_noise(0.05), "twin": with_noise(0.05, seed=1000)}
    result = lc.rank(candidates, reference, iter(SEQUENCES))
    assert (calls, result.passed, result.is_lower_bound, result.tokens) == (SEQUENCES, True, False, 248)
    assert (result.candidates[2].name, [*map(set, result.ties)]) == ("far", [{"near", "twin"}])
    assert "cannot tell" in str(result)
    expected, targets = (
        torch.cat([model(ids)[:-1] for ids in SEQUENCES]),
        torch.tensor(SEQUENCES)[:, 1:].flatten(),
    )
    for standing in result.candidates:
        actual = torch.cat([candidates[standing.name](ids)[:-1] for ids in SEQUENCES])
        kl = true_kl(expected, actual)
        assert standing.interval[0] < standing.mean_kl == pytest.approx(float(kl.mean()), rel=1e-4)
        assert standing.p99_kl == pytest.approx(float(kl.sort().values[-3]), rel=1e-4)
        assert standing.top1_agreement == float((actual.argmax(-1) == expected.argmax(-1)).double().mean())
        loss = torch.nn.functional.cross_entropy(actual.double(), targets)
        assert standing.perplexity == pytest.approx(float(loss.exp()), rel=1e-5)
    assert json.loads(json.dumps(result.to_dict()))["candidates"][2]["name"] == "far"


@pytest.mark.parametrize("sequences", [4, 30])
def test_the_interval_holds_although_a_sequences_tokens_go_together(sequences):
    generator, hits, false_differences = np.random.default_rng(0), 0, 0
    starts = intervals.independent_groups([50] * sequences)

    def draw():
        return (generator.gamma(4, 1 / 4, (sequences, 1)) * generator.exponential(1, (sequences, 50))).ravel()

    for _ in range(1000):
        low, high = intervals.positive_interval(draw(), starts)
        hits += low < 1 < high
        false_differences += intervals.differ(draw(), draw(), starts)
    assert 920 <= hits <= 980
    assert false_differences <= 70


def test_limits_and_broken_rows_name_the_candidate():
    candidates = {"near": with_noise(0.05), "far": with_noise(0.5)}
    kept = lc.rank(candidates, model, SEQUENCES, limits=lc.Limits(mean_kl=1))
    assert kept.headline == "PASSED: every candidate keeps the limits. Nearest to the reference: near"
    assert lc.rank(candidates, model, SEQUENCES, limits=lc.Limits(mean_kl=0.01)).headline.endswith("for far")
    broken = lc.rank({"nan": lambda ids: model(ids) * math.nan, **candidates}, model, SEQUENCES[:2])
    assert (broken.passed, broken.candidates[-1].name, broken.ties) == (False, "nan", [])
    assert "fewer than 4 sequences" in broken.warnings[0]


def test_the_reference_itself_is_no_candidate(tmp_path):
    """As when a model is quantised in place."""
    result = lc.rank({"int4": model}, model, SEQUENCES, limits=lc.Limits(mean_kl=0.01))
    assert (result.status, "int4 is the reference itself" in result.headline) == ("incomplete", True)
    base = write_base_file(tmp_path / "base.kld", SEQUENCES, map(model, SEQUENCES))
    assert lc.rank({"int4": f"{tmp_path}/./base.kld"}, base).status == "incomplete"


@pytest.mark.parametrize(
    ("candidate", "sequences", "message"),
    [
        (with_noise(1), ["1874"], "token ids, not text"),
        (with_noise(1), SEQUENCES[0], "one list of whole numbers"),
        (with_noise(1), [[1.5, 2.5]], "one list of whole numbers"),
        (with_noise(1), [[5, 6, 0, 0, 0, 0], [0, 2, 3, 4, 5, 6]], "ends with token 0 4 times"),
        (with_noise(1), [[1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 5, 6]], "sequence 1 starts with token 0"),
        (with_noise(1), {"ids": SEQUENCES}, "must hold input_ids"),
        (with_noise(1), {"input_ids": [[1, 2, 3]], "attention_mask": [[1, 1]]}, "shape of input_ids"),
        (with_noise(1), {"input_ids": [[1, 2, 3]], "attention_mask": [[1, 1, 2]]}, "only 0 and 1"),
        (with_noise(1), None, "give sequences"),
        ("model.gguf", SEQUENCES, "int4 is a path"),
        (object(), SEQUENCES, "int4 must be a module"),
    ],
)
def test_a_wrong_argument_is_named(candidate, sequences, message):
    with pytest.raises(lc.InputError, match=message):
        lc.rank({"int4": candidate}, model, sequences)


def test_sequences_may_be_arrays_of_any_integers():
    forms = SEQUENCES, np.array(SEQUENCES, np.uint16), torch.tensor(SEQUENCES), map(iter, SEQUENCES)
    assert len({lc.rank({"far": with_noise(1)}, model, one).candidates[0].mean_kl for one in forms}) == 1


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_what_a_mask_hides_is_not_scored(form):
    texts, candidates = [SEQUENCES[0][:9], SEQUENCES[1][:4], SEQUENCES[2][:7]], {"far": with_noise(1)}
    ids = [texts[0], [0] * 5 + texts[1], texts[2] + [0] * 2]
    masks = [[int(token > 0) for token in row] for row in ids]
    batch = UserDict(input_ids=form(ids), attention_mask=form(masks))
    singly = [{name: rows[index] for name, rows in batch.items()} for index in range(3)]
    expected = lc.rank(candidates, model, texts)
    for padded in (batch, singly):
        result = lc.rank(candidates, model, padded)
        assert (result.tokens, result.candidates) == (17, expected.candidates)


def test_a_repeated_token_is_padding_if_the_model_says_so_and_no_mask_denies_it():
    reference, candidates = partial(model), {"far": with_noise(1)}
    reference.config = SimpleNamespace(pad_token_id=None, eos_token_id=[7])
    assert lc.rank(candidates, reference, [[7, 3, 9, 4, 7], [1, 9, 9, 9, 9]]).tokens == 8
    with pytest.raises(lc.InputError, match="looks like padding"):
        lc.rank(candidates, reference, [[1, 7, 2, 7, 7]])
    assert (
        lc.rank(candidates, reference, {"input_ids": [1, 7, 2, 7, 7], "attention_mask": [1] * 5}).tokens == 4
    )


def test_a_server_is_not_favoured_for_showing_less(tmp_path):
    (tmp_path / "text.txt").write_text(TOKENIZER.decode([token for ids in SEQUENCES for token in ids]))
    with serving("sglang", with_noise(0.1)) as served, serving("sglang") as exact:
        result = lc.rank(
            {"served": lc.Server(served.url), "whole": with_noise(0.1)}, model, SEQUENCES, top_k=2
        )
        options = ["--text", tmp_path / "text.txt", "--context", 32, "--plot", tmp_path / "rank.png"]
        outcome = run("rank", served.url, f"{exact.url}#tiny", "--reference", exact.url, *options, "--json")
        assert (
            "no model 'other'"
            in run("rank", f"{served.url}#other", "--reference", exact.url, *options).refusal
        )
        served.tokenizer = SimpleNamespace(decode=lambda tokens: "quite another text")
        assert "another tokenizer" in run("rank", served.url, "--reference", exact.url, *options).refusal
    assert result.is_lower_bound
    assert result.candidates[0].mean_kl == pytest.approx(result.candidates[1].mean_kl, rel=0.05)
    assert [found["name"] for found in outcome.json["candidates"]] == [f"{exact.url}#tiny", served.url]
    assert (outcome.json["tokens"], (tmp_path / "rank.png").read_bytes()[1:4]) == (248, b"PNG")


def test_stored_files_bring_the_tokens_and_decide_the_positions(tmp_path):
    base = write_base_file(tmp_path / "base.kld", SEQUENCES, map(model, SEQUENCES))
    texts = [*map(TOKENIZER.decode, SEQUENCES)]
    for name, size in (("far.jsonl", 0.5), ("near.safetensors", 0.05)):
        lc.record_golden(tmp_path / name, with_noise(size), TOKENIZER, texts)
    files = [tmp_path / "far.jsonl", tmp_path / "near.safetensors"]
    found = run("rank", *files, "--names", "far", "near", "--reference", base, "--json").json
    assert ([each["name"] for each in found["candidates"]], found["tokens"]) == (["near", "far"], 8 * 15)
    assert found["candidates"][0]["perplexity"] is None  # a fingerprint lacks the unlikely targets
    assert "either a stored file" in run("rank", *files, "--reference", base, "--text", base).refusal
    for prompts, message in ((texts[::-1], "other tokens"), (texts[:3], "no record 3")):
        lc.record_golden(files[1], model, TOKENIZER, prompts)
        assert message in run("rank", *files, "--reference", base).refusal


def test_a_long_text_is_cut_as_if_it_were_tokenized_whole(tmp_path):
    tokens = [token % 290 + 5 for token in range(20_000)]
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TOKENIZER.decode(tokens).encode() + b"\r\n\r\n")
    chunks = list(TextChunks(tmp_path / "text", lambda text: [1, *TOKENIZER.encode(text), 2], 300, None))
    assert ({chunk[0] for chunk in chunks}, {len(chunk) for chunk in chunks[:-1]}) == ({1}, {300})
    assert [token for chunk in chunks for token in chunk[1:]] == tokens
    assert list(TextChunks(tmp_path / "text", TOKENIZER.encode, 3, 2)) == [tokens[:3], tokens[3:6]]
    for content, message in ((b" w1\n", "fewer than 2 tokens"), (b"caf\xe9", "not UTF-8")):
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(lc.InputError, match=message):
            TextChunks(tmp_path / "text", TOKENIZER.encode, 300, None)
