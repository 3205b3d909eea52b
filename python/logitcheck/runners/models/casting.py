"""Running a model in another dtype without a second copy of it.

A weight holds its cast values only while its module runs. In between it is a placeholder of the right shape
and dtype, and an operation that meets one, as when a module reads its child's weight, has it filled first.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from logitcheck.traces.usage import METADATA
from logitcheck.traces.watching import Run, intercepted, version_of

# Of a larger matrix, as a vocabulary's is, only so many elements are cast at once if no gradient is needed.
_AT_ONCE = 1 << 21
_IN_PIECES = (nn.Linear.forward, nn.Embedding.forward)


class Cast(NamedTuple):
    """`source`, rounded to the dtype `through`, held in `dtype`, and multiplied by `factor`."""

    source: Tensor
    through: torch.dtype
    dtype: torch.dtype
    factor: float = 1.0

    @property
    def is_source(self) -> bool:
        return self.source.dtype == self.through == self.dtype and self.factor == 1

    def values(self) -> Tensor:
        values = self.source.to(self.through).to(self.dtype)
        return values if self.factor == 1 else values * self.factor


class _Saved(NamedTuple):
    """How to make again a view of a cast weight that autograd wants to keep."""

    weight: Tensor
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class Casting(TorchFunctionMode):
    def __init__(self, model: nn.Module, casts: Mapping[Tensor, Cast]) -> None:
        super().__init__()
        self._model = model
        self._casts = {
            tensor: cast._replace(source=cast.source.data)
            for tensor, cast in casts.items()
            if not (cast.source is tensor and cast.is_source)
        }
        self._idle: dict[int, Tensor] = {}
        self._placeholders: dict[Tensor, Tensor] = {}
        self._filled: list[list[tuple[Tensor, int]]] = [[]]  # for each running module, with their versions
        self._by_address: dict[int, Tensor] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for tensor, cast in self._casts.items():
                undo.enter_context(lent(tensor))
                # Buffers may be written to, and vectors are too small to matter.
                is_large = isinstance(tensor, nn.Parameter) and tensor.ndim > 1
                if is_large and not cast.is_source:
                    nan = torch.full((), torch.nan, dtype=cast.dtype, device=tensor.device)
                    self._placeholders[tensor], self._idle[id(tensor)] = nan.expand(tensor.shape), tensor
                    give_data(tensor, self._placeholders[tensor])
                else:
                    give_data(tensor, self._values(tensor))
            if self._placeholders:
                undo.enter_context(intercepted(dict(self._model.named_modules()), self._around))
                undo.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
                undo.enter_context(self)
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (linear, embedding) and len(args) > 1 and self._is_read_in_pieces(args[1]):
            with DisableTorchFunction():
                if (result := self._in_pieces(function, args, kwargs or {})) is not None:
                    return result
        for value in (*args, *kwargs.values()) if kwargs else args:
            for item in value if type(value) in (list, tuple) else (value,):
                if id(item) in self._idle and function not in METADATA:
                    self._fill(item)
        # Checkpointing runs the model's code again in backward, and calling `function` would leave this mode.
        if function is torch.autograd.backward and kwargs["grad_tensors"] and not kwargs["inputs"]:
            with self:
                return torch.autograd.graph._engine_run_backward(
                    tuple(args[0]), tuple(kwargs["grad_tensors"]), False, False, (), True, True
                )
        return function(*args, **kwargs or {})

    def _around(self, _: str, module: nn.Module, run: Run, args: Any, kwargs: dict[str, Any]) -> Any:
        self._filled.append([])
        try:
            for weight in module._parameters.values():  # now, since a custom kernel's read goes unseen
                is_plain = getattr(module.forward, "__func__", None) in _IN_PIECES
                if id(weight) in self._idle and not (is_plain and self._is_read_in_pieces(weight)):
                    self._fill(self._idle[id(weight)])
            return run(*args, **kwargs)
        finally:
            for filled in self._filled.pop():
                self._release(*filled)

    def _is_read_in_pieces(self, weight: Any) -> bool:
        return (
            id(weight) in self._idle and not torch.is_grad_enabled() and weight.shape.numel() > 4 * _AT_ONCE
        )

    def _in_pieces(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        given, weight, *others = args
        cast = self._casts[weight]
        if cast.source.device != weight.device:
            return None
        if function is embedding:
            is_renormed = kwargs.get("max_norm") or any(others[1:2])  # which writes to the table
            return None if is_renormed else cast._replace(source=embedding(given, cast.source)).values()
        if kwargs or any(one is not None for one in others):
            return None
        pieces = cast.source.split(max(_AT_ONCE // weight.shape[1], 1))
        return torch.cat([linear(given, cast._replace(source=piece).values()) for piece in pieces], -1)

    def _fill(self, weight: Tensor) -> None:
        with DisableTorchFunction():
            give_data(weight, self._values(weight))
            del self._idle[id(weight)]
            self._by_address[weight.untyped_storage()._cdata] = weight
            self._filled[-1].append((weight, version_of(weight)))

    def _release(self, weight: Tensor, version: int) -> None:
        with DisableTorchFunction():
            self._by_address.pop(weight.untyped_storage()._cdata, None)
            if version_of(weight) == version:  # what the model wrote must last
                give_data(weight, self._placeholders[weight])
                self._idle[id(weight)] = weight

    def _values(self, tensor: Tensor) -> Tensor:
        return self._casts[tensor].values().to(tensor.device)

    def _pack(self, tensor: Tensor) -> Tensor | _Saved:
        """Saves how to make a cast weight, so that the graph does not hold them all until backward."""
        with DisableTorchFunction():
            if id(tensor) in self._idle:
                self._fill(tensor)
            is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if (
                weight := self._by_address.get(tensor.untyped_storage()._cdata) if is_dense else None
            ) is None:
                return tensor.detach()
            return _Saved(weight, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _unpack(self, saved: Tensor | _Saved) -> Tensor:
        with DisableTorchFunction():
            return self._values(saved.weight).as_strided(*saved[1:]) if isinstance(saved, _Saved) else saved


def is_cast_with_weights(name: str, buffer: Tensor) -> bool:
    """Tables and a batch norm's statistics need the weights' dtype. Rotary frequencies keep theirs."""
    return buffer.ndim > 1 or name.endswith(("running_mean", "running_var"))


def copy_of(tensor: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """With the same strides, also those of a slice, which a kernel may get wrong."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.to(device, dtype, copy=True)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    room = tensor.new_zeros(extent, device=device, dtype=dtype)
    return room.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@contextmanager
def lent(tensor: Tensor) -> Iterator[None]:
    """In the block the tensor may be given other data.

    Data of another dtype would drop its gradient accumulator, on which DistributedDataParallel keeps its
    hooks. So if anything holds on to the tensor, its implementation is parked in a stand-in.
    """
    with ExitStack() as undo:
        if type(tensor) is nn.Parameter and tensor.requires_grad and tensor._use_count() > 1:
            _swap(tensor, stand_in := nn.Parameter(tensor.detach()))
            undo.callback(_swap, tensor, stand_in)
        else:
            undo.callback(give_data, tensor, tensor.data)
        yield


def _swap(weight: Tensor, stand_in: Tensor) -> None:
    torch._C._swap_tensor_impl(weight, stand_in)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(weight, hooks) is not None:
            setattr(weight, hooks, getattr(weight, hooks))  # which attaches them anew


def give_data(tensor: Tensor, data: Tensor) -> None:
    if not (tensor.is_inference() or data.is_inference()):
        tensor.data = data
        return
    with torch.inference_mode(tensor.is_inference()):  # neither kind can hold the other's data
        tensor.data = data if data.is_inference() == tensor.is_inference() else data.clone()
