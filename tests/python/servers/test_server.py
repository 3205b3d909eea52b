"""`Server` against stand-ins for the engines that cannot be run here, and against servers that misbehave."""

import json
import socket
import threading
import time
import traceback

import pytest
import torch

import logitcheck as lc
from support import replies
from support.replies import TOKENIZER, TOKENS, VOCABULARY, Tokenizer, model
from support.stand_ins import serving

pytest.importorskip("urllib3")

KEY = "sk-0123456789abcdef"
NOT_RUN = ("tgi", "openai")  # test_engines.py runs the others
LOGITS = model(TOKENS)[:-1]


def refusal(stand_in, call=lambda server: server.score(TOKENS), **options):
    options = {"api": stand_in.api, "model": "tiny", "retries": 1, "api_key": KEY} | options
    with pytest.raises(lc.InputError) as caught:
        call(lc.Server(stand_in.url, **options))
    message = str(caught.value)
    assert message.startswith(stand_in.url)
    assert message.isprintable()
    assert KEY[:8] not in "".join(traceback.format_exception(caught.value))
    return message


@pytest.mark.parametrize("api", NOT_RUN)
def test_an_engine_is_recognised_and_scores_the_given_tokens(api):
    with serving(api) as stand_in:
        server, seen = lc.Server(f"{stand_in.url}/v1/", tokenizer=TOKENIZER), []
        top = server.score(torch.tensor([TOKENS]), 5, progress=lambda *counts: seen.append(counts))
        late = server.score(TOKENS, 5, start=30)
    assert (server.api, server.model, seen[-1]) == (api, "tiny", (40, 40))
    assert (top.ids.tolist(), top.targets.tolist()) == (LOGITS.topk(5).indices.tolist(), TOKENS[1:])
    assert top.target_known.all()
    assert lc.compare(top, LOGITS, profile="float32")
    assert late.logprobs.equal(top.logprobs[30:])


@pytest.mark.parametrize("api", NOT_RUN)
def test_an_engine_generates(api):
    with serving(api) as stand_in:
        top = lc.Server(stand_in.url, tokenizer=TOKENIZER).generate(TOKENS[:4], 18, 5)
    run = replies.Run(TOKENS[:4], 18, 5)
    assert top.targets.tolist() == run.new
    assert lc.compare(top, run.logits_of("generated"), profile="float32")


@pytest.mark.parametrize(("api", "requests"), [("vllm", 1), ("sglang", 3), ("openai", 2), ("llama.cpp", 40)])
def test_given_api_and_model_few_requests_are_sent(api, requests):
    with serving(api) as stand_in:
        chosen = lc.Server(stand_in.url, api=api, model="tiny", tokenizer=TOKENIZER).score(TOKENS, 0)
    assert len(stand_in.requests) == requests
    assert (chosen.top_k, bool(lc.compare(chosen, LOGITS, profile="float32"))) == (0, True)


@pytest.mark.parametrize("api", ["openai", "tgi"])
def test_without_prompt_logprobs_each_prefix_is_asked_a_few_at_a_time(api):
    lock, active = threading.Lock(), [0]

    def count(handler, body):
        for change in (1, -1):
            with lock:
                active.append(active[-1] + change)
            time.sleep(0.002 * (change > 0))

    with serving(api, interfere=count) as stand_in:
        stand_in.has_prompt_logprobs = False
        top = lc.Server(stand_in.url, api=api, model="tiny", tokenizer=TOKENIZER, concurrency=3).score(
            TOKENS, 5
        )
    assert lc.compare(top, LOGITS, profile="float32")
    assert (sum(path != "/detokenize" for path, *_ in stand_in.requests), max(active) <= 3) == (41, True)


def test_sglang_scores_the_last_id_although_it_echoes_another():
    tokens = [3, VOCABULARY - 1, 0, 4]
    with serving("sglang") as stand_in:
        top = lc.Server(stand_in.url).score(tokens, 2)
    torch.testing.assert_close(top.target_logprobs, lc.logprobs(model(tokens)[:-1], torch.tensor(tokens[1:])))


def test_sglang_is_asked_for_the_adapter_and_not_for_its_base_model():
    def list_adapter(handler, body):
        cards = [{"id": "tiny", "owned_by": "sglang"}, {"id": "tuned", "parent": "tiny"}]
        return handler.path == "/v1/models" and handler.reply(200, {"data": cards})

    with serving("sglang", interfere=list_adapter) as stand_in:
        for name, sent in (("tuned", "tuned"), ("tiny", None)):
            lc.Server(stand_in.url, model=name).score(TOKENS[:3])
            assert stand_in.requests[-1][1].get("lora_path") == sent


def test_a_busy_server_is_asked_again_after_the_time_that_it_names(monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)

    def busy(handler, body):
        return len(waits) < 2 and handler.reply(429, {"error": "busy"}, Retry_After=[7, 100000][len(waits)])

    with serving("sglang", interfere=busy) as stand_in:
        assert lc.compare(lc.Server(stand_in.url, api="sglang").score(TOKENS), LOGITS)
    assert waits == [7, 120]


def _shortened(change):
    def interfere(handler, body):
        if handler.path != "/generate":
            return False
        status, reply = handler.server.stand_in.answer(handler.path, body)
        change(reply["meta_info"])
        return handler.reply(status, reply)

    return interfere


def _dripping(handler, body):
    handler.reply(200, b"", Content_Length=None)
    for _ in range(200):
        handler.wfile.write(b" ")
        time.sleep(0.01)


def _dripping_headers(handler, body):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n")
    for _ in range(200):
        handler.wfile.write(b"X-Wait: 1\r\n")
        time.sleep(0.01)


FAULTS = {
    "status 503: loading": lambda handler, _: handler.reply(503, {"error": {"message": "loading"}}),
    "status 500": lambda handler, _: handler.reply(500, b"<html>"),
    "status 400: not with prefix caching": lambda handler, _: handler.reply(400, b"not with\nprefix caching"),
    "ValueError: bad prompt": lambda handler, _: handler.reply(
        400, {"error": "\x1b[31mValueError\x1b[0m: bad\aprompt"}
    ),
    "refused the API key": lambda handler, _: handler.reply(401, {"error": f"wrong key {KEY}"}),
    "no good: ***": lambda handler, _: handler.reply(400, {"error": f"{'x' * 280} no good:\n{KEY}"}),
    "an error: ***": lambda handler, _: handler.reply(200, {"error": KEY}),
    "is not JSON, or is cut off": lambda handler, _: handler.reply(
        200, b'{"meta_info": {"inp', Content_Length=None
    ),
    "the reply is cut off": lambda handler, _: handler.reply(200, b"{}", Content_Length=50),
    "the connection broke": lambda *_: True,
    "larger than the limit of 134,217,728 bytes": lambda handler, _: handler.reply(
        200, b"", Content_Length=2**40
    ),
    "known shape": lambda handler, _: handler.reply(200, {"text": "fine"}),
    "scores 39 of 40 tokens": _shortened(
        lambda meta: [meta[f"input_{x}_logprobs"].pop() for x in ("token", "top")]
    ),
    "read 42 tokens where 41 were sent": _shortened(lambda meta: meta.update(prompt_tokens=42)),
    "lists 0 tokens a position, not 20": _shortened(lambda meta: meta.pop("input_top_logprobs")),
    "no logprobs for position 6": _shortened(
        lambda meta: (
            meta["input_top_logprobs"].__setitem__(7, None)
            or meta["input_token_logprobs"].__setitem__(7, [None, TOKENS[7], None])
        )
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_reply_is_one_sentence(message):
    with serving("sglang", interfere=FAULTS[message]) as stand_in:
        assert message in refusal(stand_in)


def test_time_and_size_are_bounded():
    with serving("sglang", interfere=lambda *_: time.sleep(0.5)) as stand_in:
        assert "no answer within 0.05 s" in refusal(stand_in, timeout=0.05, retries=0)
    for drip in (_dripping, _dripping_headers):
        with serving("sglang", interfere=drip) as stand_in:
            assert " 0.1 s" in refusal(stand_in, timeout=0.1, retries=0)
    with serving(
        "sglang", interfere=lambda handler, _: handler.reply(200, b" " * 5000, Content_Length=None)
    ) as big:
        assert "larger than the limit of 1,000 bytes" in refusal(big, max_reply_bytes=1000)


@pytest.mark.parametrize("api", ["llama.cpp", "ollama"])
def test_a_failure_half_way_gives_no_result_and_stops_the_requests(api):
    def fail_late(handler, body):
        return len(handler.server.stand_in.requests) > 10 and handler.reply(400, {"error": "context is full"})

    with serving(api, interfere=fail_late) as stand_in:
        assert "context is full" in refusal(stand_in, tokenizer=TOKENIZER, concurrency=1)
    assert len(stand_in.requests) < 40


def test_a_dead_server_is_named():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(lc.InputError, match="cannot connect: Connection refused"):
            lc.Server(f"http://127.0.0.1:{unanswered.getsockname()[1]}", retries=0).score(TOKENS)


def test_a_refused_k_a_wrong_model_and_a_wrong_tokenizer_are_named():
    with serving("vllm", most_k=5) as stand_in:
        assert "greater than max allowed: 5" in refusal(stand_in)
        assert "`other` does not exist" in refusal(stand_in, model="other")
        assert "no model 'other', only tiny" in refusal(stand_in, api=None, model="other")
        assert "tokenizer is not the server's" in refusal(
            stand_in, lambda server: server.score(TOKENS, 5), tokenizer=Tokenizer(offset=1000)
        )
        assert "another tokenizer" in refusal(
            stand_in, lambda server: server.check_tokenizer(TOKENS, "Other words")
        )
        lc.Server(stand_in.url).check_tokenizer(TOKENS, TOKENIZER.decode(TOKENS[2:]))
    with serving("tgi") as stand_in:
        assert "give the model's tokenizer" in refusal(stand_in)
        assert "the tokenizers differ" in refusal(stand_in, tokenizer=Tokenizer(offset=1))


def test_the_key_goes_only_to_the_given_url(monkeypatch):
    monkeypatch.setenv("LOGITCHECK_API_KEY", f"{KEY}\n")
    with serving("sglang") as other:
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        with serving("sglang") as stand_in:
            server = lc.Server(stand_in.url)
            report = json.dumps(lc.compare(server.score(TOKENS), LOGITS).to_dict())
            stand_in.interfere = lambda handler, _: handler.reply(307, b"", Location=other.url + handler.path)
            assert "redirects /" in refusal(stand_in)
    assert {headers["Authorization"] for *_, headers in stand_in.requests} == {f"Bearer {KEY}"}
    assert (other.requests, KEY in report + repr(server)) == ([], False)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("127.0.0.1:1", {}, "looks like http://"),
        ("http://127.0.0.1:port", {}, "looks like http://"),
        (f"http://me:{KEY}@127.0.0.1:1", {}, "takes no user"),
        (f"http://127.0.0.1:1?key={KEY}", {}, "takes no user"),
        ("http://127.0.0.1:1", {"api_key": f"{KEY}\nx"}, "cannot carry"),
        ("http://127.0.0.1:1", {"api": "llamacpp"}, "unknown api"),
        ("http://127.0.0.1:1", {"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(url, options, message):
    with pytest.raises(lc.InputError, match=message) as caught:
        lc.Server(url, **options)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("tokens", ["text", [], [1], [1.5, 2], [-1, 2], [[1, 2], [3, 4]]], ids=str)
def test_only_one_sequence_of_ids_is_scored(tokens):
    with serving("sglang") as stand_in, pytest.raises(lc.InputError, match=r"token.ids"):
        lc.Server(stand_in.url).score(tokens)
    assert stand_in.requests == []
