"""JSON that every parser accepts."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any


def jsonable(value: Any) -> Any:
    """`value` in JSON's own types. Non-finite floats become "NaN", "Infinity" and "-Infinity".

    Strings keep the three apart, where null would not, and `float()` reads them back.
    """
    if hasattr(value, "tolist"):  # tensors, NumPy arrays and NumPy scalars
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON in ASCII, on one line unless `indent` is given."""
    return json.dumps(jsonable(value), indent=indent, allow_nan=False)
