"""What it means that a probe did not run: nothing, a gap, or a fault."""

from typing import NamedTuple

from logitcheck.runners.runner import CrashError, UnsupportedError

Error = UnsupportedError | CrashError


class NotRun(NamedTuple):
    reason: str
    is_gap: bool = False  # or else the models do not offer it, or the user left it out


def not_run(
    actual: Error | None, expected: Error | None, *, is_self_check: bool, is_optional: bool
) -> NotRun | None:
    """Why a probe did not run, from each side's error. None means that actual crashed, which is a fault."""
    ours, theirs, both = ("the model",) * 3 if is_self_check else ("actual", "expected", "each side")
    for side, error in ((theirs, expected), (ours, actual)):
        if isinstance(error, UnsupportedError) and not error.is_offered:
            return NotRun(_words(side, error))
    if expected is None:
        assert actual is not None
        is_declined = is_self_check and (
            isinstance(actual, UnsupportedError) or actual.refusal == "NotImplementedError"
        )
        if is_optional or is_declined:
            return NotRun(_words(ours, actual))
        return NotRun(_words(ours, actual), is_gap=True) if isinstance(actual, UnsupportedError) else None
    is_alike = bool(_refusal(expected)) and actual is not None and _refusal(actual) == _refusal(expected)
    return NotRun(_words(both if is_alike else theirs, expected), is_gap=not (is_alike or is_optional))


def _refusal(error: Error) -> str:
    """The way in which a side turned the probe down on purpose, or nothing if it did not."""
    return error.message if isinstance(error, UnsupportedError) else error.refusal


def _words(side: str, error: Error) -> str:
    return f"{side} {error}" if isinstance(error, UnsupportedError) else f"{side} raises {error}"
