"""Every public function shows a use in its docstring, and every such example runs."""

import doctest
import inspect
import pkgutil
from importlib import import_module

import pytest
import torch

import logitcheck as lc
from logitcheck import compat, ops
from support import replies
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
