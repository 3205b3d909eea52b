"""Shrinking any of transformers' causal language models to a few hundred thousand weights."""

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from logitcheck.runners.models.building import cast_weights

VOCABULARY = 211
WINDOW = 48
_MOST_WEIGHTS = 12_000_000

# A setting whose whole name matches gets the value, unless it is switched off.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|n_embed|emb_dim|embedding_size|word_embed_proj_dim|lru_width": 64,
    r"attention_hidden_size|(in|out)put_embedding_size": 64,
    r"(moe|expert|shared\w*)_(intermediate|ffn_hidden)_size|expert_ffn\w*": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|[nd]_inner|d_?ff|dim_ff|feed_forward_size": 96,
    r"\w*num_attention_heads|n_heads?|num_heads|\w+coder_attention_heads": 4,
    r"\w*num_(global_)?(key_value|kv)_heads|kv_n_heads|num_query_groups|linear_num_key_heads": 2,
    r"linear_num_(value_)?heads": 4,
    r"(swa_|global_|v_|swa_v_|index_|linear_(key_|value_)?)?head_dim|d_head|dim_head|kv_channels": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input|laurel_rank": 8,
    r"(q|kv|o)_lora_rank|adapter_rank": 24,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts": 6,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|zero_expert_num": 2,
    r"n_group|topk_group|(mamba_)?n_groups|mamba_ngroups": 1,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size|local_attention|index_topk": WINDOW,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_(d_head|head_dim|headdim)|(mamba_d_state|(ssm_)?state_size)": 16,
    r"mamba_d_ssm": 128,
    r"encoder_hash_byte_group_vocab": VOCABULARY,
    r"hidden_size_global": 64,
    r"n_(input|output)_layers": 0,
    r"index_n_heads": 32,  # with few, scores tie at exactly 0
    r"(mamba_)?chunk_size": 16,
    r"first_k_dense_replace|num_dense_layers": 1,
}
_CAUSAL = {"is_decoder": True, "causal": True, "attn_type": "uni"}
_LAYERS = r"num_hidden_layers|n_layers?|num_layers|\w*coder_layers|n_recurrent_layers|depth|num_blocks"
# Tried in turn until the model runs: families constrain their sizes in different ways.
_REPAIRS: tuple[dict[str, Any], ...] = (
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16},
    {"head_dim": 16, "num_key_value_heads": 2, "num_kv_shared_layers": 0},
    {"num_heads": 8},
    {"attn_layer_indices": [1], "attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2},
    {"block_types": ["recurrent", "attention"], "attention_types": [[["global", "local"], 1]]},
    {"layer_types": ["linear_attention", "full_attention"]},
    {"layer_types": ["conv", "full_attention"]},
    {"per_layer_config": {}, "num_key_value_heads": 4},
    {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    {
        "num_key_value_heads": 4,
        "num_experts": 6,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
    },
)


def tiny_model(model_type: str, *, layers: int = 2, attention: str = "eager", **settings: Any) -> Any:
    """A seeded model, whose weights are large and varied enough to make every module matter."""
    error: Exception = ValueError("it stays too large")
    for options in _shrunk(model_type, layers):
        try:
            config = transformers.CONFIG_MAPPING[model_type](**options | settings)
            with torch.device("meta"):
                if _built(copy.deepcopy(config), attention).num_parameters() > _MOST_WEIGHTS:
                    continue
            torch.manual_seed(0)
            model = _varied(_built(config, attention))
            with torch.no_grad():
                if model(torch.arange(3, 12)[None], use_cache=True).logits.isfinite().all():
                    return model
        except Exception as caught:
            error = caught
    raise error


def cast(model: Any, dtype: torch.dtype, attention: str | None = None) -> Any:
    """A copy in `dtype`, as `from_pretrained` gives it: with its rotary frequencies left in float32."""
    model = copy.deepcopy(model)
    cast_weights(model, dtype)
    if attention:
        model.set_attn_implementation(attention)
    return model


def _built(config: Any, attention: str) -> Any:
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, dtype=torch.float32
    )


@torch.no_grad()
def _varied(model: Any) -> Any:
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] > 4:
            weight.normal_(std=0.1)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def _shrunk(model_type: str, layers: int) -> Iterator[dict[str, Any]]:
    kind = transformers.CONFIG_MAPPING[model_type]
    for repair in _REPAIRS:
        for keeps_lists in (True, False):
            yield _shrunk_options(kind(), layers, repair, keeps_lists)


def _shrunk_options(config: Any, layers: int, repair: dict[str, Any], keeps_lists: bool) -> dict[str, Any]:
    settings = vars(config)
    accepted = inspect.signature(type(config).__init__).parameters
    depths = [value for name, value in settings.items() if re.fullmatch(_LAYERS, name)]
    options: dict[str, Any] = {name: value for name, value in (_CAUSAL | repair).items() if name in accepted}
    for name, value in settings.items():
        if name not in accepted or name in repair:
            continue
        if isinstance(value, transformers.PretrainedConfig):
            options[name] = _shrunk_options(value, layers, repair, keeps_lists) | {
                "model_type": value.model_type
            }
        elif re.fullmatch(_LAYERS, name):
            options[name] = layers
        elif isinstance(value, list | tuple) and len(value) in depths and keeps_lists:
            kinds = [item for index, item in enumerate(value) if item not in value[:index]]
            options[name] = [_sized(name, item) for item in (kinds * layers)[:layers]]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            options[name] = value if value < VOCABULARY else VOCABULARY - 1 - len(options) % 7
        elif _sized(name, value) != value:
            options[name] = _sized(name, value)
    return options


def _sized(name: str, value: Any) -> Any:
    if type(value) is not int or value <= 0:
        return value
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
