"""A rollout engine and a trainer in plain torch and transformers, each with its ways to be wrong."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    softcap: float | None = None
    repetition: float | None = None
    frequency: float = 0.0

    def logprobs(self, logits: Tensor, ids: Any = None, sampled: Tensor | None = None) -> Tensor:
        logits = logits.float()
        logits = self.softcap * (logits / self.softcap).tanh() if self.softcap else logits
        if self.repetition:
            logits = transformers.RepetitionPenaltyLogitsProcessor(self.repetition)(ids, logits)
        if self.frequency and sampled is not None:
            logits = logits.scatter_add(1, sampled, torch.full(sampled.shape, -self.frequency))
        logits = logits / self.temperature
        for value, warper in ((self.top_k, "TopK"), (self.top_p, "TopP"), (self.min_p, "MinP")):
            logits = getattr(transformers, f"{warper}LogitsWarper")(value)(ids, logits) if value else logits
        return logits.log_softmax(-1)


def generate(
    model: Any,
    prompts: Sequence[Tensor],
    length: int,
    sampler: Sampler,
    reported: Sampler | None = None,
    on_step: Callable[[int, dict[str, Any]], object] = lambda *_: None,
) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs, from a cache. `on_step` may change each call's arguments."""
    width = max(map(len, prompts))
    ids = torch.stack([pad(one, (width - len(one), 0), value=int(one[0])) for one in prompts])
    mask = torch.stack([torch.arange(width) >= width - len(one) for one in prompts]).long()
    cache, logprobs = None, []
    for step in range(length):
        new = slice(-1 if step else 0, None)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, new]
        arguments = {"input_ids": ids[:, new], "attention_mask": mask.clone(), "position_ids": positions}
        on_step(step, arguments)
        output = model(**arguments, cache=cache, use_cache=True, logits_to_keep=1)
        cache, logits = output.cache, output.logits[:, -1]
        drawn = sampler.logprobs(logits, ids, ids[:, width:])
        tokens = torch.multinomial(drawn.exp(), 1)
        logprobs.append((reported.logprobs(logits) if reported else drawn).gather(1, tokens))
        ids, mask = torch.cat([ids, tokens], 1), pad(mask, (0, 1), value=1)
    return ids[:, width:], torch.cat(logprobs, 1)


def batch_of(prompts: Sequence[Tensor], tokens: Tensor, logprobs: Tensor) -> dict[str, Tensor]:
    """Prompts padded on the left and completions on the right, as trainers have them."""
    width, length = max(map(len, prompts)), tokens.shape[1]
    ends = torch.randint(length * 3 // 4, length + 1, (len(prompts), 1))
    mask = pad(torch.arange(length) < ends, (width, 0))
    is_prompt = pad(torch.stack([torch.arange(width) >= width - len(one) for one in prompts]), (0, length))
    ids = torch.cat([torch.stack([pad(one, (width - len(one), 0)) for one in prompts]), tokens], 1)
    attended = mask | is_prompt
    return {
        "input_ids": ids * attended,
        "rollout_logprobs": pad(logprobs, (width, 0)) * mask,
        "mask": mask,
        "attention_mask": attended.long(),
    }


def score(model: Any, batch: dict[str, Tensor], sampler: Sampler, fault: str = "") -> Tensor:
    ids, mask = batch["input_ids"], batch["attention_mask"]
    if fault == "packed":
        positions = (mask.cumsum(1) - 1)[mask > 0][None]
        rows = model(ids[mask > 0][None], torch.ones_like(positions), positions).logits[0]
        logits = rows.new_zeros(*ids.shape, rows.shape[-1]).masked_scatter(mask[..., None] > 0, rows)
    elif fault == "no_mask":
        logits = model(ids).logits
    else:
        logits = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits
    logits = logits if fault == "unshifted" else logits.roll(1, 1)
    logits = logits.bfloat16() if fault == "bfloat16_logits" else logits
    return torch.stack(
        [sampler.logprobs(rows).gather(1, own[:, None])[:, 0] for rows, own in zip(logits, ids, strict=True)]
    )


def cast(model: Any, dtype: torch.dtype) -> Any:
    """A copy. Its rotary frequencies stay in float32, as when it is loaded in that dtype."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def earlier(model: Any, size: float) -> dict[str, Tensor]:
    """Each weight as it was before some steps of an optimizer that moves all elements alike."""
    return {
        name: weight + size * weight.float().std() * torch.randn_like(weight).sign()
        for name, weight in model.named_parameters()
    }
