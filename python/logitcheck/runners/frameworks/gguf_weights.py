"""The weights and settings in a GGUF file, or in its several parts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.runners.graph import LazyTensors, facts_of_weights
from logitcheck.traces.facts import BLOCKS, Facts, Quantised

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# From GGUF's keys to the names in a transformers config.
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
}


def read_gguf(path: Path) -> tuple[Facts, Mapping[str, Tensor]]:
    """What the file says of the model, and its weights. Quantised weights are dequantised when read."""
    try:
        import gguf
    except ImportError as error:
        raise InputError(
            "LlamaCppModel needs the gguf package: pip install 'logitcheck[llama-cpp]'"
        ) from error
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    parts = (
        [path.with_name(f"{split[1]}-{at:05}-of-{split[2]}.gguf") for at in range(1, int(split[2]) + 1)]
        if split
        else [path]
    )
    try:
        readers = [gguf.GGUFReader(part) for part in parts]
    except (OSError, ValueError, IndexError) as error:
        raise InputError(f"{path}: cannot read it as a GGUF file: {reason(error)}") from error
    stored = {one.name: one for reader in readers for one in reader.tensors}
    shapes = {name: one.shape[::-1].tolist() for name, one in stored.items()}

    def load(name: str) -> Tensor:
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        return torch.tensor(values, dtype=_FLOATS.get(stored[name].tensor_type.name, torch.float16)).view(
            shapes[name]
        )

    weights = {
        name: (_FLOATS[one.tensor_type.name], shapes[name])
        for name, one in stored.items()
        if one.tensor_type.name in _FLOATS
    }
    quantised = {
        name: Quantised(int(one.n_bytes), f"{BLOCKS}{gguf.GGML_QUANT_SIZES[one.tensor_type][0]}", None)
        for name, one in stored.items()
        if name not in weights
    }
    facts = facts_of_weights(
        weights, quantised=quantised, settings=_settings(readers[0]), table=shapes.get("token_embd.weight")
    )
    return facts, LazyTensors(stored, load)


def _settings(reader: Any) -> dict[str, Any]:
    fields = {name.partition(".")[2]: field for name, field in reader.fields.items()}
    values = {ours: fields[theirs].contents() for theirs, ours in _SETTINGS.items() if theirs in fields}
    if "rope.freq_base_swa" in fields:  # windowed layers have their own base; either may be rope_theta
        values.pop("rope_theta", None)
    rounded = {name: float(f"{one:.7g}") if isinstance(one, float) else one for name, one in values.items()}
    return {name: one for name, one in rounded.items() if isinstance(one, int | float) and one}
