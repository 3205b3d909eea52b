"""Telling quickly that a tensor on the CPU still holds what was recorded of it, as at most visits it does.

Its version does not tell, since a kernel that is not torch's writes without raising it.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from logitcheck.traces.layout import Layout
from logitcheck.traces.recording import Value
from logitcheck.traces.store import is_host_array, same_bytes

_LARGEST_EXTRA = 1 << 20  # bytes of a copy that is made beside the stored value


class Copy(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    load: Callable[[], Tensor]  # the tensor's own bytes, with its padding
    tensor: weakref.ref[Tensor]


class Copies:
    """Each is dropped with its tensor."""

    def __init__(self) -> None:
        self._by_identity: dict[int, Copy] = {}

    def add(self, tensor: Tensor, layout: Layout, value: Value) -> None:
        if not is_host_array(tensor):
            return
        if value.piece or layout.is_in_order:
            load = value.piece.load if value.piece else value.load
        elif tensor.nbytes <= _LARGEST_EXTRA and not tensor.requires_grad:  # autograd would keep it alive
            load = tensor.clone().detach
        else:
            return
        copies, key = self._by_identity, id(tensor)
        copies[key] = Copy(
            value, tuple(tensor.shape), load, weakref.ref(tensor, lambda _: copies.pop(key, None))
        )

    def current(self, tensor: Tensor) -> Copy | None:
        """None if the tensor has changed, or has no copy."""
        copy = self._by_identity.get(id(tensor))
        if copy is None or copy.shape != tensor.shape or copy.value.dtype is not tensor.dtype:
            return None
        return copy if is_host_array(tensor) and same_bytes(copy.load(), tensor) else None

    def clear(self) -> None:
        self._by_identity.clear()
