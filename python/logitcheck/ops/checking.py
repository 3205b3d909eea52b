"""What the checks take from logits in one read: a fingerprint's numbers, and a comparison's."""

from torch import Tensor

from logitcheck.ops.logits import Logits
from logitcheck.ops.native import operators, raise_typed
from logitcheck.ops.operand import Operands
from logitcheck.ops.reduction import reduce_rows
from logitcheck.ops.results import Query, TokenStats


def stats_and_ranges(logits: Logits, ids: Tensor, top_k: int, ranges: int) -> tuple[TokenStats, Tensor]:
    """`token_stats` for int64 ids `[..., m]`, and the logprobs of up to 128 equal ranges of ids."""
    query = Query(ids.contiguous(), top_k, ranges=ranges)
    _, *results, range_logprobs = reduce_rows([logits.operand], query)
    return query.named(results), range_logprobs


def compare_whole(sides: Operands, query: Query, stored: int = 0, logprob_rtol: float = 0.0) -> list[Tensor]:
    """Three launches on two whole tensors: a pair's results, q at p's top ids, p at q's, and the table."""
    p, q = sides
    try:
        return operators.compare_pair.default(
            p.real_columns(), *p.transform, q.real_columns(), *q.transform, *query[:3], stored, logprob_rtol
        )
    except RuntimeError as error:
        raise_typed(error)
