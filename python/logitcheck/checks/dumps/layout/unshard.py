"""Putting one side's files back together: a whole tensor for each step."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from logitcheck.checks.dumps.layout.replicas import check_replicas
from logitcheck.checks.dumps.read.dims import PARALLEL_AXES, Axes, Dims, Split, find_axis
from logitcheck.checks.dumps.read.load import Dump, group_dumps
from logitcheck.checks.dumps.records import ReplicaCheck
from logitcheck.errors import LayoutError
from logitcheck.report.text import counted, some_of
from logitcheck.verdict.notes import Notes

LengthsOf = Callable[[Dump, Split], Sequence[int] | None]
"""The lengths of the packed sequences that a split of this file's tokens follows, if any."""


@dataclass
class Assembled:
    label: str
    steps: dict[int, Tensor] = field(default_factory=dict)
    """In rising order. Empty where no step could be put together."""
    axes: Axes | None = None
    replica_checks: list[ReplicaCheck] = field(default_factory=list)
    joined_data_parallel: bool = False
    lone_shard_of: str | None = None
    """The layout, such as "tp 4", where one rank's piece had to stand for the whole."""
    dropped: str | None = None  # why some steps could not be put together
    share: float = 1.0  # of the steps, which were put together


def unshard_side(
    label: str, dumps: list[Dump], override: Dims | None, lengths_of: LengthsOf, notes: Notes
) -> Assembled:
    side = Assembled(label)
    dropped = []
    for step, members in group_dumps(dumps, lambda dump: dump.file.step).items():
        dims = override or members[0].dims
        _check_rank_of_dims(members, dims)
        groups = data_parallel_groups(members, dims)
        if not all(_is_joinable(group, dims) for group in groups):
            dropped.append(members)
            continue
        if len(groups[0]) == len(members):
            _require_replicas(members, dims)
        if not side.steps and dims:
            side.axes = dims.axes
        parts = [_unshard(side, group, dims, lengths_of, notes) for group in groups]
        side.steps[step] = parts[0] if len(parts) == 1 else _join_batches(side, parts, groups, dims, notes)
    if dropped:
        side.share = len(side.steps) / (len(side.steps) + len(dropped))
        cause = "no parallel axis" if override or dropped[0][0].dims else "no dims"
        side.dropped = cause.replace(" ", "_")
        steps = some_of([str(members[0].file.step) for members in dropped])
        notes.gap(
            side.dropped,
            f"not compared: the {label} has {len(dropped[0])} files for step {steps}, and {cause} "
            "to join them by; use --override-dims, or --grouping raw to compare rank by rank",
        )
    return side


def data_parallel_groups(dumps: list[Dump], dims: Dims | None) -> list[list[Dump]]:
    """The files of one step by data-parallel rank, without the ranks that were idle."""
    axis = dims.dp_axis if dims else "dp"
    if dims and axis in (*dims.replicated, *(split.axis for split in dims.splits)):
        return [dumps]
    groups = list(group_dumps(dumps, lambda dump: dump.place(axis).rank).values())
    if len(dumps) >= dumps[0].mesh_size > len(groups[0]):
        return [dumps]  # the mesh lies across the data-parallel ranks, as FSDP's does
    busy = [group for group in groups if any(map(_holds_data, group))]
    for split in dims.splits if dims and len(busy) > 1 else ():
        # Megatron lays expert parallelism across the data-parallel ranks, so that none holds a whole.
        if all(len(_ranks_on(group, split.axis)) < len(_ranks_on(dumps, split.axis)) for group in busy):
            return [dumps]
    return busy or groups[:1]


def concatenate(parts: Sequence[Tensor], axis: int, what: str) -> Tensor:
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise LayoutError(f"cannot join {what} along axis {axis}: their shapes are {_shapes(parts)}")
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _is_one_rank(dumps: list[Dump]) -> bool:
    return len({dump.file.rank for dump in dumps}) == 1


def _ranks_on(dumps: list[Dump], axis: str) -> set[int]:
    return {dump.place(axis).rank for dump in dumps}


def _holds_data(dump: Dump) -> bool:
    if isinstance(dump.value, Tensor):
        return dump.value.numel() > 0
    return len(dump.value) > 0 if isinstance(dump.value, Sized) else dump.value is not None


def _check_rank_of_dims(dumps: list[Dump], dims: Dims | None) -> None:
    for dump in dumps:
        if dims and dump.value.ndim != len(dims.axes) and _holds_data(dump):
            raise LayoutError(f"dims {dims.text!r} do not fit shape {list(dump.value.shape)}")


def _is_joinable(dumps: list[Dump], dims: Dims | None) -> bool:
    if len(dumps) <= dumps[0].mesh_size:
        return True
    if dumps[0].ambiguous:
        raise LayoutError("the files hold both SGLang's and Megatron's parallel info; only one can apply")
    if _is_one_rank(dumps) and len(_ranks_on(dumps, "recompute_pseudo")) == len(dumps):
        return True  # one rank's original and its recomputation
    return dims is not None and any(dumps[0].place(axis).size > 1 for axis in PARALLEL_AXES)


def _require_replicas(dumps: list[Dump], dims: Dims | None) -> None:
    """One rank may stand for all, but some ranks without the others means that files were lost."""
    if _is_one_rank(dumps) or (dims and dims.dp_axis != "dp"):
        return
    for axis in ("tp", "cp", *(dims.replicated if dims else ())):
        size, present = dumps[0].place(axis).size, _ranks_on(dumps, axis)
        absent = next((rank for rank in range(size) if rank not in present), None)
        if absent is not None:
            raise LayoutError(f"no file from {axis} rank {absent} of {size}")


def _unshard(
    side: Assembled, dumps: list[Dump], dims: Dims | None, lengths_of: LengthsOf, notes: Notes
) -> Tensor:
    first = dumps[0]
    given = [split for split in dims.splits if not _is_in_mesh(dumps, split.axis)] if dims else []
    splits = [split for split in first.mesh_splits + given if first.place(split.axis).size > 1]
    if splits and _is_one_rank(dumps):
        side.lone_shard_of = " x ".join(f"{split.axis} {first.place(split.axis).size}" for split in splits)
        splits = []
    sizes = [_axis_size(dumps, split.axis) for split in splits]
    copies = group_dumps(dumps, lambda dump: tuple(dump.place(split.axis).rank for split in splits))
    for ranks in product(*(range(min(size, len(dumps) + 1)) for size in sizes)):
        if ranks not in copies:
            where = map("{0.axis} rank {1} of {2}".format, splits, ranks, sizes)
            raise LayoutError(f"no file from {' and '.join(where)}")
    pieces = {}
    for group_index, (ranks, members) in enumerate(copies.items()):
        pieces[ranks], checks = check_replicas(side.label, members, group_index, notes)
        side.replica_checks += checks
    for split, size in zip(splits, sizes, strict=True):
        packed = dims is not None and split in given and dims.axes[split.position] == ("t",)
        lengths = lengths_of(first, split) if packed else None
        if packed and split.zigzag and lengths is None:
            raise LayoutError("zigzag on t needs the step's sequence lengths: dump cu_seqlens_q or seq_lens")
        pieces = {
            ranks[1:]: _undo(split, [pieces[(rank, *ranks[1:])] for rank in range(size)], lengths)
            for ranks in pieces
            if ranks[0] == 0
        }
    return pieces[()]


def _is_in_mesh(dumps: list[Dump], axis: str) -> bool:
    """Whether the ranks of this axis hold one DTensor, whose own placements then say how it is split."""
    alike = group_dumps(dumps, lambda dump: tuple(dump.place(own).rank for own in dump.mesh)).values()
    return len(_ranks_on(dumps, axis)) > 1 and all(len(_ranks_on(own, axis)) == 1 for own in alike)


def _axis_size(dumps: list[Dump], axis: str) -> int:
    size = dumps[0].place(axis).size
    for dump in dumps:
        place = dump.place(axis)
        if place.size != size or not 0 <= place.rank < size:
            raise LayoutError(
                f"rank {dump.file.rank} claims {axis} rank {place.rank} of {place.size}, "
                f"but rank {dumps[0].file.rank} has {axis} size {size}"
            )
    return size


def _undo(split: Split, parts: list[Tensor], lengths: Sequence[int] | None) -> Tensor:
    if split.partial:
        return _add(parts, split.axis)
    whole = concatenate(parts, split.position, f"the {split.axis} shards")
    if lengths is None and not split.zigzag:
        return whole
    held = [part.shape[split.position] for part in parts]
    order = _natural_order(held, [sum(held)] if lengths is None else lengths, split.zigzag)
    return whole.index_select(split.position, order)


def _add(parts: list[Tensor], axis: str) -> Tensor:
    if len({part.shape for part in parts}) > 1:
        raise LayoutError(f"cannot add the {axis} partial sums: their shapes are {_shapes(parts)}")
    dtype = parts[0].dtype
    narrow_float = dtype.is_floating_point and dtype.itemsize < 4
    total = parts[0].to(torch.float32 if narrow_float else dtype, copy=True)
    for part in parts[1:]:
        total += part.float() if dtype.itemsize == 1 and narrow_float else part
    return total.to(dtype)


def _natural_order(held: list[int], lengths: Sequence[int], zigzag: bool) -> Tensor:
    """Where each token lies once the ranks' pieces, of `held` tokens each, are laid end to end."""
    ranks = len(held)
    chunks = 2 * ranks if zigzag else ranks
    for length in lengths:
        if length < 0 or length % chunks:
            raise LayoutError(
                f"a sequence of {counted(length, 'token')} does not divide into {chunks} chunks"
            )
    if sum(lengths) // ranks > min(held):
        raise LayoutError(f"sequences of {sum(lengths)} tokens in all do not fit ranks that hold {held}")
    rows = torch.arange(sum(held), device="cpu").split(held)
    order, used = [], 0
    for length in lengths:
        share, chunk = length // ranks, length // chunks
        order += [own[used : used + chunk] for own in rows]
        order += [own[used + chunk : used + share] for own in reversed(rows)]
        used += share
    return torch.cat(order + [own[used:] for own in rows])


def _join_batches(
    side: Assembled, parts: list[Tensor], groups: list[list[Dump]], dims: Dims | None, notes: Notes
) -> Tensor:
    """Data on several data-parallel ranks: more of the batch, or copies where there is no batch axis."""
    axis = find_axis(dims.axes, "b", "t", "s") if dims else 0
    if axis is None:
        firsts = [group[0] for group in groups]
        wholes = [Dump(x.file, part, {}, x.places, False) for x, part in zip(firsts, parts, strict=True)]
        whole, checks = check_replicas(side.label, wholes, 0, notes)
        side.replica_checks += checks
        return whole
    side.joined_data_parallel = True
    holders = f"{len(parts)} data-parallel ranks of the {side.label} hold data"
    notes.info("data_parallel", f"{holders}; joined along axis {axis}")
    return concatenate([torch.atleast_1d(part) for part in parts], axis, "the data-parallel ranks")


def _shapes(parts: Sequence[Tensor]) -> str:
    return some_of(list(dict.fromkeys(str(list(part.shape)) for part in parts)))
