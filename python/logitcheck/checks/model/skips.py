"""What the caller leaves out on purpose."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from logitcheck.traces.names import outwards


class Skips:
    """Patterns as in a shell. Each covers the dotted names that end in it, and all that is inside those."""

    def __init__(self, patterns: Iterable[str] | str | None) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns or ())
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"skip must be a string or a list of strings, not {patterns!r}")

    def cover(self, *names: str | None) -> bool:
        return any(
            outer == pattern or fnmatchcase(outer, pattern) or fnmatchcase(outer, f"*.{pattern}")
            for pattern in self.patterns
            for name in filter(None, names)
            for outer in outwards(name)[:-1]
        )
