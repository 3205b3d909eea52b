"""The demo: one float32 reference, and four bfloat16 ports of it, three of which have a bug."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from logitcheck.checks.model.check import check_model
from logitcheck.demo import tiny_model
from logitcheck.logits.comparison import compare
from logitcheck.logits.result import Comparison
from logitcheck.ops import build_info
from logitcheck.report.blocks import Block, Code, Heading, Text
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


class _PlantedBug(NamedTuple):
    port: Any
    module: str
    description: str


@dataclass(frozen=True)
class Subject:
    description: str
    tokens: torch.Tensor  # [sequences, positions]
    reference: Any  # in float32, with plain attention
    port: Any  # in bfloat16, with fused attention
    baseline: torch.Tensor  # the logits in bfloat16, with plain attention
    decode: Callable[[int], str]
    plant_bug: Callable[[Any], _PlantedBug | None]  # inside one module of the port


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
    return Subject(description, tokens, model, port, baseline, words.__getitem__, _miscopy_attention)


def pretrained_subject(name: str, *, trust_remote_code: bool = False) -> Subject:
    load = partial(load_model, name, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    model = load(dtype="bfloat16", attention="eager")
    tokens = torch.tensor([tokenizer.encode(LONG_PROMPT)[:_PRETRAINED_TOKENS][: context_length(model)]])
    baseline = _logits(model, tokens)
    del model
    reference, port = load(attention="eager"), load(dtype="bfloat16")
    return Subject(name, tokens, reference, port, baseline, token_decoder(tokenizer), _scale_attention)


def _logits(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return torch.cat([call_for_logits(model, sequence.tolist()) for sequence in tokens])


def _miscopy_attention(port: Any) -> _PlantedBug:
    port = copy.deepcopy(port)
    port.blocks[1].attention.__class__ = tiny_model.MiscopiedAttention
    return _PlantedBug(port, "blocks.1.attention", "one line of a rewritten attention is wrong")


def _scale_attention(port: Any) -> _PlantedBug | None:
    """In place, since a pretrained model may be too large to copy."""
    scaled = [one for one in port.named_modules() if type(getattr(one[1], "scaling", 0)) is float]
    if not scaled:
        return None
    name, attention = scaled[len(scaled) // 2]
    attention.scaling *= _SCALE_ERROR
    return _PlantedBug(port, name, f"one layer's attention scale is {_SCALE_ERROR - 1:.0%} too large")


def _look_inside(subject: Subject, judge: Judge) -> tuple[list[Block], list[Block] | None]:
    """The report on a bug inside one module, and the line to end with. None if the bug was not placed."""
    if (bug := subject.plant_bug(subject.port)) is None:
        return [Heading("4. Left out: this model's attention has no scale to plant a bug in")], []
    logits = judge(_logits(bug.port, subject.tokens))
    result = check_model(bug.port, subject.reference, inputs=subject.tokens, probes=[])
    told = "The logits hide it." if logits else "The logits cannot say where."
    blocks: list[Block] = [
        Heading(f"4. Planted bug: {bug.description}"),
        Text(f"{told} lc.check_model(port, reference) looks inside:"),
        Text(result.headline, result.status),
        *(Text(detail, depth=1) for detail in result.details),
    ]
    if result.module != bug.module or not result.source:
        return blocks, None
    return blocks, [Text("The last one comes from this line:", "cause"), Code(result.faults[0].lines[:1])]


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
        "Check": "lc.compare(logits, reference_logits, baseline=...)",
        "Kernels": f"CPU, {build_info()['cpu_isa']}",
    }
    report: list[Block] = [Text(text, label=f"{name:<11}") for name, text in setting.items()]

    logits = _logits(subject.port, tokens)
    faithful = judge(logits)
    error = _distance_from_float64(faithful, logits, expected)
    report += _in_brief("1. A faithful port: bfloat16, with fused attention", faithful)
    report.append(Text(f"Each token's KL agrees with float64 arithmetic to a relative {error:.0e}."))

    tempered = judge(logits.float() / _LEFTOVER_TEMPERATURE)
    report += _in_brief(f"2. Planted bug: a temperature of {_LEFTOVER_TEMPERATURE} is left in", tempered)

    cut = tokens.shape[-1] * 2 // 3
    forgetful = judge(torch.cat([logits[:, :cut], _logits(subject.port, tokens[:, cut:])], dim=1))
    report += _in_brief(f"3. Planted bug: the KV cache is lost at position {cut}", forgetful)

    blocks, faulty_line = _look_inside(subject, judge)
    are_right = faithful.passed and tempered.status == forgetful.status == "failed"
    if as_it_should := are_right and faulty_line is not None:
        ending = [Heading("The faithful port passed and every bug was caught."), *(faulty_line or [])]
    else:
        ending = [Heading("The demo went wrong: 1 should pass, and the others should fail.", "failed")]
    print_report([*report, *blocks, *ending])
    if plot is not None:
        plot_blocks(forgetful.blocks("verbose"), plot)
    return as_it_should
