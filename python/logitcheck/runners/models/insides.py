"""Which parts of a model can be looked into, and which hold quantised weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.runners.models.borrowing import is_plain

# Ordinary integer buffers, such as position ids, have one long axis.
_LEAST_MATRIX_SIDE = 8
_STORAGE_DTYPES = (torch.int8, torch.uint8, torch.int32)


def compiled_modules(model: nn.Module) -> list[str]:
    """The outermost modules that run as compiled code, where a hook is ignored or changes the code."""
    found: list[str] = []
    for name, module in model.named_modules():
        if _is_compiled(module) and not any(is_within(name, outer) for outer in found):
            found.append(name)
    return found


def visible_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The submodules that can take hooks."""
    compiled = compiled_modules(model)
    return {
        name: module
        for name, module in model.named_modules()
        if name
        and not isinstance(module, torch.jit.ScriptModule)
        and not any(is_within(name, outer) and name != outer for outer in compiled)
    }


def quantised_weights(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for name, value in model.state_dict(keep_vars=True).items():
        for tensor in value if isinstance(value, tuple) else [value]:  # torch packs a weight with its bias
            if isinstance(tensor, Tensor) and _is_quantised(tensor):
                found[name] = tensor
    return found


def is_within(name: str, outer: str) -> bool:
    """Whether the dotted `name` is `outer` or lies inside it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def outwards(name: str) -> list[str]:
    """The dotted name, that of its owner, and so on up to the model's."""
    return [name, *outwards(owner_of(name))] if name else [""]


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[nn.Module]:
    """The model as it was before `torch.compile`, for a while. It shares its weights with the model."""
    with ExitStack() as undo:

        def swap(held: dict[str, Any], name: str, value: Any) -> None:
            undo.callback(held.__setitem__, name, held[name])
            held[name] = value

        for module in list(model.modules()):
            if isinstance(module, torch.jit.ScriptModule) or _unwrapped(module) is not module:
                continue
            if vars(module).get("_compiled_call_impl"):
                swap(vars(module), "_compiled_call_impl", None)
            if original := getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None):
                swap(vars(module), "forward", original)
            for name, child in list(module.named_children()):
                swap(module._modules, name, _unwrapped(child))
        yield _unwrapped(model)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module


def _is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule)
        or module._compiled_call_impl is not None
        or _unwrapped(module) is not module
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def _is_quantised(tensor: Tensor) -> bool:
    if is_plain(tensor) or tensor.ndim < 2 or tensor.numel() < _LEAST_MATRIX_SIDE**2:
        return False
    if tensor.is_quantized or tensor.is_floating_point():
        return not tensor.is_meta and not hasattr(tensor, "device_mesh")
    # A causal mask may be stored as bytes too.
    return tensor.dtype in _STORAGE_DTYPES and len(tensor) > 1 and bool(tensor.max() > 1)
