"""What was offered and not seen makes a result incomplete. What was not offered does not."""

import copy

import numpy as np
import pytest
import torch
from benchmarks.models.families import on_output, wrap
from benchmarks.models.tiny import cast, tiny_model
from torch import nn

import logitcheck as lc
from support.commands import run
from support.live_models import plain_pair, tiny_llava


def assert_incomplete(result, *words):
    assert (result.status, result.passed, bool(result)) == ("incomplete", False, False), str(result)
    assert all(word in " ".join(result.unseen) for word in words), result.unseen
    assert result.headline.startswith("INCOMPLETE")
    assert result.to_dict()["unseen"] == result.unseen


def test_a_tower_that_never_ran_is_a_gap_until_it_is_shown_or_skipped():
    expected, inputs = tiny_llava()
    actual = copy.deepcopy(expected)
    assert_incomplete(lc.check_model(actual, expected, probes="short"), "vision_tower", "inputs=", "skip=")
    assert lc.check_model(actual, expected, probes="short", skip=["vision_tower", "*projector"])
    assert lc.check_model(actual, expected, probes=[], inputs=inputs)
    nn.init.zeros_(actual.model.multi_modal_projector.linear_2.weight)
    with pytest.raises(AssertionError, match="INCOMPLETE"):
        lc.assert_models_close(actual, expected, probes="short")
    assert lc.check_model(actual, expected, inputs=inputs).module == "model.multi_modal_projector.linear_2"


def raising_past(length, error):
    def forward(plain, ids):
        if ids.shape[1] > length:
            raise error
        return plain(ids)

    return forward


@pytest.mark.parametrize(
    ("sides", "error", "status"),
    [
        ([1], ValueError("too long"), "incomplete"),
        ([0, 1], RuntimeError("CUDA error: device-side assert triggered"), "incomplete"),
        ([0, 1], ValueError("too long"), "passed"),
        ([0], ValueError("too long"), "failed"),
    ],
)
def test_a_probe_that_raises(sides, error, status):
    pair = plain_pair()
    for side in sides:
        wrap(pair[side].table, raising_past(100, error))
    result = lc.check_model(*pair)
    assert result.status == status
    if status == "incomplete":
        assert_incomplete(result, "skip='long sequence'")
    assert lc.check_model(*pair, skip="long sequence")


def test_a_table_of_positions_says_how_long_a_probe_may_be():
    class Positions(nn.Embedding):
        def forward(self, hidden):
            return hidden + super().forward(torch.arange(hidden.shape[1]))

    _, expected = plain_pair()
    expected.body.add_module("positions", Positions(64, 16))
    assert lc.check_model(copy.deepcopy(expected), expected)


def test_a_cache_that_is_taken_and_not_returned_is_a_gap():
    expected = tiny_model("llama")
    actual = copy.deepcopy(expected)
    actual.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits))
    assert_incomplete(lc.check_model(actual, expected, probes=["short", "chunked"]), "returns no cache")


def test_an_output_without_a_gradient_fails_where_it_was_cut_off():
    actual, expected = plain_pair()
    on_output(actual.head, torch.Tensor.detach)
    assert lc.check_model(actual, expected).module == "head"


def test_the_default_dtype_leaves_no_probe_out():
    actual, expected = plain_pair(torch.bfloat16)
    on_output(actual.body[1], lambda y: 2 * y - y.detach())
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert lc.check_model(actual, expected).module == "body.1"
    finally:
        torch.set_default_dtype(torch.float32)


def test_modules_that_both_sides_share_are_a_gap_unless_one_is_compiled():
    actual, expected = plain_pair()
    assert_incomplete(lc.check_model(copy.copy(expected), expected, probes="short"), "table, body, head")
    assert_incomplete(lc.check_model(expected, expected, probes="short"), "the whole model")
    assert lc.check_model(torch.compile(expected, backend="eager"), expected, probes="short")
    actual.table = expected.table
    assert lc.check_model(actual, expected, probes="short", skip="table")


def test_a_setting_that_no_probe_shows_is_a_gap(tmp_path):
    actual, expected = tiny_model("olmo"), tiny_model("olmo", clip_qkv=50.0)
    actual.config.initializer_range, actual.config.eos_token_id = 0.5, 7
    result = lc.check_model(actual, expected, probes="short")
    assert_incomplete(result, "clip_qkv is None in actual and 50.0 in expected", "skip='clip_qkv'")
    assert len(result.unseen) == 1
    for name, model in (("actual", actual), ("expected", expected)):
        model.save_pretrained(tmp_path / name)
    command = "models", tmp_path / "actual", tmp_path / "expected", "--probes", "short"
    assert (run(*command).status, run(*command, "--skip", "clip_qkv").status) == (3, 0)


@pytest.mark.parametrize("side", [0, 1])
def test_a_bias_of_zeros_that_one_side_lacks_matters_only_in_training(side):
    pair = plain_pair()
    for model in pair:
        nn.init.zeros_(model.body[2].bias)
    pair[side].body[2].bias = None
    assert_incomplete(lc.check_model(*pair), "body.2.bias", "training would differ")
    assert lc.check_model(*pair, skip="training")


def test_an_untied_head_matters_only_in_training():
    expected = tiny_model("llama", tie_word_embeddings=True)
    actual = copy.deepcopy(expected)
    actual.lm_head.weight = nn.Parameter(actual.lm_head.weight.detach().clone())
    assert_incomplete(lc.check_model(actual, expected, probes="training"), "lm_head.weight", "ties")
    assert lc.check_model(actual, expected, probes="short")


@pytest.mark.parametrize("start", [100, 512, 1020])
def test_wrong_rows_of_a_position_table_fail_however_many(start):
    expected = tiny_model("gpt2")
    actual = copy.deepcopy(expected)
    actual.transformer.wpe.weight.data[start:] = 0
    result = lc.check_model(actual, expected, probes="short")
    assert (result.status, result.module) == ("failed", "transformer.wpe")


@pytest.mark.slow
def test_a_window_past_max_tokens_is_a_gap_unless_that_was_lowered():
    expected = tiny_model("mistral", sliding_window=9000)
    assert_incomplete(lc.check_model(copy.deepcopy(expected), expected, probes="long"), "max_tokens")
    assert lc.check_model(copy.deepcopy(expected), expected, probes="long", max_tokens=100)


def test_an_output_that_actual_lacks_is_a_gap():
    inputs = (torch.randn(8, 40),)
    result = lc.check_model(torch.sin, lambda rows: (rows.sin(), rows.cos()), inputs=inputs, probes=[])
    assert_incomplete(result, "no output to compare with expected's 1")


@pytest.mark.parametrize("family", ["same names", "other names"])
@pytest.mark.parametrize("fault", [lambda y: 1.02 * y, lambda y: -y])
def test_a_skipped_module_may_be_wrong_and_hides_no_other(family, fault):
    actual, expected = plain_pair()
    body = "body" if family == "same names" else "core"
    if body == "core":
        actual.core = actual._modules.pop("body")
        actual.forward = lambda ids: actual.head((hidden := actual.table(ids)) + actual.core(hidden))
    on_output(getattr(actual, body)[1], fault)
    result = lc.check_model(actual, expected, skip=f"{body}.1", probes=["short", "backward"])
    assert result.passed, str(result)
    on_output(actual.head, lambda y: 1.01 * y)
    assert lc.check_model(actual, expected, skip=f"{body}.1").module == "head"


def test_the_report_names_a_probe_that_a_pattern_has_skipped():
    result = lc.check_model(*plain_pair(), probes=["short", "repeated"], skip="*call")
    assert "Not run, since skip leaves it out: second call." in result.resolution


@pytest.mark.parametrize(("option", "called"), [("call", 1), ("call_expected", 0)])
def test_a_call_that_runs_the_other_model_is_refused(option, called):
    pair = plain_pair()
    on_output(pair[0].head, lambda y: 2 * y)
    with pytest.raises(lc.InputError, match=f"{option}= runs "):
        lc.check_model(*pair, probes="short", **{option: lambda _, ids: pair[called](ids)})


def test_a_call_may_run_a_copy_of_its_model():
    actual, expected = plain_pair()
    other = copy.deepcopy(actual)
    assert lc.check_model(actual, expected, probes="short", call=lambda _, ids: other(ids))


def test_a_call_may_take_all_its_arguments_by_name():
    assert lc.check_model(
        *plain_pair(), probes="short", call=lambda model, **given: model(given["input_ids"])
    )


def test_a_call_may_have_its_own_name_for_the_ids_and_hand_the_rest_on():
    expected = tiny_model("llama")
    result = lc.check_model(
        copy.deepcopy(expected), expected, probes="padded", call=lambda model, ids, **rest: model(ids, **rest)
    )
    assert [run.status for run in result.probes] == ["passed", "passed"]


def test_nan_in_the_inputs_is_named():
    result = lc.check_model(torch.sin, torch.cos, inputs=(torch.full((8, 40), torch.nan),))
    assert (result.module, result.faults[0].argument) == ("", None)
    assert any("inputs themselves hold NaN" in hint for hint in result.hints)


def test_a_trace_of_other_weights_says_that_they_may_differ(tmp_path):
    actual, expected = plain_pair()
    nn.init.normal_(actual.head.weight)
    with lc.trace(actual, tmp_path):
        actual(torch.arange(20)[None])
    assert "weights are not compared" in " ".join(lc.check_model(lc.Trace.load(tmp_path), expected).hints)


def test_a_skip_that_leaves_nothing_is_refused():
    with pytest.raises(lc.InputError, match="nothing was compared"):
        lc.check_model(*plain_pair(), skip="*")


def test_a_pass_states_its_resolution():
    expected = tiny_model("llama")
    result = lc.check_model(cast(expected, torch.bfloat16), expected, probes="short")
    assert (result.status, result.unseen, list(result.warnings)) == ("passed", [], [])
    assert "could show is 7.8e-6 of an output's size" in result.resolution[0]


def test_a_skipped_child_hides_no_fault_of_its_parent():
    expected = tiny_model("llama")
    actual = copy.deepcopy(expected)
    mlp = actual.model.layers[0].mlp
    wrap(mlp, lambda _, x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) + mlp.up_proj(x)))
    assert lc.check_model(actual, expected, skip="down_proj", probes="short").module == "model.layers.0.mlp"


def test_a_weight_that_only_one_side_trains_is_a_gap():
    actual, expected = plain_pair()
    actual.body[0].requires_grad_(False)
    assert_incomplete(
        lc.check_model(actual, expected, probes="training"), "Only one side trains body.0.weight"
    )


def test_an_attribute_that_no_probe_shows_is_a_gap():
    pair = nn.BatchNorm1d(40, momentum=0.9), nn.BatchNorm1d(40)
    assert_incomplete(lc.check_model(*pair, inputs=(torch.randn(8, 40),)), "momentum=0.9")


def test_an_argument_that_only_expected_updates_is_a_gap():
    inputs = torch.randn(8, 40), torch.randn(8, 40)
    result = lc.check_model(
        lambda x, total: (total + x).sin(), lambda x, total: total.add_(x).sin(), inputs=inputs, probes=[]
    )
    assert_incomplete(result, "overwritten argument 1")


def test_one_backward_pass_over_two_recorded_calls_is_a_gap(tmp_path):
    actual, expected = plain_pair()
    with lc.trace(actual, tmp_path):
        (actual(torch.arange(20)[None]).sum() - actual(torch.arange(9, 30)[None]).sum()).backward()
    assert_incomplete(lc.check_model(lc.Trace.load(tmp_path), expected), "several calls")
    assert lc.check_model(lc.Trace.load(tmp_path), expected, skip="backward")


class Tables(torch.nn.Module):
    """Embeddings of tokens and positions, stored in one of several layouts."""

    def __init__(self, layout, wrong=None):
        super().__init__()
        torch.manual_seed(0)
        tokens, positions = torch.randn(50, 50), torch.randn(2000, 50)
        if wrong == "repeated":
            positions[1900:] = positions[1899]
        elif wrong:
            positions[wrong] += 0.3
        self.layout, self.tokens = layout, torch.nn.Embedding.from_pretrained(tokens, freeze=False)
        stored = {
            "transposed": [positions.T],
            "padded": [torch.cat([positions, torch.randn(48, 50)])],
            "split": positions.chunk(2),
        }.get(layout, [positions])
        self.add_module(layout, torch.nn.ParameterList(one.contiguous() for one in stored))

    def forward(self, ids):
        table = torch.cat(list(self.get_submodule(self.layout)))
        return self.tokens(ids) + (table.T if self.layout == "transposed" else table)[: ids.shape[1]]


@pytest.mark.parametrize("layout", ["renamed", "transposed", "padded", "split"])
def test_a_wrong_row_that_no_probe_uses_is_seen_in_any_layout(layout):
    assert lc.check_model(Tables(layout), Tables("plain"), probes="short")
    for wrong in (1900, (1900, 7)):
        result = lc.check_model(Tables(layout, wrong), Tables("plain"), probes="short")
        assert not result.passed
        assert f"{layout}." in str(result)
        assert "first at 1,900" in result.weights[0].message


@pytest.mark.parametrize("layout", ["plain", "renamed", "transposed", "padded", "split"])
@pytest.mark.parametrize("wrong", [slice(300, None), "repeated"])
def test_unused_rows_that_are_mostly_wrong_or_copies_of_another_are_seen(layout, wrong):
    result = lc.check_model(Tables(layout, wrong), Tables("plain"), probes="short")
    assert not result.passed
    assert result.weights[0].name.startswith(layout)


@pytest.mark.parametrize(
    "extra",
    [
        lambda x: x.sum().item(),
        lambda x: int(x.sum() * 100),
        lambda x: x.tolist(),
        lambda x: x.detach().numpy(),
        lambda x: {"loss": x.sum().item()},
    ],
)
def test_numbers_and_arrays_among_the_outputs_are_compared(extra):
    def returning(factor):
        return lambda x: (x.sin(), extra(factor * x.detach().abs()))

    inputs = (torch.randn(8, 32, generator=torch.Generator().manual_seed(0)),)
    assert lc.check_model(returning(1), returning(1), inputs=inputs)
    assert lc.check_model(returning(1.01), returning(1), inputs=inputs).status == "failed"
    assert lc.check_model(torch.sin, returning(1), inputs=inputs).status == "incomplete"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (2**60 + 1, 2**60),
        (2**64 - 1, 2**64 - 2),
        (np.int64(10**9 + 1), np.int64(10**9)),
        (float("nan"), float("nan")),
    ],
)
def test_no_number_among_the_outputs_passes_by_its_last_digit_or_as_nan(ours, theirs):
    inputs = (torch.randn(8, 32, generator=torch.Generator().manual_seed(0)),)
    result = lc.check_model(lambda x: (x.sin(), ours), lambda x: (x.sin(), theirs), inputs=inputs)
    assert result.status == "failed"
