"""`TopLogprobs.from_response` on every engine's shape."""

import json
import math
from functools import partial

import pytest
import torch

import logitcheck as lc
from logitcheck.formats.responses.spellings import Spellings
from support import replies
from support.replies import TOKENIZER, TOKENS, VOCABULARY, Run, Tokenizer, as_json

RUN = Run(TOKENS[:20], 18, 5)
read = partial(lc.TopLogprobs.from_response, tokenizer=TOKENIZER)

BOTH_PARTS = {
    "openai-legacy": replies.openai_legacy,
    "vllm-completion": replies.vllm_completion,
    "vllm-without-ids": partial(replies.vllm_completion, with_ids=False),
    "vllm-chat": replies.vllm_chat,
    "vllm-offline": replies.vllm_offline,
    "vllm-flat": partial(replies.vllm_offline, flat=True),
    "sglang": replies.sglang,
}
GENERATED_ONLY = {
    "openai-chat": replies.openai_chat,
    "openai-no-echo": partial(replies.openai_legacy, echo=False),
    "sglang-default": partial(replies.sglang, start=-1),
    "tgi": partial(replies.tgi, prefill=False),
    "ollama": replies.ollama,
    "llama.cpp": replies.llama_cpp,
}


def assert_holds(top, logits, targets):
    values, ids = logits.log_softmax(-1).topk(5)
    assert top.ids.tolist() == ids.tolist()
    assert top.targets.tolist() == targets
    torch.testing.assert_close(top.logprobs, values)
    torch.testing.assert_close(top.target_logprobs, logits.log_softmax(-1)[range(len(targets)), targets])
    assert top.left_out == 0
    assert lc.compare(top, logits, profile="float32")


def forms(response):
    """The engine's object, and the same after a trip through JSON where it has that form."""
    plain = as_json(response)
    return [response, json.loads(json.dumps(plain))] if isinstance(plain, dict) else [response]


@pytest.mark.parametrize("name", BOTH_PARTS)
def test_the_prompt_is_the_default_and_lines_up_with_all_logits_but_the_last(name):
    for response in forms(BOTH_PARTS[name](RUN)):
        assert_holds(read(response), replies.model(RUN.prompt)[:-1], RUN.prompt[1:])
        assert_holds(read(response, part="generated"), RUN.logits_of("generated"), RUN.new)


@pytest.mark.parametrize("name", GENERATED_ONLY)
def test_generated_tokens_are_the_default_where_no_prompt_was_scored(name):
    for response in forms(GENERATED_ONLY[name](RUN)):
        assert_holds(read(response), RUN.logits_of("generated"), RUN.new)
        with pytest.raises(lc.InputError, match="no logprobs of the prompt"):
            read(response, part="prompt")


def test_tgi_scores_only_the_chosen_tokens_of_a_prompt():
    top = lc.TopLogprobs.from_response(replies.tgi(RUN))
    assert (top.shape, top.targets.tolist()) == ((19, 0), RUN.prompt[1:])
    assert lc.compare(top, RUN.logits_of("prompt"), profile="float32").targets.max_logprob_gap < 1e-5


def test_text_needs_the_right_tokenizer():
    with pytest.raises(lc.InputError, match="give the model's tokenizer"):
        lc.TopLogprobs.from_response(replies.openai_chat(RUN))
    for response in (replies.openai_chat(RUN), replies.llama_cpp(RUN)):
        with pytest.raises(lc.InputError, match="the tokenizer is not the server's"):
            read(response, tokenizer=Tokenizer(offset=1000))


def test_an_ambiguous_text_is_counted_and_moves_nothing():
    lost = RUN.generated[0][3][0][0]

    class Ambiguous(Tokenizer):
        def __len__(self):
            return VOCABULARY + 1

        def decode(self, tokens):
            return super().decode([lost if token == VOCABULARY else token for token in tokens])

    whole, top = read(replies.openai_chat(RUN)), read(replies.openai_chat(RUN), tokenizer=Ambiguous())
    assert top.ids.tolist() == whole.ids.masked_fill(whole.ids == lost, -1).tolist()
    assert top.left_out == int((whole.ids == lost).sum()) + RUN.new.count(lost)
    result = lc.compare(top, RUN.logits_of("generated"), profile="float32")
    assert (result.passed, result.top1_agreement) == (True, 1)
    assert any(f"{top.left_out} " in line and "left out" in line for line in result.resolution)


@pytest.mark.parametrize("sentinel", [-9999.0, -3.4028235e38, None, -math.inf])
def test_a_sentinel_is_never_a_value(sentinel):
    response = replies.llama_cpp(RUN)
    step = response["completion_probabilities"][2]
    step["top_logprobs"][4]["logprob"] = step["logprob"] = sentinel
    step["id"] = response["tokens"][2] = 299
    top = read(response)
    assert (top.ids[2, 4], top.left_out, top.targets[2], top.target_known[2]) == (-1, 1, 299, False)
    result = lc.compare(top, RUN.logits_of("generated"), profile="float32")
    assert (result.passed, result.targets.count) == (True, 17)


def test_a_list_of_nulls_is_a_broken_row():
    response = replies.llama_cpp(RUN)
    for entry in response["completion_probabilities"][3]["top_logprobs"]:
        entry["logprob"] = None
    assert lc.compare(read(response), RUN.logits_of("generated")).tightest.name == "non_finite_rows"


def test_a_token_that_llama_cpp_skips_leaves_a_gap():
    def listed(tokens, kept):
        steps = [{"id": tokens[at], "logprob": -at - 1.0} for at in kept]
        top = lc.TopLogprobs.from_response({"tokens": tokens, "completion_probabilities": steps})
        assert top.targets.tolist() == tokens
        assert top.target_logprobs[top.known].tolist() == [-at - 1.0 for at in top.known.nonzero()[:, 0]]
        return top.known.nonzero()[:, 0].tolist()

    assert listed([5, 6, 7, 5, 8], kept=[1, 2, 4]) == [1, 2, 4]
    assert listed([5, 6, 6, 7], kept=[2, 3]) == [3]  # either 6 could be the one with an entry
    response = replies.llama_cpp(RUN) | {"tokens": []}
    del response["completion_probabilities"][3]
    with pytest.raises(lc.InputError, match="17 of its 18 tokens and does not say for which"):
        read(response)


def test_sglang_echoes_the_last_id_as_zero():
    top = read(replies.sglang(Run([3, VOCABULARY - 1, 4], 0, 2)))
    assert (top.target_known.tolist(), top.left_out) == ([False, True], 1)
    assert read(replies.sglang(Run([3, VOCABULARY - 1, 0], 0, VOCABULARY))).targets.tolist() == [299, 0]


def test_sorted_keys_do_not_change_which_tokens_vllm_listed():
    response = json.loads(json.dumps(as_json(replies.vllm_completion(RUN)), sort_keys=True))
    assert_holds(read(response), RUN.logits_of("prompt"), RUN.prompt[1:])


def test_numbers_may_be_saved_with_a_point_or_as_text():
    for change in (float, str):
        response = json.loads(json.dumps(as_json(replies.vllm_completion(RUN))), parse_int=change)
        assert_holds(read(response), RUN.logits_of("prompt"), RUN.prompt[1:])


def test_a_null_for_the_first_generated_token_is_no_echoed_prompt():
    response = as_json(replies.openai_legacy(RUN, echo=False))
    response["choices"][0]["logprobs"]["token_logprobs"][0] = None
    assert_holds(read(response), RUN.logits_of("generated"), RUN.new)


def test_probabilities_after_the_samplers_are_read_as_such():
    step = {"id": 4, "prob": 0.75, "top_probs": [{"id": 4, "prob": 0.75}, {"id": 9, "prob": 0.25}]}
    top = lc.TopLogprobs.from_response({"completion_probabilities": [step]})
    torch.testing.assert_close(top.logprobs.exp(), torch.tensor([[0.75, 0.25]]))


@pytest.mark.parametrize("offset", [0, -110])
def test_logits_in_place_of_logprobs_are_named(offset):
    response = replies.sglang(RUN)
    values, ids = (RUN.logits_of("prompt") + offset).topk(5)
    rows = [list(zip(*row, strict=True)) for row in zip(values.tolist(), ids.tolist(), strict=True)]
    response["meta_info"]["input_top_logprobs"][1:] = rows
    with pytest.raises(lc.InputError, match="logits, not logprobs"):
        read(response)


def test_several_sequences_need_a_choice():
    batch = [replies.sglang(Run(TOKENS[:3], 0, 5)), replies.sglang(RUN)]
    with pytest.raises(lc.InputError, match="choice="):
        read(batch)
    assert_holds(read(batch, choice=1), RUN.logits_of("prompt"), RUN.prompt[1:])


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ('{"choices": []}', "parse it with json.loads"),
        ({"choices": []}, "holds no sequence"),
        ({"choices": [{"text": "a", "logprobs": None}]}, "has no logprobs"),
        ({"error": {"message": "out of memory"}}, "an error: out of memory"),
        ({"result": 1}, "known shape"),
        ({"details": {"tokens": [{"id": 1.5, "logprob": -1}]}}, "malformed"),
        ({"details": {"tokens": [{"id": 1, "logprob": "high"}]}}, "malformed"),
        ({"meta_info": {"output_token_logprobs": [[-1, 1]], "output_top_logprobs": [[], []]}}, "malformed"),
        (
            {"choices": [{"prompt_logprobs": [None, {"1": {}}], "prompt_token_ids": [1, 1, 1]}]},
            "3 tokens but",
        ),
    ],
)
def test_what_cannot_be_read_is_refused(response, message):
    with pytest.raises(lc.InputError, match=message):
        read(response)


class Pieces:
    def __init__(self, *pieces):
        self.get_vocab = lambda: {piece: token for token, piece in enumerate(pieces)}


def test_spellings_undo_both_kinds_of_vocabulary():
    def ids(tokenizer, *spelled):
        found = Spellings(tokenizer).identify(set(spelled))
        return [found.get(spelling, "unknown") for spelling in spelled]

    byte_level = Pieces("Ġ", "Ċ", "Ġthe", "the", "æĿ", "Ã©")
    spelled = [b" ", b"\n", b" the", b"the", b"\xe6\x9d", "é".encode(), b"other"]
    assert ids(byte_level, *spelled) == [0, 1, 2, 3, 4, 5, "unknown"]
    sentence_piece = Pieces("<0x0A>", "<0x61>", "a", "▁a", "<0xE6>", "▁of", "Ġ")
    assert ids(sentence_piece, b"\n", b"a", b" a", b"\xe6") == [0, 2, 3, 4]
    assert ids(sentence_piece, b"a", b"of") == [None, 5]  # from a server that shows no word's space


def test_pieces_of_characters_are_matched_by_bytes_and_never_by_the_replacement_character():
    tokenizer = Pieces("Ġ", "Ċ", "æĿ", "ï¿½", "a")
    top = [
        {"token": "\ufffd", "bytes": [0xE6, 0x9D], "logprob": -1.0},
        {"token": "\ufffd", "bytes": [0xEF, 0xBF, 0xBD], "logprob": -2.0},
        {"token": "a", "bytes": None, "logprob": -3.0},
    ]
    assert read({"logprobs": [top[0] | {"top_logprobs": top}]}, tokenizer=tokenizer).ids.tolist() == [
        [2, -1, 4]
    ]
    legacy = {
        "tokens": ["a"],
        "token_logprobs": [-3.0],
        "top_logprobs": [{"bytes:\\xe6\\x9d": -1.0, "a": -3.0}],
    }
    assert read({"choices": [{"logprobs": legacy}]}, tokenizer=tokenizer).ids.tolist() == [[2, 4]]
