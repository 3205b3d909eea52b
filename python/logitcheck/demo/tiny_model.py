"""The demo's model: a small transformer that learns a toy language in seconds."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

LENGTH = 48
_WIDTH = 64
_HEADS = 4
_LAYERS = 2
_STEPS = 200
_BATCH = 16

# A story keeps to one hero, one animal and one place, so predicting it takes attention.
_CAST = {
    "HERO": "Ada Ben Cleo Dev Eva Finn Gus Hana Ivo Juno Kai Lena",
    "ANIMAL": "fox owl cat dog crow hare mole otter goat swan",
    "PLACE": "river forest market garden harbour meadow castle mill",
}
_FILLERS = {
    "VERB": "saw followed fed called chased greeted watched thanked",
    "WENT": "walked ran hurried wandered went crept",
    "ADJECTIVE": "small old clever quiet hungry proud sleepy brave",
    "THING": "key apple map coin lamp letter drum ribbon",
}
_SENTENCES = (
    "HERO WENT to the PLACE .",
    "HERO VERB the ADJECTIVE ANIMAL .",
    "The ANIMAL VERB HERO near the PLACE .",
    "Then HERO gave the ANIMAL a THING .",
    "The ANIMAL was ADJECTIVE , and HERO was ADJECTIVE .",
    "At the PLACE , HERO found a THING .",
)
WORDS = sorted({*" ".join([*_SENTENCES, *_CAST.values(), *_FILLERS.values()]).split()} - {*_CAST, *_FILLERS})
_ID_OF = {word: index for index, word in enumerate(WORDS)}


def stories(count: int, length: int, rng: random.Random) -> torch.Tensor:
    """Token ids, [count, length]."""
    batch = []
    for _ in range(count):
        choices = {role: [rng.choice(names.split())] for role, names in _CAST.items()}
        choices |= {slot: words.split() for slot, words in _FILLERS.items()}
        story: list[str] = []
        while len(story) < length:
            story += [rng.choice(choices.get(slot, [slot])) for slot in rng.choice(_SENTENCES).split()]
        batch.append([_ID_OF[word] for word in story[:length]])
    return torch.tensor(batch)


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scaling, self.is_fused = (_WIDTH // _HEADS) ** -0.5, True
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.mix = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(hidden).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            attended = functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=self.scaling
            )
        else:
            scores = query @ key.mT * self.scaling
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            attended = scores.masked_fill(future, -math.inf).softmax(-1) @ value
        return self.mix(attended.transpose(1, 2).flatten(2))


class MiscopiedAttention(_Attention):
    """A port's own attention, with the bug that the demo finds: its scale should have no `+ 1`."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.project(hidden).unflatten(-1, (3, _HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        length, head_size = query.shape[-2:]
        scores = query @ key.mT / math.sqrt(head_size + 1)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        attended = scores.masked_fill(future, -math.inf).softmax(-1) @ value
        return self.mix(attended.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = _Attention()
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attention(hidden)
        return hidden + self.mlp(hidden)


class TinyTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.config = SimpleNamespace(max_position_embeddings=LENGTH)
        self.words = nn.Embedding(len(WORDS), _WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(LENGTH, _WIDTH))
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, len(WORDS)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.words(tokens) + self.positions[: tokens.shape[-1]]
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)

    def set_attn_implementation(self, name: str) -> None:
        for module in self.modules():
            if isinstance(module, _Attention):
                module.is_fused = name == "sdpa"


@contextmanager
def _one_thread() -> Iterator[None]:
    """More threads gain nothing at this size, and their number would change the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def train(progress: Callable[[int, int], None]) -> tuple[TinyTransformer, list[float]]:
    """The same model every time, and its loss at each step."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = TinyTransformer()
    rng = random.Random(0)
    weights = list(model.parameters())
    mean_squares = [torch.zeros_like(weight) for weight in weights]
    losses = []
    for step in range(_STEPS):
        tokens = stories(_BATCH, LENGTH + 1, rng)
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        rate = 5e-3 * min((step + 1) / 20, 1 - step / _STEPS)
        # RMSprop, written out: torch.optim imports torch's compiler, which takes as long as all the training.
        gradients = torch.autograd.grad(loss, weights)
        for weight, gradient, mean_square in zip(weights, gradients, mean_squares, strict=True):
            mean_square.lerp_(gradient.square(), 0.05)
            weight.detach().addcdiv_(gradient, mean_square.sqrt() + 1e-8, value=-rate)
        losses.append(loss.item())
        progress(step + 1, _STEPS)
    return model.eval(), losses
