"""What a model returned: its tensors by name, and its cache."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from logitcheck.traces.nested import leaves, members_of

# The names under which models take their cache, and return it.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "kv_cache", "past", "state")

_NUMERIC = ("f", "i", "u", "b")  # NumPy's kinds of dtype
_LIST_INDICES = re.compile(r"(\.\d+)+$")


def has_labels(arguments: Mapping[Any, Any]) -> bool:
    return any(arguments.get(name) is not None for name in ("labels", "targets"))


def named_parts(output: Any, *, has_cache: bool, has_loss: bool) -> dict[str, Any]:
    """The parts of a tuple are numbered, but for a loss and a cache in second place."""
    members = output._asdict() if hasattr(output, "_asdict") else members_of(output)
    if members is None and hasattr(output, "logits"):
        members = {name: getattr(output, name, None) for name in ("loss", "logits", *CACHE_NAMES)}
    if members is not None:
        return {str(name): part for name, part in members.items() if part is not None}
    parts = list(output) if isinstance(output, tuple | list) else [output]
    named = {}
    scalars = [index for index, part in enumerate(parts) if isinstance(part, Tensor) and not part.ndim]
    if has_loss and scalars:
        named["loss"] = parts.pop(scalars[0])
    if has_cache and len(parts) > 1:
        named["cache"] = parts.pop(1)
    return named | {str(index): part for index, part in enumerate(parts)}


def output_tensors(parts: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors, and then the numbers and NumPy arrays as tensors. A list of numbers is one vector.

    The cache is left out, since its form is each model's own. What it holds shows in the next call.
    """
    tensors, numbers = {}, defaultdict(list)
    for name, leaf in leaves({name: part for name, part in parts.items() if name not in CACHE_NAMES}):
        if isinstance(leaf, Tensor):
            tensors[name] = leaf
        elif isinstance(leaf, int | float) or getattr(getattr(leaf, "dtype", None), "kind", "") in _NUMERIC:
            # No backward pass can start from such a loss, so it is not to be taken for the usual one.
            own = "loss_value" if name == "loss" else name
            numbers[own if getattr(leaf, "ndim", 0) else _LIST_INDICES.sub("", own)].append(leaf)
    for name, values in numbers.items():
        tensors[name if name not in tensors else f"{name}_value"] = _as_tensor(values)
    return tensors


def _as_tensor(values: list[Any]) -> Tensor:
    if getattr(values[0], "ndim", 0):
        tensor = torch.as_tensor(values[0].copy(), device="cpu")
        return tensor if tensor.is_floating_point() else tensor.long()
    if all(isinstance(one, Integral) for one in values):  # a float would drop a hash's last digits
        low_bits = [(int(one) + 2**63) % 2**64 - 2**63 for one in values]
        return torch.tensor(low_bits, dtype=torch.int64, device="cpu").squeeze(0)
    return torch.tensor([float(one) for one in values], dtype=torch.float64, device="cpu").squeeze(0)


def cache_in(parts: dict[str, Any]) -> Any:
    return next((parts[name] for name in CACHE_NAMES if parts.get(name) is not None), None)


def main_output(names: Collection[str]) -> str | None:
    """The logits, or else the first output that is no loss."""
    others = (name for name in names if "loss" not in name and name not in CACHE_NAMES)
    return "logits" if "logits" in names else next(others, None)
