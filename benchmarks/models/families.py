"""The architectures that changes are made in, and where each keeps its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from . import attention
from .port import Port
from .tiny import WINDOW, cast, tiny_model

_LAYERS = 3

# "{}" stands for the layer that is changed.
_LLAMA = {
    "embedding": "model.embed_tokens",
    "rotary": "model.rotary_emb",
    "layer": "model.layers.{}",
    "attention": "model.layers.{}.self_attn",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "out": "model.layers.{}.self_attn.o_proj",
    "norm": "model.layers.{}.post_attention_layernorm",
    "mlp": "model.layers.{}.mlp",
    "activation": "model.layers.{}.mlp.act_fn",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
_EXPERTS = {"router": "model.layers.{}.mlp.gate", "experts": "model.layers.{}.mlp.experts"}
_PORT = {
    "embedding": "table",
    "layer": "blocks.{}",
    "attention": "blocks.{}.mixer",
    "fused": "blocks.{}.mixer.gather",
    "out": "blocks.{}.mixer.scatter",
    "norm": "blocks.{}.second",
    "mlp": "blocks.{}.feed",
    "activation": "blocks.{}.feed.bend",
    "down": "blocks.{}.feed.narrow",
    "final_norm": "last",
    "head": "unembed",
}
_GPT2 = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "layer": "transformer.h.{}",
    "attention": "transformer.h.{}.attn",
    "fused": "transformer.h.{}.attn.c_attn",
    "out": "transformer.h.{}.attn.c_proj",
    "norm": "transformer.h.{}.ln_2",
    "mlp": "transformer.h.{}.mlp",
    "activation": "transformer.h.{}.mlp.act",
    "down": "transformer.h.{}.mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
_NEOX = {
    "embedding": "gpt_neox.embed_in",
    "rotary": "gpt_neox.rotary_emb",
    "layer": "gpt_neox.layers.{}",
    "attention": "gpt_neox.layers.{}.attention",
    "fused": "gpt_neox.layers.{}.attention.query_key_value",
    "out": "gpt_neox.layers.{}.attention.dense",
    "norm": "gpt_neox.layers.{}.post_attention_layernorm",
    "mlp": "gpt_neox.layers.{}.mlp",
    "activation": "gpt_neox.layers.{}.mlp.act",
    "down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
    "final_norm": "gpt_neox.final_layer_norm",
}
_OPT = {
    part: path.replace("model.", "model.decoder.")
    for part, path in (
        _LLAMA
        | {
            "out": "model.layers.{}.self_attn.out_proj",
            "norm": "model.layers.{}.final_layer_norm",
            "activation": "model.layers.{}.activation_fn",
            "down": "model.layers.{}.fc2",
            "final_norm": "model.final_layer_norm",
        }
    ).items()
}
_PHI3 = _LLAMA | {
    "fused": "model.layers.{}.self_attn.qkv_proj",
    "activation": "model.layers.{}.mlp.activation_fn",
}
_MAMBA = {
    "embedding": "backbone.embeddings",
    "layer": "backbone.layers.{}",
    "norm": "backbone.layers.{}.norm",
    "mlp": "backbone.layers.{}.mixer",
    "down": "backbone.layers.{}.mixer.out_proj",
    "final_norm": "backbone.norm_f",
    "head": "lm_head",
}


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    model_type: str
    paths: Mapping[str, str]
    held_out: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_port: bool = False

    def pair(self, dtype: torch.dtype) -> tuple["Parts", Any]:
        """A faithful actual in `dtype`, and expected in float32."""
        expected = _expected(self)
        if self.is_port:
            return Parts(cast(Port(expected), dtype), self.paths), expected
        return Parts(
            cast(expected, dtype, attention.NAME if "attention" in self.paths else None), self.paths
        ), expected


class NotApplicableError(Exception):
    """The architecture lacks what a change needs."""


class Parts:
    """A model's modules by role, as in `parts.attention`. By default they are the middle layer's."""

    def __init__(self, model: Any, paths: Mapping[str, str], layer: int = 1) -> None:
        self.model, self._paths, self._layer = model, paths, layer

    def __getattr__(self, role: str) -> Any:
        try:
            return self.model.get_submodule(self._paths[role].format(self._layer))
        except (KeyError, AttributeError):
            raise NotApplicableError(role) from None

    def in_each_layer(self) -> list["Parts"]:
        return [Parts(self.model, self._paths, layer) for layer in range(_LAYERS)]

    def name_of(self, module: Any) -> str:
        return next(name for name, found in self.model.named_modules() if found is module)


def require(condition: object) -> None:
    if not condition:
        raise NotApplicableError


def wrap(module: Any, function: Callable[..., Any]) -> Any:
    """Make the module call `function(forward, *args, **kwargs)`."""
    module.forward = partial(function, module.forward)
    return module


def on_output(module: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply `function` to the module's output, or to the first of several."""

    def changed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if isinstance(output, Mapping):
            return type(output)(**{**output, "logits": function(output["logits"])})
        return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)

    return wrap(module, changed)


def weight_of(module: Any) -> torch.Tensor:
    return next(module.parameters()).data


@cache
def _expected(family: Family) -> Any:
    return tiny_model(family.model_type, layers=_LAYERS, **family.settings)


_WINDOWED = {"sliding_window": WINDOW}
FAMILIES = {
    family.name: family
    for family in (
        Family("llama", "llama", _LLAMA),
        Family("gpt2", "gpt2", _GPT2, settings={"attn_pdrop": 0.0}),
        Family(
            "gemma2", "gemma2", _LLAMA, settings={"attn_logit_softcapping": None, "query_pre_attn_scalar": 16}
        ),
        Family("mixtral", "mixtral", _LLAMA | _EXPERTS),
        Family("port", "mistral", _PORT, is_port=True),
        Family("qwen3", "qwen3", _LLAMA, held_out=True),
        Family("phi3", "phi3", _PHI3, held_out=True, settings=_WINDOWED),
        Family("gpt_neox", "gpt_neox", _NEOX, held_out=True),
        Family("opt", "opt", _OPT, held_out=True),
        Family("olmo2", "olmo2", _LLAMA, held_out=True),
        Family("qwen2_moe", "qwen2_moe", _LLAMA | _EXPERTS, held_out=True),
        Family("mamba", "mamba", _MAMBA, held_out=True),
        Family("moe_port", "mixtral", _PORT | {"experts": "blocks.{}.feed"}, held_out=True, is_port=True),
    )
}
