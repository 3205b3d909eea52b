"""The rule that a tensor's difference must meet: one number, or a predicate for each name.

Predicates are parsed into a tree of the few operations below. Nothing is passed to `eval`.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from logitcheck.checks.dumps.read.names import compile_pattern, matches_whole
from logitcheck.checks.dumps.tensors.rule import FIGURES, Figures, Rule
from logitcheck.errors import InputError, LayoutError

_FLAG = "--diff-threshold"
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

Rules = list[tuple[re.Pattern[str], Rule]]


def parse_rules(words: Sequence[str]) -> Rules:
    """From one number, or from pairs of a whole-name pattern and a predicate."""
    if len(words) == 1:
        return [(re.compile(".*", re.DOTALL), _numeric_rule(words[0]))]
    if len(words) % 2 or not words:
        raise InputError(f"{_FLAG}: give one number, or pairs of REGEX PREDICATE; got {len(words)} values")
    return [
        (compile_pattern(pattern, _FLAG), Rule(predicate.strip(), _parse_predicate(predicate)))
        for pattern, predicate in zip(words[::2], words[1::2], strict=True)
    ]


def rule_for(rules: Rules, name: str) -> Rule:
    for pattern, rule in rules:
        if matches_whole(pattern, name):
            return rule
    raise LayoutError(f"no {_FLAG} pattern matches this whole name; end the list with '.*' and a predicate")


def _numeric_rule(word: str) -> Rule:
    try:
        limit = float(word)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"{_FLAG}: a lone value must be a number, 0 or more, not {word!r}")
    return Rule.at_most(limit)


def _parse_predicate(text: str) -> Callable[[Figures], bool]:
    if len(text) > _MAX_PREDICATE_LENGTH:
        raise InputError(f"{_FLAG}: a predicate has at most {_MAX_PREDICATE_LENGTH} characters")
    try:
        return _condition(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{_FLAG}: cannot read the predicate {text!r}; compare {', '.join(FIGURES)} with numbers, "
            "as in 'rel <= 1e-3 or max_abs <= 1e-4'"
        ) from error


def _condition(node: ast.expr) -> Callable[[Figures], bool]:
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


def _number(node: ast.expr) -> Callable[[Figures], float]:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            constant = float(value)
            return lambda _: constant
        case ast.Name(name) if name in FIGURES:
            return operator.itemgetter(name)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _applied(op, _number(left), _number(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _ARITHMETIC:
            return _applied(sign, _number(operand))
    raise SyntaxError("not a number")


def _applied(op: Any, *operands: Callable[[Figures], float]) -> Callable[[Figures], float]:
    def evaluate(figures: Figures) -> float:
        value = _ARITHMETIC[type(op)](*(operand(figures) for operand in operands))
        if math.isnan(value):
            raise ArithmeticError("the predicate is undefined here")
        return value

    return evaluate
