"""Every layout and planted bug of the benchmark, on real gloo ranks."""

import copy

import pytest
import torch
from benchmarks.steps.cases import BUGS, LAYOUTS, check, is_located, setup_of
from benchmarks.steps.model import Setup

import logitcheck as lc
from support.ranks import assert_same_on_all_ranks, on_ranks

pytestmark = pytest.mark.slow

DTYPES = ["float32", "bfloat16"]
ON_TWO = [name for name, layout in LAYOUTS.items() if layout.ranks == 2]
WORDS = {
    "megatron_sequence/attention.sliced": "linear_proj is not summed over ranks",
    "megatron/mlp.bias_on_each_rank": "down.bias 2 times: each rank adds it",
    "megatron/split_batch": "tensor-parallel ranks 0 and 1 get different batches",
    "fsdp/zero_buffer": "the buffer rotary.frequencies is all zeros",
    "ddp/mean_of_means": "a mean of means",
    "megatron/padding_in_softmax": "the padding of output_layer.weight enters the loss",
    "megatron/loss_over_world": "2 times too small: the world size",
    "ddp/zeroed": "zeroed between micro-batches",
    "megatron/head.input_gradient_not_summed": "comes back from output_layer is not summed over ranks",
    "megatron_sequence/norm_not_summed": "Ranks 0 and 1 each hold a part, and their sum agrees",
    "ddp/reduced_in_bfloat16": "is reduced in bfloat16",
    "megatron/local_norm": "the norm of its own gradients",
    "megatron/replicas_in_norm": "once for each rank",
    "ddp/clipped_in_loop": "inside the accumulation loop",
    "ddp/rate_by_rank": "drift apart",
    "megatron/shard_not_updated": "rank 1 does not update its shard",
}


def local_weights(model):
    return [getattr(one, "_local_tensor", one).detach() for one in model.parameters()]


def assert_passes_and_changes_nothing(layout, setup):
    unwatched, step = LAYOUTS[layout].build(setup)
    step(unwatched)
    (actual, step), expected, calls = LAYOUTS[layout].build(setup), setup.model(), []
    before = torch.get_rng_state()
    result = lc.check_step(
        actual,
        None if setup.rank else expected,
        lambda model: calls.append(model) or step(model),
        setup.one_device_step,
        group=setup.group,
    )
    assert result.status == LAYOUTS[layout].status, result
    assert not result.passed or {phase.status for phase in result.phases} == {"passed"}
    assert calls == [actual]
    assert all(map(torch.equal, local_weights(actual), local_weights(unwatched)))
    assert all(map(torch.equal, expected.parameters(), setup.model().parameters()))
    assert all(weight.grad is None for weight in expected.parameters())
    assert torch.equal(before, torch.get_rng_state())
    assert_same_on_all_ranks(setup.group, str(result))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ON_TWO)
@on_ranks(2)
def test_a_right_step_passes_with_the_bits_that_it_has_unwatched(group, layout, dtype):
    assert_passes_and_changes_nothing(layout, setup_of(layout, group, getattr(torch, dtype), seed=1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "layout", [*(name for name in LAYOUTS if name not in ON_TWO), "context", "experts", "fsdp"]
)
@on_ranks(4)
def test_so_does_one_on_four_ranks(group, layout, dtype):
    assert_passes_and_changes_nothing(layout, setup_of(layout, None, getattr(torch, dtype), seed=1))


def assert_located(name, group):
    bug = next(one for one in BUGS if f"{one.layout}/{one.name}" == name)
    result = check(bug.layout, setup_of(bug.layout, group, bug=bug.name, seed=1))
    assert result.status == "failed", result
    assert is_located(bug, result), result
    assert WORDS.get(name, "") in " ".join(str(result).split())


@pytest.mark.parametrize("name", [f"{one.layout}/{one.name}" for one in BUGS if one.layout in ON_TWO])
@on_ranks(2)
def test_a_bug_gets_its_phase_and_module(group, name):
    assert_located(name, group)


@pytest.mark.parametrize("name", [f"{one.layout}/{one.name}" for one in BUGS if one.layout not in ON_TWO])
@on_ranks(4)
def test_so_does_one_on_two_axes(group, name):
    assert_located(name, None)


@pytest.mark.parametrize(
    ("bug", "phase"), [("mlp.output_off", "forward"), ("mlp.input_gradient_off", "backward")]
)
@on_ranks(2)
def test_a_bug_of_one_percent_shows_in_bfloat16(group, bug, phase):
    result = check("megatron", Setup(group, torch.bfloat16, bug))
    assert (result.phase, result.module) == (phase, "blocks.1.feed_forward")


@on_ranks(2)
def test_a_sum_that_the_job_never_makes_does_not_pass(group):
    torch.manual_seed(0)
    expected, batch = (
        torch.nn.Sequential(torch.nn.Linear(16, 48), torch.nn.Linear(48, 16, False)),
        torch.randn(8, 16),
    )
    actual, rank = copy.deepcopy(expected), torch.distributed.get_rank(group)
    for weight, axis in zip(actual.parameters(), (0, 0, 1), strict=True):
        weight.data = weight.data.chunk(2, axis)[rank].clone()

    def linear_step(model):  # its gradients are right, and the ranks' losses add up to the right one
        (loss := (model(batch) * batch).mean()).backward()
        return loss

    result = lc.check_step(actual, expected, linear_step, group=group)
    assert (result.phase, result.module, result.causes[0].kind) == ("forward", "1", "not_summed")

    def halved_twice(model):
        torch.distributed.all_reduce(
            loss := model(batch.chunk(2)[rank]).square().mean().detach(), group=group
        )
        return loss / 4

    whole = lambda model: model(batch).square().mean()  # noqa: E731
    assert lc.check_step(copy.deepcopy(expected), expected, halved_twice, whole, group=group).phase == "loss"


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "dtensor_sequence", "megatron"])
@on_ranks(2)
def test_a_later_step_of_a_real_run_is_judged_with_its_optimizers_past(group, layout):
    setup, optimizers = setup_of(layout, group), {}
    expected = setup.model()

    def update(model, learning_rate=3e-3):
        own = optimizers if model is actual or model is expected else {}
        own.setdefault(model, torch.optim.AdamW(model.parameters(), learning_rate, foreach=False)).step()
        model.zero_grad()

    with pytest.MonkeyPatch.context() as patch:
        for module in ("model", "megatron", "data_parallel"):
            patch.setattr(f"benchmarks.steps.{module}.update", update)
        actual, step = LAYOUTS[layout].build(setup)
        if layout == "megatron":  # its weights cannot be gathered by name, so they must not move
            update(actual, 0.0), step(actual)
            optimizers[actual].param_groups[0]["lr"] = 3e-3
        else:
            step(actual)
            for weight, own in zip(expected.parameters(), actual.parameters(), strict=True):
                weight.data = (own.full_tensor() if hasattr(own, "full_tensor") else own).detach().clone()
        result = lc.check_step(actual, expected, step, setup.one_device_step, group=group)
    assert result.passed, result
    assert result.phases[-1].status == "passed"


@pytest.mark.parametrize(
    ("layout", "bug", "phase"),
    [
        ("fsdp_and_dtensor", "", None),
        ("data_and_megatron", "", None),
        ("data_and_megatron", "norm_not_summed", "reduce"),
        ("ddp", "padding_counted", "loss"),
        ("ddp", "scaled_too_often", "backward"),
    ],
)
@on_ranks(4)
def test_a_step_is_checked_later_from_its_files(group, layout, bug, phase, tmp_path):
    setup = setup_of(layout, None, bug=bug)
    actual, step = LAYOUTS[layout].build(setup)
    with lc.trace(actual, tmp_path / "run"):
        step(actual)
        step(actual)  # only the first step is kept
    torch.distributed.barrier()
    if setup.rank == 2:
        trace = lc.Trace.load(tmp_path / "run")
        result = lc.check_step(trace, setup.model(), None, setup.one_device_step)
        assert (result.phase, result.passed, result.ranks) == (phase, phase is None, 4), result
        if layout == "fsdp_and_dtensor":
            with pytest.raises(lc.InputError, match="check_step"):
                lc.check_model(trace, setup.model())
