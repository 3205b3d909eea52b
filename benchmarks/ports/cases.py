"""Each runner on a model, and on its planted bugs."""

import copy
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import logitcheck as lc
from logitcheck.runners.models.building import cast_weights

from .files import to_gguf, to_onnx
from .jax_bugs import EDITS
from .torch_bugs import BUGS, Bug, tiny

RUNNERS = ("jax", "onnx", "llama.cpp", "vllm", "sglang")
_ENGINES = Path(__file__).parents[2] / "build" / "engines"


class Planted(NamedTuple):
    name: str
    result: lc.ModelResult
    is_placed: bool
    has_line: bool | None = None


def runner_of(kind: str, model: Any, folder: Path, dtype: str = "float32") -> Any:
    """`dtype` may also be one of llama.cpp's quantised types."""
    if kind == "jax":
        from .jax_decoder import ported

        return lc.JaxModel(*ported(model, dtype))
    if kind == "onnx":
        cast_weights(model := copy.deepcopy(model), getattr(torch, dtype))
        return lc.OnnxModel(to_onnx(model, folder / "model.onnx"))
    if kind == "llama.cpp":
        path, prefix = (
            to_gguf(model, folder / "model.gguf", getattr(torch, dtype, torch.float16)),
            _ENGINES / kind,
        )
        if not hasattr(torch, dtype):
            command: list[Any] = [
                prefix / "bin/llama-quantize",
                path,
                path := folder / "quantised.gguf",
                dtype,
                "1",
            ]
            subprocess.run(command, check=True, capture_output=True)
        return lc.LlamaCppModel(path, library=prefix)
    from support.real_servers import ENVIRONMENTS, OPTIONS

    model.save_pretrained(folder)
    os.environ.update(ENVIRONMENTS[kind])
    length = {"vllm": "max_model_len", "sglang": "context_length"}[kind]
    options = OPTIONS[kind] | {length: min(512, model.config.max_position_embeddings), "dtype": dtype}
    return {"vllm": lc.VllmModel, "sglang": lc.SglangModel}[kind](
        folder, python=_ENGINES / kind / "bin/python", **options
    )


def planted(kind: str, folder: Path, dtype: str, names: Any = None) -> Iterator[Planted]:
    bugs = {name: bug for name, bug in BUGS.items() if names is None or name in names}
    if kind in ("vllm", "sglang"):
        # An engine takes half a minute to start, so it keeps the right model and the reference gets the bug.
        with runner_of(kind, tiny(), folder, dtype) as engine:
            for name, bug in bugs.items():
                result = lc.check_model(engine, bug.planted())
                yield Planted(name, result, bug.is_placed(result.expected_module))
        return
    for name, bug in bugs.items():
        if kind == "onnx" or (not bug.code and (kind != "jax" or bug.weights)):
            result = lc.check_model(runner_of(kind, bug.planted(), folder, dtype), tiny())
            yield Planted(name, result, bug.is_placed(result.expected_module))
    for name, edit in EDITS.items() if kind == "jax" else ():
        if names is None or name in names:
            module, line = edit.applied(name)
            result = lc.check_model(lc.JaxModel(*module.ported(tiny(), dtype)), tiny())
            is_rotary = name == "rotary_base" and result.expected_module == "model.rotary_emb"
            yield Planted(
                name,
                result,
                is_rotary or Bug(edit.place).is_placed(result.expected_module),
                line in result.source,
            )
