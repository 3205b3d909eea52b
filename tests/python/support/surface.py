"""What programs can depend on, as plain data.

Run with a released commit's package first on the path, this writes the folder that `test_released.py`
holds every later commit to: `python -m support.surface released/a40ed6b`.
"""

import argparse
import dataclasses
import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch

import logitcheck as lc
from logitcheck.cli import _build_parser
from support.commands import run

MODULES = ["", ".ops", ".compat.liger", ".compat.nemo_rl", ".compat.trl", ".compat.verl"]
PROMPTS = ["the first prompt", "and a second"]
TOKENIZER = SimpleNamespace(encode=lambda text: [byte % 16 for byte in text.encode()])


class StoredModel(torch.nn.Module):
    """Its weights are exact in any build, so that stored files stay comparable."""

    def __init__(self, scale=1):
        super().__init__()
        table = (torch.arange(256) ** 2 * 37 % 101).reshape(16, 16) / 8
        self.layers = torch.nn.ModuleList([torch.nn.Embedding.from_pretrained(table * scale)])

    def forward(self, ids):
        return {"logits": self.layers[0](ids)}


def dump(model, directory):
    with lc.Dumper(model, directory):
        model(torch.arange(16)[None])
    return directory


def signatures():
    found = {}
    for module in (import_module(f"logitcheck{name}") for name in MODULES):
        own = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                found |= _members(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _members(name, value):
    found = {name: _parameters(value)}
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("logitcheck")]
        fields = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        for member in {*fields, *(member for base in ours for member in vars(base))}:
            if not member.startswith("_"):
                found[f"{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def _parameters(value):
    if not (callable(value) and getattr(value, "__module__", "").startswith("logitcheck")):
        return []
    if inspect.isclass(value) and issubclass(value, BaseException | torch.autograd.Function):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def schemas():
    lc.build_info()
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("logitcheck::")]
    return {name: str(getattr(torch.ops.logitcheck, name.split("::")[1]).default._schema) for name in names}


def flags():
    (commands,) = (a for a in _build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {name}": [action.nargs, action.default, list(action.choices or ())]
        for command, parser in commands.choices.items()
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def outcomes(stored, scratch):
    """The exit status and the JSON keys of each command, on the stored files and on a faulty model's."""
    found = {}
    for label, scale in (("same", 1), ("faulty", 2)):
        golden = scratch / f"{label}.jsonl"
        lc.record_golden(golden, StoredModel(scale), TOKENIZER, PROMPTS)
        lc.record_golden(golden.with_suffix(".safetensors"), StoredModel(scale), TOKENIZER, PROMPTS)
        dumps = dump(StoredModel(scale), scratch / label)
        commands = {
            "compare": [golden.with_suffix(".safetensors"), stored / "golden.safetensors", "--json"],
            "golden": ["--golden_logits_path", stored / "golden.jsonl", "--actual", golden, "--json"],
            "dumps": ["--baseline-path", stored / "dumps", "--target-path", dumps, "--output-format", "json"],
        }
        for command, arguments in commands.items():
            status, out, _ = run(command, *arguments)
            data = [json.loads(line) for line in out.splitlines()] if command == "dumps" else json.loads(out)
            found[f"{command} {label}"] = [status, sorted(set(_keys(data)))]
    found["compare absent"] = [run("compare", scratch / "absent", scratch / "absent").status, []]
    found["info"] = [0, sorted(run("info", "--json").json)]
    found["monitor"] = [0, sorted(lc.MismatchMonitor().compute())]
    return found


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (f"{path}.{key}", *_keys(item, f"{path}.{key}"))
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, path)


if __name__ == "__main__":
    from tempfile import TemporaryDirectory

    folder = Path(sys.argv[1])
    for suffix in ("jsonl", "jsonl.gz", "safetensors"):
        lc.record_golden(folder / f"golden.{suffix}", StoredModel(), TOKENIZER, PROMPTS)
    dump(StoredModel(), folder / "dumps")
    with TemporaryDirectory() as temporary:
        parts = {"signatures": signatures(), "schemas": schemas(), "flags": flags()}
        for part, entries in (parts | {"outcomes": outcomes(folder, Path(temporary))}).items():
            lines = (f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
            (folder / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
