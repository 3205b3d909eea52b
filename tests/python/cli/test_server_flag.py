"""`--server` on `record` and `golden`."""

import shutil

import pytest

import logitcheck as lc
from support.commands import run
from support.model_like import noisy
from support.replies import TOKENIZER, TOKENS, Tokenizer, model
from support.stand_ins import serving

pytest.importorskip("urllib3")

KEY = "sk-0123456789abcdef"
PROMPTS = [TOKENIZER.decode(TOKENS[:30]), TOKENIZER.decode(TOKENS[30:])]


@pytest.mark.parametrize("name", ["golden.safetensors", "golden.jsonl.gz", "golden.jsonl"])
def test_a_recording_of_a_server_checks_a_model_or_a_server(tmp_path, name):
    golden = tmp_path / name
    with serving("vllm") as right, serving("sglang", lambda ids: model(ids) / 0.8) as wrong:
        recorded = run("record", "--server", right.url, "--api-key", KEY, "-o", golden, "--prompt", *PROMPTS)
        outcomes = [
            run("golden", "--golden-logits-path", golden, "--server", each.url) for each in (right, wrong)
        ]
    assert (recorded.status, "top 20 logprobs of 2 prompts, 41 tokens" in recorded.out) == (0, True)
    assert KEY.encode() not in golden.read_bytes()
    assert ([outcome.status for outcome in outcomes], "temperature 0.8" in outcomes[1].words) == (
        [0, 1],
        True,
    )
    result = lc.check_golden(golden, model, profile="float32")
    assert (result.passed, result.comparison.tokens, result.records[1].prompt) == (True, 39, PROMPTS[1])
    assert not lc.check_golden(golden, lambda ids: noisy(model(ids), 0.01), profile="float32")
    copy = shutil.copy(golden, tmp_path / f"copy-{name}")
    assert [run("compare", golden, other).status for other in (copy, golden)] == [0, 3]


@pytest.mark.parametrize("name", ["golden.safetensors", "golden.jsonl"])
def test_a_server_is_checked_against_recorded_logits(tmp_path, name):
    lc.record_golden(golden := tmp_path / name, model, TOKENIZER, [*PROMPTS, " w5"])
    with serving("llama.cpp") as stand_in:
        command = "golden", "--golden-logits-path", golden, "--server", stand_in.url, "--json"
        assert "record 2: the candidate: a server cannot score" in run(*command).refusal
        lc.record_golden(golden, model, TOKENIZER, PROMPTS)
        found = run(*command, "--dtype", "float32", "--top-k", 5).json
        assert (found["passed"], found["comparison"]["profile"], found["comparison"]["tokens"]) == (
            True,
            "float32",
            39,
        )
        stand_in.requests.clear()
        assert run(*command, "--token-size", 4).json["comparison"]["tokens"] == 8
        assert sum(path == "/completion" for path, *_ in stand_in.requests) == 8
        assert "no model 'other'" in run(*command, "--model", "other").refusal
        stand_in.tokenizer, stand_in.forward = Tokenizer(offset=1000), lambda ids: -model(ids)
        assert "another tokenizer" in run(*command).refusal


def test_a_server_that_fails_half_way_leaves_the_old_recording(tmp_path):
    def fail_second(handler, body):
        return body and body.get("input_ids") == TOKENS[30:] and handler.reply(400, {"error": f"no {KEY}"})

    (golden := tmp_path / "golden.jsonl").write_text("old")
    with serving("sglang", interfere=fail_second) as stand_in:
        outcome = run(
            "record", "--server", stand_in.url, "--api-key", KEY, "-o", golden, "--prompt", *PROMPTS
        )
    assert outcome.refusal.endswith("status 400: no ***\n")
    assert (golden.read_text(), [*tmp_path.iterdir()]) == ("old", [golden])


def test_a_float16_baseline_says_that_the_server_is_float16(monkeypatch):
    monkeypatch.setattr("logitcheck.runners.models.loading.load_tokenizer", lambda *_, **__: TOKENIZER)
    monkeypatch.setattr("logitcheck.cli.server._models", lambda _: {"reference": model})
    options = ("--reference", "tiny", "--prompt", TOKENIZER.decode(TOKENS), "--max-tokens", 4, "--json")
    with serving("sglang") as stand_in:
        outcome = run("server", stand_in.url, *options, "--baseline-dtype", "float16")
    assert outcome.json["comparison"]["dtypes"]["actual"] == "float16"
