"""What is asked of each row, and the names of what the operators answer."""

from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import Tensor


class TokenStats(NamedTuple):
    """What `token_stats` returns. Fields that were not asked for are None.

    Attributes:
        logsumexp: The log of the softmax's denominator, `[...]`.
        entropy: In nats, `[...]`.
        logprob: The targets' log-probabilities, in the targets' shape.
        rank: 1 plus the number of logits that are strictly larger than the target's, `[...]`.
        top_logprobs: The log-probabilities of the k likeliest tokens, largest first, `[..., k]`.
        top_ids: Those tokens' ids, `[..., k]`.
    """

    logsumexp: Tensor
    entropy: Tensor
    logprob: Tensor | None
    rank: Tensor | None
    top_logprobs: Tensor | None
    top_ids: Tensor | None


class Query(NamedTuple):
    ids: Tensor | None = None  # int64 [..., m]
    k: int = 0
    rank: bool = False
    stats: bool = True  # False asks a pair for its KL alone
    ranges: int = 0  # the logprobs of this many equal ranges of ids come last; not for a pair
    unlisted: bool = False  # the record leaves out the columns at `ids`; nothing else may be asked for

    def named(self, results: Iterable, one_a_row: bool = False) -> TokenStats:
        """Takes one side's results, or their gradients, off the front of an operator's."""
        rest, asked = iter(results), (True, True, self.ids is not None, self.rank, self.k > 0, self.k > 0)
        stats = TokenStats._make([next(rest) if is_asked else None for is_asked in asked])
        return stats._replace(logprob=cast(Tensor, stats.logprob).squeeze(-1)) if one_a_row else stats
