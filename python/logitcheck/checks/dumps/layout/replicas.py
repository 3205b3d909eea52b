"""Checking that the ranks which should hold the same tensor do."""

from torch import Tensor

from logitcheck.checks.dumps.read.dims import PARALLEL_AXES
from logitcheck.checks.dumps.read.load import Dump
from logitcheck.checks.dumps.records import ReplicaCheck, diff_record
from logitcheck.checks.dumps.tensors.judge import judge
from logitcheck.checks.dumps.tensors.measure import Measurement, measure
from logitcheck.checks.dumps.tensors.rule import Rule
from logitcheck.verdict.notes import Notes

_ATOL = 1e-6
_RELATIVE = Rule.at_most(1e-6)  # values below the absolute tolerance must agree as well
_AXES = (*PARALLEL_AXES, "pp")


def check_replicas(
    side: str, copies: list[Dump], group_index: int, notes: Notes
) -> tuple[Tensor, list[ReplicaCheck]]:
    """The copy from the lowest ranks, and how each of the others compares with it."""
    first, *others = sorted(copies, key=lambda dump: [dump.place(axis).rank for axis in _AXES])
    checks = []
    for other in others:
        axis = next((axis for axis in _AXES if other.place(axis).rank != first.place(axis).rank), None)
        first_rank, rank = (dump.place(axis).rank if axis else dump.file.rank for dump in (first, other))
        found = measure(first.value, other.value) if other.value.shape == first.value.shape else None
        passed = found is not None and _are_copies(first.value, other.value, found)
        diff = diff_record(found, passed=passed, diff_threshold=_ATOL) if found else None
        checks.append(ReplicaCheck(side, axis or "world", group_index, rank, first_rank, passed, _ATOL, diff))
        if not passed:
            how = (
                f"by {diff.max_abs_diff:.3g} at {diff.max_diff_coord}"
                if diff
                else f"in shape, {list(other.value.shape)} against {list(first.value.shape)}"
            )
            notes.error(
                "replica",
                f"the {side}'s {axis or 'world'} rank {rank} differs from rank {first_rank} {how}, "
                "though its dims make them copies",
            )
    return first.value, checks


def _are_copies(first: Tensor, other: Tensor, found: Measurement) -> bool:
    if not found.diff.max_abs_diff <= _ATOL:
        return False
    # Zeros give no scale by which to judge a stray value among them.
    is_stray = not found.expected.abs_mean and found.diff.num_different == 1 < found.finite_pairs
    return not found.diff.num_different or is_stray or judge(other, first, rule=_RELATIVE).passed
