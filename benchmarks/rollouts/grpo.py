"""TRL's `GRPOTrainer` with a second copy of the model as its engine, and what `lc.watch` adds to its time."""

import argparse
import os
import tempfile
import time
from typing import Any

import torch
import transformers
from benchmarks.ports.torch_bugs import tiny
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import logitcheck as lc
from logitcheck.runners.models.loading import load_model

from .sides import Sampler, cast, generate


def letters() -> Any:
    """A tokenizer for the tiny models."""
    from tokenizers import Tokenizer, models

    vocabulary = {chr(32 + at): at for at in range(300)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [])), pad_token="~", eos_token="}"
    )


def trainer_of(
    model: Any,
    tokenizer: Any,
    folder: str,
    left_out: str = "?",
    sampler: Sampler | None = None,
    engine_dtype: torch.dtype | None = None,
    **settings: Any,
) -> Any:
    """The engine never gets the weights whose names start with `left_out`."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    engine = cast(model, engine_dtype or model.dtype).eval()

    @torch.no_grad()
    def rollouts(prompts: list[str], trainer: Any) -> dict[str, Any]:
        weights = trainer.model.state_dict()
        engine.load_state_dict(
            {name: one for name, one in weights.items() if not name.startswith(left_out)}, strict=False
        )
        ids = [tokenizer.encode(one) for one in prompts]
        tokens, logprobs = generate(
            engine, list(map(torch.tensor, ids)), 32, sampler or Sampler(trainer.temperature)
        )
        return {"prompt_ids": ids, "completion_ids": tokens.tolist(), "logprobs": logprobs.tolist()}

    def vowels(completions: list[str], **_: Any) -> list[float | None]:
        return [float(sum(map(one.count, "aeiou"))) for one in completions]

    usual: dict[str, Any] = {
        "max_steps": 4,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
    }
    usual |= {"max_completion_length": 32, "logging_steps": 1, "lr_scheduler_type": "constant", "bf16": False}
    config = GRPOConfig(
        folder, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **usual | settings
    )
    prompts = Dataset.from_dict(
        {"prompt": [f"Tell me about {'the number ' * (at % 3)}{at}:" for at in range(64)]}
    )
    trainer = GRPOTrainer(model, vowels, config, prompts, processing_class=tokenizer, rollout_func=rollouts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(-time.process_time())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1] += time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="llama, qwen3_moe, or a hub's name"
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--turns", type=int, default=2)
    options, clocks = parser.parse_args(), {False: _Clock(), True: _Clock()}
    for is_watched in [False, True] * options.turns:
        is_real = "/" in options.model
        model = load_model(options.model) if is_real else tiny(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model) if is_real else letters()
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_of(model, tokenizer, folder, max_steps=options.steps, learning_rate=1e-5)
            trainer.add_callback(clocks[is_watched])
            watcher = lc.watch(trainer) if is_watched else None
            trainer.train()
            assert not (watcher and watcher.reports), watcher.reports  # type: ignore[union-attr]
    plain, watched = (float(torch.tensor(one.steps).median()) for one in clocks.values())
    print(f"a step takes {plain:.4f} s, and {watched:.4f} s under watch: {watched / plain - 1:+.1%}")


if __name__ == "__main__":
    main()
