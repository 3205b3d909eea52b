"""Writing dumps from any PyTorch model, in the format that SGLang's dumper uses."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.dumps.read.dims import PARALLEL_AXES, parse_dims
from logitcheck.dumps.read.index import SEPARATOR, parse_tags
from logitcheck.dumps.read.names import GRADIENT_PREFIX, HOOK_PREFIX, layer_in_name
from logitcheck.models.hooks import hooked, tensors_in

_MAX_FILENAME_BYTES = 255
_MAX_NAME_BYTES = 140
_RESERVED_TAGS = frozenset({"step", "rank", "dump_index", "name", "duplicate_index", "recompute_status"})


class Dumper:
    """Saves the outputs of a model's modules while the `with` block runs, for `logitcheck dumps`.

    Each call of `model` is one step. `directory` must hold no dumps from this rank yet.

    modules: a regex, searched in each module's dotted name; the model's own name is empty.
    inputs, gradients: also save each module's inputs, and the gradients of whatever is saved.
    dims: from a regex to a dims string; the first that is found in a value's name applies.
    parallel: this process's place in the layout, such as `{"tp": (rank, size)}`.
    """

    def __init__(
        self,
        model: nn.Module,
        directory: str | os.PathLike[str],
        *,
        modules: str = "",
        inputs: bool = False,
        gradients: bool = False,
        dims: Mapping[str, str] | None = None,
        parallel: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        self._model, self._directory = model, Path(directory)
        self._modules = {name: module for name, module in model.named_modules() if re.search(modules, name)}
        if not self._modules:
            raise ValueError(f"modules={modules!r} is found in no module's name")
        self._inputs, self._gradients = inputs, gradients
        self._dims = [(re.compile(pattern), parse_dims(text).text) for pattern, text in (dims or {}).items()]
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if distributed else 0
        world_size = torch.distributed.get_world_size() if distributed else 1
        self._meta = {"world_rank": self._rank, "world_size": world_size}
        for axis, (rank, size) in (parallel or {}).items():
            if axis not in (*PARALLEL_AXES, "pp") or not 0 <= rank < size:
                raise ValueError(f"parallel: {axis}={(rank, size)} is not a parallel axis with (rank, size)")
            self._meta |= {f"{axis}_rank": int(rank), f"{axis}_size": int(size)}
        self._hooks: ExitStack | None = None
        self._calls = self._count = 0
        self._guesses_dims = not parallel
        self._ids_shape: torch.Size | None = None

    def __enter__(self) -> "Dumper":
        if self._hooks:
            raise RuntimeError("this Dumper is already in use")
        self._directory.mkdir(parents=True, exist_ok=True)
        ranks = (parse_tags(file.name).get("rank") for file in self._directory.glob("*.pt"))
        if not self._count and str(self._rank) in ranks:
            raise FileExistsError(f"{self._directory} already holds dumps, which would mix with this run's")
        self._hooks = ExitStack()
        self._hooks.enter_context(hooked({"": self._model}, self._start_step))
        self._hooks.enter_context(hooked(self._modules, self._save_inputs, self._save_output))
        return self

    def __exit__(self, *exception: object) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.close()

    def dump(self, name: str, value: Any, /, *, dims: str | None = None, **tags: str | int) -> None:
        """Save one more value, in the step of the model's latest call."""
        if not self._hooks:
            raise RuntimeError("dump() belongs inside the Dumper's with block")
        for key in tags:
            if key in _RESERVED_TAGS or _file_safe(key) != key or "=" in key:
                raise ValueError(f"{key!r} cannot be used as a tag")
        dims = dims or self._given_dims(name)
        if dims and isinstance(value, Tensor) and len(parse_dims(dims).axes) != value.ndim:
            raise ValueError(f"{name}: dims {dims!r} do not fit shape {list(value.shape)}")
        step = max(self._calls - 1, 0)
        tags = {key: tag if type(tag) in (int, str) else str(tag) for key, tag in tags.items()}
        self._write(step, name, dims, tags, value)
        if self._gradients and isinstance(value, Tensor) and value.requires_grad:
            self._hooks.enter_context(
                value.register_hook(partial(self._write, step, GRADIENT_PREFIX + name, dims, tags))
            )

    def _start_step(self, _: str, __: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        ids = kwargs.get("input_ids", args[0] if args else None)
        self._ids_shape = ids.shape if isinstance(ids, Tensor) and not ids.is_floating_point() else None

    def _save_inputs(self, module: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for path, tensor in tensors_in(dict(enumerate(args)) | kwargs, "inputs") if self._inputs else ():
            self._save(module, path, tensor)

    def _save_output(self, module: str, _: nn.Module, __: object, output: Any) -> None:
        found = list(tensors_in(output, "output"))
        # One library returns a tensor where another returns (tensor, None): give both the same name.
        if len(found) == 1 and not isinstance(output, Mapping):
            found = [("output", found[0][1])]
        for path, tensor in found:
            self._save(module, path, tensor)

    def _save(self, module: str, path: str, tensor: Tensor) -> None:
        name = f"{HOOK_PREFIX}{module}.{path}" if module else HOOK_PREFIX + path
        layer = layer_in_name(module)
        tags: dict[str, Any] = {} if layer is None else {"layer_id": layer}
        self.dump(name, tensor, dims=self._given_dims(name) or self._guessed_dims(path, tensor), **tags)

    def _given_dims(self, name: str) -> str | None:
        return next((text for pattern, text in self._dims if pattern.search(name)), None)

    def _guessed_dims(self, path: str, tensor: Tensor) -> str | None:
        """Logits, and whatever has a vector for each input id."""
        last = "v" if path == "output.logits" else "h"
        if self._guesses_dims and (last == "v" or tensor.shape[:-1] == self._ids_shape):
            return {2: f"t {last}", 3: f"b s {last}"}.get(tensor.ndim)
        return None

    def _write(self, step: int, name: str, dims: str | None, tags: dict[str, str | int], value: Any) -> None:
        self._count += 1
        tags = {"step": step, "rank": self._rank, "dump_index": self._count, "name": name, **tags}
        filename = SEPARATOR.join(f"{key}={_file_safe(str(tag))}" for key, tag in tags.items()) + ".pt"
        if len(filename.encode()) > _MAX_FILENAME_BYTES:
            raise ValueError(f"{name}: with its tags the file name is over {_MAX_FILENAME_BYTES} bytes")
        if isinstance(value, Tensor):
            value = value.detach().to("cpu", copy=True)  # a view would drag its whole storage along
        meta = tags | self._meta | ({"dims": dims} if dims else {})
        with open(self._directory / filename, "xb") as file:
            torch.save({"value": value, "meta": meta}, file)


def _file_safe(text: str) -> str:
    """`text` as it will read back from a file name, and as distinct as it was."""
    safe = re.sub(r"[/\\%\x00-\x1f]|_(?=__|$)", lambda match: f"%{ord(match[0]):02X}", text)
    if len(safe.encode()) <= _MAX_NAME_BYTES:
        return safe
    end = safe.encode()[-(_MAX_NAME_BYTES - 13) :].decode(errors="ignore")
    return f"{hashlib.sha256(text.encode()).hexdigest()[:12]}~{end}"
