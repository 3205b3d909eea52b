"""Saved streams of server-sent events, and formats that are one project's own."""

import json

import pytest

import logitcheck as lc
from support import replies
from support.commands import run
from support.replies import TOKENS, Run

RUN = Run(TOKENS[:4], 6, 3)


def chunks():
    """As OpenAI sends them: an empty list first, a null on finishing, and then no choices."""
    steps = replies.llama_cpp(RUN)["completion_probabilities"]
    pieces = [{"logprobs": {"content": content}} for content in [[], *([step] for step in steps)]]
    pieces.append({"logprobs": None, "finish_reason": "length"})
    return [*({"choices": [{"index": 0} | piece]} for piece in pieces), {"choices": [], "usage": RUN.usage}]


def events(items):
    return "".join(f"data: {json.dumps(item)}\n\n" for item in items) + "data: [DONE]\n\n"


@pytest.mark.parametrize(
    ("name", "encoding", "newline"), [("a.bin", "utf-8", "\n"), ("a.txt", "utf-16", "\r\n")]
)
def test_each_stream_of_a_file_is_one_sequence(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(": ping\n\n" + 2 * events(chunks()), encoding, newline=newline)
    (tmp_path / "whole.json").write_text(json.dumps(2 * [replies.llama_cpp(RUN)]))
    outcome = run("compare", tmp_path / name, tmp_path / "whole.json", "--json")
    assert (outcome.status, outcome.json["tokens"], outcome.json["max_kl"]) == (0, 12, 0)


def test_the_text_of_a_stream_is_a_response():
    top = lc.TopLogprobs.from_response(events(chunks()))
    assert top.targets.tolist() == RUN.new
    assert lc.compare(top, RUN.logits_of("generated"), profile="float32")


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (events(chunks()[:4]), "it is truncated"),
        (events(chunks())[:300], "line 3 of the stream is not JSON"),
        (events(chunks()[:2] + chunks()[3:]), "5 of its 6 tokens"),
        (events(2 * chunks()), "goes on after it has finished"),
        (events([{"choices": [{"delta": {"content": "a"}}]}, *chunks()]), "text but no logprobs"),
        (events([*chunks()[:2], {"error": {"message": "out of memory"}}]), "an error: out of memory"),
        ({"generated_tokens": [1, 2], "logprobs": [-0.5, -0.25]}, "TopLogprobs"),
        ({"logprobs": [{"token": {"text": "a", "bytes": [97]}, "logprob": -1}]}, "TopLogprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_would_be_misread_is_refused(response, message):
    with pytest.raises(lc.InputError, match=message):
        lc.TopLogprobs.from_response(response)
