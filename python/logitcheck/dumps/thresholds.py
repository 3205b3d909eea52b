"""The rule that a tensor's difference must meet: one number, or a predicate for each name.

Predicates are parsed into a tree of the few operations below. Nothing is passed to `eval`.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from logitcheck.dumps.notes import LayoutError
from logitcheck.dumps.patterns import compile_pattern
from logitcheck.errors import InputError

DEFAULT_THRESHOLD = 1e-3

_FLAG = "--diff-threshold"
_FIGURES = ("rel", "max_abs", "mean_abs")
_MAX_PREDICATE_LENGTH = 500
_ARITHMETIC: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[[float, float], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}

_Figures = Mapping[str, float]


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    predicate: str
    test: Callable[[_Figures], bool]
    threshold: float | None = None
    """The limit on `rel`, where the rule was given as a bare number."""

    def holds(self, rel: float, max_abs: float, mean_abs: float) -> bool:
        """NaN meets no rule, however the rule is negated."""
        figures = dict(zip(_FIGURES, (rel, max_abs, mean_abs), strict=True))
        try:
            return not any(map(math.isnan, figures.values())) and self.test(figures)
        except (ArithmeticError, ValueError):
            return False


def parse_rules(words: Sequence[str]) -> list[Rule]:
    """From one number, or from pairs of a whole-name pattern and a predicate."""
    if len(words) == 1:
        return [_numeric_rule(words[0])]
    if len(words) % 2 or not words:
        raise InputError(f"{_FLAG}: give one number, or pairs of REGEX PREDICATE; got {len(words)} values")
    return [
        Rule(compile_pattern(pattern, _FLAG), predicate.strip(), _parse_predicate(predicate))
        for pattern, predicate in zip(words[::2], words[1::2], strict=True)
    ]


def rule_for(rules: Sequence[Rule], name: str) -> Rule:
    for rule in rules:
        if rule.pattern.fullmatch(name):
            return rule
    raise LayoutError(f"no {_FLAG} pattern matches this whole name; end the list with '.*' and a predicate")


def _numeric_rule(word: str) -> Rule:
    try:
        limit = float(word)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"{_FLAG}: a lone value must be a number, 0 or more, not {word!r}")
    return Rule(
        re.compile(".*", re.DOTALL), f"rel <= {limit!r}", lambda figures: figures["rel"] <= limit, limit
    )


def _parse_predicate(text: str) -> Callable[[_Figures], bool]:
    if len(text) > _MAX_PREDICATE_LENGTH:
        raise InputError(f"{_FLAG}: a predicate has at most {_MAX_PREDICATE_LENGTH} characters")
    try:
        return _condition(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{_FLAG}: cannot read the predicate {text!r}; compare {', '.join(_FIGURES)} with numbers, "
            "as in 'rel <= 1e-3 or max_abs <= 1e-4'"
        ) from error


def _condition(node: ast.expr) -> Callable[[_Figures], bool]:
    match node:
        case ast.BoolOp(op, values):
            combine, parts = all if isinstance(op, ast.And) else any, [_condition(value) for value in values]
            return lambda figures: combine(part(figures) for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            negated = _condition(operand)
            return lambda figures: not negated(figures)
        case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
            terms = [_number(term) for term in (left, *rest)]
            return lambda figures: all(
                _COMPARISONS[type(op)](a(figures), b(figures))
                for op, (a, b) in zip(ops, pairwise(terms), strict=True)
            )
    raise SyntaxError("not a condition")


def _number(node: ast.expr) -> Callable[[_Figures], float]:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            constant = float(value)
            return lambda _: constant
        case ast.Name(name) if name in _FIGURES:
            return operator.itemgetter(name)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _applied(op, _number(left), _number(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _ARITHMETIC:
            return _applied(sign, _number(operand))
    raise SyntaxError("not a number")


def _applied(op: Any, *operands: Callable[[_Figures], float]) -> Callable[[_Figures], float]:
    def evaluate(figures: _Figures) -> float:
        value = _ARITHMETIC[type(op)](*(operand(figures) for operand in operands))
        if math.isnan(value):
            raise ArithmeticError("the predicate is undefined here")
        return value

    return evaluate
