"""Writing dumps from any PyTorch model, in the format that SGLang's dumper uses."""

import hashlib
import os
import pickle
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.dumps.read.dims import PARALLEL_AXES, parse_dims
from logitcheck.checks.dumps.read.index import SEPARATOR, parse_tags
from logitcheck.checks.dumps.read.meshes import local_piece
from logitcheck.checks.dumps.read.names import (
    GRADIENT_PREFIX,
    HOOK_PREFIX,
    INPUTS_KEY,
    LENGTH_KEY,
    LOGITS_KEY,
    PARAMETER_PREFIX,
    PRECISION_KEY,
    UNRECORDED_TAG,
    layer_in_name,
    shown_name,
)
from logitcheck.checks.dumps.read.precision import precision_of
from logitcheck.checks.dumps.write.capture import named_leaves, output_leaves, split_value
from logitcheck.errors import InputError, reason
from logitcheck.logits.comparison import WeakCheckWarning
from logitcheck.report.text import some_of
from logitcheck.traces.tf32 import product_dtype
from logitcheck.verdict.limits import least_precise

_MAX_FILENAME_BYTES = 255
_MAX_NAME_BYTES = 140
_RESERVED_TAGS = {"step", "rank", "dump_index", "name", "duplicate_index", "recompute_status", UNRECORDED_TAG}


class Dumper:
    """Saves the outputs of a model's modules while the `with` block runs, for `compare_dumps`.

    Each call of the model is one step. An output may be a tensor, an array, a container, a dataclass or an
    object with public attributes. It is saved under SGLang's name for it, `non_intrusive__MODULE.output`.

    Of a DTensor, each rank saves its own piece and where that belongs, without communicating with the others.
    The piece may be a shard, a replica, or a partial sum or mean.

    Args:
        model: The model to watch. With None, only what you give to `dump` is saved.
        directory: Where to write. It must not hold dumps from this rank yet. All ranks share one directory.
        modules: A regular expression. Only the modules in whose dotted name it is found are saved.
        inputs: Also save each module's tensor arguments.
        gradients: Also save the gradient of each saved tensor, if backward runs inside the block.
        parameter_gradients: Also save the gradients of those modules' parameters after each backward pass,
            as `grad__param__NAME`. A parameter that backward never reached gets zeros.
        dims: Maps regular expressions to dims strings. The first that is found in a value's name applies.
            Without `parallel`, logits get `b s v` by default, and a tensor with a vector for each input
            id gets `b s h`.
        parallel: This process's rank and the size of each parallel axis, such as `{"tp": (rank, size)}`.
            DTensors need none, unless several meshes see different data: then give `"dp"`.

    Attributes:
        unrecorded: The values that could not be saved, each with its class or the reason. Unless it is a
            cache, the block ends with a warning, and the comparison counts the value as not seen.

    Raises:
        FileExistsError: The directory already holds dumps from this rank.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> for directory in "first", "second":
        ...     with lc.Dumper(model, directory, modules="^0$") as dumper:
        ...         dumper.dump("total", model(torch.ones(2, 4)).sum())
        >>> [bundle.label for bundle in lc.compare_dumps("first", "second").bundles]
        ['0.output', 'total']
    """

    def __init__(
        self,
        model: nn.Module | None,
        directory: str | os.PathLike[str],
        *,
        modules: str = "",
        inputs: bool = False,
        gradients: bool = False,
        parameter_gradients: bool = False,
        dims: Mapping[str, str] | None = None,
        parallel: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        self._model, self._directory = model, Path(directory)
        self._modules = _selected_modules(model, modules, inputs or parameter_gradients)
        self._parameters = {
            name: parameter
            for name, parameter in (
                model.named_parameters() if model is not None and parameter_gradients else ()
            )
            if name.rpartition(".")[0] in self._modules
        }
        self._vocab_size = None if model is None or parallel else _vocab_size(model)
        self._awaiting_gradient: dict[str, nn.Parameter] = {}
        self.unrecorded: dict[str, str] = {}
        self._inputs, self._gradients = inputs, gradients
        self._dims = [(re.compile(pattern), parse_dims(text).text) for pattern, text in (dims or {}).items()]
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if distributed else 0
        world_size = torch.distributed.get_world_size() if distributed else 1
        self._meta: dict[str, Any] = {"world_rank": self._rank, "world_size": world_size}
        for axis, (rank, size) in (parallel or {}).items():
            if axis not in (*PARALLEL_AXES, "pp") or not 0 <= rank < size:
                raise ValueError(f"parallel: {axis}={(rank, size)} is not a parallel axis with (rank, size)")
            self._meta |= {f"{axis}_rank": int(rank), f"{axis}_size": int(size)}
        self._hooks: ExitStack | None = None
        self._calls = self._count = 0
        self._has_gradients = False
        self._guesses_dims = not parallel
        self._ids_shape: torch.Size | None = None
        self._unsaved_ids: Tensor | None = None

    def __enter__(self) -> "Dumper":
        if self._hooks:
            raise RuntimeError("this Dumper is already in use")
        self._directory.mkdir(parents=True, exist_ok=True)
        ranks = (parse_tags(file.name).get("rank") for file in self._directory.glob("*.pt"))
        if not self._count and str(self._rank) in ranks:
            raise FileExistsError(
                f"{self._directory} already holds dumps, which would mix with this run's; delete them, or "
                "name another directory"
            )
        self._hooks = ExitStack()
        # Hooks, since they run even where torch has compiled or fused the modules' code.
        keep = self._hooks.enter_context
        if self._model is not None:
            keep(self._model.register_forward_pre_hook(self._start_step, with_kwargs=True))
            self._note_precision(*_working_dtypes(self._model))
            for module in self._model, *self._model.children():  # the model's forward may enter autocast
                keep(module.register_forward_pre_hook(lambda *_: self._note_precision()))
        for name, module in self._modules.items():
            keep(module.register_forward_pre_hook(partial(self._save_inputs, name), with_kwargs=True))
            keep(module.register_forward_hook(partial(self._save_output, name)))
        self._awaiting_gradient = {name: own for name, own in self._parameters.items() if own.requires_grad}
        for name, parameter in self._awaiting_gradient.items():
            keep(parameter.register_post_accumulate_grad_hook(partial(self._save_gradient, name)))
        return self

    def __exit__(self, failure: object = None, *_: object) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.close()
        if failure is None:
            self._save_absent_gradients()
            self._warn_of_unrecorded()

    def step(self) -> None:
        """Start the next step. This is needed only without a model, whose calls would do so."""
        self._calls = max(self._calls, 1) + 1

    def dump(self, name: str, value: Any, /, *, dims: str | None = None, **tags: str | int) -> None:
        """Save one more value, in the step of the model's latest call.

        Args:
            name: The name by which it is paired with the other run's value.
            value: A tensor, a NumPy or JAX array, or a plain Python value. Of an output object, each tensor
                is saved as `name.field`.
            dims: The names of its axes, and how ranks split them, such as `"b s h[tp]"`.
            **tags: Further tags, such as `layer_id=3`, which keep values of one name apart.
        """
        if not self._hooks:
            raise RuntimeError("dump() belongs inside the Dumper's with block")
        if not isinstance(name, str):
            raise TypeError(f"dump() takes a name and then a value, but the name is a {type(name).__name__}")
        for key in tags:
            if key in _RESERVED_TAGS or _file_safe(key) != key or "=" in key:
                raise ValueError(f"{key!r} cannot be used as a tag")
        for own, part in split_value(name, value):
            fitting = dims if own == name or (dims and len(parse_dims(dims).axes) == part.ndim) else None
            guessed = self._guessed_dims("output.logits", part) if own == f"{name}.logits" else None
            self._dump(own, part, fitting or self._given_dims(own) or guessed, tags)

    def _dump(self, name: str, value: Any, dims: str | None, tags: Mapping[str, Any]) -> None:
        if dims and isinstance(value, Tensor) and len(parse_dims(dims).axes) != value.ndim:
            raise ValueError(f"{name}: dims {dims!r} do not fit shape {list(value.shape)}")
        step = max(self._calls - 1, 0)
        tags = {key: tag if type(tag) in (int, str) else str(tag) for key, tag in tags.items()}
        self._write(step, name, dims, tags, value)
        if self._hooks and self._gradients and isinstance(value, Tensor) and value.requires_grad:
            self._hooks.enter_context(
                value.register_hook(partial(self._write, step, GRADIENT_PREFIX + name, dims, tags))
            )

    def _start_step(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        ids = kwargs.get("input_ids", args[0] if args else None)
        ids = ids if isinstance(ids, Tensor) and not ids.is_floating_point() else None
        self._ids_shape = None if ids is None else ids.shape
        self._meta.pop(LENGTH_KEY, None)
        if isinstance(positions := kwargs.get("position_ids"), Tensor) and positions.numel():
            self._meta[LENGTH_KEY] = int(local_piece(positions)[0].max()) + 1
        # One of several ranks may see only a part of the batch.
        is_whole = self._guesses_dims and self._meta["world_size"] == 1
        self._unsaved_ids = None
        if is_whole and ids is not None and ids.ndim:
            self._unsaved_ids = local_piece(ids)[0].to("cpu", torch.int64, copy=True)

    def _note_precision(self, *dtypes: torch.dtype) -> None:
        """Keep the lowest so far, since a float32 tensor carries the rounding of what it was made from."""
        autocast = (
            torch.get_autocast_dtype(own) for own in ("cpu", "cuda") if torch.is_autocast_enabled(own)
        )
        seen = map(precision_of, (*dtypes, *autocast))
        self._meta[PRECISION_KEY] = least_precise([self._meta.get(PRECISION_KEY, "float32"), *seen])

    def _note_unrecorded(self, name: str, why: str) -> None:
        """Write a placeholder, so that the comparison knows. A cache needs none: the next step shows it."""
        self.unrecorded[shown_name(name)] = why
        if not why.endswith("Cache"):
            self._write(max(self._calls - 1, 0), name, None, {UNRECORDED_TAG: 1}, why)

    def _save_inputs(self, module: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for path, leaf in named_leaves(dict(enumerate(args)) | kwargs, "inputs") if self._inputs else ():
            if isinstance(leaf, Tensor):
                self._save(module, path, leaf)

    def _save_output(self, module: str, _: nn.Module, __: object, output: Any) -> None:
        for path, leaf in output_leaves(output):
            if isinstance(leaf, Tensor):
                self._save(module, path, leaf)
            else:
                self._note_unrecorded(HOOK_PREFIX + f"{module}.{path}".lstrip("."), type(leaf).__name__)

    def _save(self, module: str, path: str, tensor: Tensor) -> None:
        name = f"{HOOK_PREFIX}{module}.{path}" if module else HOOK_PREFIX + path
        self._dump(
            name, tensor, self._given_dims(name) or self._guessed_dims(path, tensor), _layer_tag(module)
        )

    def _save_gradient(self, name: str, parameter: Tensor) -> None:
        self._awaiting_gradient.pop(name, None)
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.detach()
        full_name = GRADIENT_PREFIX + PARAMETER_PREFIX + name
        self._dump(full_name, gradient, self._given_dims(full_name), _layer_tag(name))

    def _save_absent_gradients(self) -> None:
        """Backward never reached these parameters. Zeros fail where a missing file would only be a gap."""
        absent, self._awaiting_gradient = self._awaiting_gradient, {}
        if len(absent) < sum(parameter.requires_grad for parameter in self._parameters.values()):
            for name, parameter in absent.items():
                self._save_gradient(name, parameter)
        elif self._parameters:
            self._note_unrecorded(f"{GRADIENT_PREFIX}{PARAMETER_PREFIX}all", "no backward pass reached them")
        if self._gradients and not self._has_gradients:
            self._note_unrecorded(f"{GRADIENT_PREFIX}all", "no backward pass reached them")

    def _warn_of_unrecorded(self) -> None:
        lost = [f"{name} ({why})" for name, why in self.unrecorded.items() if not why.endswith("Cache")]
        if lost:
            warnings.warn(f"the Dumper could not record {some_of(lost)}", WeakCheckWarning, stacklevel=3)

    def _given_dims(self, name: str) -> str | None:
        return next((text for pattern, text in self._dims if pattern.search(name)), None)

    def _guessed_dims(self, path: str, tensor: Tensor) -> str | None:
        """Logits, and whatever has a vector for each input id."""
        last = "v" if path == "output.logits" else "h"
        if self._guesses_dims and (last == "v" or tensor.shape[:-1] == self._ids_shape):
            return {2: f"t {last}", 3: f"b s {last}"}.get(tensor.ndim)
        return None

    def _write(self, step: int, name: str, dims: str | None, tags: dict[str, str | int], value: Any) -> None:
        is_logits = name == f"{HOOK_PREFIX}output" and getattr(value, "shape", ())[-1:] == (self._vocab_size,)
        try:
            value, placed = local_piece(value)
        except InputError as error:
            self._note_unrecorded(name, str(error))
            return
        self._count += 1
        self._has_gradients |= name.startswith(GRADIENT_PREFIX)
        tags = {"step": step, "rank": self._rank, "dump_index": self._count, "name": name, **tags}
        filename = SEPARATOR.join(f"{key}={_file_safe(str(tag))}" for key, tag in tags.items()) + ".pt"
        if len(filename.encode()) > _MAX_FILENAME_BYTES:
            raise ValueError(f"{name}: with its tags the file name is over {_MAX_FILENAME_BYTES} bytes")
        if isinstance(value, Tensor):
            value = value.detach().to("cpu", copy=True)  # a view would drag its whole storage along
            if self._model is not None:
                self._note_precision(value.dtype)
        meta: dict[str, Any] = tags | self._meta | placed | ({"dims": dims} if dims else {})
        if is_logits:
            meta[LOGITS_KEY] = True  # not as the dim v, since the other run's dims may call that axis h
        if self._unsaved_ids is not None and name.startswith(HOOK_PREFIX) and UNRECORDED_TAG not in tags:
            # In the meta, since a dump of their own would need a partner in the other run.
            meta[INPUTS_KEY], self._unsaved_ids = self._unsaved_ids, None
        path = self._directory / filename
        with open(path, "xb") as file:
            try:
                torch.save({"value": value, "meta": meta}, file)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                path.unlink()
                raise TypeError(
                    f"{name}: a {type(value).__name__} cannot be saved ({reason(error)})"
                ) from error


def _selected_modules(model: nn.Module | None, pattern: str, is_needed: bool) -> dict[str, nn.Module]:
    if model is None:
        if pattern or is_needed:
            raise ValueError("modules, inputs and parameter_gradients need a model")
        return {}
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, or None to use dump() alone, not {type(model).__name__}"
        )
    modules = {name: module for name, module in model.named_modules() if re.search(pattern, name)}
    if not modules:
        raise ValueError(f"modules={pattern!r} is found in no module's name")
    return modules


def _working_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Those of its weights, and one with the digits of TF32 if its products are rounded to that."""
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cpu or parameter.is_cuda}
    rounded = (product_dtype(model, device) for device in devices)
    return {*(parameter.dtype for parameter in model.parameters()), *filter(None, rounded)}


def _vocab_size(model: nn.Module) -> int | None:
    """The rows of the largest embedding, unless hidden states could have that width too."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    size = max((table.num_embeddings for table in tables), default=None)
    return None if any(table.embedding_dim == size for table in tables) else size


def _layer_tag(name: str) -> dict[str, int]:
    layer = layer_in_name(name)
    return {} if layer is None else {"layer_id": layer}


def _file_safe(text: str) -> str:
    """`text` as it will read back from a file name, and as distinct as it was."""
    safe = re.sub(r"[/\\%\x00-\x1f]|_(?=__|$)", lambda match: f"%{ord(match[0]):02X}", text)
    if len(safe.encode()) <= _MAX_NAME_BYTES:
        return safe
    end = safe.encode()[-(_MAX_NAME_BYTES - 13) :].decode(errors="ignore")
    return f"{hashlib.sha256(text.encode()).hexdigest()[:12]}~{end}"
