"""Every public name is in the reference, with its parameters explained and an example that runs."""

import doctest
import inspect
import pkgutil
import re
from importlib import import_module

import pytest
import torch

import logitcheck as lc
from logitcheck import compat, ops
from support import replies
from support.manual import ROOT
from support.stand_ins import serving

_PEERS = [name for _, name, _ in pkgutil.iter_modules(compat.__path__) if not name.startswith("_")]


def _public():
    yield from ((f"lc.{name}", getattr(lc, name)) for name in lc.__all__)
    yield from ((f"ops.{name}", getattr(ops, name)) for name in ops.__all__ if name not in lc.__all__)
    for peer in _PEERS:
        module = import_module(f"{compat.__name__}.{peer}")
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", "").startswith(module.__name__):
                yield f"{peer}.{name}", value


def _examples(value):
    return [test for test in doctest.DocTestFinder().find(value) if test.examples]


PUBLIC = {name: value for name, value in _public() if inspect.isroutine(value) or inspect.isclass(value)}


def test_every_public_function_has_an_example():
    functions = {name: value for name, value in PUBLIC.items() if inspect.isroutine(value)}
    assert [name for name, function in functions.items() if not _examples(function)] == []


def _documented_calls():
    """Functions, and the constructors and methods that the reference shows."""
    hidden = "|".join(re.findall(r'- "!(.*)"', (ROOT / "mkdocs.yml").read_text()))
    made_by_us = lc.Result | lc.Trace | lc.Graph | Exception
    for name, value in PUBLIC.items():
        if name.partition(".")[0] in _PEERS:  # their parameters are the peer's own
            continue
        if inspect.isroutine(value) or not issubclass(value, made_by_us):
            yield name, value
        for member in vars(value) if inspect.isclass(value) else ():
            method = getattr(value, member, None)
            if not re.match(hidden, member) and inspect.isroutine(method) and method.__doc__:
                yield f"{name}.{member}", method


def _unexplained(value):
    text = "\n".join(filter(None, [value.__doc__, inspect.isclass(value) and value.__init__.__doc__]))
    explained = re.findall(r"^ +\*{0,2}(\w+): \S", text, re.MULTILINE)
    return [name for name in inspect.signature(value).parameters if name not in ("self", *explained)]


def test_every_parameter_is_explained():
    missing = {name: _unexplained(value) for name, value in _documented_calls()}
    if lines := [f"{name}: {', '.join(each)}" for name, each in missing.items() if each]:
        pytest.fail("\n".join(["Not under Args: or Attributes:", *lines]), pytrace=False)


def test_the_reference_has_every_public_name():
    shown = re.findall(r"^::: logitcheck\.(\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    own = {name.removeprefix("lc.") for name in PUBLIC if name.startswith(("lc.", "ops."))}
    assert set(shown) == own | {f"compat.{peer}" for peer in _PEERS}


@pytest.fixture(scope="module")
def served():
    """What the examples about servers take as given: one that runs `reference`."""
    with serving("sglang") as stand_in:
        yield {"url": stand_in.url, "reference": replies.model, "token_ids": replies.TOKENS}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if _examples(value)])
def test_the_examples_run(name, served, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    group = request.getfixturevalue("one_rank") if name.startswith(("nemo_rl", "verl")) else None
    for test in _examples(PUBLIC[name]):
        torch.manual_seed(0)
        test.globs |= {"lc": lc, "torch": torch, "tp_group": group, **served}
        report = []
        runner = doctest.DocTestRunner(
            verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        )
        assert not runner.run(test, out=report.append).failed, "".join(report)
