"""Checking an implementation against a golden file, one record at a time."""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from itertools import count

import torch

from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.golden import read_golden
from logitcheck.formats.golden_record import GoldenRecord, one_sequence
from logitcheck.golden.judge import RecordJudge
from logitcheck.golden.result import GoldenResult
from logitcheck.golden.rules import LIMITS, GoldenRules, golden_limits
from logitcheck.memory import release_freed_memory
from logitcheck.models.calling import Implementation, call_for_logits
from logitcheck.models.prompts import unreached_window
from logitcheck.verdict.limits import Limits

_Path = str | os.PathLike[str]
_Source = Callable[[int, GoldenRecord | None], GoldenRecord | None]


def check_golden(
    golden: _Path,
    actual: _Path | Implementation,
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
    baseline: _Path | Implementation | None = None,
    limits: Limits | None = None,
) -> GoldenResult:
    """Check every record of the file `golden`. The result is true if it passed, and prints as the report.

    `actual` is another such file, a `torch.nn.Module` that takes ids of shape [1, positions], or a function
    that takes a list of ids. `baseline` is a trusted run at `actual`'s precision, in any of those forms,
    whose error sets the limits. The options are those of `logitcheck golden`. Raises ValueError on bad input.
    """
    with as_input_error():
        limits = golden_limits(limits, profile, atol=atol, rtol=rtol, max_kl_div=max_kl_div)
    rules = GoldenRules(limits, token_size, skip_first_token, set(skip_token_ids), clip_logits_epsilon)
    judge, longest, holds_both_sides = RecordJudge(rules, decode), 0, False
    with ExitStack() as cleanup:
        references = cleanup.enter_context(closing(read_golden(golden)))
        candidates = _source(actual, "the candidate", golden, cleanup)
        floors = None if baseline is None else _source(baseline, "the baseline", golden, cleanup)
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
            longest = max(longest, reference.logits.shape[0] if reference else 0)
            holds_both_sides |= bool(reference and reference.is_one_of_two)
            del reference, candidate, floor  # or they would stay in memory while the next are read
            release_freed_memory()
    warnings = [*limits.unmeasured(LIMITS), *unreached_window(actual, min(longest, token_size or longest))]
    if not callable(actual) and os.path.samefile(golden, actual) and not holds_both_sides:
        warnings.append("Both sides are the same file, so this check cannot fail.")
    with as_input_error():
        return judge.finish(warnings)


def _source(given: _Path | Implementation, role: str, golden: _Path, cleanup: ExitStack) -> _Source:
    """A file gives its next record, and an implementation is run on the golden one's tokens."""
    if not callable(given):
        stored = cleanup.enter_context(closing(read_golden(given, as_candidate=True)))
        return lambda *_: next(stored, None)

    def run(index: int, reference: GoldenRecord | None) -> GoldenRecord | None:
        with prefixed(f"{golden}: record {index}: {role}"):
            return reference and _run(given, reference)

    return run


def _run(implementation: Implementation, reference: GoldenRecord) -> GoldenRecord:
    if reference.tokens is None:
        raise InputError("the record has no token ids to run it on")
    logits = call_for_logits(implementation, reference.tokens)
    checked = one_sequence(logits, len(reference.tokens))
    return GoldenRecord(reference.prompt, reference.tokens, checked, logits.dtype == torch.float64)
