"""A transformers model as an ONNX or a GGUF file."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


class _Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.inner = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor) -> Tensor:
        causal = torch.ones_like(input_ids[0]).cumsum(0)
        allowed = (causal[:, None] >= causal) & attention_mask[:, None, None].bool()
        mask = torch.where(allowed, 0.0, -3e4).to(self.inner.dtype)
        return self.inner(input_ids, mask, position_ids, use_cache=False).logits


def to_onnx(model: Any, path: Path) -> Path:
    names, ids = ["input_ids", "attention_mask", "position_ids"], torch.ones(2, 7, dtype=torch.long)
    axes = {name: {0: "batch", 1: "length"} for name in [*names, "logits"]}
    model.set_attn_implementation("eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options: dict[str, Any] = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes}
        torch.onnx.export(_Logits(model).eval(), (ids, ids, ids.cumsum(1)), path, dynamo=False, **options)
    return path


def to_gguf(model: Any, path: Path, dtype: torch.dtype = torch.float16) -> Path:
    """Llama or Qwen3-MoE, without a tokenizer."""
    import gguf

    config, is_llama = model.config, model.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, "llama" if is_llama else "qwen3moe")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    if not is_llama:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.QWEN3MOE, config.num_hidden_layers
    )
    for name, weight in _converted(model):
        values = weight.detach().to(dtype if weight.ndim > 1 and "mlp.gate." not in name else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted(model: Any) -> Any:
    for name, weight in model.named_parameters():
        if name.endswith("gate_up_proj"):
            yield from zip(
                (name.replace("gate_up", one) + ".weight" for one in ("gate", "up")),
                weight.chunk(2, 1),
                strict=True,
            )
        elif name.endswith(("q_proj.weight", "k_proj.weight")) and model.config.model_type == "llama":
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbouring rows.
            yield name, weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        else:
            yield name.removesuffix(".weight") + ".weight", weight
