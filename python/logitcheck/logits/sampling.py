"""Choosing the few whole rows that diagnosis looks at.

The choice depends on the measurements alone, so every rank of a process group makes the same one, and
so does any way of cutting the rows into chunks.
"""

import torch
from torch import Tensor

from logitcheck.formats.table import concat
from logitcheck.logits.rows import RowReader, Rows, Sample

_WORST_ROWS = 8
_SPREAD_ROWS = 24
_GOLDEN_RATIO = 0.6180339887498949  # its multiples, modulo 1, are spread evenly and have no period


def take_sample(
    rows: Rows, read_rows: RowReader, held: Sample | None = None, start: int = 0
) -> Sample | None:
    """The sample of all rows so far: `held` covers those before `start`, and `rows` come next."""
    row = rows.usable.nonzero()[:, 0]
    kl = rows.errors.kl[row]
    row = row + start
    count = 0
    if held is not None:
        row, kl, count = torch.cat([held.row, row]), torch.cat([held.kl, kl]), len(held.row)
    chosen = torch.cat(
        [worst_rows(kl), ((row + 1).double() * _GOLDEN_RATIO).frac().argsort()[:_SPREAD_ROWS]]
    ).unique()
    fresh = chosen[chosen >= count]
    if not len(fresh):
        return held
    added = Sample(row[fresh], kl[fresh], *read_rows(row[fresh] - start))
    return added if held is None else concat([held[chosen[chosen < count]], added])


def sample_weights(sample: Sample, usable_rows: int) -> Tensor:
    """Weights that turn a sum over the sample into an estimate of the mean over all rows."""
    worst = worst_rows(sample.kl)
    others = (usable_rows - len(worst)) / max(len(sample.kl) - len(worst), 1)
    return torch.full(sample.kl.shape, others, dtype=torch.float64).index_fill(0, worst, 1) / usable_rows


def spread(rows: Tensor, count: int) -> Tensor:
    """At most `count` of `rows`, from all over."""
    if len(rows) <= count:
        return rows
    return rows[((torch.arange(count).double() * _GOLDEN_RATIO).frac() * len(rows)).long().unique()]


def worst_rows(kl: Tensor, count: int = _WORST_ROWS) -> Tensor:
    """Largest first, and equal ones in order. `kl` holds no NaN."""
    rows = torch.arange(len(kl)) if len(kl) <= count else (kl >= kl.topk(count).values[-1]).nonzero()[:, 0]
    return rows[kl[rows].argsort(descending=True, stable=True)[:count]]
