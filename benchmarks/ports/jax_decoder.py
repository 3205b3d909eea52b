"""Llama and Qwen3-MoE in plain JAX, with the layers stacked for `scan`. Bugs are planted in this text."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def rms_norm(x: Any, gain: Any, config: Any) -> Any:
    wide = x.astype(jnp.float32)
    variance = jnp.mean(wide * wide, axis=-1, keepdims=True)
    normed = wide * jax.lax.rsqrt(variance + config.rms_norm_eps)
    return normed.astype(x.dtype) * gain


def rotate(x: Any, positions: Any, config: Any) -> Any:
    half = x.shape[-1] // 2
    frequencies = config.rope_parameters["rope_theta"] ** (-jnp.arange(half) / half)
    angles = positions[:, :, None, None] * frequencies
    first, second = x[..., :half], x[..., half:]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def attention(x: Any, weights: Any, positions: Any, mask: Any, config: Any) -> Any:
    q, k, v = ((x @ weights[name]).reshape(*x.shape[:2], -1, config.head_dim) for name in "qkv")
    if "q_norm" in weights:
        q, k = rms_norm(q, weights["q_norm"], config), rms_norm(k, weights["k_norm"], config)
    q = rotate(q, positions, config)
    k = rotate(k, positions, config)
    k, v = (jnp.repeat(one, q.shape[2] // one.shape[2], axis=2) for one in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = scores * config.head_dim**-0.5
    allowed = jnp.tril(jnp.ones(scores.shape[-2:], bool)) & mask[:, None, None, :]
    shares = jax.nn.softmax(jnp.where(allowed, scores, -1e30), axis=-1).astype(x.dtype)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, v)
    return mixed.reshape(*x.shape[:2], -1) @ weights["o"]


def mlp(x: Any, weights: Any) -> Any:
    gate = x @ weights["gate"]
    up = x @ weights["up"]
    inner = jax.nn.silu(gate) * up
    return inner @ weights["down"]


def mixture(x: Any, weights: Any, config: Any) -> Any:
    scores = jax.nn.softmax((x @ weights["router"]).astype(jnp.float32))
    shares, picks = jax.lax.top_k(scores, config.num_experts_per_tok)
    shares = shares / shares.sum(-1, keepdims=True)
    by_expert = (jax.nn.one_hot(picks, scores.shape[-1]) * shares[..., None]).sum(-2).astype(x.dtype)
    gate, up = jnp.split(jnp.einsum("btd,efd->btef", x, weights["gate_up"]), 2, -1)
    made = jnp.einsum("btef,edf->bted", jax.nn.silu(gate) * up, weights["down"])
    return jnp.einsum("bte,bted->btd", by_expert, made)


def decoder(config: Any, params: Any, ids: Any, attention_mask: Any = None, position_ids: Any = None) -> Any:
    positions = jnp.arange(ids.shape[1])[None] if position_ids is None else position_ids
    mask = jnp.ones(ids.shape, bool) if attention_mask is None else attention_mask.astype(bool)

    @jax.checkpoint
    def layer(x: Any, weights: Any) -> Any:
        x = x + attention(
            rms_norm(x, weights["attention_norm"], config), weights["attention"], positions, mask, config
        )
        normed = rms_norm(x, weights["mlp_norm"], config)
        is_dense = "router" not in weights["mlp"]
        return x + (
            mlp(normed, weights["mlp"]) if is_dense else mixture(normed, weights["mlp"], config)
        ), None

    x, _ = jax.lax.scan(layer, params["embedding"][ids], params["layers"])
    return rms_norm(x, params["norm"], config) @ params.get("head", params["embedding"]).T


def ported(model: Any, dtype: Any) -> tuple[Any, Any]:
    """The function of a transformers model, and its parameters."""

    def array(weight: Any) -> Any:
        return jnp.asarray(weight.detach().float().numpy(), dtype)

    def of_layer(layer: Any) -> Any:
        own, feed = layer.self_attn, layer.mlp
        heads = {name: array(getattr(own, f"{name}_proj").weight.T) for name in "qkvo"}
        heads |= {
            name: array(getattr(own, name).weight) for name in ("q_norm", "k_norm") if hasattr(own, name)
        }
        if hasattr(feed, "experts"):
            matrices = {
                "router": feed.gate.weight.T,
                "gate_up": feed.experts.gate_up_proj,
                "down": feed.experts.down_proj,
            }
        else:
            matrices = {name: getattr(feed, f"{name}_proj").weight.T for name in ("gate", "up", "down")}
        norms = {
            "attention_norm": layer.input_layernorm.weight,
            "mlp_norm": layer.post_attention_layernorm.weight,
        }
        return {"attention": heads, "mlp": jax.tree.map(array, matrices), **jax.tree.map(array, norms)}

    layers = jax.tree.map(lambda *each: jnp.stack(each), *map(of_layer, model.model.layers))
    params = {
        "embedding": array(model.model.embed_tokens.weight),
        "layers": layers,
        "norm": array(model.model.norm.weight),
    }
    params |= {} if model.config.tie_word_embeddings else {"head": array(model.lm_head.weight)}
    return jax.jit(partial(decoder, model.config)), params
