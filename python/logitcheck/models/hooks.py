"""Watching what enters and leaves the modules of a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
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
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}.{key}")
