"""Distils a pretrained model into one of a layer, on one text, without building the logits of either.

The student first learns from the teacher's top 64, as a server would give them, and then from its whole head.

    python examples/distil.py [TEACHER]
"""

import sys
from functools import partial
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import logitcheck as lc

TEXT = (files("logitcheck") / "runners" / "models" / "long_prompt.txt").read_text(encoding="utf-8")
BATCH, LENGTH, PROMPT, STEPS = 2, 48, 16, 15


def head_of(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The last hidden states, and the weight that makes logits of them."""
    return model.base_model(ids).last_hidden_state, model.get_output_embeddings().weight


def main(name: str = "distilbert/distilgpt2") -> None:
    torch.manual_seed(0)
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    ids = ids[0, : BATCH * LENGTH].view(BATCH, LENGTH)
    mask = (torch.arange(LENGTH) >= PROMPT).expand(BATCH, LENGTH)  # the prompt's rows are never multiplied
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    teacher = lc.Logits.from_hidden(*head_of(model, ids))
    top = lc.topk_logprobs(teacher, 64)

    config = LlamaConfig(
        vocab_size=teacher.shape[-1],
        hidden_size=32,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    student = LlamaForCausalLM(config)
    losses = {"top-64 KL": partial(lc.kl_divergence, top), "JS": partial(lc.js_divergence, teacher)}
    for kind, divergence in losses.items():
        # Adam's moments from the larger loss would stall the smaller one.
        optimizer = torch.optim.Adam(student.parameters(), lr=0.02)
        for step in range(STEPS):
            logits = lc.Logits.from_hidden(*head_of(student, ids), mask=mask)
            loss = divergence(logits).sum() / mask.sum()
            print(f"step {step:2}  {kind:9}  {loss.item():.3f}")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
