"""The ranks' weights, gradients and optimizer's state, put together for a copy of expected."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from logitcheck.replay.ranks.placement import Placement
from logitcheck.replay.ranks.regions import Overlap
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.traces.ranks import Held
from logitcheck.traces.step import WeightHistory

Pick = Callable[[WeightHistory], Held | None]


def whole_piece(sharding: Sharding, placement: Placement, pick: Pick) -> Tensor | None:
    """A partial DTensor stands for the sum of its ranks' pieces."""
    if (held := pick(placement.history)) is None or not held.summands:
        return None if held is None else held.load()
    histories = (one.weights.get(placement.name) for one in sharding.steps if one.rank in held.summands)
    pieces = [piece.load().float() for one in histories if one and (piece := pick(one))]
    return (sum(pieces[1:], pieces[0]) / held.divisor).to(held.dtype)


def pieces_of(
    sharding: Sharding, name: str, pick: Pick
) -> Iterator[tuple[Placement, Overlap, Tensor | None]]:
    """What each rank has of one of expected's weights, as a matrix."""
    for placement in sharding.holders[name]:
        if sharding.runs_weight(placement):
            held, piece = pick(placement.history), whole_piece(sharding, placement, pick)
            cuts = (held or placement.history.before).cuts
            for overlap in placement.overlaps_after(cuts, sharding.survey.weights):
                if overlap.name == name:
                    yield placement, overlap, None if piece is None else overlap.own.of(piece)


def write_pieces(sharding: Sharding, name: str, pick: Pick, tensor: Tensor) -> None:
    """Of replicas, the first rank's is written."""
    written = set()
    for _, overlap, values in pieces_of(sharding, name, pick):
        if values is not None and overlap.theirs.key not in written:
            written.add(overlap.theirs.key)
            overlap.theirs.write(tensor.detach(), values)


@dataclass
class RankValues:
    sharding: Sharding
    takes_gradients: bool = True
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    unmatched_state: set[str] = field(default_factory=set)  # the weights whose optimizers could not be alike

    def put_weights(self, model: nn.Module) -> None:
        """Those that the ranks hold in another dtype, since they equal expected's only after rounding."""
        for name, holders in self.sharding.holders.items():
            dtype = self.sharding.survey.weights[name].dtype
            if any(one.history.before.dtype != dtype for one in holders) and all(
                one.is_equal for one in holders
            ):
                write_pieces(self.sharding, name, lambda one: one.before, model.get_parameter(name))
        for name, values in self.buffers.items():
            model.get_buffer(name).copy_(values)

    def put_gradient(self, name: str, gradient: Tensor) -> None:
        if self.takes_gradients and name in self.sharding.holders:
            write_pieces(self.sharding, name, lambda one: one.gradient, gradient)

    def put_state(self, name: str, weight: Tensor, optimizer: torch.optim.Optimizer) -> None:
        """In a step of a real run, the ranks' optimizer has a state that a new one lacks."""
        holders = [one for one in self.sharding.holders.get(name, ()) if one.history.state]
        if not holders or optimizer.state.get(weight):
            return
        history = holders[0].history
        kinds = {step.optimizer for step in self.sharding.steps if step.optimizer}
        is_elementwise = all(one.shape in ((), history.before.shape) for one in history.state.values())
        if kinds != {type(optimizer).__name__} or not is_elementwise:
            self.unmatched_state.add(name)
            return
        group = next(one for one in optimizer.param_groups if any(weight is own for own in one["params"]))
        is_on_device = group.get("fused") or group.get("capturable")
        for key, held in history.state.items():
            if held.shape:
                values = optimizer.state[weight][key] = torch.zeros_like(weight)
                write_pieces(self.sharding, name, lambda one: one.state.get(key), values)  # noqa: B023
            else:
                optimizer.state[weight][key] = held.load().to(
                    weight.device if is_on_device else "cpu", copy=True
                )
