"""Measuring rows where every side has all its logits: one read of each pair, and one copy to the host."""

import numpy as np
import torch
from torch import Tensor

from logitcheck.logits.rows import Errors, RowReader, Rows, Tops
from logitcheck.ops import Logits
from logitcheck.ops.comparing import Columns, SideColumns, comparison_table

_KEPT_TOKENS = 5  # per side and row, for the report and the diagnosis


def measure_whole(
    sides: dict[str, Logits], counted: Tensor, targets: Tensor | None, top_k: int, logprob_rtol: float
) -> tuple[Rows, RowReader]:
    p, q, kept = sides["expected"], sides["actual"], min(_KEPT_TOKENS, top_k)
    ids = None if targets is None else targets.to(p.device)
    table = comparison_table(p, q, ids, top_k, kept, logprob_rtol)
    width = table.shape[1]
    if "baseline" in sides:
        table = torch.cat([table, comparison_table(p, sides["baseline"], None, top_k, 0, logprob_rtol)], -1)
    # NumPy cuts it up several times as fast as torch.
    fetched = table.numpy(force=True)
    columns = Columns.of(fetched[:, :width])
    rows = Rows(
        counted=counted.reshape(-1),
        has_target=_tensor(np.zeros(len(fetched), bool) if targets is None else targets.numpy().ravel() >= 0),
        expected=_tops(columns.p),
        actual=_tops(columns.q),
        errors=_errors(columns),
        baseline=_errors(Columns.of(fetched[:, width:])) if "baseline" in sides else None,
        covered_mass=None,
    )
    return rows, lambda chosen: (p.read_rows(chosen).cpu(), q.read_rows(chosen).cpu())


def _tensor(column: np.ndarray) -> Tensor:
    return torch.from_numpy(column.copy())


def _tops(side: SideColumns) -> Tops:
    as_ints = side._replace(top_ids=side.top_ids.view(np.int32))
    return Tops(*map(_tensor, (*as_ints, np.ones(side.top_ids.shape, bool))))


def _errors(columns: Columns) -> Errors:
    token = columns.gap_token.view(np.int32)
    return Errors(*map(_tensor, (columns.kl, columns.logprob_gap, token, columns.q.logsumexp)))
