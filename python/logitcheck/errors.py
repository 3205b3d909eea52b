"""The error that means "could not compare", as opposed to "compared, and they differ"."""


class InputError(ValueError):
    """Something the user gave or must install is missing or unusable.

    The message is one sentence that names the file or option and the cause. The command line prints
    it without a traceback and exits with status 2.
    """


def reason(error: BaseException) -> str:
    """Another library's exception as one short line, to go inside our own message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
