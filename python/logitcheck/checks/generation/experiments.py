"""After a failure, further requests that tell its possible causes apart.

The worst prompt is continued again with an empty prefix cache. If that is right, the cache held wrong values.
If it is wrong too, the same tokens are scored as a prompt: if that is right, the fault is in decoding.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from logitcheck.checks.generation.prompts import Continuation, Prompt, continuation
from logitcheck.logits.result import Comparison
from logitcheck.report.text import number
from logitcheck.runners.servers.server import Server
from logitcheck.verdict.gate import Cause
from logitcheck.verdict.noise import NOISE_FACTOR

_PREFILL_ROWS = 16  # llama.cpp reads the whole prefix again for each

Judge = Callable[[Continuation], Comparison]


def find_causes(
    server: Server, texts: Sequence[Continuation], failed: Comparison, judge: Judge
) -> tuple[list[Cause], list[str]]:
    """Causes that the experiments showed, and hints."""
    if not server.can_bypass_cache:
        return [], []
    worst = int(failed.kl.flatten().argmax())  # NaN counts as the largest
    index = sum(end <= worst for end in accumulate(len(text.top) for text in texts))
    try:
        return _experiments(server, index, texts[index], judge)
    except ValueError as error:  # the failure stands, whatever the server does next
        return [], [f"Prefill and an empty cache could not be tried: {error}"]


def _experiments(
    server: Server, index: int, text: Continuation, judge: Judge
) -> tuple[list[Cause], list[str]]:
    prompt = Prompt(None, text.tokens[: text.positions.start + 1])

    def again(reuse_cache: bool) -> Continuation:
        return continuation(server, prompt, len(text.top), text.top.top_k, reuse_cache)

    # Warm first: on llama.cpp a fresh run replaces what the cache held.
    if not (warm := judge(again(True))).failures:
        if judge(text).failures:
            return [], [f"Prompt {index} passed when it was asked again, so the fault comes and goes."]
        return [], []
    fresh_text = again(False)
    if _is_cure(fresh := judge(fresh_text), warm):
        message = (
            f"the server's prefix cache holds wrong values. Prompt {index} has a mean KL of "
            f"{number(warm.mean_kl)} with it, and {number(fresh.mean_kl)} with an empty one. Look for "
            "entries that another adapter or older weights wrote."
        )
        return [Cause("prefix_cache", message, {"warm_kl": warm.mean_kl, "fresh_kl": fresh.mean_kl})], []

    decoded = _around(fresh_text, int(fresh.kl.flatten().argmax()))
    scored = server.score(decoded.tokens, text.top.top_k, start=decoded.positions.start, reuse_cache=False)
    decode, prefill = judge(decoded), judge(decoded._replace(top=scored))
    if _is_cure(prefill, decode):
        message = (
            f"decoding is wrong and prefill is right. The same tokens of prompt {index} have a mean KL of "
            f"{number(decode.mean_kl)} when generated, and {number(prefill.mean_kl)} when read as a prompt. "
            "Look at the decoding kernels, the KV cache, and captured graphs that hold old weights."
        )
        return [Cause("decode", message, {"decode_kl": decode.mean_kl, "prefill_kl": prefill.mean_kl})], []
    if prefill.failures:
        return [], ["Prefill with an empty cache is wrong too, so look at the weights and the config first."]
    return [], []


def _is_cure(right: Comparison, wrong: Comparison) -> bool:
    """One run must pass, the other fail, and the two be further apart than noise could put them."""
    is_apart = not wrong.mean_kl <= NOISE_FACTOR * right.mean_kl
    return right.passed and bool(wrong.failures) and is_apart


def _around(text: Continuation, row: int) -> Continuation:
    """The few rows of `text` about `row`."""
    stop = min(max(row + _PREFILL_ROWS // 2, _PREFILL_ROWS), len(text.top))
    tokens = text.tokens[: text.positions.start + 1 + stop]
    return text._replace(tokens=tokens, top=text.top[max(stop - _PREFILL_ROWS, 0) : stop])
