"""Blocks and values as JSON that every parser accepts."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from logitcheck.report.blocks import Block, Fields


def as_dict(blocks: Iterable[Block]) -> dict[str, Any]:
    return jsonable({k: v for block in blocks if isinstance(block, Fields) for k, v in block.values.items()})


def jsonable(value: Any, non_finite: Callable[[float], Any] = json.dumps) -> Any:
    """`value` in JSON's own types. By default non-finite floats become "NaN", "Infinity" and "-Infinity".

    Strings keep the three apart, where null would not, and `float()` reads them back.
    """
    if hasattr(value, "to_dict"):
        return jsonable(value.to_dict())
    if hasattr(value, "tolist"):  # tensors, NumPy arrays and NumPy scalars
        value = value.tolist()
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item, non_finite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, non_finite) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else non_finite(value)
    return value if isinstance(value, str | int | None) else str(value)


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON in ASCII, on one line unless `indent` is given."""
    return json.dumps(jsonable(value), indent=indent, allow_nan=False)
