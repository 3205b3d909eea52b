"""The tiny references, and bugs in a transformers model's code, config and weights."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# vLLM's attention takes no smaller heads on a CPU, and it pads this vocabulary.
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 32, "num_hidden_layers": 3, "vocab_size": 300, "max_position_embeddings": 384}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}


def tiny(kind: str = "llama", **settings: Any) -> Any:
    """Its weights are as large as trained ones, so that attention is not flat."""
    usual = _SIZES | {"initializer_range": 0.08, "rms_norm_eps": 1e-5} | (_EXPERTS if "moe" in kind else {})
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **usual | settings))
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    return model.eval()


class Bug(NamedTuple):
    place: str  # the attention, MLP or norm in which it first shows
    weights: Callable[[Any], object] | None = None
    code: Callable[[Any], object] | None = None
    settings: dict[str, Any] | None = None

    def planted(self, model: Any = None) -> Any:
        """In a tiny model. Only a bug in weights or code can be planted in another."""
        model = copy.deepcopy(model) if model else tiny(**self.settings or {})
        with torch.no_grad():
            for change in filter(None, (self.weights, self.code)):
                change(model.model.layers)
        return model

    def is_placed(self, module: str | None) -> bool:
        is_rotary = module == "model.rotary_emb" and "rope_parameters" in (self.settings or {})
        return is_rotary or f"{module}.".startswith(f"model.{self.place}.")


def _swap(one: Any, other: Any) -> None:
    one.weight.data, other.weight.data = other.weight.data, one.weight.data


def _interleave(attention: Any) -> None:
    for one in (attention.q_proj, attention.k_proj):
        one.weight.data = (
            one.weight.unflatten(0, (-1, 2, attention.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        )


def _set(module: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(module, name, value)


def _scale_output(module: Any, factor: float) -> None:
    module.register_forward_hook(lambda _, args, output: output * factor)


BUGS = {
    "rotary_base": Bug(
        "layers.0.self_attn", settings={"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}
    ),
    "norm_epsilon": Bug("layers.0.input_layernorm", settings={"rms_norm_eps": 1e-3}),
    "unpermuted_q_and_k": Bug("layers.1.self_attn", lambda layers: _interleave(layers[1].self_attn)),
    "gain_plus_one": Bug(
        "layers.1.post_attention_layernorm", lambda layers: layers[1].post_attention_layernorm.weight.add_(1)
    ),
    "gain_not_loaded": Bug(
        "layers.2.input_layernorm", lambda layers: layers[2].input_layernorm.weight.fill_(1)
    ),
    "q_times_1.03": Bug("layers.2.self_attn", lambda layers: layers[2].self_attn.q_proj.weight.mul_(1.03)),
    "down_times_1.1": Bug("layers.1.mlp", lambda layers: layers[1].mlp.down_proj.weight.mul_(1.1)),
    "k_and_v_swapped": Bug(
        "layers.1.self_attn", lambda layers: _swap(layers[1].self_attn.k_proj, layers[1].self_attn.v_proj)
    ),
    "gate_and_up_swapped": Bug(
        "layers.2.mlp", lambda layers: _swap(layers[2].mlp.gate_proj, layers[2].mlp.up_proj)
    ),
    "o_transposed": Bug(
        "layers.0.self_attn", lambda layers: (one := layers[0].self_attn.o_proj.weight).copy_(one.T.clone())
    ),
    "up_of_another_layer": Bug(
        "layers.2.mlp", lambda layers: layers[2].mlp.up_proj.weight.copy_(layers[1].mlp.up_proj.weight)
    ),
    "one_head_lost": Bug("layers.1.self_attn", lambda layers: layers[1].self_attn.v_proj.weight[32:].zero_()),
    "attention_scale": Bug(
        "layers.1.self_attn", code=lambda layers: _set(layers[1].self_attn, scaling=128**-0.5)
    ),
    "gelu_for_silu": Bug("layers.1.mlp", code=lambda layers: _set(layers[1].mlp, act_fn=torch.nn.GELU())),
    "mlp_output_scaled": Bug("layers.0.mlp", code=lambda layers: _scale_output(layers[0].mlp, 0.95)),
}
