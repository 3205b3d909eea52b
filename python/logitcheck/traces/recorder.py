"""Recording a model's calls. It only reads: the model gets back every tensor that it showed."""

import math
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from logitcheck.traces.choices import SELECTIONS, choice_in
from logitcheck.traces.copies import Copies
from logitcheck.traces.gradients import BoundaryGradients, nodes_behind
from logitcheck.traces.layout import Layout, layout_of, plain_layout
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.operations import OperationLog, Sources, results_of
from logitcheck.traces.ranks import Held, Spread, local_piece, local_tensor
from logitcheck.traces.recording import Call, Entry, Recording, Site, Step, Value
from logitcheck.traces.sketches import sketch
from logitcheck.traces.store import Store, same_bits
from logitcheck.traces.tf32 import product_dtype
from logitcheck.traces.usage import Usage
from logitcheck.traces.visibility import hides_operations
from logitcheck.traces.watching import Run, Watcher, version_of

READABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32)
_HALVES = (torch.bfloat16, torch.float16)


class _LastStored(NamedTuple):
    value: Value
    tensor: weakref.ref[Tensor]
    version: int
    storage: StorageWeakRef  # or a later storage could get its address, and be compared with it


class _SavedInput(NamedTuple):
    tensor: Tensor
    entry: Entry


class Recorder(Watcher):
    """`hooks` holds what it has put on tensors, and is to be closed after the last backward pass.

    With `operations`, it also logs what happens inside modules. `is_widened` says that the model runs in
    float32 in place of its own dtype. The gradients of `transposed` weights are sketched by columns.
    With `keeps_pieces`, each tensor is kept as it stands, so that it can be joined with other ranks'.
    """

    def __init__(
        self,
        store: Store,
        hooks: ExitStack,
        usage: Usage,
        *,
        gradients: bool = False,
        operations: bool = False,
        is_widened: bool = False,
        transposed: Collection[str] = (),
        keeps_pieces: bool = False,
    ) -> None:
        super().__init__(usage)
        self.recordings: list[Recording] = []
        self.sources: Sources = {}
        self._keeps_pieces, self._copies = keeps_pieces, Copies()
        self._store, self._hooks, self._transposed = store, hooks, transposed
        self._with_gradients, self._with_operations, self._is_widened = gradients, operations, is_widened
        self.cut_off_in: str | None = None  # the module behind which no tensor had a gradient any more
        self._frozen: list[str] = []
        self._in_backward: dict[Recording, int] = {}  # with the number of the backward pass

    @contextmanager
    def step(self, step: Step, arguments: Mapping[str | int, Any], model: nn.Module) -> Iterator[None]:
        """Encloses one call of the model, which ends with `finish`."""
        modes = [module.training for module in model.modules()]  # a wrapper's own says little
        self._recording = Recording(step, frozen=self._frozen, is_training=2 * sum(modes) > len(modes))
        tensors = chain(model.parameters(), (one for _, one in tensors_in(dict(arguments))))
        if (first := next(tensors, None)) is not None:
            self._recording.products = product_dtype(model, first.device)
        self._saved: dict[tuple[int, int], _LastStored] = {}  # by storage and offset
        self._copies.clear()  # a call that raised leaves some
        self._arguments: dict[Call, list[_SavedInput]] = {}
        self._choices: dict[Call, int] = {}
        self._log = OperationLog(self.sources) if self._with_operations else None
        is_differentiated = self._with_gradients and torch.is_grad_enabled()
        self._gradients = BoundaryGradients(self._hooks) if is_differentiated else None
        with self.model_call(model) as call:
            with DisableTorchFunction():
                self._begin(call, model)
                for slot, tensor in tensors_in(dict(arguments)):
                    self.visit(Site("", 0, "input", slot), call, tensor)
            with nullcontext() if hides_operations(model) else self:
                yield

    def finish(self, outputs: Mapping[str, Tensor]) -> None:
        call, recording = self.stack[0], self._recording
        with DisableTorchFunction():
            self._end(call)
            for slot, tensor in outputs.items():
                self.visit(Site("", 0, "output", slot), call, tensor)
            if self._gradients:
                self._gradients.attach(outputs.values())
                self._log_custom_backwards(outputs.values())
            if self._log:
                recording.operations, recording.samples = self._log.operations, self._log.samples()
        recording.unused = self.usage.unused if self.usage else ()
        self._saved, self._arguments = {}, {}
        self._copies.clear()
        self.recordings.append(recording)

    def watch_weights(self, weights: Mapping[str, Tensor]) -> list[Any]:
        """It returns the hooks' handles."""
        self._frozen = [name for name, weight in weights.items() if not weight.requires_grad]
        return [
            weight.register_hook(partial(self._keep_weight_gradient, name))
            for name, weight in weights.items()
            if weight.requires_grad
        ]

    def ignore_later_gradients(self) -> None:
        """The model is about to make a call that is not recorded."""
        self._in_backward.clear()

    def around(
        self, name: str, module: nn.Module, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if hides_operations(module) and _get_current_function_mode() is self:
            with _pop_mode_temporarily():
                return super().around(name, module, run, args, kwargs)
        return super().around(name, module, run, args, kwargs)

    def enter(
        self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._begin(call, module)
        return super().enter(call, module, args, kwargs)

    def leave(self, call: Call, output: Any) -> Any:
        self._end(call)
        super().leave(call, output)
        del self._arguments[call]
        return output

    def visit(self, site: Site, call: Call, tensor: Tensor) -> Tensor:
        if (entry := self._entry(site, call, tensor)) is None:
            return tensor
        self._recording.entries[site] = entry
        arguments = self._arguments[call]
        is_repeated = tensor.requires_grad and any(tensor is given for given, _ in arguments)
        if site.edge == "input":
            arguments.append(_SavedInput(tensor, entry))
        elif self._gradients and site.slot == "0" and tensor.is_floating_point() and not tensor.requires_grad:
            call.is_detaching = torch.is_grad_enabled() and any(given.requires_grad for given, _ in arguments)
        if tensor.requires_grad:
            self.cut_off_in = ""
        elif call.is_detaching and self.cut_off_in == "":
            self.cut_off_in = call.module
        if self._gradients and tensor.requires_grad and not (is_repeated and call.caller):
            watch = self._gradients.of_input if site.edge == "input" else self._gradients.of_output
            watch(call, tensor, partial(self._keep_gradient, self._recording, entry))
        return tensor

    def operation(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if self._is_widened or self._log or function in SELECTIONS:
            with DisableTorchFunction():
                self._note_operation(function, args, kwargs, result)
        return result

    def _note_operation(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        call = self.stack[-1]
        if self._is_widened and isinstance(result, Tensor) and result.dtype in _HALVES:
            call.is_rounding = True
        if self._log and (results := results_of(function, args, result)):
            self._log.add(call, args, kwargs, results)
        if function in SELECTIONS and (choice := choice_in(function, args, kwargs, result)) is not None:
            self._choices[call] = self._choices.get(call, -1) + 1
            site = Site(call.module, call.repeat, "choice", str(self._choices[call]))
            if entry := self._entry(site, call, choice):
                self._recording.entries[site] = entry

    def _begin(self, call: Call, module: nn.Module) -> None:
        self._recording.calls.append(call)
        self._arguments[call] = []
        if self._log:
            call.lines = self._log.lines() if call.caller else ()
            call.body = self._log.start_of(getattr(module, "forward", None))
        if self._gradients:
            self._gradients.begin(call)

    def _end(self, call: Call) -> None:
        if self._gradients:
            self._gradients.end(call)
        # By value, since a kernel that is not torch's leaves no other sign of having written.
        for tensor, given in self._arguments[call]:
            if (copy := self._copies.current(tensor)) and copy.value is given.value:
                continue
            now = self._entry(given.site._replace(edge="overwritten"), call, tensor, given.value)
            if now and now.value is not given.value:
                self._recording.entries[now.site] = now

    def _entry(self, site: Site, call: Call, tensor: Tensor, before: Value | None = None) -> Entry | None:
        """`before` is what the tensor held when the call began."""
        if before is None and site.module and (copy := self._copies.current(tensor)):
            value, shape = copy.value, copy.shape
        elif found := self._value(site, call, tensor, before):
            value, shape = found, tuple(tensor.shape)
        else:
            return None
        return Entry(site, call, value, shape, self._log.maker_of(tensor) if self._log else None)

    def _value(self, site: Site, call: Call, tensor: Tensor, before: Value | None) -> Value | None:
        """An earlier value if the tensor still holds it, or else a new one. None if it is not recorded."""
        is_weight = type(tensor) is not Tensor and isinstance(tensor, nn.Parameter) and call.caller
        if is_weight or tensor.dtype not in READABLE_DTYPES or tensor.is_nested or tensor.is_sparse:
            return None
        shape = tensor.shape
        layout, (piece, spread) = self._layout(self._recording, site, shape), local_piece(tensor)
        if layout is None or piece is None:
            return None
        if torch.is_autocast_enabled(device := "cpu" if piece.is_cpu else piece.device.type):
            self._recording.autocast = torch.get_autocast_dtype(device)
        storage = piece.untyped_storage()
        saved = self._saved.get(key := (storage._cdata, int(piece.storage_offset())))
        value = None
        if saved and self._store.is_full:  # nothing is left to compare with, but the count should be near
            value = saved.value if saved.tensor() is not None and saved.version == version_of(piece) else None
        elif saved or before:
            earlier = (one for one in (before, saved and saved.value) if one and one.spread == spread)
            value = next((one for one in earlier if _holds(one, piece, layout)), None)
        if value is None:
            value = self._stored(piece, layout, shape, spread)
            self._saved[key] = _LastStored(
                value, weakref.ref(piece), version_of(piece), StorageWeakRef(storage)
            )
            if not spread and _has_nan_in_padding(piece, layout):
                site.maker(call).has_nan_in_padding = True
        # The model's own edges also hold masks, which its modules' do not.
        if site.module and piece is tensor and not self._store.is_full:
            self._copies.add(tensor, layout, value)
        return value

    def _layout(self, recording: Recording, site: Site, shape: torch.Size) -> Layout | None:
        layout = layout_of(shape, recording.step.grid)
        return plain_layout(shape) if layout is None and not site.module and shape.numel() else layout

    def _stored(self, piece: Tensor, layout: Layout, shape: torch.Size, spread: Spread | None) -> Value:
        described = layout.shape_of_rows(shape), piece.dtype, layout.grid is not None
        if not self._keeps_pieces:
            return Value(*described, self._store.put(layout.rows(piece)))
        held = Held(self._store.put(piece.detach()), tuple(piece.shape), piece.dtype)
        return Value(*described, lambda: layout.rows(held.load()), held, spread)

    def _keep_gradient(
        self, recording: Recording, forward: Entry, gradient: Tensor, spread: Spread | None
    ) -> None:
        shape = torch.Size(forward.shape) if spread else gradient.shape
        site = forward.site.gradient
        if site in recording.entries:
            recording.obstacle = "backward ran twice on one call"
        layout = self._layout(recording, site, shape)
        if forward.call.caller is None and site.edge == "output":
            self._in_backward[recording] = number = torch._C._current_graph_task_id()
            together = [one for one, other in self._in_backward.items() if other == number]
            for one in together:  # a weight's gradient over several calls is none's own
                one.has_weight_gradients = len(together) == 1
            layout = plain_layout(shape)  # the reference's backward pass starts from all of it
        if layout:
            value = self._stored(gradient, layout, shape, spread)
            recording.entries[site] = Entry(site, forward.call, value, tuple(shape))

    def _keep_weight_gradient(self, name: str, gradient: Tensor | None) -> None:
        recording = max(self._in_backward, key=self._in_backward.__getitem__, default=None)
        if gradient is None or recording is None:
            return
        site = Site(name, 0, "weight", "", True)
        with DisableTorchFunction():
            rows = sketch(local_tensor(gradient), name in self._transposed).view(1, -1)
            if earlier := recording.entries.get(site):  # reentrant checkpointing delivers it in parts
                rows += earlier.value.load()
            value = Value((1, rows.shape[1]), rows.dtype, False, self._store.put(rows))
            recording.entries[site] = Entry(site, recording.calls[0], value)

    def _log_custom_backwards(self, outputs: Collection[Tensor]) -> None:
        for node in nodes_behind(outputs) if self._log else ():
            if kernel := getattr(node, "_forward_cls", None):
                assert self._log and self._gradients  # noqa: PT018
                callers = (
                    call for call in reversed(self._recording.calls) if self._gradients.made(call, node)
                )
                if call := next(callers, None):
                    self._log.add_backward(call, kernel.backward)


def _holds(value: Value, piece: Tensor, layout: Layout) -> bool:
    if held := value.piece:
        if held.shape == piece.shape or value.spread:
            return same_bits(held.load(), piece)
        if not same_bits(held.load().flatten(), piece.flatten()):
            return False
    if value.shape != layout.shape_of_rows(piece.shape) or value.dtype != piece.dtype:
        return False
    return same_bits(value.load(), layout.rows(piece))


def _has_nan_in_padding(tensor: Tensor, layout: Layout) -> bool:
    """And nowhere else. The sum is a quick first look."""
    if not (layout.grid and layout.grid.judged is not None and math.isnan(tensor.detach().sum())):
        return False
    return bool(tensor.isnan().any() and not layout.rows(tensor).isnan().any())
