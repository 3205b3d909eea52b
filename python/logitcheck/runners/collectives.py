"""Seeing each collective just before it starts, whatever the back end, and also when C++ starts it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from logitcheck.errors import InputError
from logitcheck.traces.ranks import own_rank
from logitcheck.traces.watching import is_in_backward

# It gets the operator's name, its group, its arguments by name, and a function that starts it.
Interceptor = Callable[[str, Any, dict[str, Any], Callable[[], Any]], Any]

_interceptors: list[Interceptor] = []


@contextmanager
def collectives_intercepted(interceptor: Interceptor) -> Iterator[None]:
    """No other operation is touched, so no value changes. Groups of one rank are left alone."""
    with ExitStack() as undo:
        if not _interceptors and own_rank()[1] > 1:
            library = torch.library.Library("c10d", "IMPL")
            undo.callback(library._destroy)
            for space, _, name in (one.partition("::") for one in torch._C._dispatch_get_all_op_names()):
                operator = (
                    getattr(torch.ops.c10d, name).default if space == "c10d" and "." not in name else None
                )
                names = [argument.name for argument in operator._schema.arguments] if operator else []
                if "process_group" in names:
                    library.impl(
                        name, partial(_kernel, name, operator, names), "BackendSelect", with_keyset=True
                    )
        _interceptors.append(interceptor)
        undo.callback(_interceptors.pop)
        yield


@contextmanager
def collectives_refused(message: str) -> Iterator[None]:
    """For code that runs on one rank alone. `message` has a place for the collective's name."""
    thread = threading.current_thread()

    def refuse(name: str, group: Any, arguments: dict[str, Any], start: Callable[[], Any]) -> Any:
        if threading.current_thread() is thread or is_in_backward():
            raise InputError(message.format(name.strip("_")))
        return start()

    with collectives_intercepted(refuse):
        yield


def _kernel(name: str, operator: Any, names: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = dict(zip(names, args, strict=False)) | kwargs
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    start = partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
    return _interceptors[-1](name, group, arguments, start) if _interceptors and group.size() > 1 else start()
