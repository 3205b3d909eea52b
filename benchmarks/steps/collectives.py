"""Collectives with a backward pass of one's choice, and the reductions of a hand-written step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .model import MAX_NORM

Move = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forwards: Move, backwards: Move) -> Tensor:
        ctx.backwards = backwards
        return forwards(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.backwards(gradient), None, None


def paired(x: Tensor, forwards: Move, backwards: Move) -> Tensor:
    return _Paired.apply(x, forwards, backwards)


class Axis:
    """The moves along one axis of ranks. Sequences are cut along their second dimension."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def keep(self, x: Tensor) -> Tensor:
        return x.clone()

    def add(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, op, self.group)
        return x

    def split(self, x: Tensor) -> Tensor:
        return x.chunk(self.size, 1)[self.rank].clone()

    def gather(self, x: Tensor) -> Tensor:
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), self.group)
        return torch.cat(parts, 1)

    def add_and_split(self, x: Tensor) -> Tensor:
        return self.split(self.add(x))

    def exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, self.group)
        return out

    def add_gradients(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            dist.all_reduce(weight.grad, group=self.group)

    def clip(self, counted: Iterable[Tensor], weights: Iterable[Tensor], *, is_local: bool = False) -> None:
        """Each gradient has to be `counted` on one rank."""
        squares = sum((one.grad.float().square().sum() for one in counted), torch.zeros(()))  # type: ignore[union-attr]
        factor = MAX_NORM / ((squares if is_local else self.add(squares)).sqrt() + 1e-6)
        for weight in weights if factor < 1 else ():
            weight.grad.mul_(factor)  # type: ignore[union-attr]
