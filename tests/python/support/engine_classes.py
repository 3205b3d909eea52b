"""The response classes of vLLM and TGI, read out of their wheels, since both pin packages that we use."""

import ast
import builtins
import functools
import os
import sys
import time
import types
import typing
import zipfile
from pathlib import Path

import pytest

ENGINES = Path(__file__).parents[3] / "build" / "engines"


def missing(message):
    """Skips the test, except in CI, where a skip would hide that nothing was tested."""
    (pytest.fail if os.environ.get("LOGITCHECK_REQUIRE_ENGINES") else pytest.skip)(message)


def _source(package, member):
    wheel = next(ENGINES.glob(f"{package}-*.whl"), None)
    if wheel is None:
        missing(f"the wheel of {package} is not in build/engines; .ci/run puts it there")
    with zipfile.ZipFile(wheel) as archive:
        return ast.parse(archive.read(f"{package}/{member}"))


def _module(name, tree):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(tree, name, "exec"), vars(module))
    return module


def _add_classes(module, member, *names):
    """Define those classes of a file in `module`. The types that they use and we do not become Any."""
    tree = _source("vllm", member)
    tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in names]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not hasattr(builtins, node.id):
            vars(module).setdefault(node.id, getattr(typing, node.id, typing.Any))
    exec(compile(tree, member, "exec"), vars(module))


@functools.cache
def vllm():
    module = _module("vllm_classes", _source("vllm", "logprobs.py"))
    pydantic = pytest.importorskip("pydantic")
    vars(module).update(
        OpenAIBaseModel=pydantic.BaseModel, Field=pydantic.Field, SerializeAsAny=pydantic.SerializeAsAny
    )
    vars(module).update(GenericSequence=typing.Sequence, time=time, random_uuid=str)
    _add_classes(module, "entrypoints/serve/engine/protocol.py", "UsageInfo")
    _add_classes(
        module,
        "entrypoints/openai/completion/protocol.py",
        *("CompletionLogProbs", "CompletionResponseChoice", "CompletionResponse"),
    )
    _add_classes(
        module,
        "entrypoints/openai/chat_completion/protocol.py",
        *("ChatCompletionLogProb", "ChatCompletionLogProbsContent", "ChatCompletionLogProbs"),
        *("ChatCompletionResponseChoice", "ChatCompletionResponse"),
    )
    _add_classes(module, "outputs.py", "CompletionOutput", "RequestOutput")
    return module


@functools.cache
def tgi():
    tree = _source("text_generation", "types.py")
    tree.body = [node for node in tree.body if getattr(node, "module", None) != "text_generation.errors"]
    return _module("tgi_classes", tree)
