"""What can be saved of a module's arguments and output, or of a value that the user hands over."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from logitcheck.errors import InputError
from logitcheck.formats.arrays import as_tensor
from logitcheck.traces.nested import leaves, members_of

_PLAIN = (str, bytes, int, float, complex, type(None), np.generic)
_CONTAINERS = (list, tuple, dict, OrderedDict)


def named_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every tensor or array as a tensor, and every object that may hide some as it is."""
    for own, leaf in leaves(value, path, _members):
        if not isinstance(leaf, _PLAIN):
            yield own, _as_saved(leaf)


def output_leaves(output: Any) -> Iterator[tuple[str, Any]]:
    """As `named_leaves`. An output of a class of its own is looked into as well."""
    bare = [own for own, leaf in leaves(output, "output", _items) if isinstance(leaf, Tensor)]
    # One library returns a tensor where another returns (tensor, None): give both the same name.
    only = bare[0] if len(bare) == 1 and not isinstance(output, Mapping) else None
    for own, leaf in named_leaves(_opened(output), "output"):
        yield "output" if own == only else own, leaf


def split_value(name: str, value: Any) -> list[tuple[str, Any]]:
    """An output object as its tensors. Anything else stays one value, with arrays turned into tensors."""
    value = tree_map(_as_saved, value, is_leaf=lambda part: type(part) not in _CONTAINERS)
    parts = () if type(value) in _CONTAINERS else named_leaves(_opened(value), name)
    return [pair for pair in parts if isinstance(pair[1], Tensor)] or [(name, value)]


def _items(value: Any) -> dict[Any, Any] | None:
    """A named tuple's are numbered, so that they pair with a plain tuple's."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Mapping) else None


def _members(value: Any) -> dict[Any, Any] | None:
    return _items(value) if isinstance(value, list | tuple) else members_of(value)


def _opened(value: Any) -> Any:
    """An object's public attributes, if a tensor is among them."""
    if isinstance(_as_saved(value), Tensor | nn.Module | Mapping | list | tuple):
        return value
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    public = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return public if any(isinstance(leaf, Tensor) for _, leaf in named_leaves(public, "")) else value


def _as_saved(value: Any) -> Any:
    with suppress(InputError):  # an array of text or of complex numbers is saved as NumPy has it
        return value if isinstance(value, _PLAIN) else as_tensor(value)
    return value
