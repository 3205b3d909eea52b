"""Reading one dump file: its value, and where in the parallel layout it came from."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from logitcheck.checks.dumps.read.dims import Dims, Split, parse_dims
from logitcheck.checks.dumps.read.index import DumpFile, grouped
from logitcheck.checks.dumps.read.meshes import PLACEMENTS_KEY, local_piece, mesh_axis
from logitcheck.errors import InputError, LayoutError, prefixed
from logitcheck.formats.torch_file import UnsafeFileError, load_torch_file

FRAMEWORKS = ("sglang", "megatron")


class AxisRank(NamedTuple):
    rank: int
    size: int


@dataclass(frozen=True, eq=False)
class Dump:
    file: DumpFile
    value: Any
    meta: Mapping[str, Any]
    places: dict[str, AxisRank]  # this file's place on every parallel axis that its meta knows
    ambiguous: bool  # two frameworks describe the layout, so `places` cannot be trusted

    @property
    def dims(self) -> Dims | None:
        text = self.meta.get("dims")
        if text is not None and not isinstance(text, str):
            raise LayoutError(f"dims must be a string, not {text!r}")
        return None if text is None else parse_dims(text)

    @property
    def mesh(self) -> dict[str, int | str]:
        """For a piece of a DTensor, its placement on each axis of the mesh."""
        placements = self.meta.get(PLACEMENTS_KEY) if mesh_axis(0) in self.places else None
        return {mesh_axis(index): where for index, where in enumerate(placements or ())}

    @property
    def mesh_splits(self) -> list[Split]:
        """In the order in which to undo them."""
        return [
            Split(0, axis, partial=True) if where == "partial" else Split(int(where), axis)
            for axis, where in reversed(self.mesh.items())
            if where != "replicate"
        ]

    @property
    def mesh_size(self) -> int:
        return math.prod(self.place(axis).size for axis in self.mesh)

    def place(self, axis: str) -> AxisRank:
        return self.places.get(axis, AxisRank(0, 1))


def load_dump(file: DumpFile, *, trust_pickle: bool) -> Dump:
    """Tensors stay mapped from the file, so they cost memory only while they are held."""
    if not file.path.is_file():
        raise InputError(f"{file.path}: not a regular file")
    try:
        saved = load_torch_file(file.path, trust_pickle=trust_pickle)
    except UnsafeFileError as error:
        raise UnsafeFileError(f"{error}; pass --trust-pickle if you trust the file") from error
    if not (isinstance(saved, dict) and "value" in saved):
        saved = {"value": saved}
    with prefixed(file.path):
        value, placed = local_piece(saved["value"])
    meta = {**saved["meta"], **placed} if isinstance(saved.get("meta"), Mapping) else placed
    infos = [meta.get(f"{framework}_parallel_info") for framework in FRAMEWORKS]
    usable = [
        info
        for info in infos
        if info and isinstance(info, Mapping) and not any(str(key).endswith("_error") for key in info)
    ]
    places = _places(meta) | (_places(usable[0]) if usable else {})
    return Dump(file, _as_tensor(value), meta, places, len(usable) > 1)


def group_dumps(dumps: Iterable[Dump], key: Callable[[Dump], Any]) -> dict[Any, list[Dump]]:
    """Groups in rising order of their key."""
    return grouped(sorted(dumps, key=key), key)


def _places(info: Mapping[str, Any]) -> dict[str, AxisRank]:
    axes = [
        key.removesuffix("_size") for key in map(str, info) if key.endswith("_size") and key != "world_size"
    ]
    pairs = {axis: (info.get(f"{axis}_rank"), info.get(f"{axis}_size")) for axis in axes}
    return {
        axis: AxisRank(int(rank), int(size))
        for axis, (rank, size) in pairs.items()
        if isinstance(rank, numbers.Integral) and isinstance(size, numbers.Integral)
    }


def _as_tensor(value: Any) -> Any:
    """Arrays of numbers as plain dense tensors; anything else as it is."""
    if isinstance(value, np.ndarray):
        with suppress(TypeError):
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    if value.is_quantized:
        return value.dequantize()
    return value.to_dense().resolve_conj().resolve_neg()
