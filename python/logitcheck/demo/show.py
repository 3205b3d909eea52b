"""The demo: one float32 reference, and four bfloat16 ports of it, three of which have a bug."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from logitcheck.checks.model.check import check_model
from logitcheck.demo import tiny_model
from logitcheck.logits.comparison import compare
from logitcheck.logits.result import Comparison
from logitcheck.ops import build_info
from logitcheck.report.blocks import Block, Heading, Text
from logitcheck.report.plot import plot_blocks
from logitcheck.report.terminal import print_report, progress_bar
from logitcheck.runners.models.calling import call_for_logits, context_length
from logitcheck.runners.models.loading import load_model, load_tokenizer, token_decoder
from logitcheck.runners.models.prompts import LONG_PROMPT

_TINY_SEQUENCES = 4
_PRETRAINED_TOKENS = 96
_LEFTOVER_TEMPERATURE = 0.7
_SCALE_ERROR = 1.02

Judge = Callable[[torch.Tensor], Comparison]


@dataclass(frozen=True)
class Subject:
    description: str
    tokens: torch.Tensor  # [sequences, positions]
    reference: Any  # in float32, with plain attention
    port: Any  # in bfloat16, with fused attention
    baseline: torch.Tensor  # the logits in bfloat16, with plain attention
    decode: Callable[[int], str]


def tiny_subject() -> Subject:
    with progress_bar("Training a tiny transformer") as progress:
        model, losses = tiny_model.train(progress)
    port = copy.deepcopy(model).bfloat16()
    model.set_attn_implementation("eager")
    tokens = tiny_model.stories(_TINY_SEQUENCES, tiny_model.LENGTH, random.Random(1))
    words = tiny_model.WORDS
    sample = " ".join(words[token] for token in tokens[0].tolist()).replace(" .", ".").replace(" ,", ",")
    description = (
        f"a tiny transformer, just trained (loss {losses[0]:.1f} to {losses[-1]:.1f}) on stories such as "
        f'"{sample.split(".")[0]}."'
    )
    baseline = _logits(copy.deepcopy(model).bfloat16(), tokens)
    return Subject(description, tokens, model, port, baseline, words.__getitem__)


def pretrained_subject(name: str, *, trust_remote_code: bool = False) -> Subject:
    load = partial(load_model, name, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    model = load(dtype="bfloat16", attention="eager")
    tokens = torch.tensor([tokenizer.encode(LONG_PROMPT)[:_PRETRAINED_TOKENS][: context_length(model)]])
    baseline = _logits(model, tokens)
    del model
    reference, port = load(attention="eager"), load(dtype="bfloat16")
    return Subject(name, tokens, reference, port, baseline, token_decoder(tokenizer))


def _logits(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return torch.cat([call_for_logits(model, sequence.tolist()) for sequence in tokens])


def _faulty_module(subject: Subject, judge: Judge) -> tuple[list[Block], bool]:
    """A bug too small to show in the logits."""
    scaled = [
        (name, module)
        for name, module in subject.port.named_modules()
        if type(getattr(module, "scaling", 0)) is float
    ]
    if not scaled:
        return [Heading("4. Left out: this model's attention has no scale to plant a bug in")], True
    name, attention = scaled[len(scaled) // 2]
    with patch.object(attention, "scaling", attention.scaling * _SCALE_ERROR):
        logits = judge(_logits(subject.port, subject.tokens))
        result = check_model(subject.port, subject.reference, inputs=subject.tokens, probes=[])
    blocks: list[Block] = [
        Heading(f"4. Planted bug: one layer's attention scale is {_SCALE_ERROR - 1:.0%} too large"),
        Text(f"The logits {'hide' if logits else 'show'} it. check_model(port, reference) looks inside:"),
        *result.blocks("minimal")[2:],
    ]
    return blocks, result.module == name


def _distance_from_float64(comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative error of a position's KL."""
    rows = zip(expected.flatten(0, -2), actual.flatten(0, -2), strict=True)
    logprobs = ((p.double().log_softmax(-1), q.double().log_softmax(-1)) for p, q in rows)
    truth = torch.stack([(p.exp() * (p - q)).nansum() for p, q in logprobs])
    return ((comparison.kl.flatten() - truth).abs() / truth.clamp(min=1e-12)).max().item()


def _in_brief(title: str, comparison: Comparison) -> list[Block]:
    causes = [Text(cause.message, "cause", "Cause: ") for cause in comparison.causes[:1]]
    return [Heading(title), Text(comparison.summary, comparison.status), *causes]


def run_demo(model: str | None, *, trust_remote_code: bool = False, plot: str | None = None) -> bool:
    """Print the demo; true if the faithful port passed and every bug was caught."""
    subject = (
        tiny_subject() if model is None else pretrained_subject(model, trust_remote_code=trust_remote_code)
    )
    tokens = subject.tokens
    expected = _logits(subject.reference, tokens)
    judge = partial(compare, expected=expected, baseline=subject.baseline, decode=subject.decode)
    setting = {
        "Model": subject.description,
        "Reference": f"its float32 logits, {list(expected.shape)}",
        "Baseline": "a trusted bfloat16 run, to learn how much error is only rounding",
        "Kernels": f"CPU, {build_info()['cpu_isa']}",
    }
    report: list[Block] = [Text(text, label=f"{name:<11}") for name, text in setting.items()]

    logits = _logits(subject.port, tokens)
    faithful = judge(logits)
    error = _distance_from_float64(faithful, logits, expected)
    report += _in_brief("1. A faithful port: bfloat16, with fused attention", faithful)
    report.append(Text(f"At every position the KL is within {error:.0e} of float64's, relative."))

    tempered = judge(logits.float() / _LEFTOVER_TEMPERATURE)
    report += _in_brief(f"2. Planted bug: a temperature of {_LEFTOVER_TEMPERATURE} is left in", tempered)

    cut = tokens.shape[-1] * 2 // 3
    forgetful = judge(torch.cat([logits[:, :cut], _logits(subject.port, tokens[:, cut:])], dim=1))
    report += [Heading(f"3. Planted bug: the KV cache is lost at position {cut}"), *forgetful.blocks()[1:]]

    blocks, is_named = _faulty_module(subject, judge)
    report += blocks

    as_it_should = faithful.passed and tempered.status == forgetful.status == "failed" and is_named
    ending: list[Block] = [
        Heading("The faithful port passed and every bug was caught. Now with your own:"),
        Text("logitcheck.assert_models_close(port, reference)    # in Python", depth=1),
        Text("logitcheck.assert_logits_close(actual, expected)", depth=1),
        Text("logitcheck models ACTUAL EXPECTED                  # in a shell", depth=1),
        Text("logitcheck compare actual.safetensors expected.safetensors", depth=1),
    ]
    mishap = Heading(
        "The demo went wrong: 1 should have passed, and the others should have failed.", "failed"
    )
    print_report([*report, *(ending if as_it_should else [mishap])])
    if plot is not None:
        plot_blocks(forgetful.blocks("verbose"), plot)
    return as_it_should
