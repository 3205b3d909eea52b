"""The values inside a module's arguments and outputs, each with its dotted path."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

Opener = Callable[[Any], dict[Any, Any] | None]


def leaves(value: Any, path: str = "", opened: Opener | None = None) -> Iterator[tuple[str, Any]]:
    """What is inside containers, dataclasses and namespaces. Any other object, such as a cache, is a leaf.

    `opened` takes the place of `members_of`, and may name the parts of a named tuple otherwise.
    """
    opened = opened or members_of
    for own, leaf in _flattened(value, path, (dict, list, tuple), opened)[0]:
        if (members := opened(leaf)) is None:
            yield own, leaf
        else:
            yield from leaves(members, own, opened)


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    return ((own, leaf) for own, leaf in leaves(value, path) if isinstance(leaf, Tensor))


def mapped(value: Any, path: str, function: Callable[[str, Tensor], Tensor]) -> Any:
    """`value` with the function applied to the tensors in its tuples; `value` itself if none changes.

    Lists and dicts are left alone: to rebuild one would lose a module's writes to it, as to a cache.
    """
    if isinstance(value, Tensor):
        return function(path, value)
    if not isinstance(value, tuple):
        return value
    if type(value) is tuple and not any(isinstance(item, tuple) for item in value):  # the usual case
        items = [mapped(item, f"{path}.{index}".lstrip("."), function) for index, item in enumerate(value)]
        return value if all(map(operator.is_, items, value)) else tuple(items)
    found, structure = _flattened(value, path, (tuple,))
    items = [function(own, leaf) if isinstance(leaf, Tensor) else leaf for own, leaf in found]
    is_same = all(item is leaf for item, (_, leaf) in zip(items, found, strict=True))
    return value if is_same else structure.unflatten(items)


def members_of(value: Any) -> dict[Any, Any] | None:
    """The named parts of a mapping, a dataclass or a namespace."""
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) else None


def _flattened(
    value: Any, path: str, kinds: tuple[type, ...], opened: Opener = members_of
) -> tuple[list[tuple[str, Any]], Any]:
    def is_leaf(item: Any) -> bool:
        return type(item) not in kinds and (not isinstance(item, tuple) or opened(item) is not None)

    found, structure = tree_flatten_with_path(value, is_leaf)
    return [(".".join(filter(None, [path, *map(_word, keys)])), leaf) for keys, leaf in found], structure


def _word(key: Any) -> str:
    return str(key.key) if hasattr(key, "key") else keystr((key,)).strip(".[]")
