"""From DTensors to local tensors and a `VocabShard`, and back."""

import sys
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.shards import VocabShard


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes a second, and nobody can hold one without having done so.
    if type(value) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    return isinstance(value, torch.distributed.tensor.DTensor)


def local_part(value: Any) -> Any:
    """A DTensor's local tensor. Anything else is returned as it is."""
    if not is_dtensor(value):
        return value
    _split_axes(value)
    return value.to_local()


def vocab_shard(dtensor: Any, vocab_axis: int, given: VocabShard | None) -> VocabShard | None:
    """The shard that a DTensor is, if its mesh splits `vocab_axis`."""
    if given is not None:
        raise ValueError("a DTensor knows its own sharding; leave shard= out")
    mesh_axes = [mesh_axis for mesh_axis, axis in _split_axes(dtensor) if axis == vocab_axis]
    if not mesh_axes:
        return None
    if len(mesh_axes) > 1:
        raise ValueError(f"only one mesh axis may split the vocabulary, got {dtensor.placements}")
    total, ranks = dtensor.shape[vocab_axis], dtensor.device_mesh.size(mesh_axes[0])
    chunk = (total + ranks - 1) // ranks
    widths = [max(0, min(chunk, total - rank * chunk)) for rank in range(ranks)]
    return VocabShard.from_widths(dtensor.device_mesh.get_group(mesh_axes[0]), widths)


def local_head(
    hidden: Any, parameters: list[Any], shard: VocabShard | None
) -> tuple[tuple[Tensor, ...], VocabShard | None]:
    """The local hidden, weight and perhaps bias, any of which may be a DTensor, and their shard."""
    if is_dtensor(parameters[0]):
        if any(axis != 0 for _, axis in _split_axes(parameters[0])):
            raise ValueError(f"weight may be sharded on its first axis only, got {parameters[0].placements}")
        shard = vocab_shard(parameters[0], 0, shard)
    row_groups = []
    for mesh_axis, axis in _split_axes(hidden) if is_dtensor(hidden) else []:
        if hidden.device_mesh.size(mesh_axis) == 1:
            continue
        row_groups.append(hidden.device_mesh.get_group(mesh_axis).group_name)
        if axis == hidden.ndim - 1 or (shard is not None and shard._place.group_name == row_groups[-1]):
            raise ValueError(
                f"ranks that share a vocabulary need the same whole rows of hidden, got {hidden.placements}; "
                f"redistribute it to Replicate() on mesh axis {mesh_axis}"
            )
    return (local_part(hidden), *[_local_parameter(each, row_groups) for each in parameters]), shard


def like_dtensor(local: Tensor, dtensor: Any) -> Any:
    """A contiguous local tensor as a DTensor with the shape and placements of another."""
    stride = [1]
    for size in reversed(dtensor.shape[1:]):
        stride.insert(0, stride[0] * size)
    return torch.distributed.tensor.DTensor.from_local(
        local, dtensor.device_mesh, dtensor.placements, shape=dtensor.shape, stride=tuple(stride)
    )


def _local_parameter(parameter: Any, row_groups: list[str]) -> Any:
    """Ranks that hold different rows each get only their rows' part of the gradient."""
    if not is_dtensor(parameter):
        return parameter
    _split_axes(parameter)
    placements = [
        torch.distributed.tensor.Partial()
        if parameter.device_mesh.get_group(mesh_axis).group_name in row_groups
        else placement
        for mesh_axis, placement in enumerate(parameter.placements)
    ]
    return parameter.to_local(grad_placements=placements)


def _split_axes(dtensor: Any) -> list[tuple[int, int]]:
    """Each mesh axis that splits the tensor, with the axis that it splits. Refuses other placements."""
    axes = []
    for mesh_axis, placement in enumerate(dtensor.placements):
        if type(placement) is torch.distributed.tensor.Shard:
            axes.append((mesh_axis, placement.dim % dtensor.ndim))
        elif not placement.is_replicate():
            raise ValueError(
                f"a DTensor must be sharded or replicated; redistribute {dtensor.placements} first"
            )
    return axes
