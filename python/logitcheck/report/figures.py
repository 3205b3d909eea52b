"""Making and saving figures. matplotlib is optional, so only these functions import it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from logitcheck.errors import InputError
from logitcheck.formats.atomic import atomic_path
from logitcheck.report.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_DRAWING = threading.RLock()  # matplotlib's settings and fonts are the whole process's


def require_matplotlib(path: str | os.PathLike[str] | None = None) -> None:
    """Raise unless a picture can be drawn, to `path` if given. Call it before any long work."""
    if path is not None and Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: a picture's name must end in one of {', '.join(_SUFFIXES)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise InputError("pictures need matplotlib: pip install 'logitcheck[plot]'") from error


@contextmanager
def saved_figure(path: str | os.PathLike[str], size: tuple[float, float]) -> Iterator["Figure"]:
    """Yield an empty figure of `size` inches, then write it to `path` atomically.

    It needs no display and leaves pyplot alone. Pass users' text through `figure_text`.
    """
    require_matplotlib(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with _DRAWING, rc_context({"text.usetex": False}):
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        yield figure
        with atomic_path(path) as temporary:
            figure.savefig(temporary, format=Path(path).suffix.lower()[1:])


def figure_text(value: object, limit: int | None = None) -> str:
    """Users' text for a label: dollar signs start no formula, and what the font lacks is spelled out."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    has_glyph = get_font(findfont(FontProperties())).get_char_index
    text = "".join(char if has_glyph(ord(char)) else ascii(char)[1:-1] for char in printable(value, limit))
    return text.replace("$", r"\$")
