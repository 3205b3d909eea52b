"""A DTensor as one rank's plain piece, with the meta that puts the pieces together.

Only its attributes are read. An operation on it could start a collective, which no other rank would join.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitcheck.errors import InputError
from logitcheck.ops.dtensors import is_dtensor

# For each axis of the mesh, outermost first: the tensor axis that it splits, "partial" or "replicate".
PLACEMENTS_KEY = "placements"


def mesh_axis(index: int) -> str:
    return f"mesh{index}"


def local_piece(value: Any) -> tuple[Any, dict[str, Any]]:
    """Anything but a DTensor has no such meta. In a container, each DTensor becomes its piece."""
    if not is_dtensor(value):
        return tree_map_only(is_dtensor, lambda inner: inner._local_tensor.detach(), value), {}
    piece: Tensor = value._local_tensor.detach()
    mesh, kinds = value.device_mesh, torch.distributed.tensor
    if mesh.get_coordinate() is None:
        raise InputError("this rank is outside the DTensor's mesh")
    axes = list(zip(value.placements, mesh.get_coordinate(), mesh.shape, strict=True))
    # FSDP comes first in a mesh, but splits what tensor parallelism has already split.
    axes.sort(key=lambda axis: hasattr(axis[0], "split_factor"))
    meta: dict[str, Any] = {PLACEMENTS_KEY: []}
    for index, (placement, rank, size) in enumerate(axes):
        where = getattr(placement, "dim", None)
        outer = [count for other, _, count in axes[:index] if getattr(other, "dim", None) == where]
        if where is not None and getattr(placement, "split_factor", None) in (
            None,
            torch.Size(outer).numel(),
        ):
            where %= piece.ndim
        elif placement.is_replicate():
            where = "replicate"
        elif type(placement) is kinds.Partial and placement.reduce_op in ("sum", "avg"):
            where, piece = "partial", piece / size if placement.reduce_op == "avg" else piece
        else:
            raise InputError(f"a DTensor that is {placement!r} cannot be put together from its pieces")
        meta[PLACEMENTS_KEY].append(where)
        meta |= {f"{mesh_axis(index)}_rank": int(rank), f"{mesh_axis(index)}_size": int(size)}
    return piece, meta
