"""MkDocs calls this to fill in the parts of the manual that are written elsewhere."""

import argparse
import html
import re
from collections.abc import Iterator
from pathlib import Path

from logitcheck.cli import _build_parser


def on_page_markdown(markdown: str, **_: object) -> str:
    parts = {"commands": _commands, "changelog": _changelog}
    return re.sub(r"<!-- (commands|changelog) -->", lambda marker: parts[marker[1]](), markdown)


def _changelog() -> str:
    text = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    return text.replace("](docs/", "](")


def _commands() -> str:
    (commands,) = (one for one in _build_parser()._actions if isinstance(one, argparse._SubParsersAction))
    return "\n".join(line for name, parser in commands.choices.items() for line in _command(name, parser))


def _command(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    usage = parser.format_usage().removeprefix("usage: ")
    yield f"## {name}\n\n{_prose(parser.description)}\n\n```text\n{usage}```\n"
    for group in parser._action_groups:
        actions = [one for one in group._group_actions if argparse.SUPPRESS not in (one.help, one.default)]
        if actions:
            title = str(group.title)
            yield f"**{title[0].upper()}{title[1:]}.** {_prose(group.description)}\n"
            yield "| Argument | Meaning |\n|---|---|"
            yield from (_row(parser, action) for action in actions)
            yield ""


def _row(parser: argparse.ArgumentParser, action: argparse.Action) -> str:
    spelling = re.sub(r", ?", ", ", parser._get_formatter()._format_action_invocation(action))
    return f"| `{spelling}` | {_prose(action.help)} |"


def _prose(text: str | None) -> str:
    """Help is plain text: nothing in it is Markdown, but for code between backticks."""
    return re.sub(r"([*|\\\[])", r"\\\1", html.escape(text or "", quote=False))
