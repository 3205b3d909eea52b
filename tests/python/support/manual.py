"""Reads the manual: its pages, their code blocks, and the program with which a page opens."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUESTIONS = ("models", "runners", "steps", "rollouts", "kernels", "quantisation", "losses")

_BLOCK = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_FOLDERS = re.compile(r"\S*/")
# The 21 of `layers.21` is part of a name, and no figure.
_FIGURE = re.compile(r"(?<![\w.])\d[\d,.]*(e[-+]?\d+)?")


class Opening(NamedTuple):
    program: str
    report: str


def blocks(page, language):
    return [code for kind, code in _BLOCK.findall(page.read_text()) if kind == language]


def opening(page):
    """The page's first program and the report below it, if the program needs a real model."""
    first = _BLOCK.findall(page.read_text())[:2]
    if [kind for kind, _ in first] != ["python", "text"] or page.stem == "tutorial":
        return None
    found = Opening(*(code for _, code in first))
    return found if page.stem in QUESTIONS or "from_pretrained(" in found.program else None


def words(text):
    return re.findall(r"\w+(?:\.\w+)*", _FIGURE.sub("0", _FOLDERS.sub("", text)))


def shows(report, printed):
    """Whether `report` has the words of `printed`, but for figures, folders and what a line `...` omits."""
    parts = re.split(r"^ *\.\.\. *$", report, flags=re.MULTILINE)
    pattern = "(.* )?".join("".join(re.escape(f"{word} ") for word in words(part)) for part in parts)
    return re.fullmatch(pattern, "".join(f"{word} " for word in words(printed))) is not None
