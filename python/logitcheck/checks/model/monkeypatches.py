"""Finding code that was replaced for the whole process, as Liger does it, so that both models run it."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

from torch import nn

_MOST_WRAPPERS = 8


def shared_monkeypatches(actual: nn.Module, expected: nn.Module) -> list[str]:
    """The replaced functions, classes and `forward`s in the files that define modules of both models."""
    classes = _classes(actual) & _classes(expected)
    files = {sys.modules.get(one.__module__) for one in classes} | {nn.functional}
    return sorted(name for file in files if file for name in _replaced(file, classes))


def _classes(model: nn.Module) -> set[type]:
    return {base for one in model.modules() for base in type(one).__mro__ if issubclass(base, nn.Module)}


def _replaced(file: ModuleType, classes: set[type]) -> Iterator[str]:
    stem = file.__name__.rpartition(".")[2]
    for node in _definitions(file):
        value = vars(file).get(node.name)
        if isinstance(node, ast.FunctionDef):
            if _is_foreign(value, [file.__name__], is_decorated=bool(node.decorator_list)):
                yield f"{stem}.{node.name}"
        elif isinstance(value, type) and value in classes:
            if value.__module__ != file.__name__:
                yield f"{stem}.{node.name}"
            elif _has_foreign_forward(value, node):
                yield f"{node.name}.forward"


@cache
def _definitions(file: ModuleType) -> list[ast.FunctionDef | ast.ClassDef]:
    """The functions and classes that the file's text defines, and does not itself assign anew."""
    body = ast.parse("".join(linecache.getlines(getattr(file, "__file__", None) or ""))).body
    defined = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    others = (inner for node in body if node not in defined for inner in ast.walk(node))
    assigned = {one.id for one in others if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
    return [node for node in defined if node.name not in assigned]


def _has_foreign_forward(cls: type, node: ast.ClassDef) -> bool:
    owners = [base.__module__ for base in cls.__mro__]  # a base class may wrap its subclasses' forward
    return any(
        _is_foreign(
            vars(cls).get("forward"), owners, is_decorated=bool(node.decorator_list + one.decorator_list)
        )
        for one in node.body
        if isinstance(one, ast.FunctionDef) and one.name == "forward"
    )


def _is_foreign(function: Any, owners: list[str], *, is_decorated: bool) -> bool:
    """Whether it comes from none of the owners' packages. A decorator may wrap it, or make it an object."""
    if not callable(function) or (is_decorated and not inspect.isfunction(function)):
        return False
    functions = _with_wrapped(function) if is_decorated else [function]
    homes = {getattr(one, "__globals__", {}).get("__name__", "").partition(".")[0] for one in functions}
    return homes.isdisjoint(owner.partition(".")[0] for owner in owners)


def _with_wrapped(function: Any, depth: int = _MOST_WRAPPERS) -> Iterator[Any]:
    if callable(function) and depth:
        yield function
        held = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        for inner in (getattr(function, "__wrapped__", None), *held.values()):
            yield from _with_wrapped(inner, depth - 1)
