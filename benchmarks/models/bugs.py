"""Planted bugs, most of them after reports about real ports."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import Operands
from .changes import in_attention, listed
from .families import Parts, on_output, require, weight_of, wrap
from .tiny import WINDOW

bug, held_out_bug = listed(is_bug=True), listed(is_bug=True, held_out=True)


def _with_gradient(x: Tensor, factor: float) -> Tensor:
    """The same values, which pass on `factor` times their gradient."""
    return x.detach() + factor * (x - x.detach())


def _is_pre_norm(parts: Parts) -> bool:
    return not hasattr(parts.layer, "post_feedforward_layernorm")


@bug
@in_attention
def attention_scale(a: Operands) -> None:
    a.scale *= 1.02


@bug
@in_attention
def sees_next_token(a: Operands) -> None:
    a.reveal(a.distance == -1)


@bug
@in_attention
def padding_ignored(a: Operands) -> None:
    a.reveal((a.distance >= 0) & (a.distance < WINDOW))


@bug
@in_attention
def window_too_short(a: Operands) -> None:
    a.hide(a.distance >= WINDOW - 1)


@bug
@in_attention
def mask_aligned_top_left(a: Operands) -> None:
    queries, keys = a.distance.shape
    if queries > 1:
        a.hide(a.distance < keys - queries)


@bug
@in_attention
def decode_misses_newest_key(a: Operands) -> None:
    if a.q.shape[2] == 1:
        a.hide(a.distance == 0)


@bug
@in_attention
def batch_shares_values(a: Operands) -> None:
    a.v = a.v[:1].expand_as(a.v)


@bug
@in_attention
def heads_take_wrong_keys(a: Operands) -> None:
    a.k = a.k[:, [0, 2, 1, 3]]


@bug
@in_attention
def key_gradient_dropped(a: Operands) -> None:
    a.k = _with_gradient(a.k, 0)


@held_out_bug
@in_attention
def cache_in_float8(a: Operands) -> None:
    if a.q.shape[2] < a.k.shape[2]:
        a.v = a.v.to(torch.float8_e4m3fn).to(a.q.dtype)


@held_out_bug
@in_attention
def stray_softcap(a: Operands) -> Tensor:
    scores = 5 * torch.tanh(a.q @ a.k.mT * a.scale / 5)
    return (scores.float() + a.mask).softmax(-1).to(a.v.dtype) @ a.v


@held_out_bug
@in_attention
def last_tile_dropped(a: Operands) -> None:
    keys = a.k.shape[2]
    if keys > 128:
        a.hide((torch.arange(keys) >= keys // 64 * 64) & (a.distance > 0))


@held_out_bug
@in_attention
def one_head_silent_for_one_token(a: Operands) -> Tensor:
    keep = torch.ones(*a.q.shape[1:3], 1, dtype=a.q.dtype)
    keep[2, 32:33] = 0
    return a.attended() * keep


@held_out_bug
@in_attention
def nan_from_padding(a: Operands) -> Tensor:
    scores = (a.q @ a.k.mT * a.scale).masked_fill(a.mask < 0, -torch.inf)
    return scores.softmax(-1) @ a.v


@held_out_bug
@in_attention
def crash_in_chunked_prefill(a: Operands) -> None:
    if 1 < a.q.shape[2] < a.k.shape[2]:
        a.mask = a.mask[..., : a.q.shape[2]]


@bug
def attention_scale_in_every_layer(parts: Parts) -> Any:
    first, *_ = map(attention_scale, parts.in_each_layer())
    return first


@bug
def rotary_base(parts: Parts) -> Any:
    frequencies = parts.rotary.inv_freq
    frequencies *= 2 ** -(torch.arange(len(frequencies)) / len(frequencies))
    return parts.rotary


@bug
def rotary_positions_in_bfloat16(parts: Parts) -> Any:
    return wrap(parts.rotary, lambda forward, x, position_ids: forward(x, position_ids.bfloat16().long()))


@held_out_bug
def rotary_frequencies_in_bfloat16(parts: Parts) -> Any:
    parts.rotary.inv_freq = parts.rotary.inv_freq.bfloat16()
    return parts.rotary


@held_out_bug
def positions_restart_in_each_call(parts: Parts) -> Any:
    return wrap(parts.rotary, lambda forward, x, position_ids: forward(x, position_ids - position_ids[:, :1]))


@bug
def learned_positions_off_by_one(parts: Parts) -> Any:
    return wrap(parts.positions, lambda forward, ids: forward((ids + 1) % parts.positions.num_embeddings))


@bug
def norm_epsilon(parts: Parts) -> Any:
    name = next(name for name in vars(parts.norm) if "eps" in name)
    setattr(parts.norm, name, 1e-3)
    return parts.norm


@bug
def norm_gain_plus_one(parts: Parts) -> Any:
    weight_of(parts.norm).add_(1)
    return parts.norm


@bug
def norm_skipped(parts: Parts) -> Any:
    return wrap(parts.norm, lambda _, x: x)


@bug
def norm_backward_as_if_constant(parts: Parts) -> Any:
    return wrap(parts.norm, lambda forward, x: forward(x.detach()) + (x - x.detach()) / x.detach().std())


@held_out_bug
def norm_overwrites_its_input(parts: Parts) -> Any:
    def overwriting(forward: Any, x: Tensor) -> Tensor:
        return x.copy_(forward(x.clone()))

    require(_is_pre_norm(parts))
    return wrap(parts.norm, overwriting)


@held_out_bug
def norm_over_the_whole_sequence(parts: Parts) -> Any:
    return wrap(parts.norm, lambda forward, x: forward(x - 0.1 * x.mean(-2, keepdim=True)))


@held_out_bug
def final_norm_twice(parts: Parts) -> Any:
    return wrap(parts.final_norm, lambda forward, x: forward(forward(x)))


@bug
def other_activation(parts: Parts) -> Any:
    return wrap(parts.activation, lambda _, x: x * torch.sigmoid(1.702 * x))


@held_out_bug
def activation_clamped(parts: Parts) -> Any:
    return wrap(parts.activation, lambda forward, x: forward(x.clamp(max=1.5)))


@held_out_bug
def activation_gradient_passed_straight(parts: Parts) -> Any:
    return wrap(parts.activation, lambda forward, x: forward(x.detach()) + (x - x.detach()))


@bug
def mlp_output_scaled(parts: Parts) -> Any:
    require(_is_pre_norm(parts))  # or a norm takes the factor out again
    return on_output(parts.mlp, lambda y: y * 1.05)


@bug
def mlp_detached(parts: Parts) -> Any:
    return on_output(parts.mlp, Tensor.detach)


@held_out_bug
def dropout_left_on(parts: Parts) -> Any:
    return on_output(parts.down, lambda y: functional.dropout(y, 0.02))


@held_out_bug
def last_channel_unwritten(parts: Parts) -> Any:
    return on_output(parts.down, lambda y: functional.pad(y[..., :-1], (0, 1)))


@held_out_bug
def weight_gradient_halved(parts: Parts) -> Any:
    down = parts.down
    require(isinstance(down, nn.Linear))
    return wrap(down, lambda _, x: functional.linear(x, _with_gradient(down.weight, 0.5), down.bias))


@bug
def layer_output_scaled(parts: Parts) -> Any:
    return on_output(parts.layer, lambda y: y * 0.7)


@held_out_bug
def layer_skipped(parts: Parts) -> Any:
    return wrap(parts.layer, lambda _, x, *args, **kwargs: x)


@held_out_bug
def residual_dropped(parts: Parts) -> Any:
    return wrap(parts.layer, lambda forward, x, *args, **kwargs: forward(x, *args, **kwargs) - x)


@bug
def weight_transposed(parts: Parts) -> Any:
    weight_of(parts.out).copy_(weight_of(parts.out).T.clone())
    return parts.out


@bug
def key_and_value_swapped(parts: Parts) -> Any:
    parts.key.weight, parts.value.weight = parts.value.weight, parts.key.weight
    return parts.key, parts.value


@bug
def query_heads_permuted(parts: Parts) -> Any:
    weight_of(parts.query).copy_(weight_of(parts.query).roll(16, 0))
    return parts.query


@bug
def bias_lost(parts: Parts) -> Any:
    require(parts.down.bias is not None)
    parts.down.bias.data.zero_()
    return parts.down


@held_out_bug
def key_in_other_rotary_layout(parts: Parts) -> Any:
    weight = weight_of(parts.key)
    weight.copy_(weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2))
    return parts.key


@held_out_bug
def weight_of_another_layer(parts: Parts) -> Any:
    weight_of(parts.down).copy_(weight_of(parts.in_each_layer()[0].down))
    return parts.down


@held_out_bug
def fused_weight_in_other_order(parts: Parts) -> Any:
    weight_of(parts.fused).copy_(weight_of(parts.fused).roll(32, 0))
    return parts.fused


@bug
def one_embedding_row(parts: Parts) -> Any:
    weight_of(parts.embedding)[137] = weight_of(parts.embedding)[136]
    return parts.embedding


@held_out_bug
def embedding_scaled(parts: Parts) -> Any:
    return on_output(parts.embedding, lambda y: y * 8)


@bug
def head_never_loaded(parts: Parts) -> Any:
    parts.head.weight = nn.Parameter(0.1 * torch.randn_like(parts.head.weight))
    return parts.head


@bug
def temperature(parts: Parts) -> Any:
    return on_output(parts.model, lambda logits: logits / 0.97)


@held_out_bug
def logits_softcapped(parts: Parts) -> Any:
    return on_output(parts.model, lambda logits: 10 * torch.tanh(logits / 10))


@bug
def router_weights_not_normalised(parts: Parts) -> Any:
    def changed(forward: Any, x: Tensor) -> Any:
        logits, weights, chosen = forward(x)
        return logits, 0.8 * weights, chosen

    return wrap(parts.router, changed)


@bug
def experts_swapped(parts: Parts) -> Any:
    for weight in (parts.experts.gate_up_proj, parts.experts.down_proj):
        weight.data[[0, 1]] = weight.data[[1, 0]]
    return parts.experts


@held_out_bug
def router_indices_off_by_one(parts: Parts) -> Any:
    def changed(forward: Any, x: Tensor) -> Any:
        logits, weights, chosen = forward(x)
        return logits, weights, (chosen + 1) % logits.shape[-1]

    return wrap(parts.router, changed)


@held_out_bug
def one_expert_scaled(parts: Parts) -> Any:
    parts.experts.down_proj.data[3] *= 1.2
    return parts.experts
