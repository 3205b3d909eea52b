"""`check_model`: two models in, the first faulty module out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from logitcheck.checks.model.plan import MAX_TOKENS, ProbePlanner
from logitcheck.checks.model.probes.probe import FEWEST_TOKENS
from logitcheck.checks.model.result import ModelResult
from logitcheck.checks.model.run import ModelCheck
from logitcheck.checks.model.skips import Skips
from logitcheck.errors import InputError
from logitcheck.replay.precision import LARGEST_FLOOR, parsed_dtype
from logitcheck.runners.runner import Runner
from logitcheck.traces.store import ACTIVATION_LIMIT, ACTIVATION_MEMORY
from logitcheck.traces.trace import Trace
from logitcheck.verdict.limits import LOGIT_LIMITS, Limits
from logitcheck.verdict.noise import NOISE_FACTOR

Model = nn.Module | Callable[..., Any]


@torch.inference_mode(False)
def check_model(
    actual: Model | Trace | Runner,
    expected: Model | None = None,
    *,
    inputs: Any = None,
    tokenizer: Any = None,
    probes: Sequence[str] | str | None = None,
    skip: Sequence[str] | str | None = None,
    call: Callable[..., Any] | None = None,
    call_expected: Callable[..., Any] | None = None,
    precision: torch.dtype | str | None = None,
    least_floor: float | None = None,
    max_tokens: int = MAX_TOKENS,
    activation_memory: int = ACTIVATION_MEMORY,
    activation_limit: int = ACTIVATION_LIMIT,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
    limits: Limits | None = None,
    **named_limits: Any,
) -> ModelResult:
    """Check that `actual` computes what `expected` does, and if not, name the first faulty module.

    Both models are run on a series of test inputs, the probes, until one fails. Each module's error is held
    against the error that rounding alone gives there, its noise floor, so no tolerance is needed. The two
    models need share no names, and may differ in dtype and device. Their weights, gradients, modes, hooks
    and buffers, and the random state, are left as they were, also after an exception.

    Args:
        actual: The model under test: a torch module or function, a `Trace`, a `Subprocess`, or a model in
            another framework or engine, such as a `JaxModel`.
        expected: The reference: a torch module or function. Without it, `actual` is checked against itself:
            cached against whole, padded against unpadded, and batched against alone.
        inputs: Your own inputs, which run as a further probe. They are text or token ids, for one sequence
            or several; or a dict of keyword arguments, such as a processor's output; or a tuple of arguments
            by position, if it holds a float tensor or `expected` is a function.
        tokenizer: Makes the probes real text, and is needed if `inputs` are text. Without one, the probes
            are random ids.
        probes: The probes to run, of `short`, `causal`, `batched`, `repeated`, `special`, `padded`, `decode`,
            `chunked`, `reordered`, `long`, `positions`, `packed`, `backward` and `training`. The default is
            all that apply. With `[]`, only `inputs` run.
        skip: What to leave out on purpose: probes, modules, weights, outputs or settings. Each is a name or
            a pattern as in a shell. It covers the dotted names that end in it, and all that is inside those.
        call: How to call an `actual` that has another signature, as `function(model, input_ids, ...)`. It is
            given whichever of `attention_mask`, `position_ids`, `labels`, `use_cache`, a cache and
            `cache_position` it has parameters for, and returns logits, or logits and a cache.
        call_expected: The same for `expected`.
        precision: The dtype that `actual` computes in, where its tensors do not show it. `"float16"` suits a
            float32 kernel that uses TF32.
        least_floor: A relative error, at most 0.25, below which no module's noise floor goes. In a quantised
            model it applies to the quantised modules alone.
        max_tokens: The length of the longest probe, at least 16.
        activation_memory: How many bytes of activations stay in memory. The rest go to a temporary file.
        activation_limit: How many bytes of activations are kept at all, in memory and on disk. A probe that
            needs more is judged at fewer of its tokens.
        seed: The seed of the probes' random ids.
        progress: Called after each probe, with the number of probes done and the number of all.
        limits: A `Limits`. Its `noise_factor` is how many times its noise floor a module's error may be, 3 by
            default. Its other limits are those of `compare`, and are applied to each probe's logits.
        **named_limits: The same limits as keywords, such as `noise_factor=5` or `mean_kl=1e-3`.

    Returns:
        The verdict, which is true only if the check passed. Its `str()` is the report.

    Raises:
        InputError: If an option or an input cannot be used, or if no probe could run.

    Examples:
        >>> import copy
        >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
        >>> port = copy.deepcopy(reference)
        >>> port[1].approximate = "tanh"
        >>> result = check_model(port, reference)
        >>> result.passed, result.module, result.probe
        (False, '1', 'short')
    """
    logit_limits = Limits.given(LOGIT_LIMITS, limits, **named_limits)
    noise_factor = logit_limits.pop("noise_factor", NOISE_FACTOR)
    if not max_tokens >= FEWEST_TOKENS:
        raise InputError(f"max_tokens must be at least {FEWEST_TOKENS}, not {max_tokens}")
    if not activation_limit > 0:
        raise InputError(f"activation_limit must be above 0, not {activation_limit}")
    if least_floor is not None and not 0 < least_floor <= LARGEST_FLOOR:
        raise InputError(f"least_floor must be above 0 and at most {LARGEST_FLOOR}, not {least_floor}")
    planner = ProbePlanner(
        probes=probes,
        inputs=inputs,
        tokenizer=tokenizer,
        seed=seed,
        max_tokens=max_tokens,
        activation_limit=activation_limit,
    )
    return ModelCheck(
        planner=planner,
        skips=Skips(skip),
        call=call,
        call_expected=call_expected,
        dtype=None if precision is None else parsed_dtype(precision),
        least_floor=least_floor,
        noise_factor=noise_factor,
        logit_limits=logit_limits,
        activation_memory=activation_memory,
        progress=progress,
    ).result(actual, expected)


def assert_models_close(
    actual: Model | Trace | Runner, expected: Model | None = None, **options: Any
) -> None:
    """Run `check_model`, and raise unless it passes. This is the form for a test.

    Args:
        actual: The model under test.
        expected: The reference. Without it, `actual` is checked against itself.
        **options: The keywords of `check_model`.

    Raises:
        AssertionError: With the report, if the check failed or is incomplete.

    Examples:
        >>> import copy
        >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
        >>> assert_models_close(copy.deepcopy(reference).bfloat16(), reference, probes=["short", "backward"])
    """
    __tracebackhide__ = True
    result = check_model(actual, expected, **options)
    if not result.passed:
        raise AssertionError(str(result))
