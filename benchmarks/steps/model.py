"""The one-device model and its step, and what every layout is built from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEAD, HEADS, KV_HEADS, INNER, EXPERTS = 61, 48, 12, 4, 2, 80, 4
SEQUENCES, LENGTH, IGNORED = 8, 16, -100
MAX_NORM = 0.1

Job = tuple[nn.Module, Callable[[Any], Any]]  # a rank's model, and its step


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype)


class Rotary(nn.Module):
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", 100 ** -torch.linspace(0, 1, HEAD // 2), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return (positions[:, None] * self.frequencies.float()).repeat(1, 2)[None]


def attend(q: Tensor, k: Tensor, v: Tensor, angles: Tensor, gather: Any = None) -> Tensor:
    """On `[batch, length, heads, width]`. `gather` gives all ranks' keys and values, with the mask."""

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        turned = x * angles.cos()[:, :, None] + torch.cat([-second, first], -1) * angles.sin()[:, :, None]
        return turned.to(x.dtype)

    k, v, mask = gather(rotated(k), v) if gather else (rotated(k), v, None)
    q, k, v = (one.transpose(1, 2) for one in (rotated(q), k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    gather = None

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.q_norm, self.o = Norm(HEAD), nn.Linear(HEADS * HEAD, WIDTH)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (one(x).unflatten(-1, (-1, HEAD)) for one in (self.q, self.k, self.v))
        return self.o(attend(self.q_norm(q), k, v, angles, self.gather))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER, bias=False), nn.Linear(WIDTH, INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Mlp() for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        shares, picks = self.router(rows).float().softmax(-1).topk(2)
        order = picks.flatten().argsort(stable=True)
        made = self.run_experts(rows[order // 2], picks.flatten().bincount(minlength=EXPERTS))
        weighted = made * shares.flatten()[order, None].to(x.dtype)
        return torch.zeros_like(rows).index_add(0, order // 2, weighted).view_as(x)

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        return torch.cat(
            [one(own) for one, own in zip(self.experts, rows.split(counts.tolist()), strict=True)]
        )


class Layer(nn.Module):
    def __init__(self, is_mixture: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(WIDTH), Attention()
        self.mlp_norm, self.mlp = Norm(WIDTH), Mixture() if is_mixture else Mlp()

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    """A stage of a pipeline is one with an identity for its table, or for its norm and head."""

    def __init__(self, layers: int, is_mixture: bool) -> None:
        super().__init__()
        self.table: nn.Module = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary, self.layers = Rotary(), nn.ModuleList(Layer(is_mixture) for _ in range(layers))
        self.norm: nn.Module = Norm(WIDTH)
        self.head: nn.Module = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        x, angles = (
            self.table(ids),
            self.rotary(torch.arange(ids.shape[1]) if positions is None else positions),
        )
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.norm(x))


@dataclass
class Setup:
    """What all ranks agree on. `bug` names the one to plant."""

    group: Any = None
    dtype: torch.dtype = torch.float32
    bug: str = ""
    seed: int = 0
    layers: int = 2
    is_mixture: bool = False
    is_tied: bool = False
    sequences: int = SEQUENCES
    ids: Tensor = field(init=False)
    labels: Tensor = field(init=False)

    def __post_init__(self) -> None:
        generator = torch.Generator().manual_seed(self.seed)
        text = torch.randint(VOCABULARY, (self.sequences, LENGTH + 1), generator=generator)
        prompts = 1 + torch.arange(self.sequences)[:, None] * 11 // self.sequences
        self.ids, self.labels = text[:, :-1], text[:, 1:].masked_fill(torch.arange(LENGTH) < prompts, IGNORED)

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.group)

    def model(self) -> Any:
        """Its norms are fresh, so that their values say nothing about which is which."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            model = Decoder(self.layers, self.is_mixture)
        if self.is_tied:
            model.table.weight = model.head.weight
        for weight in model.parameters():
            weight.data = weight.data.to(self.dtype)
        return model

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """These tokens' share of the whole batch's mean."""
        total = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum")
        return total / (self.labels != IGNORED).sum()

    def one_device_step(self, model: nn.Module) -> Tensor:
        loss = self.loss(model(self.ids), self.labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        update(model)
        return loss


def update(model: nn.Module, learning_rate: float = 3e-3) -> None:
    torch.optim.AdamW([one for one in model.parameters() if one.grad is not None], learning_rate).step()
    model.zero_grad()
