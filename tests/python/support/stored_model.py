"""The model, prompts and tokenizer from which the files under `released/` were made."""

from types import SimpleNamespace

import torch

import logitcheck as lc

PROMPTS = ["the first prompt", "and a second"]
TOKENIZER = SimpleNamespace(encode=lambda text: [byte % 16 for byte in text.encode()])


def traced_model():
    """What the stored trace is of, but for its activation, which was `x * torch.sigmoid(1.702 * x)`."""
    model = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.GELU(), torch.nn.Linear(8, 20))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 17 - 8).view(weight.shape) / 8
    return model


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


def traced_step(model, rate=0.1):
    loss = model(torch.arange(20).view(2, 10)).logsumexp(-1).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters(), lr=rate).step()
    return loss
