"""Checking an implementation against a golden file, one record at a time."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

from logitcheck.checks.golden.judge import RecordJudge
from logitcheck.checks.golden.result import GoldenResult
from logitcheck.checks.golden.rules import LIMITS, GoldenRules, golden_limits
from logitcheck.checks.golden.sources import Path, Sources
from logitcheck.errors import as_input_error, prefixed
from logitcheck.logits.blind_spots import SKIPS
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.models.prompts import unreached_window
from logitcheck.runners.models.scoring import Scorer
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
    """Check an implementation against every record of a golden file.

    With no limits given, `baseline` sets them, or else the profile of the less precise side's dtype.

    Args:
        golden: The golden file, from `record_golden`, MaxText, llama.cpp or a server.
        actual: The implementation under test: a module that takes ids of shape `[1, positions]`, a function
            from a list of ids to their logits, a `Server`, or the path of another golden file.
        atol: Every raw logit must be within `atol + rtol * abs(golden)`. Both sides must have all logits.
        rtol: The relative part of that limit, 1e-5 by default. It applies only together with `atol`.
        max_kl_div: KL(golden || actual) must be strictly below this at every position.
        profile: A named set of limits: "float32", "float16", "bfloat16" or "relaxed".
        token_size: Compare only this many positions from the start of each record.
        skip_first_token: Leave out position 0.
        skip_token_ids: Leave out the positions whose input is one of these ids.
        clip_logits_epsilon: Raise smaller probabilities to this on both sides, and normalise again, before
            the KL is taken. Both sides must have all logits.
        decode: A function from a token id to its text, for the report. By default `tokenizer` is used.
        baseline: A trusted run at `actual`'s precision, in any of `actual`'s forms. Its distance from the
            golden sets the limits.
        skip: The gaps to accept on purpose: those of `compare`, or "window" for prompts that are shorter
            than the model's sliding window.
        limits: Any further limits, such as `noise_factor`, `cut_mass` or `compared_values`.
        top_k: How many of the likeliest tokens to ask of a server.
        tokenizer: Shows tokens as text, and reads saved responses that name their tokens by text.
        bos_token_id: The BOS token that llama.cpp put first in each chunk of a base file. By default a
            module or server is asked for it.
        progress: Called with the number of a record's positions that a server has scored, and their total.

    Returns:
        The result, which is true if it passed and prints as the report.

    Raises:
        InputError: A file or an option cannot be used, or the options leave a record no position.

    Examples:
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
    if decode is None and hasattr(tokenizer, "decode"):
        decode = token_decoder(tokenizer)
    judge = RecordJudge(rules, decode, skip.intersection(SKIPS))
    sources = Sources(golden, actual, baseline, tokenizer, bos_token_id, token_size, top_k, progress)
    with closing(sources.records()) as records:
        for sides in records:
            with prefixed(f"{golden}: record {len(judge.records)}"), as_input_error():
                judge.add(*sides)
            del sides  # or they would stay in memory while the next are read

    unreached = [] if "window" in skip else unreached_window(actual, sources.longest)
    gaps = [f'{reason} Record a longer prompt, or give skip="window".' for reason in unreached]
    if sources.is_one_file:
        gaps.append(SAME_FILE)
    with as_input_error():
        result = judge.finish(gaps, limits.unmeasured(LIMITS))
    # Only after a failure, since a prompt may be a mere label that does not encode to its tokens.
    if result.failures and isinstance(actual, Server) and sources.first_prompt:
        actual.check_tokenizer(*sources.first_prompt)
    if result.failures and sources.lacked_bos and callable(actual):
        result.notes.append(_UNKNOWN_BOS)
    return result
