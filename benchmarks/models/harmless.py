"""Changes that leave the function the same, up to rounding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import Operands
from .changes import in_attention, listed
from .families import Parts, on_output, require, weight_of, wrap

harmless, held_out_harmless = listed(is_bug=False), listed(is_bug=False, held_out=True)


def _factors(size: int, spread: float) -> Tensor:
    return 1 + spread * (2 * torch.rand(size, generator=torch.Generator().manual_seed(1)) - 1)


def _multiply(weight: Tensor, factors: Tensor | float) -> None:
    weight.data.copy_(weight.float() * factors)


def _scale_outputs(linear: Any, factors: Tensor) -> None:
    _multiply(linear.weight, factors[:, None])
    if linear.bias is not None:
        _multiply(linear.bias, factors)


@harmless
def nothing(parts: Parts) -> None:
    pass


@harmless
@in_attention
def attention_in_float32(a: Operands) -> Tensor:
    return ((a.q.float() @ a.k.float().mT * a.scale + a.mask).softmax(-1) @ a.v.float()).to(a.q.dtype)


@harmless
@in_attention
def query_scaled_first(a: Operands) -> None:
    a.q, a.scale = a.q * (a.scale / 3), 3


@held_out_harmless
@in_attention
def keys_in_reverse_order(a: Operands) -> None:
    a.k, a.v, a.mask = a.k.flip(2), a.v.flip(2), a.mask.flip(-1)


@held_out_harmless
@in_attention
def softmax_in_base_two(a: Operands) -> Tensor:
    scores = a.q.double() @ a.k.double().mT * a.scale + a.mask
    weights = torch.exp2(((scores - scores.amax(-1, keepdim=True).detach()) * 1.4426950408889634).float())
    return (weights.to(a.v.dtype) @ a.v / weights.sum(-1, keepdim=True)).to(a.v.dtype)


@harmless
def product_split_in_two(parts: Parts) -> None:
    down = parts.down
    require(isinstance(down, nn.Linear))

    def split(_: Any, x: Tensor) -> Tensor:
        first, second = zip(x.chunk(2, -1), down.weight.chunk(2, -1), strict=True)
        return functional.linear(*first, down.bias) + functional.linear(*second)

    wrap(down, split)


@harmless
def activation_in_float32(parts: Parts) -> None:
    wrap(parts.activation, lambda forward, x: forward(x.float()).to(x.dtype))


@harmless
def rotary_in_float64(parts: Parts) -> None:
    def precise(_: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = (position_ids[..., None].double() * parts.rotary.inv_freq.double()).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    wrap(parts.rotary, precise)


@held_out_harmless
def rotary_positions_shifted(parts: Parts) -> None:
    wrap(parts.rotary, lambda forward, x, position_ids: forward(x, position_ids + 1))


@harmless
def logits_in_float32(parts: Parts) -> None:
    on_output(parts.model, Tensor.float)


@held_out_harmless
def logits_as_logprobs(parts: Parts) -> None:
    on_output(
        parts.model, lambda logits: logits.float() - logits.float().logsumexp(-1, keepdim=True).detach()
    )


@harmless
def vocabulary_padded(parts: Parts) -> None:
    on_output(parts.model, lambda logits: functional.pad(logits, (0, 45), value=-torch.inf))


@harmless
def head_untied(parts: Parts) -> None:
    parts.head.weight = nn.Parameter(weight_of(parts.head).clone())


@harmless
def final_gain_folded_into_head(parts: Parts) -> None:
    require("Gemma" not in type(parts.final_norm).__name__)  # whose gain is 1 + weight
    head_untied(parts)
    factors = _factors(len(weight_of(parts.final_norm)), 0.05)
    for weight in parts.final_norm.parameters():
        _multiply(weight, 1 / factors)
    _multiply(parts.head.weight, factors)


@harmless
def channels_of_mlp_rescaled(parts: Parts) -> None:
    for layer in parts.in_each_layer():
        factors = _factors(layer.up.out_features, 0.05)
        _scale_outputs(layer.up, factors)
        _multiply(layer.down.weight, 1 / factors)


@held_out_harmless
def values_rescaled(parts: Parts) -> None:
    _scale_outputs(parts.value, torch.full((parts.value.out_features,), 1.03))
    _multiply(parts.out.weight, 1 / 1.03)


@held_out_harmless
def scale_folded_into_query(parts: Parts) -> None:
    require(not hasattr(parts.attention, "q_norm"))
    _scale_outputs(parts.query, torch.full((parts.query.out_features,), 1.08))
    parts.attention.change = lambda a: setattr(a, "scale", a.scale / 1.08)


@held_out_harmless
def factor_moved_across_a_boundary(parts: Parts) -> None:
    on_output(parts.activation, lambda y: y * 1.0625)
    _multiply(parts.down.weight, 1 / 1.0625)


@harmless
def channels_of_mlp_permuted(parts: Parts) -> None:
    for weight, axis in ((parts.up.weight, 0), (parts.mlp.gate_proj.weight, 0), (parts.down.weight, 1)):
        weight.data = weight.data.roll(5, axis)


@held_out_harmless
def heads_permuted(parts: Parts) -> None:
    require(getattr(parts.attention, "q_norm", None) is None)
    for linear in (parts.query, parts.key, parts.value):
        for weight in linear.parameters():
            weight.data = weight.data.roll(len(weight) // 2, 0)
    parts.out.weight.data = parts.out.weight.data.roll(parts.out.in_features // 2, 1)


@harmless
def experts_renumbered(parts: Parts) -> None:
    for weight in (parts.router.weight, *parts.experts.parameters()):
        weight.data = weight.data.roll(1, 0)


@held_out_harmless
def router_unsorted(parts: Parts) -> None:
    def reversed_order(forward: Any, x: Tensor) -> Any:
        logits, weights, chosen = forward(x)
        return logits, weights.flip(-1), chosen.flip(-1)

    wrap(parts.router, reversed_order)


@harmless
def mlp_in_chunks(parts: Parts) -> None:
    require(parts.attention)
    wrap(parts.mlp, lambda forward, x: torch.cat([forward(part.contiguous()) for part in x.split(16, 1)], 1))


@held_out_harmless
def mlp_recomputed_in_backward(parts: Parts) -> None:
    wrap(
        parts.mlp,
        lambda *args, **kwargs: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False, **kwargs),
    )


@held_out_harmless
def output_not_contiguous(parts: Parts) -> None:
    on_output(parts.out, lambda y: y.mT.contiguous().mT)
