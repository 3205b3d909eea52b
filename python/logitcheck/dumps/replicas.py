"""Checking that the ranks which should hold the same tensor do."""

from dataclasses import dataclass

from torch import Tensor

from logitcheck.dumps.diff import Diff, measure
from logitcheck.dumps.dims import PARALLEL_AXES
from logitcheck.dumps.load import Dump
from logitcheck.dumps.notes import Notes

_ATOL = 1e-6
_AXES = (*PARALLEL_AXES, "pp")


@dataclass(frozen=True)
class ReplicaCheck:
    side: str
    axis: str
    group_index: int
    compared_index: int
    baseline_index: int
    passed: bool
    atol: float
    diff: Diff | None


def check_replicas(
    side: str, copies: list[Dump], group_index: int, notes: Notes
) -> tuple[Tensor, list[ReplicaCheck]]:
    """The copy from the lowest ranks, and how each of the others compares with it."""
    kept, *others = sorted(copies, key=lambda dump: [dump.place(axis).rank for axis in _AXES])
    checks = []
    for other in others:
        axis = next((axis for axis in _AXES if other.place(axis).rank != kept.place(axis).rank), None)
        kept_rank, rank = (dump.place(axis).rank if axis else dump.file.rank for dump in (kept, other))
        diff = measure(kept.value, other.value).diff if other.value.shape == kept.value.shape else None
        passed = diff is not None and diff.max_abs_diff <= _ATOL
        if diff:
            diff.passed, diff.diff_threshold = passed, _ATOL
        checks.append(ReplicaCheck(side, axis or "world", group_index, rank, kept_rank, passed, _ATOL, diff))
        if not passed:
            how = (
                f"by {diff.max_abs_diff:.3g} at {diff.max_diff_coord}"
                if diff
                else f"in shape, {list(other.value.shape)} against {list(kept.value.shape)}"
            )
            notes.error(
                "replica",
                f"the {side}'s {axis or 'world'} rank {rank} differs from rank {kept_rank} {how}, "
                "though its dims make them copies",
            )
    return kept.value, checks
