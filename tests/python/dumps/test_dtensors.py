"""DTensors are saved as plain pieces, and neither writing nor reading them starts a collective."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import logitcheck as lc
from support.dump_runs import is_exact, said
from support.model_like import noise
from support.ranks import on_ranks

pytestmark = pytest.mark.slow

X = noise(7, 16)  # rows that two ranks cannot share evenly


@contextlib.contextmanager
def without_collectives(group):
    before = group._get_sequence_number_for_group()
    yield
    assert group._get_sequence_number_for_group() == before
    dist.barrier(group)
    assert group._get_sequence_number_for_group() > before


def dump_whole(path, group, **values):
    if dist.get_rank(group) == 0:
        path.mkdir()
        for index, (name, value) in enumerate(values.items(), 1):
            torch.save({"value": value}, path / f"step=0___rank=0___dump_index={index}___name={name}.pt")
    dist.barrier(group)


def placed(group):
    mesh, rank = DeviceMesh.from_group(group, "cpu"), dist.get_rank(group)
    addend = X.where(X > 0 if rank else X <= 0, 0)
    return {
        "rows": distribute_tensor(X, mesh, [Shard(0)]),
        "columns": distribute_tensor(X, mesh, [Shard(-1)]),
        "copies": distribute_tensor(X, mesh, [Replicate()]),
        "sum": DTensor.from_local(addend, mesh, [Partial()]),
        "mean": DTensor.from_local(2 * addend, mesh, [Partial("avg")]),
    }


@pytest.mark.parametrize("dims", [None, "t h", "t h[tp]"])
@pytest.mark.parametrize("axis", [None, "tp", "dp"])
@on_ranks(2)
def test_every_placement_is_put_together(group, tmp_path, dims, axis):
    values = placed(group)
    dump_whole(tmp_path / "whole", group, **dict.fromkeys(values, X))
    parallel = axis and {axis: (dist.get_rank(group), 2)}
    with without_collectives(group), lc.Dumper(None, tmp_path / "split", parallel=parallel) as dumper:
        for name, value in values.items():
            dumper.dump(name, value, dims=dims)
    with without_collectives(group):
        result = lc.compare_dumps(tmp_path / "whole", tmp_path / "split", strict=True)
    assert list(map(is_exact, result.bundles)) == [True] * 5, str(result)
    assert {type(torch.load(path)["value"]) for path in (tmp_path / "split").iterdir()} == {torch.Tensor}


@on_ranks(2)
def test_one_rank_reads_pickled_dtensors_alone(group, tmp_path):
    values, rank = placed(group), dist.get_rank(group)
    dump_whole(tmp_path / "whole", group, **dict.fromkeys(values, X))
    (tmp_path / "old").mkdir(exist_ok=True)
    for index, (name, value) in enumerate([*values.items(), ("listed", [values["sum"]])], 1):
        path = tmp_path / "old" / f"step=0___rank={rank}___dump_index={index}___name={name}.pt"
        torch.save({"value": value, "meta": {"world_rank": rank, "world_size": 2}}, path)
    dist.barrier(group)
    with without_collectives(group):
        if rank == 0:
            result = lc.compare_dumps(tmp_path / "whole", tmp_path / "old")
            assert list(map(is_exact, result.bundles[:5])) == [True] * 5, str(result)
            assert lc.compare_dumps(tmp_path / "old", tmp_path / "old").summary["passed"] == 6


@on_ranks(2)
def test_wrong_and_missing_pieces_fail(group, tmp_path):
    mesh, rank = DeviceMesh.from_group(group, "cpu"), dist.get_rank(group)
    dump_whole(tmp_path / "whole", group, swapped=X, drifted=X, lone=X)
    with lc.Dumper(None, tmp_path / "split") as dumper:
        dumper.dump("swapped", DTensor.from_local(X.chunk(2, 1)[1 - rank], mesh, [Shard(1)]))
        dumper.dump("drifted", DTensor.from_local(X + 1e-3 * rank, mesh, [Replicate()]))
        if rank == 0:
            dumper.dump("lone", DTensor.from_local(X[:, :8], mesh, [Shard(1)]))
    dist.barrier(group)
    swapped, drifted, lone = lc.compare_dumps(tmp_path / "whole", tmp_path / "split").bundles
    assert {swapped.verdict, drifted.verdict, lone.verdict} == {"failed"}
    assert "rank 1 differs from rank 0" in said(drifted)
    assert "only one rank's piece" in said(lone)
    with pytest.warns(lc.WeakCheckWarning, match="Partial.max"), lc.Dumper(None, tmp_path / "max") as dumper:
        dumper.dump("peak", DTensor.from_local(X, mesh, [Partial("max")]))


def trained(model, path):
    with lc.Dumper(model, path, modules="^[02]$", parameter_gradients=True):
        output = model(X)
        (output.full_tensor() if isinstance(output, DTensor) else output).square().sum().backward()


def mlp_and_plan():
    torch.manual_seed(0)
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel(use_local_output=False)}
    return nn.Sequential(nn.Linear(16, 10), nn.Tanh(), nn.Linear(10, 16)), plan


@on_ranks(2)
def test_a_tensor_parallel_model_matches_the_whole_one(group, tmp_path):
    whole, plan = mlp_and_plan()
    split = parallelize_module(copy.deepcopy(whole), DeviceMesh.from_group(group, "cpu"), plan)
    if dist.get_rank(group) == 0:
        trained(whole, tmp_path / "whole")
    trained(split, tmp_path / "split")
    dist.barrier(group)
    result = lc.compare_dumps(tmp_path / "whole", tmp_path / "split", strict=True, diff_threshold=1e-12)
    assert (result.passed, result.summary["passed"]) == (True, 6), str(result)


@on_ranks(4)
def test_weights_under_fsdp_and_tensor_parallelism_are_put_together(group, tmp_path):
    whole, plan = mlp_and_plan()
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    split = fully_shard(parallelize_module(copy.deepcopy(whole), mesh["tp"], plan), mesh=mesh["dp"])
    dump_whole(tmp_path / "whole", group, **whole.state_dict())
    with lc.Dumper(None, tmp_path / "split", parallel={"dp": (dist.get_rank() // 2, 2)}) as dumper:
        for name, weight in split.named_parameters():
            dumper.dump(name, weight)
    dist.barrier(group)
    result = lc.compare_dumps(tmp_path / "whole", tmp_path / "split", strict=True)
    assert list(map(is_exact, result.bundles)) == [True] * 4, str(result)
