"""Arguments, odd models, and what a check must never do: pass on nothing, or change a model."""

import copy
import json
import math

import pytest
import torch
from benchmarks.models.families import on_output
from benchmarks.models.tiny import cast, tiny_model
from torch import nn

import logitcheck as lc
from logitcheck.traces.visibility import compiled_modules
from support.live_models import VOCABULARY, plain_pair


def test_probes_that_a_model_has_no_arguments_for_are_reported_as_not_run():
    result = lc.check_model(*plain_pair(torch.bfloat16))
    assert result
    assert (result.module, result.probe) == (None, None)
    not_run = {run.name for run in result.probes if run.status == "not run"}
    assert not_run == {"padded", "decode", "chunked", "reordered", "positions", "packed"}
    assert json.loads(json.dumps(result.to_dict()))["modules"][0]["name"] == "table"
    assert "Not run, since expected takes no cache: cached decoding" in " ".join(result.resolution)


def test_the_assertion_carries_the_report():
    actual, expected = plain_pair()
    actual.body[1].approximate = "tanh"
    with pytest.raises(AssertionError, match=r"FAILED: body\.1 is wrong"):
        lc.assert_models_close(actual, expected)


@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("limits", [{}, {"mean_kl": 1e9, "noise_factor": 1e9}])
def test_nan_never_passes(sides, limits):
    pair = plain_pair()
    for side in sides:
        pair[side].body[0].bias.data[3] = math.nan
    assert not lc.check_model(*pair, **limits)
    assert not lc.check_model(pair[sides[0]], **limits)


def test_nan_in_both_gradients_never_passes():
    pair = plain_pair()
    for model in pair:
        on_output(model.body, lambda y: y + 0 * (y - y.detach()).sqrt())
    assert not lc.check_model(*pair, probes="backward")


def test_an_unrelated_model_fails():
    actual, expected = plain_pair()
    for weight in actual.parameters():
        nn.init.normal_(weight)
    assert lc.check_model(actual, expected).module == "table"


def test_models_whose_logits_say_nothing_are_refused():
    pair = plain_pair()
    for model in pair:
        nn.init.zeros_(model.head.weight)
    with pytest.raises(lc.InputError, match="same logits"):
        lc.check_model(*pair)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"probes": []}, "nothing would be compared"),
        ({"probes": ["decode"]}, "no probe could run"),
        ({"activation_limit": 0}, "activation_limit must be above 0"),
        ({"tokenizer": "gpt2"}, "must be a loaded tokenizer"),
        ({"probes": ["shrot"]}, "'shrot' is not a probe"),
        ({"inputs": []}, "no tokens"),
        ({"inputs": "text"}, "a tokenizer is needed"),
        ({"inputs": [1, VOCABULARY]}, "outside the models' vocabulary"),
        ({"inputs": torch.rand(2, 5)}, "integer token ids"),
        ({"inputs": {"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}}, "a token in every row"),
        ({"precision": "int8"}, "precision must be"),
        ({"least_floor": 1.0}, "least_floor must be"),
        ({"max_tokens": 1}, "max_tokens must be"),
        ({"call": lambda model, ids: model(ids)[:, -1]}, r"logits of shape \[1, 53\]"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(lc.InputError, match=words):
        lc.check_model(*plain_pair(), **options)


def test_a_fault_that_only_the_users_inputs_reach_is_found():
    actual, expected = plain_pair()
    actual.table.register_forward_hook(lambda _, args, y: y * 1.1 if args[0].shape[1] == 7 else y)
    assert lc.check_model(actual, expected)
    result = lc.check_model(actual, expected, inputs=[list(range(7))] * 3)
    assert (result.module, result.probe) == ("table", "inputs")


def test_the_users_inputs_are_not_passed_over():
    with pytest.raises(lc.InputError, match="your inputs cannot be run: expected takes no attention_mask"):
        lc.check_model(*plain_pair(), inputs=[[1, 2, 3], [4]])


def test_another_signature_needs_one_function():
    class SequenceFirst(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *, tokens):
            return {"scores": self.inner(tokens)}

    actual, expected = plain_pair()
    actual.body[3].eps = 1e-2
    result = lc.check_model(
        SequenceFirst(actual), expected, call=lambda model, ids: model(tokens=ids.T)["scores"].transpose(0, 1)
    )
    assert result.module == "inner.body.3"
    with pytest.raises(lc.InputError, match="give call="):
        lc.check_model(SequenceFirst(actual), expected)


def test_limits_apply_to_the_logits_and_to_the_ratio():
    pair = plain_pair(torch.bfloat16)
    assert not lc.check_model(*pair, limits=lc.Limits(mean_kl=1e-12))
    assert not lc.check_model(*pair, noise_factor=0.1)
    assert lc.check_model(*pair, limits=lc.check_model(*pair).limits)


def test_a_compiled_part_is_judged_from_outside_and_its_source_from_inside():
    actual, expected = plain_pair()
    actual.body = torch.compile(actual.body, backend="eager")
    result = lc.check_model(actual, expected, probes="short")
    assert (result.passed, result.opaque) == (True, ["body"])
    assert "Compiled" in " ".join(result.resolution)
    actual.body._orig_mod[2].weight.data *= 1.5
    compiled = actual.body
    assert lc.check_model(actual, expected, probes="short").module == "body.2"
    assert actual.body is compiled


def test_a_fault_of_the_compiler_is_placed_at_its_boundary():
    def miscompile(graph, _):
        return lambda *arguments: [1.01 * output for output in graph(*arguments)]

    actual, expected = plain_pair()
    actual.body = torch.compile(actual.body, backend=miscompile)
    result = lc.check_model(actual, expected, probes="short")
    assert (result.module, result.opaque) == ("body", ["body"])
    assert "Without compiling, the models agree" in result.details[-1]


@pytest.mark.parametrize("way", ["wrapper", "method", "forward"])
def test_a_fault_below_the_rounding_of_a_compiled_model_is_found(way):
    actual, expected = plain_pair(torch.bfloat16)
    actual.body[1].approximate = "tanh"
    if way == "wrapper":
        actual = torch.compile(actual, backend="eager")
    elif way == "method":
        actual.compile(backend="eager")
    else:
        actual.forward = torch.compile(actual.forward, backend="eager")
    assert lc.check_model(actual, expected, probes="short").module == "body.1"
    assert compiled_modules(actual) == [""]


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantisation_passes_and_hides_no_fault_around_it():
    actual, expected = plain_pair()
    actual = torch.ao.quantization.quantize_dynamic(actual, {nn.Linear})
    result = lc.check_model(actual, expected)
    assert (result.passed, result.opaque, result.weights) == (True, ["body.0", "body.2", "head"], [])
    assert lc.check_model(actual)
    on_output(actual.body, lambda y: 1.01 * y)
    assert lc.check_model(actual, expected).module == "body"


def test_a_model_that_was_built_in_inference_mode_is_judged_in_float32_too():
    actual, expected = plain_pair()
    with torch.inference_mode():
        actual = copy.deepcopy(actual.bfloat16())
    assert lc.check_model(actual, expected).probes[-1].remark == "actual was built in inference mode"
    actual.body[1].approximate = "tanh"
    assert lc.check_model(actual, expected).module == "body.1"
    assert all(weight.is_inference() for weight in actual.parameters())


@pytest.mark.parametrize("fault", [lambda y: 1.01 * y, lambda y: -y])
def test_a_residual_that_is_returned_beside_an_output_does_not_excuse_it(fault):
    class Block(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.inner = body

        def forward(self, hidden):
            return self.inner(hidden), hidden

    actual, expected = plain_pair()
    actual.body = Block(actual.body)
    actual.forward = lambda ids: actual.head(sum(actual.body(actual.table(ids))))
    on_output(actual.body.inner[1], fault)
    assert lc.check_model(actual, expected).module == "body.inner.1"


def test_a_quantised_module_is_allowed_its_rounding_and_no_more():
    class Int8(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.bias, self.scale = linear.bias, linear.weight.abs().max().item() / 127
            self.register_buffer("steps", (linear.weight / self.scale).round().to(torch.int8))

        def forward(self, x):
            return nn.functional.linear(x, self.steps * self.scale, self.bias)

    actual, expected = plain_pair()
    actual.body[0] = Int8(actual.body[0])
    result = lc.check_model(actual, expected)
    assert (result.passed, result.opaque) == (True, ["body.0"])
    actual.body[0].scale *= 1.2
    assert lc.check_model(actual, expected).module == "body.0"


def test_an_expert_that_no_probe_reaches_fails_by_its_weights():
    class Experts(nn.ModuleList):
        def forward(self, hidden):
            return self[0](hidden)

    _, expected = plain_pair()
    expected.body = Experts(nn.Linear(16, 16) for _ in range(2))
    expected.spare = nn.Linear(16, 16)
    actual = copy.deepcopy(expected)
    assert lc.check_model(actual, expected)
    nn.init.normal_(actual.spare.weight)
    assert lc.check_model(actual, expected).status == "incomplete"
    nn.init.normal_(actual.body[1].weight)
    result = lc.check_model(actual, expected)
    assert (result.passed, result.module, result.probe) == (False, "body.1", "weights")


def snapshot(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [
            (t.data_ptr(), t.dtype, t.requires_grad, t.tolist(), t.grad is None or t.grad.tolist())
            for t in tensors
        ],
        [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
            for m in model.modules()
        ],
        [len(weight._backward_hooks or ()) for weight in model.parameters()],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("check", [lc.check_model, lc.check_convergence])
@pytest.mark.parametrize("interrupted_call", [None, 1, 4, 9])
def test_the_models_are_left_as_they_were(check, interrupted_call):
    actual, expected = plain_pair(torch.bfloat16)
    calls = []

    def misbehave(module, _, output):
        calls.append(torch.rand(1))
        module.remembered = output
        module.count += 1
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt

    for model in (actual, expected):
        model(torch.arange(5)).sum().backward()
        model.body.register_buffer("count", torch.zeros(()))
        model.body.register_forward_hook(misbehave)
        model.head.eval().bias.requires_grad_(False)
    before = [snapshot(actual), snapshot(expected)]
    if interrupted_call:
        with pytest.raises(KeyboardInterrupt):
            check(actual, expected)
    else:
        assert check(actual, expected)
    assert [snapshot(actual), snapshot(expected)] == before


def test_a_model_that_rescales_its_own_weights_still_works_afterwards():
    model, ids = tiny_model("rwkv", rescale_every=1), torch.arange(9)[None]
    model.train()(ids)
    untouched = copy.deepcopy(model)
    assert lc.check_model(model, cast(untouched, torch.float32), probes="short")
    assert torch.equal(model.eval()(ids).logits, untouched.eval()(ids).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_whatever_the_callers_mode(mode):
    actual, expected = plain_pair()
    on_output(actual.requires_grad_(False).body[1], lambda y: 2 * y - y.detach())
    with mode():
        assert lc.check_model(actual, expected).module == "body.1"


def test_an_inference_only_model_may_work_in_place():
    actual, expected = plain_pair()

    @torch.inference_mode()
    def forward(ids):
        hidden = actual.table(ids) + 0
        hidden += actual.body(hidden)
        return actual.head(hidden)

    actual.forward = forward
    result = lc.check_model(actual, expected)
    assert result
    assert result.probes[-1].remark == "actual computes no gradients"


def test_activations_on_disk_give_the_same_result():
    pair = plain_pair(torch.bfloat16)
    assert lc.check_model(*pair, activation_memory=0).modules == lc.check_model(*pair).modules
