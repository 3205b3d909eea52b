"""Bugs that nobody chose: python -m benchmarks.models.mutants

One statement of one module's `forward` in transformers is changed at random. A mutant counts if plain float32
calls show that it changes the logits. Every other model is wrapped, so that it shares no name with expected.
"""

import argparse
import ast
import copy
import inspect
import linecache
import random
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import logitcheck as lc

from .ledger import Ledger, add_ledger_option
from .scoring import DTYPES, Case, score_table
from .tiny import VOCABULARY, WINDOW, cast, tiny_model

# None of them is among the families of the planted bugs.
_MODELS = (
    "bloom cohere deepseek_v3 falcon gemma3_text glm4 gpt_bigcode gpt_oss gptj granitemoe "
    "jamba lfm2 llama4_text mamba2 mpt olmoe phi qwen3_next stablelm starcoder2"
)
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
_VISIBLE = 1e-4  # of the logits' size
_MOST_DRAWS = 60
_IDS = torch.randint(3, VOCABULARY - 8, (2, WINDOW + 5), generator=torch.Generator().manual_seed(1))


class Renamed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: Tensor, **arguments: Any) -> Any:
        return self.inner(input_ids, **arguments)


def mutations(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Fields of the node, each with a wrong value for it."""
    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _OPERATORS:
        yield "op", _OPERATORS[type(node.op)]()
    if (
        isinstance(node, ast.Constant)
        and isinstance(node.value, int | float)
        and type(node.value) is not bool
    ):
        yield "value", node.value + 1 if type(node.value) is int else node.value * 1.1
    if isinstance(node, ast.Call) and len(node.args) > 1:
        yield "args", [node.args[1], node.args[0], *node.args[2:]]
    if isinstance(node, ast.Assign | ast.Return) and isinstance(node.value, ast.BinOp | ast.Call):
        yield "value", ast.BinOp(node.value, ast.Mult(), ast.Constant(1.03))
        yield (
            "value",
            node.value.left if isinstance(node.value, ast.BinOp) else [*node.value.args, node.value][0],
        )


def mutate(module: nn.Module, seed: str) -> dict[tuple[str, int], str]:
    """Give this one module a changed `forward`, and return the changed line by its file and number."""
    original = inspect.unwrap(type(module).forward)
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(original)))
    tree.body[0].decorator_list, before = [], ast.unparse(tree).splitlines()
    nodes = (node for statement in tree.body[0].body for node in ast.walk(statement))
    node, (field, value) = random.Random(seed).choice(
        [(node, one) for node in nodes for one in mutations(node)]
    )
    setattr(node, field, value)
    source, scope = ast.unparse(tree), dict(original.__globals__)
    file, lines = f"mutant of {type(module).__name__}.py", source.splitlines()
    linecache.cache[file] = len(source), None, lines, file
    exec(compile(source, file, "exec"), scope)
    module.forward = MethodType(scope[original.__name__], module)
    pairs = enumerate(zip(lines, before, strict=True), 1)
    return {(file, number): line.strip() for number, (line, earlier) in pairs if line != earlier}


@torch.no_grad()
def changes_logits(mutant: Any, expected: Any) -> bool:
    ours, theirs = (model(_IDS, use_cache=False).logits.log_softmax(-1) for model in (mutant, expected))
    return bool((ours - theirs).norm() > _VISIBLE * (theirs - theirs.mean(-1, keepdim=True)).norm())


@cache
def _expected(model_type: str) -> Any:
    return tiny_model(model_type)


def checked(actual: nn.Module, expected: nn.Module, from_trace: bool) -> lc.ModelResult:
    if not from_trace:
        return lc.check_model(actual, expected, max_tokens=400)
    with tempfile.TemporaryDirectory() as folder:
        with torch.no_grad(), lc.trace(actual, folder):
            actual(_IDS, use_cache=False)
        return lc.check_model(lc.Trace.load(folder), expected)


def run_faithful(model_type: str, number: int) -> Case:
    """A trace of the model as it is, with fused attention where it has that."""
    expected, dtype = _expected(model_type), list(DTYPES)[number % len(DTYPES)]
    actual = cast(expected, DTYPES[dtype], "sdpa" if expected._supports_sdpa else None)
    result = checked(Renamed(actual) if number % 2 else actual, expected, from_trace=True)
    ratio = max(module.ratio for module in result.modules)
    return Case(True, False, dtype, result.passed, False, ratio, None if result else result.headline)


def run_mutant(model_type: str, number: int, from_trace: bool) -> Case | None:
    expected = _expected(model_type)
    names = [
        name for name, one in expected.named_modules() if type(one).__module__.startswith("transformers")
    ]
    for draw in range(_MOST_DRAWS):
        seed, actual = f"{model_type} {number} {draw}", copy.deepcopy(expected)
        name = random.Random(seed).choice(names)
        try:
            changed = mutate(actual.get_submodule(name), seed)
            if changes_logits(actual, expected):
                break
        except Exception:  # most mutants crash at once, and need no checker
            continue
    else:
        return None
    dtype = list(DTYPES)[number % len(DTYPES)]
    actual = cast(expected, DTYPES[dtype])
    mutate(actual.get_submodule(name), seed)
    if number % 2:
        actual, name = Renamed(actual), f"inner.{name}".rstrip(".")
    result = checked(actual, expected, from_trace)
    is_located, line = result.module == name, " ".join(changed.values())
    mistake = None if is_located else f"{result.headline}; it should name {name!r}, which has `{line}`"
    if is_located and len(result.faults) > 1:
        mistake = f"it also names {result.faults[1].module!r}, beside {name!r} with `{line}`"
    return Case(
        True,
        True,
        dtype,
        result.passed,
        is_located,
        0,
        mistake,
        is_located and not changed.keys().isdisjoint(result.source),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.mutants", description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS.split())
    parser.add_argument("--first", type=int, default=0, help="the number of each model's first mutant")
    parser.add_argument("--count", type=int, default=12, help="mutants of each model")
    parser.add_argument(
        "--trace", action="store_true", help="check a saved trace of one call; add faithful ones"
    )
    add_ledger_option(parser)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    cases, ledger = [], Ledger(options.resume)
    for name in options.models:
        numbers = range(options.first, options.first + options.count)
        runs: dict[str, Any] = {
            f"{name}, {number}": partial(run_mutant, name, number, options.trace) for number in numbers
        }
        if options.trace:
            runs |= {
                f"{name}, faithful {number}": partial(run_faithful, name, number) for number in numbers[:3]
            }
        for key, run in runs.items():
            if found := ledger.result(key, run):
                cases.append(Case(*found))
                if cases[-1].mistake:
                    print(f"{key}, {cases[-1].dtype}: {cases[-1].mistake}", flush=True)
    print(score_table(cases))
    lines, located = sum(case.has_line for case in cases), sum(case.is_located for case in cases)
    print(f"The changed line is among those named for {lines} of the {located} that were located.")
    # A trace is not run again in float32, so a fault below its rounding passes.
    sys.exit(any(case.is_bug == case.passed for case in cases if not (options.trace and case.is_bug)))


if __name__ == "__main__":
    main()
