"""Running a user's model with other weights and in another mode, and giving it back as it was."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# A larger buffer is a weight or a table, which a forward pass does not write to.
_LARGEST_COPIED_BUFFER = 1 << 22


@contextmanager
def borrowed(
    model: nn.Module, values: Mapping[Tensor, Tensor], *, training: bool = False, seed: int = 0
) -> Iterator[None]:
    """Give the parameters and buffers in `values` other data for a while, under a seeded random state.

    The objects stay the same, so tied weights, and patches that close over a weight, follow. What the
    forward pass stores on a module, such as a grown rotary table, is undone too, unless the model rewrote
    its own weights: it then needs its note of having done so.
    """
    versions = {weight: version_of(weight) for weight in model.parameters() if weight not in values}

    def refill(mappings: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        if all(version_of(weight) == version for weight, version in versions.items()):
            for mapping, items in mappings:
                mapping.clear()
                mapping.update(items)

    modules = list(model.modules())
    eager = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
    with ExitStack() as undo:
        undo.enter_context(seeded(model, seed))
        undo.callback(_set_modes, {module: module.training for module in modules})
        undo.callback(
            refill, [(held, dict(held)) for module in eager for held in (vars(module), module._buffers)]
        )
        _set_modes(dict.fromkeys(modules, training))
        for tensor, value in (_buffer_copies(model) | dict(values)).items():
            undo.callback(setattr, tensor, "data", tensor.data)
            with torch.inference_mode(tensor.is_inference()):  # neither kind can hold the other's data
                tensor.data = value if value.is_inference() == tensor.is_inference() else value.clone()
        yield


@contextmanager
def seeded(model: nn.Module, seed: int) -> Iterator[None]:
    cards = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    with torch.random.fork_rng(devices=cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(seed)
        yield


@contextmanager
def differentiable(weights: list[Tensor]) -> Iterator[None]:
    with ExitStack() as undo, torch.enable_grad():
        for weight in weights:
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(True)
        yield


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary array of 16 bits or more: not quantised, sharded or a placeholder."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_sparse
    return is_ordinary and tensor.is_floating_point() and tensor.itemsize > 1


def version_of(tensor: Tensor) -> int:
    """Grows with every write in place."""
    return 0 if tensor.is_inference() else tensor._version


def _buffer_copies(model: nn.Module) -> dict[Tensor, Tensor]:
    return {
        buffer: buffer.detach().clone()
        for buffer in model.buffers()
        if type(buffer) is Tensor and buffer.numel() <= _LARGEST_COPIED_BUFFER
    }


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.training = training
