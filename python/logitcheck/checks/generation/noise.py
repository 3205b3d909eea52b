"""A server against itself: how much its logprobs move with nothing changed but the way they are asked for."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from logitcheck.checks.generation.prompts import (
    Continuation,
    Prompt,
    blank_row_reasons,
    continuation,
    encoded,
    limits_for,
)
from logitcheck.errors import InputError, as_input_error
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.logits.noise import limits_above
from logitcheck.logits.result import Comparison
from logitcheck.report.blocks import Block, Column, Fields, Row, Table, Text, Verbosity, section
from logitcheck.report.text import number
from logitcheck.runners.servers.server import Server
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import LOGIT_LIMITS, PROFILES, Limits
from logitcheck.verdict.result import Result

_LOAD_TOKENS = 8


@dataclass(eq=False, repr=False)
class NoiseFloor(Result):
    """What `measure_noise` found. It passes if every run keeps within the limits.

    Attributes:
        runs: The comparisons "prefill", "prefill under load", "decode" and "decode under load", each against
            a prefill on the idle server.
        gaps: Why rows had no logprobs, where that is known.
    """

    runs: dict[str, Comparison]
    gaps: Sequence[str] = ()

    def __post_init__(self) -> None:
        worst: dict[str, Gate] = {}
        for name, run in self.runs.items():
            for gate in run.gates:
                if gate.name not in worst or gate.usage > worst[gate.name].usage:
                    worst[gate.name] = replace(gate, where=", ".join(filter(None, [name, gate.where])))
        self.gates = list(worst.values())
        self.causes = [cause for run in self.runs.values() for cause in run.causes][:1]
        self.warnings = list(dict.fromkeys(warning for run in self.runs.values() for warning in run.warnings))
        self.resolution = self.runs["decode"].resolution
        self.gaps = [*self.gaps, *(gap for run in self.runs.values() for gap in run.gaps)]
        self.hints, self.given = [], next(iter(self.runs.values())).given

    @property
    def coverage(self) -> Coverage:
        return min((run.coverage for run in self.runs.values()), key=lambda coverage: coverage.values)

    @property
    def floor(self) -> dict[str, float]:
        """The largest of each statistic over the runs."""
        found = [_statistics(run) for run in self.runs.values()]
        return {name: max(run[name] for run in found) for name in found[0]}

    @property
    def suggested_limits(self) -> Limits:
        """For checking this server against a recording of itself, as after an upgrade."""
        least, rows = PROFILES["float32"], min(run.tokens for run in self.runs.values())
        return Limits(**{name: max(least[name], x) for name, x in limits_above(self.floor, rows).items()})

    def figures(self) -> list[Block]:
        name, run = max(self.runs.items(), key=lambda pair: pair[1].tightest.usage)
        return run.figures(f"This is the noisiest run, {name}.")

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        columns = [
            Column("run"),
            *(Column(name, True) for name in ("tokens", "mean KL", "max KL", "logprob gap")),
        ]
        rows = [
            Row([name, str(run.tokens), *map(number, _statistics(run).values())], "" if run else run.status)
            for name, run in self.runs.items()
        ]
        suggested = self.suggested_limits if self.passed else None
        advice = ", ".join(f"{name} {number(limit)}" for name, limit in (suggested or {}).items())
        return [
            *self._verdict_blocks(),
            *self._cause_blocks(),
            *section([Table(columns, rows)], "Against a prefill on the idle server; KL is a lower bound"),
            *section([Text(f"Limits for this server against itself: {advice}.")] * self.passed),
            *self._gate_blocks(),
            *self._warning_blocks(),
            Fields({"runs": self.runs, "floor": self.floor, "suggested_limits": suggested}),
        ]


def measure_noise(
    server: Server,
    prompts: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    max_tokens: int = 32,
    top_k: int = 20,
    decode: Callable[[int], str] | None = None,
    limits: Limits | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> NoiseFloor:
    """Measure how much a server's logprobs move when only the way of asking changes.

    The same tokens are scored by prefill and by decoding, each on the idle server and under load. The load
    is `server.concurrency - 1` other requests at a time.

    Args:
        server: The server to measure.
        prompts: In any form that `check_generation` takes. By default, a few short texts.
        max_tokens: How many tokens to generate after each prompt.
        top_k: How many of each position's likeliest tokens to ask for.
        decode: A function from a token id to its text, for the report.
        limits: What each run must keep within. By default, the profile of `server.dtype`.
        progress: Called with the number of prompts done and their total.

    Returns:
        The four comparisons, their worst figures, and limits that allow for this noise.

    Examples:
        >>> server = lc.Server(url)
        >>> limits = lc.measure_noise(server, [token_ids], max_tokens=16).suggested_limits
        >>> lc.compare(server.score(token_ids), server.score(token_ids), limits=limits).passed
        True
    """
    if server.concurrency < 2:
        raise InputError("putting a server under load needs a concurrency of at least 2")
    names = ("prefill", "prefill under load", "decode", "decode under load")
    limits, given = Limits.given(LOGIT_LIMITS, limits), encoded(server, prompts)
    pairs: dict[str, list[tuple[Continuation, TopLogprobs]]] = {name: [] for name in names}

    def prefill(text: Continuation) -> TopLogprobs:
        return server.score(text.tokens, top_k, start=text.positions.start, reuse_cache=False)

    for index, prompt in enumerate(given):
        alone = continuation(server, prompt, max_tokens, top_k)
        expected, again = prefill(alone), prefill(alone)
        with _under_load(server, given):
            loaded, loaded_prefill = continuation(server, prompt, max_tokens, top_k), prefill(alone)
        runs = alone._replace(top=again), alone._replace(top=loaded_prefill), alone, loaded
        for name, text in zip(names, runs, strict=True):
            pairs[name].append((text, expected if text.tokens == alone.tokens else prefill(text)))
        if progress is not None:
            progress(index + 1, len(given))
    texts = [text for run in pairs.values() for text, _ in run]
    gaps, limits = blank_row_reasons(texts, limits), limits_for(server, limits, texts)
    with as_input_error():
        return NoiseFloor({name: _compared(pairs[name], top_k, limits, decode) for name in names}, gaps)


def _compared(
    pairs: list[tuple[Continuation, TopLogprobs]],
    top_k: int,
    limits: Limits,
    decode: Callable[[int], str] | None,
) -> Comparison:
    stream, texts = ComparisonStream(top_k=max(top_k, 1), limits=limits), [text for text, _ in pairs]
    for text, expected in pairs:
        stream.add(text.top, expected)
    return stream.finish(
        lengths=[len(text.top) for text in texts],
        first_positions=[text.positions.start for text in texts],
        input_ids=[text.tokens for text in texts],
        decode=decode,
    )


def _statistics(run: Comparison) -> dict[str, float]:
    return {"mean_kl": run.mean_kl, "max_kl": run.max_kl, "logprob_gap": float(run.logprob_gap.max())}


@contextmanager
def _under_load(server: Server, prompts: list[Prompt]) -> Iterator[None]:
    """Requests of unequal lengths, so that the batches keep changing. A failure among them is raised."""
    has_begun, is_done = threading.Event(), threading.Event()

    def keep_busy(worker: int) -> None:
        for prompt in cycle([*prompts[worker % len(prompts) :], *prompts]):
            try:
                server.generate(prompt.tokens, _LOAD_TOKENS + worker, 1)
            finally:
                has_begun.set()
            if is_done.is_set():
                return

    with ThreadPoolExecutor(server.concurrency - 1) as pool:
        outcomes = pool.map(keep_busy, range(server.concurrency - 1))
        try:
            has_begun.wait()  # or a quick run could end before there is any load
            yield
        finally:
            is_done.set()
        list(outcomes)
