"""Telling which of some named tensors an operation reads or writes, also through a view or a flat buffer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from logitcheck.traces.operations import tensors_among
from logitcheck.traces.ranks import local_tensor

_WRITING = {f"__{name}__" for name in ("iadd", "isub", "imul", "itruediv", "idiv", "ipow", "setitem")}
_ONLY_NAMED_SO = ("requires_grad_", "detach_", "share_memory_")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Addresses:
    def __init__(self) -> None:
        self._spans: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)  # in each storage
        self._storages: dict[str, Any] = {}  # held, so that no other tensor gets the address

    def put(self, name: str, tensor: Tensor | None) -> None:
        if (storage := self._storages.pop(name, None)) is not None:
            del self._spans[storage._cdata][name]
        if tensor is not None and (found := _span_of(tensor)):
            self._storages[name], self._spans[found[0]._cdata][name] = found

    def names_in(self, tensors: Iterable[Tensor]) -> list[str]:
        return [
            name
            for storage, (start, end) in filter(None, map(_span_of, tensors))
            for name, (first, last) in self._spans.get(storage._cdata, {}).items()
            if start < last and first < end
        ]


def name_of_operation(function: Any) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


def written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = name_of_operation(function)
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _ONLY_NAMED_SO
    targets = args[:1] if is_in_place or name in _WRITING or function == _SET_DATA else ()
    return tensors_among([*targets, kwargs.get("out")])


def _span_of(tensor: Tensor) -> tuple[Any, tuple[int, int]] | None:
    piece = local_tensor(tensor)
    if type(piece) not in (Tensor, torch.nn.Parameter) or piece.layout != torch.strided or not piece.numel():
        return None
    start = int(piece.storage_offset())
    extent = 1 + sum((size - 1) * stride for size, stride in zip(piece.shape, piece.stride(), strict=True))
    return piece.untyped_storage(), (start * piece.itemsize, (start + extent) * piece.itemsize)
