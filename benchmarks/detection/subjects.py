"""The models that bugs are planted in, and the text they read."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

POSITIONS = 64
DTYPES = ("float32", "float16", "bfloat16")
_WITHOUT_FLOAT16 = ("float32", "bfloat16")  # where one float16 pass takes about a minute on a CPU
_PRETRAINING_STEPS = 300

# Python's own manual: real English that every installation has.
_TEXT = " ".join(" ".join(dict.fromkeys(topics.values())).split())


@dataclass(frozen=True)
class Subject:
    """A pretrained model by its name on the hub, or a mini one that is trained here."""

    name: str
    held_out: bool
    hub_name: str | None = None
    config: Any = None
    dtypes: tuple[str, ...] = DTYPES

    @property
    def has_experts(self) -> bool:
        return hasattr(self.config, "num_experts_per_tok")

    def test_batch(self) -> Tensor:
        """Rounding reroutes about one token in a thousand, and a baseline must show a few of those."""
        return self.batches(1, seed=2, sequences=4 if self.hub_name else 64 if self.has_experts else 8)[0]

    def load(self, cache_dir: Path) -> Any:
        if self.hub_name is not None:
            return transformers.AutoModelForCausalLM.from_pretrained(
                self.hub_name, dtype=torch.float32
            ).eval()
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(self.config)
        weights = cache_dir / f"{self.name}.pt"
        if not weights.exists():
            train(model, lambda ids: model(ids).logits, self.batches(_PRETRAINING_STEPS, seed=0), rate=3e-3)
            torch.save(model.state_dict(), weights)
        model.load_state_dict(torch.load(weights))
        return model.eval()

    def batches(self, count: int, seed: int, sequences: int = 8) -> Tensor:
        """Token ids `[count, sequences, POSITIONS]`."""
        tokens = _subwords(self.hub_name) if self.hub_name else _words(self.config.vocab_size)
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(tokens) - POSITIONS, (count, sequences, 1), generator=generator)
        return tokens[starts + torch.arange(POSITIONS)]


def train(model: Any, logits_of: Callable[[Tensor], Tensor], batches: Tensor, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for ids in batches:
        targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
        torch.nn.functional.cross_entropy(logits_of(ids).flatten(0, 1).float(), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


@cache
def _words(vocab_size: int) -> Tensor:
    words = re.findall(r"\w+|\S", _TEXT)
    ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    return torch.tensor([ids[word] % vocab_size for word in words])


@cache
def _subwords(hub_name: str) -> Tensor:
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(hub_name)(_TEXT, verbose=False).input_ids)


def _mini(config: Any, *, vocab: int, hidden: int, layers: int, **options: Any) -> Any:
    return config(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=hidden // 4,
        **options,
    )


SUBJECTS = {
    subject.name: subject
    for subject in (
        Subject("mini-llama", False, config=_mini(transformers.LlamaConfig, vocab=4032, hidden=64, layers=2)),
        Subject(
            "mini-gemma2",
            False,
            config=_mini(
                transformers.Gemma2Config,
                vocab=1984,
                hidden=64,
                layers=3,
                query_pre_attn_scalar=16,
                attn_logit_softcapping=None,
            ),
        ),
        Subject(
            "mini-mixtral",
            False,
            config=_mini(transformers.MixtralConfig, vocab=1984, hidden=64, layers=2),
            dtypes=_WITHOUT_FLOAT16,
        ),
        Subject("smollm2", False, hub_name="HuggingFaceTB/SmolLM2-135M-Instruct"),
        Subject("mini-qwen3", True, config=_mini(transformers.Qwen3Config, vocab=3008, hidden=96, layers=2)),
        Subject(
            "mini-qwen3-moe",
            True,
            config=_mini(
                transformers.Qwen3MoeConfig,
                vocab=3008,
                hidden=64,
                layers=3,
                num_experts=16,
                num_experts_per_tok=4,
                moe_intermediate_size=32,
                norm_topk_prob=True,
            ),
            dtypes=_WITHOUT_FLOAT16,
        ),
        Subject("distilgpt2", True, hub_name="distilbert/distilgpt2", dtypes=_WITHOUT_FLOAT16),
    )
}
