"""DDP, FSDP2 and DTensor's tensor parallelism, each with two micro-batches."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F

from .collectives import Axis
from .model import MAX_NORM, Job, Setup, update


def _accumulated(setup: Setup, model: Any, rank: int, ranks: int, unsynced: Any = nullcontext) -> Tensor:
    """For gradients that are averaged over `ranks`."""
    bug, total = setup.bug, torch.zeros(())
    rows = torch.arange(setup.sequences).chunk(ranks)[0 if bug == "same_rows" else rank]
    rows = torch.cat([rows, rows[:1]]) if bug == "repeated_row" and rank else rows
    for number, own in enumerate(parts := rows.chunk(2)):
        is_last = number == len(parts) - 1
        with nullcontext() if is_last and bug != "last_under_no_sync" else unsynced():
            logits, labels = model(setup.ids[own]), setup.labels[own]
            loss = setup.loss(logits, labels) * ranks
            if bug == "mean_of_means":
                loss = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()) / len(parts)
            loss = loss * 0.98 if bug == "padding_counted" else loss
            (loss * {"scaled_too_often": ranks, "scaled_too_seldom": 1 / ranks}.get(bug, 1)).backward()
        total += loss.detach()
        if bug == "zeroed" and not is_last:
            model.zero_grad()
        if bug == "clipped_in_loop" and not is_last:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    return total


def ddp(setup: Setup, *, shards_optimizer: bool = False) -> Job:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = nn.parallel.DistributedDataParallel(setup.model(), process_group=setup.group)
    if setup.bug == "reduced_in_bfloat16":
        model.register_comm_hook(setup.group, lambda group, bucket: bf16_compress_hook(group, bucket))
    if setup.bug == "other_weights" and setup.rank:
        model.module.layers[0].mlp.up.weight.data *= 1.05

    def step(model: Any) -> Tensor:
        loss = _accumulated(setup, model, setup.rank, setup.ranks, model.no_sync)
        if setup.bug == "averaged_twice":
            torch._foreach_div_([one.grad for one in model.parameters()], setup.ranks)
        if setup.bug != "not_clipped":
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        if shards_optimizer:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, setup.group, lr=3e-3).step()
        else:
            update(
                model,
                3e-3 * {"rate_by_rank": 1 + setup.rank, "rate_times_world": setup.ranks}.get(setup.bug, 1),
            )
        return loss

    return model, step


def fsdp(setup: Setup, *, mixed: bool = False) -> Job:
    model, mesh = setup.model(), _mesh(setup)
    options: dict[str, Any] = {"mesh": mesh}
    if mixed:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    left_out = {model.layers[1].mlp_norm.weight} if setup.bug == "left_out" else set()
    for module in [*model.layers, model.head, model]:
        fully_shard(module, ignored_params=left_out, **options)
    if setup.bug == "zero_buffer":
        model.rotary.frequencies.zero_()
    if setup.bug == "never_synced":
        model.layers[0].set_requires_gradient_sync(False)

    def step(model: nn.Module) -> Tensor:
        loss = _accumulated(setup, model, setup.rank, setup.ranks)
        _clip(model, is_local=setup.bug == "shard_norm")
        update(model)
        return loss

    return model, step


def dtensor(setup: Setup, *, is_sequence_parallel: bool = False, mesh: Any = None) -> Job:
    """With a `mesh` of two axes, FSDP shards along the first."""
    model, own = setup.model(), mesh["tensor"] if mesh else _mesh(setup)
    between = Shard(1) if is_sequence_parallel else Replicate()
    plan: dict[str, Any] = {
        "table": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
        **{f"layers.*.{name}": ColwiseParallel() for name in ("attention.[qkv]", "mlp.gate", "mlp.up")},
        **{
            f"layers.*.{name}": RowwiseParallel(output_layouts=between)
            for name in ("attention.o", "mlp.down")
        },
    }
    if is_sequence_parallel:
        plan |= {
            name: SequenceParallel() for name in ("norm", "layers.*.attention_norm", "layers.*.mlp_norm")
        }
        for name, rest in (("attention", [None]), ("mlp", [])):
            layouts: Any = {"input_layouts": (between, *rest), "desired_input_layouts": (Replicate(), *rest)}
            plan[f"layers.*.{name}"] = PrepareModuleInput(**layouts)
    parallelize_module(model, own, plan)
    for module in [*model.layers, model] if mesh else ():
        fully_shard(module, mesh=mesh["data"])
    rank, ranks = (mesh["data"].get_local_rank(), mesh["data"].size()) if mesh else (0, 1)

    def step(model: Any) -> Tensor:
        loss = _accumulated(setup, model, rank, ranks)
        for layer in model.layers[setup.bug == "local_heads" :]:
            dist.all_reduce(_local(layer.attention.q_norm.weight.grad), group=own.get_group())
        _clip(model)
        update(model)
        return loss

    return model, step


def flat_optimizer(setup: Setup) -> Job:
    """Each rank reduces and updates a slice of one flat buffer, and no `.grad` is ever reduced."""
    axis = Axis(setup.group)

    def step(model: nn.Module) -> Tensor:
        loss, weights = _accumulated(setup, model, axis.rank, axis.size), list(model.parameters())
        gradient = axis.add(torch.cat([one.grad.flatten() for one in weights])[None]) / axis.size  # type: ignore[union-attr]
        own = nn.Parameter(axis.split(nn.utils.parameters_to_vector(weights).detach()[None]))
        own.grad = axis.split(gradient) * (MAX_NORM / gradient.norm())
        torch.optim.AdamW([own], 3e-3).step()
        for weight, values in zip(
            weights, axis.gather(own.detach())[0].split([one.numel() for one in weights]), strict=True
        ):
            weight.data.copy_(values.view_as(weight))
        return loss

    return setup.model(), step


def _mesh(setup: Setup) -> DeviceMesh:
    return DeviceMesh.from_group(setup.group or dist.group.WORLD, "cpu")  # type: ignore[arg-type]


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _clip(model: nn.Module, *, is_local: bool = False) -> None:
    gradients = [one.grad for one in model.parameters() if one.grad is not None]
    wholes = (
        one.full_tensor() if isinstance(one, DTensor) and not is_local else _local(one) for one in gradients
    )
    factor = MAX_NORM / (torch.stack([one.float().norm() for one in wholes]).norm() + 1e-6)
    for gradient in gradients:
        _local(gradient).mul_(factor.clamp(max=1))
