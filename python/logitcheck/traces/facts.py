"""What is known of a model without running it, as plain data that a file or another process can carry."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.traces.ranks import is_distributed
from logitcheck.traces.visibility import compiled_modules, is_plain

# Ordinary integer buffers, such as position ids, have one long axis.
_LEAST_MATRIX_SIDE = 8
_STORAGE_DTYPES = (torch.int8, torch.uint8, torch.int32)
_SCALARS = (bool, int, float, str, type(None))
# Settings that a config of several models keeps outside its language model's part.
_OF_THE_WHOLE = ("token_id", "token_index", "is_encoder_decoder")
# With the block size after it, the kind of a quantised weight whose values the runner can give.
BLOCKS = "blocks of "


class Quantised(NamedTuple):
    size: int  # in bytes
    kind: str  # "integers", a float8 dtype, or "dynamic" for torch's modules, which round their input too
    levels: int | None  # how many integers its values span, where they can be read


@dataclass(frozen=True)
class Facts:
    weights: dict[str, tuple[str, list[int]]]  # each one's dtype and shape
    frozen: list[str]  # the weights that are not trained, unless none is
    buffers: dict[str, str]  # the dtype of each that holds floats
    quantised: dict[str, Quantised]
    compiled: list[str]
    modules: dict[str, dict[str, Any]]  # with their public numbers and strings
    classes: dict[str, str]  # of the modules that have code to run
    settings: dict[str, Any]  # the language model's config, flattened
    table: list[int] | None  # the shape of the embedding of its input ids
    device: str
    shows_rounded_copies: bool = False  # of its 16-bit values, while it goes on with float32 ones

    @property
    def dtype(self) -> torch.dtype | None:
        """That of most weights."""
        sizes: Counter[str] = Counter()
        for dtype, shape in self.weights.values():
            sizes[dtype] += torch.Size(shape).numel()
        return getattr(torch, sizes.most_common(1)[0][0]) if sizes else None


def facts_of(model: nn.Module) -> Facts:
    def is_float(tensor: Tensor) -> bool:
        return tensor.numel() > 0 and (is_plain(tensor) or is_distributed(tensor))

    # Megatron's wrapper has an attribute named `buffers`.
    tensors = [*model.parameters(), *nn.Module.buffers(model)]
    frozen = [name for name, one in model.named_parameters() if not one.requires_grad]
    own_config = getattr(model, "config", None)
    special = {name: value for name, value in _settings(own_config) if name.endswith(_OF_THE_WHOLE)}
    return Facts(
        weights={
            name: (name_of(one.dtype), list(one.shape))
            for name, one in model.named_parameters()
            if is_float(one)
        },
        frozen=frozen if any(one.requires_grad for one in model.parameters()) else [],
        buffers={name: name_of(one.dtype) for name, one in model.named_buffers() if is_plain(one)},
        quantised=dict(_quantised(model)),
        compiled=compiled_modules(model),
        modules={name: _attributes(module) for name, module in model.named_modules()},
        classes={
            name: type(module).__name__
            for name, module in model.named_modules()
            if type(module).forward is not nn.Module.forward
        },
        settings=_implied_settings(model) | special | dict(_settings(text_config(model))),
        table=_table(model),
        device=tensors[0].device.type if tensors else "cpu",
    )


def text_config(model: object) -> Any:
    """The language model's part of a transformers config; None for a model without one."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _implied_settings(model: nn.Module) -> dict[str, Any]:
    """What no config says in a field of its own."""
    config, found = getattr(model, "config", None), dict[str, Any]()
    if config is not None:
        found["model_type"] = getattr(config, "model_type", None) or type(config).__name__
    for name, module in model.named_modules():
        if config is None and isinstance(module, nn.Embedding) and re.search("pos|wpe", name.split(".")[-1]):
            found.setdefault("max_positions", module.num_embeddings)
        # A release of transformers without that module does not part documents by their position ids.
        if type(module).__module__.startswith("transformers.models."):
            found["packs_documents"] = "transformers.masking_utils" in sys.modules
    return found


def _table(model: nn.Module) -> list[int] | None:
    """The first embedding whose name does not say that it is one of positions or types."""
    tables = (
        [module.num_embeddings, module.embedding_dim]
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and not re.search("pos|type|wpe|bias", name.rpartition(".")[2])
    )
    return next(tables, None)


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    items = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    for name, value in items.items():
        if isinstance(value, Mapping):
            yield from _settings(value)
        elif all(type(item) in _SCALARS for item in (value if type(value) is list else [value])):
            # A config may name where it came from, or hold a token for the hub.
            yield from [] if str(name).startswith("_") or name == "token" else [(str(name), value)]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) in _SCALARS and not name.startswith(("_", "training"))
    }


def _quantised(model: nn.Module) -> Iterator[tuple[str, Quantised]]:
    if any(map(is_distributed, model.parameters())):  # to ask for its state could start a collective
        return
    for name, value in model.state_dict(keep_vars=True).items():
        for tensor in value if isinstance(value, tuple) else [value]:  # torch packs a weight with its bias
            if isinstance(tensor, Tensor) and _is_quantised(tensor):
                yield name, _storage_of(tensor)


def _storage_of(tensor: Any) -> Quantised:
    while hasattr(tensor, "__tensor_flatten__"):  # a subclass, such as torchao's
        tensor = max((getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]), key=Tensor.numel)
    codes = tensor.int_repr() if tensor.is_quantized else tensor
    is_readable = codes.dtype in (torch.int8, torch.uint8) and type(codes) in (Tensor, nn.Parameter)
    is_float8 = tensor.itemsize == 1 and tensor.is_floating_point()
    kind = "dynamic" if tensor.is_quantized else name_of(tensor.dtype) if is_float8 else "integers"
    levels = int(codes.max()) - int(codes.min()) + 1 if is_readable else None
    return Quantised(codes.numel() * codes.itemsize, kind, levels)


def _is_quantised(tensor: Tensor) -> bool:
    if is_plain(tensor) or tensor.ndim < 2 or tensor.numel() < _LEAST_MATRIX_SIDE**2:
        return False
    if tensor.is_quantized or tensor.is_floating_point():
        return not tensor.is_meta
    # A causal mask may be stored as bytes too.
    return tensor.dtype in _STORAGE_DTYPES and len(tensor) > 1 and bool(tensor.max() > 1)
