"""Filling in the templates. They escape every value, so users' text stays text."""

import base64
import hashlib
import os
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from logitcheck.formats.atomic import atomic_path
from logitcheck.report.page.chart import Drawing, interval_scale
from logitcheck.report.page.outline import Report, outline
from logitcheck.report.page.shading import Shading
from logitcheck.report.text import counted, number, printable

PAGE_BYTES = 4_500_000
_NOTEBOOK_BYTES = 400_000
_MOST_WORDS, _FEWEST_WORDS = 16384, 64
_LONGEST_TEXT = 1000


class Failure(NamedTuple):
    """One test of a run. `articles` come from `article`, and a test that has none shows its `message`."""

    name: str
    message: str
    articles: Sequence[str]


def article(report: Report, most_bytes: int = PAGE_BYTES) -> str:
    """One report's markup, with as much of its text as fits."""
    template, words = _templates().get_template("report.html"), _MOST_WORDS
    while True:
        markup = template.render(report=report, outline=outline(report), most_words=words)
        if (size := len(markup.encode())) <= most_bytes or words <= _FEWEST_WORDS:
            return markup
        words = max(words // (2 if size < 4 * most_bytes else 4), _FEWEST_WORDS)


def page(report: Report, most_bytes: int = PAGE_BYTES) -> str:
    return _whole("page.html", title=report.headline, article=Markup(article(report, most_bytes)))


def notebook_view(report: Report) -> str:
    """In a frame, which keeps the notebook's styles and the page's apart."""
    # As markup, so that it is escaped exactly once and never cut short as users' text is.
    source = Markup.escape(page(report, _NOTEBOOK_BYTES))
    return _templates().get_template("notebook.html").render(headline=report.headline, source=source)


def run_page(failures: Sequence[Failure], tests: int) -> str:
    trusted = [one._replace(articles=[*map(Markup, one.articles)]) for one in failures]
    title = f"{counted(len(failures), 'failure')} in {counted(tests, 'test')}"
    return _whole("run.html", title=title, failures=trusted)


def write_page(markup: str, path: str | os.PathLike[str]) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(markup, encoding="utf-8")


def _whole(template: str, **values: Any) -> str:
    folder = files("logitcheck.report.page") / "templates"
    style, script = (Markup((folder / name).read_text("utf-8")) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _templates().get_template(template).render(style=style, script=script, digest=digest, **values)


def _readable(value: Any) -> Any:
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value, _LONGEST_TEXT) if is_plain else value


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("logitcheck.report.page"),
        autoescape=True,
        finalize=_readable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"number": number, "printable": printable, "kind": lambda x: type(x).__name__}
    environment.filters["basename"] = os.path.basename
    environment.globals |= {"Drawing": Drawing, "Shading": Shading, "interval_scale": interval_scale}
    return environment
