"""Measuring rows where every side has all its logits: one read of each pair, and one copy to the host."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from logitcheck.logits.edges import EdgeSearch, may_have_moved, no_edges, shared_tokens
from logitcheck.logits.rows import Edges, Errors, RowReader, Rows, TopTokens
from logitcheck.ops import Logits
from logitcheck.ops.comparing import Columns, SideColumns, comparison_table

_STORED_TOKENS = 5  # per side and row, for the report and the diagnosis
_CHUNK_LOGITS = 2**19


def measure_whole(
    sides: dict[str, Logits],
    counted: Tensor,
    targets: Tensor | None,
    top_k: int,
    logprob_rtol: float,
    search: EdgeSearch | None,
) -> tuple[Rows, RowReader]:
    p, q, counted = sides["expected"], sides["actual"], counted.reshape(-1)
    table_of = partial(comparison_table, top_k=top_k, stored=min(_STORED_TOKENS, top_k), rtol=logprob_rtol)
    table = table_of(p, q, None if targets is None else targets.to(p.device))
    width = table.shape[1]
    if "baseline" in sides:
        table = torch.cat([table, table_of(p, sides["baseline"], None)], -1)
    # NumPy cuts it up several times as fast as torch.
    fetched = table.numpy(force=True)
    columns, baseline = Columns.of(fetched[:, :width]), None
    edges = search and _without_moved_edges(fetched[:, :width], p, q, counted, table_of, search)
    if "baseline" in sides:
        baseline = Columns.of(fetched[:, width:])
        if search:
            _without_moved_edges(fetched[:, width:], p, sides["baseline"], counted, table_of, search)
    rows = Rows(
        counted=counted,
        has_target=_tensor(np.zeros(len(fetched), bool) if targets is None else targets.numpy().ravel() >= 0),
        expected=_tops(columns.p),
        actual=_tops(columns.q),
        errors=_errors(columns),
        baseline=None if baseline is None else _errors(baseline),
        covered_mass=None,
        edges=edges,
        against_baseline=None if baseline is None else _tops(baseline.p),
    )
    return rows, lambda chosen: (p.read_rows(chosen).cpu(), q.read_rows(chosen).cpu())


def _without_moved_edges(
    table: np.ndarray,
    p: Logits,
    q: Logits,
    counted: Tensor,
    table_of: Callable[..., Tensor],
    search: EdgeSearch,
) -> Edges:
    """Write anew the rows of `table` in which noise has moved a filter's edge."""
    columns, edges = Columns.of(table), no_edges(len(table))

    def look_at(chosen: Tensor) -> None:
        for rows in (
            chosen.nonzero()[:, 0].split(max(_CHUNK_LOGITS // p.shape[-1], 1)) if chosen.any() else ()
        ):
            found, expected, actual = shared_tokens(p.read_rows(rows), q.read_rows(rows), search.dtype)
            if (moved := rows[found.is_moved.cpu()].numpy()).size:
                sides = Logits(expected[found.is_moved]), Logits(actual[found.is_moved])
                anew = table_of(*sides, None).numpy(force=True)
                for side, old in zip(Columns.of(anew)[-2:], columns[-2:], strict=True):
                    side.target_logprob[:] = old.target_logprob[moved]
                table[moved] = anew
                edges.is_moved[rows], edges.counts[rows] = found.is_moved.cpu(), found.counts.cpu()

    is_suspect = may_have_moved(_tensor(columns.kl), _tensor(columns.logprob_gap))
    look_at(counted & is_suspect)
    if search.is_filtered or edges.is_moved.any():  # a little more mass on actual's side looks like noise
        look_at(counted & ~is_suspect)
    return edges


def _tensor(column: np.ndarray) -> Tensor:
    return torch.from_numpy(column.copy())


def _tops(side: SideColumns) -> TopTokens:
    as_ints = side._replace(top_ids=side.top_ids.view(np.int32))
    return TopTokens(*map(_tensor, (*as_ints, np.ones(side.top_ids.shape, bool))))


def _errors(columns: Columns) -> Errors:
    token = columns.gap_token.view(np.int32)
    return Errors(*map(_tensor, (columns.kl, columns.logprob_gap, token, columns.q.logsumexp)))
