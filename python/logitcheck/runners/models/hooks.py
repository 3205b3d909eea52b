"""Watching what enters and leaves the modules of a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

Hook = Callable[..., Any]


@contextmanager
def hooked(
    modules: Mapping[str, nn.Module],
    before: Hook | None = None,
    after: Hook | None = None,
    *,
    outermost: bool = False,
) -> Iterator[None]:
    """Call `before(name, module, args, kwargs)` and `after(name, module, args, output)` around each module.

    As with torch's own hooks, one that returns something replaces the arguments or the output. With
    `outermost`, the hooks that a module already has count as part of it.
    """
    with ExitStack() as hooks:
        for name, module in modules.items():
            if before:
                hook = partial(before, name)
                hooks.enter_context(
                    module.register_forward_pre_hook(hook, prepend=outermost, with_kwargs=True)
                )
            if after:
                hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors inside a module's arguments or output, each with its dotted path."""
    return ((own, leaf) for own, leaf in leaves_in(value, path) if isinstance(leaf, Tensor))


def leaves_in(value: Any, path: str, *, in_records: bool = True) -> Iterator[tuple[str, Any]]:
    """What is inside containers and, with `in_records`, inside dataclasses and namespaces."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
    elif in_records and is_dataclass(value) and not isinstance(value, type):
        items = ((field.name, getattr(value, field.name, None)) for field in fields(value))
    elif in_records and isinstance(value, SimpleNamespace):
        items = vars(value).items()
    else:
        yield path, value
        return
    for key, item in items:
        yield from leaves_in(item, f"{path}.{key}", in_records=in_records)
