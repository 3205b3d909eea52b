"""Checking an implementation against a golden file, one record at a time."""

import os
from collections.abc import Callable, Collection
from itertools import count
from typing import Any

from logitcheck.checks.golden.judge import RecordJudge
from logitcheck.checks.golden.result import GoldenResult
from logitcheck.checks.golden.rules import LIMITS, GoldenRules, golden_limits
from logitcheck.checks.golden.sources import Path, Sources
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.logits.blind_spots import SKIPS
from logitcheck.memory import release_freed_memory
from logitcheck.runners.models.prompts import unreached_window
from logitcheck.runners.models.scoring import Scorer, bos_token
from logitcheck.runners.servers.server import Server
from logitcheck.verdict.coverage import SAME_FILE
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.skip import Skip, checked_skip

_UNKNOWN_BOS = (
    "if the model adds a BOS token, llama.cpp put it first in every chunk, which its file does not show; "
    "give that token's id as bos_token_id"
)


def check_golden(
    golden: Path,
    actual: Path | Scorer,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    max_kl_div: float | None = None,
    profile: str | None = None,
    token_size: int | None = None,
    skip_first_token: bool = False,
    skip_token_ids: Collection[int] = (),
    clip_logits_epsilon: float | None = None,
    decode: Callable[[int], str] | None = None,
    baseline: Path | Scorer | None = None,
    skip: Skip = None,
    limits: Limits | None = None,
    top_k: int = 20,
    tokenizer: Any = None,
    bos_token_id: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> GoldenResult:
    """Check every record of the file `golden`. The result is true if it passed, and prints as the report.

    `actual` is another such file, a `torch.nn.Module` that takes ids of shape [1, positions], a function that
    takes a list of ids, or a `Server`. `baseline` is a trusted run at `actual`'s precision, in any of those
    forms, whose error sets the limits. `progress` is called with the rows that a server has scored of a
    record, and their total. `skip` is as in `compare`, and may also be "window". The options are those of
    `logitcheck golden`. Raises ValueError on bad input.

    >>> from types import SimpleNamespace
    >>> model, tokenizer = torch.nn.Embedding(256, 256), SimpleNamespace(encode=str.encode)
    >>> _ = lc.record_golden("golden.jsonl", model, tokenizer, ["Hello, world"])
    >>> lc.check_golden("golden.jsonl", model).passed
    True
    >>> lc.check_golden("golden.jsonl", lambda ids: model(torch.tensor(ids)) / 0.7).causes[0].kind
    'scale'
    """
    with as_input_error():
        limits = golden_limits(limits, profile, atol=atol, rtol=rtol, max_kl_div=max_kl_div)
    rules = GoldenRules(limits, token_size, skip_first_token, set(skip_token_ids), clip_logits_epsilon)
    skip = checked_skip(skip, (*SKIPS, "window"))
    judge, longest, holds_both_sides = RecordJudge(rules, decode, skip.intersection(SKIPS)), 0, False
    bos_answers: list[int | None] = []
    worded: tuple[list[int], str] | None = None  # the first record that has both tokens and a prompt

    def find_bos() -> int | None:
        bos_answers.append(bos_token(actual) if bos_token_id is None else bos_token_id)
        return bos_answers[-1]

    sources = Sources(golden, {"tokenizer": tokenizer, "find_bos": find_bos}, token_size, top_k, progress)
    with sources.cleanup:
        references, candidates = sources.read(golden), sources.open(actual, "the candidate")
        floors = None if baseline is None else sources.open(baseline, "the baseline")
        for index in count():
            reference = next(references, None)
            candidate = candidates(index, reference)
            if reference is None and candidate is None:
                break
            floor = floors(index, reference) if floors else None
            with prefixed(f"{golden}: record {index}"), as_input_error():
                if floors and reference and not floor:
                    raise InputError("the baseline lacks this record")
                judge.add(reference, candidate, floor)
            longest = max(longest, reference.positions.stop if reference else 0)
            if reference and reference.tokens and reference.prompt:
                worded = worded or (reference.tokens, reference.prompt)
            holds_both_sides |= bool(reference and reference.is_one_of_two)
            del reference, candidate, floor  # or they would stay in memory while the next are read
            release_freed_memory()
    unreached = [] if "window" in skip else unreached_window(actual, longest)
    gaps = [f'{reason} Record a longer prompt, or give skip="window".' for reason in unreached]
    if isinstance(actual, str | os.PathLike) and os.path.samefile(golden, actual) and not holds_both_sides:
        gaps.append(SAME_FILE)
    with as_input_error():
        result = judge.finish(gaps, limits.unmeasured(LIMITS))
    if result.failures and isinstance(actual, Server) and worded:
        actual.check_tokenizer(
            *worded
        )  # only now: a prompt may be a mere label, and a pass needs no such proof
    if result.failures and bos_answers == [None] and callable(actual):
        result.notes.append(_UNKNOWN_BOS)
    return result
