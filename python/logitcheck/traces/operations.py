"""A log of the operations inside modules: where each stands in the source, and a sample of its result."""

import inspect
import linecache
import os
import sys
import weakref
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from logitcheck.traces.recording import Call, Line, Operation

Sources = dict[tuple[str, int], dict[int, str]]  # for a file and a function's first line, its lines of code

SAMPLE_SIZE = 128
_LARGEST_SORTED = 1 << 18
_PRIME = 2654435761
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), package, "")
    for package in ("traces", "runners", "replay")
)
_HANDS_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class OperationLog:
    """With `is_sorted_too`, each sample is followed by one of the sorted values, which no layout changes."""

    def __init__(self, sources: Sources, *, is_sorted_too: bool = False) -> None:
        self._is_sorted_too = is_sorted_too
        self.operations: list[Operation] = []
        self._samples: list[Tensor] = []
        self._sources = sources
        self._makers: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def add(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]) -> None:
        makers = map(self.maker_of, tensors_among((*args, *kwargs.values())))
        inputs, lines = tuple(maker for maker in makers if maker is not None), self.lines()
        for result in results:
            is_written = any(result is one for one in args)  # then so is the tensor that it is a view of
            for tensor in [result, *([result._base] if is_written and result._base is not None else [])]:
                self._makers[id(tensor)] = weakref.ref(tensor), len(self.operations)
            self.append(Operation(call, lines, inputs, result.numel()), result)

    def append(self, operation: Operation, result: Tensor) -> None:
        self.operations.append(operation)
        sample = sample_of(result)
        if self._is_sorted_too:
            is_sortable = result.numel() <= _LARGEST_SORTED and not sample.isnan().all()
            ordered = sample_of(result.detach().flatten().float().sort().values) if is_sortable else sample
            sample = torch.cat([sample, ordered])
        self._samples.append(sample)

    def add_backward(self, call: Call, function: Any) -> None:
        if line := self.start_of(function):
            self.append(Operation(call, (line,), (), 0), torch.zeros(0, device="cpu"))

    def maker_of(self, tensor: Tensor) -> int | None:
        held, index = self._makers.get(id(tensor), (None, None))
        return index if held is not None and held() is tensor else None

    def samples(self) -> Tensor | None:
        return torch.stack([sample.cpu() for sample in self._samples]) if self._samples else None

    def start_of(self, function: Any) -> Line | None:
        code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
        is_users = code is not None and not code.co_filename.startswith((_TORCH, *_OURS))
        return self.line(code, code.co_firstlineno) if code and is_users else None

    def lines(self) -> tuple[Line, ...]:
        """Where the model's code stands now, from the innermost function up to the running module's."""
        frames = [frame for frame in _model_frames() if not frame.f_code.co_filename.startswith(_TORCH)]
        telling = [frame for frame in frames if not _is_decorator(frame.f_code)] or frames[:1]
        return tuple(self.line(frame.f_code, frame.f_lineno) for frame in telling)

    def line(self, code: CodeType, number: int) -> Line:
        file, start = code.co_filename, code.co_firstlineno
        if (file, start) not in self._sources:
            numbers = sorted({line for *_, line in code.co_lines() if line} | {start})
            self._sources[file, start] = {line: linecache.getline(file, line).strip() for line in numbers}
        return Line(file, number, start)


def results_of(function: Any, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    made = [args[0]] if function is Tensor.__setitem__ else tensors_among([result])
    return [tensor for tensor in made if tensor.layout == torch.strided and not tensor.is_nested]


def sample_of(tensor: Tensor) -> Tensor:
    """A few elements, at places that depend on their number alone. NaN if it cannot be read."""
    is_readable = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized
    if not (is_readable and tensor.numel() and (tensor.itemsize > 1 or not tensor.is_floating_point())):
        return torch.full((SAMPLE_SIZE,), torch.nan, dtype=torch.float32, device="cpu")
    values = tensor.detach().take(_sampled_places(tensor.numel(), tensor.device))
    return (values.real + values.imag if values.is_complex() else values).float()


@lru_cache(maxsize=256)
def _sampled_places(size: int, device: torch.device) -> Tensor:
    return torch.tensor([index * _PRIME % size for index in range(SAMPLE_SIZE)], device=device)


def tensors_among(values: Any) -> list[Tensor]:
    """Operations take and return tensors alone or in flat lists."""
    flat = (item for value in values for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def _model_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    is_inside = False
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            is_inside = True
            yield frame
        elif is_inside and frame.f_code.co_name != "__torch_function__":
            return
        frame = frame.f_back


def _is_decorator(code: CodeType) -> bool:
    return code.co_flags & _HANDS_ON == _HANDS_ON and code.co_argcount <= 1 and code.co_name != "forward"
