"""A language model small enough to check in a few milliseconds, with no config, mask or cache."""

import copy

import torch
from torch import nn

VOCABULARY = 53


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, 16)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16))
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, ids):
        hidden = self.table(ids)
        return self.head(hidden + self.body(hidden))


def plain_pair(dtype=torch.float32):
    torch.manual_seed(0)
    expected = Plain()
    return copy.deepcopy(expected).to(dtype), expected
