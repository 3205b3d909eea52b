"""Some rows for one sequence, from a model or from a server alike."""

from collections.abc import Callable

from torch import Tensor

from logitcheck.formats.golden_record import one_sequence
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.runners.models.calling import Implementation, call_for_logits
from logitcheck.runners.servers.server import Server

Scorer = Implementation | Server


def score_positions(
    scorer: Scorer,
    tokens: list[int],
    positions: range,
    top_k: int = 20,
    progress: Callable[[int, int], None] | None = None,
) -> Tensor | TopLogprobs:
    """A server scores only the positions that have a next token."""
    if isinstance(scorer, Server):
        return scorer.score(tokens[: positions.stop + 1], top_k, start=positions.start, progress=progress)
    return one_sequence(call_for_logits(scorer, tokens), len(tokens))[positions.start : positions.stop]


def bos_token(scorer: object) -> int | None:
    """The id that the model's sequences may begin with, if it says."""
    if isinstance(scorer, Server):
        return next(iter(scorer.encode("")), None)
    token = getattr(getattr(scorer, "config", None), "bos_token_id", None)
    return token if isinstance(token, int) else None
