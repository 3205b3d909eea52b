"""A comparison in words: plain text that fits 80 columns behind pytest's "E   " margin."""

import math
import textwrap
import unicodedata
from typing import TYPE_CHECKING

from logitcheck.report.text import counted, printable

if TYPE_CHECKING:
    from logitcheck.checks.result import Comparison, Gate, Position, Token

_WIDTH = 72
_SHOWN_IN_FULL = 2
_GATE_TITLES = {
    "mean_kl": "mean KL",
    "median_kl": "median KL",
    "p99_kl": "p99 KL",
    "max_kl": "max KL",
    "logprob_gap": "top-k logprob gap",
    "non_finite_rows": "non-finite rows",
    "infinite_kl_rows": "rows of infinite KL",
    "baseline_mean_kl": "baseline mean KL",
}


def number(value: float) -> str:
    """Three digits at most: 0.0871 is "8.7e-2", 4.8412 is "4.84"."""
    if isinstance(value, int) or not math.isfinite(value):
        return str(value)
    if value == 0 or 0.1 <= abs(value) < 999:
        return f"{value:.3g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"


def paragraph(text: str, first: str = "", rest: str | None = None) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    # A wide character takes two columns, and textwrap counts it as one.
    width = max(_WIDTH - (_columns(text) - len(text)), _WIDTH // 2)
    return textwrap.wrap(text, width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


def summary(comparison: "Comparison") -> str:
    gate = comparison.tightest
    verdict = "PASSED" if comparison.passed else "FAILED"
    if gate.passed or gate.usage < math.inf:
        return f"{verdict}: {_title(gate)} {number(gate.value)} is {_share(gate)} limit {number(gate.limit)}"
    return f"{verdict}: {_title(gate)}: {number(gate.value)}, limit {number(gate.limit)}"


def report(comparison: "Comparison") -> str:
    sections = [
        paragraph(summary(comparison), rest="  "),
        _causes(comparison),
        _gates(comparison),
        _statistics(comparison),
        [] if comparison.passed else _worst(comparison.worst),
        [line for warning in comparison.warnings for line in paragraph(warning, "Warning: ", "  ")],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _title(gate: "Gate") -> str:
    return _GATE_TITLES.get(gate.name) or printable(gate.name.replace("_", " "), 24)


def _share(gate: "Gate") -> str:
    return f"{gate.usage:.0%} of its" if gate.passed else f"{number(gate.usage)}x its"


def _causes(comparison: "Comparison") -> list[str]:
    lines = []
    for index, cause in enumerate(comparison.causes):
        lead = "Also" if index else "Likely cause"
        lines += paragraph(f"{lead} ({cause.kind}): {cause.message}", rest="  ")
    return lines + [line for hint in comparison.hints for line in paragraph(hint, rest="  ")]


def _gates(comparison: "Comparison") -> list[str]:
    sources = [] if comparison.profile is None else [f"profile {comparison.profile}"]
    if comparison.noise_factor is not None:
        sources.append(f"baseline, noise factor {comparison.noise_factor:g}")
    width = max(len(_title(gate)) for gate in comparison.gates)
    lines = [f"Limits ({'; '.join(sources) or 'as given'})"]
    for gate in comparison.gates:
        mark, relation = ("ok", "<=") if gate.passed else ("FAIL", "> ")
        usage = (
            "" if gate.usage == math.inf else f"{gate.usage:.0%}" if gate.passed else f"{number(gate.usage)}x"
        )
        numbers = f"{number(gate.value):>8} {relation} {number(gate.limit):<8}"
        lines.append(f"  {mark:<4}  {_title(gate):<{width}}  {numbers}{usage:>7}".rstrip())
        if gate.where is not None and not gate.passed:
            lines += paragraph(f"at {gate.where}", " " * 10)
    return lines


def _statistics(c: "Comparison") -> list[str]:
    dtypes = ", ".join(f"{side} {dtype}" for side, dtype in c.dtypes.items())
    masked = c.mask.numel() - c.tokens
    scope = counted(c.tokens, "token") + (f" ({masked} more masked)" if masked else "")
    quantiles = {"mean": c.mean_kl, "median": c.median_kl, "p99": c.p99_kl, "max": c.max_kl}
    facts = {
        "Compared": f"{scope}, vocabulary {c.vocab_size}",
        "Dtypes": dtypes,
        "KL": ", ".join(f"{name} {number(value)}" for name, value in quantiles.items()),
    }
    if c.covered_mass is not None:
        facts[""] = (
            f"a lower bound, from fingerprints; the ids both sides know hold {c.covered_mass:.1%} of the mass"
        )
    facts["Top-1"] = f"agrees on {math.floor(round(c.top1_agreement * 1000, 6)) / 10:g}% of tokens"
    if (targets := c.targets) is not None:
        facts["Targets"] = (
            f"perplexity {targets.actual_perplexity:.5g} against {targets.expected_perplexity:.5g} expected; "
            f"logprob gap mean {number(targets.mean_logprob_gap)}, max {number(targets.max_logprob_gap)}"
        )
    return [line for name, fact in facts.items() for line in paragraph(fact, f"{name:<10}")]


def _worst(positions: list["Position"]) -> list[str]:
    # Rows a hundred times better than the worst are not part of its story.
    shown = [p for p in positions if not p.kl <= positions[0].kl / 100 or p.kl == math.inf]
    if shown and math.isnan(shown[0].kl):
        shown = [p for p in shown if math.isnan(p.kl)]
    lines = ["Worst positions, with the logprobs of both sides' top tokens"] if shown else []
    for index, position in enumerate(shown):
        lines += paragraph(f"{position.label}: KL {number(position.kl)}", "  ", "    ")
        if index < _SHOWN_IN_FULL and position.tokens:
            lines.append(f"    {'token':>7}  {'expected':>10}  {'actual':>10}  {'gap':>8}")
            lines += [_token_line(token) for token in position.tokens]
    return lines


def _token_line(token: "Token") -> str:
    expected = ("<=" if token.at_most == "expected" else "") + _logprob(token.expected)
    actual = ("<=" if token.at_most == "actual" else "") + _logprob(token.actual)
    gap = "" if token.at_most else _logprob(token.actual - token.expected)
    text = "" if token.text is None else _quoted(token.text)
    return f"    {token.id:>7}  {expected:>10}  {actual:>10}  {gap:>8}  {text}".rstrip()


def _logprob(value: float) -> str:
    return f"{value:.4f}" if 1e-3 <= abs(value) < 100 else number(value)


def _quoted(text: str) -> str:
    limit = 22
    while _columns(shown := printable(text, limit)) > 22:
        limit -= 1
    return f'"{shown}"'


def _columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)
