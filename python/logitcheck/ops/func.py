"""The operators under `torch.func`'s grad, jvp and vmap, and under forward mode.

Those hand out wrapped tensors, which no kernel can read. An autograd function is given the plain ones, so
the values and each derivative are one such function. Ordinary calls skip this file, and its cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.tracing import flatten, unflatten

Values = Callable[[Operands, Tensor | None], Sequence[Tensor]]
Tangents = Callable[[Operands, Tensor | None, Sequence[Tensor]], Sequence[Tensor]]


@torch._disable_dynamo
def transformed(
    values: Values, tangents: Tangents, sides: Operands, ids: Tensor | None = None
) -> list[Tensor]:
    """`values(sides, ids)`, which autograd can differentiate. `tangents` gives those of its floats."""
    tensors, row_temperatures, *description = flatten(sides)
    has_head = any(side.head_dtype is not None for side in sides)
    job = _Job(values, tangents, description, len(tensors), has_head)
    return list(_Values.apply(job, job.run, *tensors, *row_temperatures, ids))


@dataclass(frozen=True)
class _Job:
    """Its inputs are the sides' tensors, then each side's temperatures, then the ids."""

    values: Values
    tangents: Tangents
    description: list[Any]
    tensor_count: int
    has_head: bool

    def unpack(self, inputs: Sequence[Any]) -> tuple[list[Operand], Tensor | None]:
        *temperatures, ids = (
            None if each is None else each.contiguous() for each in inputs[self.tensor_count :]
        )
        return unflatten(inputs[: self.tensor_count], temperatures, *self.description), ids

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        return self.values(*self.unpack(inputs))

    def pull_back(self, needed: Sequence[bool], *both: Any) -> Sequence[Tensor]:
        inputs, upstream = both[: len(needed)], both[len(needed) :]
        with torch.enable_grad():
            inputs = tuple(
                each if each is None else each.detach().requires_grad_(flag)
                for each, flag in zip(inputs, needed, strict=True)
            )
            results = self.run(*inputs)
        used = [index for index, each in enumerate(upstream) if each is not None]
        leaves = [each for each, flag in zip(inputs, needed, strict=True) if flag]
        return torch.autograd.grad([results[i] for i in used], leaves, [upstream[i] for i in used])

    def push_forward(self, *both: Any) -> Sequence[Tensor]:
        inputs, given = both[: -self.tensor_count], both[-self.tensor_count :]
        tangents = [torch.zeros_like(x) if t is None else t for x, t in zip(inputs, given, strict=False)]
        return self.tangents(*self.unpack(inputs), tangents)


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(job: _Job, function: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(function(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("logitcheck has no second derivatives")

    jvp = backward

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        return _mapped(_Derivative.apply, info.batch_size, axes[2:], *arguments)


class _Values(_Derivative):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.job, _, *tensors = inputs
        ctx.is_float = [each.is_floating_point() for each in output]
        ctx.mark_non_differentiable(*(each for each in output if not each.is_floating_point()))
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        needed = ctx.needs_input_grad[2:]
        pull_back = partial(ctx.job.pull_back, needed)
        rest = iter(_Derivative.apply(ctx.job, pull_back, *ctx.saved_tensors, *upstream))
        return None, None, *(next(rest) if flag else None for flag in needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        job, tangents = ctx.job, tangents[2:]
        if any(each is not None for each in tangents[job.tensor_count :]):
            raise ValueError("temperature gets no derivative; detach it, or divide the logits by it yourself")
        rest = iter(
            _Derivative.apply(job, job.push_forward, *ctx.saved_tensors, *tangents[: job.tensor_count])
        )
        return tuple(next(rest) if is_float else None for is_float in ctx.is_float)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        return _mapped(_Values.apply, info.batch_size, axes[2:], *arguments)


def _mapped(apply: Callable[..., Any], size: int, axes: Any, job: _Job, function: Any, *inputs: Any) -> Any:
    """The batch becomes a leading axis. A weight has none, so a head takes one member at a time."""
    batched = [
        each if each is None else each.expand(size, *each.shape) if axis is None else each.movedim(axis, 0)
        for each, axis in zip(inputs, axes, strict=True)
    ]
    if not job.has_head:
        return apply(job, function, *batched), 0
    members = [
        apply(job, function, *(each if each is None else each[i] for each in batched)) for i in range(size)
    ]
    return tuple(torch.stack(results) for results in zip(*members, strict=True)), 0
