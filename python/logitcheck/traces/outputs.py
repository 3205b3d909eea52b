"""What a model returned: its tensors by name, and its cache."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from logitcheck.traces.nested import members_of, tensors_in

# The names under which models take their cache, and return it.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "kv_cache", "past", "state")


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
    """Without the cache, whose form is each model's own. What it holds shows in the next call."""
    return dict(tensors_in({name: part for name, part in parts.items() if name not in CACHE_NAMES}))


def cache_in(parts: dict[str, Any]) -> Any:
    return next((parts[name] for name in CACHE_NAMES if parts.get(name) is not None), None)


def main_output(names: Collection[str]) -> str | None:
    """The logits, or else the first output that is no loss."""
    others = (name for name in names if "loss" not in name and name not in CACHE_NAMES)
    return "logits" if "logits" in names else next(others, None)
