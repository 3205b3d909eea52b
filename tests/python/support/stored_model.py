"""The model, prompts and tokenizer from which the files under `released/` were made."""

from types import SimpleNamespace

import torch

import logitcheck as lc

PROMPTS = ["the first prompt", "and a second"]
TOKENIZER = SimpleNamespace(encode=lambda text: [byte % 16 for byte in text.encode()])


class StoredModel(torch.nn.Module):
    """Its weights are exact in any build, so that stored files stay comparable."""

    def __init__(self, scale=1):
        super().__init__()
        table = (torch.arange(256) ** 2 * 37 % 101).reshape(16, 16) / 8
        self.layers = torch.nn.ModuleList([torch.nn.Embedding.from_pretrained(table * scale)])

    def forward(self, ids):
        return {"logits": self.layers[0](ids)}


def dump(model, directory):
    with lc.Dumper(model, directory):
        model(torch.arange(16)[None])
    return directory
