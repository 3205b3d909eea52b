"""The setups, each with the side and the cause that a check should name."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

import logitcheck as lc

from .sides import Sampler, batch_of, cast, earlier, generate, score

_QUESTIONS = (
    *(
        "Write a story about a lighthouse.",
        "Why is the sky blue?",
        "Give me three unusual ideas for a picnic in winter.",
    ),
    *(
        "Explain to a child how bread is made, step by step.",
        "What is 17 times 23? Think it through.",
        "Describe a city.",
    ),
    *(
        "Write a poem about rain on a tin roof at night.",
        "Write a Python function that merges two sorted lists.",
    ),
)


@dataclass(frozen=True)
class Case:
    side: str | None = None
    kind: str | None = None  # None for a fault that no experiment can undo
    engine: Sampler = field(default_factory=Sampler)
    reported: Sampler | None = None
    trainer: Sampler = field(default_factory=Sampler)
    declared: dict[str, Any] = field(default_factory=dict)
    fault: str = ""
    stale: str = ""  # a pattern for the weights that the engine has old
    module: str = ""
    step: float = 0.05
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.bfloat16, torch.bfloat16)  # trainer's and engine's


def _declared(**settings: Any) -> Case:
    return Case(engine=Sampler(**settings), trainer=Sampler(**settings), declared=settings)


_FLOAT32 = (torch.float32, torch.float32)
HARMLESS = {
    "bfloat16": Case(),
    "float32": Case(dtypes=_FLOAT32),
    "float16": Case(dtypes=(torch.float16, torch.float16)),
    "float32_trainer": Case(dtypes=(torch.float32, torch.bfloat16)),
    "eager_engine": Case(fault="eager"),
    "bfloat16_logprobs": Case(fault="bfloat16_logprobs"),
    "no_trainer_logprobs": Case(fault="no_trainer_logprobs"),
    "declared_temperature": _declared(temperature=0.7),
    "declared_top_p": _declared(top_p=0.9),
    "declared_filters": _declared(temperature=0.7, top_k=20, top_p=0.8),
    "synced": Case(stale="nothing", step=0.01),
    "stale_on_purpose": Case(stale="*", declared={"stale": True}),
}
FAULTS = {
    "top_p_0.99": Case("rollout", "filter", Sampler(top_p=0.99)),
    "top_p_0.9": Case("rollout", "filter", Sampler(top_p=0.9)),
    "top_k_50": Case("rollout", "filter", Sampler(top_k=50)),
    "min_p": Case("rollout", "filter", Sampler(min_p=0.05)),
    "generation_config": Case("rollout", "filter", Sampler(0.7, 0.8, 20)),
    "raw_logprobs_under_top_p": Case("rollout", "filter", Sampler(top_p=0.8), Sampler()),
    "greedy": Case("rollout", "filter", Sampler(top_k=1), Sampler()),
    "trainer_lacks_top_p": replace(_declared(top_p=0.9), side="trainer", kind="filter", trainer=Sampler()),
    "temperature_0.95": Case("rollout", "scale", Sampler(0.95)),
    "raw_logprobs_under_temperature": replace(
        _declared(temperature=0.7), side="rollout", kind="scale", reported=Sampler()
    ),
    "trainer_lacks_temperature": replace(
        _declared(temperature=0.8), side="trainer", kind="scale", trainer=Sampler()
    ),
    "fused_head_lacks_softcap": Case("trainer", "softcap", fault="softcap"),
    "repetition_penalty": Case("rollout", "penalty", Sampler(repetition=1.2)),
    "frequency_penalty": Case("rollout", "penalty", Sampler(frequency=0.5)),
    "late_logprobs": Case("rollout", "shift", fault="late"),
    "unshifted_labels": Case("trainer", "shift", fault="unshifted"),
    "attends_to_padding": Case("trainer", "input_padding", fault="no_mask"),
    "packed": Case("trainer", "packing", fault="packed"),
    "second_bos": Case("rollout", "tokenization", fault="bos"),
    "encoded_again": Case("trainer", "tokenization", fault="encoded_again"),
    "window": Case("rollout", "position", fault="window"),
    "decoding_positions": Case("rollout", "position", fault="positions"),
    "bfloat16_logits": Case("trainer", "precision", fault="bfloat16_logits", dtypes=_FLOAT32),
    "stale": Case("rollout", "stale_weights", stale="*"),
    "slightly_stale": Case("rollout", "stale_weights", stale="*", step=0.004),
    "stale_mlp": Case(
        "rollout", "stale_weights", stale="*.layers.1.mlp.*", module="model.layers.1.mlp", step=0.1
    ),
    "stale_values": Case(
        "rollout", "stale_weights", stale="*.v_proj.*", module="model.layers.*.self_attn.v_proj"
    ),
    "stale_under_filters": replace(
        _declared(top_k=20, top_p=0.8), side="rollout", stale="*", fault="no_previous"
    ),
    "stale_unknown": Case("rollout", stale="*", fault="no_previous"),
    "rotary_base": Case("rollout", fault="rotary"),
}
CASES = HARMLESS | FAULTS


@torch.no_grad()
def arguments_of(
    case: Case, model: Any, tokenizer: Any, seed: int, rows: int = 8, length: int = 64
) -> dict[str, Any]:
    """Those of `check_rollout`."""
    torch.manual_seed(seed)
    prompts = prompts_for(model, tokenizer, rows)
    trainer, engine = (cast(model, dtype) for dtype in case.dtypes)
    options: dict[str, Any] = {"model": trainer, "tokenizer": tokenizer, **case.declared}
    if case.stale:
        previous = earlier(trainer, case.step)
        engine.load_state_dict(
            {name: one for name, one in previous.items() if fnmatchcase(name, case.stale)}, strict=False
        )
        options |= {} if case.fault == "no_previous" else {"previous": previous}
    if case.fault == "eager":
        engine.set_attn_implementation("eager")
    if case.fault == "rotary":
        engine.model.rotary_emb.inv_freq **= 0.9
    width = max(map(len, prompts))

    def on_step(step: int, arguments: dict[str, Any]) -> None:
        if case.fault == "positions" and step:
            arguments["position_ids"] += 3
        if case.fault == "window":
            arguments["attention_mask"][:, : max(step - 12, 0) and -(width + 12)] = 0

    cap = 30.0 if tokenizer else 4.0  # the tiny models' logits are smaller
    sampler = Sampler(softcap=cap) if case.fault == "softcap" else case.engine
    bos = torch.tensor([model.config.bos_token_id] * (case.fault == "bos"), dtype=torch.long)
    tokens, logprobs = generate(
        engine, [torch.cat([bos, one]) for one in prompts], length, sampler, case.reported, on_step
    )
    if case.fault == "encoded_again":
        tokens, logprobs = _encoded_again(engine, prompts, tokens, tokenizer)
    logprobs = logprobs.roll(1, 1) if case.fault == "late" else logprobs
    batch = batch_of(prompts, tokens, logprobs.bfloat16() if case.fault == "bfloat16_logprobs" else logprobs)
    if case.fault != "no_trainer_logprobs":
        options["trainer_logprobs"] = score(trainer, batch, case.trainer, case.fault)
    if case.fault == "softcap":
        trainer.lm_head.register_forward_hook(lambda _, __, logits: cap * (logits / cap).tanh())
    return options | batch


def outcome(case: Case, result: lc.RolloutResult) -> str:
    if case.side is None:
        return "quiet" if result.passed else "FALSE ALARM"
    if result.status != "failed":
        return "MISSED"
    kinds = [cause.kind for cause in result.causes]
    if result.side not in (case.side, None) or (kinds and kinds[0] != case.kind):
        return "WRONG"
    is_placed = not case.module or (kinds and result.causes[0].evidence["modules"] == [case.module])
    return "right" if result.side and is_placed and bool(kinds) == bool(case.kind) else "vague"


def prompts_for(model: Any, tokenizer: Any, rows: int) -> list[Tensor]:
    if tokenizer is None:
        return [
            torch.randint(3, model.config.vocab_size, (int(torch.randint(4, 16, ())),)) for _ in range(rows)
        ]
    chats = (
        [{"role": "user", "content": _QUESTIONS[at % len(_QUESTIONS)]}]
        for at in torch.randperm(max(rows, 8))[:rows]
    )
    texts = (tokenizer.apply_chat_template(one, tokenize=False, add_generation_prompt=True) for one in chats)
    return [torch.tensor(tokenizer.encode(one, add_special_tokens=False)) for one in texts]


def _encoded_again(
    engine: Any, prompts: list[Tensor], tokens: Tensor, tokenizer: Any
) -> tuple[Tensor, Tensor]:
    """The engine spelt one long word of each completion in two tokens, which encoding the text makes one."""
    logprobs = []
    for prompt, own in zip(prompts, tokens.tolist(), strict=True):
        for at in range(int(torch.randint(4, len(own) // 2, ())), len(own)):
            text = tokenizer.decode(own[at])
            if (
                len(
                    spelling := [
                        one
                        for part in (text[:3], text[3:])
                        for one in tokenizer.encode(part, add_special_tokens=False)
                    ]
                )
                == 2
            ):
                own[at : at + 1] = spelling
                break
        ids = torch.cat([prompt, torch.tensor(own)])[None]
        scored = score(engine, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, Sampler())
        logprobs.append(scored[0, len(prompt) :][: tokens.shape[1]])
    return tokens, torch.stack(logprobs)
