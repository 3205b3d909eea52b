"""A Llama written again, as a serving engine would: other names, fused matrices, interleaved rotary pairs,
a list for a cache, and optionally experts that hide their router."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import attend


class Norm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gain, self.eps = _copied(original.weight), original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.gain.float(), self.eps).to(x.dtype)


class Mixer(nn.Module):
    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        self.size, self.base = original.head_dim, config.rope_parameters["rope_theta"]
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        q, k = (
            one.weight.unflatten(0, (-1, 2, self.size // 2)).transpose(1, 2).flatten(0, 2)
            for one in (original.q_proj, original.k_proj)
        )
        self.gather, self.scatter = _linear(q, k, original.v_proj.weight), _linear(original.o_proj.weight)

    def forward(self, x: Tensor, places: Tensor, attention_mask: Tensor, memory: list[Tensor]) -> Tensor:
        q, k, v = self.gather(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.heads, 1)
        angles = places[:, None, :, None] * self.base ** (
            -torch.arange(0, self.size, 2, device=x.device).double() / self.size
        )
        turn = torch.polar(torch.ones_like(angles), angles).to(torch.complex64)
        q, k = (
            torch.view_as_real(torch.view_as_complex(one.float().unflatten(-1, (-1, 2))) * turn)
            .flatten(-2)
            .to(x)
            for one in (q, k)
        )
        memory[:] = [torch.cat(pair, 2) for pair in zip(memory, (k, v), strict=True)] if memory else [k, v]
        k, v = memory
        return self.scatter(attend(self, q, k, v, attention_mask, scaling=self.size**-0.5)[0].flatten(2))


class Gated(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.widen = _linear(original.gate_proj.weight, original.up_proj.weight)
        self.bend, self.narrow = nn.SiLU(), _linear(original.down_proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.widen(x).chunk(2, -1)
        return self.narrow(self.bend(gate) * up)


class Panel(nn.Module):
    """Every expert sees every token, and most are weighted by 0."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.top_k, self.vote = original.top_k, _copied(original.gate.weight)
        self.gate_up_proj, self.down_proj = map(_copied, original.experts.parameters())

    def forward(self, x: Tensor) -> Tensor:
        scores = functional.linear(x.float(), self.vote.float())
        best, chosen = scores.topk(self.top_k)
        shares = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1)).to(x.dtype)
        gate, up = torch.einsum("bsh,eih->bsei", x, self.gate_up_proj).chunk(2, -1)
        return torch.einsum("bsei,ehi->bsh", functional.silu(gate) * up * shares[..., None], self.down_proj)


class Block(nn.Module):
    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        self.first, self.mixer = Norm(original.input_layernorm), Mixer(original.self_attn, config)
        self.second = Norm(original.post_attention_layernorm)
        self.feed = Panel(original.mlp) if hasattr(original.mlp, "experts") else Gated(original.mlp)

    def forward(self, x: Tensor, places: Tensor, mask: Tensor, memory: list[Tensor]) -> Tensor:
        x = x + self.mixer(self.first(x), places, mask, memory)
        return x + self.feed(self.second(x))


class Port(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.window = getattr(original.config, "sliding_window", None) or 1 << 30
        self.table = nn.Embedding.from_pretrained(_copied(original.model.embed_tokens.weight), freeze=False)
        self.blocks = nn.ModuleList(Block(layer, original.config) for layer in original.model.layers)
        self.last, self.unembed = Norm(original.model.norm), _linear(original.lm_head.weight)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: list[list[Tensor]] | None = None,
    ) -> tuple[Tensor, list[list[Tensor]]]:
        memories = past_key_values or [[] for _ in self.blocks]
        past = memories[0][0].shape[2] if memories[0] else 0
        keys = torch.arange(past + input_ids.shape[1], device=input_ids.device)
        distance = keys[past:, None] - keys
        allowed = ((distance >= 0) & (distance < self.window))[None, None]
        if attention_mask is not None:
            allowed = allowed & attention_mask.bool()[:, None, None]
        elif position_ids is not None and not past:  # packed documents
            documents = (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)
            allowed = allowed & (documents[:, None, :, None] == documents[:, None, None])
        x = self.table(input_ids)
        mask = x.new_zeros(allowed.shape).masked_fill(~allowed, torch.finfo(x.dtype).min)
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, keys[None, past:] if position_ids is None else position_ids, mask, memory)
        return self.unembed(self.last(x)), memories


def _copied(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach().clone())


def _linear(*weights: Tensor) -> nn.Linear:
    linear = nn.Linear(weights[0].shape[1], sum(map(len, weights)), bias=False, device="meta")
    linear.weight = _copied(torch.cat(weights))
    return linear
