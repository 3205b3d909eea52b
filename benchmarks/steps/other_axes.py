"""Context, expert and pipeline parallelism."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .collectives import Axis, paired
from .model import EXPERTS, LENGTH, MAX_NORM, WIDTH, Job, Setup, update


def context_parallel(setup: Setup) -> Job:
    model, axis, bug = setup.model(), Axis(setup.group), setup.bug
    chunks = torch.arange(LENGTH).view(2 * axis.size, -1)
    places = [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(axis.size)]
    own, keys = places[axis.rank], torch.cat(places)

    def gather(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        back = axis.split if (bug, layer) == ("keys_not_summed", 1) else axis.add_and_split
        order = torch.arange(LENGTH) if (bug, layer) == ("keys_in_order", 1) else keys
        return paired(k, axis.gather, back), paired(v, axis.gather, back), own[:, None] >= order

    for number, layer in enumerate(model.layers):
        layer.attention.gather = partial(gather, number)

    def step(model: nn.Module) -> Tensor:
        positions = torch.arange(len(own)) if bug == "local_positions" else own
        labels = (
            setup.labels.chunk(axis.size, 1)[axis.rank] if bug == "labels_in_order" else setup.labels[:, own]
        )
        loss = setup.loss(model(setup.ids[:, own], positions), labels)
        loss.backward()
        axis.add_gradients(model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        update(model)
        return loss

    return model, step


def expert_parallel(setup: Setup) -> Job:
    """Each rank numbers its experts from 0."""
    model, axis, bug = setup.model(), Axis(setup.group), setup.bug
    local = EXPERTS // axis.size

    def run_experts(mixture: Any, is_faulty: bool, rows: Tensor, counts: Tensor) -> Tensor:
        theirs = axis.exchange(counts, [local] * axis.size, [local] * axis.size)
        sent, received = (one.view(axis.size, -1).sum(1).tolist() for one in (counts, theirs))
        there, back = (
            partial(axis.exchange, sent=sent, received=received),
            partial(axis.exchange, sent=received, received=sent),
        )
        parts = paired(rows, there, back).split(theirs.tolist())
        made = [mixture.experts[(number + is_faulty) % local](part) for number, part in enumerate(parts)]
        return paired(torch.cat(made), back, there)

    for number, layer in enumerate(model.layers):
        layer.mlp.experts = layer.mlp.experts[axis.rank * local : (axis.rank + 1) * local]
        layer.mlp.run_experts = partial(run_experts, layer.mlp, (bug, number) == ("other_expert", 1))
    weights = dict(model.named_parameters())
    shared = [
        one
        for name, one in weights.items()
        if "experts" not in name or (bug == "experts_summed" and "layers.0" in name)
    ]

    def step(model: nn.Module) -> Tensor:
        ids, labels = (one.chunk(axis.size)[axis.rank] for one in (setup.ids, setup.labels))
        loss = setup.loss(model(ids), labels)
        loss.backward()
        axis.add_gradients(shared)
        axis.clip(
            [one for name, one in weights.items() if "experts" in name or not axis.rank], weights.values()
        )
        update(model)
        return loss

    return model, step


def _stage(setup: Setup) -> Any:
    """Each stage numbers its layers from 0."""
    model, count = setup.model(), setup.layers // setup.ranks
    model.layers = model.layers[setup.rank * count : (setup.rank + 1) * count]
    model.table = nn.Identity() if setup.rank else model.table
    if setup.rank < setup.ranks - 1:
        model.norm, model.head = nn.Identity(), nn.Identity()
    return model


def pipeline(setup: Setup) -> Job:
    """Two stages, whose table and head are tied."""
    model, axis, bug = _stage(setup), Axis(setup.group), setup.bug
    peer = dist.get_global_rank(setup.group or dist.group.WORLD, 1 - axis.rank)  # type: ignore[arg-type]

    def received() -> Tensor:
        dist.recv(
            tensor := torch.empty(setup.sequences // 2, LENGTH, WIDTH, dtype=setup.dtype), peer, setup.group
        )
        return tensor

    def first(model: nn.Module) -> None:
        outputs = [model(ids) for ids in setup.ids.chunk(2)]
        for output in outputs:
            dist.send(output.detach(), peer, setup.group)
        for output in outputs[:: -1 if bug == "gradients_swapped" else 1]:
            output.backward(received())

    def last(model: nn.Module) -> Tensor:
        inputs, total = [received().requires_grad_() for _ in range(2)], torch.zeros(())
        for given, labels in zip(
            inputs, setup.labels.chunk(2)[:: -1 if bug == "labels_swapped" else 1], strict=True
        ):
            (loss := setup.loss(model(given), labels)).backward()
            dist.send(given.grad, peer, setup.group)  # type: ignore[arg-type]
            total += loss.detach()
        return total

    def step(model: Any) -> Tensor | None:
        loss, tied = (last if axis.rank else first)(model), (model.head if axis.rank else model.table).weight
        axis.add_gradients([tied] * (bug != "tied_not_summed"))
        counted = [one for one in model.parameters() if one is not tied or not axis.rank]
        axis.clip(counted, model.parameters(), is_local=bug == "stage_norm")
        update(model)
        return loss

    return model, step


def torch_pipeline(setup: Setup) -> Job:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, axis = _stage(setup), Axis(setup.group)
    stage = PipelineStage(model, axis.rank, axis.size, torch.device("cpu"), group=setup.group)
    schedule = Schedule1F1B(stage, 4, setup.loss, scale_grads=setup.bug == "scaled_by_schedule")

    def step(model: nn.Module) -> Any:
        losses: list[Tensor] = []
        schedule.step(*[setup.ids] * (not axis.rank), target=setup.labels, losses=losses)
        axis.clip(model.parameters(), model.parameters())
        update(model)
        return sum(losses) if losses else None

    return model, step
