"""`check_model`: two models in, the first faulty module out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from logitcheck.checks.model.probes.probe import FEWEST_TOKENS
from logitcheck.checks.model.result import ModelResult
from logitcheck.checks.model.run import MAX_TOKENS, ModelCheck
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
    """Judge whether `actual` computes what `expected` does, and if not, name the first faulty module.

    >>> import copy
    >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
    >>> port = copy.deepcopy(reference)
    >>> port[1].approximate = "tanh"
    >>> result = check_model(port, reference)
    >>> result.passed, result.module, result.probe
    (False, '1', 'short')

    With no `expected`, the model is checked against itself. Both models are left as they were.

    Args:
        actual: a torch module or function, a `Trace`, or a `Subprocess`. It is only watched.
        expected: a torch module or function. The two need share no names, and may differ in dtype and device.
        inputs: text or token ids; any keyword arguments, as a processor gives them; or a tuple of arguments
            by position, if it holds a float tensor or `expected` is a function. They run as a further probe.
        tokenizer: makes the probes real text. Without one they are seeded ids.
        probes: the names of the probes to run; docs/models.md lists them.
        skip: patterns, as in a shell, for the probes, modules, weights and settings to leave out on purpose.
        call, call_expected: `function(model, input_ids, ...)` for a model with another signature.
        precision: the dtype in which actual computes, if nothing in its calls shows it.
        least_floor: the relative error that counts as noise in any module, or in any quantised one.
        max_tokens: the length of the longest probe.
        activation_memory: how many bytes of activations stay in memory. The rest go to a temporary file.
        activation_limit: how many bytes are kept at all. A probe that needs more is judged at fewer tokens.
        progress: called with the number of probes done, and of all.
        limits: a `Limits`, whose names are also taken as keywords. `noise_factor` is how many times its
            floor a module's error may be; the others are `compare`'s, and apply to each probe's logits.
    """
    logit_limits = Limits.given(LOGIT_LIMITS, limits, **named_limits)
    noise_factor = logit_limits.pop("noise_factor", NOISE_FACTOR)
    if not max_tokens >= FEWEST_TOKENS:
        raise InputError(f"max_tokens must be at least {FEWEST_TOKENS}, not {max_tokens}")
    if least_floor is not None and not 0 < least_floor <= LARGEST_FLOOR:
        raise InputError(f"least_floor must be above 0 and at most {LARGEST_FLOOR}, not {least_floor}")
    dtype = None if precision is None else parsed_dtype(precision)
    check = ModelCheck(
        probes,
        inputs=inputs,
        tokenizer=tokenizer,
        calls=(call, call_expected),
        dtype=dtype,
        least_floor=least_floor,
        max_tokens=max_tokens,
        memory=activation_memory,
        limit=activation_limit,
        seed=seed,
        progress=progress,
        skips=Skips(skip),
        noise_factor=noise_factor,
        logit_limits=logit_limits,
    )
    return check.check(actual, expected)


def assert_models_close(
    actual: Model | Trace | Runner, expected: Model | None = None, **options: Any
) -> None:
    """Raise an AssertionError with the report unless `check_model`, given the same arguments, passes.

    >>> import copy
    >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
    >>> assert_models_close(copy.deepcopy(reference).bfloat16(), reference, probes=["short", "backward"])
    """
    __tracebackhide__ = True
    result = check_model(actual, expected, **options)
    if not result.passed:
        raise AssertionError(str(result))
