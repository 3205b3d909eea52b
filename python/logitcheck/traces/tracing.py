"""`logitcheck.trace`: recording the calls that a user's own code makes."""

import inspect
import os
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from logitcheck.errors import InputError
from logitcheck.traces.facts import facts_of
from logitcheck.traces.file import Contents, can_store, is_trace_file, write_trace
from logitcheck.traces.layout import grid_of
from logitcheck.traces.nested import leaves, members_of, tensors_in
from logitcheck.traces.operations import sample_of
from logitcheck.traces.outputs import CACHE_NAMES, cache_in, has_labels, named_parts, output_tensors
from logitcheck.traces.ranks import local_piece, own_rank
from logitcheck.traces.recorder import Recorder
from logitcheck.traces.recording import Step
from logitcheck.traces.step import RankStep
from logitcheck.traces.store import ACTIVATION_LIMIT, ACTIVATION_MEMORY, Store
from logitcheck.traces.trace import SUFFIX, rank_file
from logitcheck.traces.training import WeightWatcher
from logitcheck.traces.usage import Usage
from logitcheck.traces.visibility import visible_modules, weights_of
from logitcheck.traces.watching import Run, intercepted, is_in_backward, random_state, version_of


@contextmanager
def trace(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    source: bool = True,
    weights: bool = True,
    activation_memory: int = ACTIVATION_MEMORY,
    activation_limit: int = ACTIVATION_LIMIT,
) -> Iterator[None]:
    """Record each call of `model` in the block, and its backward pass if that runs there. No value changes.

    Args:
        model: The model to record. Call it as `model(...)`, and not as `model.forward(...)`.
        path: A folder, in which each rank writes its own file when the block ends; or, for one process, a
            name that ends in `.safetensors`. An earlier trace is replaced, and nothing else is.
        source: Also keep the lines of code that ran, so that a check can name the faulty ones.
        weights: If a backward pass runs, also keep the weights and gradients, which `check_step` needs.
        activation_memory: How many bytes of activations wait in memory. The rest go to a temporary file.
        activation_limit: The most bytes that are kept. Past it, the block ends with an `InputError`.

    Raises:
        InputError: The path holds something else than a trace, or the block never called the model.

    Examples:
        >>> import copy
        >>> reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> port = copy.deepcopy(reference)
        >>> port[1].approximate = "tanh"
        >>> with lc.trace(port, "run"):
        ...     output = port(torch.randn(4, 8))
        >>> lc.check_model(lc.Trace.load("run"), reference).module
        '1'
    """
    rank, ranks = own_rank()
    is_one_file = Path(path).suffix == SUFFIX
    if is_one_file and ranks > 1:
        raise InputError(f"{path}: {ranks} ranks cannot write one file; give a folder")
    file = Path(path) if is_one_file else rank_file(Path(path), rank)
    if file.parent.is_file() or (file.exists() and not (file.is_file() and is_trace_file(file))):
        raise InputError(
            f"{file if file.exists() else file.parent}: this is no trace, and would be overwritten"
        )
    tracer = Tracer(model, Store(activation_memory, activation_limit), source=source, weights=weights)
    with tracer.recording():
        yield
    write_trace(file, tracer.contents(), rank, ranks)


class Tracer:
    """Turns each call of the model into a step that a reference can repeat."""

    def __init__(self, model: nn.Module, store: Store, *, source: bool, weights: bool) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self._model, self._store, self._hooks = model, store, ExitStack()
        self._recorder = recorder = Recorder(
            store, self._hooks, Usage(model), gradients=True, operations=source, keeps_pieces=True
        )
        self.step = RankStep(own_rank()[0], facts_of(model), recorder.recordings)
        self.watcher = (
            WeightWatcher(model, self.step, Store(0), lambda: bool(recorder.stack)) if weights else None
        )
        self._skipped, self._settings = 0, self.step.facts.settings
        self._weights = list(weights_of(model).values())
        self._names = dict(enumerate(_parameters(model)))
        self._state: list[Any] | None = None
        self._cache: Any = None
        self._held: list[tuple[int, int]] = []
        self._past = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._hooks:
            for handle in self._recorder.watch_weights(weights_of(self._model)):
                self._hooks.enter_context(handle)
            with (
                intercepted(visible_modules(self._model), self._around_part),
                intercepted({"": self._model}, self._around),
                intercepted({"": self._model}, self._without_watcher),
                self.watcher.watching() if self.watcher else nullcontext(),
            ):
                yield
        self._store.check()

    def keep_weights(self) -> None:
        """Also if no backward pass has run."""
        assert self.watcher is not None
        self.watcher.start()

    def contents(self) -> Contents:
        recordings, is_step = self._recorder.recordings, bool(self.step.weights)
        if not any(is_step or not one.is_partial for one in recordings):
            raise InputError(
                "the model was not called; write model(...) and not model.forward(...), or if it is "
                "a wrapper that hands `generate` on, trace the model inside it"
            )
        remarks = [f"{self._skipped} later calls were not recorded, since the weights had changed."]
        steps = [self.step] * is_step
        return Contents(recordings, self.step.facts, self._recorder.sources, remarks[: self._skipped], steps)

    def _around_part(
        self, name: str, module: nn.Module, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A step may call the model's parts one by one, as a pipeline does."""
        recorder = self._recorder
        if recorder.stack or is_in_backward() or not torch.is_grad_enabled() or not self._may_record():
            return recorder.around(name, module, run, args, kwargs)
        arguments: dict[str | int, Any] = dict([*enumerate(args), *kwargs.items()])
        copies = tree_map_only(Tensor, _copy, arguments)
        step = Step({key: value for key, value in copies.items() if can_store(value)})
        with self._noting_randomness(), recorder.step(step, {}, self._model):
            output = recorder.around(name, module, run, args, kwargs)
            recorder.finish(dict(tensors_in(output)))
        recorder.recordings[-1].is_partial = True
        return output

    def _without_watcher(self, _: str, model: nn.Module, run: Run, args: Any, kwargs: Any) -> Any:
        """It has nothing to see in the model, and would keep torch's fused modules off their fast path."""
        is_watching = self.watcher is not None and _get_current_function_mode() is self.watcher
        with _pop_mode_temporarily() if is_watching else nullcontext():
            return run(*args, **kwargs)

    def _may_record(self) -> bool:
        """Only until the weights change."""
        if self.watcher:
            self.watcher.before_call()
        is_over = self._skipped or (self.watcher and self.watcher.is_over)
        if not is_over and self._state in (None, self._state_of_weights()):
            return True
        if self.watcher:
            self.watcher.finish()
        self._recorder.ignore_later_gradients()
        return False

    @contextmanager
    def _noting_randomness(self) -> Iterator[None]:
        before = random_state(self._model.parameters())
        yield
        last = self._recorder.recordings[-1]
        last.is_random = last.is_training and random_state(self._model.parameters()) != before

    def _around(
        self, _: str, model: nn.Module, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recorder = self._recorder
        if recorder.stack or is_in_backward():
            return run(*args, **kwargs)
        if not self._may_record():
            self._skipped += 1
            return run(*args, **kwargs)
        given: dict[str | int, Any] = dict([*enumerate(args), *kwargs.items()])
        cache_keys = [key for key in given if self._names.get(key, key) in CACHE_NAMES]  # type: ignore[arg-type]
        cache = next((given[key] for key in cache_keys if given[key] is not None), None)
        arguments = {key: value for key, value in given.items() if key not in cache_keys}
        step, obstacle = self._described(arguments, cache)
        with self._noting_randomness(), recorder.step(step, arguments, model):
            output = run(*args, **kwargs)
            takes_cache = any(name in CACHE_NAMES for name in self._names.values())
            parts = named_parts(output, has_cache=takes_cache, has_loss=has_labels(kwargs))
            recorder.finish(output_tensors(parts))
        if recorder.recordings[-1].is_random:
            obstacle = "the model drew random numbers, as dropout does; record it in eval mode"
        recorder.recordings[-1].obstacle = obstacle
        self._cache = cache_in(parts)
        self._held = _contents(self._cache)
        self._past = step.grid.past + step.grid.places.shape[1] if step.grid else 0
        self._state = self._state_of_weights()
        return output

    def _state_of_weights(self) -> list[Any]:
        """With some values, since a fused optimizer and a write to `.data` leave the versions as they are."""
        samples = [sample_of(weight).cpu() for weight in self._weights[:: len(self._weights) // 64 + 1]]
        values = torch.cat(samples).view(torch.int32).tolist() if samples else []
        return [*map(version_of, self._weights), *values]

    def _described(self, arguments: dict[str | int, Any], cache: Any) -> tuple[Step, str]:
        copies = tree_map_only(Tensor, _copy, arguments)
        unstorable = [key for key, value in copies.items() if not can_store(value)]
        obstacle = (
            f"the argument {unstorable[0]} is an object, which a trace cannot hold" if unstorable else ""
        )
        is_continued = cache is not None and cache is self._cache
        if is_continued:
            last = self._recorder.recordings[-1]
            last.step = replace(last.step, use_cache=True)
            if _contents(cache) != self._held:
                obstacle = "its cache was changed since the call before, as beam search does"
        elif getattr(cache, "is_compileable", False):
            obstacle = "its cache has a fixed size, which the reference's lacks; record with a dynamic one"
        elif cache is not None and _is_filled(cache):
            obstacle = "its cache was filled by a call that is not in the trace"
        copies = {key: value for key, value in copies.items() if key not in unstorable}
        named = {self._names.get(key, key): value for key, value in copies.items()}  # type: ignore[arg-type]
        grid = grid_of(named, self._settings, self._past if is_continued else 0)
        return Step(copies, grid, use_cache=cache is not None, is_continued=is_continued), obstacle


def _copy(tensor: Tensor) -> Any:
    piece, spread = local_piece(tensor)
    if piece is None or spread:
        return tensor
    with torch.inference_mode(False):
        return piece.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _contents(cache: Any) -> list[tuple[int, int]]:
    """It changes when a tensor of the cache is replaced or written to."""

    def opened(value: Any) -> dict[Any, Any] | None:
        is_part = hasattr(value, "reorder_cache") and not isinstance(value, nn.Module)
        return vars(value) if is_part else members_of(value)

    return [(id(one), version_of(one)) for _, one in leaves(cache, opened=opened) if isinstance(one, Tensor)]


def _is_filled(cache: Any) -> bool:
    if hasattr(cache, "get_seq_length"):
        return bool(cache.get_seq_length())
    return isinstance(cache, Sized) and any(cache)  # type: ignore[arg-type]


def _parameters(model: nn.Module) -> list[str]:
    inner = getattr(model, "_orig_mod", model)
    return (
        [] if isinstance(inner, torch.jit.ScriptModule) else list(inspect.signature(inner.forward).parameters)
    )
