"""Rollouts from the real vLLM, which tests/engines/install.sh installs, against a transformers trainer."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import logitcheck as lc
from logitcheck.runners.models.loading import load_model, load_tokenizer

from .cases import prompts_for
from .sides import Sampler, batch_of, cast, earlier, score

_GENERATE = """
import json, sys, vllm
folder, options, prompts, samplers = json.loads(sys.argv[1])
engine, runs = vllm.LLM(folder, skip_tokenizer_init=True, generation_config="vllm", seed=0, **options), []
for sampler in samplers:
    sampling = vllm.SamplingParams(max_tokens=64, ignore_eos=True, detokenize=False, logprobs=0, **sampler)
    replies = engine.generate([{"prompt_token_ids": one} for one in prompts], sampling)
    steps = [zip(one.outputs[0].token_ids, one.outputs[0].logprobs) for one in replies]
    runs.append([[[token, step[token].logprob] for token, step in one] for one in steps])
json.dump(runs, open(folder + "/rollouts.json", "w"))
"""


@torch.no_grad()
def results(
    model: Any, tokenizer: Any, mode: str = "processed_logprobs"
) -> Iterator[tuple[str, lc.RolloutResult]]:
    """Each with the cause that it should have."""
    from support.real_servers import ENVIRONMENTS, OPTIONS, python_of

    torch.manual_seed(0)
    trainer, prompts = cast(model, torch.bfloat16), prompts_for(model, tokenizer, 8)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_pretrained(folder)
        options = OPTIONS["vllm"] | {"dtype": "bfloat16", "logprobs_mode": mode, "max_model_len": 256}
        request = json.dumps([folder, options, [one.tolist() for one in prompts], [{}, {"top_p": 0.9}]])
        done = subprocess.run(
            [python_of("vllm"), "-c", _GENERATE, request],
            env=os.environ | ENVIRONMENTS["vllm"],
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert not done.returncode, done.stderr[-3000:]
        runs = torch.tensor(json.loads(Path(folder, "rollouts.json").read_text()), dtype=torch.float64)
    plain, filtered = (batch_of(prompts, one[..., 0].long(), one[..., 1].float()) for one in runs)

    def checked(batch: dict[str, Any], **options: Any) -> lc.RolloutResult:
        return lc.check_rollout(
            trainer, trainer_logprobs=score(trainer, batch, Sampler()), **batch, **options
        )

    yield "", checked(plain)
    yield "filter", checked(filtered)
    previous = {name: one.clone() for name, one in trainer.named_parameters()}
    trainer.load_state_dict(earlier(trainer, 0.02), strict=False)
    yield "stale_weights", checked(plain, previous=previous)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--mode", default="processed_logprobs", choices=["processed_logprobs", "raw_logprobs"]
    )
    options, is_met = parser.parse_args(), True
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "python"))  # for how the engine is started
    for kind, result in results(load_model(options.model), load_tokenizer(options.model), options.mode):
        is_met &= [cause.kind for cause in result.causes] == [kind] if kind else result.passed
        print(result, flush=True)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
