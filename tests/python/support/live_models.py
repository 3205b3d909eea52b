"""Models that are checked in a few milliseconds. The plain one has no config, mask or cache."""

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


def tiny_llava():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    tower = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=4)
    text = transformers.LlamaConfig(**sizes, vocab_size=99, initializer_range=0.1)
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_index=5)
    config.vision_feature_layer = -1
    ids = torch.tensor([[1, *[5] * 16, *range(20, 32)]])
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "pixel_values": torch.randn(1, 3, 16, 16),
    }
    return transformers.LlavaForConditionalGeneration(config).eval(), inputs
