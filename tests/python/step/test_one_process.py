"""`check_step` without a process group: the phases, the gaps and the refusals."""

import copy
import json

import pytest
import torch
from torch import nn

import logitcheck as lc

BATCH = torch.randn(12, 16, generator=torch.Generator().manual_seed(0))


def model(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 48), nn.LayerNorm(48), *middle or [nn.GELU()], nn.Linear(48, 8))


def backward(model, scale=1):
    loss = model(BATCH).square().mean()
    (loss * scale).backward()
    return loss


def by_hand(model, scale=1, rate=0.01, max_norm=0.01):
    """Clipping and Adam's first step, both as plain writes, and both blind to the scale."""
    loss, weights = backward(model, scale), list(model.parameters())
    norm = sum(weight.grad.square().sum() for weight in weights) ** 0.5
    for weight in weights:
        weight.grad = weight.grad * (max_norm / norm)
        weight.data -= rate * weight.grad / (weight.grad.abs() + 1e-8)
        weight.grad = None
    return loss


def check(step, step_expected=by_hand, build=model, **options):
    return lc.check_step(build(), build(), step, step_expected, **options)


@pytest.mark.parametrize(
    ("change", "phase"),
    [({}, None), ({"scale": 2}, "backward"), ({"max_norm": 0.02}, "clip"), ({"rate": 0.0101}, "update")],
)
def test_clipping_and_updates_by_plain_writes_hide_nothing(change, phase):
    result = check(lambda model: by_hand(model, **change))
    assert (result.phase, result.passed) == (phase, phase is None), result
    assert json.loads(json.dumps(result.to_dict()))["phase"] == phase


def test_a_step_may_stop_anywhere():
    def forward(model):
        with torch.no_grad():
            return model(BATCH).square().mean()

    for step, last in ((forward, "loss"), (backward, "reduce")):
        result = check(step, None)
        assert result.passed
        assert [phase.name for phase in result.phases if phase.status == "passed"][-1] == last
    assert check(forward, backward).phase == "backward"
    assert check(backward, forward).status == "incomplete"
    assert check(backward, forward, skip="backward").passed


@pytest.mark.parametrize("skip", ["*", ["forward", "loss", "backward", "reduce", "clip", "update"]])
def test_skipping_everything_is_no_pass(skip):
    assert check(lambda model: by_hand(model, scale=2), skip=skip).status == "incomplete"


def test_an_update_on_one_side_only_is_never_a_pass():
    def with_update(model):
        loss = backward(model)
        torch.optim.SGD(model.parameters(), 0.1).step()
        return loss

    assert check(backward, with_update).phase == "update"
    assert check(with_update, backward).status == "incomplete"
    assert check(backward, with_update, skip="update").passed


def test_a_wrong_value_fails_although_the_gradients_are_right():
    assert check(lambda model: 2 * backward(model), backward).phase == "loss"


def test_a_wrong_tensor_fails_although_the_one_device_step_goes_on_with_it():
    actual = model()
    actual[2].approximate = "tanh"
    with pytest.raises(AssertionError, match=r"FAILED \(forward\): 2 has a wrong output"):
        lc.assert_steps_close(actual, model(), backward)
    assert lc.check_step(
        copy.deepcopy(actual), model(), lambda one: one.zero_grad() or backward(one), skip="2"
    ).passed


def with_masters(model, max_norm=0.01):
    loss, masters = backward(model), [weight.detach().clone() for weight in model.parameters()]
    for master, weight in zip(masters, model.parameters(), strict=True):
        master.grad, weight.grad = weight.grad.clone(), None
    nn.utils.clip_grad_norm_(masters, max_norm)
    torch.optim.Adam(masters, 0.01).step()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(masters), model.parameters())
    return loss


@pytest.mark.parametrize(("max_norm", "phase"), [(0.01, None), (0.01015, "clip")])
def test_a_clipping_norm_that_is_slightly_off_shows_in_bfloat16(max_norm, phase):
    def step(model, max_norm=0.01):
        model(BATCH.bfloat16()).float().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    result = check(lambda one: step(one, max_norm), step, lambda: model().bfloat16())
    assert (result.phase, result.passed) == (phase, phase is None), result


@pytest.mark.slow
def test_clipping_is_followed_to_master_weights():
    assert check(with_masters).passed
    assert check(lambda model: with_masters(model, 0.02), with_masters).phase == "clip"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [by_hand, lambda one: (one(BATCH), one[1].weight.data.add_(1)), lambda one: one.count.add_(1)]
)
def test_what_a_step_does_after_its_update_counts(more):
    def counting():
        (built := model()).register_buffer("count", torch.zeros(4))
        return built

    assert check(lambda one: (by_hand(one), more(one)), build=counting).phase == "update"


@pytest.mark.slow
def test_a_step_that_closes_over_the_real_optimizer_is_not_run_on_it_again():
    optimizer, once = torch.optim.SGD((actual := model()).parameters(), 0.1), model()
    with pytest.raises(lc.InputError, match="must make its optimizer from its argument"):
        lc.check_step(actual, model(), lambda one: (backward(one), optimizer.step()))
    backward(once), torch.optim.SGD(once.parameters(), 0.1).step()
    assert all(map(torch.equal, actual.parameters(), once.parameters()))


@pytest.mark.slow
def test_a_small_part_of_a_fused_weight_does_not_hide_behind_a_large_one():
    def fused():
        built = model()
        built[3].weight.data[:, :16] *= 0.002
        return nn.Sequential(built[0], built[2], built[3]).bfloat16()

    def step(model):
        model(BATCH.bfloat16()).float().square().mean().backward()

    actual = fused()
    assert lc.check_step(fused(), fused(), step).passed
    actual[0].weight.register_hook(lambda gradient: torch.cat([2 * gradient[:16], gradient[16:]]))
    assert lc.check_step(actual, fused(), step).weight == "0.weight"


def test_gradients_from_before_the_step_are_named():
    backward(actual := model())
    assert [cause.kind for cause in lc.check_step(actual, model(), backward).causes] == ["stale_gradients"]


@pytest.mark.slow
def test_dropout_is_a_gap_and_no_false_alarm():
    def in_halves(model):
        sum(model(half).square().mean() / 2 for half in BATCH.T.contiguous().T.flip(0).chunk(2)).backward()

    result = check(in_halves, backward, lambda: model(nn.Dropout(0.5)))
    assert result.status == "incomplete"
    assert "dropout" in result.unseen[0]


@pytest.mark.slow
def test_a_step_may_call_the_parts_of_its_model_and_log_a_norm():
    def in_parts(model):
        hidden = BATCH
        for part in model:
            hidden = part(hidden)
        (8 * hidden.square().mean()).backward()
        nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        torch._foreach_div_([weight.grad for weight in model.parameters()], 8)

    result = check(in_parts, backward)
    assert result.passed, result


@pytest.mark.slow
def test_a_weight_that_is_not_found_is_a_gap():
    def factored():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(model()[0]), *model()[1:])

    result = lc.check_step(factored(), model(), backward)
    assert result.status == "incomplete", result
    assert lc.check_step(factored(), model(), backward, skip="0").passed


def test_a_reference_that_could_be_spoilt_is_refused_and_left_as_it_was():
    expected, batches = model(), iter(BATCH.split(2))
    for step, words in [
        (lambda _: by_hand(expected), "trains expected itself"),
        (lambda _: None, "never called the model"),
        (lambda one: one(next(batches)).sum().backward(), "other data the second time"),
        (lambda one: one(BATCH), "must return its loss as one number"),
    ]:
        with pytest.raises(lc.InputError, match=words):
            lc.check_step(model(), expected, backward, step)
    with pytest.raises(lc.InputError, match="shares weights"):
        lc.check_step(expected, expected, by_hand)
    assert all(map(torch.equal, expected.parameters(), model().parameters()))
    assert all(weight.grad is None for weight in expected.parameters())


def test_a_trace_holds_weights_only_if_a_backward_pass_runs(tmp_path):
    for step, options in ((lambda one: one(BATCH), {}), (backward, {"weights": False})):
        with lc.trace(actual := model(), tmp_path, **options):
            step(actual)
        with pytest.raises(lc.InputError, match="holds no training step"):
            lc.check_step(lc.Trace.load(tmp_path), model(), None, backward)
    with lc.trace(actual := model(), tmp_path):
        by_hand(actual)
    assert lc.check_step(lc.Trace.load(tmp_path), model(), None, by_hand).passed
    assert lc.check_model(lc.Trace.load(tmp_path), model()).passed
