"""Servers on a loopback port that answer as the engines do, for the tiny model of `replies`."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from support import replies
from support.replies import TOKENIZER, Run, as_json

_OWNERS = {"llama.cpp": "llamacpp", "tgi": "tiny", "ollama": "library"}


class StandIn:
    """`interfere(handler, body)` sees each request first, and answers it itself if it returns true."""

    def __init__(self, api, forward=replies.model, *, most_k=20, choose=torch.argmax, interfere=None):
        self.api, self.forward, self.most_k, self.choose, self.interfere = (
            api,
            forward,
            most_k,
            choose,
            interfere,
        )
        self.tokenizer, self.has_prompt_logprobs = TOKENIZER, True
        self.requests = []
        self.context = None
        self.url = None

    def answer(self, path, body):
        if body and body.get("model") not in (None, "tiny"):
            return 404, {"error": {"message": f"The model `{body['model']}` does not exist."}}
        try:
            return 200, as_json(self._response(path, body))
        except KeyError:
            return 404, {"detail": "Not Found"}
        except OverflowError as error:
            return 400, {"error": {"message": str(error)}}

    def _run(self, prompt, new_tokens, top_k, choose=None):
        if top_k > self.most_k:
            raise OverflowError(
                f"Requested logprobs of {top_k}, which is greater than max allowed: {self.most_k}"
            )
        return Run(prompt, new_tokens, top_k, self.forward, choose or self.choose)

    def _response(self, path, body):
        match self.api, path:
            case _, "/v1/models":
                return {
                    "data": [
                        {
                            "id": "tiny",
                            "owned_by": _OWNERS.get(self.api, self.api),
                            "max_model_len": self.context,
                        }
                    ]
                }
            case "vllm" | "sglang" | "llama.cpp", "/tokenize":
                return {"tokens": self.tokenizer.encode(body.get("prompt", body.get("content")))}
            case "vllm" | "sglang" | "llama.cpp", "/detokenize":
                key = {"vllm": "prompt", "sglang": "text", "llama.cpp": "content"}[self.api]
                return {key: self.tokenizer.decode(body["tokens"])}
            case "vllm", "/v1/completions":
                top_k = body.get("prompt_logprobs", body.get("logprobs"))
                return replies.vllm_completion(self._run(body["prompt"], body["max_tokens"], top_k))
            case "openai", "/v1/completions":
                run = self._run(body["prompt"], body["max_tokens"], body["logprobs"])
                return replies.openai_legacy(run, body.get("echo", False) and self.has_prompt_logprobs)
            case "sglang", "/generate":
                run = self._run(
                    body["input_ids"], body["sampling_params"]["max_new_tokens"], body["top_logprobs_num"]
                )
                return replies.sglang(run, body["logprob_start_len"])
            case "llama.cpp", "/completion":
                forced = (lambda _: body["logit_bias"][0][0]) if "logit_bias" in body else None
                return replies.llama_cpp(
                    self._run(body["prompt"], body["n_predict"], body["n_probs"], forced)
                )
            case "tgi", "/info":
                return {"model_id": "tiny", "router": "text-generation-router"}
            case "tgi", "/generate":
                counts = body["parameters"]["max_new_tokens"], body["parameters"].get("top_n_tokens", 0)
                run = self._run(self.tokenizer.encode(body["inputs"]), *counts)
                return replies.tgi(run, self.has_prompt_logprobs)
            case "tgi", "/tokenize":
                return [{"id": token} for token in self.tokenizer.encode(body["inputs"])]
            case "ollama", "/api/version":
                return {"version": "0.24.0"}
            case "ollama", "/api/generate":
                counts = body["options"]["num_predict"], body["top_logprobs"]
                return replies.ollama(self._run(self.tokenizer.encode(body["prompt"]), *counts))
        raise KeyError(path)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stand_in = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        stand_in.requests.append((self.path, body, dict(self.headers)))
        with suppress(ConnectionError):
            if not (stand_in.interfere and stand_in.interfere(self, body)):
                self.reply(*stand_in.answer(self.path, body))

    do_POST = do_GET

    def reply(self, status, content, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def log_message(self, *_):
        pass


@contextmanager
def serving(api, *arguments, **options):
    stand_in = StandIn(api, *arguments, **options)
    # Here, where a missing class skips the test, and not in the server's thread.
    getattr(replies, {"vllm": "vllm_completion", "openai": "openai_legacy"}.get(api, api.replace(".", "_")))(
        Run([1], 1, 1)
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.stand_in, stand_in.url = stand_in, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield stand_in
        finally:
            server.shutdown()
