"""An error on one rank reaches all, and leaves the group usable."""

import pytest
import torch
import torch.distributed as dist
from benchmarks.steps.cases import LAYOUTS, check, setup_of

import logitcheck as lc
from support.ranks import on_ranks

pytestmark = pytest.mark.slow


def assert_usable(group):
    dist.all_reduce(total := torch.ones(()), group=group)
    assert total == 2
    assert check("pipeline", setup_of("pipeline", group)).passed


@pytest.mark.parametrize("where", ["start", "forward", "backward"])
@pytest.mark.parametrize(
    "layout", ["ddp", "fsdp", "dtensor", "megatron_sequence", "pipeline", "torch_pipeline"]
)
@on_ranks(2)
def test_a_rank_that_raises_in_its_step_does_not_leave_the_other_in_a_collective(group, layout, where):
    setup = setup_of(layout, group)
    actual, step = LAYOUTS[layout].build(setup)
    faulty = where == "backward"
    before = [getattr(one, "_local_tensor", one).detach().clone() for one in actual.parameters()]

    def fail(*_):
        if setup.rank == faulty:
            raise KeyError("on purpose")

    norm = next(one for name, one in actual.named_modules() if name.endswith("norm"))
    if where == "forward":
        norm.register_forward_hook(fail)
    elif where == "backward":
        norm.register_forward_hook(lambda module, args, output: output.register_hook(fail) and None)

    def failing_step(model):
        if where == "start":
            fail()
        return step(model)

    with pytest.raises((KeyError, RuntimeError)) as caught:
        lc.check_step(actual, setup.model(), failing_step, setup.one_device_step, group=group)
    if setup.rank != faulty:
        assert f"rank {faulty:d} raised" in str(caught.value)
    if layout != "fsdp":  # which is left with gathered weights
        assert all(
            torch.equal(getattr(a, "_local_tensor", a), b)
            for a, b in zip(actual.parameters(), before, strict=True)
        )
    assert_usable(group)


@on_ranks(2)
def test_a_collective_that_one_rank_leaves_out_is_an_error_and_no_hang(group):
    setup = setup_of("ddp", group)

    def step(model):
        loss = setup.one_device_step(model)
        if setup.rank:
            dist.all_reduce(loss.detach(), group=group)

    with pytest.raises(RuntimeError, match=r"allreduce.*after rank 0 has ended its step"):
        lc.check_step(setup.model(), setup.model(), step, setup.one_device_step, group=group)
    assert_usable(group)


@on_ranks(2)
def test_trouble_with_the_reference_reaches_every_rank(group):
    setup = setup_of("megatron", group)
    actual, step = LAYOUTS["megatron"].build(setup)
    with pytest.raises(TypeError, match=r"expected must be a torch\.nn\.Module, not NoneType"):
        lc.check_step(actual, None, lambda model: pytest.fail("the step ran"), group=group)
    with pytest.raises(lc.InputError, match="runs on one rank alone, but it starts a collective"):
        lc.check_step(actual, setup.model(), step, group=group)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        lc.check_step(actual, setup.model(), step, lambda model: 1 / 0, group=group)
    assert_usable(group)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "dtensor", "megatron"])
@on_ranks(2)
def test_the_model_checks_refuse_before_any_collective(group, layout):
    setup = setup_of(layout, group)
    actual, step = LAYOUTS[layout].build(setup)
    for refusing in (lc.check_model, lc.check_convergence) if setup.rank else ():
        with pytest.raises(lc.InputError, match=r"logitcheck\.check_step"):
            refusing(actual, setup.model())
    assert lc.check_step(actual, setup.model(), step, setup.one_device_step, group=group).passed
