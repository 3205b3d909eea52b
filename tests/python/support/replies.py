"""A tiny model, and the responses that each engine would give for it, made with the engine's own classes."""

import pytest
import torch

from support import engine_classes
from support.model_like import model_like

VOCABULARY = 300
TOKENS = torch.randint(1, 60, (41,), generator=torch.Generator().manual_seed(0)).tolist()
_TABLE = model_like(VOCABULARY, VOCABULARY)


def model(tokens):
    """Each row depends on its token, its position and, a little, on the token before."""
    ids = torch.tensor(tokens)
    return _TABLE[(ids + 7 * torch.arange(len(ids))) % VOCABULARY] + 0.3 * _TABLE[
        torch.cat([ids[:1], ids[:-1]])
    ].flip(-1)


class Tokenizer:
    def __init__(self, offset=0):
        self.offset = offset

    def __len__(self):
        return VOCABULARY

    def encode(self, text):
        return [int(word[1:]) - self.offset for word in text.split()]

    def decode(self, tokens):
        return "".join(f" w{token + self.offset}" for token in tokens)


TOKENIZER = Tokenizer()


def text(token):
    return TOKENIZER.decode([token])


class Run:
    """A prompt and its greedy continuation. A step is (token, logprob, rank, [(token, logprob), ...])."""

    def __init__(self, prompt, new_tokens, top_k, forward=model, choose=torch.argmax):
        tokens = list(prompt)
        for _ in range(new_tokens):
            tokens.append(int(choose(forward(tokens)[-1])))
        self.prompt, self.new, self.top_k = list(prompt), tokens[len(prompt) :], top_k
        self.logits = forward(tokens)[:-1]
        steps = []
        for row, token in zip(self.logits.log_softmax(-1), tokens[1:], strict=True):
            values, ids = row.topk(top_k)
            top = list(zip(ids.tolist(), values.tolist(), strict=True))
            steps.append((token, float(row[token]), int((row >= row[token]).sum()), top))
        self.scored, self.generated = steps[: len(prompt) - 1], steps[len(prompt) - 1 :]
        self.usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": new_tokens,
            "total_tokens": len(tokens),
        }

    def logits_of(self, part):
        return self.logits[: len(self.scored)] if part == "prompt" else self.logits[len(self.scored) :]


def _spelled(token, logprob):
    return {"token": text(token), "bytes": list(text(token).encode()), "logprob": logprob}


def _content(steps, entry=_spelled):
    return [
        entry(token, value) | {"top_logprobs": [entry(*item) for item in top]}
        for token, value, _, top in steps
    ]


def _legacy(steps, name=text):
    return {
        "tokens": [name(token) for token, *_ in steps],
        "token_logprobs": [value for _, value, *_ in steps],
        "top_logprobs": [
            None if top is None else {name(token): value} | {name(other): logprob for other, logprob in top}
            for token, value, _, top in steps
        ],
    }


def openai_chat(run):
    chat = pytest.importorskip("openai.types.chat")
    logprobs = {"content": _content(run.generated)}
    choice = {"index": 0, "finish_reason": "length", "message": {"role": "assistant"}, "logprobs": logprobs}
    return chat.ChatCompletion(id="", created=0, model="tiny", object="chat.completion", choices=[choice])


def openai_legacy(run, echo=True):
    """Not validated: the client's own types have no room for the leading nulls, and it does not validate."""
    steps = [(run.prompt[0], None, None, None), *run.scored] * echo + run.generated
    choice = {"index": 0, "finish_reason": "length", "text": "", "logprobs": _legacy(steps)}
    return pytest.importorskip("openai.types").Completion.construct(choices=[choice], usage=run.usage)


def _vllm_positions(steps, top_k, positions):
    for token, value, rank, top in steps:
        ids, values = zip((token, value), *top, strict=True)
        engine_classes.vllm().append_logprobs_for_next_position(
            positions, ids, values, map(text, ids), rank, top_k
        )
    return positions


def vllm_completion(run, with_ids=True):
    vllm = engine_classes.vllm()
    choice = vllm.CompletionResponseChoice(
        index=0,
        text="",
        logprobs=vllm.CompletionLogProbs(**_legacy(run.generated, "token_id:{}".format)),
        prompt_logprobs=_vllm_positions(run.scored, run.top_k, [None]),
        prompt_token_ids=run.prompt if with_ids else None,
    )
    return vllm.CompletionResponse(model="tiny", choices=[choice], usage=run.usage)


def vllm_chat(run):
    vllm = engine_classes.vllm()
    logprobs = vllm.ChatCompletionLogProbs(content=_content(run.generated))
    return vllm.ChatCompletionResponse(
        model="tiny",
        choices=[vllm.ChatCompletionResponseChoice(index=0, message={}, logprobs=logprobs)],
        usage=run.usage,
        prompt_logprobs=_vllm_positions(run.scored, run.top_k, [None]),
    )


def vllm_offline(run, flat=False):
    vllm = engine_classes.vllm()
    generated = _vllm_positions(run.generated, run.top_k, vllm.create_sample_logprobs(flat))
    scored = _vllm_positions(run.scored, run.top_k, vllm.create_prompt_logprobs(flat))
    output = vllm.CompletionOutput(0, "", run.new, None, generated)
    return vllm.RequestOutput("", None, run.prompt, scored, [output], True)


def sglang(run, start=0):
    """SGLang's responses are plain dictionaries."""
    steps = {"input": [(run.prompt[start], None, None, None), *run.scored[start:]], "output": run.generated}
    if start < 0:
        del steps["input"][1:]
    meta_info = dict(run.usage)
    for prefix, listed in steps.items():
        last = VOCABULARY - 1 if prefix == "input" else None  # which it echoes as 0
        meta_info[f"{prefix}_token_logprobs"] = [
            (value, token * (token != last), None) for token, value, *_ in listed
        ]
        if run.top_k:
            meta_info[f"{prefix}_top_logprobs"] = [
                top and [(value, token, None) for token, value in top] for *_, top in listed
            ]
    if run.top_k and not run.new:
        meta_info["output_top_logprobs"] = [[(-1.0, 0, None)]]  # though there is no output token
    return {"text": "", "output_ids": run.new, "meta_info": meta_info}


def tgi(run, prefill=True):
    def token(token, logprob, *_):
        return {"id": token, "text": text(token), "logprob": logprob, "special": False}

    details = {
        "finish_reason": "length",
        "generated_tokens": len(run.new),
        "prefill": [token(*step) for step in [(run.prompt[0], None), *run.scored]] * prefill,
        "tokens": [token(*step) for step in run.generated],
        "top_tokens": [[token(*item) for item in top] for *_, top in run.generated] if run.top_k else None,
    }
    return engine_classes.tgi().Response(generated_text="", details=details)


def ollama(run):
    response = pytest.importorskip("ollama").GenerateResponse
    return response(done=True, prompt_eval_count=len(run.prompt), logprobs=_content(run.generated))


def llama_cpp(run):
    return {
        "tokens": list(run.new),
        "tokens_evaluated": len(run.prompt),
        "tokens_predicted": len(run.new),
        "completion_probabilities": _content(run.generated, lambda *item: _spelled(*item) | {"id": item[0]}),
    }


def as_json(response):
    """What the response is on the wire."""
    return response.model_dump(mode="json", warnings=False) if hasattr(response, "model_dump") else response
