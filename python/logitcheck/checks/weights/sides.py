"""A side's tensors one by one, from a module, a mapping, pairs or a checkpoint."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from logitcheck.errors import InputError, prefixed
from logitcheck.formats.arrays import as_tensor
from logitcheck.formats.tensor_files import list_tensors
from logitcheck.traces.ranks import is_distributed

Weights = nn.Module | Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# The first that a folder has. The trainer's other files, such as optimizer.pt, hold no weights.
_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors", "consolidated*.pth")


def named_tensors(side: Weights, title: str, cleanup: ExitStack) -> Iterator[tuple[str, Tensor]]:
    """Files are mapped and not read. A DTensor is gathered, so every rank must ask for it."""
    pairs: Any = side
    if isinstance(side, str | os.PathLike):
        pairs = _stored(Path(side), cleanup)
    elif isinstance(side, nn.Module | Mapping):
        pairs = (side.state_dict() if isinstance(side, nn.Module) else side).items()
    elif isinstance(side, Tensor) or not isinstance(side, Iterable):
        raise TypeError(f"{title} must be a module, named tensors or a checkpoint, not {type(side).__name__}")
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"{title} must give pairs of a name and a tensor, not {type(pair).__name__}")
        name, value = pair
        if isinstance(value, Mapping):
            raise InputError(f"{title}'s {name!r} is a mapping; give the one that holds the weights")
        if hasattr(value, "shape"):
            tensor: Any = value.detach() if isinstance(value, Tensor) else as_tensor(value)
            if tensor.is_meta:
                raise InputError(f"{title}'s {name} is on the meta device, and holds no values")
            if tensor.numel():
                yield _WRAPPERS.sub("", name), tensor.full_tensor() if is_distributed(tensor) else tensor


def _stored(path: Path, cleanup: ExitStack) -> Iterator[tuple[str, Tensor]]:
    files = next(filter(None, (sorted(path.glob(one)) for one in _FILES)), []) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: the folder has none of {', '.join(_FILES)}")
    for file in files:
        with prefixed(str(file)):
            tensors = {name: entry()() for name, entry in list_tensors(str(file), cleanup).items()}
        yield from tensors.items()
