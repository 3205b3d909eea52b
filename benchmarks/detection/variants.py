"""Other implementations of a model: harmless ones that only round differently, and planted bugs."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

_PADDING_COLUMNS = 64


@dataclass(frozen=True)
class Variant:
    name: str
    kind: str | None = None  # the cause that a diagnosis should name
    attention: dict[str, Any] = field(default_factory=dict)  # options of `_attention`
    patch: Callable[[Any], None] | None = None
    forward: Callable[[Any, Tensor], Tensor] | None = None
    edit: Callable[[Tensor], Tensor] | None = None  # of the finished logits
    needs: tuple[str, ...] = ()  # see `Runs.applies`

    def build(self, stock: Any, dtype: torch.dtype) -> Any:
        model = copy.deepcopy(stock)
        for parameter in model.parameters():  # not the buffers: RoPE's frequencies stay float32
            parameter.data = parameter.data.to(dtype)
        # The registration is global, so a model is good only until the next one is built.
        transformers.AttentionInterface.register("planted", partial(_attention, **self.attention))
        model.set_attn_implementation("planted")
        if self.patch is not None:
            self.patch(model)
        return model

    def logits(self, model: Any, ids: Tensor) -> Tensor:
        logits = model(ids).logits if self.forward is None else self.forward(model, ids)
        logits = functional.pad(logits, (0, _PADDING_COLUMNS), value=-math.inf)
        return logits if self.edit is None else self.edit(logits)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    *,
    method: str = "eager",
    gain: float = 1.0,
    window: float = math.inf,
    leak: bool = False,
    crossed: bool = False,
    detach_keys: bool = False,
    **unused: Any,
) -> tuple[Tensor, None]:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if crossed:
        value = torch.cat([value[:-1], value[:1]])
    if detach_keys:
        key = key.detach()
    places = torch.arange(key.shape[2])
    distance = places[-query.shape[2] :, None] - places
    visible = (distance >= -leak) & (distance < window)
    scale = gain * (scaling or query.shape[-1] ** -0.5)
    if method == "sdpa":
        output = functional.scaled_dot_product_attention(query, key, value, visible, scale=scale)
    elif method == "eager":
        scores = (query @ key.mT * scale).masked_fill(~visible, -math.inf)
        output = scores.float().softmax(-1).to(value.dtype) @ value
    else:  # as fused kernels do it: float32 scores, base 2, and the division last
        scores = (query.float() @ key.float().mT * (scale / math.log(2))).masked_fill(~visible, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp2()
        output = ((weights.to(value.dtype) @ value) / weights.sum(-1, keepdim=True)).to(value.dtype)
    return output.transpose(1, 2).contiguous(), None


def _modules(model: Any, *endings: str) -> list[Any]:
    found = [module for name, module in model.named_modules() if name.endswith(endings)]
    if not found:
        raise LookupError(f"{type(model).__name__} has no module named like {endings}")
    return found


def _norms(model: Any) -> list[Any]:
    return _modules(model, "norm", "ln_1", "ln_2", "ln_f")


def _epsilon_name(norm: Any) -> str:
    return "eps" if hasattr(norm, "eps") else "variance_epsilon"


def _rewritten_norms(model: Any, detach_variance: bool = False) -> None:
    def forward(norm: Any, x: Tensor) -> Tensor:
        is_layer_norm = isinstance(norm, torch.nn.LayerNorm)
        centred = x.float() - x.float().mean(-1, keepdim=True) if is_layer_norm else x.float()
        size = (centred.square().mean(-1, keepdim=True) + getattr(norm, _epsilon_name(norm))).sqrt()
        weight = norm.weight.float() + ("Gemma" in type(norm).__name__)
        scaled = centred * weight / (size.detach() if detach_variance else size)
        return (scaled + norm.bias if is_layer_norm else scaled).to(x.dtype)

    for norm in _norms(model):
        norm.forward = partial(forward, norm)


def _matrix(layer: Any) -> Tensor:
    return (
        layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight
    )  # GPT-2 stores it transposed


def _split_products(model: Any, *endings: str) -> None:
    """Row-parallel layers on two ranks: each rounds its half of the sum."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        halves = zip(x.chunk(2, -1), _matrix(layer).chunk(2), strict=True)
        first, second = (part @ half for part, half in halves)
        return first + second if layer.bias is None else first + second + layer.bias

    for layer in _modules(model, *endings):
        layer.forward = partial(forward, layer)


def _float32_mlps(model: Any) -> None:
    """Only the arithmetic: float32 weights would make the optimizer take different steps."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        product = x @ _matrix(layer).float()
        return product if layer.bias is None else product + layer.bias

    for layer in _modules(model, "gate_proj", "up_proj", "down_proj", "mlp.c_fc", "mlp.c_proj"):
        layer.forward = partial(forward, layer)
    for mlp in _modules(model, "mlp"):
        mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        mlp.register_forward_hook(lambda _, __, output: output.to(model.lm_head.weight.dtype))


def _in_two_steps(model: Any, ids: Tensor) -> Tensor:
    first = model(ids[:, :23], use_cache=True)
    return torch.cat([first.logits, model(ids[:, 23:], cache=first.cache).logits], 1)


def _from_position_one(model: Any, ids: Tensor) -> Tensor:
    return model(ids, position_ids=torch.arange(1, ids.shape[1] + 1)[None]).logits


def _toggled_softcap(model: Any) -> None:
    if getattr(model.config, "final_logit_softcapping", None):
        model.config.final_logit_softcapping = None
    else:
        model.lm_head.register_forward_hook(lambda _, __, logits: 30 * torch.tanh(logits / 30))


def _doubled_rope_base(model: Any) -> None:
    for rope in _modules(model, "rotary_emb"):
        rope.inv_freq = rope.inv_freq / 2 ** (torch.arange(len(rope.inv_freq)) / len(rope.inv_freq))


def _tenfold_epsilon(model: Any) -> None:
    for norm in _norms(model):
        setattr(norm, _epsilon_name(norm), 10 * getattr(norm, _epsilon_name(norm)))


def _other_activation(model: Any) -> None:
    for activation in _modules(model, "act_fn", "mlp.act"):
        activation.forward = (
            functional.gelu if "silu" in type(activation).__name__.lower() else functional.silu
        )


def _skipped_mlp(model: Any) -> None:
    _modules(model, "mlp")[-1].register_forward_hook(lambda _, __, output: 0 * output)


def _swapped_shards(logits: Tensor) -> Tensor:
    first, second, third, fourth = logits.chunk(4, -1)
    return torch.cat([first, third, second, fourth], -1)


def _with_row(logits: Tensor, row: Tensor) -> Tensor:
    logits = logits.clone()
    logits[1, 40] = row
    return logits


def _top_k(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits < logits.topk(50).values[..., -1:], -math.inf)


def _top_p(logits: Tensor) -> Tensor:
    return (
        transformers.TopPLogitsWarper(0.9)(None, logits.flatten(0, 1).float())
        .view_as(logits)
        .to(logits.dtype)
    )


def _with_penalty(model: Any, ids: Tensor) -> Tensor:
    logits, penalise = model(ids).logits, transformers.RepetitionPenaltyLogitsProcessor(1.2)
    return torch.stack([penalise(ids[:, : at + 1], logits[:, at]) for at in range(ids.shape[1])], 1)


def _with_other_padding(model: Any, ids: Tensor) -> Tensor:
    """All sequences but the first end in padding, for which this side has another token."""
    lengths = ids.shape[1] - 5 * (torch.arange(len(ids)) % 8)
    return model(ids.masked_fill(torch.arange(ids.shape[1]) >= lengths[:, None], 0)).logits


def _biased_router(model: Any) -> None:
    """The last layer chooses its experts by slightly wrong scores, and weighs them by the right ones."""

    def choose(router: Any, _: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        scores = output[0].float()
        chosen = (scores + 0.4 * torch.linspace(-1, 1, scores.shape[-1])).topk(router.top_k).indices
        return output[0], scores.gather(-1, chosen).softmax(-1), chosen

    _modules(model, "mlp.gate")[-1].register_forward_hook(choose)


_EQUAL = ("equal weights",)

STOCK = Variant("stock")
BASELINE = Variant("sdpa", attention={"method": "sdpa"})

HARMLESS = (
    Variant("fused attention", attention={"method": "fused"}),
    Variant("fused norms", patch=_rewritten_norms),
    Variant(
        "row-parallel layers", patch=lambda model: _split_products(model, "o_proj", "down_proj", "c_proj")
    ),
    Variant("split LM head", patch=lambda model: _split_products(model, "lm_head")),
    Variant("float32 MLPs", patch=_float32_mlps, needs=("dense",)),
    Variant("chunked prefill", forward=_in_two_steps),
    Variant("positions from 1", forward=_from_position_one, needs=("rope",)),
)

BUGS = (
    Variant("temperature 1.15", "scale", edit=lambda logits: logits / 1.15),
    Variant("temperature 0.97", "scale", edit=lambda logits: logits / 0.97),
    Variant("softcap toggled", "softcap", patch=_toggled_softcap),
    Variant("one position late", "shift", edit=lambda logits: logits.roll(1, 1)),
    Variant("shards swapped", "shard_order", edit=_swapped_shards),
    Variant("live padding", "padding", edit=lambda logits: logits.masked_fill(logits == -math.inf, 0)),
    Variant("one NaN row", "non_finite", edit=lambda logits: _with_row(logits, torch.tensor(math.nan))),
    Variant("one stale row", "localized", edit=lambda logits: _with_row(logits, logits[1, 39])),
    Variant("window of 32", "position", attention={"window": 32}),
    Variant("crossed KV cache", "localized", attention={"crossed": True}),
    Variant(
        "bfloat16 logits", "precision", edit=lambda logits: logits.bfloat16().float(), needs=("float32",)
    ),
    Variant("window of 56", "position", attention={"window": 56}, needs=_EQUAL),
    Variant("top-k 50", "filter", edit=_top_k, needs=_EQUAL),
    Variant("top-p 0.9", "filter", edit=_top_p, needs=_EQUAL),
    Variant("repetition penalty", "penalty", forward=_with_penalty, needs=_EQUAL),
    Variant("sequences reordered", "sequence_order", edit=lambda logits: logits.roll(1, 0), needs=_EQUAL),
    Variant(
        "axes swapped", "axis", edit=lambda logits: logits.transpose(0, 1).reshape_as(logits), needs=_EQUAL
    ),
    Variant("unmasked padding", "input_padding", forward=_with_other_padding, needs=_EQUAL),
    Variant("a sequence of zeros", "fill", edit=lambda x: x.index_fill(0, torch.tensor(2), 0), needs=_EQUAL),
    Variant("biased router", "routing", patch=_biased_router, needs=("experts", *_EQUAL)),
    Variant("mask leaks one ahead", attention={"leak": True}),
    Variant("attention scale x1.1", attention={"gain": 1.1}),
    Variant("RoPE base x2", "position", patch=_doubled_rope_base, needs=("rope",)),
    Variant("norm epsilon x10", patch=_tenfold_epsilon),
    Variant("other activation", patch=_other_activation),
    Variant("last MLP skipped", patch=_skipped_mlp),
    Variant("no gradient for keys", attention={"detach_keys": True}, needs=("training",)),
    Variant(
        "wrong norm backward", patch=partial(_rewritten_norms, detach_variance=True), needs=("training",)
    ),
)
