"""The demo: one float32 reference, and three bfloat16 ports of it, two of which have a bug."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from logitcheck.checks.comparison import compare
from logitcheck.checks.result import Comparison
from logitcheck.demo import tiny_model
from logitcheck.models.calling import call_for_logits, context_length
from logitcheck.models.loading import load_model, load_tokenizer, token_decoder
from logitcheck.models.prompts import LONG_PROMPT
from logitcheck.ops import build_info
from logitcheck.report.blocks import Block, Heading, Text
from logitcheck.report.plot import plot_blocks
from logitcheck.report.terminal import print_report, progress_bar

_TINY_SEQUENCES = 4
_PRETRAINED_TOKENS = 96
_LEFTOVER_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Subject:
    """A model in the three forms that the demo needs."""

    description: str
    tokens: torch.Tensor  # [sequences, positions]
    expected: torch.Tensor  # float32 logits
    baseline: torch.Tensor  # bfloat16 logits, with plain attention
    port: Callable[[torch.Tensor], torch.Tensor]  # the bfloat16 model with fused attention
    decode: Callable[[int], str]

    def judge(self, logits: torch.Tensor) -> Comparison:
        return compare(logits, self.expected, baseline=self.baseline, decode=self.decode)


def tiny_subject() -> Subject:
    with progress_bar("Training a tiny transformer") as progress:
        model, losses = tiny_model.train(progress)
    model.requires_grad_(False)
    port = copy.deepcopy(model).bfloat16()
    tokens = tiny_model.stories(_TINY_SEQUENCES, tiny_model.LENGTH, random.Random(1))
    words = tiny_model.WORDS
    sample = " ".join(words[token] for token in tokens[0].tolist()).replace(" .", ".").replace(" ,", ",")
    description = (
        f"a tiny transformer, just trained (loss {losses[0]:.1f} to {losses[-1]:.1f}) on stories such as "
        f'"{sample.split(".")[0]}."'
    )
    return Subject(
        description, tokens, model(tokens, fused=False), port(tokens, fused=False), port, words.__getitem__
    )


def pretrained_subject(name: str, *, trust_remote_code: bool = False) -> Subject:
    load = partial(load_model, name, trust_remote_code=trust_remote_code)

    def run(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return call_for_logits(model, tokens[0].tolist())

    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    model = load()
    tokens = torch.tensor([tokenizer.encode(LONG_PROMPT)[:_PRETRAINED_TOKENS][: context_length(model)]])
    expected = run(model, tokens)
    del model  # one model in memory at a time
    baseline = run(load(dtype="bfloat16", attention="eager"), tokens)
    return Subject(
        name, tokens, expected, baseline, partial(run, load(dtype="bfloat16")), token_decoder(tokenizer)
    )


def _distance_from_float64(comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative error of a position's KL."""
    rows = zip(expected.flatten(0, -2), actual.flatten(0, -2), strict=True)
    logprobs = ((p.double().log_softmax(-1), q.double().log_softmax(-1)) for p, q in rows)
    truth = torch.stack([(p.exp() * (p - q)).nansum() for p, q in logprobs])
    return ((comparison.kl.flatten() - truth).abs() / truth.clamp(min=1e-12)).max().item()


def _in_brief(title: str, comparison: Comparison) -> list[Block]:
    causes = [Text(cause.message, "cause", "Cause: ") for cause in comparison.causes[:1]]
    return [Heading(title), Text(comparison.summary, "passed" if comparison else "failed"), *causes]


def run_demo(model: str | None, *, trust_remote_code: bool = False, plot: str | None = None) -> bool:
    """Print the demo; true if the faithful port passed and both bugs were caught."""
    subject = (
        tiny_subject() if model is None else pretrained_subject(model, trust_remote_code=trust_remote_code)
    )
    tokens = subject.tokens
    setting = {
        "Model": subject.description,
        "Reference": f"its float32 logits, {list(subject.expected.shape)}",
        "Baseline": "a trusted bfloat16 run, to learn how much error is only rounding",
        "Kernels": f"CPU, {build_info()['cpu_isa']}",
    }
    report: list[Block] = [Text(text, label=f"{name:<11}") for name, text in setting.items()]

    logits = subject.port(tokens)
    faithful = subject.judge(logits)
    error = _distance_from_float64(faithful, logits, subject.expected)
    report += _in_brief("1. A faithful port: bfloat16, with fused attention", faithful)
    report.append(Text(f"At every position the KL is within {error:.0e} of float64's, relative."))

    tempered = subject.judge(logits.float() / _LEFTOVER_TEMPERATURE)
    report += _in_brief(f"2. Planted bug: a temperature of {_LEFTOVER_TEMPERATURE} is left in", tempered)

    cut = tokens.shape[-1] * 2 // 3
    forgetful = subject.judge(torch.cat([logits[:, :cut], subject.port(tokens[:, cut:])], dim=1))
    report += [Heading(f"3. Planted bug: the KV cache is lost at position {cut}"), *forgetful.blocks()[1:]]

    as_it_should = faithful.passed and not tempered.passed and not forgetful.passed
    ending: list[Block] = [
        Heading("The faithful port passed and both bugs were caught. Now with your own logits:"),
        Text("logitcheck compare actual.safetensors expected.safetensors", depth=1),
        Text("logitcheck.assert_logits_close(actual, expected)   # in Python", depth=1),
    ]
    mishap = Heading("The demo went wrong: 1 should have passed, and 2 and 3 should have failed.", "failed")
    print_report([*report, *(ending if as_it_should else [mishap])])
    if plot is not None:
        plot_blocks(forgetful.blocks("verbose"), plot)
    return as_it_should
