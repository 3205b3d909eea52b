"""A port of distilgpt2 with its own names and layout, and two faults. docs/tutorial.md finds them.

logitcheck models examples/gpt2_port.py:build distilbert/distilgpt2
"""

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, POSITIONS, VOCABULARY = 768, 12, 6, 1024, 50257


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, visible)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.before_ffn, self.ffn = nn.LayerNorm(WIDTH), FeedForward()

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        x = x + self.attention(self.before_attention(x), visible)
        return x + self.ffn(self.before_ffn(x))


class Port(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        columns = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        # A padding token sees itself, so that no row of the softmax is empty.
        distance = columns[:, None, :, None] - columns[:, None, None, :]
        visible = (distance == 0) | (distance > 0) & mask[:, None, None, :].bool()
        x = self.tokens(input_ids) + self.places(columns)
        for block in self.blocks:
            x = block(x, visible)
        return self.norm(x) @ self.tokens.weight.T


def build() -> Port:
    port = Port()
    original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    # The weights come in the same order. GPT-2 stores its blocks' matrices transposed.
    for (name, weight), source in zip(port.named_parameters(), original.parameters(), strict=True):
        weight.data.copy_(source.T if name.startswith("blocks") and source.ndim == 2 else source)
    return port.eval()
