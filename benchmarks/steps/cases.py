"""The layouts, and the bugs that can be planted in each."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh

import logitcheck as lc

from .data_parallel import ddp, dtensor, flat_optimizer, fsdp
from .megatron import megatron
from .model import Job, Setup
from .other_axes import context_parallel, expert_parallel, pipeline, torch_pipeline


class Layout(NamedTuple):
    build: Callable[[Setup], Job]
    ranks: int = 2
    options: dict[str, Any] = {}  # noqa: RUF012
    status: str = "passed"


class Bug(NamedTuple):
    layout: str
    name: str
    phase: str
    module: str | None = None  # in the one-device model: the fault is in it, or in a module inside it
    is_rounding: bool = False  # it is no bug in bfloat16


@cache
def _mesh() -> Any:
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


LAYOUTS = {
    "ddp": Layout(ddp),
    "ddp_zero": Layout(partial(ddp, shards_optimizer=True)),
    "fsdp": Layout(fsdp),
    "fsdp_mixed": Layout(partial(fsdp, mixed=True)),
    "dtensor": Layout(dtensor),
    "dtensor_sequence": Layout(partial(dtensor, is_sequence_parallel=True)),
    "megatron": Layout(megatron),
    "megatron_sequence": Layout(partial(megatron, is_sequence_parallel=True)),
    "context": Layout(context_parallel),
    "experts": Layout(expert_parallel, options={"is_mixture": True}),
    "pipeline": Layout(pipeline, options={"is_tied": True}),
    "torch_pipeline": Layout(torch_pipeline),
    "flat_optimizer": Layout(flat_optimizer, status="incomplete"),
    "fsdp_and_dtensor": Layout(lambda setup: dtensor(setup, is_sequence_parallel=True, mesh=_mesh()), 4),
    "data_and_megatron": Layout(
        lambda setup: megatron(setup, is_sequence_parallel=True, groups=_mesh().get_all_groups()), 4
    ),
}

BUGS = [
    Bug("megatron", "other_batch", "data"),
    Bug("megatron", "split_batch", "data"),
    Bug("ddp", "same_rows", "data"),
    Bug("ddp", "repeated_row", "data"),
    Bug("megatron_sequence", "attention.sliced", "forward", "layers.1.attention"),
    Bug("megatron", "mlp.not_summed", "forward", "layers.1.mlp"),
    Bug("megatron", "attention.averaged", "forward", "layers.1.attention"),
    Bug("megatron", "mlp.bias_on_each_rank", "forward", "layers.1.mlp"),
    Bug("megatron", "mlp.cut_in_halves", "forward", "layers.1.mlp"),
    Bug("megatron", "attention.cut_in_halves", "forward", "layers.1.attention"),
    Bug("megatron", "mlp.output_off", "forward", "layers.1.mlp"),
    Bug("megatron", "mlp.rounded_sum", "forward", "layers.1.mlp", is_rounding=True),
    Bug("megatron", "unpadded_offset", "forward", "table"),
    Bug("fsdp", "zero_buffer", "forward", "rotary"),
    Bug("ddp", "other_weights", "forward", "layers.0.mlp.up"),
    Bug("context", "local_positions", "forward", "rotary"),
    Bug("context", "keys_in_order", "forward", "layers.1.attention"),
    Bug("experts", "other_expert", "forward", "layers.1.mlp"),
    Bug("ddp", "mean_of_means", "loss"),
    Bug("fsdp", "mean_of_means", "loss"),
    Bug("dtensor", "mean_of_means", "loss"),
    Bug("ddp", "padding_counted", "loss"),
    Bug("megatron", "label_offset", "loss"),
    Bug("megatron", "padding_in_softmax", "loss"),
    Bug("context", "labels_in_order", "loss"),
    Bug("pipeline", "labels_swapped", "loss"),
    Bug("ddp", "scaled_too_often", "backward"),
    Bug("fsdp", "scaled_too_seldom", "backward"),
    Bug("megatron", "loss_over_world", "backward"),
    Bug("ddp", "zeroed", "backward"),
    Bug("megatron_sequence", "mlp.gather_only_splits", "backward", "layers.1.mlp"),
    Bug("megatron", "attention.input_gradient_not_summed", "backward", "layers.1.attention"),
    Bug("megatron", "head.input_gradient_not_summed", "backward", "head"),
    Bug("megatron", "mlp.input_gradient_off", "backward", "layers.1.mlp"),
    Bug("megatron", "mlp.summed_twice", "backward", "layers.1.mlp"),
    Bug("megatron", "mlp.rounded_gradient", "backward", "layers.1.mlp.down", is_rounding=True),
    Bug("context", "keys_not_summed", "backward", "layers.1.attention"),
    Bug("pipeline", "gradients_swapped", "backward"),
    Bug("megatron_sequence", "norm_not_summed", "reduce", "layers.1.mlp_norm"),
    Bug("megatron", "head_norm_not_summed", "reduce", "layers.0.attention.q_norm"),
    Bug("megatron", "replica_summed", "reduce", "norm"),
    Bug("dtensor", "local_heads", "reduce", "layers.0.attention.q_norm"),
    Bug("fsdp", "left_out", "reduce", "layers.1.mlp_norm"),
    Bug("fsdp", "never_synced", "reduce", "layers.0"),
    Bug("ddp", "last_under_no_sync", "reduce"),
    Bug("ddp", "reduced_in_bfloat16", "reduce", is_rounding=True),
    Bug("ddp", "averaged_twice", "reduce"),
    Bug("torch_pipeline", "scaled_by_schedule", "reduce"),
    Bug("experts", "experts_summed", "reduce", "layers.0.mlp"),
    Bug("pipeline", "tied_not_summed", "reduce"),
    Bug("data_and_megatron", "not_over_data", "reduce", "layers.0.mlp"),
    Bug("data_and_megatron", "norm_not_summed", "reduce", "layers.1.mlp_norm"),
    Bug("megatron", "local_norm", "clip"),
    Bug("megatron", "replicas_in_norm", "clip"),
    Bug("fsdp", "shard_norm", "clip"),
    Bug("pipeline", "stage_norm", "clip"),
    Bug("ddp", "clipped_in_loop", "clip"),
    Bug("ddp", "not_clipped", "clip"),
    Bug("ddp", "rate_by_rank", "update"),
    Bug("ddp", "rate_times_world", "update"),
    Bug("megatron", "shard_not_updated", "update", "layers.1.mlp"),
    Bug("megatron", "replica_not_updated", "update", "layers.0.attention.o"),
]


def setup_of(
    layout: str, group: Any = None, dtype: torch.dtype = torch.float32, bug: str = "", **options: Any
) -> Setup:
    return Setup(group, dtype, bug, **LAYOUTS[layout].options | options)


def check(layout: str, setup: Setup) -> lc.StepResult:
    actual, step = LAYOUTS[layout].build(setup)
    expected = None if setup.rank else setup.model()
    return lc.check_step(actual, expected, step, setup.one_device_step, group=setup.group)


def is_located(bug: Bug, result: lc.StepResult) -> bool:
    is_inside = bug.module is None or f"{result.expected_module}.".startswith(f"{bug.module}.")
    return result.phase == bug.phase and is_inside
