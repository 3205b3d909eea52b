"""The fused operators and their functional API. Importing this registers `torch.ops.logitcheck`."""

from logitcheck.ops.functional import (
    TopK,
    entropy,
    log_softmax,
    logprobs,
    range_logprobs,
    token_stats,
    topk_logprobs,
)
from logitcheck.ops.logits import Logits, LogitsLike, as_logits
from logitcheck.ops.native import build_info
from logitcheck.ops.pairs import PairStats, pair_stats
from logitcheck.ops.results import TokenStats
from logitcheck.ops.shards import VocabShard

__all__ = [
    "Logits",
    "LogitsLike",
    "PairStats",
    "TokenStats",
    "TopK",
    "VocabShard",
    "as_logits",
    "build_info",
    "entropy",
    "log_softmax",
    "logprobs",
    "pair_stats",
    "range_logprobs",
    "token_stats",
    "topk_logprobs",
]
