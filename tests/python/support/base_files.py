"""Writing logits as `llama-perplexity --kl-divergence-base` does."""

import struct

import numpy as np
import torch


def write_base_file(path, tokens, logits):
    """`tokens` is `[chunks, context]`. `logits` yields each chunk's `[context, V]`, of which half is kept."""
    tokens = np.asarray(tokens, np.int32)
    chunks, context = tokens.shape
    with open(path, "wb") as file:
        for index, chunk in enumerate(logits):
            if not index:
                file.write(
                    struct.pack("=8s3i", b"_logits_", context, chunk.shape[-1], chunks) + tokens.tobytes()
                )
            rows = chunk[context // 2 : -1].double()
            top = rows.amax(-1, keepdim=True)
            floor = torch.maximum(rows.amin(-1, keepdim=True), top - 16)
            scale = (top - floor) / 65535
            codes = ((rows - floor) / scale).round().clamp(min=0).numpy().astype(np.uint16)
            heads = torch.cat([scale, floor - rows.logsumexp(-1, keepdim=True)], -1).float().numpy()
            padding = np.zeros((len(rows), rows.shape[-1] % 2), np.uint16)
            file.write(np.hstack([heads.view(np.uint16), codes, padding]).tobytes())
    return path
