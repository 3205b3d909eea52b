"""A transformers model as an ONNX or a GGUF file."""

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


class _WithCache(nn.Module):
    """It takes and returns each layer's keys and values, as Optimum's exports do."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.inner = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, *past: Tensor) -> Any:
        places, present = torch.ones_like(attention_mask[0]).cumsum(0), list(past)
        allowed = (places[past[0].shape[2] :, None] >= places) & attention_mask[:, None, None].bool()

        def update(keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
            for at, new in enumerate((keys, values), 2 * layer):
                present[at] = torch.cat([past[at], new], 2)
            return present[2 * layer : 2 * layer + 2]

        mask = torch.where(allowed, 0.0, -3e4).to(self.inner.dtype)
        return self.inner(input_ids, mask, position_ids, SimpleNamespace(update=update)).logits, *present


def to_onnx(model: Any, path: Path) -> Path:
    config, ids = model.config, torch.ones(2, 7, dtype=torch.long)
    layers = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{one}" for one in layers)]
    outputs = ["logits", *(f"present.{one}" for one in layers)]
    axes = {name: {0: "batch", 1 + ("." in name): f"length of {name}"} for name in inputs + outputs}
    past = torch.zeros(2, config.num_key_value_heads, 3, config.head_dim, dtype=model.dtype)
    example = ids, torch.ones(2, 10, dtype=torch.long), ids.cumsum(1), *(past.clone() for _ in layers)
    model.set_attn_implementation("eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options: dict[str, Any] = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(_WithCache(model).eval(), example, path, dynamo=False, **options)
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
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]) or name, values.contiguous().numpy())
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
            # transformers pairs a head's two halves for the rotation, and llama.cpp neighbouring rows.
            yield name, weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        else:
            yield name.removesuffix(".weight") + ".weight", weight
