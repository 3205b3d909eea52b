"""The errors that mean "could not compare", as opposed to "compared, and they differ"."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, an option or a package that a check needs is missing or unusable. It is a `ValueError`.

    The message is one sentence that names the file or option and the cause. The command line prints
    it without a traceback and exits with status 2.
    """


class LayoutError(ValueError):
    """A bundle's files cannot be put together as their dims and ranks describe."""


class SetupError(ImportError):
    """logitcheck cannot run in this environment. The message is one sentence that says what to do."""


def reason(error: BaseException) -> str:
    """Another library's exception as one short line, to go inside our own message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def described(error: BaseException) -> str:
    """What a model raised, on one line."""
    return reason(error) if isinstance(error, InputError) else f"{type(error).__name__}: {reason(error)}"


@contextmanager
def prefixed(place: object) -> Iterator[None]:
    """Put `place`, such as a file's name, before the message of an InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


@contextmanager
def as_input_error() -> Iterator[None]:
    """For library calls whose arguments came from the user: their refusals are bad input, not bugs."""
    try:
        yield
    except (ValueError, IndexError) as error:
        raise InputError(str(error)) from error
