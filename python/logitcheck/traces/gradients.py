"""Watching the gradient that crosses each boundary, without adding a node to the graph.

A tensor's own hook gives the sum over all its uses. What flows back out of one call is the share of the
nodes that this call made, and those are told by autograd's sequence numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction
from torch._C._autograd import _get_sequence_nr
from torch.autograd.graph import get_gradient_edge

from logitcheck.traces.ranks import Spread, local_piece
from logitcheck.traces.recording import Call

Keep = Callable[[Tensor, Spread | None], None]


@dataclass(eq=False)
class _Share:
    """The part of a tensor's gradient that comes from inside one call."""

    call: Call
    keep: Keep | None = None  # is given the sum once it is whole
    waiting: int = 0
    parts: list[tuple[Tensor | None, Spread | None]] = field(default_factory=list)

    def add(self, part: Tensor | None) -> None:
        if part is not None:
            piece, spread = local_piece(part)
            # Autograd may add to it in place.
            self.parts.append((None if piece is None else piece.detach().clone(), spread))
        self.waiting -= 1
        if not self.waiting:
            self.flush()

    def flush(self) -> None:
        if self.keep and self.parts:
            self.take(self.keep)

    def take(self, keep: Keep, total: Tensor | None = None) -> None:
        """Keep the sum of the parts, or the rest of `total`. Not if that would need a collective."""
        parts, self.parts = [*([] if total is None else [local_piece(total)]), *self.parts], []
        pieces = [piece for piece, spread in parts if piece is not None and spread == parts[0][1]]
        if len(pieces) == len(parts):
            first, *others = pieces
            rest = sum(one.float() for one in others) * (1 if total is None else -1)
            keep((first.float() + rest).to(first.dtype) if others else first, parts[0][1])


class BoundaryGradients:
    """For one call of the model. `hooks` holds what has to be removed after the backward pass."""

    def __init__(self, hooks: ExitStack) -> None:
        self._hooks = hooks
        self._starts: dict[Call, int] = {}
        self._ends: dict[Call, int] = {}
        self._shares: dict[tuple[Any, int], list[_Share]] = defaultdict(list)

    def begin(self, call: Call) -> None:
        self._starts[call] = _get_sequence_nr()

    def end(self, call: Call) -> None:
        self._ends[call] = _get_sequence_nr()

    def of_input(self, call: Call, tensor: Tensor, keep: Keep) -> None:
        self._shares[get_gradient_edge(tensor)[:2]].append(_Share(call, keep))

    def of_output(self, call: Call, tensor: Tensor, keep: Keep) -> None:
        """Less what the call itself did with it, as a router does with the logits that it also returns."""
        own = _Share(call)
        self._shares[get_gradient_edge(tensor)[:2]].append(own)

        def arrive(total: Tensor | None) -> None:
            if total is not None:
                with DisableTorchFunction():
                    own.take(keep, total)

        handle = self._hooks.enter_context(tensor.register_hook(arrive))
        hooks: Any = tensor._backward_hooks
        for key in [key for key in hooks if key != handle.id]:  # those that the call put on are part of it
            hooks[key] = hooks.pop(key)

    def attach(self, outputs: Iterable[Tensor]) -> None:
        """Hook the nodes that feed each share, once the forward pass has made them all."""
        for node in nodes_behind(outputs):
            feeds = [
                (index, share)
                for index, edge in enumerate(node.next_functions)
                for share in self._shares.get(edge, ())
                if self.made(share.call, node)
            ]
            for _, share in feeds:
                share.waiting += 1
            if feeds:
                self._hooks.enter_context(node.register_hook(partial(_feed, feeds)))
        for shares in self._shares.values():
            for share in shares:
                self._hooks.callback(share.flush)  # some nodes that it waits for may never run
        self._shares.clear()

    def made(self, call: Call, node: Any) -> bool:
        return self._starts.get(call, 0) <= node._sequence_nr() < self._ends.get(call, 0)


def nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Any]:
    waiting = [output.grad_fn for output in outputs]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in getattr(node, "next_functions", ())]


def _feed(feeds: list[tuple[int, _Share]], gradients: tuple[Tensor | None, ...], _: object) -> None:
    with DisableTorchFunction():
        for index, share in feeds:
            share.add(gradients[index])
