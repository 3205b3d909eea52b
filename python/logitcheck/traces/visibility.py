"""Which parts of a model can be looked into, and which of its tensors are ordinary weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.traces.names import is_within

# These take another path, with other rounding, while operations are watched.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def visible_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The submodules whose calls can be watched. A parametrisation makes a weight, and no activation."""
    compiled = compiled_modules(model)
    return {
        name: module
        for name, module in model.named_modules()
        if name and "parametrizations" not in name.split(".")
        if not any(is_within(name, outer) and name != outer for outer in compiled)
    }


def compiled_modules(model: nn.Module) -> list[str]:
    """The outermost modules that run as compiled code, inside which nothing can be watched."""
    found: list[str] = []
    for name, module in model.named_modules():
        if is_compiled(module) and not any(is_within(name, outer) for outer in found):
            found.append(name)
    return found


def is_compiled(module: nn.Module) -> bool:
    held = vars(module)
    return (
        isinstance(module, torch.jit.ScriptModule)
        or held.get("_compiled_call_impl") is not None
        or "_orig_mod" in module._modules
        or hasattr(held.get("forward"), "_torchdynamo_orig_callable")
    )


def hides_operations(module: nn.Module) -> bool:
    """Whether watching its operations would change them."""
    return isinstance(module, _FUSED) or is_compiled(module)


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


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary array of 16 bits or more: not quantised, sharded or a placeholder."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_sparse
    return is_ordinary and tensor.is_floating_point() and tensor.itemsize > 1


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if is_plain(weight) and weight.numel()}


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module
